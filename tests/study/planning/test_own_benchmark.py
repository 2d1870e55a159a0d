"""`pair` with the user's domains, pooled sources and `max_images_per_class`."""

import random
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image

from analysis.display.names import DisplayNames
from study.config.arguments.locations import format_study_argument
from study.config.domains.names import assign_domain_names
from study.config.loader import load_document
from study.config.overrides import parse_overrides
from study.planning.plan import build_plan, check_without_data
from study.scheduling.metadata import build_metadata
from tests.custom_data import CUSTOM_DATA_SETTINGS, assert_rejected, build_base_configuration, compute_identity
from tests.photos import write_class_directories, write_image, write_list
from tests.studies import load_plan, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.data.images import image_cache
from trainables.errors import InputError
from trainables.storage.digests import compute_file_digest

CLASSES = {"a": ["cat", "dog"], "b": ["Dog", "fox"], "t": ["cat", "dog", "owl"]}
IMAGE_COUNT = 8  # per class


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    for name, classes in CLASSES.items():
        write_class_directories(tmp_path / "project" / name, classes, IMAGE_COUNT)
    return tmp_path / "project"


@pytest.fixture
def decoded_paths(monkeypatch):
    paths, load_image = [], image_cache._load_image
    monkeypatch.setattr(image_cache, "_load_image", lambda path, *args: paths.append(path) or load_image(path, *args))
    return paths


def write_benchmark(project, name="tiny.yaml", **settings):
    return write_study(project, name, **CUSTOM_DATA_SETTINGS | {"source": "a"} | settings)


def run_fake(path, output_directory, **overrides):
    return run_without_ray(path, output_directory, execute=build_fake_run_function(lambda _: "complete"), **overrides)


def write_numbered_list(project, domain, numbers):
    paths = sorted((project / domain).glob("*/*.png"))
    lines = [(path.relative_to(project), numbers[path.parent.name]) for path in paths]
    return write_list(project / f"{domain}.txt", lines).name


def list_images(subset):
    return [subset.domain.images[row] for row in subset.rows]


def list_cell_names(plan):
    return [(*cell.labels.values(), cell.base.task.name) for cell in plan.cells]


def test_pair_gives_every_ordered_pair_with_the_runs_of_a_single_task(project):
    list_name = write_numbered_list(project, "b", {"Dog": 0, "fox": 1})
    path = write_benchmark(project, source=..., target=..., grid={"pair": ["a", list_name, "t"]})
    plan = load_plan(path)
    names = ["a → b", "a → t", "b → a", "b → t", "t → a", "t → b"]
    assert [cell.labels["pair"] for cell in plan.cells] == names
    assert [cell.base.task.name.partition(",")[0] for cell in plan.cells] == names
    assert len(load_plan(path, pair="b->t").cells) == 1
    assert plan.cells[3].base.identity == compute_identity(project, source="b", target="t")


def test_pair_and_pool_paths_in_overrides_and_dicts_start_at_the_working_directory(project, monkeypatch):
    path = write_benchmark(project / "studies", source=..., target=..., grid={"pair": "office31"})
    monkeypatch.chdir(project)
    presets = load_document(str(path), parse_overrides(["pair=[a, USPS]"])).content["grid"]["pair"]
    assert presets["a → usps"] == {"source": str(project / "a"), "target": "usps"}
    pooled = load_plan(path, **parse_overrides(["source=[b, a]", "target=t"])).cells[0].base
    inline_study = yaml.safe_load(path.read_text()) | {"grid": None, "source": (Path("a"), "b"), "target": "t"}
    inline_plan = build_plan(load_document(format_study_argument(inline_study), {}), project)
    assert inline_plan.cells[0].base.identity == pooled.identity


def test_domain_names_are_unique():
    rng = random.Random(0)
    for _ in range(300):
        paths = {"/" + "/".join(rng.choices(["p", "q", "images"], k=rng.randint(2, 4))) for _ in range(6)} | {"p"}
        assert len(set(assign_domain_names(paths).values())) == len(paths)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pair": ["a", "t", "./a"]}, "/a twice; remove one"),
        ({"pair": ["a"]}, "list two or more domains"),
        ({"pair": ["office31", "a"]}, "pair has a, which is not a data set"),
        ({"pair": [["a", "b"], "t"]}, "each item should be one domain"),
        ({"source": ["a", "b", "./a"]}, "/a twice; remove one"),
        ({"source": ["a", "copy"]}, "/copy, which are the same 16 images"),
        ({"source": ["a", "t"]}, "Remove it from the list in `source`"),
        ({"source": []}, "should be one domain, or a list of domains to pool"),
        ({"source": [["a", "b"]]}, "should be one domain, or a list of domains to pool"),
        ({"source": ["a", "t/owl"]}, "owl has no labels"),
        ({"max_images_per_class": 0}, "max_images_per_class is 0, but it should be greater than or equal to 1"),
        (
            {"grid": {"max_images_per_class": [4, None]}, "search": {"across": "max_images_per_class"}},
            "would select on the test images of another",
        ),
    ],
)
def test_invalid_domain_lists_are_rejected(project, settings, message):
    shutil.copytree(project / "a", project / "copy")
    assert_rejected(message, project, **{"source": "a"} | settings)


