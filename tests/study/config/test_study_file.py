"""Validation and resolution of the values in a study file."""

import math
import re

import pytest

from study.config.overrides import parse_overrides
from study.config.yaml_io import format_inline_yaml, format_yaml, parse_yaml
from tests.studies import load_plan, write_study
from trainables.errors import InputError

BASE_TEXT = "source: fonts\ntarget: handwriting\nbackbone: small\n"


def load_plan_from_text(text, directory, *assignments):
    (directory / "s.yaml").write_text(BASE_TEXT + text, encoding="utf-8")
    return load_plan(directory / "s.yaml", **parse_overrides(assignments))


def list_cell_values(text, directory, *assignments):
    return [cell.base.values for cell in load_plan_from_text(text, directory, *assignments).cells]


ERROR_BY_TEXT = {
    "lamda1: 0.1": "there is no key lamda1; did you mean lambda1?",
    "τ: 0.1": "did you mean tau?",
    "lr: 0.1\nsteps: 5\nlr: 0.2": "lr is specified twice, on lines 4 and 6",
    "lr: [0.1, 0.2]": "lr is [0.1, 0.2], but it takes one value; to try several, put it under grid",
    "tau: 0": "tau is 0, but it should be greater than 0",
    "tau: .nan": "tau is '.nan', but it should be a number",
    "tau: inf": "tau is inf, but it should be a finite number",
    "lr: true": "lr is true, but it is not a boolean setting",
    "lr: 0,01": "lr is '0,01', but it should be a number",
    "steps: 2.5": "steps is 2.5, but it should be a whole number",
    "steps: 1e30": "steps is 1.0e+30, which is invalid",
    "flip: maybe": "flip is maybe, but it should be a boolean",
    "invert: 2": "invert is 2, but it should be less than or equal to 1",
    "search: 3": "search is 3, but it should be a block of keys",
    "seeds: []": "seeds is [], but it should have 1 or more items",
    f"seeds: {list(range(1001))}": "should have at most 1000 items, not 1001",
    "rho: 3": "rho is 3, but no entropy is above ln K = 2.303",
    "rho: 1\nrho_fraction: 0.5": "rho and rho_fraction specify the same quantity",
    "seeds: [1, 1]": "no seed may be repeated",
    "seeds: 0": "seeds is 0, but it should be a list, or a count from 1",
    "seeds: [1000]\nsearch: {}": "seeds contains 1000, which is a search seed",
    "batch_size: 1": "batch_size is 1, but it should be greater than or equal to 2",
    "batch_size: 5000": "batch_size is 5000, but the target has 1,797 images",
    "setting: opn": "setting is opn, but it should be 'closed', 'partial', 'open' or 'open_partial'",
    "method: dnace": "did you mean dance?",
    "metric: h_score": "metric is h_score, which needs unknown classes",
    "metric: hscore": "did you mean h_score?",
    "method: dance\nlambda1: 0.1": "lambda1 is specified, but no method of this study (dance) uses it",
    "augment: weak\ninvert: 0.5": "uses it with these settings",
    "grid: {lr: []}": "grid.lr is empty",
    "grid: {lr: [0.1, 1e-1]}": "no value may be repeated",
    "grid: {seed: [1, 2]}": "list seeds at the top level",
    "grid: {lr: [1], v: {a: {lr: 2}}}": "lr is set by two axes of the grid, lr and v",
    "grid: {lr: {low: 1, high: 2}}": "an axis is a list, or named presets",
    "grid: {lr: [1]}\nsearch: {space: [lr]}": "lr is in both the grid and search.space",
    "search: {trails: 3}": "search has no key trails; did you mean trials?",
    "search: {trials: 0}": "search.trials is 0, but it should be greater than or equal to 1",
    "search: {space: {lr: {low: 1, high: 0.1}}}": "low should be below high",
    "search: {space: {lambda1: {low: 0, high: 1, log: true}}}": "a log range should start above 0",
    "search: {space: {tau: {low: 0, high: 1}}}": "search.space.tau: tau is 0.0, but it should be greater than 0",
    "search: {space: {batch_size: [18, 9000]}}": "batch_size is 9000, but the target has 1,797 images",
    "search: {space: [steps]}": "search.space.steps: no built-in range",
    "search: {space: [method]}": "compared in a grid",
    "sensitivity: {rho: [0.5, 9]}": "sensitivity.rho: rho is 9",
    "select_fraction: 1\nreport: {part: test}": "leaves no test part",
    "weights: nowhere.safetensors": "there is no such file",
    "grid:\n\tlr: [1]": "line 5: not valid YAML: indent with spaces",
    "lr: !!python/object/apply:os.getcwd []": "not valid YAML",
    "grid: {"
    + ", ".join(f"{name}: {list(range(1, 1001))}" for name in ("lr", "tau", "steps"))
    + "}": "the grid has 1,000,000,000 cells, and the limit is 20,000",
    "a: &a [1, *a]": "the limit",
    "#" * 300_000: "the limit for a study file is 200,000",
}


