"""Windows over a series. A window is identified by its origin, the row of its first target."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from basicts.data.base_dataset import BasicTSDataset
from basicts.utils import BasicTSMode
from torch import Tensor

from basicts_ext.data.cleaning.cleaner import CleanedSeries
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.series import GRID_SPLIT, SENSOR_SPLIT, Series, compute_split_bounds, split_row_blocks
from basicts_ext.data.window_scaling import WindowScaler
from basicts_ext.errors import UserError

# Every model is scored on the targets that BasicTS scores with this input_len, whatever its own look-back.
PROTOCOL_INPUT_LEN = 12
_MAX_SAMPLED_WINDOWS, _MAX_SAMPLED_TARGETS = 500, 2_000_000
MAX_HORIZON = 10_080  # a week of minutes
_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def get_split_origins(series: Series, mode: str, horizon: int) -> Tensor:
    """Return the origins of a split. Look-backs reach across the split's start; targets stay inside it."""
    edges = (0, *series.bounds, len(series.values))
    start, end = edges[list(_SPLIT_NAMES).index(mode) :][:2]
    split_name, min_step_count = _SPLIT_NAMES[mode], PROTOCOL_INPUT_LEN + horizon
    if end - start < min_step_count:
        raise UserError(
            f"The {split_name} split has {end - start} steps, and one window needs {min_step_count} "
            f"({PROTOCOL_INPUT_LEN} inputs and horizon={horizon}). Use more data, a shorter horizon or another split."
        )
    if np.isnan(series.values[start + PROTOCOL_INPUT_LEN : end]).all():
        raise UserError(f"Every target in the {split_name} split is missing. Use other data or another split.")
    return torch.arange(start + PROTOCOL_INPUT_LEN, end - horizon + 1)


