"""List files in the forms that users write, compared with the equivalent class directories."""

import re
import shutil

import numpy as np
import pytest

from study.storage.store import StoreReader
from tests.custom_data import (
    CUSTOM_DATA_SETTINGS,
    SOURCE_CLASSES,
    TARGET_CLASSES,
    assert_rejected,
    build_base_configuration,
    compute_identity,
)
from tests.photos import write_class_directories, write_list
from tests.studies import load_plan, run_without_ray, write_study


def assign_numbers(lines, order, root):
    """Make each path relative to `root`, and replace its class by the index in `order`, or by `len(order)`."""
    return [(path.relative_to(root), order.index(name) if name in order else len(order)) for path, name in lines]


def test_directories_and_list_produce_identical_predictions(tmp_path, files, monkeypatch):
    for name in "st":  # numbered in reverse order, with one label for all unknown classes
        write_list(tmp_path / f"{name}.txt", assign_numbers(files[name][::-1], SOURCE_CLASSES[::-1], tmp_path))
    outputs = []
    for suffix in ("", ".txt"):
        monkeypatch.setenv("STUDY_CACHE", str(tmp_path / f"cache{suffix}"))
        path = write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"source": f"s{suffix}", "target": f"t{suffix}"})
        execution = run_without_ray(path, tmp_path / f"out{suffix}")
        outputs.append(
            (
                StoreReader(execution.output_directory)
                .get_run_directory(execution.trained_specs[0].hash)
                .read_outputs()
                .logits,
                execution.runs["h_score"].tolist(),
            )
        )
    np.testing.assert_equal(*outputs)


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "  \n\n").rstrip(),
        lambda text: text.replace(".png ", ".png\t"),
        lambda text: "path,label\n" + re.sub(r"(.*png) (.*)", r'"\1",\2', text),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("\n", ".0\n"),
        lambda text: text + text,
        lambda text: re.sub(r" (\d)\n", r" \1.000E+00\n", text),
        lambda text: "Label;Remarks;File name;\n" + re.sub(r"(.*png) (.*)", r"\2;seen, once;\1;", text),
        lambda text: re.sub(r"t/(\w+)/(.*png) .*", r"t/\1/\2 \1", text).replace(" back_pack", " Back Pack"),
        lambda text: text.replace("t/", "/home/someone/data/t/images/"),
    ],
)
def test_reformatted_list_has_same_identity_as_directories(reformat, tmp_path, files):
    path = write_list(tmp_path / "t.txt", assign_numbers(files["t"], TARGET_CLASSES, tmp_path))
    path.write_bytes(reformat(path.read_text()).encode())
    assert compute_identity(tmp_path, target="t.txt") == compute_identity(tmp_path)


def test_flat_list_is_matched_to_other_list_by_number(tmp_path, files):
    write_list(tmp_path / "s.txt", assign_numbers(files["s"], SOURCE_CLASSES[::-1], tmp_path))
    (tmp_path / "flat").mkdir()
    flat = [(tmp_path / "flat" / f"{i}.png", name) for i, (_, name) in enumerate(files["t"])]
    for (old, _), (new, _) in zip(files["t"], flat, strict=True):
        shutil.copy(old, new)
    write_list(tmp_path / "t.txt", assign_numbers(flat, SOURCE_CLASSES[::-1], tmp_path))
    configuration = build_base_configuration(tmp_path, source="s.txt", target="t.txt")
    assert (
        configuration.task.ground_truth.labels.tolist()
        == build_base_configuration(tmp_path).task.ground_truth.labels.tolist()
    )


def test_differently_numbered_lists_are_matched_by_name_with_warning(tmp_path, files):
    write_list(tmp_path / "s.txt", assign_numbers(files["s"], SOURCE_CLASSES, tmp_path))
    write_list(tmp_path / "t.txt", assign_numbers(files["t"], TARGET_CLASSES, tmp_path))
    plan = load_plan(write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"source": "s.txt", "target": "t.txt"}))
    assert plan.cells[0].base.identity == compute_identity(tmp_path)
    assert "mug is 2 in s and 1 in t" in next(iter(plan.resolver.task_loader.warnings))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: [*lines, (lines[0][0], 3)], "has the label 0 on line 1, and 3 on line 17"),
        (lambda lines: [(lines[0][0], 3), *lines[1:]], "conflict: back_pack is class 3 on line 1, and 0 on line 2"),
        (
            lambda lines: [(path, max(n - 1, 0)) for path, n in lines],
            "conflict: t assigns the label 0 to back_pack, mug, which are not one class of s",
        ),
        (lambda lines: [*lines, ("t/mug/missing.png", 1)], "1 of its 17 images are not beside it or under"),
        (lambda lines: [*lines[:5], (lines[5][0], "")], "line 6 has no class"),
        (lambda lines: [*lines[:2], ("t/mug/photo", 1)], "line 3 is 't/mug/photo 1'"),
        (lambda lines: [(f"/far/away/{path.parent.name}/x.png", n) for path, n in lines], "such as /far/away/"),
        (lambda lines: [*lines[:5], (lines[5][0], "NaN")], "line 6 has the label 'NaN', but most labels are integers"),
        (lambda lines: [], "it lists no images"),
    ],
)
def test_invalid_list_is_rejected_with_line_numbers(edit, message, tmp_path, files):
    write_list(tmp_path / "t.txt", edit(assign_numbers(files["t"], TARGET_CLASSES, tmp_path)))
    assert_rejected(message, tmp_path, target="t.txt")


def test_paths_from_another_machine_that_match_two_directories_are_rejected(tmp_path, files):
    shutil.copytree(tmp_path / "t", tmp_path / "data" / "t")
    write_list(
        tmp_path / "t.txt", [(f"/far/{path}", n) for path, n in assign_numbers(files["t"], TARGET_CLASSES, tmp_path)]
    )
    assert_rejected(
        "its 16 paths, such as /far/t/back_pack/photo 0.png, match more than one directory",
        tmp_path,
        target="t.txt",
    )


def test_integer_directory_names_are_not_treated_as_list_numbers(tmp_path):
    for name, order in (("s", "012"), ("t", "120")):
        write_list(
            tmp_path / f"{name}.txt",
            assign_numbers(write_class_directories(tmp_path / name, "012"), list(order), tmp_path),
        )
    assert compute_identity(tmp_path, source="s.txt", target="t.txt") == compute_identity(tmp_path)


def test_one_number_for_two_spellings_is_reported(tmp_path):
    for name, classes in (("s", ["ant", "bee", "cat"]), ("t", ["ant", "bees", "cat"])):
        lines = assign_numbers(write_class_directories(tmp_path / name, classes), classes, tmp_path)
        write_list(tmp_path / f"{name}.txt", [*lines, (f"{name}/ant/.ipynb_checkpoints/x.png", 0)])
    plan = load_plan(write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"source": "s.txt", "target": "t.txt"}))
    assert "1 is bee and bees" in next(iter(plan.resolver.task_loader.warnings))
