"""The content of `store/status.json`. It is a summary, so `study status` takes the same time for any study size."""

import json
from dataclasses import asdict, dataclass, field
from datetime import timedelta

# The keys in status.json that differ from the field's name.
_STORED_KEYS = {"finished_run_count": "runs_done", "remaining_run_count": "runs_left", "is_searching": "searching"}


@dataclass(frozen=True)
class StudyStatus:
    """The progress of a study at one moment."""

    name: str
    phases: dict[str, dict[str, int]] = field(default_factory=dict)  # run counts by phase and status, or `pending`
    finished_run_count: int = 0
    remaining_run_count: int = 0  # an upper bound while `is_searching`
    is_searching: bool = False
    best: str | None = None  # the score and name of the best configuration so far
    leading_trial: str | None = None  # the same for the undecided trial with the best score on its first seed
    failures: dict[str, str] = field(default_factory=dict)  # the reason of each failed run, by run hash
    running: dict[str, str] = field(default_factory=dict)  # a description of each run on a worker, by run hash
    runs_per_hour: float | None = None
    seconds_left: float | None = None
    score_name: str = "select_score"  # of `best`
    is_preparing: bool = False  # images, features and weights are being cached
    pending_resources: str | None = None  # the devices that the study has requested, and the cluster does not have
    node_errors: list[str] = field(default_factory=list)  # a message for each node that gets no runs

    @property
    def total_run_count(self) -> int:
        return self.finished_run_count + self.remaining_run_count

    def format_run_counts(self) -> str:
        qualifier = "at most " if self.is_searching else ""
        return f"{self.finished_run_count} of {qualifier}{self.total_run_count} runs"

    def format_time_left(self) -> str:
        return f"about {timedelta(seconds=round(self.seconds_left or 0))} left"


def serialize_status(status: StudyStatus) -> str:
    return json.dumps({_STORED_KEYS.get(name, name): value for name, value in asdict(status).items()})


def parse_status(content: bytes) -> StudyStatus:
    field_names = {key: name for name, key in _STORED_KEYS.items()}
    return StudyStatus(**{field_names.get(key, key): value for key, value in json.loads(content).items()})
