"""Which images share a class, within a domain and across two, and which classes `classes` selects."""

from dataclasses import asdict

import pytest

from tests.custom_data import assert_rejected
from tests.generated_domains import (
    build_plan,
    build_study_task,
    get_directory_matches,
    get_output,
    get_source_labels,
    get_target_labels,
    write_labeled_list,
    write_lines,
    write_numbered_lists,
    write_tree,
)
from trainables.data.published_splits import OFFICE_31

FRUITS = "pear:0 plum:1 apple:2 fig:3"
SIX_CLASSES = "f:0 e:1 d:2 c:3 b:4 a:5"


def get_roles(study_task):
    return [sorted(role) for role in asdict(study_task.task.split).values()]


@pytest.mark.parametrize("suffix", ["", ".txt"])
@pytest.mark.parametrize(
    "names", [["Q", "q", "grade2", "grade2-"], ["01", "1", "2"], ["1e1", "10", "2e1", "2f1", "2g1"], [*"0123456789AB"]]
)
def test_different_names_in_one_domain_are_different_classes(names, suffix, tmp_path):
    for domain in "st":
        files = write_tree(tmp_path / domain, names)
        flat = [file.rename(tmp_path / f"{domain}{index}.png") for index, file in enumerate(files if suffix else [])]
        rows = [f"{new.name},{old.parent.name}" for old, new in zip(files, flat, strict=False)]
        write_lines(tmp_path / f"{domain}.txt", ["path,label", *rows])
    study_task = build_study_task(tmp_path, source=f"s{suffix}", target=f"t{suffix}")
    assert get_roles(study_task) == [sorted(names), [], []]


def test_equal_names_match_first_and_others_only_if_unambiguous(tmp_path):
    write_tree(tmp_path / "s", ["Q", "q", "back_pack", "1", "mug"])
    write_tree(tmp_path / "t", ["q", "Back Pack", "-1", "mug", "Mug"])
    assert get_directory_matches(build_study_task(tmp_path)) == "-1=? Back Pack=back_pack Mug=? mug=mug q=q"
    selected = build_study_task(tmp_path, classes={"shared": ["q", "mug"], "source_private": ["Q"]})
    assert get_roles(selected) == [["mug", "q"], ["Q"], []]
    write_tree(tmp_path / "s", ["backpack"])
    assert_rejected("match in more than one way: Back Pack and back_pack or backpack", tmp_path)


