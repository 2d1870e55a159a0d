"""The rows of curves.csv: the scores of each run at each step at which it predicted the target."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

from analysis.metrics import CURVE_METRIC_COLUMNS, METRICS, PARTS
from study.scoring.curve_scorer import POINT_COLUMNS, CurveScorer
from study.storage.manifest import ManifestEntry

SCORE_PREFIXES = (PARTS["all"], PARTS["test"])
KEY_COLUMNS = ["run", "configuration", "seed"]
COLUMNS = ["run", "step", *(prefix + name for prefix in SCORE_PREFIXES for name in ("score", *METRICS))]
COLUMNS += ["rejected", "subsample_size", "configuration", "seed"]
POINT_DECIMALS = 2  # far below the sampling error of a subsample


def build_curve_frame(scorer: CurveScorer, entries: Sequence[ManifestEntry], runs: pd.DataFrame) -> pd.DataFrame:
    """Return the curves of `runs`, which are rows of `StudyResults.planned_runs`. A run with no scores has no rows.

    The last row of a curve is copied from `runs`, and has no `subsample_size`.
    """
    runs = runs[runs["status"].isin(["complete", "stopped"])].reset_index(drop=True)
    keys = zip(*(runs[name].tolist() for name in ("run", "steps_done", "train_seconds", "configuration")), strict=True)
    curves = [
        scorer.read_point_scores(run, step, seconds, entries[index].scoring) for run, step, seconds, index in keys
    ]
    run_indices = np.repeat(runs.index, [len(curve) for curve in curves])
    values = np.concatenate([np.empty((0, len(POINT_COLUMNS))), *curves]).round(POINT_DECIMALS)
    points = pd.DataFrame(values, run_indices, POINT_COLUMNS)
    metrics = runs["metric"].to_numpy()[run_indices]
    for prefix in SCORE_PREFIXES:
        conditions, choices = [metrics == name for name in METRICS], [points[prefix + name] for name in METRICS]
        points[f"{prefix}score"] = np.select(conditions, choices, np.nan)
    score_columns = [*CURVE_METRIC_COLUMNS, *(f"{prefix}score" for prefix in SCORE_PREFIXES)]
    last_points = runs[score_columns].assign(step=runs["steps_done"].astype(float))
    frame = pd.concat([points, last_points]).sort_index(kind="stable").join(runs[KEY_COLUMNS])
    return frame[COLUMNS].astype({"step": "int64", "subsample_size": "Int64"}).reset_index(drop=True)


def format_curve_csv(curves: pd.DataFrame) -> bytes:
    """Return curves.csv. It has ten rows for each run, which pandas would take seconds to format in a large study."""
    buffer = io.BytesIO()
    buffer.write(f"{','.join(curves.columns)}\n".encode())
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(curves, preserve_index=False), buffer, options)
    return buffer.getvalue()
