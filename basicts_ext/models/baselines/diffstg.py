"""DiffSTG (Wen et al., SIGSPATIAL 2023): diffusion over the inputs and the horizon together, denoised by UGnet.

Activations are (row, time, node, feature), which is the channels-last layout of a two-dimensional convolution.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau

from basicts_ext.models.base import Window
from basicts_ext.models.baselines.diffusion import DiffusionArchitecture, DiffusionConfig
from basicts_ext.models.baselines.inputs import fill_recent_inputs, get_targets
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.baselines.propagation import GraphArchitecture, GraphConfig, GraphPropagation
from basicts_ext.models.graphs import compute_transition_matrix
from basicts_ext.models.layers import forward_fill
from basicts_ext.utils.fields import setting

_ACTIVATIONS_PER_CHUNK = 500_000

PRESETS = make_presets(
    {"width": 32, "blocks": 2, "sampling_steps": 40},
    make_paper_schedule(0.002, 8, num_epochs=300, patience=10, objective="noise")
    | {"lr_scheduler": ReduceLROnPlateau, "lr_scheduler_params": {"factor": 0.5, "patience": 5}},
)


@dataclass
class DiffSTGConfig(DiffusionConfig, GraphConfig):
    diffusion_steps: int = setting(200, 2, 1000)
    width: int = setting(8, 4)
    blocks: int = setting(1, 1)  # at each of the two temporal resolutions


def convolve(convolution: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Apply a two-dimensional `convolution` over the time and node axes of (row, time, node, feature)."""
    return convolution(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class CausalConvolution(nn.Module):
    """A residual convolution over the last 3 steps and, as in the authors' code, over 3 consecutive sensor indices."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.convolution: Any = nn.Conv2d(in_width, out_width, 3)
        self.shortcut = nn.Linear(in_width, out_width) if in_width != out_width else None

    def forward(self, hidden: Tensor) -> Tensor:
        weight, bias = self.convolution.weight, self.convolution.bias
        if self.shortcut is None:
            shortcut = torch.eye(len(weight), device=weight.device)
        else:
            shortcut, bias = self.shortcut.weight, self.shortcut.bias + bias
        # The residual connection is added to the kernel's tap at the current step and sensor, which saves a pass.
        weight = weight + F.pad(shortcut[:, :, None, None], (1, 1, 2, 0))
        padded = F.pad(hidden, (0, 0, 0, 0, 2, 0))
        return convolve(lambda inputs: F.conv2d(inputs, weight, bias, padding=(0, 1)), padded)


class ResidualBlock(nn.Module):
    """The spatio-temporal residual block: two temporal convolutions, then a graph convolution."""

    def __init__(self, in_width: int, out_width: int, config: DiffSTGConfig, propagate: GraphPropagation) -> None:
        super().__init__()
        self.propagate = propagate
        self.first, self.second = CausalConvolution(in_width, out_width), CausalConvolution(out_width, out_width)
        self.step_projection = nn.Linear(config.width, out_width)
        self.norm = nn.LayerNorm([config.num_features, out_width])
        self.graph_convolution = nn.Linear(propagate.support_count * out_width, out_width)
        self.shortcut = nn.Linear(in_width, out_width) if in_width != out_width else nn.Identity()

    def forward(self, inputs: Tensor, step_embedding: Tensor) -> Tensor:
        hidden = self.norm(self.second(self.first(inputs) + self.step_projection(step_embedding)[:, None, None]))
        return (hidden + self.graph_convolution(self.propagate(hidden))).relu_() + self.shortcut(inputs)


class UGnet(nn.Module):
    """A U-Net over time with two resolutions. The second has twice the width."""

    step_embeddings: Tensor  # (diffusion_steps, width)

    def __init__(self, config: DiffSTGConfig, graph: sparse.csr_array) -> None:
        super().__init__()
        propagate = GraphPropagation([compute_transition_matrix(weights) for weights in (graph, graph.T)])
        width, count, length = config.width, config.blocks, config.input_len + config.output_len

        def make_blocks(multipliers: list[tuple[int, int]]) -> nn.ModuleList:
            return nn.ModuleList(ResidualBlock(m * width, n * width, config, propagate) for m, n in multipliers)

        self.project = nn.Linear(config.num_channels, width)
        self.fine_down = make_blocks([(1, 1)] * count)
        self.downsample = nn.Conv2d(width, width, (3, 1), (2, 1), (1, 0))
        self.coarse_down = make_blocks([(1, 2)] + [(2, 2)] * (count - 1))
        self.middle = make_blocks([(2, 2)] * 2)
        self.coarse_up = make_blocks([(4, 2)] * count + [(3, 1)])
        self.upsample = nn.ConvTranspose2d(width, width, (4, 1), (2, 1), (1, 0))
        self.fine_up = make_blocks([(2, 1)] * (count + 1))
        self.channel_output, self.time_output = nn.Linear(width, config.num_channels), nn.Linear(2 * length, length)
        angles = torch.arange(config.diffusion_steps).unsqueeze(1) * torch.logspace(0, -4, width // 2)
        embeddings = F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2))
        self.register_buffer("step_embeddings", embeddings, persistent=False)

    def forward(self, latent: Tensor, steps: Tensor, condition: Tensor) -> Tensor:
        """Predict the objective for `latent` (row, time, node, channel). `condition` has the same shape."""
        embedding = self.step_embeddings[steps]
        skips = [self.project(torch.cat([latent, condition], 1))]
        for block in self.fine_down:
            skips.append(block(skips[-1], embedding))
        skips.append(convolve(self.downsample, skips[-1]))
        for block in self.coarse_down:
            skips.append(block(skips[-1], embedding))
        hidden = skips[-1]
        for block in self.middle:
            hidden = block(hidden, embedding)
        for block in self.coarse_up:
            hidden = block(torch.cat([hidden, skips.pop()], -1), embedding)
        hidden = convolve(self.upsample, hidden)
        for block in self.fine_up:
            hidden = block(torch.cat([hidden, skips.pop()], -1), embedding)
        return self.time_output(self.channel_output(hidden).transpose(1, 3)).transpose(1, 3)


class DiffSTG(GraphArchitecture, DiffusionArchitecture):
    beta_power, first_sampling_fraction = 2, 0.8

    def __init__(self, config: DiffSTGConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config, graph)
        self.denoiser = UGnet(config, self.graph)

    def build_condition(self, window: Window) -> Tensor:
        """Return the inputs, followed by zeros in place of the horizon: (batch, time, node, channel)."""
        return F.pad(fill_recent_inputs(window, self.config.input_len), (0, 0, 0, 0, 0, self.config.output_len))

    def compute_loss(self, window: Window) -> tuple[Tensor, Tensor]:
        targets, target_mask = get_targets(window)
        mask = torch.cat([window.observed, target_mask], 1)
        clean = forward_fill(torch.cat([window.values, targets], 1), mask)
        denoise = partial(self.denoiser, condition=self.build_condition(window))
        loss, denoised = self.compute_denoising_loss(denoise, clean, mask)
        return loss, denoised[:, self.config.input_len :]

    def count_paths_per_chunk(self) -> int:
        config = self.config
        return 1 + _ACTIVATIONS_PER_CHUNK // (
            (config.input_len + config.output_len) * config.num_features * config.width
        )

    def draw_samples(self, window: Window, generators: list[torch.Generator]) -> Tensor:
        condition = self.build_condition(window).repeat_interleave(self.config.samples, 0)
        noise = self.draw_noise(generators, condition.shape[1:])
        return self.reverse_diffusion(partial(self.denoiser, condition=condition), noise)[:, self.config.input_len :]
