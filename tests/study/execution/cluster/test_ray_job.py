"""The cluster that a study joins, and its directories under `ray job submit`."""

import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from study.cli import app
from study.execution.cluster.address import resolve_cluster_address
from tests.studies import run_without_ray, write_study
from trainables.errors import InputError


@pytest.fixture(autouse=True)
def clear_ray_environment(monkeypatch):
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)


def get_working_directory(root: Path, package_hash: str) -> Path:
    return root / "session_1" / "runtime_resources" / "working_dir_files" / f"_ray_pkg_{package_hash}"


@pytest.mark.parametrize(
    ("option", "variable", "expected", "notice_count"),
    [
        (None, "127.0.0.1:6400", "127.0.0.1:6400", 0),
        ("127.0.0.1:7000", "127.0.0.1:6400", "127.0.0.1:7000", 0),
        (None, "", None, 0),
        (None, "local", None, 0),
        (None, "http://127.0.0.1:8265", None, 1),
    ],
)
def test_address_option_overrides_environment_variable(option, variable, expected, notice_count, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    notices = []
    assert resolve_cluster_address(option, notices.append) == expected
    assert len(notices) == notice_count


def test_cluster_without_authentication_requires_address_option(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6400")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.raises(InputError, match="RAY_AUTH_MODE=token"):
        resolve_cluster_address(None, print)
    assert resolve_cluster_address(os.environ["RAY_ADDRESS"], print) == "127.0.0.1:6400"


def test_output_directory_in_temporary_working_directory_is_rejected(tmp_path, monkeypatch):
    path = write_study(get_working_directory(tmp_path, "a"))
    monkeypatch.chdir(path.parent)
    result = CliRunner().invoke(app, ["run", path.name, "--dry-run"])
    assert "pass --out with an absolute path" in str(result.exception)


def test_edited_study_file_of_resubmitted_job_extends_its_study(tmp_path):
    run_without_ray(write_study(get_working_directory(tmp_path, "a"), "mine.yaml", seeds=1), tmp_path / "out")
    edited_path = write_study(get_working_directory(tmp_path, "b"), "mine.yaml", seeds=2)
    assert [spec.seed for spec in run_without_ray(edited_path, tmp_path / "out").trained_specs] == [1]
    with pytest.raises(InputError, match="would replace"):
        run_without_ray(write_study(get_working_directory(tmp_path, "c"), "other.yaml", seeds=3), tmp_path / "out")
