"""Resampling to a longer step, by sum or mean."""

from dataclasses import replace

import numpy as np

from basicts_ext.data.readers.tabular import frequency
from basicts_ext.data.readers.tabular.dates import HOUR_US, Timestamps, convert_to_microseconds
from basicts_ext.data.readers.types import ParseContext, RawSeries
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError


def resample_series(
    raw_series: RawSeries, timeline: Timeline, step_us: int, aggregate: str, context: ParseContext
) -> RawSeries:
    """Label each period by its start. "mean" ignores missing readings; "sum" is NaN if any reading is missing."""
    values = raw_series.values
    # One extra row at each end shows whether the first and last periods are complete.
    timestamps = frequency.floor_to_step(_get_row_timestamps(timeline, np.arange(-1, len(values) + 1)), step_us)
    periods = timestamps.local if step_us > HOUR_US else timestamps.utc_times
    period_start_rows = np.flatnonzero(np.r_[True, np.diff(periods[1:-1]) != 0])
    if aggregate == "sum":
        result = np.add.reduceat(values, period_start_rows, dtype=np.float64)
        complete_periods = slice(
            int(periods[0] == periods[1]), len(period_start_rows) - int(periods[-1] == periods[-2])
        )
        result, period_start_rows = result[complete_periods], period_start_rows[complete_periods]
        if not len(period_start_rows):
            raise UserError(f"The readings do not fill one period of {frequency.format_step_us(step_us)}.")
    else:
        observed_mask = ~np.isnan(values)
        counts = np.add.reduceat(observed_mask, period_start_rows, dtype=np.int32)
        result = np.add.reduceat(np.where(observed_mask, values, 0), period_start_rows, dtype=np.float64) / np.where(
            counts, counts, np.nan
        )
    resampled_timeline, rows = frequency.build_timeline(timestamps.take(period_start_rows + 1), step_us, values[0].size)
    resampled = np.full((rows.max() + 1, *values.shape[1:]), np.nan, dtype=np.float32)
    resampled[rows] = result
    missing_rule = " A period that lacks a reading is missing." if aggregate == "sum" else ""
    context.add_note(
        f"Resampled from {frequency.format_step_us(frequency.parse_step_us(timeline.step))} "
        f"to {frequency.format_step_us(step_us)} by {aggregate}.{missing_rule}"
    )
    return replace(raw_series, values=resampled, timeline=resampled_timeline)


def _get_row_timestamps(timeline: Timeline, rows: np.ndarray) -> Timestamps:
    local = convert_to_microseconds(timeline.get_local_times(rows))
    if timeline.start.tz is None:
        return Timestamps(local)
    return Timestamps(
        local, local - convert_to_microseconds(timeline.get_times(rows)), None if timeline.shifts else timeline.start.tz
    )
