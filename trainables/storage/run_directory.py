"""The files of one run, and the records that they contain. This module does not import torch.

result.json              written last, so that the other files exist whenever it does
outputs.safetensors      the logits, the unknown scores and the loss terms of every step
curve.safetensors        the predictions at intermediate steps, and the mean losses; it grows while the run trains
weights.safetensors      in the format of `inference.model_file`; only for a run that may be exported
negatives.jpg            a grid of mined or generated images, if the method has any
log.txt                  the run's output and traceback; absent if empty
progress.json            only while the run is unfinished
checkpoint.safetensors   only while the run is unfinished
step-N/                  a run directory with the result and outputs of step N, once the run has trained past that step

Each safetensors file has a checksum in its metadata.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from trainables.errors import InputError
from trainables.storage.array_dict import ArrayDict, add_prefix, filter_by_prefix
from trainables.storage.atomic_write import replace_atomically, write_atomically
from trainables.storage.integrity import add_checksum, has_zeroed_range, is_intact_safetensors, read_checksum
from trainables.storage.run_curve import RunCurve
from trainables.storage.run_progress import LOCATION_KEY, PROGRESS_FILE_NAME

FORMAT_VERSION = 1
OUTPUTS_NAME, CURVE_NAME, CHECKPOINT_NAME = "outputs.safetensors", "curve.safetensors", "checkpoint.safetensors"
WEIGHTS_NAME, NEGATIVES_NAME = "weights.safetensors", "negatives.jpg"

# A `stopped` run can resume from its checkpoint, and a `failed` run can be retried. The other two are final.
RunStatus = Literal["complete", "stopped", "diverged", "failed"]


@dataclass(frozen=True)
class RunResult:
    """The outcome of a run's latest job, as stored in `result.json`."""

    status: RunStatus
    steps_done: int = 0  # named after its column in runs.csv
    train_seconds: float = 0.0
    threshold: float | None = None  # an image is predicted as unknown if its score is above this
    error: str | None = None  # the traceback of a failed run
    identity: dict[str, Any] = field(default_factory=dict)  # see `RunSpec.identity`
    environment: dict[str, str] = field(default_factory=dict)  # see `DeviceConfig.describe_environment`
    location: str | None = None  # see `DeviceConfig.describe_location`

    @property
    def reason(self) -> str | None:
        """A one-line description of why the run diverged or failed."""
        if self.status == "diverged":
            return f"diverged by step {self.steps_done:,}: a loss or a prediction was not finite"
        lines = (self.error or "").strip().splitlines()
        # The exception's message is the first unindented line after the last frame of the traceback.
        last_frame_index = max((index for index, line in enumerate(lines) if line.startswith('  File "')), default=-1)
        return next((line for line in lines[last_frame_index + 1 :] if not line.startswith(" ")), None)

    @property
    def is_final(self) -> bool:
        return self.status in ("complete", "diverged")


@dataclass(frozen=True)
class RunOutputs:
    """A run's predictions for the N target and held-out images, and its loss history."""

    logits: NDArray[np.float32]  # N × K
    unknown_scores: NDArray[np.float32]  # N
    losses: ArrayDict  # the weighted value of each term at each step
    mined: NDArray[np.bool_] | None = None  # a mask of the target images that were mined as negatives

    def to_arrays(self) -> ArrayDict:
        arrays: ArrayDict = {"logits": self.logits, "unknown_scores": self.unknown_scores}
        arrays |= add_prefix("loss/", {name: values.astype(np.float32) for name, values in self.losses.items()})
        if self.mined is not None:
            arrays["mined"] = self.mined
        return arrays


