"""Each series' training readings, summed by time of week."""

import torch
from torch import Tensor, nn

from basicts_ext.models.base import ModelConfig
from basicts_ext.models.layers import compute_calendar_indices

_MAX_SLOTS_PER_DAY = 1440  # shorter steps share their minute's mean


class WeeklyTable(nn.Module):
    totals: Tensor  # (sum or count, weekday, slot, node, channel)
    pooling: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.slot_count = min(config.slots_per_day, _MAX_SLOTS_PER_DAY)
        self.register_buffer("totals", torch.zeros(2, 7, self.slot_count, config.num_features, config.num_channels))
        is_weekend = torch.arange(7) >= 5
        self.register_buffer("pooling", (is_weekend == is_weekend[:, None]).float(), persistent=False)
        self.holds_training_rows = False

    def fit(self, values: Tensor, observed_mask: Tensor, calendar: Tensor) -> None:
        """Sum (time, node, channel) by its `calendar` (time, 2), unless the table already rests on more readings."""
        self.holds_training_rows = bool(observed_mask.sum() >= self.totals[1].sum(dtype=torch.float64))
        if self.holds_training_rows:
            slot_indices, day_indices = compute_calendar_indices(calendar, self.slot_count)
            for total, tensor in zip(self.totals, (values * observed_mask, observed_mask.float()), strict=True):
                total.zero_().index_put_((day_indices, slot_indices), tensor, accumulate=True)

    def forward(self, calendar: Tensor, own_totals: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the means at `calendar` (batch, time, 2) on that weekday, and on all workdays or weekend days.

        Each is (batch, time, node, channel). One without readings is replaced by the next wider mean, or else by 0.
        `own_totals` (2, batch, time, node, channel) is a training window's readings and their mask. They are
        subtracted, so that no target is among its own inputs.
        """
        slot_indices, day_indices = compute_calendar_indices(calendar, self.slot_count)
        by_day = self.totals[:, :, slot_indices]
        levels = [
            by_day.sum(1),
            (by_day * self.pooling[:, day_indices][..., None, None]).sum(1),
            self.totals[:, day_indices, slot_indices],
        ]
        means = [torch.zeros_like(levels[0][0])]
        for totals in levels:
            sums, counts = totals - own_totals if own_totals is not None and self.holds_training_rows else totals
            means.append((sums / counts.clamp(min=1)).where(counts > 0, means[-1]))
        return means[-1], means[-2]
