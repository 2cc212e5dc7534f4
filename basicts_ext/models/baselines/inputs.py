"""The input features that several baselines derive from a window."""

import torch
from torch import Tensor

from basicts_ext.models.base import ModelConfig, Window
from basicts_ext.models.layers import fill_gaps


def fill_recent_inputs(window: Window, step_count: int) -> Tensor:
    """Return the last `step_count` values (batch, time, node, channel), with their gaps filled."""
    return fill_gaps(window.values[:, -step_count:], window.observed[:, -step_count:].float())


def get_inputs_and_calendar(window: Window, step_count: int, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Return the last `step_count` values with their gaps filled, and their calendar (batch, time, 2)."""
    return fill_recent_inputs(window, step_count), window.get_input_calendar(step_count, config.steps_per_day)


def get_targets(window: Window) -> tuple[Tensor, Tensor]:
    """Return a training window's targets (batch, horizon, node, channel) and their mask."""
    assert window.targets is not None
    mask = torch.ones_like(window.targets, dtype=torch.bool) if window.target_mask is None else window.target_mask
    return window.targets, mask
