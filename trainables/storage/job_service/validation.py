"""The driver's checks of what a worker sends. Each raises `RejectedDataError`."""

import math
from pathlib import Path
from typing import get_args

from safetensors import SafetensorError, safe_open

from trainables.storage.integrity import ChecksumVerifier
from trainables.storage.job_files import RejectedDataError
from trainables.storage.run_directory import OUTPUTS_NAME, RunResult, RunStatus
from trainables.storage.run_progress import RunProgress

MAX_ERROR_LENGTH, MAX_LABEL_LENGTH, MAX_ENVIRONMENT_KEYS = 2**16, 1000, 100


def check_safetensors(name: str, path: Path, verifier: ChecksumVerifier, image_count: int | None) -> None:
    """`verifier` has received the content of `path`, an upload of `name`. Outputs must have `image_count` rows."""
    if not verifier.has_valid_checksum:
        raise RejectedDataError(f"{name} does not match its checksum")
    try:
        with safe_open(path, "np") as file:  # this compares the header with the file's size
            if name == OUTPUTS_NAME:
                logits_shape, scores_shape = (file.get_slice(key).get_shape() for key in ("logits", "unknown_scores"))
                if (
                    len(logits_shape) != 2
                    or logits_shape[:1] != scores_shape
                    or image_count not in (None, logits_shape[0])
                ):
                    raise RejectedDataError(f"{name} has logits of shape {logits_shape} and scores of {scores_shape}")
    except SafetensorError as error:
        raise RejectedDataError(f"{name} is not valid: {error}") from error


def check_result(result: object, total_steps: int, *, has_outputs: bool) -> None:
    if not isinstance(result, RunResult):
        raise RejectedDataError(f"the result has the type {type(result).__name__}")
    is_scored, environment = result.status in ("complete", "stopped"), result.environment
    _check_fields(
        "result",
        status=result.status in get_args(RunStatus),
        steps_done=_is_step(result.steps_done, total_steps)
        and (not is_scored or (result.status == "complete") == (result.steps_done == total_steps)),
        train_seconds=_is_duration(result.train_seconds),
        threshold=isinstance(result.threshold, int | float) if is_scored else result.threshold is None,
        error=result.error is None or _is_text(result.error, MAX_ERROR_LENGTH),
        environment=isinstance(environment, dict)
        and len(environment) <= MAX_ENVIRONMENT_KEYS
        and all(map(_is_text, [*environment, *environment.values()])),
        location=result.location is None or _is_text(result.location),
        outputs=has_outputs or not is_scored,
    )


def check_progress(progress: object, total_steps: int) -> None:
    if not isinstance(progress, RunProgress):
        raise RejectedDataError(f"the progress has the type {type(progress).__name__}")
    _check_fields(
        "progress",
        location=_is_text(progress.location),
        step=_is_step(progress.step, total_steps),
        steps=_is_step(progress.steps, total_steps),
        train_seconds=_is_duration(progress.train_seconds),
    )


def _check_fields(record_name: str, **is_valid: bool) -> None:
    if invalid_names := [name for name in is_valid if not is_valid[name]]:
        raise RejectedDataError(f"the {record_name} has invalid {', '.join(invalid_names)}")


def _is_step(value: object, total_steps: int) -> bool:
    return type(value) is int and 0 <= value <= total_steps


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _is_text(value: object, max_length: int = MAX_LABEL_LENGTH) -> bool:
    return isinstance(value, str) and len(value) <= max_length
