"""Finds windows whose targets are an exact copy of the week before. Those were filled in, not measured."""

import numpy as np

from basicts_ext.data.series import Series


def find_repeated_windows(series: Series, origins: np.ndarray, horizon: int) -> np.ndarray:
    """Return (origin, node, channel): true where the targets are not constant, and equal those one week earlier."""
    week_steps = round(7 * series.timeline.steps_per_day)
    rows = origins[:, None] + np.arange(horizon)
    targets, earlier = (np.nan_to_num(series.values[np.maximum(rows - lag, 0)]) for lag in (0, week_steps))
    has_history = (origins >= week_steps)[:, None, None] & (week_steps > 0)
    return (targets == earlier).all(axis=1) & (targets != targets[:, :1]).any(axis=1) & has_history


def compute_repeated_fraction(series: Series, horizon: int = 12, input_len: int = 12) -> float | None:
    """Return the repeated fraction of the test split's windows. Past 700,000 (window, series) pairs it samples."""
    origins = np.arange(series.bounds[1] + input_len, len(series.values) - horizon + 1)
    if not len(origins):
        return None
    origins = origins[:: -(-len(origins) * series.values[0].size // (7 * 10**5))]
    return float(find_repeated_windows(series, origins, horizon).mean())
