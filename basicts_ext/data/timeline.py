"""The time of each row of a series."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import numpy as np
import pandas as pd

from basicts_ext.errors import UserError

DAY = pd.Timedelta(days=1)
SECOND = pd.Timedelta(seconds=1)
_UNITS = {"w": "W", "d": "D", "h": "h", "hr": "h", "t": "min", "m": "min", "min": "min", "s": "s", "sec": "s"}
_UNITS |= {"week": "W", "day": "D", "hour": "h", "minute": "min", "second": "s"}


@dataclass(frozen=True)
class Timeline:
    """Maps row indices to times: row `i` is at `start + i * step`.

    `shifts` lists clock changes that no named zone describes, as (row, seconds): from that row on, `seconds` is added
    to the local time. With `by_wall_clock`, a zone-aware series has a constant step in local time instead of UTC, as
    daily totals do. `dated` is False if only the time of day and weekday of `start` are known.
    """

    start: pd.Timestamp
    step: pd.Timedelta
    shifts: tuple[tuple[int, int], ...] = ()
    by_wall_clock: bool = False
    dated: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", pd.Timestamp(self.start).as_unit("us"))
        object.__setattr__(self, "step", parse_step(self.step).as_unit("us"))

    @property
    def steps_per_day(self) -> float:
        return DAY / self.step

    def get_times(self, rows: np.ndarray) -> pd.DatetimeIndex:
        """Return the timestamps of `rows`, which may be out of range. They are in UTC if the UTC offset changes."""
        if self.start.tz is None:
            return self.get_local_times(rows)
        if self.by_wall_clock:
            is_dst = np.ones(len(rows), dtype=bool)
            return self.get_local_times(rows).tz_localize(self.start.tz, ambiguous=is_dst, nonexistent="shift_forward")
        utc_times = self._compute_times_from(self.start.tz_convert(None), rows).tz_localize("UTC")
        return utc_times if self.shifts else utc_times.tz_convert(self.start.tz)

    def get_local_times(self, rows: np.ndarray) -> pd.DatetimeIndex:
        """Return the naive local times of `rows`."""
        if self.start.tz is not None and not self.by_wall_clock and not self.shifts:
            return self.get_times(rows).tz_localize(None)
        times = self._compute_times_from(self.start.tz_localize(None), rows)
        if not self.shifts:
            return times
        first_rows, seconds = zip(*self.shifts, strict=True)
        active_shifts = np.array((0, *seconds), dtype="timedelta64[s]")[np.searchsorted(first_rows, rows, side="right")]
        return times + active_shifts

    def get_calendar(self, rows: np.ndarray) -> np.ndarray:
        """Return shape (len(rows), 2): local time of day as a fraction, and day of week / 7 with Monday 0."""
        times = self.get_local_times(rows).to_numpy()
        days = times.astype("datetime64[D]")
        weekday = (days.astype(np.int64) + 3) % 7  # day 0 was a Thursday
        return np.stack([(times - days) / np.timedelta64(1, "D"), weekday / 7], axis=-1).astype(np.float32)

    def get_clock_shifts(self, rows: np.ndarray) -> np.ndarray:
        """Return by how many whole steps the local clock is ahead, at `rows`, of one that never changes."""
        unchanged = self.start.tz_localize(None).to_datetime64() + np.asarray(rows) * self.step.to_timedelta64()
        return np.round((self.get_local_times(rows).to_numpy() - unchanged) / self.step.to_timedelta64()).astype(int)

    def slice_from(self, first_row: int) -> Self:
        """Return the timeline whose row 0 is `first_row`."""
        if self.by_wall_clock:
            return replace(self, start=self.get_times(np.array([first_row]))[0])
        shifts = tuple((row - first_row, seconds) for row, seconds in self.shifts)
        return replace(self, start=self.start + first_row * self.step, shifts=shifts)

    def to_json(self) -> dict[str, Any]:
        return {
            "start": self.start.isoformat(),
            "zone": get_zone_name(self.start.tz),
            "step_seconds": self.step / SECOND,
            "shifts": [list(shift) for shift in self.shifts],
            "by_wall_clock": self.by_wall_clock,
            "dated": self.dated,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        start = pd.Timestamp(stored["start"])
        return cls(
            start.tz_convert(stored["zone"]) if stored["zone"] else start,
            pd.Timedelta(seconds=stored["step_seconds"]),
            tuple((row, seconds) for row, seconds in stored["shifts"]),
            stored["by_wall_clock"],
            stored["dated"],
        )

    def _compute_times_from(self, origin: pd.Timestamp, rows: np.ndarray) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(origin.to_datetime64() + np.asarray(rows, dtype=np.int64) * self.step.to_timedelta64())


def get_zone_name(zone: object) -> str | None:
    """Return the IANA name of `zone`, such as Europe/Paris, or None for a fixed offset."""
    dateutil_name = str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2]
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or dateutil_name or None


def parse_step(step: str | pd.Timedelta) -> pd.Timedelta:
    """Parse a step such as 5min, 1h or D. Reject a number without a unit, and months, whose length varies."""
    if isinstance(step, str):
        match = re.fullmatch(r"\s*(\d{1,7}(?:\.\d+)?)?\s*([a-zA-Z]+)\s*", step)
        unit_text = match[2].lower() if match and match[2] != "M" else ""
        unit = _UNITS.get(unit_text.removesuffix("s") if len(unit_text) > 2 else unit_text)
        if match is None or unit is None:
            raise UserError(f"'{step}' is not a step of fixed length. Write it like 30s, 5min, 1h, 1D or 1W.")
        seconds = float(match[1] or 1) * (pd.Timedelta(1, unit) / SECOND)
    else:
        seconds = pd.Timedelta(step) / SECOND
    if not 0.001 <= seconds <= 366 * 86400:
        raise UserError(f"The step must be between a millisecond and a year, not '{step}'.")
    return pd.Timedelta(microseconds=round(seconds * 1e6))


def format_step(step: pd.Timedelta) -> str:
    """Return the shortest text that `parse_step` parses as `step`."""
    seconds = step / SECOND
    unit_seconds, unit = next(
        ((size, name) for size, name in ((86400, "D"), (3600, "h"), (60, "min")) if seconds % size == 0), (1, "s")
    )
    return f"{seconds / unit_seconds:.12g}{unit}"


def parse_start(start: str) -> pd.Timestamp:
    """Parse `start` as ISO 8601 only, so that day and month are unambiguous."""
    time = pd.to_datetime(start, format="ISO8601", errors="coerce")
    if pd.isna(time):
        raise UserError(f"'{start}' is not a start time. Write it like 2024-03-01 or 2024-03-01T06:00.")
    return time


def count_steps(length: int | str | pd.Timedelta, step: pd.Timedelta, name: str) -> int:
    """Convert `length`, a number of steps or a duration such as 1D, to a positive number of steps."""
    text = str(length).strip()
    if re.fullmatch(r"[+-]?\d+", text):
        count = float(text)
    else:
        try:
            count = parse_step(length if isinstance(length, timedelta) else text) / step
        except UserError:
            raise UserError(f"{name} must be a number of steps or a duration such as 1D, not '{length}'.") from None
    if count < 1 or not count.is_integer():
        raise UserError(
            f"{name} must be at least 1 step and a whole number of {format_step(step)} steps, not {length}."
        )
    return int(count)
