"""Directory trees that are not classes, skipped classes, and identical images."""

import os
import shutil

import pandas as pd
import pytest

import study
from analysis.metrics import UNKNOWN
from tests.custom_data import CUSTOM_DATA_SETTINGS, assert_rejected
from tests.generated_domains import (
    build_plan,
    build_study_task,
    get_directory_matches,
    get_output,
    write_labeled_list,
    write_lines,
    write_tree,
)
from tests.studies import run_without_ray, write_study
from trainables.errors import InputError

CLASSES = ["bird", "car", "dog"]


@pytest.fixture
def trees(tmp_path):
    return {name: write_tree(tmp_path / name, CLASSES, 4) for name in "st"}


@pytest.mark.parametrize("splits", [["full", "test"], ["fold_a/images", "fold_b/images", "rest"]])
def test_split_directories_are_rejected_or_pooled(splits, tmp_path):
    for domain in "st":
        write_tree(tmp_path / domain, [f"{split}/{name}" for split in splits for name in CLASSES])
    assert_rejected("which are not classes, since they repeat the subdirectories bird, car, dog", tmp_path)
    assert build_study_task(tmp_path, class_level="inner").task.split.shared == tuple(CLASSES)
    assert len(build_study_task(tmp_path, class_level="outer").task.split.shared) == len(splits)


def test_recurring_subdirectories_are_accepted_under_the_other_domains_classes(tmp_path):
    write_tree(tmp_path / "s", [f"{name}/{year}" for name in CLASSES for year in (2019, 2020)])
    write_tree(tmp_path / "t", CLASSES)
    assert get_directory_matches(build_study_task(tmp_path)).count("=2019+2020") == 3


def test_class_with_no_readable_file_is_rejected(tmp_path, trees):
    for name in ("eel", "fox"):
        (tmp_path / "s" / name).symlink_to(tmp_path / "unmounted")
    assert_rejected(f"(2 in all): {tmp_path}/s/eel -> {tmp_path}/unmounted, {tmp_path}/s/fox", tmp_path)
    for name in ("eel", "fox"):
        (tmp_path / "s" / name).unlink()
    (tmp_path / "s" / "empty").mkdir()
    trees["t"][0].rename(trees["t"][0].with_suffix(".jp2"))
    output = get_output(build_plan(tmp_path))
    assert "have no images, and are not classes: empty" in output
    assert "(.jp2) are skipped: 1 in all" in output
    for file in trees["t"][1:4]:
        file.rename(file.with_suffix(".jp2"))
    assert_rejected(f"all in an unsupported format (1 in all): {tmp_path}/t/bird. Convert the .jp2 files", tmp_path)


def test_directory_with_only_an_archive_is_rejected_if_other_domain_has_that_class(tmp_path, trees):
    write_tree(tmp_path / "t", ["fox"])
    write_lines(tmp_path / "s" / "fox" / "Thumbs.db", [])
    build_plan(tmp_path)
    write_lines(tmp_path / "s" / "fox" / "photos.zip", [])
    assert_rejected("has files but no images in fox", tmp_path)


def test_split_directory_with_one_class_is_rejected(tmp_path):
    for domain in "st":
        write_tree(tmp_path / domain, ["full/bird", "full/car", "holdout/bird"])
    assert_rejected("contains full, holdout, which are not classes", tmp_path)


def test_target_images_that_are_in_the_source_are_not_scored(tmp_path, trees):
    for source_file, target_file in zip(trees["s"][::2], trees["t"][::2], strict=True):
        shutil.copy(source_file, target_file)
    execution = run_without_ray(write_study(tmp_path, **CUSTOM_DATA_SETTINGS), tmp_path / "out")
    assert "6 of 12 images of t are identical to images of s, and are not scored" in get_output(execution.plan)
    study.export(execution.output_directory, predictions=True)
    scored = pd.read_csv(execution.output_directory / "best" / "best.seed0.csv").dropna(subset="label")
    assert scored["path"].tolist() == list(map(str, trees["t"][1::2]))
    assert execution.runs["closed_accuracy"][0] == pytest.approx(100 * (scored["best_class"] == scored["label"]).mean())


