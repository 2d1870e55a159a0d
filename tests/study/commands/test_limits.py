"""Input that exceeds a limit is rejected before it consumes time or memory."""

import re

import pytest

from study.commands.dry_run import describe_dry_run
from study.config import loader
from study.config.loader import load_document
from study.planning.plan import Plan
from study.storage.store import StoreReader
from tests.studies import load_plan, write_study
from trainables.errors import InputError

LONG_TEXT = "x" * 50_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"grid: {{a: [&text {LONG_TEXT}{', *text' * 5000}]}}", "2,000,000 characters"),
        (f"grid: {{a: [&block {{? {LONG_TEXT} : 1}}{', *block' * 5000}]}}", "2,000,000 characters"),
        (f"lr: {'[' * 100}{']' * 100}", "more than 30 levels"),
        (f"lr: {'[' * 400}{']' * 400}", "more than 30 levels|not valid YAML"),
        (f"images_seen: {10**15}", "the limit is 10,000,000"),
    ],
    ids=["aliased value", "aliased key", "deep lists", "very deep lists", "images_seen"],
)
def test_study_file_exceeding_limit_is_rejected(line, message, tmp_path):
    path = write_study(tmp_path, steps=...)
    path.write_text(f"{path.read_text()}{line}\n")
    with pytest.raises(InputError, match=message):
        load_plan(path)


def write_extends_chain(directory, file_count, preset_count):
    for index in range(file_count):
        parent = {"extends": f"{index + 1}.yaml"}
        presets = {f"bundle{preset_index}": parent for preset_index in range(preset_count)}
        write_study(directory, f"{index}.yaml", grid={"variant": presets})
    write_study(directory, f"{file_count}.yaml")
    return str(directory / "0.yaml")


def test_file_extended_by_many_presets_is_read_once(tmp_path, monkeypatch):
    paths, read_yaml = [], loader.read_yaml
    monkeypatch.setattr(loader, "read_yaml", lambda path: paths.append(path) or read_yaml(path))
    load_document(write_extends_chain(tmp_path, 4, 10), {})
    assert len(paths) == 5


def test_long_chain_of_extends_is_rejected(tmp_path):
    with pytest.raises(InputError, match="more than 30 deep"):
        load_document(write_extends_chain(tmp_path, 40, 1), {})


def test_run_exceeding_memory_limit_is_rejected_and_dry_run_reports_memory(tmp_path):
    content = {"backbone": "resnet18", "pretrained": False, "image_size": 1024, "batch_size": 900}
    path = write_study(tmp_path, **content)
    for plan_method in (Plan.check_inputs, Plan.prepare_cache):
        with pytest.raises(InputError, match=r"batch_size 900 at image_size 1024 needs about .* TB of memory"):
            plan_method(load_plan(path))
    lines = describe_dry_run(load_plan(path, batch_size=16, image_size=224), StoreReader(tmp_path / "out"))
    assert any(re.match(r"Memory: about \d\.\d GB", line) for line in lines)
