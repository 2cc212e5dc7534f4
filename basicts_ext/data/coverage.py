"""Records at which hours of the week each sensor has readings, so that no forecast is made for the others."""

import numpy as np
import pandas as pd

from basicts_ext.data.series import Series

OBSERVED = 255  # the entry of an hour with a reading; other entries count the weeks without one
_MIN_MISSED_WEEKS = 2
_MIN_MISSED_DAYS = 3
WEEK_HOURS = 168


def _get_hour_indices(local_times: pd.DatetimeIndex) -> np.ndarray:
    """Count hours from a Monday at midnight."""
    return local_times.to_numpy().astype("datetime64[h]").astype(np.int64) + 72


def compute_coverage(series: Series, end: int) -> np.ndarray:
    """Return (hour of week, node, channel) as uint8, from the rows before `end`.

    Only the weeks between a series' first and last reading count as missed.
    """
    hours = _get_hour_indices(series.timeline.get_local_times(np.arange(end)))
    starts = np.flatnonzero(np.diff(hours, prepend=hours[0] - 1))
    is_missing = np.logical_and.reduceat(np.isnan(series.values[:end]), starts)
    is_inside = ~(np.logical_and.accumulate(is_missing) | np.logical_and.accumulate(is_missing[::-1])[::-1])
    coverage, slots = np.zeros((WEEK_HOURS, *is_missing.shape[1:]), np.uint8), hours[starts] % WEEK_HOURS
    for slot in np.unique(slots):
        missed_count = np.minimum(is_inside[slots == slot].sum(axis=0), OBSERVED - 1)
        coverage[slot] = np.where(is_missing[slots == slot].all(axis=0), missed_count, OBSERVED)
    return coverage


def find_unobserved_times(coverage: np.ndarray, local_times: pd.DatetimeIndex) -> np.ndarray:
    """Return (time, node, channel): true where a series has repeatedly had no reading at that hour, and never one."""
    by_day = coverage.reshape(7, 24, *coverage.shape[1:])
    is_missed_daily = (by_day < OBSERVED).all(axis=0) & (by_day.sum(axis=0) >= _MIN_MISSED_DAYS)
    is_missed = ((by_day < OBSERVED) & (by_day >= _MIN_MISSED_WEEKS)) | is_missed_daily
    return is_missed.reshape(coverage.shape)[_get_hour_indices(local_times) % WEEK_HOURS]
