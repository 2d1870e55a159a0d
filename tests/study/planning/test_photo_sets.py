"""Office-31, Office-Home and VisDA-2017."""

import shutil
from collections import Counter
from dataclasses import asdict, astuple
from pathlib import PurePosixPath

import pytest

from tests.photos import write_class_directories, write_image, write_list
from tests.studies import load_plan, run_without_ray, write_study
from trainables.data.published_splits import OFFICE_31, OFFICE_HOME
from trainables.errors import InputError

SETTINGS = ["closed", "partial", "open", "open_partial"]


def load_tasks(directory, data, **settings):
    path = write_study(directory, **{"setting": ..., "batch_size": 2, "grid": {"setting": SETTINGS}} | settings)
    return [cell.base.task.task for cell in load_plan(path, data).cells]


def count_roles(task):
    return tuple(len(role) for role in asdict(task.split).values())


@pytest.mark.parametrize("layout", ["office31/{}/images", "office31/{}", "Office-31/Original_images/{}/images", "{}"])
def test_office31_loads_from_every_archive_layout(layout, tmp_path):
    for domain in ("dslr", "webcam"):
        write_class_directories(tmp_path / domain, OFFICE_31.classes, 1)  # an image's content depends on this path
        shutil.move(tmp_path / domain, tmp_path / "data" / layout.format(domain))
    tasks = load_tasks(tmp_path, tmp_path / "data", source="office31/dslr", target="office31/webcam")
    assert [count_roles(task) for task in tasks] == [(31, 0, 0), (10, 21, 0), (10, 0, 11), (10, 10, 11)]


@pytest.mark.parametrize("spelling", ["Real World", "Real_World", "RealWorld"])
def test_office_home_loads_with_every_domain_spelling(spelling, tmp_path):
    for domain in ("Art", spelling):
        write_class_directories(tmp_path / "data" / "OfficeHomeDataset_10072016" / domain, OFFICE_HOME.classes, 1)
    tasks = load_tasks(tmp_path, tmp_path / "data", source="office_home/Art", target=f"office_home/{spelling}")
    assert [count_roles(task) for task in tasks] == [(65, 0, 0), (25, 40, 0), (25, 0, 40), (10, 5, 50)]


def test_missing_class_does_not_shift_other_roles_or_become_unknown(tmp_path):
    data = tmp_path / "data"
    write_class_directories(data / "office31" / "dslr", [name for name in OFFICE_31.classes if name != "bike"], 1)
    write_class_directories(data / "office31" / "webcam", [name for name in OFFICE_31.classes if name != "mug"], 1)
    plan = load_plan(write_study(tmp_path, source="office31/dslr", target="office31/webcam", batch_size=2), data)
    split = plan.cells[0].base.task.task.split
    assert (len(split.shared), split.source_private, split.unknown) == (8, ("mug",), OFFICE_31.classes[20:])
    assert "a domain is missing bike, mug" in list(plan.resolver.task_loader.warnings)[-1]


def test_error_for_missing_dataset_has_url_and_directory(tmp_path):
    with pytest.raises(InputError, match=f"Download it from http.*, and unpack it as {tmp_path}/data/visda/train"):
        load_tasks(tmp_path, tmp_path / "data", source="visda/train", target="visda/validation")


def write_tree_from_list(list_path, root):
    """Write one image per class of a published list, with its listed file name. Return its line, by class."""
    lines = {PurePosixPath(line.split()[0]).parent.name: line.split() for line in list_path.read_text().splitlines()}
    for name, (path, _) in lines.items():
        write_image(root / name / PurePosixPath(path).name)
    return lines


@pytest.mark.full
def test_office31_open_has_the_published_image_counts(real_data, tmp_path):
    tasks = load_tasks(tmp_path, real_data, source=..., target=..., setting="open", grid={"pair": "office31"})
    assert {task.source.domain.name[9:]: len(task.source) for task in tasks} == {
        "amazon": 958,
        "dslr": 157,
        "webcam": 295,
    }
    assert {task.target.domain.name[9:]: len(task.target) for task in tasks} == {
        "amazon": 1967,
        "dslr": 332,
        "webcam": 564,
    }


@pytest.mark.full
def test_published_office31_lists_have_same_digests_as_directories(real_data, tmp_path):
    lists = [str(real_data / "lists" / "office" / f"{name}_list.txt") for name in ("dslr", "webcam")]
    list_digests, directory_digests = (
        [
            (task.source.digest, task.target.digest)
            for task in load_tasks(tmp_path, real_data, source=source, target=target)
        ]
        for source, target in (lists, ("office31/dslr", "office31/webcam"))
    )
    assert list_digests == directory_digests


@pytest.mark.full
def test_office_home_splits_follow_names_instead_of_list_numbers(real_data, tmp_path):
    for name, directory_name in (("Art", "Art"), ("Real_World", "Real World")):
        lines = write_tree_from_list(
            real_data / "lists" / "office-home" / f"{name}.txt", tmp_path / "data" / "OfficeHome" / directory_name
        )
        write_list(tmp_path / f"{name}.txt", lines.values())
    names = sorted(lines)
    for source, target in (("Art.txt", "Real_World.txt"), ("office_home/Art", "office_home/Real_World")):
        _, partial, open_set, open_partial = (
            task.split for task in load_tasks(tmp_path, tmp_path / "data", source=source, target=target)
        )
        assert list(partial.shared) == list(open_set.shared) == names[:25]
        assert [sorted(role) for role in astuple(open_partial)] == [names[:10], names[10:15], names[15:]]


@pytest.mark.full
def test_visda_splits_have_published_classes_and_image_counts(real_data, tmp_path):
    list_path = real_data / "lists" / "visda-2017" / "validation_list.txt"
    for domain in ("train", "validation"):
        write_tree_from_list(list_path, tmp_path / "visda-2017" / domain)
    closed, partial, open_set, open_partial = load_tasks(
        tmp_path, tmp_path, source="visda/train", target="visda/validation"
    )
    image_counts = Counter(PurePosixPath(line).parent.name for line in list_path.read_text().splitlines())
    assert [sum(image_counts[name] for name in task.true_classes) for task in (closed, open_partial)] == [
        55_388,
        41_043,
    ]
    assert partial.split.shared == tuple(sorted(image_counts)[:6])
    assert open_set.split.known == ("bicycle", "bus", "car", "motorcycle", "train", "truck")


@pytest.mark.full
def test_resnet50_fine_tunes_on_photos(real_data, tmp_path):
    data_settings = {
        "source": "office31/dslr",
        "target": "office31/webcam",
        "setting": ...,
        "classes": {"shared": 2, "unknown": 1},
    }
    path = write_study(tmp_path, **data_settings, backbone="resnet50", method="dance", batch_size=4, steps=6, seeds=1)
    (run,) = run_without_ray(path, tmp_path / "out", data=real_data).runs.to_dict("records")
    assert (run["status"], run["image_size"], run["backbone"]) == ("complete", 224, "resnet50.tv_in1k")
    assert run["closed_accuracy"] > 80
