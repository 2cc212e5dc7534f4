"""Metrics as masked sums and counts: divided once, so they do not depend on the batches."""

from collections import defaultdict
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from basicts_ext.errors import UserError

LEVELS = torch.arange(1, 20) / 20
INTERVALS = {50: (4, 14), 90: (0, 18)}  # indices into LEVELS
# The axes of (batch, horizon, node, channel) that each kind of sum adds up.
SUM_AXES = {"horizon_sum": (1,), "network_sum": (2,), "total_sum": (1, 2)}
# In the literature, CRPS_sum is that of the sum over the series at each step.
SUM_METRIC_NAMES = {
    name: ("CRPS_sum" if name == "network_sum" else f"CRPS_{name}", f"coverage_90_{name}") for name in SUM_AXES
}

type Metrics = dict[str, dict[str, float | None]]


class NonFiniteForecastError(UserError):
    """A forecast held NaN or infinity. It has no score."""


def require_finite(*forecasts: Tensor | None) -> None:
    if not all(bool(part.sum().isfinite()) for part in forecasts if part is not None):
        raise NonFiniteForecastError("The model gives NaN or infinity, so it has no forecast and no score.")


def compute_sample_quantiles(samples: Tensor, levels: Tensor) -> Tensor:
    """(..., sample) -> (..., level). The k-th of n samples is the k/(n+1) quantile, so coverage is unbiased.

    Beyond the outermost samples the tails are exponential, at the rate that the outer few show.
    """
    # numpy's vectorised sort is many times faster than torch's on short rows.
    ordered, count = torch.from_numpy(np.sort(samples.cpu().numpy())), samples.shape[-1]
    position = (levels.double() * (count + 1) - 1).clamp(0, count - 1)
    low, high = (ordered[..., index.long()] for index in (position.floor(), position.ceil()))
    quantiles = low.lerp_(high, position.frac().to(samples.dtype))

    depth = min(4, count - 1)
    harmonic = sum(1 / rank for rank in range(1, depth + 1))
    for tail, outermost, inner in ((levels, 0, depth), (1 - levels, -1, -1 - depth)):
        beyond = -(tail * (count + 1)).log().clamp(max=0) / harmonic
        if beyond.any():
            quantiles += (ordered[..., outermost] - ordered[..., inner]).unsqueeze(-1) * beyond
    return quantiles


def compute_pinball_loss(quantiles: Tensor, targets: Tensor, levels: Tensor) -> Tensor:
    """Twice the pinball loss, averaged over the levels: (..., level) and (...) -> (...)."""
    excess = targets.unsqueeze(-1) - quantiles
    return 2 * (excess @ levels - excess.clamp_(max=0).sum(-1)) / len(levels)


