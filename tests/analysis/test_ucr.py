"""The universal classification rate, compared with a sweep over every threshold."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from analysis.metrics import UNKNOWN, compute_metrics
from tests.studies import report_without_figures

RELEASED_STUDY = Path(__file__).parents[1] / "study" / "storage" / "release_0.1.0.tar.xz"


def sweep_thresholds(classes, unknown_scores, labels):
    is_known, points = labels != UNKNOWN, [(0, 0)]
    for threshold in sorted(set(unknown_scores)):
        is_accepted = unknown_scores <= threshold
        points.append((is_accepted[~is_known].mean(), (is_accepted & (classes == labels))[is_known].mean()))
    accepted_fractions, correct_fractions = zip(*points, strict=True)
    return 100 * np.trapezoid(correct_fractions, accepted_fractions)


@pytest.mark.parametrize("seed", range(24))
def test_ucr_is_area_under_threshold_sweep(seed):
    rng = np.random.default_rng(seed)
    labels = np.append(rng.choice([UNKNOWN, 0, 1, 3], rng.integers(100), p=[0.4, 0.35, 0.2, 0.05]), [UNKNOWN, 0])
    logits = rng.normal(size=(len(labels), 5)) + 2 * np.eye(5)[labels]
    # From one score for all images to no ties.
    unknown_scores = (rng.random(len(labels)) + 0.3 * (labels == UNKNOWN)).round([-1, 0, 1, 9][seed % 4])
    actual = compute_metrics(logits, unknown_scores, rng.random(), labels)["ucr"]
    assert actual == pytest.approx(sweep_thresholds(logits.argmax(1), unknown_scores, labels), abs=1e-10)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1, UNKNOWN], 100),
        ([1, 0, UNKNOWN], 0),
        ([0, UNKNOWN, 2], 50),
        ([0, 1, 0], 200 / 3),  # no unknown image: closed_accuracy
        ([UNKNOWN] * 3, None),
    ],
)
def test_ucr_of_boundary_cases(labels, expected):
    assert compute_metrics(np.eye(3), np.arange(3.0), 0.5, np.array(labels)).get("ucr") == pytest.approx(expected)


def test_released_study_gains_ucr_despite_its_cached_scores(tmp_path):
    with tarfile.open(RELEASED_STUDY) as archive:
        archive.extractall(tmp_path, filter="data")
    runs = report_without_figures(tmp_path / "results").runs.query("status == 'complete'")
    assert len(runs) > 0
    for prefix in ("", "select_", "test_"):
        upper_bounds = runs[[f"{prefix}auroc", f"{prefix}closed_accuracy"]].min(axis=1)
        assert runs[f"{prefix}ucr"].between(0, upper_bounds + 1e-6).all()
