"""The MS-STDT model. Each scale predicts a mean and a standard deviation, and diffusion samples the residual.

With `diffusion_target="values"` the mean is 0 and the deviation 1, and the point forecast is the samples' mean.
"""

from dataclasses import dataclass
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.base import Architecture, Window
from basicts_ext.models.layers import (
    SensorTimeEmbedding,
    compute_noise_seeds,
    fill_gaps,
    flatten_time,
    get_compute_dtype,
    make_small_init_linear,
    masked_mean,
    normalise_layer,
)
from basicts_ext.models.msstdt import structure
from basicts_ext.models.msstdt.config import MSSTDTConfig, validate_config
from basicts_ext.models.msstdt.denoiser import Denoiser
from basicts_ext.models.msstdt.encoder import MultiScaleEncoder
from basicts_ext.models.msstdt.fusion import Resolution, ScaleFusion, fuse_scales
from basicts_ext.models.msstdt.noise import NoiseCorrelation
from basicts_ext.models.msstdt.value_masks import draw_drop_mask
from basicts_ext.models.seasonal import SeasonalLookback

_AUXILIARY_WEIGHT = 0.05  # of each auxiliary loss, relative to the point forecast's
_MIN_STD = 0.005
_MAX_RESIDUAL = 8.0  # in standard deviations; larger outliers would dominate the denoiser's squared error
_FUSION_LOSS_PROBABILITY = 0.125  # that a training step draws samples for the fusion loss
_PATHS_PER_CHUNK = 8192  # samples x series; a chunk of this size fits in the CPU cache


@dataclass
class ScaleEncodings:
    """The encoder's outputs for a batch, for each scale. A series is one sensor in one window."""

    contexts: list[Tensor]  # (series, context_width)
    means: list[Tensor]  # (series, channel, block)
    stds: list[Tensor]  # (series, channel, block)
    weights: Tensor  # (scale, series, 1, horizon)

    def select_series(self, index: Tensor | slice) -> "ScaleEncodings":
        parts = ([tensor[index] for tensor in part] for part in (self.contexts, self.means, self.stds))
        return ScaleEncodings(*parts, self.weights[:, index])  # type: ignore[call-arg, arg-type]


def flatten_series(values: Tensor) -> Tensor:
    """(batch, time, node, channel) -> (batch x node, channel, time)."""
    return values.permute(0, 2, 3, 1).flatten(0, 1)


