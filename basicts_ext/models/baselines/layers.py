"""Layers that several baselines share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_INT16_RANGE = 2**16


def apply_dropout(hidden: Tensor, rate: float, training: bool) -> Tensor:
    """Element-wise dropout. On a CPU each 64-bit random number serves four elements, which is four times as fast."""
    if not training or rate == 0 or not hidden.is_cpu:
        return F.dropout(hidden, rate, training)
    words = torch.empty(-(-hidden.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: hidden.numel()].view(hidden.shape).float()
    return hidden * draws.ge_((rate - 0.5) * _INT16_RANGE).mul_(1 / (1 - rate)).to(hidden.dtype)


def compute_tanh(hidden: Tensor) -> Tensor:
    """tanh(x) = 2 sigmoid(2x) - 1, and a CPU's sigmoid is several times faster than its tanh."""
    is_faster = hidden.is_cpu and hidden.dtype == torch.float32
    return (2 * hidden).sigmoid_().mul(2).sub_(1) if is_faster else hidden.tanh()


class TemporalConvolution(nn.Linear):
    """An unpadded convolution over the first axis of (time, ..., feature), as one matmul. Taps run oldest first."""

    def __init__(self, in_width: int, out_width: int, kernel_size: int, dilation: int = 1) -> None:
        super().__init__(kernel_size * in_width, out_width)
        self.offsets = range(0, kernel_size * dilation, dilation)

    def forward(self, *parts: Tensor) -> Tensor:
        """Convolve the concatenation of `parts` along the feature axis."""
        length = len(parts[0]) - self.offsets[-1]
        return super().forward(
            torch.cat([part[start : start + length] for start in self.offsets for part in parts], -1)
        )
