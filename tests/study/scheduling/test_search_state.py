"""A search depends only on its study file, and `study status` and the cautions describe it correctly."""

from dataclasses import replace
from io import StringIO
from unittest import mock

import pandas as pd
import pytest
from rich.console import Console

import study
from analysis.label_free import MIN_POOL_SIZE
from study.commands.console import print_status
from study.config.schema import SearchConfig
from study.storage.store import StoreReader
from tests.studies import load_plan, read_journal_trials, report_without_figures, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.errors import InputError
from trainables.storage.run_directory import RunDirectory

CUSTOM_MARGIN = """
from dataclasses import dataclass

from trainables.methods.dance import Dance
from trainables.methods.source_only import SourceOnly


class Hinge(SourceOnly):
    @dataclass(frozen=True)
    class Settings(SourceOnly.Settings):
        margin: float = 5.0
        lambda1: float = 20.0


class Inherited(Dance):
    pass
"""


def read_status_text(output_directory):
    print_status(Console(file=(text := StringIO()), width=500), output_directory)
    return text.getvalue()


def test_built_in_range_does_not_apply_to_custom_setting_with_same_name(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_MARGIN)
    grid = {"method": ["custom.py:Hinge", "custom.py:Inherited"]}
    hinge, inherited = load_plan(write_study(tmp_path, grid=grid, search={"trials": 2})).cells
    assert not hinge.space.keys() & {"margin", "lambda1"}
    assert "margin" in inherited.space
    with pytest.raises(InputError, match=r"search\.space\.margin: no built-in range"):
        load_plan(write_study(tmp_path, method="custom.py:Hinge", search={"space": ["margin"]}))


@pytest.mark.parametrize(("scaling", "expected"), [("linear", 0.04), ("sqrt", 0.02)])
def test_first_trial_scales_the_learning_rate_once(scaling, expected, tmp_path):
    search = {"trials": 1, "seeds": 1, "space": ["lr"]}
    path = write_study(tmp_path, seeds=1, lr_scaling=scaling, batch_size=144, search=search)
    trained_specs = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function()).trained_specs
    assert [spec.settings.lr for spec in trained_specs] == pytest.approx([expected] * len(trained_specs))


@pytest.mark.parametrize("change", [{"search.seeds": 2}, {"search.early_stopping": True}])
def test_stored_runs_change_no_decision_of_a_later_search(change, tmp_path):
    search = {"trials": 8, "space": ["tau", "lr"], "early_stopping": "search.seeds" in change}
    path = write_study(tmp_path, method="dance", steps=20, seeds=1, search=search)

    def execute_fake_run(spec, directory, until, keep_weights):
        """The outputs depend on the settings and the step, as those of real training do."""
        build_fake_run_function()(replace(spec, version=f"step {until}"), directory, until, keep_weights)
        RunDirectory(directory).save_result(
            replace(RunDirectory(directory).read_result(), identity=spec.identity),
            RunDirectory(directory).read_outputs(),
        )

    run_without_ray(path, tmp_path / "resumed", execute=execute_fake_run)
    resumed, reference = (
        run_without_ray(path, tmp_path / name, execute=execute_fake_run, **change) for name in ("resumed", "reference")
    )
    actual, expected = (
        [(trial.params, trial.state, trial.value) for trial in read_journal_trials(execution.output_directory)[-1]]
        for execution in (resumed, reference)
    )
    assert actual == expected
    pd.testing.assert_frame_equal(resumed.runs, reference.runs)
    assert not list((tmp_path / "resumed").rglob("checkpoint*"))
    assert not run_without_ray(path, tmp_path / "resumed", execute=execute_fake_run, **change).trained_specs


def test_status_counts_run_of_several_phases_once(tmp_path):
    content = {"seeds": 2, "search": {"trials": 3}, "sensitivity": {"tau": [0.05, 0.1]}}
    run_without_ray(
        write_study(tmp_path, method="dance", **content), tmp_path / "out", execute=build_fake_run_function()
    )
    status = StoreReader(tmp_path / "out").read_status()
    run_count = len(list((tmp_path / "out" / "store" / "runs").iterdir()))
    assert sum(sum(counts.values()) for counts in status.phases.values()) == status.finished_run_count == run_count
    counts = study.status(tmp_path / "out")["complete"]
    assert (set(counts.index), counts["confirm"]) == ({"default", "search", "confirm", "sensitivity"}, 2)


def test_status_reports_preparing_while_cache_is_populated(tmp_path):
    path, texts = write_study(tmp_path, seeds=1), []
    with mock.patch(
        "study.planning.plan.Plan.prepare_cache", side_effect=lambda: texts.append(read_status_text(tmp_path / "out"))
    ):
        for steps in (4, 5):
            run_without_ray(path, tmp_path / "out", execute=build_fake_run_function(), steps=steps)
    assert [": preparing" in text for text in texts] == [True, True]
    assert "finished" in read_status_text(tmp_path / "out")


@pytest.mark.parametrize(("trial_count", "is_expected"), [(6, True), (MIN_POOL_SIZE, False)])
def test_small_label_free_pool_gets_a_caution(trial_count, is_expected, tmp_path):
    search = {"trials": trial_count, "seeds": 1, "selection": "label_free"}
    execution = run_without_ray(
        write_study(tmp_path, method="dance", seeds=1, search=search),
        tmp_path / "out",
        execute=build_fake_run_function(),
    )
    assert (
        f"a pool of {trial_count} " in " ".join(report_without_figures(execution.output_directory).cautions)
    ) == is_expected
    assert SearchConfig().trial_limit >= MIN_POOL_SIZE


@pytest.mark.parametrize(("method", "is_expected"), [("dance_contrastive", True), ("dance", False)])
def test_frozen_contrastive_study_gets_a_caution(method, is_expected, tmp_path):
    path = write_study(tmp_path, method=method, seeds=1, freeze=True)
    execution = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function())
    assert ("contrastive term" in " ".join(report_without_figures(execution.output_directory).cautions)) == is_expected


def test_interrupted_search_shows_first_seed_scores_and_exports_nothing(tmp_path):
    path = write_study(tmp_path, method="dance", steps=20, seeds=1, search={"trials": 30, "space": ["tau"]})
    execution = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function(), job_limit=12)
    scores = execution.runs.query("phase == 'search' and status == 'complete'")["select_score"]
    assert execution.summary.query("phase == 'search'")["select_score_mean"].isna().all()
    assert not list((tmp_path / "out" / "best").glob("*.yaml"))
    text = read_status_text(tmp_path / "out")
    assert f"on one seed, among the undecided trials: {scores.max():.1f} " in text
    assert "so far" not in text
    (axes,) = study.figures.search_progress(tmp_path / "out").axes
    assert (axes.lines[0].get_ydata()[-1], len(axes.collections)) == (pytest.approx(scores.max()), 0)
    assert "one seed" in axes.get_ylabel().replace("\n", " ")
