"""The scheduler without a store or Ray. The tests pass it results, and use files only to build its plan."""

import random
from contextlib import ExitStack
from unittest import mock

import pytest

from study.scheduling.scheduler import Scheduler
from study.scheduling.trial import TrialStatus
from study.scoring.scorer import ScoredRun
from study.search.pruner import RungLevel
from tests.studies import list_optuna_trials, load_plan, write_study
from trainables.storage.run_directory import RunResult

STEPS, FIRST_RUNG_STEP, TRIAL_COUNT, SEARCH_SEEDS = 20, 5, 12, (1000, 1001)
SEARCH = {"trials": TRIAL_COUNT, "seeds": len(SEARCH_SEEDS), "space": ["tau", "lr"]}


@pytest.fixture
def create_plan(tmp_path):
    return lambda **content: load_plan(
        write_study(tmp_path, **{"method": "dance", "steps": STEPS, "seeds": 2} | content)
    )


def build_scored_run(job, score=50.0, status=None):
    if status:
        return ScoredRun(RunResult(status))
    result = RunResult("complete" if job.until == STEPS else "stopped", job.until, train_seconds=1.0, threshold=0.5)
    return ScoredRun(result, {f"select_{job.configuration.metric}": score}, threshold=0.5)


def compute_score(run, step):
    return random.Random(f"score {run} {step}").uniform(0, 100)


def get_error_status(run, step):
    """Return `failed` or `diverged` for about one job in eight, and otherwise None."""
    return random.Random(f"status {run} {step}").choices([None, "failed", "diverged"], [14, 1, 1])[0]


def simulate_study(scheduler, slot_count, generator):
    """Finish the running jobs in random order, and return them and the runs that have weights in the end."""
    running_jobs, finished_jobs, runs_with_weights, keeps_weights = [], [], set(), {}
    while True:
        while len(running_jobs) < slot_count and (job := scheduler.get_next_job()):
            assert job.run not in [other.run for other in running_jobs]
            running_jobs.append(job)
            keeps_weights[job] = scheduler.should_retain_weights(job)
        if not running_jobs:
            return finished_jobs, runs_with_weights
        assert scheduler.get_status().running.keys() == {job.run for job in running_jobs}
        job = running_jobs.pop(generator.randrange(len(running_jobs)))
        if generator.random() < 0.1:  # its worker is lost, after a new checkpoint
            assert scheduler.retry_job(job, checkpoint_time=generator.getrandbits(60))
            continue
        finished_jobs.append(job)
        error_status = get_error_status(job.run, job.until)
        if keeps_weights[job] and not error_status:
            runs_with_weights.add(job.run)
        scheduler.handle_job_result(job, build_scored_run(job, compute_score(job.run, job.until), error_status))
        runs_with_weights -= scheduler.pop_obsolete_weights()


def compute_expected_trial(plan, optuna_trial):
    """Return the state and the value that a trial must have, given only the promotions that the journal records."""
    configurations = [plan.resolve_configuration(cell, optuna_trial.params) for cell in plan.cells]
    rungs = [(SEARCH_SEEDS[:1], FIRST_RUNG_STEP), (SEARCH_SEEDS[:1], STEPS), (SEARCH_SEEDS, STEPS)]
    for index, (seeds, step) in list(enumerate(rungs))[0 if plan.config.search.early_stopping else -1 :]:
        runs = [configuration.build_run_spec(seed).hash for configuration in configurations for seed in seeds]
        error_statuses = {get_error_status(run, step) for run in runs}
        if "diverged" in error_statuses:
            return "PRUNED", None
        if "failed" in error_statuses:
            return "RUNNING", None
        mean = sum(compute_score(run, step) for run in runs) / len(runs)
        if index < len(rungs) - 1:
            score, is_promoted = optuna_trial.user_attrs[f"rung {index}"]
            assert score == pytest.approx(mean)
            if not is_promoted:
                return "PRUNED", mean
    return "COMPLETE", mean