class MSSTDT(Architecture):
    supports_graph = supports_samples = has_own_loss = True
    inference_settings = ("samples", "sampler", "sampling_steps")
    distance: Tensor  # (node, node), in hops or grid cells
    unit: Tensor  # (node, channel): the scaler's `unit`, which weights errors in proportion to the original units

    def __init__(self, config: MSSTDTConfig, graph: sparse.csr_array | None = None) -> None:
        validate_config(config)
        super().__init__(config)
        node_count, channel_count, width = config.num_features, config.num_channels, config.context_width
        self.seasonal = SeasonalLookback(config)
        self.lags = self.seasonal.join(self.lags)
        self.lag_anchors = self.seasonal.get_lag_anchors(self.lags)
        self.from_seasons = nn.Linear(self.seasonal.steps * channel_count, width) if self.seasonal.steps else None
        self.identities = SensorTimeEmbedding(node_count, config.steps_per_day, width) if config.identities else None
        self.encoder = MultiScaleEncoder(config)
        # Without guidance or point heads, the coarse scales have no forecast. They only add to the context.
        self.merges_contexts = config.diffuses_values and config.ablation == "no_gdpm"
        output_scale_count = 1 if self.merges_contexts else config.scale_count
        resolutions = [Resolution(config.output_len, scale) for scale in range(output_scale_count)]
        self.resolutions: Any = nn.ModuleList(resolutions)
        # `spread_output` predicts the standard deviations, and `restore_output` reconstructs the dropped inputs.
        self.mean_output, self.spread_output = (
            nn.ModuleList(
                make_small_init_linear(width, channel_count * resolution.block_count)
                for resolution in resolutions
                if not config.diffuses_values
            )
            for _ in range(2)
        )
        self.restore_output = nn.ModuleList(
            nn.Linear(width, channel_count * config.input_len) for _ in self.resolutions
        )
        self.denoiser = Denoiser(config)
        self.noise_correlation = (
            NoiseCorrelation(config.output_len, channel_count * node_count) if config.correlated_noise else None
        )
        has_fusion = output_scale_count > 1 and config.ablation != "no_msfo"
        self.fusion = ScaleFusion(config.output_len, config.scale_count, width) if has_fusion else None
        self.use_fusion_loss: bool | None = None  # a runner may set it from `draw_fusion_flag` before the step
        self.graph = sparse.csr_array((node_count, node_count)) if graph is None else graph
        self.register_buffer("distance", torch.zeros(node_count, node_count, dtype=torch.uint8))
        self.register_buffer("unit", torch.ones(node_count, channel_count))

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        self.unit.copy_(stats["unit"])
        self.distance.copy_(structure.compute_distances(self.graph, grid))
        self.encoder.eigenvectors.copy_(structure.compute_laplacian_eigenvectors(self.graph))
        short_range = structure.SHORT_RANGE_CELLS if grid else structure.SHORT_RANGE_HOPS
        self.encoder.graph_masks[0] = self.distance < short_range
        self.encoder.graph_masks[1] = structure.find_similar_sensors(values, observed_mask, self.config.slots_per_day)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        batch_size, _, node_count, _ = window.values.shape
        config, drop_mask = self.config, None
        if window.targets is not None:
            drop_mask = draw_drop_mask(
                batch_size, config.input_len, self.distance, config.mask_ratio, config.mask_share
            )
        encodings = self.encode(window, drop_mask)
        with torch.autocast(window.values.device.type, enabled=False):
            point = fuse_scales(encodings.means, encodings.weights, self.resolutions)
            output = {"prediction": point.unflatten(0, (batch_size, node_count)).permute(0, 3, 1, 2)}
            if drop_mask is not None:
                output["loss"] = self._compute_loss(window, drop_mask, encodings, point)
            # A training step draws no samples, so with `diffuses_values` its prediction stays 0.
            if window.sample or (config.diffuses_values and drop_mask is None):
                samples = self.sample(encodings, window.calendar)
                output |= {"samples": samples} if window.sample else {}
                output |= {"prediction": samples.mean(-1)} if config.diffuses_values else {}
        return output

    def encode(self, window: Window, drop_mask: Tensor | None = None) -> ScaleEncodings:
        """Encode `window`, without the recent inputs where `drop_mask` (batch, time, node) is true."""
        dtype, recent = get_compute_dtype(window.values), slice(-self.config.input_len, None)
        input_mask = window.observed[:, recent]
        input_mask = input_mask if drop_mask is None else input_mask & ~drop_mask.unsqueeze(-1)
        values = fill_gaps(window.values[:, recent] * input_mask, input_mask.float())
        static_context = values.new_zeros(len(values), values.shape[2], self.config.context_width, dtype=dtype)
        if self.from_seasons is not None:
            static_context = static_context + self.from_seasons(flatten_time(self.seasonal(window)))
        if self.identities is not None:
            static_context = static_context + self.identities(window.calendar)
        contexts = self.encoder(values.to(dtype), input_mask.to(dtype), window.calendar, static_context)

        level = flatten_series(values[:, -3:].mean(1, keepdim=True))
        contexts = [context.flatten(0, 1) for context in contexts]
        if self.merges_contexts:
            contexts = [torch.stack(contexts).sum(0)]
        shape = len(level), self.config.num_channels, -1
        means = [level + head(context).view(shape) for head, context in zip(self.mean_output, contexts, strict=False)]
        contexts = [normalise_layer(context) for context in contexts]
        stds = [
            F.softplus(head(context).float().view(shape) - 1) + _MIN_STD
            for head, context in zip(self.spread_output, contexts, strict=False)
        ]
        if self.config.diffuses_values:  # it has no heads
            means = [level.new_zeros(*shape[:2], resolution.block_count) for resolution in self.resolutions]
            stds = [torch.ones_like(mean) for mean in means]
        if self.fusion is None:
            weights = level.new_full((len(contexts), len(level), 1, 1), 1 / len(contexts))
        else:
            weights = self.fusion(contexts).float()
        return ScaleEncodings([context.float() for context in contexts], means, stds, weights)

    def draw_samples(self, encodings: ScaleEncodings, noise: Tensor, trace: list[Tensor] | None = None) -> Tensor:
        """Noise (draw, horizon, channel, sample, series) -> fused samples (sample, series, channel, horizon)."""
        return fuse_scales(self._draw_scale_samples(encodings, noise, trace), encodings.weights, self.resolutions)

    def compute_scale_forecasts(self, window: Window) -> list[Tensor]:
        """Return each scale's point forecast (series, channel, block), before fusion."""
        encodings = self.encode(window)
        if not self.config.diffuses_values:
            return encodings.means
        noise = self.draw_noise(window.calendar, self.config.noise_draw_count)
        return [samples.mean(0) for samples in self._draw_scale_samples(encodings, noise)]

    def _draw_scale_samples(
        self, encodings: ScaleEncodings, noise: Tensor, trace: list[Tensor] | None = None
    ) -> list[Tensor]:
        """Return each scale's samples (sample, series, channel, block).

        The scales share their noise: an average of independent samples would underestimate the variance.
        """
        samples: list[Tensor] = []
        for scale, resolution in enumerate(self.resolutions):
            if scale and self.config.ablation == "no_gdpm":
                samples.append(encodings.means[scale] + resolution.pool(samples[0] - encodings.means[0]))
                continue
            scale_noise = resolution.pool_noise(noise) if scale else noise
            residuals = self.denoiser.sample(scale_noise.flatten(3), encodings.contexts[scale], scale, trace)
            residuals = residuals.unflatten(2, noise.shape[3:]).permute(2, 3, 1, 0).contiguous()
            samples.append(torch.addcmul(encodings.means[scale], encodings.stds[scale], residuals))
        return samples

    def draw_noise(self, calendar: Tensor, draw_count: int) -> Tensor:
        """Return (draw, horizon, channel, sample, batch x node), in antithetic pairs to stabilise the quantiles.

        Each window's noise is seeded by its time of week, so a forecast does not depend on its batch.
        """
        config = self.config
        shape = draw_count, config.output_len, config.num_channels, -(-config.samples // 2), config.num_features
        windows = []
        for seed in compute_noise_seeds(calendar):
            generator = torch.Generator().manual_seed(seed)
            noise = torch.randn(shape, generator=generator).to(calendar.device, non_blocking=True)
            if self.noise_correlation is not None:
                noise = self.noise_correlation(noise.transpose(2, 3).flatten(3), generator)
                noise = noise.unflatten(3, (config.num_channels, -1)).transpose(2, 3)
            windows.append(noise)
        noise = torch.cat(windows, -1)
        return torch.cat([noise, -noise], 3)[:, :, :, : config.samples]

    @torch.no_grad()
    def compute_latents(self, window: Window, targets: Tensor, target_mask: Tensor) -> Tensor:
        """Return the noise (batch, horizon, channel x node) that the sampler maps to `targets`; NaN where missing.

        `targets` and `target_mask` are (batch, horizon, node, channel). The finest scale stands for the fused ones.
        """
        encodings, target_mask = self.encode(window), flatten_series(target_mask)
        point = fuse_scales(encodings.means, encodings.weights, self.resolutions)
        residuals = self._clamp_residuals((flatten_series(targets) - point) * target_mask / encodings.stds[0])
        latents = self.denoiser.invert(residuals.permute(2, 1, 0).contiguous(), encodings.contexts[0])
        latents = latents.where(target_mask.permute(2, 1, 0), torch.nan)
        return latents.unflatten(2, (len(targets), -1)).permute(2, 0, 1, 3).flatten(2)

    def _clamp_residuals(self, residuals: Tensor) -> Tensor:
        return residuals if self.config.diffuses_values else residuals.clamp(-_MAX_RESIDUAL, _MAX_RESIDUAL)

    def sample(self, encodings: ScaleEncodings, calendar: Tensor) -> Tensor:
        """Return samples (batch, horizon, node, channel, sample)."""
        config, node_count = self.config, self.config.num_features
        draw_count = config.noise_draw_count
        path_count = _PATHS_PER_CHUNK * (64 if calendar.is_cuda and draw_count == 1 else 1)
        chunk_size = max(1, path_count // (node_count * config.samples))
        chunks = [
            self.draw_samples(
                encodings.select_series(slice(start * node_count, (start + chunk_size) * node_count)),
                self.draw_noise(chunk_calendar, draw_count),
            )
            for start, chunk_calendar in zip(
                range(0, len(calendar), chunk_size), calendar.split(chunk_size), strict=True
            )
        ]
        samples = [chunk.unflatten(1, (-1, node_count)).permute(1, 4, 2, 3, 0).contiguous() for chunk in chunks]
        return torch.cat(samples)

    def _compute_loss(self, window: Window, drop_mask: Tensor, encodings: ScaleEncodings, point: Tensor) -> Tensor:
        assert window.targets is not None
        config, targets = self.config, flatten_series(window.targets)
        if window.target_mask is None:
            target_mask = torch.ones_like(targets, dtype=torch.bool)
        else:
            target_mask = flatten_series(window.target_mask)
        unit = self.unit.repeat(len(window.targets), 1).unsqueeze(-1)
        recent = slice(-config.input_len, None)
        inputs = flatten_series(window.values[:, recent])
        reconstruction_mask = flatten_series(window.observed[:, recent] & drop_mask.unsqueeze(-1))
        series_indices = torch.randperm(len(targets), device=targets.device)[: config.diffusion_series]

        has_heads = not config.diffuses_values
        loss = masked_mean((point - targets).abs() * unit, target_mask) if has_heads else point.new_zeros(())
        for scale, (resolution, weight) in enumerate(zip(self.resolutions, config.scale_weights, strict=False)):
            context, std = encodings.contexts[scale], encodings.stds[scale]
            block_mask = resolution.pool(target_mask.float()) > 0.999  # blocks with no missing target
            error = resolution.pool(targets) - encodings.means[scale]
            # Laplace negative log-likelihood. The error is detached, so it trains only `std`.
            residuals = error.detach() * block_mask / std
            auxiliary_loss = masked_mean(2**0.5 * residuals.abs() + std.log(), block_mask) if has_heads else 0
            reconstruction = self.restore_output[scale](context).view_as(inputs)
            auxiliary_loss = auxiliary_loss + masked_mean((reconstruction - inputs).abs(), reconstruction_mask)
            if not scale or config.ablation != "no_gdpm":
                clean = self._clamp_residuals(residuals.detach()[series_indices]).permute(2, 1, 0)
                denoising_loss = self.denoiser.compute_loss(
                    clean.contiguous(), block_mask[series_indices].permute(2, 1, 0), context[series_indices], scale
                )
                auxiliary_loss = auxiliary_loss + denoising_loss
            if has_heads:
                scale_loss = masked_mean(error.abs() * unit, block_mask)
                loss = loss + weight * (0.5 * scale_loss + _AUXILIARY_WEIGHT * auxiliary_loss)
            else:
                loss = loss + weight * auxiliary_loss
        if self.draw_fusion_flag() if self.use_fusion_loss is None else self.use_fusion_loss:
            crps = self._compute_fusion_crps(encodings.select_series(series_indices), targets[series_indices])
            crps = crps * unit[series_indices]
            loss = loss + _AUXILIARY_WEIGHT / _FUSION_LOSS_PROBABILITY * masked_mean(crps, target_mask[series_indices])
        return loss

    def draw_fusion_flag(self) -> bool:
        """Draw whether this training step includes the fusion loss."""
        return self.fusion is not None and bool(torch.rand(()) < _FUSION_LOSS_PROBABILITY)

    def _compute_fusion_crps(self, encodings: ScaleEncodings, targets: Tensor) -> Tensor:
        """Return an unbiased two-sample estimate of the fused CRPS. Gradients reach only the fusion weights."""
        series_count, channel_count, horizon = targets.shape
        detached = (
            [tensor.detach() for tensor in part] for part in (encodings.contexts, encodings.means, encodings.stds)
        )
        noise = torch.randn(1, horizon, channel_count, 2, series_count, device=targets.device)
        encodings = ScaleEncodings(*detached, encodings.weights)  # type: ignore[call-arg, arg-type]
        samples = self.draw_samples(encodings, noise)
        return (samples - targets).abs().mean(0) - (samples[0] - samples[1]).abs() / 2
