"""Checks that every method learns on real data, at its defaults.

On closed-set MNIST → USPS, each method's `closed_accuracy` must be at most 5 points below that of `source_only`. On
frozen features of Office-31, the methods in `MIN_H_SCORES` must reach that mean over the six `open_partial` pairs.
"""

import sys
import tempfile
from typing import Any

import pandas as pd

import study
from trainables.methods.registry import METHODS

MIN_H_SCORES = dict.fromkeys(["ovanet", "ovanet_negatives", "uniot", "mlnet", "lead"], 80) | {"clip_distillation": 83}
DIGITS_STUDY = {
    "source": "mnist",
    "target": "usps",
    "backbone": "small",
    "steps": 600,
    "grid": {"method": [name for name in METHODS if not name.startswith("clip_")]},
}
OFFICE_STUDY = {
    "setting": "open_partial",
    "freeze": True,
    "steps": 1000,
    "grid": {"method": list(MIN_H_SCORES), "pair": "office31"},
}


def measure_method_means(content: dict[str, Any], column: str) -> "pd.Series[float]":
    """Run the study, and return each method's mean of a summary column. It is NaN if any value is missing."""
    with tempfile.TemporaryDirectory() as directory:
        summary = study.run(content, out=directory).summary
    return summary.groupby("method", sort=False)[column].agg(lambda scores: scores.mean(skipna=False))


def main() -> None:
    accuracies = measure_method_means(DIGITS_STUDY, "closed_accuracy_mean")
    h_scores = measure_method_means(OFFICE_STUDY, "h_score_mean")
    print(accuracies.round(1).to_string(), h_scores.round(1).to_string(), sep="\n")
    has_learned_digits = (accuracies >= accuracies["source_only"] - 5).all()
    sys.exit(0 if has_learned_digits and h_scores.ge(pd.Series(MIN_H_SCORES)).all() else 1)


if __name__ == "__main__":
    main()
