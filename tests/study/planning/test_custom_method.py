import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import study
from tests.runs import EXAMPLE_PATH
from tests.studies import STUDY_EXECUTABLE, load_plan, run_command, run_without_ray, write_study
from trainables.errors import InputError
from trainables.training.worker import execute_run

EXAMPLE_SOURCE = EXAMPLE_PATH.read_text()
# The example, with its term moved to local modules. One has the name of a uda-study package.
MULTI_FILE_SOURCES = {
    "mine.py": re.sub(r"\(mean \* .*sum\(\)", "analysis.term(mean)", "import analysis\n" + EXAMPLE_SOURCE),
    "analysis.py": "def term(mean):\n    from parts.maths import plogp\n    return plogp(mean).sum()\n",
    "parts/__init__.py": "",
    "parts/maths.py": "from .constants import TINY\n\ndef plogp(p):\n    return p * (p + TINY).log()\n",
    "parts/constants.py": "TINY = 1e-8\n",
}


def write_method(directory, files, **content):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return write_study(directory, **{"method": "mine.py:Mine", "seeds": 1} | content)


def compute_run_hash(directory, files):
    return load_plan(write_method(directory, files)).cells[0].base.build_run_spec(0).hash


def test_docs_contain_example_source():
    assert EXAMPLE_SOURCE in (EXAMPLE_PATH.parents[1] / "own_method.md").read_text()


