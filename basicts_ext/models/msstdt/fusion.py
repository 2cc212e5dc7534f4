"""Conversion between time resolutions, and the MSFO. The horizon is the last axis here."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_KEY_WIDTH = 8


class Resolution(nn.Module):
    """Blocks of 2^scale steps. The last block is shorter if the horizon is not a multiple of that."""

    membership: Tensor  # (horizon, block), one-hot

    def __init__(self, horizon: int, scale: int) -> None:
        super().__init__()
        membership = F.one_hot(torch.arange(horizon) // 2**scale).float()
        self.block_count = membership.shape[1]
        self.register_buffer("membership", membership, persistent=False)

    def pool(self, fine: Tensor) -> Tensor:
        return fine.contiguous() @ (self.membership / self.membership.sum(0))

    def pool_noise(self, noise: Tensor) -> Tensor:
        """Pool standard normal noise (draw, time, ...) into blocks, preserving its unit variance."""
        weights = (self.membership / self.membership.sum(0).sqrt()).T
        return (weights @ noise.flatten(2)).unflatten(2, noise.shape[2:])

    def repeat(self, coarse: Tensor) -> Tensor:
        return coarse @ self.membership.T


class ScaleFusion(nn.Module):
    """Each step of the horizon attends over the scales.

    A coarse scale's candidate is the fine forecast with its block means replaced by the coarse ones. The attention
    weights therefore mix only the block means, and fine detail is preserved.
    """

    def __init__(self, horizon: int, scale_count: int, context_width: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.1 * torch.randn(_KEY_WIDTH, horizon))
        self.keys = nn.ModuleList(nn.Linear(context_width, _KEY_WIDTH) for _ in range(scale_count))

    def forward(self, contexts: list[Tensor]) -> Tensor:
        """Return the weights (scale, series, 1, horizon), from each scale's context (series, context_width)."""
        keys = torch.stack([key(context) for key, context in zip(self.keys, contexts, strict=True)])
        return (keys @ self.queries).softmax(0).unsqueeze(2)


def fuse_scales(forecasts: list[Tensor], weights: Tensor, resolutions: nn.ModuleList) -> Tensor:
    """Fuse the scales' `forecasts`, each (..., series, channel, block), into (..., series, channel, horizon)."""
    fused = fine = forecasts[0]
    for coarse, weight, resolution in list(zip(forecasts, weights, resolutions, strict=False))[1:]:
        fused = torch.addcmul(fused, weight, resolution.repeat(coarse - resolution.pool(fine)))  # type: ignore[operator]
    return fused
