"""The messages between the driver and a worker. They contain no path of either."""

from dataclasses import dataclass, field

from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.runtime.failures import FailureKind
from trainables.storage.run_directory import RunResult
from trainables.storage.run_progress import RunProgress


@dataclass(frozen=True, repr=False)
class JobRequest:
    """A request to train a run from its checkpoint up to step `until`, and to return its outputs."""

    job_id: str  # unique to this attempt; the driver rejects it once it has ended or reassigned the job
    spec: SerializedRunSpec
    until: int
    keep_weights: bool = False
    record_curve: bool = True  # whether to also predict a subsample of the target at intermediate steps
    has_checkpoint: bool = False
    has_curve: bool = False
    min_update_seconds: float = 0.0  # between the worker's periodic reports, and between uploads of the curve


@dataclass(frozen=True, repr=False)
class JobResult:
    """The outcome of a job that has ended."""

    job_id: str
    result: RunResult | None  # None if the job was paused: by a stop request, or by an error of its node or connection
    failure: FailureKind | None = None  # of a `failed` result
    was_shared: bool = False  # whether another run used the device at the same time
    files: dict[str, bytes] = field(default_factory=dict)  # by name: those that are too small for a separate transfer
    log_text: str = ""  # since the job's last update


@dataclass(frozen=True, repr=False)
class JobUpdate:
    """What has changed in a running job since its previous update."""

    job_id: str
    progress: RunProgress | None = None
    log_text: str = ""
    error: str | None = None  # the traceback of a run whose exception has left its worker unusable


@dataclass(frozen=True, repr=False)
class WorkerReport:
    """The state that a worker periodically reports to the driver."""

    results: list[JobResult] = field(default_factory=list)  # since the previous report
    has_free_slot: bool = False
    notice: str | None = None  # a message to show to the user
    updates: list[JobUpdate] = field(default_factory=list)
    is_stopping: bool = False  # the worker pauses each of its jobs, and must get no more
    node: str = ""  # the id of the worker's node
    node_error: str | None = None  # why no worker can train on that node