@pytest.mark.parametrize("slot_count", [1, 3, 8, 64])
@pytest.mark.parametrize(
    "content",
    [
        {"search": SEARCH, "sensitivity": {"tau": [0.02, 0.2]}},
        {"search": SEARCH | {"early_stopping": False}},
        {"search": SEARCH | {"across": ["setting"]}, "grid": {"setting": ["closed", "open"]}},
    ],
    ids=["early stopping", "no early stopping", "two cells"],
)
def test_any_order_of_results_finishes_search_with_correct_means(content, slot_count, create_plan):
    for seed in range(3):
        plan = create_plan(**content | {"search": content["search"] | {"sampler_seed": seed}})
        scheduler = Scheduler(plan)
        jobs, runs_with_weights = simulate_study(scheduler, slot_count, random.Random(seed))

        status = scheduler.get_status()
        assert (status.is_searching, scheduler.list_unfinished_jobs(), scheduler.stop_reason) == (False, [], None)
        assert len({(job.run, job.until) for job in jobs}) == len(jobs)
        assert status.finished_run_count == len({job.run for job in jobs})
        assert status.failures.keys() == {job.run for job in jobs if get_error_status(job.run, job.until) == "failed"}

        (optuna_trials,) = list_optuna_trials(scheduler.journal)
        assert len(optuna_trials) == TRIAL_COUNT
        means = {}
        for optuna_trial in optuna_trials:
            state, value = compute_expected_trial(plan, optuna_trial)
            actual_value = None if "reason" in optuna_trial.user_attrs else optuna_trial.value
            assert (optuna_trial.state.name, actual_value) == (state, pytest.approx(value))
            if state == "COMPLETE":
                means[optuna_trial.number] = value

        confirm_entries = [entry for entry in scheduler.entries if entry.phase == "confirm"]
        best_taus = [optuna_trials[max(means, key=means.get)].params["tau"]] if means else []
        assert [entry.values["tau"] for entry in confirm_entries] == best_taus * len(plan.cells)
        if means:
            first_runs = {entry.runs[0] for entry in confirm_entries}
            assert runs_with_weights == {run for run in first_runs if not get_error_status(run, STEPS)}


def test_scheduler_opens_and_deletes_no_file(create_plan):
    plan = create_plan(search=SEARCH)
    simulate_study(Scheduler(plan), 3, random.Random(0))  # this completes the lazy imports
    with ExitStack() as stack:
        for name in ("builtins.open", "io.open", "os.open", "os.unlink", "os.mkdir", "os.replace", "os.rename"):
            stack.enter_context(mock.patch(name, side_effect=AssertionError(f"{name} was called")))
        simulate_study(Scheduler(plan), 3, random.Random(0))


def test_scheduler_restored_from_journal_and_results_has_same_state(create_plan):
    scheduler = Scheduler(plan := create_plan(search=SEARCH))
    jobs, _ = simulate_study(scheduler, 3, random.Random(0))
    finished_keys = {(job.run, job.until) for job in jobs}

    def find_stored_run(job):
        assert (job.run, job.until) in finished_keys
        return build_scored_run(job, compute_score(job.run, job.until), get_error_status(job.run, job.until))

    restored = Scheduler(plan, bytes(scheduler.journal.content), find_stored_run)
    assert restored.get_next_job() is None
    assert (restored.entries, restored.get_status()) == (scheduler.entries, scheduler.get_status())


def test_trial_is_promoted_or_pruned_before_other_trials_report(create_plan):
    scheduler = Scheduler(create_plan(search=SEARCH))
    jobs = [scheduler.get_next_job() for _ in range(8)]
    assert [job.until for job in jobs] == [STEPS] * 2 + [FIRST_RUNG_STEP] * 6
    scheduler.handle_job_result(jobs[4], build_scored_run(jobs[4], 60))
    promoted_job = scheduler.get_next_job()
    assert (promoted_job.run, promoted_job.until) == (jobs[4].run, STEPS)
    scheduler.handle_job_result(jobs[5], build_scored_run(jobs[5], 40))
    assert [(trial.state.level, trial.state.status) for trial in scheduler.searches[0].trials[1:4]] == [
        (RungLevel.PARTIAL_RUN, TrialStatus.TRAINING),
        (RungLevel.ONE_SEED, TrialStatus.TRAINING),
        (RungLevel.PARTIAL_RUN, TrialStatus.PRUNED),
    ]
    assert scheduler.pop_obsolete_checkpoints() == {jobs[5].run: FIRST_RUNG_STEP}


def test_earliest_trial_is_best_if_scores_are_tied(create_plan):
    scheduler = Scheduler(create_plan(search=SEARCH | {"early_stopping": False}))
    while jobs := list(iter(scheduler.get_next_job, None)):
        for job in reversed(jobs):
            scheduler.handle_job_result(job, build_scored_run(job))
    assert scheduler.searches[0].best_trial.proposal.index == 0


def test_searches_get_equal_numbers_of_workers_with_budget_of_hours(create_plan):
    scheduler = Scheduler(create_plan(seeds=1, grid={"lr": [0.1, 0.2, 0.3]}, search={"hours": 1}))
    for _ in range(18):
        scheduler.get_next_job()
    assert [len(search.trials) for search in scheduler.searches] == [5, 5, 5]


def test_label_free_search_finishes_when_its_pool_is_scored(create_plan):
    scheduler = Scheduler(create_plan(search=SEARCH | {"trials": 3, "selection": "label_free"}))
    while job := scheduler.get_next_job():
        scheduler.handle_job_result(job, build_scored_run(job))
    (pool,) = scheduler.list_unscored_pools()
    assert scheduler.is_searching
    scheduler.handle_pool_scores(
        pool, [dict(zip(SEARCH_SEEDS, pair, strict=True)) for pair in [(9, 1), (6, 6), (2, 3)]]
    )
    assert [trial.score for trial in scheduler.searches[0].trials] == [5, 6, 2.5]
    assert not scheduler.is_searching
    assert scheduler.get_next_job().spec.settings.tau == pool.entries[1].values["tau"]
