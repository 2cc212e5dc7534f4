"""TimeGrad (Rasul et al., ICML 2021): an LSTM conditions a diffusion model of the next step's vector of all series."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.base import Window
from basicts_ext.models.baselines.diffusion import DiffusionArchitecture, DiffusionConfig
from basicts_ext.models.baselines.inputs import get_targets
from basicts_ext.models.baselines.layers import apply_dropout, compute_tanh
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.layers import forward_fill
from basicts_ext.utils.fields import setting

_SLOPE = 0.4  # of every leaky ReLU
_STEP_FREQUENCY_COUNT, _STEP_WIDTH, _CONTEXT_WIDTH, _TIME_FEATURE_COUNT = 16, 64, 100, 6
_MIN_SCALE = 0.05  # in standard deviations: a context of zeros has a mean of 0
_SERIES_PER_CHUNK = 16_000  # paths x series

PRESETS = make_presets(
    {"blocks": 8, "samples": 100, "sampling_steps": 100},
    make_paper_schedule(0.001, 64, patience=10, mean_scaling=True, objective="noise"),
)


@dataclass
class TimeGradConfig(DiffusionConfig):
    width: int = setting(40, 1)  # of the LSTM
    layers: int = setting(2, 1)
    dropout: float = setting(0.1, 0, 0.9)
    denoiser_width: int = setting(8, 1)
    blocks: int = setting(4, 1)
    mean_scaling: bool = False  # divides each series by its mean magnitude over the last `input_len` steps


def select_input_lags(steps_per_day: float) -> list[int]:
    """Return the lags that the LSTM reads at each step: the authors' for minutely, hourly and daily data."""
    if steps_per_day > 24:
        return [1, 4, 12, 24, 48]
    seasons = (1, 7) if steps_per_day > 1 else (7, 14)
    return sorted({1, *(max(1, round(days * steps_per_day)) for days in seasons)})


def convolve_taps(layer: nn.Linear, taps: list[Tensor]) -> Tensor:
    """Apply `layer` to the concatenation of `taps`, each (feature, row, position), along the first axis."""
    inputs = torch.cat(taps) if len(taps) > 1 else taps[0]
    return torch.addmm(layer.bias.unsqueeze(1), layer.weight, inputs.flatten(1)).unflatten(1, inputs.shape[1:])


