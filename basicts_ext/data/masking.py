"""Masks that drop inputs, for training and testing a model against outages."""

import numpy as np
import torch
from torch import Tensor

from basicts_ext.errors import UserError, make_unknown_name_error

PATTERNS = ("point", "block", "sensor")
BLOCK_STEPS = 12


def make_drop_mask(step_count: int, node_count: int, rate: float, pattern: str) -> np.ndarray:
    """Return (step_count, node_count), true where dropped. The seed is fixed, so every model gets the same mask."""
    if pattern not in PATTERNS:
        raise make_unknown_name_error("pattern", pattern, PATTERNS)
    if not 0 <= rate <= 1:
        raise UserError(f"--missing is a fraction from 0 to 1, such as 0.3, not {rate:g}.")
    generator = np.random.default_rng(0)
    if pattern == "point":
        return generator.random((step_count, node_count), dtype=np.float32) < rate
    if pattern == "sensor":
        return np.broadcast_to(generator.permutation(node_count) < round(rate * node_count), (step_count, node_count))
    blocks = generator.random((step_count // BLOCK_STEPS + 2, node_count), dtype=np.float32) < rate
    offsets = generator.integers(BLOCK_STEPS, size=node_count)
    return np.take_along_axis(blocks, (np.arange(step_count)[:, None] + offsets) // BLOCK_STEPS, axis=0)


def mask_inputs(batch: dict[str, Tensor], window_count: int) -> None:
    """Drop inputs of a training batch's first `window_count` windows, in place.

    Each window loses random readings at a rate of up to 0.5. Some sensors also lose their latest readings, some
    their oldest, and a few all of them.
    """
    if not window_count:
        return
    values, observed_mask = batch["inputs"][:window_count], batch["inputs_mask"][:window_count]
    _, step_count, node_count, _ = values.shape
    device = values.device
    noise = torch.rand(window_count, step_count, node_count, 1, device=device)
    keep_mask = noise > torch.rand(window_count, 1, 1, 1, device=device) / 2
    outage_type, length = torch.rand(2, window_count, 1, node_count, 1, device=device)
    age = torch.arange(step_count, device=device).flip(0)[:, None, None]
    min_age = (2 * BLOCK_STEPS * length).where(outage_type < 0.08, 0.0).where(outage_type > 0.02, step_count)
    max_age = (step_count * length + BLOCK_STEPS).where(outage_type > 0.95, step_count)
    observed_mask &= keep_mask & (age >= min_age) & (age < max_age)
    values *= observed_mask
