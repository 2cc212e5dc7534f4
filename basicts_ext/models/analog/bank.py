"""The series of one or more data sets in flat arrays, from which each window's earlier days are gathered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from basicts_ext.data.cleaning.cleaner import CleanedSeries
from basicts_ext.data.holidays import get_holiday_mask
from basicts_ext.data.series import Series
from basicts_ext.models.analog.config import BLOCK_LEN, RECENT_LEN

FIXED_DAYS = (*range(1, 15), 21, 28, 35, 42, 49, 56, 364, 371)
ANALOG_COUNT = len(FIXED_DAYS) + 2  # with the same date a year earlier, and the previous holiday
HOLIDAY = 7  # the day type after the weekdays 0 to 6
PADDING = RECENT_LEN
_TRAILING_LAG = 3  # trailing means end this many rows before an origin, as cleaning may revise the two rows after
_CELLS_PER_CHUNK = 2**21
# The columns of `SeriesBank.calendar`.
TIME_OF_DAY, CLOCK_SHIFT, DAYS_TO_LAST_YEAR, DAYS_TO_LAST_HOLIDAY, HOLIDAY_PROXIMITY = 0, 1, 2, 3, slice(4, 8)


class Selection(NamedTuple):
    """The windows of a batch. Each field broadcasts to (batch, series)."""

    series_offsets: Tensor  # where row 0 of the series is in the bank's values
    calendar_offsets: Tensor  # where row 0 of its data set is in the bank's calendar
    row_counts: Tensor
    steps_per_day: Tensor
    origins: Tensor
    leads: Tensor  # steps from the origin to the block's first target


@dataclass
class AnalogInputs:
    """In original units, NaN where missing. A span is `BLOCK_LEN` context steps, then `BLOCK_LEN` target steps."""

    recent: Tensor  # (batch, series, RECENT_LEN)
    analogs: Tensor  # (batch, series, analog, span)
    trailing_means: Tensor  # (batch, series, 1 + analog, 2): at the origin, then at each analog's
    # The series axis of the following may be 1.
    ages: Tensor  # (batch, series, analog), in days
    starts: Tensor  # (batch, series, 1 + analog, 2): the first row of each context and block
    day_types: Tensor  # (batch, series, 1 + analog, span)
    calendar: Tensor  # (batch, series, column), at the block's first target
    selection: Selection


def _build_calendar(series: Series, future_steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the calendar (row, column), the weekday and the holiday flag, from `PADDING` rows before the series."""
    rows = np.arange(-PADDING, len(series.values) + future_steps + PADDING)
    times = series.timeline.get_local_times(rows).to_numpy()
    days = times.astype("datetime64[D]")
    dates = np.arange(days.min() - np.timedelta64(400, "D"), days.max() + np.timedelta64(4, "D"))
    is_holiday = np.zeros(len(dates), bool)
    if series.options.holidays:
        is_holiday = get_holiday_mask(series.options.holidays, pd.DatetimeIndex(dates))
    indices = np.arange(len(dates))
    last_holiday = np.roll(np.maximum.accumulate(np.where(is_holiday, indices, 0)), 1)
    months = dates.astype("datetime64[M]")
    last_year = (months - np.timedelta64(12, "M")).astype("datetime64[D]") + (dates - months.astype("datetime64[D]"))
    counts = np.convolve(is_holiday, np.ones(7), "same")
    by_date = np.stack(
        [
            (dates - last_year).astype(int),
            np.where(is_holiday & (last_holiday > 0), indices - last_holiday, 0),
            np.roll(is_holiday, 1),
            np.roll(is_holiday, -1),
            np.roll(is_holiday, -2),
            counts / 2,
        ],
        axis=1,
    )
    date_indices = (days - dates[0]).astype(int)
    by_row = (times - days) / np.timedelta64(1, "D"), series.timeline.get_clock_shifts(rows)
    calendar = np.column_stack([*by_row, by_date[date_indices]]).astype(np.float32)
    return calendar, ((days.astype(int) + 3) % 7).astype(np.uint8), is_holiday[date_indices]


