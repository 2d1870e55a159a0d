"""`study run --debug`: trains the study's first run in the current process, without Ray, and stores nothing."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext

from analysis.metrics import METRICS, PARTS
from study.planning.configuration import Configuration
from study.planning.plan import Plan
from study.scoring.scorer import score_run
from trainables.kernels.validation import get_fallback_notice
from trainables.preparation.cache_builder import populate_cache
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.run_spec import RunSpec
from trainables.runtime.device import configure_device
from trainables.training.trainer import LOSS_CHECK_INTERVAL, build_trainer
from trainables.user_code.file_access import explain_relative_paths


def debug_run(plan: Plan, log: Callable[[str], object]) -> dict[str, float]:
    """Return the run's scores, or {} if it diverged. Exceptions propagate to the caller, and `breakpoint()` works."""
    configuration = plan.cells[0].base
    spec = configuration.build_run_spec(plan.config.seeds[0])
    populate_cache([(configuration.task.task, spec)])
    with _enter_worker_environment(spec) if spec.code else nullcontext(spec) as spec:
        return _train_and_score(spec, configuration, log)


@contextmanager
def _enter_worker_environment(spec: RunSpec) -> Iterator[RunSpec]:
    """Import the custom method again and switch to a temporary working directory, as a worker does."""
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        explain_relative_paths(),
        SerializedRunSpec(spec).load_spec() as loaded_spec,
    ):
        yield loaded_spec


def _train_and_score(spec: RunSpec, configuration: Configuration, log: Callable[[str], object]) -> dict[str, float]:
    trainer = build_trainer(spec, configure_device())
    while trainer.step < spec.settings.steps:
        trainer.train_until(min(spec.settings.steps, trainer.step + LOSS_CHECK_INTERVAL))
        loss_text = ", ".join(f"{name} {value:.4g}" for name, value in trainer.losses.get_latest().items())
        log(f"step {trainer.step}: {loss_text}")
        if trainer.losses.is_diverged:
            log("The run diverged.")
            return {}
    if notice := get_fallback_notice():
        log(notice)
    outputs, ground_truth = trainer.evaluate_target(), configuration.task.ground_truth
    scores = score_run(outputs, ground_truth, configuration.scoring, method_threshold=trainer.method.threshold).metrics
    prefix = PARTS["test" if configuration.scoring.threshold == "fitted" else "all"]
    columns = [*(prefix + name for name in METRICS), "rejected"]
    log(", ".join(f"{name} {scores[name]:.1f}" for name in columns if name in scores))
    return scores
