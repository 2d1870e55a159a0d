"""The finalist rule and the limits on concurrent trials, on simulated slots with a simulated clock."""

import heapq
import itertools
import json
import math
import random
from collections import Counter

import pytest

from study.scheduling.scheduler import Scheduler
from study.scheduling.trial import TrialStatus
from study.scoring.scorer import ScoredRun
from study.search.pruner import PruningBudget, RungLevel
from study.search.sampler import STARTUP_TRIAL_COUNT
from tests.studies import list_optuna_trials, load_plan, write_study
from trainables.storage.run_directory import RunResult

STEPS, FIRST_SEED = 120, 1000


@pytest.fixture
def create_plan(tmp_path):
    def load_search_plan(method="dance", **search):
        content = {"method": method, "steps": STEPS, "seeds": 1, "search": {"space": ["lr"]} | search}
        return load_plan(write_study(tmp_path, **content))

    return load_search_plan


def compute_peaked_score(job):
    """The best `lr` is 0.01, and each run has its own noise."""
    return 80 - 10 * abs(math.log(job.spec.settings.lr / 0.01)) + random.Random(job.run).gauss(0, 1)


class Simulation:
    """A store in memory, and slots on which a step takes about one second. Each `run_study` is one `study run`."""

    def __init__(self, compute_score=compute_peaked_score, get_error_status=lambda job: None):
        self.compute_score, self.get_error_status = compute_score, get_error_status
        self.journal, self.scored_runs, self.trained_steps = b"", {}, Counter()
        self.jobs, self.seconds = [], 0.0

    @property
    def search_run_count(self):
        """The training of the search, in units of complete runs."""
        return sum(self.trained_steps[run] for run in {j.run for j in self.jobs if j.spec.seed >= FIRST_SEED}) / STEPS

    def find_stored_run(self, job):
        scored_run = self.scored_runs.get((job.run, job.until))
        return scored_run if scored_run and scored_run.result.status != "failed" else None

    def run_study(self, plan, slot_count=1, job_limit=None, seed=0, on_result=lambda scheduler: None):
        scheduler, generator = Scheduler(plan, self.journal, self.find_stored_run), random.Random(seed)
        running_jobs = []
        for _ in itertools.islice(itertools.count(), job_limit):
            while len(running_jobs) < slot_count and (job := scheduler.get_next_job()):
                duration = (job.until - self.trained_steps[job.run]) * generator.uniform(0.5, 1.5)
                heapq.heappush(running_jobs, (self.seconds + duration, job.run, job))
            if not running_jobs:
                assert not scheduler.is_searching
                break
            self.seconds, _, job = heapq.heappop(running_jobs)
            self.jobs.append(job)
            self.trained_steps[job.run] = job.until
            self.scored_runs[job.run, job.until] = self.build_scored_run(job)
            scheduler.handle_job_result(job, self.scored_runs[job.run, job.until])
            on_result(scheduler)
        self.journal = bytes(scheduler.journal.content)
        return scheduler

    def build_scored_run(self, job):
        if status := self.get_error_status(job):
            return ScoredRun(RunResult(status))
        result = RunResult("complete" if job.until == STEPS else "stopped", job.until, float(job.until), 0.5)
        return ScoredRun(result, {f"select_{job.configuration.metric}": self.compute_score(job)}, 0.5)


def list_trials(scheduler, status):
    return [trial for trial in scheduler.searches[0].trials if trial.state.status is status]


def rank_by_first_seed(simulation, scheduler):
    """Return the trials whose first seed is complete, by its descending stored score."""
    scores = {
        trial: max(scored_run.scores.values())
        for trial in scheduler.searches[0].trials
        if (scored_run := simulation.scored_runs.get((trial.entries[0].runs[FIRST_SEED], STEPS)))
    }
    return sorted(scores, key=scores.get, reverse=True)


def create_rising_scores():
    """Every result is a new best, which is the worst case for the number of promotions."""
    counter = itertools.count()
    return lambda job: float(next(counter))


@pytest.mark.parametrize(
    ("method", "slot_count", "has_rising_scores"),
    [
        ("dance", 1, True),
        ("dance", 4, False),
        ("dance", 12, True),
        ("dance", 64, False),
        ("ovanet_negatives", 1, True),
        ("ovanet_negatives", 64, False),
    ],
)
def test_thirty_trials_train_within_quarter_of_all_runs(method, slot_count, has_rising_scores, create_plan):
    simulation = Simulation(create_rising_scores() if has_rising_scores else compute_peaked_score)
    totals = []
    scheduler = simulation.run_study(
        create_plan(method, trials=30),
        slot_count,
        on_result=lambda scheduler: totals.append(scheduler.get_status().total_run_count),
    )
    assert simulation.search_run_count <= 90 / 4
    assert min(totals) == totals[-1] == len(simulation.trained_steps)  # each total is an upper bound
    ranked_trials, finalists = rank_by_first_seed(simulation, scheduler), list_trials(scheduler, TrialStatus.COMPLETE)
    assert set(finalists) == set(ranked_trials[: len(finalists)])
    assert len(finalists) in ((2, 3) if method == "dance" else (1,))
    assert len(list_trials(scheduler, TrialStatus.PRUNED)) == 30 - len(finalists)
    assert max(scheduler.searches[0].trials, key=lambda trial: trial.entries[0].first_rung_score) in ranked_trials