def _compute_trailing_means(values: Tensor, spans: Sequence[int]) -> Tensor:
    """Return the means (series, time, span) of the `spans` rows up to each of (series, time), or NaN."""
    totals = torch.stack([values.nan_to_num(), ~values.isnan()]).cumsum(-1, dtype=torch.float64)
    means = values.new_empty(*values.shape, len(spans))
    for index, span in enumerate(spans):
        sums = totals.clone()
        sums[..., span:] -= totals[..., :-span]
        means[..., index] = (sums[0] / sums[1]).where(sums[1] > 0, torch.nan)
    return means


class SeriesBank:
    """Each series (one channel of one sensor) is contiguous, and `PADDING` NaNs separate it from the next."""

    def __init__(
        self, datasets: Sequence[Series], future_steps: int, device: torch.device, drop_mask: np.ndarray | None = None
    ) -> None:
        """`drop_mask` (time, node) removes readings of a single data set."""
        shapes = np.array([(len(each.values), each.values[0].size) for each in datasets])
        sizes = (shapes[:, 0] + PADDING) * shapes[:, 1]
        self.values = torch.full((int(sizes.sum()) + PADDING,), torch.nan, device=device)
        self.trailing_means = torch.full((len(self.values), 2), torch.nan, device=device)
        self.min_ages: Tensor | None = None  # as in `ScaledSeries`
        offsets = np.cumsum(sizes) - sizes
        for series, offset in zip(datasets, offsets.tolist(), strict=True):
            self._copy_series(series, offset, drop_mask)
        calendars = [_build_calendar(series, future_steps) for series in datasets]
        self.calendar, self.weekdays, self.is_holiday = (
            torch.from_numpy(np.concatenate(part)).to(device) for part in zip(*calendars, strict=True)
        )
        lengths = np.array([len(calendar[0]) for calendar in calendars])
        columns = offsets + PADDING, np.cumsum(lengths) - lengths + PADDING, shapes[:, 0], shapes[:, 1]
        self.offsets, self.calendar_offsets, self.row_counts, self.series_counts = (
            torch.tensor(column, device=device) for column in columns
        )
        self.steps_per_day = torch.tensor([each.timeline.steps_per_day for each in datasets], device=device)
        self.fixed_days = torch.tensor(FIXED_DAYS, device=device)
        self.steps = torch.arange(RECENT_LEN, device=device)

    def _copy_series(self, series: Series, offset: int, drop_mask: np.ndarray | None) -> None:
        row_count, channel_count = len(series.values), series.values.shape[2]
        columns, stride = series.values.reshape(row_count, -1), row_count + PADDING
        cells = slice(offset, offset + stride * columns.shape[1])
        values = self.values[cells].view(-1, stride)[:, PADDING:]
        means = self.trailing_means[cells].view(-1, stride, 2)[:, PADDING:]
        spans, size = (72, max(168, round(series.timeline.steps_per_day))), max(1, _CELLS_PER_CHUNK // row_count)
        for start in range(0, columns.shape[1], size):
            chunk = torch.from_numpy(np.array(columns[:, start : start + size].T, order="C"))
            if drop_mask is not None:
                chunk[torch.from_numpy(drop_mask[:, np.arange(start, start + len(chunk)) // channel_count].T)] = (
                    torch.nan
                )
            values[start : start + size] = chunk = chunk.to(values.device)
            means[start : start + size] = _compute_trailing_means(chunk, spans)
        if isinstance(series, CleanedSeries) and len(starts := series.shift_starts):
            if self.min_ages is None:
                self.min_ages = torch.zeros_like(self.values, dtype=torch.uint8)
            indices = torch.from_numpy(offset + PADDING + starts.columns * stride + starts.rows).to(values.device)
            self.min_ages[indices] = torch.from_numpy(series.get_min_ages()).to(values.device)

    def select(self, datasets: Tensor, series: Tensor, origins: Tensor, leads: Tensor) -> Selection:
        """The arguments index data sets, their series and rows, and broadcast to (batch, series)."""
        row_counts = self.row_counts[datasets]
        series_offsets = self.offsets[datasets] + series * (row_counts + PADDING)
        steps_per_day = self.steps_per_day[datasets]
        return Selection(series_offsets, self.calendar_offsets[datasets], row_counts, steps_per_day, origins, leads)

    def gather_runs(self, values: Tensor, selection: Selection, starts: Tensor, length: int) -> Tensor:
        """Return `length` rows of the flat `values` from each of `starts` (batch, series, ...): one more axis."""
        expand = (..., *[None] * (starts.dim() - 2))
        indices = selection.series_offsets[expand] + starts.clamp(min=-PADDING).minimum(selection.row_counts[expand])
        return values.unfold(0, length, 1).index_select(0, indices.flatten()).view(*indices.shape, length)

    def gather_targets(self, selection: Selection) -> Tensor:
        """Return (batch, series, BLOCK_LEN)."""
        return self.gather_runs(self.values, selection, selection.origins + selection.leads, BLOCK_LEN)

    def gather_inputs(self, selection: Selection, uses_holidays: Tensor | None = None) -> AnalogInputs:
        """Gather the rows before each origin. Where `uses_holidays` (batch, 1) is false, no day is a holiday."""
        origins, block_starts = selection.origins, selection.origins + selection.leads

        def get_calendar_rows(rows: Tensor) -> Tensor:
            return selection.calendar_offsets[(..., *[None] * (rows.dim() - 2))] + rows.clamp(min=-PADDING)

        calendar, last_calendar = (self.calendar[get_calendar_rows(block_starts + step)] for step in (0, BLOCK_LEN - 1))
        holiday_ages = torch.maximum(calendar[..., DAYS_TO_LAST_HOLIDAY], last_calendar[..., DAYS_TO_LAST_HOLIDAY])
        if uses_holidays is not None:
            holiday_ages = holiday_ages * uses_holidays
            calendar[..., HOLIDAY_PROXIMITY] *= uses_holidays.unsqueeze(-1)
        variable_ages = torch.stack([calendar[..., DAYS_TO_LAST_YEAR], holiday_ages], -1)
        ages = torch.cat([self.fixed_days.expand(*origins.shape, -1), variable_ages], -1)
        lags = (ages.double() * selection.steps_per_day.clamp(min=1).unsqueeze(-1)).round().long()

        # Each analog shares the local time of day of the middle of its context or block.
        own_starts = torch.stack([origins - BLOCK_LEN, block_starts], -1).unsqueeze(2)
        starts = own_starts - lags.unsqueeze(-1)
        shifts = self.calendar[:, CLOCK_SHIFT]
        own_shifts, analog_shifts = (shifts[get_calendar_rows(each + BLOCK_LEN // 2)] for each in (own_starts, starts))
        starts = (starts + (own_shifts - analog_shifts).long()).where((ages > 0).unsqueeze(-1), -PADDING)
        all_starts = torch.cat([own_starts, starts], 2)

        distances = (origins[..., None, None] - starts).clamp(0, 255).to(torch.int16)
        distances = (distances.unsqueeze(-1) - self.steps[:BLOCK_LEN].to(torch.int16)).flatten(3)
        is_input = distances > 0
        recent = self.gather_runs(self.values, selection, origins - RECENT_LEN, RECENT_LEN)
        if self.min_ages is not None:
            is_input = distances > self.gather_runs(self.min_ages, selection, starts, BLOCK_LEN).flatten(3)
            recent_ages = self.gather_runs(self.min_ages, selection, origins - 2, 2)
            recent[..., -2:].masked_fill_(recent_ages >= 2 - self.steps[:2], torch.nan)
        analogs = (
            self.gather_runs(self.values, selection, starts, BLOCK_LEN).flatten(3).masked_fill_(~is_input, torch.nan)
        )

        mean_rows = (all_starts[..., 0] + BLOCK_LEN).minimum(origins.unsqueeze(-1)) - _TRAILING_LAG
        trailing_means = self.trailing_means[selection.series_offsets.unsqueeze(-1) + mean_rows.clamp(min=-1)]
        calendar_rows = get_calendar_rows(all_starts)
        weekdays, is_holiday = (
            each.unfold(0, BLOCK_LEN, 1)[calendar_rows] for each in (self.weekdays, self.is_holiday)
        )
        if uses_holidays is not None:
            is_holiday = is_holiday & uses_holidays[..., None, None, None]
        day_types = weekdays.masked_fill(is_holiday, HOLIDAY).flatten(3).long()
        return AnalogInputs(recent, analogs, trailing_means, ages, all_starts, day_types, calendar, selection)
