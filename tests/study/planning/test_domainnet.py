"""DomainNet, on generated images in the layout of its download."""

import shutil
from types import SimpleNamespace

import pytest

from study.config.loader import load_document
from tests.photos import write_image, write_list
from tests.studies import load_plan, write_study
from trainables.data.images import disk_space
from trainables.data.published_splits import DOMAINNET
from trainables.errors import InputError

TASK = {"source": "domainnet/sketch", "target": "domainnet/painting", "setting": "open_partial", "batch_size": 2}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "DomainNet"
    for domain in ("painting", "sketch"):
        lines = [
            (write_image(root / domain / name / "1.jpg", image_size=8).relative_to(root), number)
            for number, name in enumerate(DOMAINNET.classes)
            if (domain, name) != ("painting", "t-shirt")
        ]
        write_list(root / f"{domain}_train.txt", lines)
        write_image(root / domain / "zebra" / "test_image.jpg")
    return root.parent


def test_published_split_uses_only_the_training_lists(data_directory, tmp_path):
    grid = {"pair": ["domainnet/sketch", "domainnet/painting"]}
    plan = load_plan(write_study(tmp_path, **TASK | {"source": ..., "target": ..., "grid": grid}), data_directory)
    tasks = [cell.base.task.task for cell in plan.cells]
    assert [task.split.counts for task in tasks] == [(150, 50, 144), (150, 50, 145)]
    assert [(len(task.source), len(task.target)) for task in tasks] == [(200, 294), (200, 295)]
    assert not any("is missing" in warning for warning in plan.resolver.task_loader.warnings)
    with pytest.raises(InputError, match=r"no such published split\. Set it to closed or open_partial"):
        load_plan(write_study(tmp_path, **TASK | {"setting": "open"}), data_directory)


def test_pair_gives_the_six_published_tasks(tmp_path):
    presets = load_document(str(write_study(tmp_path, pair="domainnet")), {}).content["grid"]["pair"]
    assert len(presets) == 6
    assert presets["real → sketch"] == {"source": "domainnet/real", "target": "domainnet/sketch"}
    assert {label.partition(" ")[0] for label in presets} == {"painting", "real", "sketch"}


def test_error_for_missing_domain_names_its_files(data_directory, tmp_path):
    with pytest.raises(InputError, match=r"Download real\.zip and real_train\.txt"):
        load_plan(write_study(tmp_path, **TASK | {"source": "domainnet/real"}), data_directory)


def test_large_image_cache_is_reported_before_it_is_written(data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_space, "MIN_REPORTED_BYTES", 10**5)
    plan = load_plan(write_study(tmp_path, **TASK, image_size=8, crop=False), data_directory)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))  # enough for either domain
        with pytest.raises(InputError, match=r"decoded images need 132\.3 kB more"):
            plan.prepare_cache()
    assert not (tmp_path / "cache" / "pixels").exists()
    plan.prepare_cache()
    assert "The decoded images need 132.3 kB more" in capsys.readouterr().out
    plan.prepare_cache()
    assert "decoded images" not in capsys.readouterr().out


@pytest.mark.full
def test_split_follows_the_labels_of_the_official_lists(real_data, tmp_path):
    root, numbers = tmp_path / "data" / "domainnet", {}
    for domain in ("painting", "sketch"):
        list_path = real_data / "lists" / "domainnet" / f"{domain}_train.txt"
        for path, number in map(str.split, list_path.read_text().splitlines()):
            numbers[write_image(root / path).parent.name] = int(number)
        shutil.copy(list_path, root)
    assert tuple(sorted(numbers, key=numbers.get)) == DOMAINNET.classes
    task = {"source": "domainnet/painting", "target": "domainnet/sketch"}
    split = load_plan(write_study(tmp_path, **TASK | task), root.parent).cells[0].base.task.task.split
    actual = [sorted(map(numbers.get, role)) for role in (split.shared, split.source_private, split.unknown)]
    assert actual == [list(range(150)), list(range(150, 200)), list(range(200, 345))]
