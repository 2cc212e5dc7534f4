"""The one cleaning step of import, training, `predict` and `backtest`."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields

import numpy as np

from basicts_ext.data.cleaning.partial_period import is_last_period_partial
from basicts_ext.data.cleaning.rules import Reason, classify_readings
from basicts_ext.data.holidays import get_holiday_mask
from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.series import Series
from basicts_ext.errors import spell_options

_CELLS_PER_CHUNK = 2**19
_DESCRIPTIONS = {
    Reason.MARKER: "markers or negative values",
    Reason.SPIKE: "spikes",
    Reason.OUTAGE: "outage zeros",
    Reason.PARTIAL: "in a partial last period",
}


@dataclass(frozen=True)
class FlaggedCells:
    """Parallel arrays, with an entry for each flagged reading."""

    rows: np.ndarray
    columns: np.ndarray  # sensor x channel count + channel
    reasons: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class CleanedSeries(Series):
    """`raw`, with NaN in place of its `invalid` readings. It has the fingerprints of `raw`."""

    raw: Series = field(repr=False)
    invalid: FlaggedCells = field(repr=False)
    # Valid, but dropped from the inputs of forecasts whose origin is too early to tell them from spikes.
    shift_starts: FlaggedCells = field(repr=False)

    @property
    def readings_fingerprint(self) -> str:
        return self.raw.readings_fingerprint

    @property
    def fingerprint(self) -> str:
        return self.raw.fingerprint

    def get_min_ages(self) -> np.ndarray:
        """For each of `shift_starts`: it is an input only if it lies more than this many rows before the origin."""
        return np.where(self.shift_starts.reasons == Reason.SHIFT_FIRST, 2, 1).astype(np.uint8)

    def describe_invalid(self) -> list[str]:
        """Return a heading and one line for each reason: how many readings, of which sensors, and the latest one."""
        invalid, lines = self.invalid, []
        for reason in np.unique(invalid.reasons):
            rows, columns = (each[invalid.reasons == reason] for each in (invalid.rows, invalid.columns))
            sensors, channels = np.divmod(columns, len(self.channels))
            names = format_truncated_list(self.sensors[index] for index in np.unique(sensors))
            last = rows.argmax()
            value = self.raw.values[rows[last], sensors[last], channels[last]]
            example = f"{value:g} on '{self.sensors[sensors[last]]}' at {self.timeline.get_times(rows[[last]])[0]}"
            lines.append(f"  {len(rows)} {_DESCRIPTIONS[reason]}, on {names}; the latest is {example}")
        heading = spell_options(f"{len(invalid)} invalid readings count as missing (--no-clean keeps them):")
        return [heading, *lines] if lines else []


def should_clean(series: Series) -> bool:
    """The published benchmarks keep their protocol."""
    return series.options.clean and not series.is_benchmark


def clean_series(series: Series, first_origin: int | None = None) -> CleanedSeries:
    """Replace invalid readings by NaN, in a copy.

    A verdict uses only earlier rows, and rows before `first_origin`: the first row that is forecast. By default that
    is the row after the series.
    """
    values = series.values.reshape(len(series.values), -1)
    first_origin = len(values) if first_origin is None else first_origin
    steps_per_day, chunk_size = series.timeline.steps_per_day, max(1, _CELLS_PER_CHUNK // len(values))

    def classify_chunk(start: int) -> tuple[np.ndarray, ...]:
        reasons = classify_readings(values[:, start : start + chunk_size].T, steps_per_day, first_origin)
        columns, rows = np.divmod(np.flatnonzero(reasons != 0), len(values))
        return rows, start + columns, reasons[columns, rows]

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # NumPy releases the GIL
        found = list(pool.map(classify_chunk, range(0, values.shape[1], chunk_size)))
    rows, columns, reasons = map(np.concatenate, zip(*found, strict=True))
    is_shift = reasons >= Reason.SHIFT_FIRST
    shift_starts = FlaggedCells(rows[is_shift], columns[is_shift], reasons[is_shift])
    rows, columns, reasons = rows[~is_shift], columns[~is_shift], reasons[~is_shift]
    if len(rows):
        values = values.copy()
        values[rows, columns] = np.nan

    end = find_end_of_readings(values)
    if end and is_last_period_partial(values[:end], steps_per_day) and not _is_holiday(series, end - 1):
        values, last_columns = values if len(rows) else values.copy(), np.flatnonzero(~np.isnan(values[end - 1]))
        values[end - 1] = np.nan
        rows, columns = np.r_[rows, np.full(len(last_columns), end - 1)], np.r_[columns, last_columns]
        reasons = np.r_[reasons, np.full(len(last_columns), Reason.PARTIAL)]
    attributes = {each.name: getattr(series, each.name) for each in fields(Series)}
    attributes["values"] = values.reshape(series.values.shape)
    return CleanedSeries(
        **attributes, raw=series, invalid=FlaggedCells(rows, columns, reasons), shift_starts=shift_starts
    )


def find_end_of_readings(values: np.ndarray) -> int:
    """Return the row after the last one of (time, ...) that has a reading, or 0."""
    for end in range(len(values), 0, -256):
        start = max(0, end - 256)
        if len(rows := np.flatnonzero(~np.isnan(values[start:end]).reshape(end - start, -1).all(axis=1))):
            return start + int(rows[-1]) + 1
    return 0


def _is_holiday(series: Series, row: int) -> bool:
    holidays = series.options.holidays
    return bool(holidays and get_holiday_mask(holidays, series.timeline.get_local_times(np.array([row])))[0])
