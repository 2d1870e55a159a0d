import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

import study
from study.search.groups import build_search_groups
from study.search.pruner import Rung
from study.storage.store import StoreReader
from tests.studies import load_plan, read_journal_trials, report_without_figures, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.errors import InputError
from trainables.storage.run_directory import RunDirectory
from trainables.training.worker import execute_run

STUDY = {"method": "dance", "augment": "weak", "steps": 20, "seeds": 2}
SEARCH = {"trials": 13, "space": ["tau", "rho", "lr"]}


@pytest.fixture(scope="module")
def finished_search(tmp_path_factory):
    directory = tmp_path_factory.mktemp("searched")
    return run_without_ray(write_study(directory, **STUDY, search=SEARCH), directory / "out")


def test_trials_are_pruned_at_both_rungs_with_their_rung_score(tmp_path):
    finished_search = run_without_ray(
        write_study(tmp_path, **STUDY, search=SEARCH | {"trials": 50}),
        tmp_path / "out",
        execute=build_fake_run_function(),
    )
    (trials,), outcomes = read_journal_trials(finished_search.output_directory), set()
    for number, runs in finished_search.runs.query("phase == 'search'").groupby("trial"):
        outcomes.add(outcome := (*runs["status"], *runs["steps_done"]))
        assert trials[int(number)].state.name == ("COMPLETE" if len(outcome) == 6 else "PRUNED")
        assert trials[int(number)].value == pytest.approx(runs["select_score"].mean())
    assert outcomes == {("stopped", 5), ("complete", 20), ("complete",) * 3 + (20,) * 3}


def test_only_trial_with_every_seed_has_mean_or_is_selected(finished_search):
    trials = finished_search.summary.query("phase == 'search'")
    assert trials["score_mean"].notna().tolist() == (trials["seeds"] == 3).tolist()
    best = trials.loc[trials["select_score_mean"].idxmax()]
    assert finished_search.summary.query("phase == 'confirm'")["tau"].item() == best["tau"]
    assert "pending" not in study.status(finished_search.output_directory)


def test_run_resumed_from_rung_has_outputs_of_uninterrupted_run(finished_search, tmp_path):
    resumed_spec = next(
        spec
        for index, spec in enumerate(finished_search.trained_specs)
        if spec in finished_search.trained_specs[:index]
    )
    execute_run(resumed_spec, tmp_path)
    actual = StoreReader(finished_search.output_directory).get_run_directory(resumed_spec.hash).read_outputs()
    np.testing.assert_equal(vars(actual), vars(RunDirectory(tmp_path).read_outputs()))


def test_finished_search_has_no_checkpoint_and_only_weights_of_best_trial(finished_search):
    confirm_run = finished_search.runs.query("phase == 'confirm' and seed == 0")["run"].item()
    assert not list(finished_search.output_directory.rglob("checkpoint*"))
    assert [path.parent.name for path in finished_search.output_directory.rglob("weights*")] == [confirm_run]


def test_grid_retains_weights_of_exported_configurations(tmp_path):
    grid = {"method": ["dance", "source_only"], "tau": [0.05, 0.2, 0.1]}
    execution = run_without_ray(write_study(tmp_path, seeds=2, grid=grid), tmp_path / "out")
    exported = {
        load_plan(path).cells[0].base.build_run_spec(0).hash for path in study.export(execution.output_directory)
    }
    assert {path.parent.name for path in execution.output_directory.rglob("weights*")} == exported
    assert len(exported) == 2


def test_repeatedly_interrupted_search_gives_same_runs(finished_search, tmp_path):
    path = write_study(tmp_path, **STUDY, search=SEARCH)
    job_count = 0
    while (execution := run_without_ray(path, tmp_path / "out", job_limit=3)).trained_specs:
        job_count += len(execution.trained_specs)
    execution = run_without_ray(path, tmp_path / "out")
    pd.testing.assert_frame_equal(
        *(compared.runs.drop(columns="train_seconds") for compared in (execution, finished_search))
    )
    assert job_count == len(finished_search.trained_specs)
    assert len(list(execution.output_directory.rglob("weights*"))) == 1


def test_stopped_runs_finish_when_early_stopping_is_turned_off(finished_search, tmp_path):
    shutil.copytree(finished_search.output_directory, tmp_path / "out")
    execution = run_without_ray(
        tmp_path / "out", tmp_path / "out", **{"search.early_stopping": False, "search.trials": 5}
    )
    assert execution.summary.query("phase == 'search'")["seeds"].tolist() == [3] * 5


def test_first_rung_is_after_start_of_mining(tmp_path):
    search = {"trials": 5, "space": {"negative_threshold": {"low": 0.1, "high": 0.6}}}
    execution = run_without_ray(
        write_study(tmp_path, method="ovanet_negatives", steps=20, seeds=1, search=search), tmp_path / "out"
    )
    stopped = execution.runs.query("status == 'stopped'")
    assert len(stopped) > 0
    assert (stopped["steps_done"] > 11).all()
    assert stopped["mined"].notna().all()


