"""The noise schedule and the samplers (section 3.3).

A noise level is an angle: latent = cos(angle) x clean + sin(angle) x noise, so cos^2 is DDPM's alpha-bar. The denoiser
predicts the velocity, d latent / d angle. For a standard normal that is 0, so a few steps preserve the variance.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

type VelocityFunction = Callable[[Tensor, int], Tensor]  # (latent, step) -> velocity


def compute_angles(step_count: int, anchor: int, device: torch.device | None = None) -> Tensor:
    """Return the angles (step_count + 1,) of a scale whose alpha is 1 up to its `anchor` step.

    Beta rises from 1e-4 to 0.1 over 100 steps, and is rescaled so that any `step_count` ends at a similar noise level.
    """
    alpha = 1 - (torch.linspace(1e-4, 0.1, step_count, dtype=torch.float64, device=device) * 100 / step_count).clamp(
        max=0.999
    )
    alpha[:anchor].fill_(1)
    return torch.cat([alpha.new_ones(1), alpha.cumprod(0)]).sqrt().acos().float()


def compute_anchors(share_ratios: tuple[float, ...], step_count: int) -> list[int]:
    return make_strictly_increasing([round((1 - ratio) * step_count) for ratio in share_ratios], step_count)


def make_strictly_increasing(anchors: list[int], step_count: int) -> list[int]:
    """Clamp `anchors` so that they increase strictly and each scale keeps at least one denoising step."""
    adjusted: list[int] = []
    for scale, anchor in enumerate(anchors):
        adjusted.append(min(max(anchor, adjusted[-1] + 1 if adjusted else 0), step_count - len(anchors) + scale))
    return adjusted


def add_noise(clean: Tensor, noise: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the forward process, and return the latent and the target velocity."""
    cos, sin = angle.cos(), angle.sin()
    return cos * clean + sin * noise, cos * noise - sin * clean


def select_fast_steps(schedule: list[float], anchor: int, count: int) -> list[int]:
    """Return up to `count` + 1 steps from the last down to `anchor`, about evenly spaced in angle."""
    candidates = range(anchor + 1, len(schedule))
    target_angles = (schedule[-1] * index / count for index in range(1, count + 1))
    steps = {min(candidates, key=lambda step: abs(schedule[step] - angle)) for angle in target_angles}
    return [*sorted(steps)[::-1], anchor]


def sample_fast(predict_velocity: VelocityFunction, noise: Tensor, schedule: list[float], steps: list[int]) -> Tensor:
    """Solve the probability-flow ODE by second-order Adams-Bashforth, with one denoiser call per step."""
    latent, previous = noise, None
    for step, next_step in pairwise(steps):
        velocity, step_size = predict_velocity(latent, step), schedule[next_step] - schedule[step]
        extrapolated = velocity if previous is None else previous[0].lerp(velocity, 1 + step_size / (2 * previous[1]))
        latent, previous = latent.add(extrapolated, alpha=step_size), (velocity, step_size)
    return latent


def generate_ddpm_latents(
    predict_velocity: VelocityFunction, noise: Tensor, schedule: list[float], anchor: int
) -> Iterator[Tensor]:
    """Ancestral sampling (Ho et al., 2020): yield the latent at each step below the last, down to `anchor`.

    `noise[0]` is the initial latent, and `noise[n]` is added in the transition to step n.
    """
    latent = noise[0]
    for step in range(len(schedule) - 1, anchor, -1):
        cos, sin = math.cos(schedule[step]), math.sin(schedule[step])
        next_cos, next_sin = math.cos(schedule[step - 1]), math.sin(schedule[step - 1])
        clean = cos * latent - sin * predict_velocity(latent, step)
        beta = 1 - (cos / next_cos) ** 2
        mean = (next_cos * beta / sin**2) * clean + (cos / next_cos * (next_sin / sin) ** 2) * latent
        # Of the paper's two variances, beta is the one that is exact for unit-variance data.
        latent = mean.add(noise[step - 1], alpha=beta**0.5) if step - 1 > anchor else mean
        yield latent
