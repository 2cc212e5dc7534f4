"""Detects the step of a source's timestamps, and builds its regular timeline."""

from datetime import timedelta, timezone

import numpy as np
import pandas as pd

from basicts_ext.data import limits
from basicts_ext.data.readers.tabular.dates import DAY_US, HOUR_US, SECOND_US, Timestamps, format_timestamp
from basicts_ext.data.timeline import Timeline, format_step, get_zone_name, parse_step
from basicts_ext.errors import UserError

_FIRST_MONDAY_US = 4 * DAY_US  # 1970-01-05; weekly periods start on a Monday


def parse_step_us(step: str | pd.Timedelta) -> int:
    return parse_step(step) // pd.Timedelta(microseconds=1)


def format_step_us(step_us: int) -> str:
    return format_step(pd.Timedelta(microseconds=step_us))


def floor_to_step(timestamps: Timestamps, step_us: int) -> Timestamps:
    """Round each time down to the start of its period, in local time."""
    return Timestamps(
        timestamps.local - (timestamps.local - _FIRST_MONDAY_US) % step_us, timestamps.offsets, timestamps.zone
    )


def snap_to_step(timestamps: Timestamps, step_us: int) -> Timestamps | None:
    """Round each time to the nearest step. Return None if any moves by more than a tenth of `step_us`."""
    snapped = floor_to_step(Timestamps(timestamps.local + step_us // 2, timestamps.offsets, timestamps.zone), step_us)
    return snapped if (np.abs(snapped.local - timestamps.local) <= step_us // 10).all() else None


def detect_step(timestamps: Timestamps) -> int | None:
    """Return the step in microseconds, or None if there is only one distinct time or the times are uneven."""
    step_us = _detect_regular_step(timestamps.utc_times)
    if (
        timestamps.offsets is not None
        and (local_step_us := _detect_regular_step(timestamps.local))
        and local_step_us > HOUR_US
    ):
        return local_step_us
    return step_us


def _compute_intervals(times: np.ndarray) -> np.ndarray:
    intervals = np.diff(np.sort(times))
    return intervals[intervals > 0]


def _detect_regular_step(times: np.ndarray) -> int | None:
    intervals = _compute_intervals(times)
    if not len(intervals):
        return None
    step_us = int(np.gcd.reduce(intervals))
    sizes, counts = np.unique(intervals, return_counts=True)
    # The smallest interval must be frequent, so that one outlier cannot set a shorter step.
    return step_us if sizes[0] == step_us and 4 * counts[0] >= counts.max() and step_us >= 1000 else None


def make_uneven_times_error(timestamps: Timestamps) -> UserError:
    times = np.unique(timestamps.local)
    if len(times) == 1:
        return UserError(
            f"All readings are at {format_timestamp(times[0])}, which gives no step. Give one with --freq."
        )
    median_step_us = int(np.quantile(np.diff(times), 0.5, method="lower"))
    if 28 * DAY_US <= median_step_us <= 31 * DAY_US or median_step_us >= 89 * DAY_US:
        return UserError("The readings are months apart. Steps must have a fixed length, such as a day or a week.")
    unit = 60 * SECOND_US if median_step_us > 50 * SECOND_US else SECOND_US
    median_step_us = max(1, round(median_step_us / unit)) * unit
    phases, counts = np.unique(times % median_step_us, return_counts=True)
    outlier = times[(times % median_step_us != phases[counts.argmax()]).argmax()]
    return UserError(
        f"The times are uneven: most are about {format_step_us(median_step_us)} apart, "
        f"but {format_timestamp(outlier)} is not on that step. "
        f"Correct it, or resample with --freq {format_step_us(median_step_us)} --aggregate mean (or sum)."
    )


def build_timeline(timestamps: Timestamps, step_us: int, values_per_step: int) -> tuple[Timeline, np.ndarray]:
    """Return the timeline that spans `timestamps`, and the row of each. `values_per_step` is for the size check."""
    is_regular_local = not ((timestamps.local - timestamps.local[0]) % step_us).any()
    is_regular_utc = not ((timestamps.utc_times - timestamps.utc_times[0]) % step_us).any()
    by_wall_clock = timestamps.offsets is not None and is_regular_local and (step_us >= DAY_US or not is_regular_utc)
    times = timestamps.local if by_wall_clock else timestamps.utc_times
    rows = (times - times.min()) // step_us
    _check_time_span(timestamps.local, int(rows.max()) + 1, values_per_step)
    first_index, step = int(rows.argmin()), pd.Timedelta(microseconds=step_us)
    start = pd.Timestamp(np.datetime64(int(timestamps.local[first_index]), "us"))
    if timestamps.offsets is None:
        return Timeline(start, step), rows
    if get_zone_name(timestamps.zone):
        if by_wall_clock:
            start = start.tz_localize(timestamps.zone, ambiguous=True, nonexistent="shift_forward")
        else:
            start = pd.Timestamp(int(times[first_index]), unit="us", tz="UTC").tz_convert(timestamps.zone)
        return Timeline(start, step, by_wall_clock=by_wall_clock), rows
    order = np.argsort(rows, kind="stable")
    shift_seconds = (timestamps.offsets[order] - timestamps.offsets[first_index]) // SECOND_US
    change_indices = np.flatnonzero(np.diff(shift_seconds)) + 1
    if by_wall_clock and len(change_indices):
        return Timeline(start, step), rows  # without a named zone, only the naive local times are regular
    shifts = tuple(zip(rows[order][change_indices].tolist(), shift_seconds[change_indices].tolist(), strict=True))
    if len(shifts) > 4 + 4 * np.ptp(times) // (365 * DAY_US):
        raise UserError("The UTC offsets change too often for one time zone. Set the time zone with --timezone.")
    fixed_zone = timezone(timedelta(microseconds=int(timestamps.offsets[first_index])))
    return Timeline(start.tz_localize(fixed_zone), step, shifts), rows


def _check_time_span(times: np.ndarray, step_count: int, values_per_step: int) -> None:
    """Raise UserError if the series is too large or too sparse, as happens with one mistyped year."""
    if step_count <= len(times):
        limits.check_series_size(step_count, values_per_step)
        return
    times = np.unique(times)
    intervals = np.diff(times)
    gap_index = int(intervals.argmax())
    gap_start, gap_end = format_timestamp(times[gap_index]), format_timestamp(times[gap_index + 1])
    hint = f"There is no reading between {gap_start} and {gap_end}. Is a date mistyped?"
    limits.check_series_size(step_count, values_per_step, hint)
    outlier_count = min(gap_index + 1, len(times) - gap_index - 1)
    is_long_gap = intervals[gap_index] > max(300 * DAY_US, intervals.sum() / 2, 20 * np.median(intervals))
    has_outliers = is_long_gap and outlier_count <= max(1, len(times) // 100)
    if has_outliers or step_count > max(limits.SPARSITY_EXEMPT_STEPS, limits.MAX_SPARSITY * len(times)):
        raise UserError(f"{len(times):,} times are spread over {step_count:,} steps. {hint} Correct or remove it.")
