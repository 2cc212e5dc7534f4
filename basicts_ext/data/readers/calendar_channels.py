"""Finds the channels of an array that encode the calendar, such as BasicTS's time of day and day of week."""

import numpy as np

_MIN_AGREEMENT = 0.6  # below 1, to allow for clock changes and for the wrap-around of a ramp


def find_calendar_channels(values: np.ndarray, steps_per_day: float) -> list[int]:
    """Return the calendar channels of `values`, shape (T, N, C). The test ignores their scale and the start time."""
    shared = [
        channel
        for channel in range(values.shape[2])
        if (values[:64, :, channel] == values[:64, :1, channel]).all()  # rejects most readings cheaply
        and (values[..., channel] == values[:, :1, channel]).all()
    ]
    change_rows = {channel: np.flatnonzero(np.diff(values[:, 0, channel])) + 1 for channel in shared}
    found = [
        channel
        for channel, rows in change_rows.items()
        if len(rows) > 2 and _follows_calendar(values[:, 0, channel], rows, steps_per_day)
    ]
    # A weekday or a month hardly changes in a short array, so it is recognized only beside another calendar channel.
    found += [channel for channel, rows in change_rows.items() if found and len(rows) <= 2]
    return sorted(found) if len(found) < values.shape[2] else []


def _follows_calendar(channel: np.ndarray, change_rows: np.ndarray, steps_per_day: float) -> bool:
    """Return whether `channel` is a ramp, changes only at one time of day, or repeats exactly each day or week."""
    increments = np.diff(channel)
    increment = np.median(increments)
    if increment > 0 and np.isclose(increments, increment, rtol=0.01).mean() >= _MIN_AGREEMENT:
        return True
    if steps_per_day >= 4:
        phases = (change_rows - change_rows[0] + steps_per_day / 2) % steps_per_day - steps_per_day / 2
        if (np.abs(phases) <= steps_per_day / 24).all() and np.diff(change_rows).min() > steps_per_day / 2:
            return True
    for period in (round(steps_per_day), round(7 * steps_per_day)):
        rows = change_rows[change_rows > period]
        repeats = np.isclose(channel[rows], channel[rows - period]) & np.isclose(
            channel[rows - 1], channel[rows - 1 - period]
        )
        if period > 1 and len(rows) > 2 and repeats.mean() >= _MIN_AGREEMENT:
            return True
    return False
