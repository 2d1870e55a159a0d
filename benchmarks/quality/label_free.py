"""Regret of label-free selection: the best three-seed score of a search, minus that of the selected configuration.

The tasks are split into two halves by target domain. The label-free scores were designed on one half, and the other
is held out to test them. The mean regret must be at most 3 points, and less than half that of the defaults.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from numpy.typing import NDArray
from scipy.special import entr, softmax

import study
from study.storage.store import StoreReader

TRIAL_COUNT = 24
MAX_REGRET = 3
SEARCH_SPACE = ["lambda2", "tau", "rho", "margin", "lr", "negative_threshold", "negative_weight"]
DANCE, OVANET = "dance", "ovanet_negatives"

# Each task is (source, target, method, number of shared classes, number of unknown classes).
TASKS_BY_HALF = {
    "design": [
        ("office31/amazon", "office31/webcam", DANCE, 15, 16),
        ("office31/amazon", "office31/webcam", DANCE, 6, 25),
        ("office31/amazon", "office31/webcam", OVANET, 24, 4),
        ("office31/dslr", "office31/webcam", OVANET, 10, 21),
        ("office31/amazon", "office31/webcam", DANCE, 31, 0),
        ("mnist", "usps", DANCE, 8, 2),
        ("mnist", "usps", OVANET, 5, 5),
        ("mnist", "usps", OVANET, 10, 0),
    ],
    "test": [
        ("office31/webcam", "office31/amazon", DANCE, 24, 4),
        ("office31/dslr", "office31/amazon", OVANET, 15, 16),
        ("office31/amazon", "office31/dslr", DANCE, 10, 21),
        ("office31/amazon", "office31/dslr", OVANET, 6, 25),
        ("office31/webcam", "office31/amazon", OVANET, 31, 0),
        ("mnist", "handwriting", DANCE, 5, 5),
        ("usps", "handwriting", OVANET, 8, 2),
        ("usps", "handwriting", DANCE, 10, 0),
    ],
}


def build_task_settings(source: str, target: str, method: str, shared_count: int, unknown_count: int) -> dict[str, Any]:
    photo_settings = {"backbone": "resnet18", "freeze": True, "steps": 300}
    digit_settings = {"backbone": "small", "image_size": 16, "steps": 200, "augment": "weak"}
    classes = {"shared": shared_count, "unknown": unknown_count}
    task = {"source": source, "target": target, "method": method, "classes": classes}
    return task | (photo_settings if source.startswith("office31/") else digit_settings)


def compute_baseline_scores(logits: NDArray[np.float32], ensemble_labels: NDArray[np.int64]) -> dict[str, float]:
    """Return one run's value of each published label-free score. Higher is better."""
    probabilities = softmax(logits.astype(np.float64), 1)
    mean_entropy = entr(probabilities).sum(1).mean()
    unit_rows = probabilities[:1000] / np.linalg.norm(probabilities[:1000], axis=1, keepdims=True)
    return {
        "entropy": -mean_entropy,
        "InfoMax": entr(probabilities.mean(0)).sum() - mean_entropy,
        "BNM": np.linalg.svdvals(probabilities).sum() / len(probabilities),
        "SND": entr(softmax(unit_rows @ unit_rows.T / 0.05 - 1e9 * np.eye(len(unit_rows)), 1)).sum(1).mean(),
        "EnsV": (probabilities.argmax(1) == ensemble_labels).mean(),
    }


def compute_regrets(runs: pd.DataFrame, store: StoreReader) -> dict[str, float]:
    """Return one task's best score, and the regret of each selection rule. Only complete trials are candidates."""
    runs = runs[runs["status"].eq("complete").groupby(runs["trial"]).transform("all")]
    logits_by_run = [store.get_run_directory(run_hash).read_outputs().logits for run_hash in runs["run"]]
    ensemble_labels = np.mean([softmax(logits, 1) for logits in logits_by_run], 0).argmax(1)
    rule_scores = pd.DataFrame(
        [compute_baseline_scores(logits, ensemble_labels) for logits in logits_by_run], runs.index
    )
    rule_scores["uda-study"] = runs["label_free_score"]
    selected_trials = rule_scores.groupby(runs["trial"]).mean().idxmax()
    true_scores = runs.groupby("trial")["score"].mean()
    trial_regrets = true_scores.max() - true_scores
    rule_regrets = {str(rule): trial_regrets[trial] for rule, trial in selected_trials.items()}
    return {
        "best score": true_scores.max(),
        "uda-study": rule_regrets.pop("uda-study"),
        "defaults": trial_regrets[0],
        "random": trial_regrets.mean(),
        **rule_regrets,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=TASKS_BY_HALF)
    parser.add_argument("out", type=Path, help="a directory for the study")
    options = parser.parse_args()
    tasks = {
        "{} → {}, {}, {}/{}".format(*task).replace("office31/", ""): build_task_settings(*task)
        for task in TASKS_BY_HALF[options.half]
    }
    search = {"trials": TRIAL_COUNT, "space": SEARCH_SPACE, "selection": "label_free"}
    options.out.mkdir(parents=True, exist_ok=True)
    study_path, output_directory = options.out / f"{options.half}.yaml", options.out / options.half
    content = {"seeds": 1, "reject_threshold": "method", "grid": {"task": tasks}, "search": search}
    study_path.write_text(yaml.safe_dump(content, sort_keys=False))
    runs = study.run(study_path, out=output_directory).runs.query("phase == 'search'")
    store = StoreReader(output_directory)
    table = pd.DataFrame({task: compute_regrets(rows, store) for task, rows in runs.groupby("task", sort=False)}).T
    table.loc["mean"] = means = table.mean()
    print(table.round(1).to_string())
    sys.exit(0 if means["uda-study"] <= MAX_REGRET and means["uda-study"] < means["defaults"] / 2 else 1)


if __name__ == "__main__":
    main()
