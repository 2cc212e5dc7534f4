"""The denoising diffusion process (Ho et al., 2020) that DiffSTG and TimeGrad share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Literal

import torch
from torch import Tensor

from basicts_ext.errors import UserError
from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.layers import compute_noise_seeds, masked_mean
from basicts_ext.utils.fields import setting

_FIRST_BETA = 1e-4
_MAX_NOISE_VALUES = 250_000_000  # for one window
_GPU_CHUNK_FACTOR = 64

type Denoise = Callable[[Tensor, Tensor], Tensor]  # (latent (row, ...), step (row,) or (1,)) -> the `objective`


@dataclass
class DiffusionConfig(ModelConfig):
    diffusion_steps: int = setting(100, 2, 1000)
    last_beta: float = setting(0.1, _FIRST_BETA, 0.5)
    # What the denoiser predicts. Sampling amplifies an error in the noise, but not one in the velocity (Salimans and
    # Ho, 2022), which suits a short schedule.
    objective: Literal["velocity", "noise"] = "velocity"
    samples: int = setting(8, 2, 1000)
    sampling_steps: int = setting(10, 2, 1000)  # `diffusion_steps` or more is the full ancestral sampler


class DiffusionArchitecture(Architecture):
    """The point forecast is the mean of the samples. Subclasses implement `compute_loss` and `draw_samples`."""

    supports_samples = has_own_loss = True
    inference_settings = ("samples", "sampling_steps")
    beta_power: ClassVar[int] = 1  # beta is this power of a linear sequence
    first_sampling_fraction: ClassVar[float] = 1.0  # of `diffusion_steps`: where a shortened sampler starts
    alpha_bars: Tensor  # (diffusion_steps,)

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__(config)
        first_root, last_root = (beta ** (1 / self.beta_power) for beta in (_FIRST_BETA, config.last_beta))
        betas = torch.linspace(first_root, last_root, config.diffusion_steps, dtype=torch.float64) ** self.beta_power
        alpha_bars = (1 - betas).cumprod(0)
        self.schedule = [*alpha_bars.tolist(), 1.0]  # index -1 is the clean data
        self.register_buffer("alpha_bars", alpha_bars.float(), persistent=False)

    def compute_loss(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return the loss, and a denoised estimate of the targets (batch, horizon, node, channel)."""
        raise NotImplementedError

    def draw_samples(self, window: Window, generators: list[torch.Generator]) -> Tensor:
        """Return (batch x sample, horizon, node, channel). There is one of the `generators` for each window."""
        raise NotImplementedError

    def count_paths_per_chunk(self) -> int:
        """Return how many samples a CPU should draw at once."""
        raise NotImplementedError

    def forecast(self, window: Window) -> dict[str, Tensor]:
        if window.targets is not None:
            loss, prediction = self.compute_loss(window)
            return {"prediction": prediction, "loss": loss}
        device, sample_count = window.values.device, self.config.samples
        seeds = compute_noise_seeds(window.calendar)
        path_count = self.count_paths_per_chunk() * (1 if window.values.is_cpu else _GPU_CHUNK_FACTOR)
        chunk_size, chunks = max(1, path_count // sample_count), []
        for start in range(0, len(seeds), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = replace(window, **{key: getattr(window, key)[rows] for key in ("values", "observed", "calendar")})
            generators = [torch.Generator(device).manual_seed(seed) for seed in seeds[rows]]
            chunks.append(self.draw_samples(chunk, generators))
        samples = torch.cat(chunks).unflatten(0, (-1, sample_count)).movedim(1, -1).contiguous()
        return {"prediction": samples.mean(-1)} | ({"samples": samples} if window.sample else {})

    def compute_denoising_loss(self, denoise: Denoise, clean: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared error at a random step for each row of `clean`, and the implied clean values."""
        steps = torch.randint(len(self.alpha_bars), (len(clean),), device=clean.device)
        alpha_bars, noise = self.alpha_bars[steps].view(-1, *[1] * (clean.dim() - 1)), torch.randn_like(clean)
        signal_scale, noise_scale = alpha_bars.sqrt(), (1 - alpha_bars).sqrt()
        output = denoise(signal_scale * clean + noise_scale * noise, steps).float()
        if self.config.objective == "velocity":
            error, error_gain = signal_scale * noise - noise_scale * clean - output, noise_scale
        else:
            error, error_gain = noise - output, noise_scale / signal_scale
        return masked_mean(error.square(), mask), clean + error_gain * error.detach()

    def select_sampling_steps(self) -> list[int]:
        """Return the steps that the sampler visits, the noisiest first: all, or quadratically spaced ones."""
        step_count, count = self.config.diffusion_steps, self.config.sampling_steps
        if count >= step_count:
            return list(range(step_count))[::-1]
        first_step = min(step_count - 1, self.first_sampling_fraction * step_count)
        return sorted({int(first_step * (index / (count - 1)) ** 2) for index in range(count)}, reverse=True)

    def draw_noise(self, generators: list[torch.Generator], shape: tuple[int, ...]) -> Tensor:
        """Return (sampling step, window x sample, *shape), in antithetic pairs to stabilise the mean."""
        sample_count = self.config.samples
        half_shape = len(self.select_sampling_steps()), -(-sample_count // 2), *shape
        if (value_count := 2 * math.prod(half_shape)) > _MAX_NOISE_VALUES:
            raise UserError(
                f"The sampler would draw {value_count:,} values at once, above the limit of {_MAX_NOISE_VALUES:,}. "
                "Lower samples or sampling_steps."
            )
        noise = torch.stack([torch.randn(half_shape, generator=each, device=each.device) for each in generators], 1)
        return torch.cat([noise, -noise], 2)[:, :, :sample_count].flatten(1, 2)

    def reverse_diffusion(self, denoise: Denoise, noise: Tensor) -> Tensor:
        """Sample (row, ...) from `noise` (sampling step, row, ...), whose first entry is the initial latent.

        This is DDIM (Song et al., 2021, Eq. 12) with eta = 1, which over all steps is DDPM's ancestral sampler.
        """
        latent, step_indices = noise[0], torch.arange(len(self.alpha_bars), device=noise.device)
        for index, (step, next_step) in enumerate(pairwise([*self.select_sampling_steps(), -1]), 1):
            alpha_bar, next_alpha_bar = self.schedule[step], self.schedule[next_step]
            variance = (1 - next_alpha_bar) / (1 - alpha_bar) * (1 - alpha_bar / next_alpha_bar)
            gain = math.sqrt(next_alpha_bar / alpha_bar)
            noise_gain = math.sqrt(max(0, 1 - next_alpha_bar - variance)) - gain * math.sqrt(1 - alpha_bar)
            predicted_noise = denoise(latent, step_indices[step : step + 1]).float()
            if self.config.objective == "velocity":
                predicted_noise = math.sqrt(alpha_bar) * predicted_noise + math.sqrt(1 - alpha_bar) * latent
            latent = (gain * latent).add_(predicted_noise, alpha=noise_gain)
            if next_step >= 0:
                latent.add_(noise[index], alpha=math.sqrt(variance))
        return latent
