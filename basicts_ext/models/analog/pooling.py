"""Scales each window by its recent history, and pools its analogs by learned similarity."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.analog.bank import HOLIDAY, HOLIDAY_PROXIMITY, TIME_OF_DAY, AnalogInputs
from basicts_ext.models.analog.config import BLOCK_LEN, RECENT_LEN

_MAX_Z_SCORE = 12.0
_MIN_SCALE_STEPS = 56
_SIMILARITY_FEATURES, _SIMILARITY_WIDTH = 24, 31  # too narrow for Muon, so AdamW trains it
_DETAIL_GAIN = 3  # differences between profiles are far smaller than the profiles
_SCALE_JITTER = 0.15
_DAY_TYPE_COUNT = HOLIDAY + 1


@dataclass
class PooledWindow:
    """All but `loc` and `scale` are scaled: (reading - loc) / scale. Leading axes are (batch, series)."""

    loc: Tensor  # (..., 1)
    scale: Tensor  # (..., 1); 0 if every input is 0 or missing
    features: Tensor  # (..., feature)
    weights: Tensor  # (..., head, analog)
    profiles: Tensor  # (..., head, BLOCK_LEN), at the targets
    deviation: Tensor  # (..., BLOCK_LEN): the analogs' mean absolute deviation from the first profile
    residual: Tensor  # (..., 1): the latest readings minus the mean profile
    zero_level: Tensor  # (..., 1): the scaled value of a reading of 0
    is_active: Tensor  # (..., 1): whether the context has a reading, and the series varies


def _divide(total: Tensor, count: Tensor) -> Tensor:
    return total / count.clamp(min=1)


def _compress(distance: Tensor) -> Tensor:
    return (distance + 0.03).log() / 2 + 0.7


def _build_day_type_table() -> Tensor:
    """Log weights (today's type, the analog's): workdays, Saturdays and Sundays or holidays start as three groups."""
    groups = torch.tensor([0, 0, 0, 0, 0, 1, 2, 2])
    return -2.0 * (groups != groups[:, None]) + 0.5 * torch.eye(_DAY_TYPE_COUNT)


class AnalogPooling(nn.Module):
    day_type_table: Tensor
    spans: Tensor

    def __init__(self, head_count: int, analog_dropout: float) -> None:
        super().__init__()
        self.analog_dropout = analog_dropout
        self.feature_count = (8 + 2 * head_count) * BLOCK_LEN + 2 * head_count + 3 * _DAY_TYPE_COUNT + 20
        self.similarity = nn.Sequential(
            nn.Linear(_SIMILARITY_FEATURES, _SIMILARITY_WIDTH), nn.SiLU(), nn.Linear(_SIMILARITY_WIDTH, head_count)
        )
        self.day_type_offsets = nn.Parameter(torch.zeros(_DAY_TYPE_COUNT, _DAY_TYPE_COUNT))
        self.register_buffer("day_type_table", _build_day_type_table(), persistent=False)
        # Averages the context over all of its steps, and over the last 4.
        spans = torch.stack([torch.ones(BLOCK_LEN), torch.arange(BLOCK_LEN) >= BLOCK_LEN - 4], 1)
        self.register_buffer("spans", spans, persistent=False)

    def forward(self, inputs: AnalogInputs) -> PooledWindow:
        """Call it outside autocast: readings are in original units until they are pooled."""
        own_types = F.one_hot(inputs.day_types[:, :, 0], _DAY_TYPE_COUNT).float()
        by_type = (own_types @ (self.day_type_table + 4 * self.day_type_offsets)).exp()
        type_weights = by_type.mT.gather(2, inputs.day_types[:, :, 1:])  # (batch, series, analog, span)
        with torch.no_grad():
            observed = (inputs.analogs == inputs.analogs).float()
            if self.training and self.analog_dropout:
                observed *= torch.rand_like(observed[..., :1]) > self.analog_dropout
            analogs = inputs.analogs.nan_to_num().mul_(observed)
            loc, scale, similarity_features = self._compare(inputs, analogs, observed)
            inverse_scale = (1 / scale).where(scale > 0, 0)
            recent = ((inputs.recent - loc) * inverse_scale).clamp_(-_MAX_Z_SCORE, _MAX_Z_SCORE)
            context = recent[..., -BLOCK_LEN:]
            context_mask = context == context
            long_means = recent.unflatten(-1, (BLOCK_LEN, -1)).nanmean(-1).nan_to_num_()
            trailing = (inputs.trailing_means[:, :, :1] - inputs.trailing_means[:, :, 1:]) * inverse_scale.unsqueeze(-1)
            trailing = trailing.nan_to_num_().clamp_(-3, 3)

        type_means = type_weights.unflatten(-1, (2, -1)).mean(-1).log().expand(*analogs.shape[:3], -1)
        logits = self.similarity(torch.cat([similarity_features, type_means / 2], -1))
        has_readings = similarity_features[..., :1] + similarity_features[..., 1:2] > 0
        weights = (12 * (logits / 4).tanh()).masked_fill(~has_readings, -50).mT.softmax(-1)
        step_weights = observed * type_weights
        totals, counts = weights @ (analogs * type_weights), weights @ step_weights
        is_pooled = counts > 1e-12
        profiles = ((totals / counts.clamp(min=1e-12) - loc.unsqueeze(-1)) * inverse_scale.unsqueeze(-1)).clamp(
            -_MAX_Z_SCORE, _MAX_Z_SCORE
        )
        profiles = profiles.where(is_pooled, long_means[..., -1:, None])
        with torch.no_grad():
            first_profile = totals[:, :, :1, BLOCK_LEN:] / counts[:, :, :1, BLOCK_LEN:].clamp(min=1e-12)
            spread = (analogs[..., BLOCK_LEN:] - first_profile).abs_().mul_(step_weights[..., BLOCK_LEN:])
            deviation = (weights[:, :, :1] @ spread)[:, :, 0] / counts[:, :, 0, BLOCK_LEN:].clamp(min=1e-12)
            deviation = (deviation * inverse_scale).clamp_(max=4)

        mean_profile = profiles.mean(2)
        residuals = (context.nan_to_num() - mean_profile[..., :BLOCK_LEN]) * context_mask
        recency = (0.7 * (self.spans[:, 0].cumsum(0) - BLOCK_LEN)).exp() * context_mask
        residual = (residuals * recency).sum(-1, keepdim=True) / (recency.sum(-1, keepdim=True) + 1e-4)
        residuals = residuals.where(context_mask, residual)
        zero_level = (-loc * inverse_scale).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        changes = context.diff().abs().nanmean(-1, keepdim=True).nan_to_num()
        statistics = [
            _compress(
                torch.cat([residuals.abs().mean(-1, keepdim=True), deviation.mean(-1, keepdim=True), changes], -1)
            ),
            zero_level.asinh(),
            (inputs.recent == 0).float().mean(-1, keepdim=True),
            (recent == recent).float().mean(-1, keepdim=True),
            similarity_features[..., 1].mean(-1, keepdim=True),
            _DETAIL_GAIN * residual,
        ]
        parts = [
            mean_profile[..., :BLOCK_LEN] + residuals,
            _DETAIL_GAIN * residuals,
            (~context_mask).float(),
            long_means,
            mean_profile,
            _DETAIL_GAIN * (profiles[:, :, 1:] - profiles[:, :, :1]).flatten(2),
            _DETAIL_GAIN * deviation,
            counts[:, :, 0, BLOCK_LEN:].clamp(1e-2, 1e2).log() / 2,
            _DETAIL_GAIN * (weights @ trailing).flatten(2),
            *statistics,
            self._encode_calendar(inputs, own_types).expand(*context.shape[:2], -1),
        ]
        is_active = context_mask.any(-1, keepdim=True) & (scale > 0)
        features, profiles = torch.cat(parts, -1), profiles[..., BLOCK_LEN:]
        return PooledWindow(loc, scale, features, weights, profiles, deviation, residual, zero_level, is_active)

    def _compare(self, inputs: AnalogInputs, analogs: Tensor, observed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the window's `loc` and `scale`, and each analog's features (batch, series, analog, feature)."""
        selection, context = inputs.selection, inputs.recent[..., -BLOCK_LEN:].unsqueeze(2)
        shared = observed[..., :BLOCK_LEN] * (context == context)
        differences = (analogs[..., :BLOCK_LEN] - context.nan_to_num()).mul_(shared)
        shared_counts = shared @ self.spans
        bias, distance = (
            _divide(each, shared_counts) for each in (differences @ self.spans, differences.abs_() @ self.spans)
        )
        targets, target_mask = analogs[..., BLOCK_LEN:], observed[..., BLOCK_LEN:]
        step_counts, target_counts = target_mask.sum(2, keepdim=True), target_mask.sum(-1, keepdim=True)
        mean_targets = _divide(targets.sum(2, keepdim=True), step_counts)
        target_distance = _divide(
            (targets - mean_targets).abs_().mul_(target_mask).sum(-1, keepdim=True), target_counts
        )

        scale_steps = (7 * selection.steps_per_day).clamp(min=_MIN_SCALE_STEPS).unsqueeze(-1)
        is_recent = torch.arange(RECENT_LEN, 0, -1, device=analogs.device) <= scale_steps
        recent = inputs.recent.where(is_recent, torch.nan)
        mean_targets = mean_targets.where(step_counts > 0, torch.nan)[:, :, 0]
        loc = recent.nanmean(-1, keepdim=True)
        loc = loc.where(loc == loc, mean_targets.nanmean(-1, keepdim=True)).nan_to_num_()
        recent_std, profile_std = (
            (each - loc).square_().nanmean(-1, keepdim=True).nan_to_num_().sqrt_() for each in (recent, mean_targets)
        )
        mean_distance = _divide(target_distance.sum(2), (target_counts > 0).sum(2))
        scale = recent_std.maximum(0.5 * (profile_std + mean_distance)).maximum(0.01 * loc.abs())
        if self.training:
            scale = scale * (_SCALE_JITTER * torch.randn_like(scale)).exp()

        inverse_scale = (1 / scale).where(scale > 0, 0).unsqueeze(-1)
        trailing = (inputs.trailing_means[:, :, :1] - inputs.trailing_means[:, :, 1:]).nan_to_num_()
        is_comparable = shared_counts > 0
        distances = (
            torch.cat([distance, bias.abs(), trailing.abs(), target_distance], -1)
            .mul_(inverse_scale)
            .clamp_(max=_MAX_Z_SCORE)
        )
        overall = distances[..., :1].where(is_comparable[..., :1], _MAX_Z_SCORE)
        typical = _divide(distances[..., :1].sum(2, keepdim=True), is_comparable[..., :1].sum(2, keepdim=True))
        ages = inputs.ages.unsqueeze(-1)
        position = [
            ages.clamp(min=1).log() / 2 - 1,
            (ages % 7 == 0).float(),
            (ages == 1).float(),
            (ages > 300).float(),
            (selection.steps_per_day.log() / 2 - 2)[..., None, None],
            (selection.leads / selection.steps_per_day).log1p()[..., None, None],
        ]
        features = [
            shared_counts[..., :1] / BLOCK_LEN,
            target_counts / BLOCK_LEN,
            shared_counts[..., 1:] / 4,
            _compress(distances),
            (overall < 0.02 * typical).float(),  # a copy of an earlier day, as agencies use to fill gaps
            _compress(overall) - _compress(overall.amin(2, keepdim=True)),
            _compress(typical),
            (bias[..., :1] * inverse_scale).clamp_(-2, 2),
            (trailing[..., 1:] * inverse_scale).clamp_(-2, 2),
            _compress(mean_distance.unsqueeze(-1) * inverse_scale),
            *position,
        ]
        return loc, scale, torch.cat([each.expand(*analogs.shape[:3], -1) for each in features], -1)

    @staticmethod
    def _encode_calendar(inputs: AnalogInputs, own_types: Tensor) -> Tensor:
        """`own_types` is one-hot: (batch, series, span, day type)."""
        selection, calendar, target_types = inputs.selection, inputs.calendar, own_types[:, :, BLOCK_LEN:]
        angles = 2 * torch.pi * calendar[..., TIME_OF_DAY, None] * torch.arange(1, 3, device=calendar.device)
        lengths = [
            selection.steps_per_day.log() / 2 - 2,
            (selection.steps_per_day <= 1).float(),
            (selection.leads / BLOCK_LEN).log1p(),
            (selection.leads / selection.steps_per_day).log1p(),
        ]
        parts = [
            target_types[..., 5] + target_types[..., 6],
            target_types[..., HOLIDAY],
            own_types[:, :, 0],
            target_types[:, :, 0],
            target_types[:, :, -1],
            calendar[..., HOLIDAY_PROXIMITY],
            angles.sin(),
            angles.cos(),
            *(each.unsqueeze(-1).expand(*calendar.shape[:2], 1) for each in lengths),
        ]
        return torch.cat(parts, -1)
