"""`search.method_spaces`, `search.initial_trials`, the caution about a range's bound, and `report.searches`."""

import re
import shlex
import tarfile

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution

from study.config.overrides import parse_overrides
from study.search.groups import build_search_groups
from study.search.widening import format_widening_overrides
from tests.studies import load_plan, report_without_figures, run_without_ray, write_study
from tests.study.storage.test_released_study import ARCHIVE
from tests.synthetic import build_fake_run_function
from trainables.errors import InputError

GRID = {"method": ["dance", "ovanet_negatives"]}
CUSTOM_METHOD = "from trainables.methods.dance import Dance\n\n\nclass Mine(Dance):\n    pass\n"


def load_groups(tmp_path, search, overrides=None, **content):
    path = write_study(tmp_path, **{"grid": GRID, "search": search} | content)
    return build_search_groups(load_plan(path, **overrides or {}))


def test_method_space_is_merged_over_search_space(tmp_path):
    search = {"space": ["lr", "rho"], "method_spaces": {"dance": {"rho": [1, 1.5], "tau": [0.1, 0.2]}}}
    dance, ovanet = load_groups(tmp_path, search)
    lr_range = FloatDistribution(0.001, 0.3, log=True)
    assert ovanet.space == {"lr": lr_range}
    assert dance.space == {
        "lr": lr_range,
        "rho": CategoricalDistribution([1, 1.5]),
        "tau": CategoricalDistribution([0.1, 0.2]),
    }
    assert load_groups(tmp_path, search, {"tau": 0.3})[0].space.keys() == {"lr", "rho"}
    (group,) = load_groups(tmp_path, search | {"space": ["lr"]}, {"method": "ovanet_negatives"})
    assert group.space == ovanet.space


@pytest.mark.parametrize("key", ["Mine", "mine.py:Mine", "./mine.py:Mine"])
def test_method_space_of_custom_method_extends_the_default_space(key, tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM_METHOD)
    overrides = {f"search.method_spaces.{key}.tau": [0.1, 0.2]}
    grid = {"method": ["dance", "mine.py:Mine"]}
    dance, custom = load_groups(tmp_path, {"method_spaces": {key: ["lr"]}}, overrides, grid=grid)
    assert custom.space.keys() == dance.space.keys() | {"lr"} != dance.space.keys()
    assert custom.space["tau"].choices == (0.1, 0.2)


def test_initial_trial_applies_to_the_searches_that_contain_it(tmp_path):
    entries = [{"tau": 0.2}, {"lr": 0.2, "negative_weight": 1}]
    search = {"space": ["lr", "tau", "negative_weight"], "initial_trials": entries}
    (shared,) = load_groups(tmp_path, search | {"across": ["method"]})
    assert shared.user_trials == [shared.initial_settings | entry for entry in entries]
    assert load_groups(tmp_path, search, {"tau": 0.3})[0].user_trials == [{"lr": 0.2}]

    dance, ovanet = load_groups(tmp_path, search | {"method_spaces": {"dance": {"lr": [0.01, 0.1]}}})
    assert dance.user_trials == [{"lr": 0.01, "tau": 0.2}]
    assert ovanet.user_trials[-1]["lr"] == 0.2
    assert "lr is 0.2, but its range for dance is [0.01, 0.1]" in " ".join(dance.plan.resolver.task_loader.warnings)


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({"initial_trials": [0.1]}, "search.initial_trials is [0.1], but it should be a list of blocks"),
        ({"initial_trials": [{}, {"tua": 0.1}]}, "initial_trials[1]: tua is 0.1, but tua is not in the search space; "),
        ({"initial_trials": [{"steps": 9}]}, "search.initial_trials[0]: steps is 9, but steps is not in the search"),
        ({"initial_trials": [{"tau": "high"}]}, "search.initial_trials[0]: tau is high, but it should be a number"),
        ({"initial_trials": [{"tau": None}]}, "search.initial_trials[0]: tau is null, but"),
        ({"initial_trials": [{"lr": 0.1, "tau": 5}]}, "initial_trials[0]: tau is 5, but its range for dance is {low"),
        ({"method_spaces": {"dance": 3}}, "search.method_spaces.dance is 3, but it should be a block"),
        ({"method_spaces": {"danse": ["tau"]}}, "danse is {tau: default}, but danse is not a method of this study"),
        ({"method_spaces": {"dance_contrastive": ["tau"]}}, "dance_contrastive is not a method of this study"),
        ({"method_spaces": {"dance": {"lambda1": [1]}}}, "dance.lambda1 is [1], but dance has no setting lambda1"),
        ({"method_spaces": {"dance": {"tau": [-1]}}}, "search.method_spaces.dance.tau: tau is -1, but it should be"),
        ({"method_spaces": {"ovanet_negatives": ["gan_steps"]}}, "ovanet_negatives does not use gan_steps"),
        ({"method_spaces": {"dance": {"lr": [1]}}, "across": "method"}, "dance.lr is [1], but ovanet_negatives has"),
    ],
)
def test_invalid_entry_is_rejected_with_its_key_and_value(search, expected, tmp_path):
    with pytest.raises(InputError, match=re.escape(expected)):
        load_groups(tmp_path, {"space": ["lr", "tau"]} | search)


