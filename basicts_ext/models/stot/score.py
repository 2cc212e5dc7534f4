"""The spatial indistinguishability score (Eq. 4-6). It reads future steps, so it is for pre-training only."""

import torch
from torch import Tensor
from torch.nn import functional as F

SEGMENT_LEN = 12
MAX_SENSORS = 256  # the score is a mean over pairs, so a sample of a large network estimates it
_PAIRS_PER_CHUNK = 500_000  # a chunk of this size fits in the CPU cache


def compute_sensor_scores(
    standardised: Tensor, low_similarity: float, high_similarity: float, starts: Tensor | None = None
) -> Tensor:
    """Eq. 4-5 for each segment of `SEGMENT_LEN` steps: (time, node, channel) -> (segment, node).

    `starts` selects segments by their first step; the default is all of them.
    """
    segments = standardised.unfold(0, SEGMENT_LEN, 1)[slice(None) if starts is None else starts]
    scores = []
    for chunk in segments.split(max(1, _PAIRS_PER_CHUNK // standardised.shape[1] ** 2)):
        unit_vectors = F.normalize(chunk.flatten(2), dim=-1)
        similarity = unit_vectors @ unit_vectors.mT
        # A sensor counts as neither similar nor dissimilar to itself.
        similarity.diagonal(dim1=1, dim2=2).fill_((low_similarity + high_similarity) / 2)
        # Comparing into floats is several times faster than summing booleans.
        dissimilar_counts = torch.lt(similarity, low_similarity, out=torch.empty_like(similarity)).sum(-1)
        scores.append(dissimilar_counts / (similarity.gt_(high_similarity).sum(-1) + 1))
    return torch.cat(scores)


def standardise_sensors(values: Tensor, observed_mask: Tensor) -> Tensor:
    """Scale each sensor of (time, node, channel) to mean 0 and std 1: raw flows all have a cosine similarity near 1."""
    count = observed_mask.sum(0).clamp(min=1)
    centred = (values - values.where(observed_mask, 0.0).sum(0) / count).where(observed_mask, 0.0)
    return centred / (centred.square().sum(0) / count).sqrt().clamp(min=1e-6)


def compute_window_scores(
    standardised: Tensor, origins: Tensor, low_similarity: float, high_similarity: float, past_weight: float
) -> Tensor:
    """Eq. 6 for each sensor: return (origin, node), from the segments that end and start at each origin."""
    starts = torch.stack([origins - SEGMENT_LEN, origins]).clamp(0, len(standardised) - SEGMENT_LEN)
    past, future = (compute_sensor_scores(standardised, low_similarity, high_similarity, start) for start in starts)
    return past_weight * past + (1 - past_weight) * future


def compute_patch_scores(step_scores: Tensor, origins: Tensor, input_len: int, patch_len: int) -> Tensor:
    """Average `step_scores` over each look-back patch: (origin, patch). Steps before the data's start score 0."""
    time_indices = origins.unsqueeze(1) + torch.arange(-input_len, 0, device=origins.device)
    return step_scores[time_indices.clamp(min=0)].where(time_indices >= 0, 0.0).unflatten(1, (-1, patch_len)).mean(-1)


def compute_step_scores(
    values: Tensor, observed_mask: Tensor, low_similarity: float, high_similarity: float, past_weight: float
) -> Tensor:
    """Eq. 6: (time, node, channel) -> (time,), from the segments that end and start at each step.

    Steps near either end use the nearest complete segment, so nothing outside `values` is read.
    """
    step_count, node_count = values.shape[:2]
    if node_count > MAX_SENSORS:
        sensor_indices = torch.linspace(0, node_count - 1, MAX_SENSORS, device=values.device).long()
        values, observed_mask = values[:, sensor_indices], observed_mask[:, sensor_indices]
    standardised = standardise_sensors(values, observed_mask)
    segment_scores = compute_sensor_scores(standardised, low_similarity, high_similarity).mean(1)
    time_indices = torch.arange(step_count, device=values.device)
    past, future = (
        segment_scores[start.clamp(0, len(segment_scores) - 1)] for start in (time_indices - SEGMENT_LEN, time_indices)
    )
    return past_weight * past + (1 - past_weight) * future
