"""The sampler's proposers, user-defined trials and memory, on the in-memory scheduler with a known objective."""

import math
import random
from dataclasses import dataclass, field

import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.storages import JournalStorage
from scipy.stats import qmc

from study.scheduling.scheduler import Scheduler
from study.scoring.scorer import ScoredRun
from study.search.groups import build_search_groups
from study.search.journal import InMemoryJournal
from study.search.sampler import STARTUP_TRIAL_COUNT, TrialSampler
from tests.studies import load_plan, write_study
from trainables.storage.run_directory import RunResult

TAU_RANGE = {"low": 0.02, "high": 0.2, "log": True}
SEARCH = {"trials": 10, "seeds": 2, "space": {"tau": TAU_RANGE}}
WIDER = {"search.space.tau": TAU_RANGE | {"high": 2}}


def compute_objective(settings):
    return 90 - 10 * abs(math.log(settings.tau / 0.1)) - abs(math.log(settings.lr / 0.05))


@dataclass
class InMemoryStudy:
    """A journal and run results that persist between commands, as in a study directory."""

    path: object
    journal: bytes = b""
    results: dict = field(default_factory=dict)
    trained_jobs: list = field(default_factory=list)  # by the last command

    def run_search(self, overrides=None, job_limit=None):
        plan = load_plan(self.path, **overrides or {})
        scheduler = Scheduler(plan, self.journal, lambda job: self.results.get((job.run, job.until)))
        self.trained_jobs = []
        while len(self.trained_jobs) != job_limit and (job := scheduler.get_next_job()):
            status = "complete" if job.until == job.spec.settings.steps else "stopped"
            scores = {"select_h_score": compute_objective(job.spec.settings)}
            self.results[job.run, job.until] = ScoredRun(RunResult(status, job.until, 1.0, 0.5), scores, threshold=0.5)
            self.trained_jobs.append(job)
            scheduler.handle_job_result(job, self.results[job.run, job.until])
        self.journal = bytes(scheduler.journal.content)
        return scheduler.searches[0]

    def list_remembered_settings(self, overrides):
        groups = build_search_groups(load_plan(self.path, **overrides), JournalStorage(InMemoryJournal(self.journal)))
        return [trial.settings for trial in groups[0].remembered_trials]


@pytest.fixture
def create_study(tmp_path):
    def create_in_memory_study(**content):
        defaults = {"method": "dance", "steps": 20, "seeds": 1, "search": SEARCH}
        return InMemoryStudy(write_study(tmp_path, **defaults | content))

    return create_in_memory_study


def list_proposals(search):
    return [(trial.proposal.proposer, trial.proposal.settings) for trial in search.trials]


def list_proposers(search):
    return [trial.proposal.proposer for trial in search.trials]


def create_sampler(journal):
    space = {"x": FloatDistribution(0, 1)}
    return TrialSampler(JournalStorage(journal), "a", space, {"x": 0.5}, 3, lambda point: point["x"], is_adaptive=True)


def test_model_learns_from_running_trials_after_sobol_startup():
    sampler = create_sampler(journal := InMemoryJournal())
    proposals = [sampler.propose_trial() for _ in range(17)]
    assert [proposal.proposer for proposal in proposals] == ["default"] + ["random"] * 16
    assert [proposal.settings["x"] for proposal in proposals[1:]] == qmc.Sobol(1, seed=3).random(16)[:, 0].tolist()
    for count, proposal in enumerate(proposals):
        assert (sampler.score_count, sampler.is_next_proposal_blind) == (count, count < STARTUP_TRIAL_COUNT)
        sampler.report_score(proposal, -abs(proposal.settings["x"] - 0.8))

    restored = create_sampler(InMemoryJournal(bytes(journal.content)))
    actual, expected = ([source.propose_trial() for _ in range(4)] for source in (restored, sampler))
    assert [proposal.settings for proposal in actual] == [proposal.settings for proposal in expected]
    assert {proposal.proposer for proposal in actual} == {"model"}
    assert abs(actual[0].settings["x"] - 0.8) < 0.15


@pytest.mark.parametrize(("is_serial", "expected"), [(True, "model"), (False, "random")])
def test_proposer_of_released_trial_depends_on_the_trials_that_had_ended(is_serial, expected):
    study = optuna.create_study(storage=JournalStorage(journal := InMemoryJournal()), study_name="a")
    for _ in range(10):
        trial = study.ask({"x": FloatDistribution(0, 1)})
        if is_serial:
            study.tell(trial, 1.0)
    proposers = [proposal.proposer for proposal in create_sampler(journal).proposals]
    assert proposers == ["default"] + ["random"] * 7 + [expected] * 2


