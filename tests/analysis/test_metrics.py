import numpy as np
import pytest
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score

from analysis.metrics import UNKNOWN, build_ground_truth, compute_metrics, compute_scores


@pytest.mark.parametrize("seed", range(10))
def test_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels = random.choice([UNKNOWN, 0, 1, 3], 200, p=[0.4, 0.35, 0.2, 0.05])  # classes 2 and 4 are source-private
    logits = random.normal(size=(200, 5)) + 2 * np.eye(5)[labels]
    unknown_scores = (random.random(200) + 0.3 * (labels == UNKNOWN)).round(1)  # with ties, at the threshold too
    predictions = [UNKNOWN if score > 0.7 else row.argmax() for row, score in zip(logits, unknown_scores, strict=True)]
    known_accuracy, unknown_accuracy = (
        recall_score(labels, predictions, labels=classes, average="macro") for classes in ([0, 1, 3], [UNKNOWN])
    )
    expected = {
        "accuracy": accuracy_score(labels, predictions),
        "closed_accuracy": accuracy_score(labels[labels >= 0], logits.argmax(1)[labels >= 0]),
        "known_accuracy": known_accuracy,
        "unknown_accuracy": unknown_accuracy,
        "class_accuracy": recall_score(labels, predictions, labels=[UNKNOWN, 0, 1, 3], average="macro"),
        "h_score": 2 / (1 / known_accuracy + 1 / unknown_accuracy),
        "auroc": roc_auc_score(labels == UNKNOWN, unknown_scores),
    }
    actual = compute_metrics(logits, unknown_scores, 0.7, labels)
    del actual["ucr"]  # scikit-learn has no such metric; see test_ucr.py
    assert actual == pytest.approx({name: 100 * fraction for name, fraction in expected.items()})


def test_closed_target_has_no_open_set_metrics():
    scores = compute_metrics(np.eye(2), np.array([0.0, 1.0]), 0.5, np.array([0, 1]))
    assert scores == {"accuracy": 50, "closed_accuracy": 100, "known_accuracy": 50, "class_accuracy": 50, "ucr": 100}


def test_h_score_is_zero_if_every_prediction_is_incorrect():
    assert compute_metrics(np.eye(2), np.array([1.0, 0.0]), 0.5, np.array([0, UNKNOWN]))["h_score"] == 0


def test_select_part_is_first_images_per_class_for_any_class_split():
    classes = np.random.default_rng(0).permutation(np.repeat(list("abcde"), [10, 20, 30, 2, 1]))
    ground_truth = build_ground_truth(classes, ("a", "b"), 0.3)
    for name, count in zip("abcde", [3, 6, 9, 1, 1], strict=True):
        assert np.flatnonzero(ground_truth.select[classes == name]).tolist() == list(range(count))
    assert np.array_equal(build_ground_truth(classes, ("c",), 0.3).select, ground_truth.select)
    assert ground_truth.labels.tolist() == [{"a": 0, "b": 1}.get(name, UNKNOWN) for name in classes]


def test_parts_are_scored_separately_and_select_fraction_of_one_leaves_no_test_part():
    classes, logits, unknown_scores = np.array(list("aaaa")), np.array([[1, 0], [0, 1], [0, 1], [1, 0]]), np.zeros(4)
    scores = compute_scores(logits, unknown_scores, 1, build_ground_truth(classes, ("a", "b"), 0.25))
    assert [scores[part + "accuracy"] for part in ("", "select_", "test_")] == pytest.approx([50, 100, 100 / 3])
    assert "test_accuracy" not in compute_scores(logits, unknown_scores, 1, build_ground_truth(classes, ("a", "b"), 1))


@pytest.mark.parametrize("classes", ["aaaabbbbxyz", "abxy", "abxxxx", "aaaabbbbx", "axy"])
def test_test_part_has_h_score_or_is_empty(classes):
    ground_truth = build_ground_truth(np.array(list(classes)), ("a", "b"), 0.3)
    result = compute_scores(np.zeros((len(classes), 2)), np.zeros(len(classes)), 0.5, ground_truth)
    assert "select_h_score" in result
    assert ("test_h_score" in result) == ("test_accuracy" in result) == (classes not in ("aaaabbbbx", "axy"))