def test_pool_equals_a_merged_directory_in_any_order_and_format(project):
    shutil.copytree(project / "a", project / "merged")
    for name in CLASSES["b"]:
        shutil.copytree(project / "b" / name, project / "merged" / name.lower() / "b")
    first_list = write_numbered_list(project, "a", {"cat": 0, "dog": 1})
    conflicting_list = write_numbered_list(project, "b", {"Dog": 0, "fox": 1})
    expected = compute_identity(project, source="merged", class_level="outer")
    for source in (["a", "b"], ["b", "a"], ["a", conflicting_list], [conflicting_list, first_list]):
        configuration = build_base_configuration(project, source=source)
        assert configuration.identity == expected
        assert configuration.task.name == "a + b → t, open_partial"
    assert compute_identity(project, source=["a"]) == compute_identity(project, source="a")


def test_lists_without_class_directories_are_pooled_by_number(project):
    lines = [(write_image(project / "flat" / f"{index}.png"), index % 3) for index in range(6)]
    write_list(project / "flat.txt", lines)
    source = [write_numbered_list(project, "a", {"cat": 0, "dog": 1}), "flat.txt"]
    pool = build_base_configuration(project, source=source).task.task.source.domain
    assert Counter(pool.labels.tolist()) == {"cat": 10, "dog": 10, "2": 2}
    assert_rejected("flat has no class in common with the other sources, because", project, source=["a", "flat.txt"])


def test_label_conflicts_applies_across_pooled_sources(project):
    shutil.copy(project / "a" / "cat" / "photo 0.png", project / "b" / "fox" / "copy.png")
    assert_rejected("a + b: 1 image is under more than one label", project, source=["a", "b"])
    plan = load_plan(write_benchmark(project, source=["a", "b"], label_conflicts="drop"))
    plan.prepare_cache()
    assert len(np.load(plan.cells[0].base.build_run_spec(0).data.source.pixels_path)) == 4 * IMAGE_COUNT - 1


def test_pool_on_an_axis_reuses_the_decoded_images_of_its_parts(project, decoded_paths):
    grid = {"source": ["a", ["b", "a"], ["a", "t"], ["a", "b", "t"]]}
    plan = load_plan(write_benchmark(project, source=..., grid=grid, exclude={"source": [["t", "b", "a"]]}, crop=False))
    assert list_cell_names(plan) == [("a", "a → t, open"), ("a + b", "a + b → t, open_partial")]
    assert "left out: 1 of the grid's 3" in next(iter(plan.resolver.task_loader.warnings))
    plan.prepare_cache()
    assert sorted(decoded_paths) == sorted(project.glob("*/*/*.png"))
    pooled = plan.cells[1].base
    images = [
        Image.open(path).resize((8, 8), Image.Resampling.BILINEAR) for path in list_images(pooled.task.task.source)
    ]
    np.testing.assert_array_equal(np.load(pooled.build_run_spec(0).data.source.pixels_path), np.stack(images))


def test_frozen_pool_reuses_the_features_of_its_parts(project, capsys):
    torch.save(timm.create_model("test_resnet").state_dict(), project / "weights.pt")
    settings = {"freeze": True, "backbone": "test_resnet.r160_in1k", "weights": "weights.pt", "method": "dance"}
    plan = load_plan(write_benchmark(project, source=..., grid={"source": ["a", "b", ["a", "b"]]}, **settings))
    plan.prepare_cache()
    assert re.findall("features of (.*)", capsys.readouterr().out) == ["a", "t", "b"]

    def load_features_by_image(cell):
        features = np.load(cell.base.build_run_spec(0).data.source.features_path)
        return dict(zip(cell.base.task.task.source.domain.images, features.tolist(), strict=True))

    first_features, second_features, pool_features = map(load_features_by_image, plan.cells)
    assert pool_features == first_features | second_features


def test_pool_has_a_short_display_name(project):
    metadata = build_metadata(load_plan(write_benchmark(project, source=["a", "b"], max_images_per_class=4)))
    names, (task,) = DisplayNames(metadata, {"a": "Aerial", "b": "Street"}), metadata.tasks
    assert names.get_task_name(task) == "Aerial + Street → t, open_partial, max 4 per class"
    assert names.get_short_task_name(task) == "A+S→t"


