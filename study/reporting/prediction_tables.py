"""Tables of predictions with one image per row, for `study export --predictions` and `study predict`."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.metrics import compute_predictions
from analysis.rejection_label import get_rejection_label
from study.reporting.snapshot import StudySnapshot
from trainables.errors import InputError


def build_prediction_table(
    paths: Sequence[bytes | Path],
    classes: Sequence[str],
    logits: NDArray[np.float32],
    unknown_scores: NDArray[np.float32],
    threshold: float,
) -> pd.DataFrame:
    """Return each image's `path`, `prediction`, `best_class` (the prediction without rejection) and `unknown_score`.

    A byte of a path that is not valid UTF-8 is written as an escape, such as `\\xe9`, so that paths remain distinct.
    """
    names = _list_label_names(classes)
    return pd.DataFrame(
        {
            "path": [os.fsencode(path).decode("utf-8", "backslashreplace") for path in paths],
            "prediction": names[compute_predictions(logits, unknown_scores, threshold)],
            "best_class": names[logits.argmax(1)],
            "unknown_score": unknown_scores,
        }
    )


def load_run_predictions(snapshot: StudySnapshot, configuration: int, seed: int) -> pd.DataFrame:
    """Return a run's predictions for its target, sorted by path. A scored image also has its `label` and `part`."""
    detail = snapshot.load_run_detail(configuration, seed)
    task = snapshot.metadata.cells[snapshot.entries[configuration].cell].task
    name = f"images/{snapshot.manifest.images[task]}"
    if (images := snapshot.store.read_arrays(name)) is None:
        raise InputError(f"{snapshot.store.root / name}.npz is damaged or missing; `study run` writes it again")
    paths = images["paths"].tolist()
    table = build_prediction_table(paths, detail.classes, detail.logits, detail.unknown_scores, detail.threshold)
    if ground_truth := detail.ground_truth:
        is_scored = ground_truth.get_mask("all")
        scored_rows = table.index[-len(is_scored) :][is_scored]
        table["label"] = pd.Series(_list_label_names(detail.classes)[ground_truth.labels[is_scored]], scored_rows)
        table["part"] = pd.Series(np.where(ground_truth.select[is_scored], "select", "test"), scored_rows)
    return table.sort_values("path", kind="stable")


def _list_label_names(classes: Sequence[str]) -> NDArray[np.str_]:
    return np.array([*classes, get_rejection_label(classes)])  # UNKNOWN is -1, so it indexes the last name
