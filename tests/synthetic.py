"""A fake run function that writes synthetic results, so that large or unusual studies are quick to build."""

import zlib
from functools import cache

import numpy as np

from trainables.data.catalog import KNOWN_DOMAINS
from trainables.storage.run_directory import RunDirectory, RunOutputs, RunResult

FAKE_TRACEBACK = 'Traceback:\n  File "x.py", line 1\n    <b>boom</b>\nValueError: <script>boom</script>'


def build_fake_run_function(get_status=lambda spec: "complete"):
    """Return a replacement for `execute_run`. It predicts noisy copies of the labels of `fonts` → `handwriting`."""

    def execute_fake_run(spec, path, until, keep_weights):
        if (status := get_status(spec)) in ("failed", "diverged"):
            error = FAKE_TRACEBACK if status == "failed" else None
            return RunDirectory(path).save_result(RunResult(status, 1, 0.5, error=error))
        rng = np.random.default_rng(zlib.crc32(spec.hash.encode()))
        with np.load(spec.data.target.index_path) as index:
            labels = _load_digit_labels()[index["rows"]]
        class_count = spec.data.class_count
        tau_penalty = abs(np.log(getattr(spec.settings, "tau", 0.1) / 0.1)) / 3
        signal = 1.5 - tau_penalty + len(spec.method) / 20 + rng.normal(0, 0.1)
        logits = rng.normal(size=(len(labels), class_count)) + signal * np.eye(10)[labels][:, :class_count]
        scores = rng.normal(size=len(labels)) + signal * (labels >= class_count)
        mined = scores > 3 * spec.settings.negative_threshold - 1 if spec.method == "ovanet_negatives" else None
        losses = {
            "classification": np.exp(-np.arange(until) / 9) + rng.random(until) / 9,
            "other": rng.random(until) / 5,
        }
        status = "complete" if until == spec.settings.steps else "stopped"
        result = RunResult(status, until, until * rng.uniform(1, 2), 1.0)
        outputs = RunOutputs(logits.astype(np.float32), scores.astype(np.float32), losses, mined)
        return RunDirectory(path).save_result(result, outputs)

    return execute_fake_run


@cache
def _load_digit_labels():
    return KNOWN_DOMAINS["handwriting"].load(None).labels.astype(int)
