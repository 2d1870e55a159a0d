"""The execution of one job: resuming, training, checkpointing, evaluating and sending the files to the driver."""

import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from trainables.inference.model_file import serialize_trained_model
from trainables.preparation.artifacts.fetcher import ArtifactFetcher
from trainables.run_spec import RunSpec
from trainables.runtime.coroutines import Coroutine, call_in_thread
from trainables.runtime.device import DeviceConfig
from trainables.runtime.failures import FailureKind, classify_failure, describe_node_error
from trainables.runtime.job_file_client import DriverUnreachableError, JobFileClient, TransferCanceledError
from trainables.storage.file_service import FileService
from trainables.storage.integrity import parse_safetensors
from trainables.storage.job_files import JobEndedError
from trainables.storage.job_service.validation import MAX_ERROR_LENGTH
from trainables.storage.run_curve import RunCurve
from trainables.storage.run_directory import (
    CHECKPOINT_NAME,
    CURVE_NAME,
    NEGATIVES_NAME,
    OUTPUTS_NAME,
    WEIGHTS_NAME,
    RunResult,
    serialize_arrays,
)
from trainables.storage.run_progress import RunProgress
from trainables.training.curves.recorder import CurveRecorder
from trainables.training.image_grid import render_negatives_grid
from trainables.training.job import JobRequest, JobResult, JobUpdate
from trainables.training.run_context import RunContext
from trainables.training.trainer import DeviceResources, Trainer, build_trainer
from trainables.user_code.file_access import explain_relative_paths

CHECKPOINT_SECONDS = 120.0
PROGRESS_SECONDS = 2.0  # the interval for updating the progress and the curve

# Sends the content of a file, given its name: `JobFileClient.start_upload` or `JobFileClient.attach_file`.
_SendFile = Callable[[str, bytes], Coroutine[None]]


