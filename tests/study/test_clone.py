"""A clone of this repository, which may be edited and need not be installed."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.studies import run_without_ray, write_study
from trainables.accept_code import format_table
from trainables.code_analysis import training_code

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    for name in ("study", "trainables", "analysis", "search_spaces"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_table_of_accepted_code_is_current():
    advice = "If the change keeps all results, or raises a `version`, run `make accept-code`"
    assert json.loads(training_code.TABLE_PATH.read_text()) == json.loads(format_table()), advice


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("methods/dance.py", "* separation", "* 2 * separation", ["dance", "dance_contrastive"]),
        ("methods/dance.py", '"""DANCE (', '# A comment.\n"""The method DANCE (', []),
        ("losses.py", "-math.inf)\n    return", "-1e9)\n    return", ["dance_contrastive"]),
        ("losses.py", "torch.eye(len(rows)", "torch.eye(1 + len(rows)", ["dance", "dance_contrastive"]),
        ("loaders/augmentation.py", "(0.1, 2.0)", "(0.1, 1.0)", ["dance", "dance_contrastive", "ovanet"]),
        ("training_recipe.py", "-0.75", "-0.5", ["dance", "dance_contrastive", "ovanet"]),
        ("methods/registry.py", '"sta": STA,', '"sta": STA, "other": STA,', []),
    ],
)
def test_edit_affects_only_dependent_methods(file, old, new, expected, clone, monkeypatch):
    monkeypatch.setattr(training_code, "PACKAGE_DIRECTORY", clone / "trainables")
    replace_text(clone / "trainables" / file, old, new)
    actual = [
        name
        for name in ("dance", "dance_contrastive", "ovanet")
        if training_code.compute_edit_digest([*training_code.SHARED_MODULES, f"trainables.methods.{name}"])
    ]
    assert actual == expected


def test_clone_runs_uninstalled_and_retrains_only_an_edited_method(clone, tmp_path):
    libraries = tmp_path / "site-packages"  # every dependency, but neither uda-study nor its metadata
    libraries.mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "uda_study" not in path.name and not (clone / path.name).exists():
            (libraries / path.name).symlink_to(path)

    def run_command(*arguments):
        command = [sys.executable, "-S", "-m", "study", *arguments]
        environment = os.environ | {"PYTHONPATH": str(libraries)}
        result = subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    path = write_study(tmp_path, seeds=1, grid={"method": ["dance", "ovanet"]})
    output_directory = run_without_ray(path, tmp_path / "out").output_directory
    replace_text(clone / "trainables" / "methods" / "dance.py", "* separation", "* 2 * separation")
    assert "To do: 1 run" in run_command("run", output_directory, "--dry-run")
    assert re.findall(r"code of (\w+) has changed", run_command("status", output_directory)) == ["dance"]