@pytest.mark.parametrize("trial_count", [30, 31, 45, 100, 1000])
@pytest.mark.parametrize("fraction", [0.2, 0.25, 0.4, 0.5, 0.61, 0.65])
def test_limits_fit_in_quarter_for_every_promotion_count(trial_count, fraction):
    budget = PruningBudget(trial_count, fraction)
    for promotion_count, seed_count in itertools.product(range(budget.promotion_limit + 1), (3, 5)):
        finalist_count = budget.count_finalists(trial_count, promotion_count)
        run_count = trial_count * fraction + promotion_count * (1 - fraction) + finalist_count * (seed_count - 1)
        assert finalist_count >= 1
        assert run_count <= trial_count * seed_count / 4 + 1e-6


@pytest.mark.parametrize(
    ("trial_count", "fraction", "promotion_count", "expected"),
    [(30, 0.205, 12, 3), (10, 0.205, 5, 2), (100, 0.205, 40, 10), (30, 0.605, 5, 1), (30, 0.89, 2, 1), (30, 1, 2, 1)],
)
def test_finalist_count_is_tenth_of_trials_if_it_fits(trial_count, fraction, promotion_count, expected):
    budget = PruningBudget(trial_count, fraction)
    assert budget.promotion_limit >= promotion_count
    assert budget.count_finalists(trial_count, promotion_count) == expected


@pytest.mark.parametrize("status", ["diverged", "failed"])
def test_next_best_trial_replaces_finalist_without_result(status, create_plan):
    plan, reference = create_plan(trials=8), Simulation(create_rising_scores())
    expected = rank_by_first_seed(reference, reference.run_study(plan))
    simulation = Simulation(
        create_rising_scores(), lambda job: status if job.run == expected[0].entries[0].runs[1002] else None
    )
    finalists = list_trials(simulation.run_study(plan), TrialStatus.COMPLETE)
    assert {trial.proposal.index for trial in finalists} == {trial.proposal.index for trial in expected[1:3]}

    simulation.get_error_status, job_count = lambda job: None, len(simulation.jobs)
    simulation.run_study(plan)
    assert sum(job.spec.seed >= FIRST_SEED for job in simulation.jobs[job_count:]) == (status == "failed")


def test_user_trial_trains_every_seed_and_displaces_no_finalist(create_plan):
    simulation = Simulation(lambda job: 0.0 if job.spec.settings.lr == 0.0123 else compute_peaked_score(job))
    scheduler = simulation.run_study(create_plan(trials=8, initial_trials=[{"lr": 0.0123}]), slot_count=3)
    proposers = [trial.proposal.proposer for trial in list_trials(scheduler, TrialStatus.COMPLETE)]
    assert (proposers.count("user"), len(proposers)) == (1, 3)


@pytest.mark.parametrize("method", ["dance", "ovanet_negatives"])
def test_resumed_search_repeats_no_job_and_no_decision(method, create_plan):
    plan = create_plan(method, trials=30 if method == "ovanet_negatives" else 10)
    reference, simulation = Simulation(create_rising_scores()), Simulation(create_rising_scores())
    reference.run_study(plan)
    while simulation.run_study(plan, job_limit=4).is_searching:
        pass
    simulation.run_study(plan)
    assert {(job.run, job.until) for job in simulation.jobs} == {(job.run, job.until) for job in reference.jobs}
    assert len(simulation.jobs) == len(reference.jobs)
    records = [json.loads(line) for line in simulation.journal.splitlines()]
    decisions = Counter((record.get("trial_id"), key) for record in records for key in record.get("user_attr", {}))
    assert {count for (_, key), count in decisions.items() if key.startswith("rung ")} == {1}


def test_raised_budget_continues_and_lowered_budget_selects_a_trial(create_plan):
    simulation = Simulation(create_rising_scores())
    assert simulation.run_study(create_plan(trials=6)).searches[0].best_trial.proposal.index in (4, 5)
    assert simulation.run_study(create_plan(trials=10)).searches[0].best_trial.proposal.index in (8, 9)
    assert simulation.run_study(create_plan(trials=3)).searches[0].best_trial.proposal.index in (1, 2)
    assert len({(job.run, job.until) for job in simulation.jobs}) == len(simulation.jobs)
    assert [simulation.run_study(create_plan(trials=count), job_limit=0).get_next_job() for count in (3, 6, 10)] == [
        None
    ] * 3


