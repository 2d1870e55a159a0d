"""Grid axes, `exclude`, `pair` and `extends`."""

import re

import pytest
import yaml

from study.config.loader import load_document
from study.config.overrides import parse_overrides
from tests.studies import load_plan, run_without_ray, write_study
from trainables.errors import InputError
from trainables.runtime.device import configure_device

GRID = {"setting": ["closed", "open"], "variant": {"A": {"method": "dance"}, "B": {"tau": 0.1}}}


def list_cell_labels(path, *assignments):
    return [tuple(cell.labels.values()) for cell in load_plan(path, **parse_overrides(assignments)).cells]


def test_exclude_matches_cells_by_label_or_setting(tmp_path):
    path = write_study(
        tmp_path, grid=GRID, exclude=[{"setting": "closed", "variant": "A"}, {"setting": "open", "tau": 0.1}]
    )
    assert list_cell_labels(path) == [("closed", "B"), ("open", "A")]
    assert list_cell_labels(path, "setting=open") == [("open", "A")]
    assert list_cell_labels(path, "grid=null") == [()]
    with pytest.raises(InputError, match="exclude names variant: C, but no cell has that"):
        list_cell_labels(write_study(tmp_path, grid=GRID, exclude=[{"variant": "C"}]))


def test_pair_expands_to_all_ordered_domain_pairs(tmp_path):
    path = write_study(tmp_path, source=..., target=..., grid={"pair": "office31"})

    def list_pairs(*assignments):
        axis = load_document(str(path), parse_overrides(assignments)).content["grid"]["pair"]
        return [(pair["source"], pair["target"]) for pair in axis.values()]

    assert len(set(list_pairs())) == 6
    assert len(set(list_pairs("pair=office_home"))) == 12
    assert load_document(str(path), {"source": "office31/dslr", "target": "usps"}).content["source"] == "office31/dslr"
    assert list_pairs("pair=dslr->webcam") == [("office31/dslr", "office31/webcam")]
    assert list_pairs("target=office31/dslr") == [
        ("office31/amazon", "office31/dslr"),
        ("office31/webcam", "office31/dslr"),
    ]


def test_dotted_axes_change_one_part_of_classes(tmp_path):
    path = write_study(tmp_path, setting=..., classes={"shared": 4}, grid={"classes.unknown": [0, 3]})

    def list_splits(*assignments):
        cells = load_plan(path, **parse_overrides(assignments)).cells
        return [
            ("".join(cell.base.task.task.split.known), "".join(cell.base.task.task.split.unknown)) for cell in cells
        ]

    assert list_splits() == [("0123", ""), ("0123", "456")]
    assert list_splits("classes.shared=2", "grid.classes.unknown=[1]") == [("01", "2")]
    assert list_splits("classes.unknown=[9, 0]") == [("1234", "09")]
    assert list_splits("setting=open") == [("01234", "56789")]


def test_metric_is_selected_by_class_setting(tmp_path):
    path = write_study(tmp_path, grid=GRID, metric={"closed": "closed_accuracy", "open": "auroc"})
    assert [cell.base.metric for cell in load_plan(path).cells] == ["closed_accuracy"] * 2 + ["auroc"] * 2


def test_reject_threshold_rescores_and_retrains_nothing(tmp_path):
    path = write_study(tmp_path, seeds=1, grid={"reject_threshold": [0, "none", None]})
    result = run_without_ray(path, tmp_path / "out")
    assert len(result.trained_specs) == 1
    assert result.runs["rejected"].tolist()[:2] == [100, 0]
    assert 0 < result.runs["rejected"][2] < 100


def test_extends_inherits_run_settings_and_local_keys_override_them(tmp_path):
    write_study(tmp_path / "parents", "root.yaml", lr=0.5, tau=0.3, seeds=7, weights="w.safetensors")
    (tmp_path / "parents" / "middle.yaml").write_text("extends: root.yaml\nrho: 1\nlambda1: 0.2")
    (tmp_path / "child.yaml").write_text("extends: parents/middle.yaml\ntau: 0.1\nrho_fraction: 0.2\nmethod: dance")
    assert load_document(str(tmp_path / "child.yaml"), {}).content["weights"] == str(
        tmp_path / "parents" / "w.safetensors"
    )
    plan = load_plan(tmp_path / "child.yaml", weights=None)
    values = plan.cells[0].base.values
    assert (values["lr"], values["tau"], values["rho_fraction"], plan.config.seeds) == (0.5, 0.1, 0.2, [0, 1, 2])
    assert not {"lambda1", "extends"} & plan.document.content.keys()


def test_preset_extending_exported_file_uses_tasks_and_steps_of_study(tmp_path):
    write_study(tmp_path, "best.yaml", tau=0.3, steps=50, report={"part": "test"})
    grid = {"setting": ["closed", "partial"], "variant": {"tuned": {"extends": "best.yaml"}, "default": {}}}
    plan = load_plan(write_study(tmp_path, setting=..., steps=9, tau=0.05, grid=grid))
    actual = [tuple(cell.base.values[name] for name in ("setting", "tau", "steps")) for cell in plan.cells]
    assert actual == [("closed", 0.3, 9), ("closed", 0.05, 9), ("partial", 0.3, 9), ("partial", 0.05, 9)]
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(plan.document.content, sort_keys=False))
    assert [cell.base.identity for cell in load_plan(tmp_path / "saved.yaml").cells] == [
        cell.base.identity for cell in plan.cells
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"extends": "tiny.yaml"}, "in a cycle"),
        ({"extends": "missing.yaml"}, "missing.yaml: the file cannot be read"),
        ({"pair": "office"}, "did you mean office31?"),
        ({"classes": {"shared": 2}}, "specify the same quantity"),
        ({"grid": {"classes.unknown": [1], "setting": ["open"]}}, "set by two axes"),
        ({"setting": ..., "classes": {"shared": -1}}, "classes.shared is -1, but it should be a count, or a list"),
    ],
)
def test_invalid_grid_or_extends_is_rejected(content, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load_plan(write_study(tmp_path, **content))


def test_precision_column_contains_resolved_precision(tmp_path):
    path = write_study(tmp_path, seeds=1, grid={"precision": ["auto", "float16", "float32"]})
    result = run_without_ray(path, tmp_path / "out", figures=True)
    assert result.runs["precision"].tolist() == [
        configure_device().describe_environment()["precision"],
        "float16",
        "float32",
    ]
    assert result.summary["precision"].tolist() == ["auto", "float16", "float32"]
