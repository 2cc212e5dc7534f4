"""Training losses, in proportion to the errors in original units and free of the data's scale."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.series import split_row_blocks
from basicts_ext.models.layers import masked_mean

_MAX_ZERO_FRACTION = 0.05
_MIN_LEVEL = 0.02  # of the data's deviation: bounds the weight of a tiny target


def get_effective_relative_weight(weight: float, training_values: np.ndarray) -> float:
    """Return `weight`, or 0 for sparse counts, where a relative error biases forecasts of empty cells towards 1."""
    zero_count = sum(np.count_nonzero(block == 0) for block in split_row_blocks(training_values))
    return weight if zero_count <= _MAX_ZERO_FRACTION * training_values.size else 0.0


def make_forecast_loss(
    name: str, relative_weight: float, scaler: MaskedScaler, device: torch.device
) -> Callable[..., Tensor]:
    """Build the masked `MAE` or `MSE` of scaled values, plus `relative_weight` x the error over the target."""
    unit = scaler.stats["unit"].to(device, torch.float32)
    offset = (scaler.stats["mean"] / scaler.stats["std"]).to(device, torch.float32)

    def compute_loss(prediction: Tensor, targets: Tensor, targets_mask: Tensor) -> Tensor:
        error = (prediction - targets) * unit
        error = error.abs() if name == "MAE" else error.square()
        if relative_weight:
            level = ((targets + offset) * unit).abs()
            # Like MAPE, it leaves out targets of zero.
            error = error * (1 + relative_weight / level.clamp(min=_MIN_LEVEL) * (level > 1e-5))
        return masked_mean(error, targets_mask)

    return compute_loss
