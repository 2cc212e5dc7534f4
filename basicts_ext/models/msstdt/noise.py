"""The correlation of the sampler's noise. The denoiser reads one sensor at a time, so this is what links the sensors.

Slow variations are shared by more sensors than fast ones. The horizon is therefore transformed to cosine frequencies,
and each octave of them has its own correlation between the series, as factors plus a diagonal. Every variance is 1, so
one series' noise stays white, and the distribution of its paths is the denoiser's own.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_FACTOR_COUNT = 64
_MAX_LATENT = 4.0  # in root mean squares of the series
_EPSILON = 1e-6


class NoiseCorrelation(nn.Module):
    """A series is one channel of one sensor. Until `fit` is called, the series are independent."""

    basis: Tensor  # (frequency, horizon): the orthonormal DCT-II
    loadings: Tensor  # (band, factor, series)
    residual_stds: Tensor  # (band, series)

    def __init__(self, horizon: int, series_count: int) -> None:
        super().__init__()
        self.band_sizes = [min(2**band, horizon + 1 - 2**band) for band in range(horizon.bit_length())]
        self.factor_count = min(series_count, _MAX_FACTOR_COUNT)
        steps = torch.arange(horizon, dtype=torch.float64)
        basis = torch.cos(steps[:, None] * (steps + 0.5) * (math.pi / horizon))
        self.register_buffer("basis", (basis / basis.norm(dim=1, keepdim=True)).float(), persistent=False)
        self.register_buffer("loadings", torch.zeros(len(self.band_sizes), self.factor_count, series_count))
        self.register_buffer("residual_stds", torch.ones(len(self.band_sizes), series_count))

    def forward(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        """Correlate white `noise` (draw, horizon, path, series). The CPU `generator` draws the factors."""
        path_count = noise.shape[2]
        factor_noise = torch.randn(*noise.shape[:3], self.factor_count, generator=generator)
        # The last factor is the largest, and decides a sum over many sensors. With orthogonal draws of it, the
        # variance of such a sum over few paths is close to its expectation.
        for block in factor_noise[..., -1].split(path_count, 1):
            left, _, right = torch.linalg.svd(block, full_matrices=False)
            block.copy_(path_count**0.5 * left @ right)
        factor_noise = factor_noise.to(noise.device, non_blocking=True)
        bands = zip(noise.split(self.band_sizes, 1), factor_noise.split(self.band_sizes, 1), strict=True)
        spectrum = torch.cat(
            [
                torch.addcmul(factors @ self.loadings[band], residuals, self.residual_stds[band])
                for band, (residuals, factors) in enumerate(bands)
            ],
            1,
        )
        return (self.basis.T @ spectrum.flatten(2)).view_as(noise)

    def fit(self, latents: Tensor) -> None:
        """Fit to `latents` (window, horizon, series) on the CPU, NaN where missing."""
        for _ in range(2):  # outliers inflate the first scale
            scale = latents.square().nanmean((0, 1)).sqrt().clamp(min=_EPSILON)
            latents = (latents / scale).clamp(-_MAX_LATENT, _MAX_LATENT)
        spectrum = self.basis.cpu() @ _impute_latents(latents)
        for index, band in enumerate(spectrum.split(self.band_sizes, 1)):
            band = F.normalize(band.flatten(0, 1).double(), dim=0)  # (observation, series)
            eigenvalues, vectors = torch.linalg.eigh(band.T @ band)
            loadings = (vectors * eigenvalues.clamp(min=0).sqrt()).T[-self.factor_count :]
            loadings *= loadings.gather(1, loadings.abs().argmax(1, keepdim=True)).sign()  # eigh's signs are arbitrary
            self.loadings[index] = loadings
            self.residual_stds[index] = (1 - loadings.square().sum(0)).clamp(min=0).sqrt()


def _impute_latents(latents: Tensor) -> Tensor:
    """Fill each NaN of (window, horizon, series) from a random other series of that window, or else with noise.

    Zeros would make a sensor with few validation readings look independent of the others.
    """
    generator = torch.Generator().manual_seed(0)
    weights = (~latents.isnan()).sum(1) + _EPSILON
    donors = torch.multinomial(weights, latents.shape[2], replacement=True, generator=generator)
    latents = latents.where(~latents.isnan(), latents.gather(2, donors.unsqueeze(1).expand_as(latents)))
    return latents.where(~latents.isnan(), torch.randn(latents.shape, generator=generator))
