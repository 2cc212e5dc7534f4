"""A significance test for the difference between two models' test errors."""

import numpy as np
from scipy import stats

_MIN_BLOCK_COUNT = 5


def compute_paired_p_value(
    first_errors: np.ndarray, second_errors: np.ndarray, horizon: int, steps_per_day: float
) -> float | None:
    """Return the two-sided p-value for equal error, or None if fewer than `_MIN_BLOCK_COUNT` blocks fit.

    The errors are summed per window, shape (window,). Adjacent windows overlap and are strongly autocorrelated, so
    the t-test uses the mean difference of each block of windows. A block spans one day, capped at a tenth of the
    windows, but at least four horizons.
    """
    block_length = max(4 * horizon, min(round(steps_per_day), len(first_errors) // 10))
    if (block_count := len(first_errors) // block_length) < _MIN_BLOCK_COUNT:
        return None
    block_means = [block.mean() for block in np.array_split(first_errors - second_errors, block_count)]
    return float(stats.ttest_1samp(block_means, 0).pvalue) if np.ptp(block_means) else float(block_means[0] == 0)