@pytest.mark.parametrize(
    ("source", "target", "expected", "rule"),
    [
        ("real:0 fake:1", "real:0 deepfakes:1 face2face:1", "deepfakes=fake face2face=fake real=real", "number"),
        ("real:0 gan:1 swap:1", "real:0 fake:1", "fake=gan+swap real=real", "number"),
        ("k01:0 k02:1", "fig:0 pear:1 sock:2 lamp:2", "fig=k01 lamp=? pear=k02 sock=?", "number"),
        ("k01:0 k02:1", "blur/k01:0 blur/k02:1 odd/k01:3", "k01=? k01=k01 k02=k02", "number"),
        (
            FRUITS,
            "a/pear:0 a/plum:1 a/apple:2 a/fig:3 b/pear:7",
            "apple=apple fig=fig pear=? pear=pear plum=plum",
            "number",
        ),
        ("cat:0 dog:1", "cat:0 dog:1 owl:-1 rat:-1", "cat=cat dog=dog owl=? rat=?", "number"),
        ("cat:0 dog:1 fox:2", "cat:0 dog:1 fox:-1", "cat=cat dog=dog fox=?", "number"),
        ("yak:0 cat:1 plane:2", "yak:0 cat:1 aeroplane:2", "aeroplane=plane cat=cat yak=yak", "number"),
        ("ant:0 bee:1 cat:2", "ant:0 bees:1 cat:2", "ant=ant bees=bee cat=cat", "number"),
        ("cat:0 dog:1", "dog:0 cat:1 owl:2", "cat=cat dog=dog owl=?", "directory name"),
        ("cat:0 dog:1", "dog:0", "dog=dog", "directory name"),
        ("cat:0 dog:1 fox:2", "cat:0 dog:1 owl:2", "cat=cat dog=dog owl=?", "directory name"),
        ("mug:0 bike:1 bottle:2", "mug:0 bike:1 pen:2", "bike=bike mug=mug pen=?", "directory name"),
        ("yak:0 cat:1 fox:2 ant:3", "yak:0 cat:1 owl:2 bee:3", "bee=? cat=cat owl=? yak=yak", "directory name"),
        (
            "class0:0 class1:1 class2:2",
            "class0:0 class1:1 class5:2",
            "class0=class0 class1=class1 class5=?",
            "directory name",
        ),
        (
            "mug:0 bike:1 pen:2 mouse:3",
            "mug:0 bike:1 ruler:2 phone:2",
            "bike=bike mug=mug phone=? ruler=?",
            "directory name",
        ),
        (
            "cat:0 dog:0 bus:1 car:1",
            "cat:1 dog:1 bus:0 car:0",
            "bus=bus+car car=bus+car cat=cat+dog dog=cat+dog",
            "directory name",
        ),
        ("yak:0 sofa:1 cat:2", "yak:0 couch:1 cat:2", "cat=cat couch=sofa yak=yak", "number"),
        ("ant:0 bee:1 bird:2", "ant:0 bee:1 crow:2 owl:2", "ant=ant bee=bee crow=bird owl=bird", "number"),
    ],
)
def test_numbered_lists_are_matched_by_the_reported_rule(source, target, expected, rule, tmp_path):
    plan = build_plan(tmp_path, **write_numbered_lists(tmp_path, source, target))
    assert get_directory_matches(plan.cells[0].base.task) == expected
    assert f"Classes are matched by {rule} (" in get_output(plan)


@pytest.mark.parametrize(
    ("source", "target", "by_name", "by_number"),
    [
        ("yak:0 cat:1 fox:2", "yak:0 cat:1 owl:2", (2, 1, 1), (3, 0, 0)),
        ("yak:0 cat:1 fox:2", "yak:0 owl:1 bee:2", (1, 2, 2), (3, 0, 0)),
        ("yak:0 cat:1 fox:2 gnu:3", "yak:0 cat:1 owl:2 pig:2", (2, 2, 2), (3, 1, 0)),
    ],
)
def test_lists_that_may_be_numbered_separately_require_match_classes(source, target, by_name, by_number, tmp_path):
    lists = write_numbered_lists(tmp_path, source, target)
    assert_rejected("If those are different classes, set `match_classes: name`", tmp_path, **lists)
    for rule, expected in (("name", by_name), ("number", by_number)):
        assert build_study_task(tmp_path, **lists, match_classes=rule).task.split.counts == expected


@pytest.mark.parametrize(
    ("target", "rule", "expected"),
    [("dog:0 cat:1", "number", "cat=dog dog=cat"), ("cat:0 owl:1", "name", "cat=cat owl=?")],
)
def test_match_classes_overrides_the_rule(target, rule, expected, tmp_path):
    lists = write_numbered_lists(tmp_path, "cat:0 dog:1", target)
    assert get_directory_matches(build_study_task(tmp_path, **lists, match_classes=rule)) == expected


def test_minus_one_is_unknown_in_a_flat_target_and_rejected_in_a_source(tmp_path):
    lists = write_numbered_lists(tmp_path, "cat:0 dog:1", "flat:0")
    files = write_tree(tmp_path, ["flat"], 6)
    write_lines(tmp_path / "t.txt", [f"flat/{file.name} {index % 3 - 1}" for index, file in enumerate(files)])
    labels = get_target_labels(build_study_task(tmp_path, **lists))
    assert [labels[file] for file in files] == [-1, 0, 1, -1, 0, 1]
    assert_rejected(
        "a source has no unknown classes. Remove or relabel each such line (2 in all",
        tmp_path,
        source="t.txt",
        target="s.txt",
    )