def test_target_identical_to_source_is_rejected_or_excluded_from_grid(tmp_path, trees):
    assert_rejected("are the same 12 images", tmp_path, target="s")
    shutil.copytree(tmp_path / "s", tmp_path / "copy")
    assert_rejected("are the same 12 images", tmp_path, target="copy")
    write_tree(tmp_path / "copy", ["owl"])
    assert_rejected("leaves no image of a shared class to score", tmp_path, target="copy")
    plan = build_plan(tmp_path, source=..., target=..., grid={"source": ["s", "t"], "target": ["s", "t"]})
    assert [cell.base.task.name for cell in plan.cells] == ["s → t, closed", "t → s, closed"]
    assert "left out: 2 of the grid's 4." in get_output(plan)


def test_split_directories_with_compound_names_are_not_classes(tmp_path):
    for domain in "st":
        write_tree(tmp_path / domain / "splits", ["train_images/cat", "train_images/dog", "test1"])
        write_tree(tmp_path / domain / "classes", ["freight train", "passenger train"])
    assert_rejected(
        "contains test1, train_images, which are not classes", tmp_path, source="s/splits", target="t/splits"
    )
    assert build_plan(tmp_path, source="s/classes", target="t/classes").cells[0].base.task.setting == "closed"


def test_directories_that_directly_contain_images_are_classes_despite_recurring_subdirectories(tmp_path):
    for domain in "st":
        write_tree(tmp_path / domain, [f"{name}/{part}" for name in ("cat", "dog") for part in ("", "new", "old")])
    assert build_plan(tmp_path).cells[0].base.task.task.split.shared == ("cat", "dog")


def test_target_labels_that_are_in_the_target_are_counted(tmp_path, trees):
    for source_file, file in zip(trees["t"][:2], write_tree(tmp_path / "few", CLASSES), strict=False):
        shutil.copy(source_file, file)
    output = get_output(build_plan(tmp_path, target_labels="few"))
    assert "2 of the 9 images of few (target_labels) are also in t" in output


def test_image_in_two_class_directories_is_rejected(tmp_path, trees):
    shutil.copy(trees["s"][0], tmp_path / "s" / "bird" / "same label.png")
    build_plan(tmp_path)
    shutil.copy(trees["s"][1], tmp_path / "s" / "dog" / "copy.png")
    assert_rejected(f"{trees['s'][1]} is identical to {tmp_path}/s/dog/copy.png", tmp_path)


@pytest.mark.parametrize(("policy", "image_count"), [("drop", 11), ("keep", 29)])
def test_every_image_listed_under_two_labels_is_reported(policy, image_count, tmp_path):
    write_labeled_list(tmp_path / "t.txt", {"t/cat": 0, "t/dog": 1})
    lines = write_labeled_list(tmp_path / "s.txt", {"s/cat": 0, "s/dog": 1}, 10)
    write_lines(tmp_path / "s.txt", lines + [f"s/cat/{index}.png 1" for index in range(9)])
    with pytest.raises(
        InputError, match=f"9 images are under more than one label.*`label_conflicts: {policy}`"
    ) as error:
        build_plan(tmp_path, source="s.txt", target="t.txt")
    for index in range(9):
        assert f"s/cat/{index}.png has the label 0 on line {index + 1}, and 1 on line {index + 21}" in str(error.value)
    study_task = build_study_task(tmp_path, source="s.txt", target="t.txt", label_conflicts=policy)
    assert (len(study_task.task.source), study_task.task.split.shared) == (image_count, ("cat", "dog"))


def test_unknown_classes_of_one_image_are_split_as_one_group(tmp_path, trees):
    write_tree(tmp_path / "t", [f"rare{index}" for index in range(10)], 1)
    ground_truth = build_study_task(tmp_path).ground_truth
    assert ground_truth.select[ground_truth.labels == UNKNOWN].sum() == 3


@pytest.mark.parametrize("directories", [["day1", "day2"], ["day1/a", "day1/b", "day2/a", "day2/b"], ["day1", "."]])
def test_error_for_unlabeled_tree_suggests_unlabeled_target(directories, tmp_path, trees):
    write_tree(tmp_path / "days", directories)
    assert_rejected("set `unlabeled_target: true`", tmp_path, target="days", setting="open")
    study_task = build_study_task(tmp_path, target="days", setting="open", unlabeled_target=True)
    assert (study_task.ground_truth, len(study_task.task.target)) == (None, 3 * len(directories))


def test_latin_1_class_name_is_stored_with_escaped_bytes(tmp_path, trees):
    for domain in "st":
        write_tree(tmp_path / domain, [os.fsdecode(b"caf\xe9")])
    execution = run_without_ray(write_study(tmp_path, **CUSTOM_DATA_SETTINGS), tmp_path / "out", job_limit=0)
    assert "caf\\xe9" in execution.plan.cells[0].base.task.task.split.shared
