"""`format_csv` formats floats exactly as pandas does."""

import numpy as np
import pandas as pd

from analysis.formats import format_csv


def test_floats_have_same_text_as_in_pandas():
    rng = np.random.default_rng(0)
    special_values = [0.0, -0.0, np.nan, np.inf, -np.inf, 1.0, 1e-4, 1e-5, 1e15, 1e16, 5e-324]
    values = np.concatenate([special_values, rng.standard_normal(500) * 10.0 ** rng.integers(-20, 20, 500)])
    frame = pd.DataFrame(np.stack([values, values[::-1]], axis=1), columns=["a", "b"])
    for selection in (frame, frame[["a"]], frame[:0]):
        assert format_csv(selection) == selection.to_csv(index=False, lineterminator="\n")