def test_minus_one_is_unknown_inside_a_class_directory(tmp_path):
    lists = write_numbered_lists(tmp_path, "cat:0 dog:1", "cat:0 dog:1")
    lines = (tmp_path / "t.txt").read_text().splitlines()
    write_lines(tmp_path / "t.txt", ["t/cat/0.png -1", *lines[1:]])
    labels = get_target_labels(build_study_task(tmp_path, **lists))
    assert [labels[path] for path in sorted(labels)] == [-1, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("target", ["t", "t.txt"])
def test_label_noise_is_rejected_unless_match_classes_is_number(target, tmp_path):
    write_labeled_list(tmp_path / "t.txt", {"t/cat": 0, "t/dog": 1})
    lines = write_labeled_list(tmp_path / "s.txt", {"s/cat": 0, "s/dog": 1}, 10)
    lines[3], lines[14] = "s/cat/3.png 1", "s/dog/4.png 0"
    write_lines(tmp_path / "s.txt", lines)
    message = "2 of 20 lines differ from their directory's label (4, 15). Correct them, or set `match_classes: number`"
    assert_rejected(message, tmp_path, source="s.txt", target=target)
    study_task = build_study_task(tmp_path, source="s.txt", target=target, match_classes="number")
    labels = get_source_labels(study_task)
    assert [f"{path.relative_to(tmp_path)} {labels[path]}" for path in sorted(labels)] == lines
    assert get_roles(study_task) == [["cat", "dog"], [], []]


@pytest.mark.parametrize(
    "classes",
    [
        {"shared": 2, "source_private": 1, "unknown": 1},
        {"shared": [0, 1], "source_private": [2], "unknown": [3]},
        {"shared": ["pear", 1], "source_private": 1, "unknown": 1},
    ],
)
def test_classes_are_counted_and_named_by_list_number(classes, tmp_path):
    study_task = build_study_task(tmp_path, **write_numbered_lists(tmp_path, FRUITS, FRUITS), classes=classes)
    assert get_roles(study_task) == [["pear", "plum"], ["apple"], ["fig"]]


@pytest.mark.parametrize("suffix", ["", ".txt"])
def test_counts_of_published_split_select_that_split(suffix, tmp_path):
    for domain in "st":
        labels = {f"{domain}/{name}": number for number, name in enumerate(sorted(OFFICE_31.classes))}
        write_labeled_list(tmp_path / f"{domain}.txt", labels, 1)
    classes = {"shared": 10, "source_private": 10, "unknown": 11}
    study_task = build_study_task(tmp_path, source=f"s{suffix}", target=f"t{suffix}", classes=classes)
    assert get_roles(study_task) == [sorted(role) for role in vars(OFFICE_31.splits["open_partial"]).values()]


@pytest.mark.parametrize(("count", "expected"), [(3, ["a", "c"]), (2, ["c"])])
def test_class_missing_from_target_is_reported_and_does_not_shift_other_roles(count, expected, tmp_path):
    lists = write_numbered_lists(tmp_path, SIX_CLASSES, SIX_CLASSES.replace("b:4", ""))
    plan = build_plan(tmp_path, **lists, classes={"shared": 2, "source_private": 1, "unknown": count})
    assert get_roles(plan.cells[0].base.task) == [["e", "f"], ["d"], expected]
    assert "a domain is missing b." in get_output(plan)


@pytest.mark.parametrize("target_labels", [{"cat": 1, "dog": 0}, {"cat": 0, "dog": 1}])
def test_list_with_text_and_integer_labels_is_matched_as_numbered_list(target_labels, tmp_path):
    for domain, labels in {"s": {"cat": 0, "dog": 1}, "t": target_labels | {"owl": "other", "elk": "other"}}.items():
        files = write_tree(tmp_path / domain, list(labels))
        lines = [f"{file.relative_to(tmp_path)} {labels[file.parent.name]}" for file in files]
        write_lines(tmp_path / f"{domain}.txt", lines)
    study_task = build_study_task(tmp_path, source="s.txt", target="t.txt")
    assert get_directory_matches(study_task) == "cat=cat dog=dog elk=? owl=?"