@pytest.mark.parametrize(("text", "message"), ERROR_BY_TEXT.items(), ids=[text[:40] for text in ERROR_BY_TEXT])
def test_invalid_input_is_rejected_with_file_name_and_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"s\.yaml: .*{re.escape(message)}"):
        load_plan_from_text(text, tmp_path)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("lr: 1e-3", "lr", 0.001),
        ("lr: '0.001'", "lr", 0.001),
        ("lr:\xa00.5", "lr", 0.5),
        ("steps: 1e4", "steps", 10_000),
        ("steps: 10_000", "steps", 10_000),
        ("steps: 010", "steps", 10),
        ("flip: yes", "flip", True),
        ("lr:", "lr", 0.01),
        ("setting: open", "rho", math.log(5) / 2),
        ("rho: 1", "rho_fraction", 1 / math.log(10)),
        ("images_seen: 1000\nbatch_size: 18", "steps", 56),
        ("lr_scaling: linear\nbatch_size: 72", "lr", 0.02),
        ("lr_scaling: sqrt\nbatch_size: 144", "lr", 0.02),
        ("", "image_size", 16),
    ],
)
def test_setting_resolves_to_expected_value_and_type(text, name, value, tmp_path):
    (actual,) = [values[name] for values in list_cell_values(text, tmp_path)]
    assert (actual, type(actual)) == (pytest.approx(value), type(value))


def test_equivalent_settings_have_same_run_hash(tmp_path):
    texts = [
        "steps: 50\nlr: 0.02\nbatch_size: 72\nlambda1: 1",
        "images_seen: 3600\nlr_scaling: linear\nbatch_size: 72\nlambda1: 1.0",
    ]
    assert len({load_plan_from_text(text, tmp_path).cells[0].base.build_run_spec(0).hash for text in texts}) == 1


def test_input_values_contain_learning_rate_before_scaling(tmp_path):
    plan = load_plan_from_text("lr_scaling: linear\nbatch_size: 72", tmp_path)
    (cell,) = plan.cells
    assert (cell.base.values["lr"], cell.base.input_values["lr"]) == (0.02, 0.01)
    assert plan.resolve_configuration(cell, {"lr": cell.base.input_values["lr"]}).identity == cell.base.identity


def test_set_overrides_grid_and_grid_overrides_top_level(tmp_path):
    text = "lr: 0.5\ntau: 0.3\nimages_seen: 72\ngrid:\n  batch_size: [18, 36]\n  v: {A: {lr: 0.1}, B: {}}"

    def list_resolved_values(*assignments):
        return [
            (values["batch_size"], values["lr"], values["tau"], values["steps"])
            for values in list_cell_values(text, tmp_path, *assignments)
        ]

    assert list_resolved_values() == [(18, 0.1, 0.3, 4), (18, 0.5, 0.3, 4), (36, 0.1, 0.3, 2), (36, 0.5, 0.3, 2)]
    assert list_resolved_values("batch_size=8", "lr=2e-1", "tau=null", "steps=7") == [(8, 0.2, 0.05, 7)] * 2
    assert list_resolved_values("v=A", "grid.batch_size=[9]") == [(9, 0.1, 0.3, 8)]
    assert list_resolved_values("grid=null") == [(36, 0.5, 0.3, 2)]


def test_default_space_omits_unused_and_fixed_settings(tmp_path):
    plan = load_plan_from_text(
        "rho: 1\nsearch: {}\ngrid: {method: [source_only, dance_contrastive], margin: [0.2]}", tmp_path
    )
    assert [list(cell.space) for cell in plan.cells] == [
        ["tau", "batch_size"],
        ["lambda1", "lambda2", "tau", "batch_size"],
    ]


def test_set_removes_setting_from_search_space(tmp_path):
    plan = load_plan_from_text("search: {space: [tau, rho, lr]}", tmp_path, "tau=0.2", "search.space.lr=[0.1, 0.2]")
    assert list(plan.cells[0].space) == ["rho_fraction", "lr"]


def test_unknown_backbone_is_rejected(tmp_path):
    with pytest.raises(InputError, match="did you mean resnet18"):
        load_plan(write_study(tmp_path, backbone="resnet_18"))


@pytest.mark.parametrize(
    "value", ["1e3", "007", "no", "null", "a, b: #c", "é\n", 1e-5, 1e22, 0.1 + 0.2, [1, {"2": True}]]
)
def test_yaml_round_trip_preserves_value(value):
    assert parse_yaml(format_yaml({"key": value})) == {"key": value}
    assert parse_yaml(format_inline_yaml(value)) == value


def test_setting_used_by_only_one_choice_of_range_is_accepted(tmp_path):
    (cell,) = load_plan_from_text(
        "method: ovanet_negatives\ngan_steps: 5\nsensitivity: [negatives]\nsearch:", tmp_path
    ).cells
    assert (cell.raw_settings["gan_steps"], cell.space) == (5, {})
