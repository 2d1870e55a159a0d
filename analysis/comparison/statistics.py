"""Mean ranks and paired t-tests of a matrix with a row per method and a column per task or seed.

The t-distribution is that of `scipy.special`, which imports several times faster than `scipy.stats`.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# With fewer tasks or seeds, the normal distribution that the test assumes cannot be checked at all.
MIN_SAMPLE_SIZE = 5
TIE_DECIMALS = 9  # scores that differ only by floating-point error are tied


def compute_critical_value(sample_size: int) -> float:
    """Return the half width of a mean's 95% t-interval, in standard errors. It is NaN if `sample_size` is 1."""
    from scipy.special import stdtrit

    return float(stdtrit(sample_size - 1, 0.975))


def compare_with_others(scores: NDArray[np.float64]) -> pd.DataFrame:
    """Return each method's `mean_rank` and `mean_score`, and the test of its difference to the other methods' mean."""
    method_count = len(scores)
    differences = scores - (scores.sum(axis=0) - scores) / (method_count - 1)
    # The rows of two methods are one hypothesis, which needs no correction.
    tests = compute_paired_tests(differences, is_corrected=method_count > 2)
    ranks = pd.DataFrame(scores.round(TIE_DECIMALS)).rank(ascending=False)
    return tests.assign(mean_rank=ranks.mean(axis=1), mean_score=scores.mean(axis=1))


def compare_pairs(scores: NDArray[np.float64]) -> pd.DataFrame:
    """Return the test of each pair of methods, whose row indices are `first` and `second`, with `first` > `second`."""
    first, second = np.tril_indices(len(scores), -1)
    return compute_paired_tests(scores[first] - scores[second]).assign(first=first, second=second)


def compute_paired_tests(differences: NDArray[np.float64], *, is_corrected: bool = True) -> pd.DataFrame:
    """Return each row's mean `difference`, its 95% t-interval from `low` to `high`, `positive_count` and `p_value`.

    The p-values are two-sided, and NaN with fewer than MIN_SAMPLE_SIZE columns. The interval is NaN with one column.
    """
    from scipy.special import stdtr

    sample_size = differences.shape[1]
    frame = pd.DataFrame(differences.round(TIE_DECIMALS))
    mean, standard_error = frame.mean(axis=1), frame.sem(axis=1)
    half_width = standard_error * compute_critical_value(sample_size)
    p_values = np.full(len(frame), np.nan)
    if sample_size >= MIN_SAMPLE_SIZE:
        # The t-statistic of a constant difference is undefined, so such a row gets the p-value of the sign test.
        sign_p_values = np.where(mean == 0, 1, 2.0 ** (1 - sample_size))
        t_p_values = 2 * stdtr(sample_size - 1, -(mean / standard_error).abs().to_numpy())
        p_values = np.where(np.ptp(frame.to_numpy(), axis=1) == 0, sign_p_values, t_p_values)
    columns = {"difference": mean, "low": mean - half_width, "high": mean + half_width}
    return pd.DataFrame(columns).assign(
        positive_count=(frame > 0).sum(axis=1), p_value=apply_holm_correction(p_values) if is_corrected else p_values
    )


def apply_holm_correction(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return p-values that bound the family-wise error rate, by Holm's step-down method."""
    order = np.argsort(p_values)
    corrected = np.empty_like(p_values)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected
