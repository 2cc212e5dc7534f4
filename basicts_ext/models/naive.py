"""The baselines without parameters."""

import math

import torch
from torch import Tensor

from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.layers import forward_fill


class LastValue(Architecture):
    """The latest observed reading of the look-back, else 0: the sensor's training mean, once unscaled."""

    def forecast(self, window: Window) -> dict[str, Tensor]:
        recent = slice(-self.config.input_len, None)
        latest = forward_fill(window.values[:, recent], window.observed[:, recent])[:, -1:]
        return {"prediction": latest.expand(-1, self.config.output_len, -1, -1)}


class SeasonalNaive(LastValue):
    """The same time in the latest week before the origin; where that is missing, `LastValue`."""

    week_count = 1
    rows: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        week_steps = max(1, math.floor(7 * config.steps_per_day + 0.5))
        seasonal_lags = (
            torch.arange(config.output_len) % week_steps - week_steps * torch.arange(1, self.week_count + 1)[:, None]
        )
        self.lags = torch.cat([seasonal_lags.flatten(), self.lags]).unique()
        self.lag_anchors = (self.lags % week_steps).where(self.lags % week_steps < config.output_len, 0)
        self.register_buffer("rows", torch.searchsorted(self.lags, seasonal_lags), persistent=False)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        total, count = window.values[:, self.rows].sum(1), window.observed[:, self.rows].sum(1)
        return {"prediction": (total / count.clamp(min=1)).where(count > 0, super().forecast(window)["prediction"])}


class WeeklyProfile(SeasonalNaive):
    """The mean of the same time in the latest four weeks; where all are missing, `LastValue`."""

    week_count = 4


BASELINES = {model.__name__: model for model in (LastValue, SeasonalNaive, WeeklyProfile)}
