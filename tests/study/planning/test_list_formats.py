"""The text of list files, and the directories that their paths are relative to."""

import shutil

import pytest

from tests.custom_data import assert_rejected
from tests.generated_domains import (
    build_plan,
    build_study_task,
    get_output,
    get_target_labels,
    write_labeled_list,
    write_lines,
    write_tree,
)
from tests.studies import load_plan

LISTS = {"source": "s.txt", "target": "t.txt"}


@pytest.fixture
def labels(tmp_path):
    """The label of each image of a flat target, in `t`. The source is `s.txt`."""
    write_labeled_list(tmp_path / "s.txt", {"s/cat": 0, "s/dog": 1})
    return {file: index % 2 for index, file in enumerate(write_tree(tmp_path, ["t"], 6))}


def write_target_list(directory, labels, header, row, name="t.txt", encoding="utf-8"):
    rows = [row.format(name=file.name, stem=file.stem, label=label) for file, label in labels.items()]
    (directory / name).write_bytes("\r\n".join([header, *rows]).encode(encoding))


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("img_id,img_filename,y,split,place_filename", "7,t/{name},{label},0,/b/beach.jpg", "utf-8"),
        ("image_id,label", "t/{name},{label}", "utf-8"),
        ("image_id,label", "{stem},{label}", "utf-8"),
        ("id,breed", "{stem},{label}", "utf-8"),
        ("sep=,\r\npath,label", "t/{name},{label}", "utf-8"),
        ("Données, été 2024;\r\n;\r\npath;label", "t/{name};{label},0", "cp1252"),
        ("path,notes,label", 't/{name},"blurred,\r\n\r\nsee ""log""",{label}', "utf-8"),
        ("Datei\tKlasse", "t\\{name}\t{label}", "utf-16"),
        (",file,class", "3,t/{name},{label}", "utf-8-sig"),
        ("", "T\\{stem}.PNG {label}", "utf-8"),
        ("label path", "{label} t/{name}", "utf-8"),
        ('"path" "label"', '"7" "t/{name}" {label}', "utf-8"),
        ("image_id,path,label,label_idx", "{name},t/{name},{label},9", "utf-8"),
        ("path label site", "t/{name} {label} 2", "utf-8"),
        ("Images of the target", "t/{name} {label}", "utf-16"),
    ],
)
def test_table_formats_and_encodings_are_parsed(header, row, encoding, labels, tmp_path):
    write_target_list(tmp_path, labels, header, row, encoding=encoding)
    assert get_target_labels(build_study_task(tmp_path, **LISTS)) == labels


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("", "t/{name} {label} 2", "line 2 is 't/0.png 0 2', but it has another column after its label (6 such lines"),
        ("", "t/{name} {label} clinic", "has another column after its label"),
        ("", "{label} t/{name}", "add a header that names each column, such as `label path`"),
        ("file,species,genus", "t/{name},{label},0", "columns file, species, genus, and it is ambiguous which of them"),
        ("file,split", "t/{name},{label}", "Name the column of images `path` and the column of classes `label`"),
        ("path,label", "t/{name},{label},5", "line 2 is 't/0.png,0,5', but it should have"),
        ("path,label,notes", 't/{name},{label},"7 in', "line 2 is"),
        ("path,label", "t/{name},#N/A", "'#N/A', which marks a missing value"),
        ("path,label", "t/{name},café", "legacy encoding (6 such lines"),
    ],
)
def test_ambiguous_table_is_rejected_with_line_number(header, row, message, labels, tmp_path):
    write_target_list(tmp_path, labels, header, row, encoding="cp1252")
    assert_rejected(message, tmp_path, **LISTS)


def test_comment_after_label_is_rejected(labels, tmp_path):
    commented_labels = {file: f"{label} blurry" if file.stem in "02" else label for file, label in labels.items()}
    write_target_list(tmp_path, commented_labels, "", "t/{name} {label}")
    assert_rejected("has another column after its label (2 such lines: 2, 4)", tmp_path, **LISTS)


def test_file_names_resolve_to_unique_directory_beside_list(labels, tmp_path):
    write_target_list(tmp_path, labels, "", "{name} {label}", "t_labels.txt")
    lists = LISTS | {"target": "t_labels.txt"}
    assert get_target_labels(build_study_task(tmp_path, **lists)) == labels
    write_tree(tmp_path, ["other"], 6)
    assert_rejected(f"match more than one directory: {tmp_path}/other, {tmp_path}/t.", tmp_path, **lists)
    write_tree(tmp_path, ["other"], 9)  # a larger split that reuses the names
    assert get_target_labels(build_study_task(tmp_path, **lists)) == labels
    (tmp_path / "t" / "0.png").unlink()
    assert_rejected("1 of its 6 images are not beside it", tmp_path, **lists)


def test_paths_resolve_from_parent_of_list_directory_and_two_roots_are_rejected(tmp_path):
    root = tmp_path / "SET"
    (root / "image_list").mkdir(parents=True)
    for name in "st":
        write_labeled_list(root / f"{name}.txt", {f"{name}/cat": 0, f"{name}/dog": 1})
        (root / f"{name}.txt").rename(root / "image_list" / f"{name}.txt")
    lists = {role: f"SET/image_list/{name}" for role, name in LISTS.items()}
    shutil.copytree(root, tmp_path / "data" / "copy")
    plan = build_plan(tmp_path, **lists)
    assert all(root in path.parents for path in get_target_labels(plan.cells[0].base.task))
    assert get_output(plan).endswith(f"t.txt are read from {root}")
    build_plan(tmp_path, data="SET", **lists)
    expected_message = f"match more than one directory: {root}, {tmp_path}/data."
    shutil.copytree(root, tmp_path / "data", dirs_exist_ok=True)
    assert_rejected(expected_message, tmp_path, **lists)


def test_lists_with_same_file_name_are_named_after_their_directories(tmp_path):
    paths = [f"{name}/image_list.txt" for name in ("train", "clinic", "field")]
    for path in paths:
        write_labeled_list(tmp_path / path, {"cat": 0, "dog": 1})
    assert build_study_task(tmp_path, source=paths[0], target=paths[1]).name == "train → clinic, closed"
    write_labeled_list(tmp_path / "s.txt", {"s/cat": 0, "s/dog": 1})
    plan = build_plan(tmp_path, source="s.txt", target=..., grid={"target": paths[1:]})
    assert [cell.base.task.name for cell in plan.cells] == ["s → clinic, closed", "s → field, closed"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_study_file_is_read_in_windows_encodings(encoding, tmp_path):
    lines = ["# Étude", "source: fonts", "target: handwriting", "backbone: small", "steps: 7"]
    write_lines(tmp_path / "expected.yaml", lines)
    (tmp_path / "windows.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    actual, expected = (load_plan(tmp_path / f"{name}.yaml").cells[0].base.identity for name in ("windows", "expected"))
    assert actual == expected