@pytest.mark.parametrize("seed", range(5))
def test_rung_promotes_every_new_best_and_limits_other_promotions(seed):
    rung, best, other_promotion_count = Rung(0.25), -np.inf, 0
    scores = np.random.default_rng(seed).normal(np.linspace(0, 1, 200))
    for index, score in enumerate(scores):
        rung.promotion_count += (is_promoted := rung.is_promotable(score))
        rung.record_score(score)
        assert is_promoted or score <= best
        assert not is_promoted or (scores[:index] > score).sum() <= index / 4
        other_promotion_count, best = other_promotion_count + (is_promoted and score <= best), max(best, score)
    assert 20 < other_promotion_count <= 50


def test_search_stops_at_hours_budget_and_continues_if_it_is_raised(tmp_path):
    path, counts = write_study(tmp_path, **STUDY, search={"space": ["tau"]}), []
    execute = build_fake_run_function()  # its `train_seconds` are 1 to 2 per step, whatever the machine's load
    for seconds in (150, 150, 500):
        runs = run_without_ray(path, tmp_path / "out", execute=execute, **{"search.hours": seconds / 3600}).runs
        seconds_by_trial = runs.query("phase == 'search'").groupby("trial")["train_seconds"].sum()
        assert seconds_by_trial.sum() > seconds / 2
        assert (runs["phase"] == "confirm").sum() == 2
        counts.append(len(seconds_by_trial))
    assert counts[0] == counts[1] < counts[2]


def test_searches_of_several_cells_progress_evenly(tmp_path):
    path = write_study(tmp_path, seeds=1, grid={"setting": ["closed", "open", "partial"]}, search=SEARCH)
    trials = (
        run_without_ray(path, tmp_path / "out", job_limit=30)
        .summary.query("phase == 'search'")
        .groupby("setting")
        .size()
    )
    assert len(trials) == 3
    assert 1 < trials.min() >= trials.max() - 1


def test_across_selects_one_configuration_by_mean_over_its_axes(tmp_path):
    grid = {"method": ["dance", "source_only"], "setting": ["closed", "open"]}
    search = {"trials": 4, "seeds": 1, "space": ["tau"], "across": ["setting"], "early_stopping": False}
    execution = run_without_ray(write_study(tmp_path, steps=10, seeds=1, grid=grid, search=search), tmp_path / "out")
    for trials, (_, runs) in zip(
        read_journal_trials(execution.output_directory), execution.runs.groupby("method"), strict=True
    ):
        means = runs.query("phase == 'search'").groupby("tau", sort=False)["select_score"].mean()
        assert [trial.value for trial in trials] == pytest.approx(means.tolist())
        assert runs.query("phase == 'confirm'")["tau"].tolist() == [means.idxmax()] * 2
    assert len({yaml.safe_load(path.read_text())["tau"] for path in study.export(execution.output_directory)}) <= 2
    with pytest.raises(InputError, match="not an axis of the grid; did you mean setting"):
        load_plan(tmp_path / "tiny.yaml", **{"search.across": "settings"})


def test_best_value_at_bound_of_range_gets_caution(tmp_path):
    search = {"trials": 3, "seeds": 1, "space": {"lr": [1e-9, 1e-8, 0.03]}, "early_stopping": False}
    execution = run_without_ray(write_study(tmp_path, **STUDY, setting="closed", search=search), tmp_path / "out")
    assert "lr is at the high end of its range" in " ".join(report_without_figures(execution.output_directory).cautions)


def test_search_with_hours_budget_stops_after_ten_failed_trials(tmp_path):
    execute = build_fake_run_function(lambda spec: "failed" if spec.seed >= 1000 else "complete")
    execution = run_without_ray(
        write_study(tmp_path, **STUDY, search={"hours": 9}), tmp_path / "out", execute=execute, job_limit=99
    )
    assert (execution.runs["status"] == "failed").sum() == 10


def test_invalid_combination_of_settings_is_skipped(tmp_path):
    search = {
        "seeds": 1,
        "early_stopping": False,
        "space": {"freeze": [False, True], "negatives": ["original", "augmentation"]},
    }
    path = write_study(tmp_path, method="ovanet_negatives", seeds=1, search=search)
    for _ in range(2):
        runs = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function()).runs
        assert len(runs.query("phase == 'search'")) == 3


def test_fingerprint_includes_setting_that_first_trial_does_not_use(tmp_path):
    path = write_study(tmp_path, method="ovanet", search={"space": ["augment", "lr"]})
    assert (
        len({build_search_groups(load_plan(path, augment_strength=strength))[0].fingerprint for strength in (0.5, 2)})
        == 2
    )
