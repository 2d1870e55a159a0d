"""Trains the learning curves that the search benchmarks replay.

Each task gets the default configuration and a Sobol sample of its space, on four seeds. A run's predictions are stored
at several steps. Several processes may fill one directory at once, and an interrupted one continues.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from search_spaces.sampling import sample_sobol_point
from study.config.directories import resolve_data_directory
from study.config.loader import load_document
from study.planning.plan import Plan, build_plan
from trainables.run_spec import RunSpec
from trainables.runtime.device import configure_device
from trainables.storage.atomic_write import replace_atomically
from trainables.storage.path_lock import LockHeldError, PathLock
from trainables.training.trainer import build_trainer

CONFIGURATION_COUNT, SEED_COUNT = 128, 4
STEP_FRACTIONS = (0.1, 0.2, 0.4, 0.6, 1.0)
SPACE = {
    "lambda1": {"low": 0.003, "high": 1, "log": True},
    "lambda2": {"low": 0.005, "high": 1, "log": True},
    "tau": {"low": 0.02, "high": 0.5, "log": True},
    "rho_fraction": {"low": 0.1, "high": 0.9},
    "margin": {"low": 0, "high": 1},
    "lr": {"low": 0.001, "high": 1, "log": True},
    "negative_threshold": {"low": 0.5, "high": 0.99},
    "negative_weight": {"low": 0.01, "high": 1, "log": True},
}
METHOD_SETTINGS = {
    "dance": ("lambda2", "tau", "rho_fraction", "margin", "lr"),
    "dance_contrastive": ("lambda1", "lambda2", "tau", "rho_fraction", "margin", "lr"),
    "ovanet_negatives": ("lr", "negative_threshold", "negative_weight"),
}
DIGITS = {"backbone": "small", "image_size": 16, "steps": 120}
PHOTOS = {"backbone": "resnet18", "freeze": True, "steps": 120}
# The algorithm is selected on the design tasks, and its results are those of the report tasks.
DESIGN_TASKS: dict[str, dict[str, Any]] = {
    "fonts-handwriting": DIGITS | {"source": "fonts", "target": "handwriting", "method": "dance_contrastive"},
    "amazon-webcam": PHOTOS | {"source": "office31/amazon", "target": "office31/webcam", "method": "dance"},
    "amazon-dslr": PHOTOS | {"source": "office31/amazon", "target": "office31/dslr", "method": "ovanet_negatives"},
}
REPORT_TASKS: dict[str, dict[str, Any]] = {
    "mnist-handwriting": DIGITS | {"source": "mnist", "target": "handwriting", "method": "dance", "augment": "weak"},
    "webcam-amazon": PHOTOS | {"source": "office31/webcam", "target": "office31/amazon", "method": "dance"},
    "dslr-amazon": PHOTOS | {"source": "office31/dslr", "target": "office31/amazon", "method": "ovanet_negatives"},
}
TASKS = DESIGN_TASKS | REPORT_TASKS


def build_task_plan(task_name: str, directory: Path, overrides: dict[str, Any] | None = None) -> Plan:
    """Return the plan of a search of one task, whose study file is written in `directory`."""
    task = TASKS[task_name]
    space = {name: SPACE[name] for name in METHOD_SETTINGS[task["method"]]}
    path = directory / task_name / "study.yaml"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(task | {"setting": "open", "search": {"space": space}}, sort_keys=False))
    return build_plan(load_document(str(path), overrides or {}), resolve_data_directory(None))


def list_configurations(plan: Plan) -> list[dict[str, Any]]:
    """Return the values of the searched settings in each configuration. The first has the defaults."""
    cell = plan.cells[0]
    defaults = {name: cell.base.values[name] for name in cell.space}
    return [defaults, *(sample_sobol_point(cell.space, 0, index) for index in range(CONFIGURATION_COUNT - 1))]


def list_evaluation_steps(step_count: int) -> list[int]:
    return [min(step_count, math.floor(fraction * step_count) + 1) for fraction in STEP_FRACTIONS]


def train_curve(spec: RunSpec) -> dict[str, Any]:
    """Return the run's outputs at each evaluation step. They are NaN from the step at which it diverged."""
    trainer, outputs = build_trainer(spec, configure_device()), []
    for step in list_evaluation_steps(spec.settings.steps):
        trainer.train_until(step)
        outputs.append(trainer.evaluate_target())
    return {
        "logits": np.stack([output.logits for output in outputs]),
        "unknown_scores": np.stack([output.unknown_scores for output in outputs]),
        "threshold": float(trainer.method.threshold),
    }


def train_task(task_name: str, directory: Path) -> None:
    plan = build_task_plan(task_name, directory)
    plan.prepare_cache()
    for index, settings in enumerate(list_configurations(plan)):
        configuration, path = (
            plan.resolve_configuration(plan.cells[0], settings),
            directory / task_name / f"{index}.npz",
        )
        lock = PathLock(path.with_suffix(".lock"))
        try:
            lock.acquire(timeout_seconds=0)
        except LockHeldError:
            continue  # another process is training it
        try:
            if not path.exists():
                curves = [train_curve(configuration.build_run_spec(seed)) for seed in range(SEED_COUNT)]
                arrays: dict[str, Any] = {key: np.stack([curve[key] for curve in curves]) for key in curves[0]}
                with replace_atomically(path) as temporary_path:
                    np.savez(temporary_path, **arrays)
        finally:
            lock.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    options = parser.parse_args()
    for task_name in options.tasks:
        train_task(task_name, options.directory)


if __name__ == "__main__":
    main()
