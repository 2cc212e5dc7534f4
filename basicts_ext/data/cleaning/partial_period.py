"""Detects a last period that was exported before it was complete."""

import numpy as np

_HISTORY_DAYS = 35
_MIN_HISTORY_DAYS = 3
_MAX_FRACTION = 0.75  # of the expected total
_MIN_DEVIATIONS = 4.0


def is_last_period_partial(values: np.ndarray, steps_per_day: float) -> bool:
    """Return whether the last row of (time, series) is far lower than expected, on nearly all series together.

    The expected total is the previous row's, times the usual change at that time of day. The shortfall must also be
    far outside the errors of that rule on earlier days.
    """
    day_steps = max(1.0, steps_per_day)
    rows = len(values) - 1 - np.round(np.arange(_HISTORY_DAYS + 1) * day_steps).astype(np.intp)
    rows = rows[rows >= 1]
    if len(rows) <= _MIN_HISTORY_DAYS or np.nanmin(values[rows], initial=0) < 0:
        return False
    current, previous = values[rows].astype(np.float64), values[rows - 1].astype(np.float64)  # (day, series)
    observed_mask = ~np.isnan(current + previous)
    observed_mask &= observed_mask[0]
    current, previous = np.where(observed_mask, current, 0), np.where(observed_mask, previous, 0)
    current_totals, previous_totals = current.sum(1), previous.sum(1)
    is_usable = (current_totals > 0) & (previous_totals > 0)
    if not is_usable[0] or is_usable[1:].sum() < _MIN_HISTORY_DAYS:
        return False

    days = np.flatnonzero(is_usable)[1:]
    changes = np.log(current_totals[days] / previous_totals[days])
    # Compare with the same weekday if it has been seen, and else with the lowest change of any day.
    same_weekday = changes[days % 7 == 0]
    expected_change = np.median(same_weekday) if len(same_weekday) else changes.min()
    weekly_errors = [change - changes[days == day + 7] for day, change in zip(days, changes, strict=True)]
    errors = np.concatenate(weekly_errors) / 2**0.5 if len(days) >= 12 else changes - np.median(changes)
    deviation = 1.25 * np.abs(errors).mean() if len(errors) else changes.std()
    gaps = np.diff(np.unique([current, previous]))  # few counts vary by chance, as Poisson variables do
    deviation = max(
        deviation, (gaps.min(initial=previous_totals[0]) / previous_totals[0] * (1 + np.exp(-expected_change))) ** 0.5
    )
    shortfall = expected_change - np.log(current_totals[0] / previous_totals[0])
    if shortfall < max(-np.log(_MAX_FRACTION), _MIN_DEVIATIONS * deviation):
        return False
    usual_totals = current_totals[days] * previous_totals[0] / previous_totals[days]
    is_active = previous[0] > 0.2 * previous[0][previous[0] > 0].mean()
    series_changes = current[days].sum(0)[is_active] / np.maximum(previous[days].sum(0)[is_active], 1e-30)
    series_changes *= np.exp(expected_change) * previous_totals[0] / usual_totals.mean()
    is_low = current[0, is_active] < 0.9 * series_changes * previous[0, is_active]
    if is_active.sum() < 3 and steps_per_day >= 12 and _looks_like_speed(values[-round(7 * day_steps) :]):
        return False  # on one or two speed sensors, congestion looks the same
    return bool(is_low.mean() >= 0.8)


def _looks_like_speed(values: np.ndarray) -> bool:
    """Speeds stay near their maximum for most of the day, and counts do not."""
    median, high = np.nanquantile(values, [0.5, 0.95])
    return bool(median > 0.8 * high)
