"""A z-score scaler that leaves missing values out."""

from typing import Self

import numpy as np
import torch
from basicts.scaler import ZScoreScaler
from torch import Tensor

from basicts_ext.data.series import split_row_blocks

_MIN_RELATIVE_STD = 0.01  # of the mean: a sensor that hardly moved in training may move later
_OUTSIZED_GAP = 30  # sensors that are this many times larger than the next smaller one are not pooled with the rest


class MaskedScaler(ZScoreScaler):
    """`stats` holds `mean`, `std`, `unit` and `is_fitted`, each (node, channel).

    With `norm_each_channel` (BasicTS calls a sensor a channel) each sensor has its own mean and deviation; without,
    the sensors share them. `unit` is `std` over the pooled deviation: it makes a scaled error proportional to the error
    in original units. An outsized sensor has its own statistics and a `unit` of 1, so that it cannot dominate a loss.
    A sensor with too few or constant readings is not `is_fitted`, and each window scales it by its recent readings.
    """

    stats: dict[str, Tensor]

    def __init__(self, norm_each_channel: bool = True, rescale: bool = True, stats: dict | None = None) -> None:
        super().__init__(norm_each_channel, rescale, stats)

    @classmethod
    def make_identity(cls) -> Self:
        """Return a scaler that changes nothing, for any number of sensors."""
        ones = torch.ones(1, 1, dtype=torch.float64)
        return cls(stats={"mean": 0 * ones, "std": ones, "unit": ones})

    def fit(self, data: np.ndarray, min_count: int = 1) -> None:
        """Fit to (time, node[, channel]), where NaN is missing. Fitted sensors keep their statistics."""
        if self.stats and not self.unfitted_mask.any():
            return
        blocks = split_row_blocks(data)
        count = sum((~np.isnan(block)).sum(0) for block in blocks)
        mean = sum(np.nansum(block, 0, dtype=np.float64) for block in blocks) / np.maximum(count, 1)
        squares = sum(np.nansum((block - mean) ** 2, 0) for block in blocks)
        resolution = _compute_resolution(blocks)
        std = np.fmax(np.sqrt(squares / np.maximum(count, 1)), np.fmax(resolution, _MIN_RELATIVE_STD * abs(mean)))
        std = np.where(std > 0, std, 1.0)

        is_pooled = ~_find_outsized(np.where((count > 0) & ((mean != 0) | (squares > 0)), np.hypot(mean, std), np.nan))
        pooled_count = np.maximum(np.sum(count * is_pooled, 0), 1)
        pooled_mean = np.sum(count * mean * is_pooled, 0) / pooled_count
        pooled_std = np.sqrt(np.sum((squares + count * (mean - pooled_mean) ** 2) * is_pooled, 0) / pooled_count)
        pooled_std = np.fmax(pooled_std, _MIN_RELATIVE_STD * abs(pooled_mean))
        pooled_std = np.where(pooled_std > 0, pooled_std, 1.0)

        has_own_stats = np.greater(count, 0) & (self.norm_each_channel | ~is_pooled)
        mean, std = np.where(has_own_stats, mean, pooled_mean), np.where(has_own_stats, std, pooled_std)
        stats = {"mean": mean, "std": std, "unit": np.where(is_pooled, std / pooled_std, 1.0)}
        stats["is_fitted"] = (count >= min_count) & ~np.isnan(resolution)
        fitted = {name: torch.tensor(values) for name, values in stats.items()}
        if self.stats:
            fitted = {name: values.where(self.unfitted_mask, self.stats[name]) for name, values in fitted.items()}
        self.stats = fitted

    @property
    def unfitted_mask(self) -> Tensor:
        """A scaler from format version 1 has no `is_fitted`, and uses pooled statistics for such sensors."""
        return ~self.stats.get("is_fitted", torch.ones_like(self.stats["mean"], dtype=torch.bool))

    def get_error_weights(self) -> Tensor:
        """Return (node, channel): 1, or less for an outsized sensor, so that it cannot dominate a validation error."""
        loss_scale = self.stats["std"] / self.stats["unit"]
        return (loss_scale.amin(0) / loss_scale).float()

    def transform(self, input_data: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().transform(input_data, mask).float()

    def inverse_transform(self, input_data: Tensor, mask: Tensor | None = None) -> Tensor:
        """Convert (batch, time, node, channel[, sample or level]) to original units where `mask` holds."""
        mean, std = (self.stats[key].to(input_data.device, torch.float32) for key in ("mean", "std"))
        if input_data.dim() == 5:
            mean, std = mean.unsqueeze(-1), std.unsqueeze(-1)
        values = torch.addcmul(mean, input_data, std)
        return values if mask is None else values.where(mask, input_data)


def _compute_resolution(blocks: list[np.ndarray]) -> np.ndarray:
    """Return the smaller of the gaps between the two lowest and the two highest values: 1 for sparse counts.

    It is NaN for a constant series. As a floor for the deviation, it keeps one count from being scaled to dozens.
    """
    low, high = np.fmin.reduce([np.fmin.reduce(b) for b in blocks]), np.fmax.reduce([np.fmax.reduce(b) for b in blocks])
    second_low = np.fmin.reduce([np.fmin.reduce(np.where(block > low, block, np.nan)) for block in blocks])
    second_high = np.fmax.reduce([np.fmax.reduce(np.where(block < high, block, np.nan)) for block in blocks])
    return np.minimum(second_low - low, high - second_high)


def _find_outsized(sizes: np.ndarray) -> np.ndarray:
    """Mark the sensors (node[, channel]) above the first gap of `_OUTSIZED_GAP` in the larger half of `sizes`."""
    ordered = np.sort(sizes, axis=0)
    ranks = np.arange(1, len(sizes)).reshape(-1, *[1] * (sizes.ndim - 1))
    is_gap = (ordered[1:] > _OUTSIZED_GAP * ordered[:-1]) & (2 * ranks >= np.isfinite(sizes).sum(0))
    return sizes >= np.where(is_gap, ordered[1:], np.inf).min(axis=0, initial=np.inf)