class RunDirectory:
    """Reader and writer of the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.result_path = path / "result.json"
        self.outputs_path = path / OUTPUTS_NAME

    # The other paths are properties, because a report creates an instance for each run and needs only those two.
    @property
    def weights_path(self) -> Path:
        return self.path / WEIGHTS_NAME

    @property
    def negatives_path(self) -> Path:
        return self.path / NEGATIVES_NAME

    @property
    def checkpoint_path(self) -> Path:
        return self.path / CHECKPOINT_NAME

    @property
    def curve_path(self) -> Path:
        return self.path / CURVE_NAME

    def get_step_directory(self, step: int) -> "RunDirectory":
        """Return the directory of this run's result at an earlier `step`, such as an early-stopping rung."""
        return RunDirectory(self.path / f"step-{step}")

    def append_log(self, text: str) -> None:
        with (self.path / "log.txt").open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def copy_from(self, source: "RunDirectory") -> None:
        """Copy the finished run in `source`. The result is written last, as in training."""
        paths = [self.outputs_path, self.curve_path, self.weights_path, self.negatives_path, self.result_path]
        self._copy_files(source, paths)
        self.delete_checkpoint()

    def read_result(self) -> RunResult | None:
        """Return the result, or None if its file is missing or damaged."""
        try:
            record = json.loads(self.result_path.read_bytes())
            if record.pop("format") > FORMAT_VERSION:
                raise InputError(f"{self.result_path} was written by a later uda-study; upgrade to open it")
            location = record.pop(LOCATION_KEY, None)
            return RunResult(**record, location=location)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def save_result(self, result: RunResult, outputs: RunOutputs | None = None) -> None:
        with self.replace_result(result):
            if outputs is not None:
                write_atomically(self.outputs_path, serialize_arrays(outputs.to_arrays()))

    @contextmanager
    def replace_result(self, result: RunResult) -> Iterator[None]:
        """Archive the result of an earlier step, let the block replace the outputs, and then write `result`."""
        self._archive_stopped_result(result)
        yield
        record = {"format": FORMAT_VERSION} | asdict(result)
        record[LOCATION_KEY] = record.pop("location")
        write_atomically(self.result_path, json.dumps(record, indent=1))
        (self.path / PROGRESS_FILE_NAME).unlink(missing_ok=True)
        if result.is_final:
            self.delete_checkpoint()

    def delete_partial_files(self) -> None:
        """Delete the temporary files of a process that was killed while it wrote them."""
        for path in self.path.glob(".????????.*"):
            path.unlink(missing_ok=True)

    def discard_result(self) -> None:
        for path in (self.result_path, self.outputs_path):
            path.unlink(missing_ok=True)

    def read_outputs(self) -> RunOutputs:
        arrays = load_file(self.outputs_path)
        losses = filter_by_prefix("loss/", arrays)
        return RunOutputs(arrays["logits"], arrays["unknown_scores"], losses, arrays.get("mined"))

    def has_intact_outputs(self, result: RunResult) -> bool:
        """Return whether the outputs that `result` refers to are intact. This reads the entire file."""
        if result.threshold is None:  # a diverged or failed run has no outputs
            return True
        if not is_intact_safetensors(self.outputs_path):
            return False
        if read_checksum(self.outputs_path):
            return True
        # A file of release 0.1.0 has no checksum, so zeros are the only sign of a partial copy.
        outputs = self.read_outputs()
        return bool(outputs.logits.any()) and not (
            has_zeroed_range(outputs.logits) or has_zeroed_range(outputs.unknown_scores)
        )

    def read_curve(self) -> RunCurve | None:
        """Return the curve, or None if its file is missing or damaged."""
        if is_intact_safetensors(self.curve_path):
            with suppress(OSError, SafetensorError, KeyError, ValueError):  # the checksum does not cover the header
                return RunCurve.from_arrays(load_file(self.curve_path))
        return None

    def read_checkpoint(self) -> ArrayDict | None:
        """Return the checkpoint, or None if its file is missing or damaged."""
        return load_file(self.checkpoint_path) if is_intact_safetensors(self.checkpoint_path) else None

    def get_checkpoint_time(self) -> int:
        """Return the checkpoint's modification time in nanoseconds, or 0 if there is no checkpoint."""
        return self.checkpoint_path.stat().st_mtime_ns if self.checkpoint_path.exists() else 0

    def delete_checkpoint(self) -> None:
        self.checkpoint_path.unlink(missing_ok=True)

    def _archive_stopped_result(self, new_result: RunResult) -> None:
        """Copy a `stopped` result to its step directory, unless `new_result` is of the same step."""
        stored = self.read_result()
        if not stored or stored.status != "stopped" or stored.steps_done == new_result.steps_done:
            return
        step_directory = self.get_step_directory(stored.steps_done)
        # After a driver was killed between writing the outputs and the result, the outputs are of a later step than
        # `stored`. That driver has already made the correct copy.
        if step_directory.read_result() != stored:
            step_directory._copy_files(self, [step_directory.outputs_path, step_directory.result_path])

    def _copy_files(self, source: "RunDirectory", destination_paths: Iterable[Path]) -> None:
        """Copy the regular files of the same names from `source`, in order."""
        for path in destination_paths:
            if (source_path := source.path / path.name).is_file() and not source_path.is_symlink():
                with replace_atomically(path) as temporary_path:
                    shutil.copyfile(source_path, temporary_path)


def serialize_arrays(arrays: ArrayDict) -> bytes:
    """Return a safetensors file with a checksum."""
    # safetensors copies an array's buffer and ignores its strides, which would permute channels-last weights.
    return add_checksum(save({name: np.asarray(array, order="C") for name, array in arrays.items()}))
