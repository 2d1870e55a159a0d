"""Retraining of a run whose weights are missing or damaged, for `study export --model`."""

import tempfile
from pathlib import Path
from typing import Any

from study.config.loader import StudyDocument
from study.planning.plan import build_plan
from trainables.errors import InputError
from trainables.preparation.cache_builder import populate_cache
from trainables.run_spec import RunSpec
from trainables.storage.run_directory import RunDirectory
from trainables.training.worker import execute_run


def retrain_run(study_content: dict[str, Any], run_hash: str, *, data_directory: Path) -> bytes:
    """Train the run `run_hash` again in this process, and return the content of its weights file.

    `study_content` is an exported study: one configuration, with absolute paths, whose first seed is that run.
    """
    content = {"name": "export"} | study_content
    document = StudyDocument(
        content=content,
        origin="retraining for the export",
        study_directory=None,
        is_recipe=False,
        inherited_names=frozenset(),
        identifier=run_hash,
        file_content=content,
    )
    plan = build_plan(document, data_directory)
    configuration = plan.cells[0].base
    spec = configuration.build_run_spec(plan.config.seeds[0])
    if spec.hash != run_hash:
        raise InputError(
            f"run {run_hash} cannot be retrained, because its data or its method has changed since the study was run; "
            "run the study again first"
        )
    populate_cache([(configuration.task.task, spec)])
    return _train_weights(spec)


def _train_weights(spec: RunSpec) -> bytes:
    """Train in a temporary directory, so that the run's stored result and predictions do not change."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_path = Path(temporary_directory) / spec.hash
        result = execute_run(spec, run_path, keep_weights=True)
        if result.status != "complete":
            raise InputError(f"retraining run {spec.hash} ended with status {result.status}: {result.reason}")
        return RunDirectory(run_path).weights_path.read_bytes()
