"""STOTPlus: STOT's encoder and the seasonal look-back, with a small predictor that is linear in the sensor count."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from basicts_ext.models.base import Window
from basicts_ext.models.layers import (
    GatedMLP,
    SensorMixer,
    SensorTimeEmbedding,
    compute_patch_means,
    fill_gaps,
    flatten_time,
    get_compute_dtype,
    make_small_init_linear,
    unflatten_time,
)
from basicts_ext.models.seasonal import SeasonalConfig, SeasonalLookback
from basicts_ext.models.stot.config import EncoderConfig
from basicts_ext.models.stot.pretraining import MaskedEncoderModel
from basicts_ext.utils.fields import setting

_MISSING_FLAG_STEPS = 6  # the predictor also gets missing-value flags for this many of the latest steps
_LEVEL_STEPS = 3  # the level is the mean of this many of the latest steps

DEFAULTS = {"hide_share": 0.125, "relative_weight": 0.2, "pretrain_steps": 500}


@dataclass
class STOTPlusConfig(EncoderConfig, SeasonalConfig):
    encoder_width: int = setting(32, 4)
    encoder_layers: int = setting(1, 1)
    encoder_heads: int = setting(2, 1)
    states: Literal["last", "first_and_last"] = "last"

    recent_len: int = setting(24, _MISSING_FLAG_STEPS)
    width: int = setting(128, 1)
    inner_width: int = setting(192, 1)
    layers: int = setting(3, 1)
    hubs: int = setting(16, 1)
    dropout: float = setting(0.2, 0, 0.9)
    jitter: float = setting(0.1, 0, 0.2)  # std of the random shift and log-scale of each series in training
    members: int = setting(1, 1, 64)  # predictors that share the encoder, and whose forecasts are averaged


class EnsembleMember(nn.Module):
    def __init__(self, config: STOTPlusConfig, feature_count: int) -> None:
        super().__init__()
        self.project = nn.Linear(feature_count, config.width)
        # `identities` are the sensor and calendar embeddings.
        self.identities = SensorTimeEmbedding(config.num_features, config.steps_per_day, config.width)
        self.blocks = nn.Sequential()
        for _ in range(config.layers):
            self.blocks.extend(
                [
                    GatedMLP(config.width, config.inner_width, config.dropout),
                    SensorMixer(config.num_features, config.hubs, config.width, config.dropout),
                ]
            )
        self.output = make_small_init_linear(config.width, config.output_len * config.num_channels)

    def forward(self, features: Tensor, calendar: Tensor) -> Tensor:
        return self.output(self.blocks(self.project(features) + self.identities(calendar))).float()


class STOTPlus(MaskedEncoderModel):
    def __init__(self, config: STOTPlusConfig) -> None:
        super().__init__(config)
        self.seasonal = SeasonalLookback(config)
        self.lags = self.seasonal.join(torch.arange(-max(config.input_len, config.recent_len), 0))
        self.lag_anchors = self.seasonal.get_lag_anchors(self.lags)
        self.patch_count = config.input_len // config.patch_len
        step_count = config.recent_len + _MISSING_FLAG_STEPS + self.patch_count + self.seasonal.steps
        self.feature_count = step_count * config.num_channels + self.state_width
        self.members = nn.ModuleList(EnsembleMember(config, self.feature_count) for _ in range(config.members))
        self.active_member_index: int | None = None  # while set, only this member forecasts

    def set_member_count(self, member_count: int) -> None:
        """Append untrained members, or remove the last ones, until there are `member_count`."""
        del self.members[member_count:]
        while len(self.members) < member_count:
            self.members.append(EnsembleMember(self.config, self.feature_count).to(self.lags.device))
        self.config.members = member_count

    def forecast(self, window: Window) -> dict[str, Tensor]:
        readings, level, missing_flags = self.build_features(window)
        scale = None
        if self.training and self.config.jitter:
            shift, scale = self.config.jitter * torch.randn(2, *readings.shape[:2], 1, device=readings.device)
            scale = scale.exp()
            readings = torch.addcmul(shift.to(readings.dtype), readings, scale.to(readings.dtype))
        parts = (readings, missing_flags, self.get_states(window))
        features = torch.cat([part.to(readings.dtype) for part in parts if part is not None], -1)
        members = self.members if self.active_member_index is None else [self.members[self.active_member_index]]
        delta = torch.stack([member(features, window.calendar) for member in members]).mean(0)
        return {"prediction": level + unflatten_time(delta if scale is None else delta / scale, level.shape[-1])}

    def build_features(self, window: Window) -> tuple[Tensor, Tensor, Tensor]:
        """Return the readings (batch, node, feature), the latest level and the missing-value flags.

        The members forecast the difference from the level (batch, 1, node, channel). The flags are (batch, node, flag).
        """
        config, dtype = self.config, get_compute_dtype(window.values)
        observed_mask = window.observed[:, -config.recent_len :].float()
        recent = fill_gaps(window.values[:, -config.recent_len :], observed_mask)
        parts = [
            recent,
            compute_patch_means(window.values, window.observed, self.patch_count, config.patch_len),
            *([self.seasonal(window)] if self.seasonal.steps else []),
        ]
        readings = flatten_time(torch.cat([part.to(dtype) for part in parts], 1))
        level = recent[:, -_LEVEL_STEPS:].mean(1, keepdim=True)
        return readings, level, flatten_time(1 - observed_mask[:, -_MISSING_FLAG_STEPS:])
