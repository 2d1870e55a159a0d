"""Custom methods on a node that sees none of the driver's files."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.custom_methods import write_files, write_method
from tests.nodes import HiddenDriver, train_on_node, train_spec
from tests.studies import load_plan
from trainables.preparation.cache_builder import populate_cache
from trainables.storage.job_files import NodeError

# Each term reaches the result through another type of path.
METHOD = """
import importlib.util, pathlib, numpy, torch, lab
from trainables.methods.source_only import SourceOnly
HERE = pathlib.Path(__file__).resolve().parent
COMMON = HERE.parent / "common"
spec = importlib.util.spec_from_file_location("losses", COMMON / "losses.py")
spec.loader.exec_module(losses := importlib.util.module_from_spec(spec))
class Mine(SourceOnly):
    class Settings(SourceOnly.Settings):
        table: str = ""
        template: str = ""
    VERSION
    def add_heads(self):
        super().add_heads()
        terms = [losses.WEIGHT, lab.WEIGHT, numpy.load(HERE / "linked" / "prior.npy")[-1]]
        terms += [float(open(path).read()) for path in (f"{self.settings.table}/1.txt", f"{COMMON}/empty/../2.txt")]
        self.scale = float(sum(terms)) + float(open(self.settings.template.format(1)).read())
    def logits(self, features):
        return super().logits(features) * self.scale * float((HERE / "late.txt").read_text())
"""
LOSSES = "import pathlib\nWEIGHT = float(pathlib.Path(__file__).resolve().with_name('3').read_text())"
PACKAGE = "from importlib.resources import files\nWEIGHT = float((files(__package__) / '4').read_text())"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    return HiddenDriver(tmp_path / "driver")


def prepare_spec(study_path):
    configuration = load_plan(study_path).cells[0].base
    populate_cache([(configuration.task.task, spec := configuration.build_run_spec(0))])
    return spec


@pytest.mark.parametrize("version", ["", "version = '1'"], ids=["hashed", "declared version"])
def test_method_computes_same_bytes_without_driver_files(version, driver, monkeypatch):
    root = driver.directory
    study_path = write_method(root, {"table": str(root / "tables"), "template": f"{root}/tables/{{}}.txt"})
    files = {
        "project/mine.py": METHOD.replace("VERSION", version),
        "project/late.txt": "0.5",
        "common/losses.py": LOSSES,
        "common/2.txt": "0.2",
        "common/3": "0.3",
        "common/empty/unread": "",
        "tables/1.txt": "0.1",
        "src/lab/__init__.py": PACKAGE,
        "src/lab/4": "0.4",
    }
    write_files(root, files)
    np.save(root / "tables" / "prior.npy", np.full(2**18, 0.6))  # too large to be copied into the mirror
    (root / "project" / "linked").symlink_to("../tables")
    monkeypatch.setattr(sys, "path", [*sys.path, str(root / "src")])
    expected = train_spec(spec := prepare_spec(study_path))
    serialized_spec = driver.send_spec(spec)
    driver.hide_files()
    assert [train_on_node(serialized_spec, driver) for _ in range(2)] == [expected] * 2
    assert len(driver.read_keys) == 7


@pytest.mark.parametrize(
    ("part", "statement"),
    [
        ("header", "open(PATH).close()"),
        ("in_add_heads", "import os; os.path.exists(PATH) and open(PATH).close()"),
        ("in_loss", "open(PATH).close()"),
    ],
)
def test_hard_coded_path_is_rejected_before_training(part, statement, driver):
    write_files(driver.directory, {"prior.txt": "1"})
    path = driver.directory / "prior.txt"
    spec = prepare_spec(write_method(driver.directory, **{part: statement.replace("PATH", repr(str(path)))}))
    serialized_spec = driver.send_spec(spec)
    driver.hide_files()
    with pytest.raises(NodeError, match=f"reads {path} by a fixed absolute path, where this node has no such file"):
        train_on_node(serialized_spec, driver)


def test_method_writes_beside_its_file_on_shared_disk(driver):
    write_files(driver.directory, {"common/prior.txt": "1"})
    statement = "(COMMON / 'log.txt').write_text((COMMON / 'prior.txt').read_text())"
    train_on_node(driver.send_spec(prepare_spec(write_method(driver.directory, in_loss=statement))), driver)
    assert ((driver.directory / "common" / "log.txt").read_text(), driver.read_keys) == ("1", [])


def test_file_named_by_seed_is_sent_and_undetected_file_is_explained(driver):
    write_files(driver.directory, {f"common/{name}.txt": "" for name in ("0", "1", "late")})
    parts = {
        "in_add_heads": "(COMMON / f'{self.problem.seed}.txt').read_text()",
        "in_loss": "(COMMON / 'LATE.TXT'.lower()).read_text()",
    }
    serialized_spec = driver.send_spec(replace(prepare_spec(write_method(driver.directory, **parts)), seed=1))
    driver.hide_files()
    with pytest.raises(FileNotFoundError, match=f"'{driver.directory}/common/late.txt'; this node does not see"):
        train_on_node(serialized_spec, driver)
