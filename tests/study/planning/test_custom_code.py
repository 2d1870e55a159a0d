"""The code, files and settings that a custom method's run hash covers."""

import shutil
import sys

import pytest

import study
from tests.custom_methods import ADD_PATH, write_files, write_method
from tests.studies import load_plan, report_without_figures, run_without_ray, write_study
from trainables.errors import InputError
from trainables.methods.contract import Method
from trainables.methods.dance import Dance
from trainables.methods.dance_contrastive import DanceContrastive
from trainables.training.worker import execute_run

LOAD_BY_PATH = """
spec = importlib.util.spec_from_file_location("losses", COMMON / "losses.py")
spec.loader.exec_module(losses := importlib.util.module_from_spec(spec))
"""


def get_hash(path):
    return load_plan(path).cells[0].base.build_run_spec(0).hash


@pytest.mark.parametrize(
    "parts",
    [
        {"header": f"{ADD_PATH}\nimport losses", "in_loss": "assert losses.WEIGHT == 0"},
        {"header": ADD_PATH, "in_loss": "from losses import WEIGHT; assert WEIGHT == 0"},
        {"in_loss": f"{ADD_PATH}; import losses; assert losses.WEIGHT == 0"},
        {"header": f"{ADD_PATH}\nm = importlib.import_module('los' + 'ses')", "in_loss": "assert m.WEIGHT == 0"},
    ],
    ids=["top level", "import in a function", "sys.path in a function", "import_module"],
)
def test_module_on_sys_path_is_hashed_and_sent_to_workers(parts, tmp_path):
    def delete_then_train(*arguments, **options):
        shutil.rmtree(tmp_path / "common")
        return execute_run(*arguments, **options)

    # Each directory has a different `utils`.
    files = {"common/losses.py": "from utils import WEIGHT", "common/utils.py": "WEIGHT = 1", "project/utils.py": ""}
    write_files(tmp_path, files)
    path = write_method(tmp_path, **parts, in_add_heads="import utils")
    first_hash = get_hash(path)
    shutil.copytree(tmp_path, tmp_path / "copy")
    assert get_hash(tmp_path / "copy" / "project" / path.name) == first_hash
    write_files(tmp_path, {"common/utils.py": "WEIGHT = 0"})
    runs = run_without_ray(path, tmp_path / "out", execute=delete_then_train).runs
    assert (runs["status"][0], runs["run"][0] == first_hash) == ("complete", False)


def test_editable_install_is_hashed_and_an_installed_package_is_not(tmp_path, monkeypatch):
    package = "from importlib import metadata, resources\nfrom .terms import WEIGHT\nmetadata.version(__name__)\n"
    package += "resources.files(__package__).joinpath('table.txt').read_text()"
    files = {"src/lab/__init__.py": package, "src/lab/terms.py": "WEIGHT = 1", "src/lab/table.txt": ""}
    files |= {"site-packages/lab-1.dist-info/METADATA": "Name: lab\nVersion: 1", "site-packages/vendored.py": ""}
    write_files(tmp_path, files)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site-packages"), str(tmp_path / "src")])
    first_hash = get_hash(path := write_method(tmp_path, header="import lab, vendored"))
    write_files(tmp_path, {"site-packages/vendored.py": "WEIGHT = 0"})
    del sys.modules["vendored"]
    assert get_hash(path) == first_hash
    write_files(tmp_path, {"src/lab/terms.py": "WEIGHT = 0"})
    assert get_hash(path) != first_hash


@pytest.mark.parametrize(
    "parts",
    [
        {"header": LOAD_BY_PATH},
        {"in_add_heads": "next(COMMON.glob('*.py')).read_text()"},
        {"in_loss": "path = COMMON / 'losses.py'; open(path).close()"},
        {"in_add_heads": "self.name = 'losses'", "in_loss": "(COMMON / f'{self.name}.py').read_text()"},
    ],
    ids=["spec_from_file_location", "add_heads", "loss", "attribute"],
)
def test_file_that_the_method_reads_is_hashed(parts, tmp_path):
    def edit_then_train(*arguments, **options):
        write_files(tmp_path, {"common/losses.py": "WEIGHT = 0.5"})
        return execute_run(*arguments, **options)

    write_files(tmp_path, {"common/losses.py": "WEIGHT = 1"})
    first_hash = get_hash(path := write_method(tmp_path, **parts))
    result = run_without_ray(path, tmp_path / "out", execute=edit_then_train)
    assert "has changed since the study started" in result.failures[first_hash]
    assert get_hash(path) != first_hash


def test_file_named_by_float_setting_is_hashed_only_for_its_cell(tmp_path):
    def get_hashes():
        return [cell.base.build_run_spec(0).hash for cell in load_plan(path).cells]

    write_files(tmp_path, {"common/0.1.txt": "a", "common/0.2.txt": "b"})
    statement = "(COMMON / f'{self.settings.lr}.txt').read_text()"
    path = write_method(tmp_path, {"grid": {"lr": [0.1, 0.2]}}, in_add_heads=statement)
    first_hashes = get_hashes()
    write_files(tmp_path, {"common/0.2.txt": "c"})
    assert [old == new for old, new in zip(first_hashes, get_hashes(), strict=True)] == [True, False]


