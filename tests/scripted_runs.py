"""A replacement for `execute_run` whose scores a test controls, for `fonts` → `handwriting`."""

import numpy as np

from analysis.metrics import build_ground_truth
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.storage.run_directory import RunDirectory, RunOutputs, RunResult


def build_scripted_runner(get_accuracies, get_precision=lambda spec: "float32", get_seed=lambda spec: spec.seed):
    """`get_accuracies(spec)` gives the fractions of the select and test parts that are correct, or None to fail."""
    all_labels = KNOWN_DOMAINS["handwriting"].load(None).labels

    def execute_scripted_run(spec, path, until, keep_weights):
        if (accuracies := get_accuracies(spec)) is None:
            RunDirectory(path).save_result(RunResult("failed", error="NameError: name 'lamda' is not defined"))
            return
        with np.load(spec.data.target.index_path) as index:
            names = all_labels[index["rows"]]
        class_count, labels = spec.data.class_count, names.astype(int)
        is_select = build_ground_truth(names, tuple(map(str, range(class_count))), 0.3).select
        is_correct = np.random.default_rng(get_seed(spec)).random(len(labels)) < np.where(is_select, *accuracies)
        logits = np.eye(class_count, dtype=np.float32)[(labels + ~is_correct) % class_count]
        unknown_scores = ((labels >= class_count) & is_correct).astype(np.float32)
        status = "complete" if until == spec.settings.steps else "stopped"
        result = RunResult(status, until, 1.0, 0.5, environment={"precision": get_precision(spec)})
        outputs = RunOutputs(logits, unknown_scores, {"classification": np.ones(until)})
        RunDirectory(path).save_result(result, outputs)
        if keep_weights:
            RunDirectory(path).weights_path.write_bytes(b"weights")

    return execute_scripted_run
