"""From scores to a mask: cost, transport plan, top-k and random walk (Eq. 7-9)."""

import math

import torch
from torch import Tensor

from basicts_ext.models.stot.config import EncoderConfig


def compute_transport_cost(scores: Tensor, consistency: float) -> Tensor:
    """Eq. 7: `scores` (batch, patch) -> cost (batch, patch)."""
    base_cost = -scores.log1p()
    return base_cost + consistency * (base_cost - base_cost.mean(0)).abs()


def solve_sinkhorn(cost: Tensor, temperature: float, iteration_count: int) -> Tensor:
    """Algorithm 1 with uniform marginals, in log space so that a low `temperature` cannot overflow."""
    log_plan = -cost / temperature
    for _ in range(iteration_count):
        log_plan = log_plan.log_softmax(1) - math.log(cost.shape[0])
        log_plan = log_plan.log_softmax(0) - math.log(cost.shape[1])
    return log_plan.exp()


def make_top_k_mask(mass: Tensor, count: int) -> Tensor:
    """Eq. 8: mark the `count` largest entries in each row of `mass` (batch, patch). Ties are broken at random."""
    permutation = torch.randperm(mass.shape[1], device=mass.device)
    return torch.zeros_like(mass, dtype=torch.bool).scatter_(
        1, permutation[mass[:, permutation].topk(count).indices], True
    )


def draw_walk_permutation(drop_mask: Tensor, swap_count: int) -> Tensor:
    """Eq. 9 as a permutation of the columns of `drop_mask` (batch, position).

    It swaps `swap_count` frequently masked columns with rarely masked ones. The literal rule would change the count
    of masked positions in a row, because the rows have different masks.
    """
    permutation = torch.arange(drop_mask.shape[1], device=drop_mask.device)
    swap_count = min(swap_count, len(permutation) // 2)
    if swap_count:
        drop_rates = drop_mask.float().mean(0)
        sources = torch.multinomial(drop_rates + 1e-9, swap_count)
        destinations = torch.multinomial((1 - drop_rates + 1e-9).index_fill(0, sources, 0.0), swap_count)
        permutation[sources], permutation[destinations] = destinations, sources
    return permutation


def make_mask(scores: Tensor, config: EncoderConfig) -> Tensor:
    """Eq. 7-9: return the drop mask (batch, patch, step in patch) for the patches' `scores` (batch, patch)."""
    masked_count = max(1, int(scores.shape[1] * config.mask_ratio))
    ablation = config.ablation
    walk_mode = None if ablation in ("no_random_walk", "no_guidance") else config.random_walk
    swap_count = int(masked_count * config.walk_ratio)

    if walk_mode == "before_transport":
        scores = scores[:, draw_walk_permutation(make_top_k_mask(scores, masked_count), swap_count)]
    if ablation == "no_guidance":
        mass = torch.rand_like(scores)
    elif ablation == "no_transport":
        mass = scores
    else:
        cost = compute_transport_cost(scores, 0.0 if ablation == "no_consistency" else config.consistency)
        mass = solve_sinkhorn(cost, config.temperature, config.sinkhorn_iterations)
    patch_mask = make_top_k_mask(mass, masked_count)

    if walk_mode == "patch":
        patch_mask = patch_mask[:, draw_walk_permutation(patch_mask, swap_count)]
    elif walk_mode == "per_sample":
        patch_mask = torch.stack([row[draw_walk_permutation(row[None], swap_count)] for row in patch_mask])
    step_mask = patch_mask.repeat_interleave(config.patch_len, 1)
    if walk_mode == "step":
        step_mask = step_mask[
            :, draw_walk_permutation(step_mask, int(masked_count * config.patch_len * config.walk_ratio))
        ]
    return step_mask.unflatten(1, (-1, config.patch_len))