def test_file_that_the_method_writes_or_never_reads_is_not_hashed(tmp_path):
    write_files(tmp_path, {"common/count.txt": "", "common/results.csv": ""})
    path = write_method(
        tmp_path,
        header="def plot(): open(COMMON / 'results.csv')\nif __name__ == '__main__': plot()",
        in_loss="open(COMMON / 'count.txt', 'a').write((COMMON / 'count.txt').read_text())",
    )
    first_hash = get_hash(path)
    write_files(tmp_path, {"common/count.txt": "1", "common/results.csv": "1"})
    assert get_hash(path) == first_hash


def test_module_that_was_not_hashed_is_not_imported(tmp_path):
    write_files(tmp_path, {"common/losses.py": ""})
    path = write_method(tmp_path, in_add_heads="sys.path.append(str(max([COMMON]))); import losses")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        with pytest.raises(InputError, match="add `import losses`"):
            load_plan(path).check_inputs()


def test_every_ancestors_version_is_hashed(tmp_path, monkeypatch):
    text = "from trainables.methods.dance import Dance\nclass Base(Dance): version = {}\nclass Mine(Base): version = 1"
    path, hashes = write_study(tmp_path, method="mine.py:Mine"), set()
    monkeypatch.setattr(Dance, "version", "1", raising=False)
    for base_version, root_version in [(1, "1"), (2, "1"), (2, "2")]:
        write_files(tmp_path, {"mine.py": text.format(base_version)})
        monkeypatch.setattr(Method, "version", root_version)
        hashes.add(get_hash(path))
    assert len(hashes) == 3
    monkeypatch.setattr(DanceContrastive, "version", "1", raising=False)
    first_hash = get_hash(path := write_study(tmp_path))
    monkeypatch.setattr(Dance, "version", "2")
    assert get_hash(path) != first_hash


@pytest.mark.parametrize(
    "parts",
    [
        {"members": "def views(self): return super().views() | {'extra': View('target', 'strong')}"},
        {"header": "S = 'strong'", "members": "def views(self): return {'source': View('source', S)}"},
        {"in_loss": "assert self.settings.augment_strength"},
    ],
    ids=["literal", "variable", "read by the loss"],
)
def test_setting_is_used_if_the_method_uses_it(parts, tmp_path):
    grid = {"augment": ["weak", "strong"], "augment_strength": [0.5, 2]}
    cells = load_plan(write_method(tmp_path, {"grid": grid}, **parts)).cells
    assert len({cell.base.build_run_spec(0).hash for cell in cells}) == 4
    assert [cell.base.raw_settings["augment_strength"] for cell in cells] == [0.5, 2, 0.5, 2]
    assert (
        len({cell.base.build_run_spec(0).hash for cell in load_plan(write_method(tmp_path, {"grid": grid})).cells}) == 3
    )


@pytest.mark.parametrize("part", ["header", "in_add_heads", "in_loss"])
def test_relative_path_fails_with_the_fix_in_debug_mode(part, tmp_path, monkeypatch):
    write_files(tmp_path, {"prior.txt": "1"})
    monkeypatch.chdir(tmp_path)
    path = write_method(tmp_path, **{part: "open('prior.txt').close()"})
    with pytest.raises(FileNotFoundError if part == "in_loss" else InputError, match=r"__file__.*prior\.txt"):
        study.debug(path)


def test_relative_path_fails_with_the_fix_in_a_run(tmp_path):
    result = run_without_ray(write_method(tmp_path, in_loss="open('prior.txt')"), tmp_path / "out")
    assert "Path(__file__).parent / 'prior.txt'" in result.failures[result.runs["run"][0]]


def test_status_and_report_warn_about_changed_code(tmp_path, capsys):
    write_files(tmp_path, {"v1/common/losses.py": "WEIGHT = 1"})
    path = write_method(tmp_path / "v1", header=f"{ADD_PATH}\nimport losses")
    original = run_without_ray(path, tmp_path / "v1" / "results").output_directory
    copy = shutil.copytree(tmp_path / "v1", tmp_path / "v2") / "results"
    write_files(tmp_path, {"v1/common/losses.py": "WEIGHT = 1  # a comment", "v2/common/losses.py": "WEIGHT = 0"})

    def read_status(directory):
        capsys.readouterr()
        study.status(directory)
        return capsys.readouterr().out

    assert read_status(original) == ""
    assert "mine.py:Mine has changed since this study was run (losses.py)" in read_status(copy)
    assert "has changed" in report_without_figures(copy).cautions[0]
    run_without_ray(copy, copy)
    assert read_status(copy) == ""