def test_workers_receive_imported_modules_and_edit_is_reported(tmp_path):
    files = MULTI_FILE_SOURCES | {
        "mine.py": MULTI_FILE_SOURCES["mine.py"].replace("        mean =", "        breakpoint()\n        mean =")
    }
    path = write_method(tmp_path / "code", files, grid={"diversity": [0.1, 5]})
    result = run_command("run", path, "--out", tmp_path / "out", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    runs = pd.read_csv(tmp_path / "out" / "runs.csv")
    single_file_result = run_without_ray(
        write_method(tmp_path / "single_file", {"mine.py": EXAMPLE_SOURCE}, grid={"diversity": [0.1, 5]}),
        tmp_path / "b",
    )
    assert runs["auroc"].tolist() == single_file_result.runs["auroc"].tolist()
    assert (runs["auroc"].nunique(), set(runs["method"])) == (2, {"mine.py:Mine"})
    assert load_plan(tmp_path / "out" / "best" / "best.yaml").cells[0].base.build_run_spec(0).hash in set(runs["run"])

    (tmp_path / "code" / "parts" / "constants.py").write_text("TINY = 1e-6\n")
    assert "its 2 stored runs no longer match" in run_command("run", tmp_path / "out", "--dry-run").stdout


def test_hash_depends_on_code_but_not_on_comments_or_directory(tmp_path):
    first_hash = compute_run_hash(tmp_path / "a", MULTI_FILE_SOURCES)
    commented_files = {
        name: f'"""A docstring."""\n# A comment.\n{text}\n\n' for name, text in MULTI_FILE_SOURCES.items() if text
    }
    assert (
        compute_run_hash(tmp_path / "b", MULTI_FILE_SOURCES | commented_files | {"unrelated.py": "x = 1"}) == first_hash
    )
    assert compute_run_hash(tmp_path / "a", MULTI_FILE_SOURCES | {"parts/constants.py": "TINY = 1e-7"}) != first_hash


def test_declared_version_replaces_code_in_hash(tmp_path):
    def build_versioned_files(version, epsilon):
        return {"mine.py": EXAMPLE_SOURCE.replace("1e-8", epsilon) + f"\n    version = {version}\n"}

    assert compute_run_hash(tmp_path / "a", build_versioned_files(1, "1e-8")) == compute_run_hash(
        tmp_path / "b", build_versioned_files(1, "1e-7")
    )
    assert compute_run_hash(tmp_path / "c", build_versioned_files(2, "1e-8")) != compute_run_hash(
        tmp_path / "a", build_versioned_files(1, "1e-8")
    )
    with pytest.raises(InputError, match="state the same version"):
        load_plan(write_study(tmp_path, grid={"method": ["a/mine.py:Mine", "b/mine.py:Mine"]}))


def test_runs_train_the_code_that_was_hashed(tmp_path):
    def delete_then_train(*arguments, **options):
        shutil.rmtree(tmp_path / "code", ignore_errors=True)
        return execute_run(*arguments, **options)

    path = write_method(tmp_path / "code", MULTI_FILE_SOURCES | {"parts/constants.py": "TINY = 2e-8"})
    assert run_without_ray(path, tmp_path / "out", execute=delete_then_train).runs["status"].tolist() == ["complete"]


def test_declared_range_is_searched(tmp_path):
    undecorated_files = {"mine.py": EXAMPLE_SOURCE.replace("    @dataclass(frozen=True)\n", "")}
    (cell,) = load_plan(write_method(tmp_path, undecorated_files, search={}, sensitivity=["diversity"])).cells
    assert list(cell.space) == ["lambda2", "tau", "rho_fraction", "margin", "batch_size", "diversity"]
    assert vars(cell.sensitivity["diversity"]) == {"low": 0.01, "high": 1, "log": True, "step": None}


@pytest.mark.parametrize(
    ("text", "content", "message"),
    [
        (EXAMPLE_SOURCE + "def (", {}, "mine.py, line 17: invalid syntax"),
        ("import nowhere\n" + EXAMPLE_SOURCE, {}, "mine.py, line 1: ModuleNotFoundError"),
        (EXAMPLE_SOURCE, {"method": "mine.py:Mien"}, "no subclass of Method called Mien; did you mean Mine?"),
        (EXAMPLE_SOURCE, {"method": "mine.py"}, "must be specified as file.py:Class"),
        (EXAMPLE_SOURCE, {"method": "missing.py:Mine"}, "there is no such file"),
        (EXAMPLE_SOURCE, {"diversty": 1}, "did you mean diversity?"),
        (EXAMPLE_SOURCE.replace("diversity:", "seed:", 1), {}, "has a setting called seed"),
        (EXAMPLE_SOURCE.replace("(Dance.Settings)", ""), {}, "should be a subclass of its parent's Settings"),
        (EXAMPLE_SOURCE + "\n    def add_heads(self):\n        1 / 0\n", {}, "mine.py, line 19: ZeroDivisionError"),
    ],
    ids=range(9),
)
def test_invalid_method_is_rejected_before_training(text, content, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load_plan(write_method(tmp_path, {"mine.py": text}, **content)).check_inputs()


def test_debug_stops_at_a_breakpoint_and_stores_nothing(tmp_path):
    path = write_method(
        tmp_path, {"mine.py": EXAMPLE_SOURCE.replace("        return", "        breakpoint()\n        return")}, steps=1
    )
    result = subprocess.run(
        [STUDY_EXECUTABLE, "run", path, "--debug"],
        input="p mean.shape\nc\n",
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "torch.Size([5])" in result.stdout
    assert re.search(r"step 1: .*diversity .*\naccuracy ", result.stdout)
    assert not (tmp_path / "results").exists()


def test_debug_function_returns_same_scores_as_stored_run(tmp_path):
    path = write_method(tmp_path, {"mine.py": EXAMPLE_SOURCE})
    assert study.debug(path)["auroc"] == pytest.approx(run_without_ray(path, tmp_path / "out").runs["auroc"][0])


def test_error_in_every_run_stops_study_and_prints_traceback(tmp_path):
    path = write_method(
        tmp_path,
        {
            "mine.py": EXAMPLE_SOURCE.replace(
                "        return", "        print('about to')\n        1 / 0\n        return"
            )
        },
        seeds=40,
    )
    result = run_command("run", path, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(r'mine\.py", line 17, in loss\n.*\n.*\n?ZeroDivisionError', result.stdout), (
        result.stdout + result.stderr
    )
    assert 5 <= len(pd.read_csv(tmp_path / "results" / "tiny" / "runs.csv")) < 20
    log = re.search(r"Its log: (.*)", run_command("status", tmp_path / "results" / "tiny").stdout)[1]
    assert Path(log).read_text().startswith("about to\nTraceback")


def test_opening_study_directory_runs_no_custom_code_and_unpickles_nothing(tmp_path):
    marker_statement = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    output_directory = run_without_ray(
        write_method(tmp_path, {"mine.py": marker_statement + EXAMPLE_SOURCE}, search={"trials": 2}), tmp_path / "out"
    ).output_directory
    (tmp_path / "ran").unlink()
    script = (
        "import sys, study, study.reporting.report, study.reporting.export.best_directory; "
        "sys.addaudithook(lambda event, _: print(event) if event == 'pickle.find_class' else None); "
        "study.status(sys.argv[1]); study.report(sys.argv[1]); study.export(sys.argv[1], predictions=True)"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", script, output_directory], cwd=tmp_path) == b""
    assert not (tmp_path / "ran").exists()
    assert not [path for path in output_directory.rglob("*") if path.suffix in (".pkl", ".pt", ".pth", ".ckpt")]


def test_debug_restores_the_callers_random_generators(tmp_path):
    def get_states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()

    expected = get_states()
    study.debug(write_study(tmp_path))
    np.testing.assert_equal(get_states(), expected)