def test_initial_trials_follow_the_defaults_and_are_never_pruned(create_study):
    entries = [{"tau": 0.02}, {"lr": 0.001}, {"tau": 0.02}]
    search_block = SEARCH | {"trials": 6, "space": {"tau": TAU_RANGE, "lr": None}, "initial_trials": entries}
    search = create_study(search=search_block).run_search()
    assert list_proposals(search)[:3] == [
        ("default", {"tau": 0.05, "lr": 0.01}),
        ("user", {"tau": 0.02, "lr": 0.01}),
        ("user", {"tau": 0.05, "lr": 0.001}),
    ]
    assert list_proposers(search)[3:] == ["random"] * 3
    assert None not in [trial.score for trial in search.trials[1:3]]


def test_initial_trial_added_to_finished_search_is_the_only_one_trained(create_study):
    study = create_study()
    earlier = study.run_search()
    search = study.run_search(overrides := {"search.initial_trials": [{"tau": 0.1}]})
    assert list_proposals(search) == [*list_proposals(earlier), ("user", {"tau": 0.1})]
    assert (
        {job.spec.settings.tau for job in study.trained_jobs} == {search.best_trial.proposal.settings["tau"]} == {0.1}
    )
    assert list_proposals(study.run_search(overrides)) == list_proposals(search)
    assert not study.trained_jobs


def test_initial_trial_reopens_a_pruned_trial(create_study):
    study = create_study()
    earlier = study.run_search()
    pruned = next(trial.proposal for trial in earlier.trials[1:] if trial.score is None)
    search = study.run_search({"search.initial_trials": [pruned.settings]})
    assert len(search.trials) == len(earlier.trials)
    assert search.trials[pruned.index].score is not None


def test_widened_search_starts_with_the_model_and_the_best_earlier_trial(create_study):
    study = create_study()
    earlier = study.run_search()
    earlier_runs = {run for run, _ in study.results}
    search = study.run_search(WIDER)
    assert list_proposers(search) == ["default"] + ["model"] * 9
    assert search.trials[1].proposal.settings == earlier.best_trial.proposal.settings
    assert search.trials[1].score == earlier.best_trial.score <= search.best_trial.score
    assert not earlier_runs & {trial.entries[0].runs[1000] for trial in search.trials[2:]}
    for overrides, expected in ((WIDER, search), ({}, earlier)):
        assert list_proposals(study.run_search(overrides)) == list_proposals(expected)
        assert not study.trained_jobs


def test_interrupted_search_with_memory_equals_uninterrupted_one(create_study):
    uninterrupted = create_study()
    uninterrupted.run_search()
    resumed = InMemoryStudy(uninterrupted.path, uninterrupted.journal, dict(uninterrupted.results))
    generator = random.Random(0)
    for _ in range(5):
        resumed.run_search(WIDER, job_limit=generator.randrange(4))
    assert list_proposals(resumed.run_search(WIDER)) == list_proposals(uninterrupted.run_search(WIDER))


def test_remembered_trials_are_those_inside_the_new_space(create_study):
    study = create_study(lr=0.03)
    taus = sorted(settings["tau"] for _, settings in list_proposals(study.run_search()))
    generator = random.Random(0)
    for _ in range(5):
        low, high = sorted(math.exp(generator.uniform(-4.5, -1)) for _ in range(2))
        remembered = study.list_remembered_settings({"search.space.tau": {"low": low, "high": high}})
        assert sorted(settings["tau"] for settings in remembered) == [tau for tau in taus if low <= tau <= high]

    for overrides in ({}, {"lr": None}, {"lr": 0.2}):  # the earlier value applies, whatever the file now specifies
        remembered = study.list_remembered_settings(overrides | {"search.space.lr": "default"})
        assert sorted((settings["tau"], settings["lr"]) for settings in remembered) == [(tau, 0.03) for tau in taus]
    assert len(study.list_remembered_settings({"search.space.margin": "default"})) == len(taus)
    assert not study.list_remembered_settings({"search.space.lr": [0.01, 0.1]})
    assert study.list_remembered_settings({"tau": 0.05, "search.space.lr": "default"}) == [{"lr": 0.03}]

    for change in (
        {"steps": 21},
        {"lr": 0.02},
        {"method": "dance_contrastive"},
        {"setting": "open_partial"},
        {"metric": "accuracy"},
        {"select_fraction": 0.5},
        {"reject_threshold": "method"},
        {"search.sampler_seed": 1},
    ):
        assert not study.list_remembered_settings(WIDER | change), change


def test_released_search_keeps_its_built_in_range_and_is_remembered(create_study):
    released_range = {"low": 0.001, "high": 0.1, "log": True}
    study = create_study(search=SEARCH | {"space": ["lr"]})
    earlier = study.run_search({"search.space.lr": released_range})
    journal = study.journal
    assert study.run_search(job_limit=0).group.space["lr"].high == 0.3

    study.journal = journal.replace(b'"proposer"', b'"other"').replace(b'"specified_settings"', b'"other"')
    assert study.run_search().group.fingerprint == earlier.group.fingerprint
    assert not study.trained_jobs
    search = study.run_search({"search.space.lr": released_range | {"high": 0.3}})
    assert (search.group.space["lr"].high, len(search.group.remembered_trials)) == (0.3, 10)
