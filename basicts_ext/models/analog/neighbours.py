"""Averages hidden states over each series' most correlated neighbours, at a cost that is linear in the series."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

NEIGHBOUR_COUNTS = (3, 16)
_MAX_ROWS = 4032
_MAX_CANDIDATES = 1024  # in a larger network, only the busiest series can be neighbours
_MAX_DENSE_SERIES = 400


def compute_correlations(values: np.ndarray, steps_per_day: float) -> tuple[Tensor, Tensor]:
    """Correlate the week-on-week changes in the latest rows of (time, series); day-on-day in a short history.

    Return the squared positive correlations (series, candidate), 0 for a series itself, and the candidates' indices.
    """
    lags = [max(1, round(days * steps_per_day)) for days in (7, 1, 0)]
    lag = next((lag for lag in lags if len(values) >= 1.5 * lag), 1)
    end = len(values)
    start = max(min(lag, end), end - _MAX_ROWS)
    changes = torch.tensor(values[start:end] - values[start - lag : end - lag] if end > lag else values[:0]).double()
    changes = (changes - changes.nanmean(0)).nan_to_num_()
    sizes = changes.norm(dim=0)
    changes = (changes / sizes.clamp(min=1e-30)).float()
    candidates = torch.arange(len(sizes)) if len(sizes) <= _MAX_CANDIDATES else sizes.topk(_MAX_CANDIDATES).indices
    correlations = (changes.T @ changes[:, candidates]).clamp_(min=0).square_()
    correlations[candidates, torch.arange(len(candidates))] = 0
    return correlations, candidates


def find_neighbours(values: np.ndarray, steps_per_day: float) -> tuple[Tensor, Tensor]:
    """Return each series' strongest neighbours, strongest first, as weights and indices, each (series, 16)."""
    correlations, candidates = compute_correlations(values, steps_per_day)
    weights, indices = correlations.topk(min(NEIGHBOUR_COUNTS[-1], len(candidates)))
    padding = 0, NEIGHBOUR_COUNTS[-1] - weights.shape[1]
    return F.pad(weights, padding), F.pad(candidates[indices], padding)


@dataclass
class NeighbourAverager:
    """Maps (batch, series, width) to the averages over the 3 and the 16 neighbours and over all active series."""

    weights: Tensor  # (average, [batch,] series, neighbour), each row summing to at most 1
    indices: Tensor  # ([batch,] series, neighbour)
    dense: Tensor | None  # (batch or 1, average x series, series)
    same_window: Tensor | None = None  # (batch, series, series), if a batch row holds several windows

    @classmethod
    def from_neighbours(cls, weights: Tensor, indices: Tensor, same_window: Tensor | None = None) -> Self:
        ranks = torch.arange(weights.shape[-1], device=weights.device)
        weights = torch.stack([weights * (ranks < count) for count in NEIGHBOUR_COUNTS])
        weights = weights / (weights.sum(-1, keepdim=True) + 0.05)  # weak correlations give a weak average
        series_count, dense = indices.shape[-2], None
        if series_count <= _MAX_DENSE_SERIES:
            dense = weights.new_zeros(*weights.shape[:-1], series_count).scatter_add_(
                -1, indices.expand_as(weights), weights
            )
            dense = dense.view(len(weights), -1, series_count, series_count).transpose(0, 1).flatten(1, 2)
        return cls(weights, indices, dense, same_window)

    def __call__(self, hidden: Tensor, is_active: Tensor) -> Tensor:
        """`is_active` is (batch, series, 1). Return (batch, series, 3 x width)."""
        is_active = is_active.to(hidden.dtype)
        hidden = hidden * is_active
        if self.dense is not None:
            local = list((self.dense.to(hidden.dtype) @ hidden).chunk(len(NEIGHBOUR_COUNTS), 1))
        else:
            table = hidden.transpose(0, 1).flatten(1).float()
            bags = [F.embedding_bag(self.indices, table, mode="sum", per_sample_weights=each) for each in self.weights]
            local = [bag.unflatten(1, (len(hidden), -1)).transpose(0, 1).to(hidden.dtype) for bag in bags]
        if self.same_window is None:
            total, count = (
                hidden.sum(1, keepdim=True, dtype=torch.float32),
                is_active.sum(1, keepdim=True, dtype=torch.float32),
            )
        else:
            total, count = (self.same_window.to(hidden.dtype) @ each for each in (hidden, is_active))
        # The other series' mean, shrunk where they are few.
        return torch.cat([*local, ((total - hidden) / (count - is_active + 1)).to(hidden.dtype)], -1)