@pytest.mark.parametrize("source", ["a", ["a", "b"]])
def test_subsample_is_the_first_images_by_content_and_only_those_are_decoded(project, decoded_paths, source):
    plan = load_plan(write_benchmark(project, source=source, max_images_per_class=3))
    plan.check_inputs()
    expected_paths = []
    for subset, domains in zip(plan.cells[0].base.task.task.subsets, (source, "t"), strict=True):
        files = sorted((path for name in domains for path in project.glob(f"{name}/*/*")), key=compute_file_digest)
        for name in ("cat", "dog", "fox", "owl"):
            expected_paths += [path for path in files if path.parent.name.lower() == name][:3]
        assert set(list_images(subset)) <= set(expected_paths)
    assert sorted(decoded_paths) == sorted(expected_paths)
    decoded_paths.clear()
    plan.prepare_cache()
    assert sorted(decoded_paths) == sorted(expected_paths)


def test_subsample_ignores_file_names_and_never_selects_on_the_complete_test_part(project):
    def list_select_images(**settings):
        task = build_base_configuration(project, source="a", **settings).task
        return set(np.array(list_images(task.task.target))[task.ground_truth.select])

    assert list_select_images(max_images_per_class=4) < list_select_images()
    expected = compute_identity(project, source="a", max_images_per_class=4)
    for index, path in enumerate(sorted(project.glob("*/*/*.png"), reverse=True)):
        path.rename(path.with_name(f"{index}.png"))
    assert compute_identity(project, source="a", max_images_per_class=4) == expected
    unlimited = build_base_configuration(project, source="a", max_images_per_class=IMAGE_COUNT)
    assert unlimited.identity == compute_identity(project, source="a") != expected
    assert unlimited.task.max_images_per_class is None


def test_unlabeled_target_limit_scales_with_source_class_count(project):
    write_class_directories(project / "labeled", CLASSES["t"], 5)
    task = build_base_configuration(project, source="a", target_labels="labeled", max_images_per_class=3).task.task
    assert list(map(len, task.subsets)) == [6, 6, 9]
    assert list_images(task.target) == sorted(project.glob("t/*/*"), key=compute_file_digest)[:6]


def test_pooled_pilot_search_is_reported_exported_and_moved(project):
    (project / "paper.csv").write_text(
        'row,column,metric,value\nX,"a + b → t, open_partial, max 4 per class",h_score,50'
    )
    search = {"trials": 2, "seeds": 1, "space": ["tau"]}
    path = write_benchmark(
        project, source=["b", "a"], max_images_per_class=4, search=search, report={"published": "paper.csv"}
    )
    check_without_data(load_document(str(path), {}))
    execution = run_fake(path, project / "out")
    assert set(execution.runs["max_images_per_class"]) == {4}
    assert yaml.safe_load(execution.runs["source"][0]) == [str(project / "a"), str(project / "b")]
    assert "not comparable with the published scores" in (project / "out/report/index.html").read_text()
    assert re.search(r"subsample of at most 4\s+images", (project / "out/report/table_score.tex").read_text())

    moved = project.rename(project.with_name("moved"))
    execution = run_fake(moved / "out", moved / "out")
    assert execution.trained_specs == []
    export = moved / "out/best/best.yaml"
    assert yaml.safe_load(export.read_text())["source"] == [str(moved / "a"), str(moved / "b")]
    assert yaml.safe_load(export.read_text())["selected_on"][0]["max_images_per_class"] == 4
    assert load_plan(export).cells[0].base.build_run_spec(0).hash in set(execution.runs["run"])

    grid = {"variant": {"tuned": {"extends": "out/best/best.yaml"}, "default": {}}}
    plan = load_plan(write_benchmark(moved, "full.yaml", source=["a", "b"], grid=grid))
    assert {cell.base.task.name for cell in plan.cells} == {"a + b → t, open_partial"}


def test_pilot_of_settings_selected_on_the_complete_target_is_marked_as_biased(project):
    def get_preselected_fraction(limit, **record):
        selected_on = [{"target": "t", "select_fraction": 0.25} | record]
        plan = load_plan(write_benchmark(project, max_images_per_class=limit, selected_on=selected_on))
        return next(iter(build_metadata(plan).tasks.values())).preselected_fraction

    assert [get_preselected_fraction(limit) for limit in (None, 4, 2)] == [0.25, 0.5, 1]
    assert get_preselected_fraction(4, max_images_per_class=4) == 0.25


def test_pooled_sources_with_different_bit_depths_are_rejected(project):
    for name, white_level in (("a", 4095), ("b", 65535)):
        Image.fromarray(np.full((8, 8), white_level, np.uint16)).save(project / name / CLASSES[name][0] / "deep.png")
    with pytest.raises(InputError, match="differ in bit depth"):
        load_plan(write_benchmark(project, source=["a", "b"]))