def widen_splits(series: Series, horizon: int) -> Series:
    """Lengthen the default validation and test splits of short data, so that they hold windows of `horizon`."""
    row_count, min_rows = len(series.values), PROTOCOL_INPUT_LEN + horizon
    split_rows = np.diff([*series.bounds, row_count])
    is_default = series.bounds == compute_split_bounds(row_count, GRID_SPLIT if series.grid else SENSOR_SPLIT)
    if series.is_benchmark or not is_default or split_rows.min() >= min_rows or row_count < 3 * min_rows:
        return series
    validation_rows, test_rows = np.maximum(split_rows, min(row_count // 3, min_rows + horizon // 7)).tolist()
    return series.replace_view(bounds=(row_count - test_rows - validation_rows, row_count - test_rows))


def subsample_evenly(origins: Tensor, max_count: int) -> Tensor:
    """Select at most `max_count` evenly spaced entries of `origins`, shape (window_count,)."""
    return origins[torch.linspace(0, len(origins) - 1, min(max_count, len(origins))).round().long()]


def sample_test_origins(series: Series, horizon: int) -> Tensor:
    """Select evenly spaced test origins, few enough that all their errors fit in memory."""
    count = min(_MAX_SAMPLED_WINDOWS, max(24, _MAX_SAMPLED_TARGETS // (horizon * series.values[0].size)))
    return subsample_evenly(get_split_origins(series, "test", horizon), count)


class ScaledSeries:
    """A scaled series on the device, from which batches are gathered.

    `drop_mask` (time, node) removes readings from the inputs, but not from the targets. With `follows_local_clock`,
    seasonal lags count local time instead of rows.
    """

    BYTES_PER_VALUE = 5

    def __init__(
        self,
        series: Series,
        scaler: MaskedScaler,
        device: torch.device,
        drop_mask: np.ndarray | None = None,
        follows_local_clock: bool = True,
    ) -> None:
        self.series, self.scaler, self.device, self.drop_mask = series, scaler, device, drop_mask
        self.row_count = len(series.values)
        self.cache: dict[Any, Any] = {}  # for a model's own layout of the series
        # A last padding row, all missing, stands for every row outside the series.
        shape = (self.row_count + 1, *series.values.shape[1:])
        self.observed_mask = torch.zeros(shape, dtype=torch.bool, device=device)
        start = 0
        for block in split_row_blocks(series.values):
            self.observed_mask[start : (start := start + len(block))] = torch.from_numpy(block == block)
        self.keep_mask = None
        if drop_mask is not None:
            self.keep_mask = torch.tensor(np.pad(~drop_mask, ((0, 1), (0, 0))), device=device).unsqueeze(-1)

        self.min_ages = None  # (time, node, channel): see `CleanedSeries.get_min_ages`
        if isinstance(series, CleanedSeries) and len(cells := series.shift_starts):
            self.min_ages = torch.zeros(shape, dtype=torch.uint8)
            self.min_ages.flatten(1).numpy()[cells.rows, cells.columns] = series.get_min_ages()
            self.min_ages = self.min_ages.to(device)

        self.clock_shifts = None
        timeline = series.timeline
        if follows_local_clock and (timeline.shifts or timeline.start.tz):
            shifts = timeline.get_clock_shifts(np.arange(self.row_count + MAX_HORIZON))
            self.clock_shifts = torch.tensor(shifts, device=device) if np.ptp(shifts) else None

    @cached_property
    def values(self) -> Tensor:
        """(time + 1, node, channel), 0 where missing."""
        values = torch.zeros(self.observed_mask.shape, device=self.device)
        block_size = max(1, 2**20 // values[0].numel())
        for start in range(0, self.row_count, block_size):
            block = torch.tensor(np.ascontiguousarray(self.series.values[start : start + block_size]))
            values[start : start + len(block)] = self.scaler.transform(block).nan_to_num_()
        return values

    @cached_property
    def first_reading_rows(self) -> Tensor:
        return self.observed_mask.view(torch.uint8).argmax(0).cpu()

    def get_training_split(self) -> tuple[Tensor, Tensor]:
        """Return the training split's values and observed mask, each (time, node, channel)."""
        end = self.series.bounds[0]
        return self.values[:end], self.observed_mask[:end]

    def get_indices(self, rows: Tensor) -> Tensor:
        """Map rows of the series to indices into `values`, copied to the device without synchronising."""
        indices = rows.where((rows >= 0) & (rows < self.row_count), self.row_count)
        return indices.to(self.observed_mask.device, non_blocking=True)

    def gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the observed mask at `rows` (batch, time), each (batch, time, node, channel)."""
        indices = self.get_indices(rows).flatten()
        values, observed_mask = self.values.index_select(0, indices), self.observed_mask.index_select(0, indices)
        return values.unflatten(0, rows.shape), observed_mask.unflatten(0, rows.shape)

    def gather_inputs(self, origins: Tensor, lags: Tensor, lag_anchors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Like `gather`, at `lags` before each origin, without the readings that a forecast there may not use."""
        rows = origins.unsqueeze(1) + lags
        if lag_anchors is not None:
            shifted = self.align_to_clock(rows, origins.unsqueeze(1) + lag_anchors)
            rows = shifted.where((shifted < origins.unsqueeze(1)) & (lags < -PROTOCOL_INPUT_LEN), rows)
        values, observed_mask = self.gather(rows)
        if self.keep_mask is not None:
            observed_mask &= self.keep_mask[self.get_indices(rows)]
            values *= observed_mask
        if self.min_ages is not None:
            observed_mask[:, -2:] &= self.min_ages[self.get_indices(rows[:, -2:])] < -lags[-2:, None, None]
            values[:, -2:] *= observed_mask[:, -2:]
        return values, observed_mask

    def align_to_clock(self, rows: Tensor, anchor_rows: Tensor) -> Tensor:
        """Move `rows` by the clock changes between them and `anchor_rows`, so that they keep their local distance."""
        if (shifts := self.clock_shifts) is None:
            return rows
        aligned, last = rows, len(shifts) - 1
        for _ in range(2):  # the first move may itself cross the change
            aligned = rows + shifts[anchor_rows.clamp(0, last)] - shifts[aligned.clamp(0, last)]
        return aligned


class Windows(BasicTSDataset):
    """The windows at `origins`: the rows in `lags` as inputs, and `horizon` targets. Values are scaled."""

    def __init__(
        self,
        source: ScaledSeries,
        origins: Tensor,
        lags: Tensor,
        horizon: int,
        mode: str = "inference",
        lag_anchors: Tensor | None = None,
    ) -> None:
        super().__init__(source.series.name, BasicTSMode(mode))
        self.source, self.origins, self.horizon, device = source, origins, horizon, source.device
        self.offsets = {"inputs": lags.to(device), "targets": torch.arange(horizon, device=device)}
        self.lag_anchors = None if lag_anchors is None or source.clock_shifts is None else lag_anchors.to(device)
        first, last = int(origins.min()), int(origins.max())
        self.first_row = first + int(lags.min())
        calendar = source.series.timeline.get_calendar(np.arange(self.first_row, last + horizon))
        self.calendar = torch.tensor(calendar, device=device)
        self.window_scaler = None
        if mode != "train" and source.scaler.unfitted_mask.any():
            self.window_scaler = WindowScaler(source.series, source.scaler, first, last, device)

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {key: value[0] for key, value in self.get_batch(self.origins[index].view(1)).items()}

    @property
    def data(self) -> np.ndarray:
        """The rows from the first window's protocol inputs to the last target, in original units."""
        return self.source.series.values[self.origins[0] - PROTOCOL_INPUT_LEN : self.origins[-1] + self.horizon]

    def with_origins(self, origins: Tensor) -> "Windows":
        """Return the same model's windows at other `origins`."""
        return Windows(self.source, origins, self.offsets["inputs"], self.horizon, "inference", self.lag_anchors)

    def get_origins_with_targets(self) -> Tensor:
        """Return the origins whose first target some sensor observed, or all origins if there are none."""
        has_target = self.source.observed_mask[self.origins[0] : self.origins[-1] + 1].flatten(1).any(1).cpu()
        has_target = has_target[self.origins - self.origins[0]]
        return self.origins[has_target] if has_target.any() else self.origins

    def get_batch(self, origins: Tensor) -> dict[str, Any]:
        """Return the inputs and targets under BasicTS's keys, with their masks and timestamps."""
        origins, lags = origins.to(self.calendar.device, non_blocking=True), self.offsets["inputs"]
        rows = {key: origins.unsqueeze(1) + offsets for key, offsets in self.offsets.items()}
        batch = {f"{key}_timestamps": self.calendar[rows[key] - self.first_row] for key in rows}
        batch["inputs"], batch["inputs_mask"] = self.source.gather_inputs(origins, lags, self.lag_anchors)
        batch["targets"], batch["targets_mask"] = self.source.gather(rows["targets"])
        if self.window_scaler is not None:
            self.window_scaler.normalise(batch, origins, lags)
        return batch

    def get_targets(self, origins: Tensor) -> Tensor:
        """Return the targets (batch, horizon, node, channel) in original units, NaN where missing.

        In a cleaned series, a sensor has no targets until it has had a reading: nothing would support a forecast.
        """
        series = self.source.series
        rows = origins.unsqueeze(1) + torch.arange(self.horizon)
        targets = torch.from_numpy(series.values[rows.clamp(max=len(series.values) - 1).numpy()])
        targets[rows >= len(series.values)] = torch.nan
        if isinstance(series, CleanedSeries):
            targets.masked_fill_(origins[:, None, None, None] <= self.source.first_reading_rows, torch.nan)
        return targets