class MetricAccumulator:
    """Takes batches of (batch, horizon, node, channel) in original units, and keeps sums by step and channel.

    With a `threshold` it adds PDFormer's grid metrics: each channel apart, on targets of at least that, averaged.
    """

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = threshold
        self.window_errors: list[float] = []
        self.sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, (), dtype=torch.float64))
        # For each of `SUM_AXES`: the count, the covered count, the pinball loss and the summed |target|.
        self.joint_sums = self.sums.copy()

    def add(
        self,
        point: Tensor,
        targets: Tensor,
        quantiles: Tensor | None = None,
        is_repeated: Tensor | None = None,
        samples: Tensor | None = None,
    ) -> None:
        """`targets` is NaN where missing, and `is_repeated` has no horizon axis.

        `quantiles` has one more axis, for `LEVELS`, and `samples` one for the joint samples.
        """
        require_finite(point, quantiles)
        target_mask = ~targets.isnan()
        targets = targets.nan_to_num()
        error = (point - targets).abs()
        self.window_errors += error.where(target_mask, 0).sum((1, 2, 3)).tolist()
        groups = (
            {"": target_mask}
            if self.threshold is None
            else {"": target_mask, "thresholded_": target_mask & (targets >= self.threshold)}
        )
        for prefix, mask in groups.items():
            self._add_terms(mask, {f"{prefix}count": mask, f"{prefix}error": error, f"{prefix}square": error.square()})
            nonzero = mask & (targets != 0)
            self._add_terms(nonzero, {f"{prefix}nonzero": nonzero, f"{prefix}relative": error / targets.abs()})
        self._add_terms(target_mask, {"size": targets.abs()})
        if is_repeated is not None:
            mask = target_mask & ~is_repeated.unsqueeze(1)
            self._add_terms(mask, {"nonrepeated_count": mask, "nonrepeated_error": error})
        if quantiles is not None:
            self._add_terms(target_mask, {"pinball": compute_pinball_loss(quantiles, targets, LEVELS)})
            for percent, ends in INTERVALS.items():
                low, high = (quantiles[..., end] for end in ends)
                inside = (low <= targets) & (targets <= high)
                self._add_terms(target_mask, {f"coverage_{percent}": inside, f"width_{percent}": high - low})
        if samples is not None:
            self._add_joint_terms(samples * target_mask.unsqueeze(-1), targets, target_mask)

    def _add_joint_terms(self, samples: Tensor, targets: Tensor, target_mask: Tensor) -> None:
        """Score the samples' sums. `samples` and `targets` are 0 where the target is missing."""
        for name, axes in SUM_AXES.items():
            has_target = target_mask.any(axes)
            target_sums = targets.sum(axes)[has_target]
            quantiles = compute_sample_quantiles(samples.sum(axes)[has_target], LEVELS)
            low, high = (quantiles[:, end] for end in INTERVALS[90])
            inside = (low <= target_sums) & (target_sums <= high)
            terms = has_target, inside, compute_pinball_loss(quantiles, target_sums, LEVELS), target_sums.abs()
            totals = torch.stack([term.sum(dtype=torch.float64) for term in terms])
            self.joint_sums[name] = self.joint_sums[name] + totals

    def __iadd__(self, later: Self) -> Self:
        """Merge the sums of later windows."""
        self.window_errors += later.window_errors
        for sums, later_sums in ((self.sums, later.sums), (self.joint_sums, later.joint_sums)):
            for name, total in later_sums.items():
                sums[name] = sums[name] + total
        return self

    def _add_terms(self, mask: Tensor, terms: dict[str, Tensor]) -> None:
        for name, term in terms.items():
            self.sums[name] = self.sums[name] + term.where(mask, 0).sum((0, 2), dtype=torch.float64)

    def compute_metrics(self) -> Metrics:
        """Return `overall`, then `horizon_1` and so on. A metric with no target to average over is None."""
        steps = {f"horizon_{step + 1}": slice(step, step + 1) for step in range(len(self.sums["count"]))}
        metrics = {name: self._compute_row(rows) for name, rows in {"overall": slice(None), **steps}.items()}
        for name, (count, covered_count, pinball, size) in self.joint_sums.items():
            metrics["overall"].update(zip(SUM_METRIC_NAMES[name], (pinball / size, covered_count / count), strict=True))
        return {
            scope: {name: float(value) if value.isfinite() else None for name, value in row.items()}
            for scope, row in metrics.items()
        }

    def _compute_row(self, rows: slice) -> dict[str, Tensor]:
        by_channel = {name: total[rows].sum(0) for name, total in self.sums.items()}
        sums = {name: total.sum() for name, total in by_channel.items()}
        metrics = _compute_point_metrics(sums, "") | {"WAPE": sums["error"] / sums["size"]}
        if "nonrepeated_count" in sums:
            metrics["MAE_nonrepeated"] = sums["nonrepeated_error"] / sums["nonrepeated_count"]
        if "pinball" in sums:
            metrics["CRPS"] = sums["pinball"] / sums["size"]
            metrics |= {name: sums[name] / sums["count"] for name in sums if name.startswith(("coverage", "width"))}
        if self.threshold is not None:
            metrics |= {
                f"{name}_busy": value.mean()
                for name, value in _compute_point_metrics(by_channel, "thresholded_").items()
            }
        return metrics


def _compute_point_metrics(sums: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        "MAE": sums[f"{prefix}error"] / sums[f"{prefix}count"],
        "RMSE": (sums[f"{prefix}square"] / sums[f"{prefix}count"]).sqrt(),
        "MAPE": sums[f"{prefix}relative"] / sums[f"{prefix}nonzero"],
    }
