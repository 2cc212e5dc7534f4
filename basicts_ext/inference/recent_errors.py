"""The model's errors on the days before an origin. They adapt its intervals, and give the intervals of totals."""

import math

import torch
from torch import Tensor

from basicts_ext.data.windows import ScaledSeries

_DAY_COUNT, _LARGE_NETWORK_DAY_COUNT, _LARGE_NETWORK_SERIES = 28, 10, 500
_MAX_SCORE = 20.0
_UNSETTLED_ROWS = 2  # cleaning may revise this many rows before an origin
_MISS_RATE = 0.1
# The weight, in observations, of the wider group's miss rate in a narrower one's.
_NETWORK_PRIOR, _SERIES_PRIOR, _STEP_PRIOR = 60, 150, 60
_FACTOR_RANGE = (0.7, 3.0)
_USUAL_SCORE, _SHIFT_THRESHOLD = 0.5, 1.25


def compute_scores(point: Tensor, lower: Tensor, upper: Tensor, targets: Tensor) -> Tensor:
    """Return each error over its side's half-width of the 90% interval: from -1 to 1 inside it, NaN if missing."""
    errors = targets - point
    half_widths = torch.where(errors > 0, upper - point, point - lower).clamp(min=0)
    scores = (errors / half_widths).clamp(-_MAX_SCORE, _MAX_SCORE).masked_fill(errors == 0, 0)
    # A zero count on a bound that was clamped at 0 is inside the interval, not on its edge.
    return scores.where((targets != 0) | (lower != 0), scores.clamp(min=-0.9))


class RecentErrors:
    """Scores of forecasts from the same time of day on earlier days, so that a step stands for an hour of the day.

    Only targets before the origin count. Scores are cached, so origins should come in ascending order.
    """

    def __init__(self, source: ScaledSeries, horizon: int, min_origin: int) -> None:
        series, self.source, self.horizon, self.min_origin = source.series, source, horizon, min_origin
        day_steps = max(1.0, series.timeline.steps_per_day)
        day_count = _DAY_COUNT if series.values[0].size <= _LARGE_NETWORK_SERIES else _LARGE_NETWORK_DAY_COUNT
        days = torch.arange(1, day_count + math.ceil(horizon / day_steps), dtype=torch.float64)
        self.lags = (days * day_steps).round().long()
        self.latest_count = 1
        if horizon + _UNSETTLED_ROWS < day_steps:  # the latest complete forecast reveals a shift sooner
            self.lags, self.latest_count = torch.cat([torch.tensor([horizon]), self.lags]), 2
        self.scores: dict[int, Tensor] = {}

    def get_earlier_origins(self, origins: Tensor) -> Tensor:
        earlier = (origins.unsqueeze(1) - self.lags).unique()
        return earlier[earlier >= self.min_origin]

    def add(self, origins: Tensor, point: Tensor, lower: Tensor, upper: Tensor, targets: Tensor) -> None:
        scores = compute_scores(point, lower, upper, targets)
        if self.source.keep_mask is not None:
            rows = self.source.get_indices(origins.unsqueeze(1) + torch.arange(self.horizon))
            scores = scores.where(self.source.keep_mask[rows].cpu(), torch.nan)
        self.scores.update(zip(origins.tolist(), scores.flatten(2), strict=True))

    def get_missing_origins(self, origins: Tensor) -> Tensor:
        """Return the earlier origins that `gather` needs and `add` has not had, and forget those before them."""
        oldest = int(origins.min() - self.lags[-1])
        self.scores = {origin: scores for origin, scores in self.scores.items() if origin >= oldest}
        return torch.tensor(
            [each for each in self.get_earlier_origins(origins).tolist() if each not in self.scores]
        ).long()

    def gather(self, origins: Tensor) -> Tensor:
        """Return the scores (batch, lag, horizon, series), NaN where the target is not before the origin."""
        absent = torch.full((self.horizon, self.source.series.values[0].size), torch.nan)
        earlier = (origins.unsqueeze(1) - self.lags).flatten().tolist()
        scores = torch.stack([self.scores.get(origin, absent) for origin in earlier]).unflatten(0, (len(origins), -1))
        is_unknown = torch.arange(self.horizon) >= self.lags.unsqueeze(1) - _UNSETTLED_ROWS
        return scores.masked_fill_(is_unknown.unsqueeze(-1), torch.nan)

    def compute_factors(self, scores: Tensor) -> Tensor:
        """Return the intervals' factors (batch, horizon, series) from the result of `gather`.

        The miss rates of the network, of each series and of each step are converted to factors as if the tails were
        exponential. A series whose latest errors are far too large gets at least the factor that they suggest.
        """
        sizes, is_known = scores.abs(), scores == scores
        # A smooth count, so that rounding cannot change a forecast.
        misses, counts = sizes.sub(0.9).mul_(5).clamp_(0, 1).nan_to_num_().sum(1), is_known.sum(1)

        def shrink(axes: tuple[int, ...], prior_rate: Tensor | float, weight: int) -> Tensor:
            return (misses.sum(axes, keepdim=True) + weight * prior_rate) / (counts.sum(axes, keepdim=True) + weight)

        network = shrink((1, 2), _MISS_RATE, _NETWORK_PRIOR)
        network_log, series_log, step_log = (
            rate.clamp(1e-3, 0.6).log()
            for rate in (network, shrink((1,), network, _SERIES_PRIOR), shrink((2,), network, _STEP_PRIOR))
        )
        factors = (math.log(_MISS_RATE) * network_log / (series_log * step_log)).pow(0.75).clamp(*_FACTOR_RANGE)
        return factors.maximum(self.compute_shift_factors(scores))

    def compute_shift_factors(self, scores: Tensor) -> Tensor:
        """Return (batch, 1, series): 0, or how many times too large the latest forecasts' errors were."""
        latest = scores[:, : self.latest_count].abs()
        counts = (latest == latest).sum(2, keepdim=True)
        ratios = (latest.clamp(max=8).nansum(2, keepdim=True) + 4 * _USUAL_SCORE) / (_USUAL_SCORE * (counts + 4))
        # One sensor's last hour can be congestion, so it counts only as far as the whole network agrees.
        ratios = ratios[:, -1].maximum(ratios[:, 0].minimum(ratios[:, 0].mean(-1, keepdim=True)))
        return ((ratios - _SHIFT_THRESHOLD) * 2).clamp(min=0).minimum(ratios)
