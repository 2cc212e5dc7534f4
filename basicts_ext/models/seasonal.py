"""The seasonal look-back: the readings at the forecast's own hours on earlier days and weeks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from basicts_ext.models.base import ModelConfig, Window
from basicts_ext.models.layers import fill_gaps, get_compute_dtype
from basicts_ext.utils.fields import setting

_STEPS_BEFORE = 12


@dataclass
class SeasonalConfig(ModelConfig):
    days: int = setting(7, 0, 366)  # each of these earlier days is read on its own
    weeks: int = setting(4, 0, 104)  # the same weekday of these earlier weeks is read as one mean
    day_dropout: float = setting(0.1, 0, 0.9)


class SeasonalLookback(nn.Module):
    """Each earlier day gives the 12 steps before the origin's time of day and the horizon's steps after it.

    Only readings before the origin count: with a horizon longer than a day, "the same time yesterday" is a target.
    """

    offsets: Tensor
    rows: Tensor

    def __init__(self, config: SeasonalConfig) -> None:
        super().__init__()
        self.config = config
        days = [*range(1, config.days + 1), *range(7, 7 * config.weeks + 1, 7)]
        shifts = torch.tensor([math.floor(day * config.steps_per_day + 0.5) for day in days], dtype=torch.long)
        offsets = torch.arange(-_STEPS_BEFORE, config.output_len) - shifts.unsqueeze(1)
        self.steps = (config.days + bool(config.weeks)) * offsets.shape[1]
        self.register_buffer("offsets", offsets, persistent=False)
        self.register_buffer("rows", torch.zeros_like(offsets), persistent=False)

    def join(self, lags: Tensor) -> Tensor:
        """Return a model's own `lags` merged with the seasonal ones. Its windows must hold exactly those."""
        lags = torch.cat([lags, self.offsets[self.offsets < 0]]).unique()
        self.rows = torch.searchsorted(lags, self.offsets.clamp(max=-1))
        return lags

    def get_lag_anchors(self, lags: Tensor) -> Tensor | None:
        """Return `Architecture.lag_anchors` for the result of `join`."""
        phase = lags % max(1, round(self.config.steps_per_day))
        return phase.where(phase < self.config.output_len, 0) if self.steps else None

    def forward(self, window: Window) -> Tensor:
        """Return (batch, steps, node, channel), with gaps filled; 0 where a whole day is missing."""
        dtype, days = get_compute_dtype(window.values), self.config.days
        values, observed_mask = (
            tensor.index_select(1, self.rows.flatten()).unflatten(1, self.rows.shape).to(dtype)
            for tensor in (window.values, window.observed.view(torch.uint8))
        )
        if self.config.output_len > self.config.steps_per_day - 1:
            is_past = (self.offsets < 0)[:, :, None, None]
            values, observed_mask = values * is_past, observed_mask * is_past
        if self.training and self.config.day_dropout:
            keep_mask = torch.rand(len(values), len(self.rows), 1, values.shape[3], 1, device=values.device)
            keep_mask = (keep_mask > self.config.day_dropout).to(dtype)
            values, observed_mask = values * keep_mask, observed_mask * keep_mask
        if self.config.weeks:
            count = observed_mask[:, days:].sum(1, keepdim=True)
            values = torch.cat([values[:, :days], values[:, days:].sum(1, keepdim=True) / count.clamp(min=1)], 1)
            observed_mask = torch.cat([observed_mask[:, :days], count.clamp(max=1)], 1)
        return fill_gaps(values, observed_mask).flatten(1, 2)