class Runner:
    """Runs one job as a coroutine. The worker resumes it inside `context`."""

    def __init__(
        self,
        request: JobRequest,
        device_config: DeviceConfig,
        resources: DeviceResources,
        context: RunContext,
        files: FileService,
        is_stop_requested: Callable[[], bool],
    ) -> None:
        self.request, self.context = request, context
        self.trainer: Trainer | None = None
        # After either of these, the worker must stop.
        self.node_error: str | None = None
        self.is_driver_unreachable = False
        self._device_config = device_config.select_precision(request.spec.common_settings.precision)
        self._resources, self._is_stop_requested = resources, is_stop_requested
        self._client = JobFileClient(files, request.job_id, is_stop_requested)
        self._fetcher = ArtifactFetcher(files, is_stop_requested)
        self._saved_curve_size = 0, 0  # its numbers of points and of loss windows
        self._unreported_progress: deque[RunProgress] = deque(maxlen=1)
        self._failure: FailureKind | None = None
        self._traceback: str | None = None

    def execute_job(self) -> Coroutine[JobResult]:
        """Train and evaluate the run. An exception of the run becomes a `failed` result.

        After a stop request, this saves a checkpoint, and the job ends without a result.
        """
        result = None
        try:
            result = yield from self._load_and_train()
            yield from self._client.wait_for_upload()
        except (Exception, SystemExit) as error:
            result = self._handle_error(error)
        with suppress(Exception):  # a failed run resumes from a checkpoint that was still being uploaded
            yield from self._client.wait_for_upload()
        if self.trainer:
            self.trainer.timer.stop_timing()
        if result is None:
            return JobResult(self.request.job_id, None)
        device_config = self._device_config
        result = replace(
            result, environment=device_config.describe_environment(), location=device_config.describe_location()
        )
        return JobResult(self.request.job_id, result, self._failure, files=self._client.attachments)

    def collect_update(self) -> JobUpdate | None:
        """Return what has changed since the last call, or None. One other thread may call this."""
        progress = self._unreported_progress.pop() if self._unreported_progress else None
        log_text = self.context.log.pop_text()
        if progress or log_text or self._traceback:
            return JobUpdate(self.request.job_id, progress, log_text, self._traceback)
        return None

    def _handle_error(self, error: BaseException) -> RunResult | None:
        """Return a `failed` result, or None if the run did not cause `error`."""
        self.node_error = describe_node_error(error)
        self.is_driver_unreachable = isinstance(error, DriverUnreachableError)
        if self.node_error or isinstance(error, DriverUnreachableError | JobEndedError | TransferCanceledError):
            return None
        text = "".join(traceback.format_exception(error))
        print(text)
        if len(text) > MAX_ERROR_LENGTH:
            text = f"{text[: MAX_ERROR_LENGTH // 3]}\n  [...]\n  {text[-MAX_ERROR_LENGTH // 3 :]}"
        self._failure, self._traceback = classify_failure(error), text
        return RunResult("failed", error=text)

    def _load_and_train(self) -> Coroutine[RunResult | None]:
        local_files = yield from self._client.call_download(self.request.spec.fetch_files, self._fetcher)
        with self.request.spec.load_spec(local_files) as spec, explain_relative_paths() if spec.code else nullcontext():
            return (yield from self._train_and_evaluate(spec))

    def _train_and_evaluate(self, spec: RunSpec) -> Coroutine[RunResult | None]:
        """Return None after a stop request."""
        self.trainer = trainer = build_trainer(spec, self._device_config, self._resources)
        recorder = CurveRecorder(trainer, is_enabled=self.request.record_curve)
        yield None
        if self.request.has_checkpoint:
            yield from self._resume_run(trainer, recorder)
        if not (yield from self._run_training_loop(trainer, recorder, spec)):
            return None
        attach_file = self._client.attach_file
        is_rung = trainer.step < spec.settings.steps
        # The driver must have the curve before it has a checkpoint of the same step.
        yield from self._save_curve(recorder, self._client.start_upload if is_rung else attach_file)
        outputs = None if trainer.losses.is_diverged else (yield from trainer.launch_evaluation())
        if outputs is None or not (np.isfinite(outputs.logits).all() and np.isfinite(outputs.unknown_scores).all()):
            return RunResult("diverged", trainer.step, trainer.timer.seconds)
        result = RunResult("complete", trainer.step, trainer.timer.seconds, float(trainer.method.threshold))
        if is_rung:
            yield from self._save_checkpoint(trainer, recorder, attach_file)
            result = replace(result, status="stopped")
        else:
            if self.request.keep_weights:
                model = serialize_trained_model(trainer.method, spec, self._device_config.device)
                yield from attach_file(WEIGHTS_NAME, model)
            if grid_image := render_negatives_grid(trainer.method, spec):
                yield from attach_file(NEGATIVES_NAME, grid_image)
        yield from attach_file(OUTPUTS_NAME, (yield from call_in_thread(serialize_arrays, outputs.to_arrays())))
        return result

    def _resume_run(self, trainer: Trainer, recorder: CurveRecorder) -> Coroutine[None]:
        """A run with a damaged checkpoint starts from step 0, and one with a damaged curve loses its points."""
        if (state := (yield from self._client.download_file(CHECKPOINT_NAME, parse_safetensors))) is None:
            return
        trainer.load_state(state)
        del state
        if self.request.has_curve and (
            arrays := (yield from self._client.download_file(CURVE_NAME, parse_safetensors))
        ):
            with suppress(KeyError, ValueError):  # the checksum does not cover the header
                recorder.resume_curve(RunCurve.from_arrays(arrays))

    def _run_training_loop(self, trainer: Trainer, recorder: CurveRecorder, spec: RunSpec) -> Coroutine[bool]:
        """Return False if the job was stopped before its last step."""
        end_step, start_upload = min(self.request.until, spec.settings.steps), self._client.start_upload
        checkpoint_time = progress_time = curve_time = time.monotonic()
        self._record_progress(trainer)
        for condition in trainer.launch_steps(end_step, recorder.schedule.steps):
            yield condition
            # A point at `end_step` belongs to the next job, because its random draws would change this job's outputs.
            is_point_due = recorder.is_point_due and trainer.step < end_step
            if is_point_due and not (yield from recorder.launch_point(self._is_stop_requested)):
                yield from self._save_checkpoint(trainer, recorder, start_upload)
                return False
            is_stopping = self._is_stop_requested()
            if not is_stopping and time.monotonic() - progress_time < PROGRESS_SECONDS:
                continue
            progress_time = time.monotonic()
            trainer.losses.start_transfer()
            self._record_progress(trainer)
            if trainer.step >= end_step or trainer.losses.is_diverged:
                continue
            if is_stopping or progress_time - checkpoint_time > CHECKPOINT_SECONDS:
                yield from self._save_checkpoint(trainer, recorder, start_upload)
                checkpoint_time = time.monotonic()
            elif not self._client.is_uploading and progress_time - curve_time >= self.request.min_update_seconds:
                curve_time = progress_time
                yield from self._save_curve(recorder, start_upload)
            if is_stopping:
                return False
        return True

    def _record_progress(self, trainer: Trainer) -> None:
        location, total_steps = self._device_config.describe_location(), trainer.method.settings.steps
        self._unreported_progress.append(RunProgress(location, trainer.step, total_steps, trainer.timer.seconds))

    def _save_curve(self, recorder: CurveRecorder, send_file: _SendFile) -> Coroutine[None]:
        """Send the curve if it has grown. The driver reads it while the run trains."""
        curve = recorder.collect_curve()
        if (size := (len(curve.points), len(curve.losses.steps))) != self._saved_curve_size:
            self._saved_curve_size = size
            yield from send_file(CURVE_NAME, serialize_arrays(curve.to_arrays()))

    def _save_checkpoint(self, trainer: Trainer, recorder: CurveRecorder, send_file: _SendFile) -> Coroutine[None]:
        yield from trainer.wait_for_device()
        # The curve is first, so that it has every point up to the checkpoint.
        yield from self._save_curve(recorder, self._client.start_upload)
        if not trainer.losses.is_diverged:
            yield from send_file(CHECKPOINT_NAME, (yield from call_in_thread(serialize_arrays, trainer.get_state())))