class DenoiserBlock(nn.Module):
    """A gated, dilated, circular convolution over the series, on (feature, row, position)."""

    def __init__(self, width: int, dilation: int, is_last: bool) -> None:
        super().__init__()
        self.dilation, self.is_last = dilation, is_last
        self.step_projection = nn.Linear(_STEP_WIDTH, width)
        self.convolution = nn.Linear(3 * width + 1, 2 * width)  # the last input is the condition
        # Only skip connections leave the stack, so the last block has no residual half.
        self.project = nn.Linear(width, width if is_last else 2 * width)
        nn.init.kaiming_normal_(self.convolution.weight[:, -1:])
        nn.init.kaiming_normal_(self.project.weight)

    def forward(self, hidden: Tensor, step_embedding: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next block's input, and the skip connection."""
        inputs = hidden + self.step_projection(step_embedding).T.unsqueeze(2)
        taps = [inputs.roll(self.dilation, 2), inputs, inputs.roll(-self.dilation, 2), condition]
        gate, signal = convolve_taps(self.convolution, taps).chunk(2)
        output = F.leaky_relu(convolve_taps(self.project, [gate.sigmoid() * compute_tanh(signal)]), _SLOPE)
        if self.is_last:
            return hidden, output
        residual, skip = output.chunk(2)
        return (hidden + residual) * math.sqrt(0.5), skip


class Denoiser(nn.Module):
    step_encodings: Tensor  # (diffusion_steps, 2 x frequency)
    padded_indices: Tensor  # (series + 4,): the circular padding that the two unpadded output convolutions consume

    def __init__(self, config: TimeGradConfig, series_count: int) -> None:
        super().__init__()
        width, inner_width = config.denoiser_width, max(1, series_count // 2)
        self.start = nn.Linear(1, width)
        self.embed_step = nn.Sequential(
            nn.Linear(2 * _STEP_FREQUENCY_COUNT, _STEP_WIDTH), nn.SiLU(), nn.Linear(_STEP_WIDTH, _STEP_WIDTH), nn.SiLU()
        )
        self.upsample = nn.Sequential(
            nn.Linear(config.width, _CONTEXT_WIDTH),
            nn.Linear(_CONTEXT_WIDTH, inner_width),
            nn.LeakyReLU(_SLOPE),
            nn.Linear(inner_width, series_count),
            nn.LeakyReLU(_SLOPE),
        )
        self.blocks = nn.ModuleList(
            DenoiserBlock(width, 2 ** (index % 2), index == config.blocks - 1) for index in range(config.blocks)
        )
        self.head, self.output = nn.Linear(3 * width, width), nn.Linear(3 * width, 1)
        nn.init.kaiming_normal_(self.start.weight)
        nn.init.kaiming_normal_(self.head.weight)
        nn.init.zeros_(self.output.weight)
        frequencies = 10.0 ** (torch.arange(_STEP_FREQUENCY_COUNT) * 4.0 / _STEP_FREQUENCY_COUNT)
        angles = torch.arange(config.diffusion_steps).unsqueeze(1) * frequencies
        self.register_buffer("step_encodings", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)
        self.register_buffer("padded_indices", torch.arange(-2, series_count + 2) % series_count, persistent=False)

    def build_condition(self, states: Tensor) -> Tensor:
        """Map the LSTM's `states` (row, width) to (1, row, position)."""
        return self.upsample(states).index_select(1, self.padded_indices).unsqueeze(0)

    def forward(self, latent: Tensor, steps: Tensor, condition: Tensor) -> Tensor:
        """Predict the objective for `latent` (row, series)."""
        embedding, skips = self.embed_step(self.step_encodings[steps]), []
        hidden = F.leaky_relu(convolve_taps(self.start, [latent[None, :, self.padded_indices]]), _SLOPE)
        for block in self.blocks:
            hidden, skip = block(hidden, embedding, condition)
            skips.append(skip)
        hidden = sum(skips[1:], skips[0]) / math.sqrt(len(skips))
        hidden = F.leaky_relu(convolve_taps(self.head, split_taps(hidden)), _SLOPE)
        return convolve_taps(self.output, split_taps(hidden))[0]


def split_taps(hidden: Tensor) -> list[Tensor]:
    """Return the three taps of an unpadded convolution over the last axis."""
    return [hidden[..., :-2], hidden[..., 1:-1], hidden[..., 2:]]


class TimeGrad(DiffusionArchitecture):
    """A series is one channel of one sensor. `input_len` is the context that the LSTM is unrolled over."""

    offset: Tensor  # (series,): mean / std, which converts a z-score to a multiple of the reading

    def __init__(self, config: TimeGradConfig) -> None:
        super().__init__(config)
        series_count, self.input_lags = (
            config.num_features * config.num_channels,
            select_input_lags(config.steps_per_day),
        )
        self.lags = torch.arange(-config.input_len - self.input_lags[-1], 0)
        self.series_embedding = nn.Parameter(torch.randn(series_count))
        in_width = (len(self.input_lags) + 1) * series_count + _TIME_FEATURE_COUNT
        # Separate layers, because a CUDA graph cannot capture the random state of cuDNN's dropout.
        self.layers = nn.ModuleList(
            nn.LSTM(config.width if index else in_width, config.width, batch_first=True)
            for index in range(config.layers)
        )
        self.denoiser = Denoiser(config, series_count)
        self.register_buffer("offset", torch.zeros(series_count))

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        if self.config.mean_scaling:
            self.offset.copy_((stats["mean"] / stats["std"]).flatten())

    def scale_values(self, values: Tensor, observed_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the filled and scaled look-back and any targets (batch, time, series), and the scale."""
        values = forward_fill(values, observed_mask).flatten(2) + self.offset
        scale = values[:, len(self.lags) - self.config.input_len : len(self.lags)].abs().mean(1, keepdim=True)
        scale = scale.clamp(min=_MIN_SCALE) if self.config.mean_scaling else torch.ones_like(scale)
        return values / scale, scale

    def unscale_values(self, values: Tensor, scale: Tensor) -> Tensor:
        """(row, horizon, series) -> z-scores (row, horizon, node, channel)."""
        return (values * scale - self.offset).unflatten(2, (self.config.num_features, -1))

    def encode_time(self, window: Window) -> Tensor:
        """Return the phases of the hour, day and week over the context and the horizon: (batch, time, 6)."""
        step_count = self.config.input_len + self.config.output_len
        time_of_day, weekday = window.get_calendar_through_horizon(step_count, self.config).unbind(-1)
        angles = 2 * math.pi * torch.stack([24 * time_of_day, time_of_day, weekday], -1)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def unroll(self, history: Tensor, time_features: Tensor, states: list[Any]) -> Tensor:
        """Run the LSTM for the steps of `time_features`, of which the last directly follows `history`.

        `history` is (row, time, series). Returns (row, step, width), and updates each layer's entry of `states`.
        """
        step_count, end = time_features.shape[1], history.shape[1] + 1
        lagged = [history[:, end - lag - step_count : end - lag] for lag in self.input_lags]
        hidden = torch.cat([*lagged, self.series_embedding.expand_as(lagged[0]), time_features], -1)
        with torch.autocast(hidden.device.type, enabled=False):  # not every CPU has a bfloat16 LSTM kernel
            for index, layer in enumerate(self.layers):
                hidden = apply_dropout(hidden, self.config.dropout, self.training and index > 0)
                hidden, states[index] = layer(hidden, states[index])
        return hidden

    def compute_loss(self, window: Window) -> tuple[Tensor, Tensor]:
        """As in the authors' code, the loss covers the context's steps as well as the horizon's."""
        targets, target_mask = get_targets(window)
        mask, time_features = torch.cat([window.observed, target_mask], 1), self.encode_time(window)
        values, scale = self.scale_values(torch.cat([window.values, targets], 1), mask)
        states = self.unroll(values[:, :-1], time_features, [None] * len(self.layers))
        denoise = partial(self.denoiser, condition=self.denoiser.build_condition(states.flatten(0, 1)))
        clean, mask = (tensor[:, -states.shape[1] :].flatten(2).flatten(0, 1) for tensor in (values, mask))
        loss, denoised = self.compute_denoising_loss(denoise, clean, mask)
        return loss, self.unscale_values(denoised.unflatten(0, states.shape[:2])[:, self.config.input_len :], scale)

    def count_paths_per_chunk(self) -> int:
        return 1 + _SERIES_PER_CHUNK // (len(self.offset) + len(self.lags))

    def draw_samples(self, window: Window, generators: list[torch.Generator]) -> Tensor:
        repeat = partial(torch.repeat_interleave, repeats=self.config.samples)
        history, scale = self.scale_values(window.values, window.observed)
        context_features, horizon_features = self.encode_time(window).tensor_split([self.config.input_len], 1)
        states: list[Any] = [None] * len(self.layers)
        self.unroll(history[:, :-1], context_features, states)
        states = [tuple(repeat(part, dim=1) for part in state) for state in states]
        history = repeat(history, dim=0)
        for time_features in repeat(horizon_features, dim=0).split(1, 1):
            condition = self.denoiser.build_condition(self.unroll(history, time_features, states)[:, 0])
            noise = self.draw_noise(generators, history.shape[2:])
            step_values = self.reverse_diffusion(partial(self.denoiser, condition=condition), noise)
            history = torch.cat([history, step_values.unsqueeze(1)], 1)
        return self.unscale_values(history[:, len(self.lags) :], repeat(scale, dim=0))