@pytest.mark.parametrize("run_count", [10, 16])
def test_budget_of_hours_includes_the_finalists(run_count, create_plan):
    plan, simulation = create_plan(hours=run_count * STEPS / 3600), Simulation()
    while (scheduler := simulation.run_study(plan, job_limit=5)).is_searching:
        pass
    assert run_count <= simulation.search_run_count <= run_count + 1
    assert len(list_trials(scheduler, TrialStatus.COMPLETE)) >= 2
    assert not simulation.run_study(plan, job_limit=0).is_searching


def test_budget_of_hours_starts_no_speculative_job(create_plan):
    scheduler = Simulation().run_study(create_plan(hours=10 * STEPS / 3600), slot_count=64)
    assert not any(trial.speculative_jobs for trial in scheduler.searches[0].trials)


@pytest.mark.parametrize(("slot_count", "early_stopping"), [(12, True), (64, True), (64, False)])
def test_model_proposes_every_trial_after_start_up(slot_count, early_stopping, create_plan):
    def check_unscored_trials(scheduler):
        scores = [bool(trial.rung_scores) or trial.score is not None for trial in scheduler.searches[0].trials]
        assert scores.count(False) <= max(STARTUP_TRIAL_COUNT - sum(scores), sum(scores) / 2)

    plan = create_plan(trials=24, early_stopping=early_stopping)
    scheduler = Simulation().run_study(plan, slot_count, on_result=check_unscored_trials)
    proposers = Counter(trial.proposal.proposer for trial in scheduler.searches[0].trials)
    assert proposers["model"] == 24 - STARTUP_TRIAL_COUNT >= 12


def test_search_with_64_slots_scores_as_with_four_and_finishes_sooner(create_plan):
    scores, seconds = Counter(), Counter()
    for seed, slot_count in itertools.product(range(3), (4, 64)):
        simulation = Simulation()
        scheduler = simulation.run_study(create_plan(trials=30, sampler_seed=seed), slot_count, seed=seed)
        scores[slot_count] += scheduler.searches[0].best_trial.score / 3
        seconds[slot_count] += simulation.seconds
    assert scores[64] == pytest.approx(scores[4], abs=1)
    assert seconds[64] < 0.8 * seconds[4]


def test_speculative_seeds_of_displaced_trial_do_not_make_it_the_best(create_plan):
    scheduler = Scheduler(create_plan(trials=4))
    (search,), simulation = scheduler.searches, Simulation()

    def finish_job(job, score):
        simulation.compute_score = lambda job: score
        scheduler.handle_job_result(job, simulation.build_scored_run(job))

    for index, job in enumerate(list(iter(scheduler.get_next_job, None))):
        finish_job(job, index)
    first_seed_jobs = sorted(
        iter(scheduler.get_next_job, None), key=lambda job: job.run != search.trials[0].state.jobs[0].run
    )
    finish_job(first_seed_jobs[0], 50)
    assert scheduler.get_next_job() is None
    finish_job(first_seed_jobs[1], 40)
    status = scheduler.get_status()
    assert (status.best, status.leading_trial) == (None, "50.0 (dance, trial 0)")
    speculative_jobs = list(iter(scheduler.get_next_job, None))
    assert [(job.spec.seed, job.configuration) for job in speculative_jobs] == [
        (seed, search.trials[0].configurations[0]) for seed in (1001, 1002)
    ]
    assert "dance (trial 0, seed 1002)" in scheduler.get_status().running.values()
    for job in speculative_jobs:
        finish_job(job, 99)
    for job in itertools.chain(first_seed_jobs[2:], iter(scheduler.get_next_job, None)):
        finish_job(job, 60)
    assert (search.trials[0].state.status, search.best_trial.score) == (TrialStatus.PRUNED, 60)
    assert scheduler.get_status().leading_trial is None


def test_interrupted_search_of_first_release_keeps_its_second_rung_decisions(create_plan):
    """That release decided on the other seeds as soon as the first seed was complete."""
    plan, simulation = create_plan(trials=8), Simulation(create_rising_scores())
    scheduler = simulation.run_study(plan, job_limit=3)
    assert [trial.state.level for trial in list_trials(scheduler, TrialStatus.PENDING)] == [RungLevel.ONE_SEED]
    record = {"op_code": 8, "worker_id": "released", "trial_id": 0, "user_attr": {"rung 1": [2.0, True]}}
    simulation.journal += json.dumps(record).encode() + b"\n"
    (optuna_trials,) = list_optuna_trials(simulation.run_study(plan).journal)
    assert [trial.number for trial in optuna_trials if trial.state.name == "COMPLETE"] == [0, 6, 7]


def test_label_free_search_starts_every_trial_at_once(create_plan):
    scheduler = Scheduler(create_plan(trials=20, selection="label_free"))
    assert len(list(iter(scheduler.get_next_job, None))) == 1 + 20 * 3
