"""Scales the sensors that the scaler could not fit, such as late ones, by their readings before each origin."""

import numpy as np
import torch
from torch import Tensor

from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.series import Series

HISTORY_DAYS = 28
_MIN_HISTORY_STEPS = 56
_MIN_RELATIVE_STD = 0.1  # of the mean, as a sensor's first readings may vary little
_CELLS_PER_CHUNK = 2**22


class WindowScaler:
    """Holds each such series' trailing mean and deviation, in the scaler's units, at the origins `first` to `last`.

    Zeros before a series' first other reading are taken as the time before its installation.
    """

    def __init__(self, series: Series, scaler: MaskedScaler, first: int, last: int, device: torch.device) -> None:
        columns = np.flatnonzero(scaler.unfitted_mask)
        history_steps = max(_MIN_HISTORY_STEPS, round(HISTORY_DAYS * series.timeline.steps_per_day))
        start = max(0, first - history_steps)
        values, ends = series.values[start:last].reshape(last - start, -1), np.arange(first, last + 1) - start
        chunks = np.array_split(columns, 1 + len(columns) * len(values) // _CELLS_PER_CHUNK)
        parts = [_compute_trailing_stats(values[:, chunk], ends, history_steps) for chunk in chunks]
        mean, std, first_rows = (torch.tensor(np.concatenate(part, -1)) for part in zip(*parts, strict=True))
        scaler_mean, scaler_std = (scaler.stats[key].flatten()[torch.from_numpy(columns)] for key in ("mean", "std"))
        self.loc, self.scale = (
            ((mean - scaler_mean) / scaler_std).float().to(device),
            (std / scaler_std).float().to(device),
        )
        self.first_origin, self.columns, self.first_rows = (
            first,
            torch.tensor(columns).to(device),
            (start + first_rows).to(device),
        )

    def normalise(self, batch: dict[str, Tensor], origins: Tensor, lags: Tensor) -> None:
        """Rescale the inputs in place, and add `window_loc` and `window_scale`, each (batch, 1, node, channel)."""
        values, observed_mask = batch["inputs"].flatten(2), batch["inputs_mask"].flatten(2)
        loc, scale = torch.zeros_like(values[:, :1]), torch.ones_like(values[:, :1])
        loc[:, 0, self.columns], scale[:, 0, self.columns] = (
            self.loc[origins - self.first_origin],
            self.scale[origins - self.first_origin],
        )
        origins = origins[:, None, None]
        observed_mask[..., self.columns] &= (origins + lags[:, None] >= self.first_rows) | (origins <= self.first_rows)
        rescaled = ((values[..., self.columns] - loc[..., self.columns]) / scale[..., self.columns]).nan_to_num(0, 0, 0)
        values[..., self.columns] = rescaled * observed_mask[..., self.columns]
        batch["window_loc"], batch["window_scale"] = (each.view_as(batch["inputs"][:, :1]) for each in (loc, scale))


def _compute_trailing_stats(values: np.ndarray, ends: np.ndarray, history_steps: int) -> tuple[np.ndarray, ...]:
    """Return the mean and deviation (end, series) of (time, series) before `ends`, and each first nonzero row."""
    has_started = np.logical_or.accumulate(np.abs(values) > 0)
    observed_mask = has_started & ~np.isnan(values)
    values = np.where(observed_mask, values, 0).astype(np.float64)
    totals = np.pad(np.cumsum([observed_mask, values, values**2], axis=1), ((0, 0), (1, 0), (0, 0)))
    count, total, squares = totals[:, ends] - totals[:, np.maximum(ends - history_steps, 0)]
    mean = total / np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
    return mean, np.maximum(std, _MIN_RELATIVE_STD * np.abs(mean)), (~has_started).sum(axis=0)
