"""Converts new readings to the local clock of a model's training data."""

from dataclasses import replace
from datetime import UTC, timedelta, timezone
from typing import Any

import numpy as np
import pandas as pd

from basicts_ext.data.timeline import Timeline, count_steps, get_zone_name, parse_step
from basicts_ext.errors import UserError

_MONDAY = pd.Timestamp("1970-01-05")
_MAX_SEASONAL_CHANGE = 3600  # seconds


def describe_clock(timeline: Timeline) -> dict[str, Any]:
    """Return the zone's name, or else the UTC offsets in seconds with the Unix time from which each holds."""
    zone_name = get_zone_name(timeline.start.tz)
    if zone_name or timeline.start.tz is None:
        return {"zone": zone_name, "offsets": []}
    offset, start = timeline.start.utcoffset().total_seconds(), timeline.start.timestamp()
    changes = [[start + row * timeline.step.total_seconds(), offset + seconds] for row, seconds in timeline.shifts]
    return {"zone": None, "offsets": [[start, offset], *changes]}


def convert_timeline(timeline: Timeline, clock: dict[str, Any]) -> Timeline:
    """Return the same instants on the `clock` of `describe_clock`. Times without a zone are taken as local."""
    start = timeline.start
    if start.tz is None or timeline.by_wall_clock:
        return timeline
    if clock["zone"]:
        return Timeline(start.tz_convert(clock["zone"]), timeline.step)
    offset = start.utcoffset().total_seconds()
    is_utc = (
        start.tz == UTC or get_zone_name(start.tz) in ("UTC", "Etc/UTC") or (not offset and not get_zone_name(start.tz))
    )
    is_utc &= not timeline.shifts
    if not clock["offsets"]:
        if is_utc:
            raise UserError(
                "The readings are in UTC, and the model was trained on local times without a zone. "
                "Name the training data's zone with --timezone, such as Europe/Paris or UTC."
            )
        return timeline
    times, offsets = np.array(clock["offsets"]).T
    # Local offsets in the readings are better evidence than the last stored one.
    if abs(offset - offsets[-1]) <= _MAX_SEASONAL_CHANGE and not is_utc:
        return timeline
    first = max(0, np.searchsorted(times, start.timestamp(), "right") - 1)
    rows = np.ceil((times[first + 1 :] - start.timestamp()) / timeline.step.total_seconds())
    shifts = tuple(zip(map(int, rows), map(int, offsets[first + 1 :] - offsets[first]), strict=True))
    return replace(timeline, start=start.tz_convert(timezone(timedelta(seconds=offsets[first]))), shifts=shifts)


def find_row(timeline: Timeline, row_count: int, time: Any) -> int:
    """Return the first of `row_count` rows at or after `time`. A time without an offset is on the local clock."""
    try:
        timestamp = pd.Timestamp(time)
    except (ValueError, TypeError) as error:
        raise UserError(f"'{time}' is not a time. Write it like 2024-03-01 or 2024-03-01T06:00.") from error
    rows = np.arange(row_count)
    if timestamp.tz is None:
        times = np.maximum.accumulate(timeline.get_local_times(rows).to_numpy())
        return int(np.searchsorted(times, timestamp.to_datetime64()))
    if timeline.start.tz is None:
        raise UserError(
            f"{timestamp} has a UTC offset, and the readings have no zone. Leave the offset out, or pass --timezone."
        )
    return int(timeline.get_times(rows).searchsorted(timestamp))


def find_period_boundaries(timeline: Timeline, freq: str, first_row: int, end_row: int) -> np.ndarray:
    """Return the rows at which local periods of `freq` start, from the one that holds `first_row` up to `end_row`.

    Weeks start on Monday.
    """
    period_steps = count_steps(parse_step(freq), timeline.step, "The period of a total")
    rows = np.arange(first_row - 2 * period_steps - 1, end_row + 1)
    periods = (timeline.get_local_times(rows) - _MONDAY) // parse_step(freq)
    boundaries = rows[1:][np.diff(np.maximum.accumulate(periods.to_numpy())) > 0]
    return boundaries[np.searchsorted(boundaries, first_row, "right") - 1 :]
