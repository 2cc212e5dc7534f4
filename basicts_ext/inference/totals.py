"""Joint sample paths of a forecast, from which sums over time and sensors get their intervals."""

from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

_MIN_PATH_COUNT = 19  # the fewest whose extremes are the 5% and 95% quantiles
# With too short a history, the variance of a score is split among these sources.
_NETWORK_SHARE, _SERIES_SHARE, _STEP_SHARE = 0.2, 0.2, 0.1


def build_paths(scores: Tensor, point: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Repeat each earlier forecast's errors around this one: an empirical copula with its own margins.

    `scores` is (forecast, horizon, series), as `RecentErrors.gather` returns them, and the other arguments are
    (horizon, series). Return (path, horizon, series).
    """
    known_counts = (scores == scores).sum((1, 2))
    scores = scores[(known_counts > 0) & (known_counts >= 0.8 * known_counts.max())]
    synthetic = _draw_scores(max(_MIN_PATH_COUNT, len(scores)), *point.shape)
    # A gap takes an earlier forecast's score, and failing that a synthetic one.
    for shift in (1, 7):
        scores = scores.where(scores == scores, scores.roll(-shift, 0))
    scores = torch.cat([scores.where(scores == scores, synthetic[: len(scores)]), synthetic[len(scores) :]])
    return point + scores * torch.where(scores > 0, upper - point, point - lower).clamp(min=0)


def _draw_scores(path_count: int, horizon: int, series_count: int) -> Tensor:
    generator, inverse_cdf = np.random.default_rng(0), NormalDist().inv_cdf
    shares = _NETWORK_SHARE, _SERIES_SHARE, _STEP_SHARE, 1 - _NETWORK_SHARE - _SERIES_SHARE - _STEP_SHARE
    # The part that all share is stratified, as it alone decides a large sum.
    network = np.array([inverse_cdf((1 + rank) / (path_count + 1)) for rank in generator.permutation(path_count)])[
        :, None, None
    ]
    others = (
        generator.standard_normal((path_count, *shape))
        for shape in ((1, series_count), (horizon, 1), (horizon, series_count))
    )
    normal = sum(share**0.5 * part for share, part in zip(shares, (network, *others), strict=True))
    return torch.tensor(normal / inverse_cdf(0.95), dtype=torch.float32)
