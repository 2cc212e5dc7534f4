"""Intervals fitted on validation windows. Values are scaled, and shaped (window, horizon, node, channel)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from basicts_ext.evaluation.metrics import INTERVALS, LEVELS, compute_sample_quantiles

_TABLE_LEVELS = np.concatenate([[0.001, 0.005], np.arange(1, 100) / 100, [0.995, 0.999]])
_INTERVAL_LEVELS = LEVELS[[end for ends in INTERVALS.values() for end in ends]]
_EPSILON = 1e-6
_MAX_QUANTILE_TARGETS = 100_000
_FACTOR_RANGE = (0.6, 1.6)
_UNSEEN_SENSOR_FACTOR = 2.5  # a sensor with no validation target is assumed to be harder than the hardest with one
# Attribute of `ResidualCalibrator` -> key in a model file.
_RESIDUAL_KEYS = {name: name for name in ("by_sensor", "knots", "by_level", "table")} | {
    "missing_input_scale": "when_silent"
}


@dataclass
class ResidualCalibrator:
    """Quantiles for a point forecast: its errors' quantiles by step, scaled by sensor and by the forecast's level."""

    by_sensor: Tensor  # (node, channel)
    knots: Tensor  # (bin,): scaled forecasts, rising
    by_level: Tensor  # (bin,)
    table: Tensor  # (horizon, level)
    missing_input_scale: Tensor  # (horizon,): how much larger the errors of a sensor with no recent reading are

    def state_dict(self) -> dict[str, Tensor]:
        return {key: getattr(self, name) for name, key in _RESIDUAL_KEYS.items()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> Self:
        return cls(**{name: state[key] for name, key in _RESIDUAL_KEYS.items()})

    @classmethod
    def fit(cls, point: Tensor, targets: Tensor) -> Self:
        """`targets` is NaN where missing."""
        error = targets - point
        target_mask = ~error.isnan()
        size = error.abs()
        # One pseudo-observation of the mean error regularises sensors with few readings.
        by_sensor = (size.nansum((0, 1)) + size.nanmean() + _EPSILON) / (target_mask.sum((0, 1)) + 1)

        by_sensor = by_sensor.where(target_mask.any(0).any(0), _UNSEEN_SENSOR_FACTOR * by_sensor.max())

        levels, ratios = point[target_mask].numpy(), (size / by_sensor)[target_mask].numpy()
        bins = np.array_split(levels.argsort(), int(np.clip(len(levels) // 500, 1, 16)))
        knots, by_level = (torch.tensor([column[rows].mean() for rows in bins]) for column in (levels, ratios))
        calibrator = cls(by_sensor, knots, by_level.clamp(min=0.05), torch.empty(0), torch.ones(point.shape[1]))

        standard = error / calibrator.compute_scale(point)
        # A step with no target uses the errors of all steps.
        steps = [step if step.isfinite().any() else standard for step in standard.unbind(1)]
        table = [np.nanquantile(step.numpy(), _TABLE_LEVELS, method="weibull") for step in steps]
        calibrator.table = torch.tensor(np.stack(table), dtype=torch.float32)
        return calibrator

    def fit_missing_input_scale(self, point: Tensor, targets: Tensor) -> None:
        """From forecasts of sensors whose readings were masked. `targets` is NaN for all the others."""
        self.missing_input_scale = ((targets - point).abs() / self.compute_scale(point)).nanmean((0, 2, 3))
        self.missing_input_scale = (
            (self.missing_input_scale / self.table[:, 2:-2].abs().mean(1).clamp(min=_EPSILON))
            .nan_to_num(1)
            .clamp(min=1)
        )

    def compute_scale(self, point: Tensor) -> Tensor:
        by_level = np.interp(point.numpy(), self.knots.numpy(), self.by_level.numpy())
        return self.by_sensor * torch.from_numpy(by_level).float()

    def compute_quantiles(self, point: Tensor, levels: Tensor, all_inputs_missing: Tensor | None = None) -> Tensor:
        """One more axis, for `levels`. The table rises and the scale is positive, so quantiles never cross.

        `all_inputs_missing` (window, 1, node, channel) marks the sensors with no recent reading.
        """
        scale = self.compute_scale(point)
        if all_inputs_missing is not None:
            scale = scale * self.missing_input_scale[:, None, None].where(all_inputs_missing, 1.0)
        table = np.stack([np.interp(levels.numpy(), _TABLE_LEVELS, step) for step in self.table.numpy()])
        standard = torch.from_numpy(table).float()[:, None, None]
        return torch.addcmul(point.unsqueeze(-1), scale.unsqueeze(-1), standard)


@dataclass
class SampleCalibrator:
    """Rescales samples about the point forecast, step by step.

    One factor cannot set both the 50% and the 90% interval, so `inner` acts up to the samples' mean absolute
    deviation and `outer` beyond it. The map rises, so it keeps the samples' order.
    """

    inner: Tensor  # (horizon,)
    outer: Tensor

    def state_dict(self) -> dict[str, Tensor]:
        return {"inner": self.inner, "outer": self.outer}

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> Self:
        return cls(state["inner"], state["outer"])

    @staticmethod
    def summarise_samples(point: Tensor, samples: Tensor) -> Tensor:
        """All that `fit` needs of samples (..., sample): the ends of both intervals, and the threshold, as (..., 5)."""
        deviation = samples - point.unsqueeze(-1)
        return torch.cat(
            [compute_sample_quantiles(deviation, _INTERVAL_LEVELS), deviation.abs().mean(-1, keepdim=True)], -1
        )

    @classmethod
    def fit(cls, point: Tensor, targets: Tensor, summary: Tensor) -> Self:
        error = targets - point
        count = (~error.isnan()).sum((0, 2, 3))
        calibrator = cls(*torch.ones(2, point.shape[1]))
        for factor, percent, first in ((calibrator.inner, 50, 0), (calibrator.outer, 90, 2)) * 2:
            ends, threshold = summary[..., first : first + 2].contiguous(), summary[..., 4:].contiguous()
            stride = 4.0  # bisection on the factor's logarithm, between 1/16 and 16
            factor.fill_(1.0)
            for _ in range(10):
                low, high = calibrator._rescale(ends, threshold).unbind(-1)
                covered = ((low <= error) & (error <= high)).sum((0, 2, 3))
                factor *= stride ** (count * percent / 100 - covered).sign()
                stride **= 0.5
        return calibrator

    def _rescale(self, deviation: Tensor, threshold: Tensor) -> Tensor:
        inner, outer = self.inner[:, None, None, None], self.outer[:, None, None, None]
        return torch.addcmul(outer * deviation, inner - outer, deviation.clamp(-threshold, threshold))

    def apply(self, point: Tensor, samples: Tensor) -> Tensor:
        deviation = samples - point.unsqueeze(-1)
        return self._rescale(deviation, deviation.abs().mean(-1, keepdim=True)).add_(point.unsqueeze(-1))


@dataclass
class QuantileCalibrator:
    """Multiplies each quantile's distance from the median by the factor that minimises its pinball loss."""

    factors: Tensor  # (level,)

    def state_dict(self) -> dict[str, Tensor]:
        return {"factors": self.factors}

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> Self:
        return cls(state["factors"])

    @classmethod
    def fit(cls, point: Tensor, targets: Tensor, quantiles: Tensor) -> Self:
        """The best factor is a quantile of error / distance, weighted by the distance."""
        target_mask = ~targets.isnan()
        stride = 1 + int(target_mask.sum()) // _MAX_QUANTILE_TARGETS
        stride += math.gcd(stride, point.shape[2] * point.shape[3]) > 1
        errors = (targets - point)[target_mask][::stride].numpy()
        distances = (quantiles - point.unsqueeze(-1))[target_mask][::stride].numpy()
        factors = torch.ones(len(LEVELS))
        for index, level in enumerate(LEVELS.tolist()):
            distance = distances[:, index]
            if (mask := distance != 0).any():
                ratios, weights = errors[mask] / distance[mask], np.abs(distance[mask])
                factors[index] = float(
                    np.quantile(ratios, max(level, 1 - level), weights=weights, method="inverted_cdf")
                )
        # Near the median a small bias looks like a large factor, so those levels share the quartiles' factors.
        factors[5:9], factors[10:14] = factors[4], factors[14]
        return cls(factors.clamp(*_FACTOR_RANGE))

    def apply(self, point: Tensor, quantiles: Tensor) -> Tensor:
        """The result may need sorting."""
        return torch.lerp(point.unsqueeze(-1), quantiles, self.factors)
