"""The criterion of MS-STDT's anchor search."""

import torch
from torch import Tensor

from basicts_ext.models.base import Window
from basicts_ext.models.msstdt.model import MSSTDT


@torch.no_grad()
def sample_latents(model: MSSTDT, window: Window) -> Tensor:
    """Return a one-scale model's DDPM latents for one window, scaled: (step, horizon, node, channel, sample)."""
    encodings, trace = model.encode(window), []  # type: ignore[var-annotated]
    model.draw_samples(encodings, model.draw_noise(window.calendar, model.config.diffusion_steps), trace)
    latents = torch.stack(trace).unflatten(3, (model.config.samples, -1)).permute(1, 0, 4, 2, 3)
    mean, std = (part[0].permute(2, 0, 1).unsqueeze(-1) for part in (encodings.means, encodings.stds))
    return mean + std * latents


def pool_targets(model: MSSTDT, targets: Tensor) -> Tensor:
    """Replace `targets` (horizon, node, channel) by their block means at each scale: (scale, horizon, node, channel).

    A block with a missing (NaN) target is NaN.
    """
    targets = targets.permute(1, 2, 0)
    pooled = []
    for resolution in model.resolutions:
        means, missing_fraction = (
            resolution.repeat(resolution.pool(tensor)) for tensor in (targets.nan_to_num(), targets.isnan().float())
        )
        pooled.append(means.where(missing_fraction == 0, torch.nan).permute(2, 0, 1))
    return torch.stack(pooled)