@pytest.mark.parametrize(
    ("space", "name", "bound", "expected"),
    [
        (["lr"], "lr", "high", {"low": 0.001, "high": 0.9, "log": True}),
        (["rho"], "rho_fraction", "high", {"low": 0.1, "high": 1}),
        ({"rho_fraction": {"low": 0.5, "high": 1}}, "rho_fraction", "high", None),
        ({"tau": {"low": 0.1, "high": 0.9}}, "tau", "low", {"low": 0.05, "high": 0.9}),
        ({"batch_size": [4, 8, 16]}, "batch_size", "low", [2, 4, 8, 16]),
        ({"batch_size": [2, 8, 16]}, "batch_size", "low", None),
        (None, "tau", "high", {"low": 0.02, "high": 1.5, "log": True}),
    ],
)
def test_widening_override_is_valid_and_changes_one_range(space, name, bound, expected, tmp_path):
    content = {"grid": {"method": ["dance"]}, "search": {"space": space}}
    (group,) = load_groups(tmp_path, **content)
    overrides = parse_overrides(format_widening_overrides(group, name, bound))
    assert list(overrides.values()) == ([expected] if expected else [])
    (widened,) = load_groups(tmp_path, overrides=overrides, **content)
    assert widened.space.keys() == group.space.keys()
    assert {key for key in group.space if widened.space[key] != group.space[key]} == ({name} if expected else set())


@pytest.mark.parametrize("selection", ["labels", "label_free"])
def test_report_has_an_optuna_study_that_agrees_with_its_runs(selection, tmp_path):
    search = {"trials": 10, "seeds": 2, "space": ["tau", "lr"], "selection": selection, "initial_trials": [{"lr": 0.1}]}
    path = write_study(tmp_path, method="dance", steps=10, seeds=1, search=search)
    run_without_ray(path, tmp_path / "out", execute=build_fake_run_function())
    report = report_without_figures(tmp_path / "out")
    trials = report.summary.query("phase == 'search'")
    (confirmed,) = report.summary.query("phase == 'confirm'")[["tau", "lr"]].to_dict("records")
    study = report.searches["dance"]
    assert [(trial.number, trial.params["tau"], trial.user_attrs["proposer"]) for trial in study.trials] == list(
        zip(trials["trial"], trials["tau"], trials["proposer"], strict=True)
    )
    assert study.best_params == confirmed
    column = "select_score_mean" if selection == "labels" else "label_free_score_mean"
    assert study.best_value == pytest.approx(trials[column].max())
    assert optuna.importance.get_param_importances(study).keys() == {"tau", "lr"}
    model_count = 2 if selection == "labels" else 0
    assert trials["proposer"].tolist() == ["default", "user"] + ["random"] * (8 - model_count) + ["model"] * model_count
    assert ("model proposed 2 of 10 trials" in report.page.read_text()) == (selection == "labels")


def test_caution_has_the_option_that_widens_the_range(tmp_path):
    search = {"trials": 1, "seeds": 1, "space": {"tau": {"low": 0.01, "high": 0.05}}}
    path = write_study(tmp_path, method="dance", seeds=1, search=search)
    run_without_ray(path, tmp_path / "out", execute=build_fake_run_function())
    (caution,) = [text for text in report_without_figures(tmp_path / "out").cautions if "high end" in text]
    assert shlex.split(caution.split("`")[1]) == ["--set", "search.space.tau={low: 0.01, high: 0.07}"]


def test_released_directory_has_searches_and_is_remembered(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    (study,) = report_without_figures(tmp_path / "results").searches.values()
    assert [trial.user_attrs["proposer"] for trial in study.trials] == ["default"] + ["random"] * 3
    overrides = {"search.space.lr": "default", "search.space.tau": {"low": 0.01, "high": 1}}
    execution = run_without_ray(tmp_path / "stripes.yaml", tmp_path / "results", job_limit=0, **overrides)
    remembered = execution.scheduler.searches[0].group.remembered_trials
    assert len(remembered) == 4
    assert remembered[0].settings == study.best_params | {"lr": 0.01}
