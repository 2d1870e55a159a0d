"""Read access to `store/`, the part of a study directory from which all other files are derived.

store/manifest.json     the study's cells and runs
store/runs/HASH/        one run, in the format of `trainables.storage.run_directory`
store/truth/DIGEST.npz  target labels, for scoring without the data
store/scores.jsonl      an index of scores and of verified outputs, rebuilt from the two above if it is lost
store/curves.jsonl      an index of the scores of learning curves and of TensorBoard's files, also rebuilt
store/status.json       what `study status` shows
store/provenance.json   the study file, location and code of the latest `study run`
store/images/           the paths of a target's images, for exported predictions
store/geometry/         the neighbors and clusters of a target, for label-free selection
store/searches.log      Optuna's journal
store/searches.log.gz   its backup, from the end of the last `study run`

`study status` imports this module, so the methods that need NumPy or pydantic import them when they are called.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from study.storage.index_file import IndexFile
from study.storage.relocation import relocate_stored_settings
from study.storage.status import StudyStatus, parse_status
from trainables.errors import InputError
from trainables.storage.digests import compute_digest
from trainables.storage.path_lock import PathLock
from trainables.storage.run_progress import PROGRESS_FILE_NAME, RunProgress, read_progress

if TYPE_CHECKING:
    from analysis.metrics import GroundTruth
    from study.storage.manifest import Manifest
    from trainables.storage.array_dict import ArrayDict
    from trainables.storage.run_curve import MeanLosses, RunCurve
    from trainables.storage.run_directory import RunDirectory, RunResult

PUBLIC_NAMES = ("study.yaml", "runs.csv", "summary.csv", "curves.csv", "report", "best", "tensorboard")
MAX_DAMAGE_MESSAGES = 10


class StoredResult(NamedTuple):
    """A result whose outputs are intact, and the directory that contains both."""

    result: RunResult
    directory: RunDirectory


class StoreReader:
    """Reads a study's store, and never modifies it. `StoreWriter` does that."""

    def __init__(self, directory: Path, reuse: Sequence[Path] = ()) -> None:
        """`reuse` lists other study directories, whose finished runs count as runs of this study."""
        self._reused_stores = [StoreReader(path) for path in reuse]
        for store in self._reused_stores:
            if not store.runs_path.is_dir():
                raise InputError(f"--reuse names {store.directory}, which is not a study directory")
        self.directory: Path = directory.absolute()
        self.root: Path = self.directory / "store"
        self.runs_path: Path = self.root / "runs"
        self.manifest_path = self.root / "manifest.json"
        self.status_path = self.root / "status.json"
        self.journal_path = self.root / "searches.log"
        self.lock_path = self.root / "lock"
        # `StoreWriter.save_pending_changes` writes the changes to these three.
        self.score_index = IndexFile(self.root / "scores.jsonl")
        self.curve_index = IndexFile(self.root / "curves.jsonl")
        self.uncopied_runs: dict[str, StoredResult] = {}  # found in a `reuse` directory, by run hash
        self._ground_truths: dict[str, GroundTruth | None] = {}
        self._damaged_paths: set[Path] = set()

    def check_directory(self) -> None:
        """Raise InputError if the directory is not a study's, and has files that a study would overwrite."""
        existing_names = [name for name in (*PUBLIC_NAMES, "store") if (self.directory / name).exists()]
        if existing_names and not self.runs_path.is_dir() and not self.manifest_path.exists():
            raise InputError(
                f"{self.directory} is not a study directory, and its {existing_names[0]} would be replaced; "
                "pass another --out"
            )

    def is_running(self) -> bool:
        """Return whether a `StoreWriter` has the lock."""
        return PathLock(self.lock_path).is_held()

    def read_status(self) -> StudyStatus:
        try:
            return parse_status(self.status_path.read_bytes())
        except (OSError, ValueError, TypeError, AttributeError) as error:
            if not self.runs_path.is_dir():
                raise self._build_missing_study_error() from error
            if self.is_running():
                return StudyStatus(self.directory.resolve().name, is_preparing=True)
            raise InputError(
                f"{self.directory}: store/status.json is missing or damaged; `study run` writes it again"
            ) from error

    def read_progress(self, run: str) -> RunProgress | None:
        """Return the progress of the run's current job, or None if no job has started."""
        path = next(self._find_run_files(run, PROGRESS_FILE_NAME), None)
        return read_progress(path.parent) if path else None

    def find_log(self, run: str) -> Path | None:
        """Return the run's latest log."""
        return max(self._find_run_files(run, "log.txt"), key=lambda path: path.stat().st_mtime_ns, default=None)

    def read_manifest(self) -> Manifest:
        from study.storage.manifest import parse_manifest

        if (manifest := parse_manifest(self.read_manifest_json())) is None:
            raise InputError(f"{self.directory}: its manifest is damaged; `study run` writes it again")
        # An entry's `values` keep their paths, because they record what was run.
        relocate_stored_settings(self.directory, [entry.raw_settings for entry in manifest.entries])
        return manifest

    def read_manifest_json(self) -> Any:
        """Return None if the file is not JSON. Raise InputError if it is missing, or has a later format version."""
        from study.storage.manifest import FORMAT_VERSION

        try:
            content = json.loads(self.manifest_path.read_bytes())
        except OSError as error:
            raise self._build_missing_study_error() from error
        except ValueError:
            return None
        if isinstance(content, dict) and content.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(f"{self.directory} was written by a later uda-study; upgrade to open it")
        return content

    def get_run_directory(self, run: str) -> RunDirectory:
        """Return the directory of the run with the hash `run` in this store. It may not exist."""
        from trainables.storage.run_directory import RunDirectory

        return RunDirectory(self.runs_path / run)

    def find_result(self, run: str, step: int | None = None) -> StoredResult | None:
        """Return the run's result at `step` if that is stored, and otherwise its latest result."""
        directory = self.get_run_directory(run)
        latest = self.read_intact_result(run, directory)
        if step is not None:
            earlier = self.read_intact_result(run, directory.get_step_directory(step))
            if latest and latest.result.steps_done == step:
                # If this result is archived, a driver may have stopped after it replaced only the run's outputs.
                return earlier if earlier and earlier.result == latest.result else latest
            if earlier:
                return earlier
        if latest and latest.result.is_final:
            return latest
        return self._find_reusable_result(run) or latest

    def read_intact_result(self, run: str, directory: RunDirectory) -> StoredResult | None:
        """Return None if `directory` has no result, or if its result or outputs are damaged."""
        result = directory.read_result()
        if has_result_file := result is not None or directory.result_path.exists():
            result = result or directory.read_result()  # the driver may have stored it after the first read
        if result and (result.threshold is None or self._has_intact_outputs(run, directory, result)):
            return StoredResult(result, directory)
        if has_result_file:
            damaged_path = directory.outputs_path if result else directory.result_path
            self.report_damage(damaged_path, "Its run counts as missing until `study run` trains it again.")
        return None

    def read_curve(self, run: str, step: int | None) -> RunCurve | None:
        """Return what a finished or running run has recorded, which may extend beyond its result at `step`."""
        directory = self.get_run_directory(run)
        if step and (step_directory := directory.get_step_directory(step)).curve_path.exists():
            directory = step_directory
        if not directory.curve_path.exists():
            return None
        if (curve := directory.read_curve()) is None:
            self.report_damage(directory.curve_path, "Its run's learning curve has no earlier points.")
        return curve

    def read_mean_losses(self, run: str, step: int, total_steps: int) -> MeanLosses | None:
        """Return the losses of a run that has a result at `step`. Without a curve, they come from its outputs."""
        from trainables.storage.run_curve import compute_mean_losses

        if curve := self.read_curve(run, step):
            return curve.losses
        stored = self.find_result(run, step)
        if stored is None or stored.result.threshold is None:
            return None
        return compute_mean_losses(stored.directory.read_outputs().losses, total_steps)

    def get_arrays_path(self, name: str) -> Path:
        return self.root / f"{name}.npz"

    def read_arrays(self, name: str) -> ArrayDict | None:
        """Return None if the file is missing or damaged."""
        from trainables.storage.integrity import read_npz

        return read_npz(self.get_arrays_path(name))

    def find_ground_truth(self, digest: str) -> GroundTruth | None:
        """Return None if the file is missing or damaged."""
        from analysis.metrics import GroundTruth

        if digest not in self._ground_truths:
            arrays = self.read_arrays(name := get_ground_truth_name(digest))
            self._ground_truths[digest] = GroundTruth(**arrays) if arrays else None
            if arrays is None:
                consequence = "The runs that it scores count as missing; `study run` writes it again."
                self.report_damage(self.get_arrays_path(name), consequence)
        return self._ground_truths[digest]

    def read_ground_truth(self, digest: str) -> GroundTruth:
        if (ground_truth := self.find_ground_truth(digest)) is None:
            raise InputError(
                f"{self.get_arrays_path(get_ground_truth_name(digest))}, the stored copy of the target's labels, is "
                "missing or damaged; `study run` writes it again"
            )
        return ground_truth

    def report_damage(self, path: Path, consequence: str) -> None:
        """Print one message for each path, up to MAX_DAMAGE_MESSAGES."""
        if path in self._damaged_paths:
            return
        self._damaged_paths.add(path)
        if len(self._damaged_paths) <= MAX_DAMAGE_MESSAGES:
            print(f"{path} is {'damaged' if path.exists() else 'missing'}. {consequence}", flush=True)
        elif len(self._damaged_paths) == MAX_DAMAGE_MESSAGES + 1:
            print(f"More files in {self.root} are damaged or missing, and are not listed.", flush=True)

    def _build_missing_study_error(self) -> InputError:
        return InputError(f"{self.directory} is not a study directory; `study run` creates one")

    def _find_run_files(self, run: str, name: str) -> Iterator[Path]:
        """Look in the run's directory, and then in its step directories."""
        # `run` may come from status.json, so it is reduced to one path component.
        return (self.runs_path / Path(run).name).glob(f"**/{name}")

    def _find_reusable_result(self, run: str) -> StoredResult | None:
        if run in self.uncopied_runs:
            return self.uncopied_runs[run]
        for store in self._reused_stores:
            directory = store.get_run_directory(run)
            result = directory.read_result()
            if (
                result
                and result.is_final
                and compute_digest(result.identity) == run
                and directory.has_intact_outputs(result)
            ):
                self.uncopied_runs[run] = StoredResult(result, directory)
                return self.uncopied_runs[run]
        return None

    def _has_intact_outputs(self, run: str, directory: RunDirectory, result: RunResult) -> bool:
        """The index lists the files that were verified, so an unchanged file is not read again."""
        from trainables.storage.integrity import get_stamp

        try:
            key = json.dumps([run, get_stamp(directory.outputs_path)])
        except FileNotFoundError:
            return False
        if self.score_index.get_entry(key) is None:
            if not directory.has_intact_outputs(result):
                return False
            self.score_index.add_entry(key, {})
        return True


def get_ground_truth_name(digest: str) -> str:
    """Return the name that `read_arrays` and `save_arrays` take for a target's labels."""
    return f"truth/{digest}"
