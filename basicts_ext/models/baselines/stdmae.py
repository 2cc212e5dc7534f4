"""STD-MAE (Gao et al., IJCAI 2024): a temporal and a spatial masked autoencoder, whose states feed Graph WaveNet."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn

from basicts_ext.data.windows import ScaledSeries
from basicts_ext.errors import UserError
from basicts_ext.models.backbones.base import BackboneSpec
from basicts_ext.models.backbones.gwnet import RECEPTIVE_FIELD, GraphWaveNet
from basicts_ext.models.base import SHAPE_FIELDS, ModelConfig, Window
from basicts_ext.models.baselines.inputs import get_inputs_and_calendar
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.baselines.propagation import GraphArchitecture, GraphConfig
from basicts_ext.models.baselines.transformer import PostNormLayer
from basicts_ext.models.layers import encode_positions, forward_fill, masked_mean, unflatten_time
from basicts_ext.models.two_phase import TwoPhaseArchitecture
from basicts_ext.utils.fields import setting

_ENCODER_SHAPE = ("input_len", "patch_len", "encoder_width", "encoder_layers", "encoder_heads", *SHAPE_FIELDS)
_ACTIVATIONS_PER_CHUNK = 200_000  # a chunk of this size fits in the CPU cache

PRESETS = make_presets(
    {"input_len": 2016, "encoder_width": 96, "encoder_layers": 4, "encoder_dropout": 0.1, "backbone_dropout": 0.3},
    make_paper_schedule(0.002, 8, 1e-5, (1, 18, 36, 54, 72), num_epochs=300)
    | {"pretrain_epochs": 200, "pretrain_steps": None, "pretrain_sensors": None},
)


@dataclass
class STDMAEConfig(GraphConfig):
    input_len: int = setting(288, 1)
    patch_len: int = setting(12, 1)
    encoder_width: int = setting(64, 4)
    encoder_layers: int = setting(2, 1)
    encoder_heads: int = setting(4, 1)
    encoder_dropout: float = setting(0.0, 0, 0.9)
    mask_ratio: float = setting(0.25, 0.01, 0.99)
    backbone_width: int = setting(32, 1)
    backbone_dropout: float = setting(0.0, 0, 0.9)


class MaskedAutoencoder(nn.Module):
    """Works on sequences of patches: one sensor's over time, or all sensors' at one time.

    `patches` are (sequence, token, step x channel), and `positions` their encodings (sequence, token, width).
    """

    def __init__(self, config: STDMAEConfig) -> None:
        super().__init__()
        width, patch_width = config.encoder_width, config.patch_len * config.num_channels
        self.mask_ratio, self.gain = config.mask_ratio, math.sqrt(width)
        layer_arguments = width, 4 * width, config.encoder_heads, config.encoder_dropout, config.encoder_dropout
        self.project = nn.Linear(patch_width, width)
        self.layers = nn.ModuleList(PostNormLayer(*layer_arguments) for _ in range(config.encoder_layers))
        self.encoder_norm, self.bridge = nn.LayerNorm(width), nn.Linear(width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.decoder, self.decoder_norm = PostNormLayer(*layer_arguments), nn.LayerNorm(width)
        self.output = nn.Linear(width, patch_width)

    def encode(self, patches: Tensor, positions: Tensor, query_count: int | None = None) -> Tensor:
        """Return the states (sequence, token, width) of all tokens, or of the last `query_count`."""
        tokens = self.gain * (self.project(patches) + positions)
        *inner_layers, last_layer = self.layers
        for layer in inner_layers:
            tokens = layer(tokens)
        return self.encoder_norm(last_layer(tokens, query_count))

    def reconstruct(self, visible_patches: Tensor, positions: Tensor) -> Tensor:
        """Return the patches of the masked tokens, which in `positions` follow the visible ones."""
        visible_count = visible_patches.shape[1]
        masked_count = positions.shape[1] - visible_count
        states = self.bridge(self.encode(visible_patches, positions[:, :visible_count]))
        tokens = torch.cat([states, self.mask_token.expand(len(states), masked_count, -1)], 1) + positions
        return self.output(self.decoder_norm(self.decoder(self.gain * tokens, masked_count)))

    def compute_loss(self, patches: Tensor, observed_mask: Tensor, positions: Tensor) -> Tensor:
        """Mask the same random tokens in every sequence, and return the MAE on their observed values."""
        token_count = patches.shape[1]
        visible_count = token_count - max(1, int(self.mask_ratio * token_count))
        order = torch.rand(token_count, device=patches.device).argsort()
        masked_indices = order[visible_count:]
        reconstruction = self.reconstruct(patches[:, order[:visible_count]], positions[:, order])
        return masked_mean((reconstruction - patches[:, masked_indices]).abs(), observed_mask[:, masked_indices])


class DecoupledAutoencoders(nn.Module):
    positions: Tensor  # (node, patch, width): the two-dimensional sinusoidal encoding

    def __init__(self, config: STDMAEConfig) -> None:
        super().__init__()
        width, (patch_count, remainder) = config.encoder_width, divmod(config.input_len, config.patch_len)
        if remainder or patch_count < 2:
            raise UserError(f"input_len={config.input_len} must hold two or more whole patches of {config.patch_len}.")
        if width % math.lcm(4, config.encoder_heads):
            raise UserError(
                f"encoder_width={width} must be divisible by 4 and by encoder_heads={config.encoder_heads}."
            )
        self.temporal, self.spatial = MaskedAutoencoder(config), MaskedAutoencoder(config)
        indices = torch.cartesian_prod(torch.arange(config.num_features), torch.arange(patch_count))
        positions = encode_positions(indices, width // 2).view(-1, patch_count, width)
        self.register_buffer("positions", positions, persistent=False)

    def patchify(self, values: Tensor) -> Tensor:
        """(batch, time, node, channel) -> (batch, node, patch, step x channel)."""
        return values.transpose(1, 2).reshape(len(values), *self.positions.shape[:2], -1)

    def compute_states(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        """Return both encoders' states of the last patch (batch, node, 2 x width).

        The spatial encoder treats each time on its own, so it reads only the last patch.
        """
        patches = self.patchify(forward_fill(values, observed_mask))
        series = patches.flatten(0, 1)
        sensor_indices = torch.arange(len(series), device=values.device) % len(self.positions)
        chunk_size = 1 + _ACTIVATIONS_PER_CHUNK // self.positions[0].numel() if values.is_cpu else len(series)
        temporal_states = [
            self.temporal.encode(chunk, self.positions[indices], 1)
            for chunk, indices in zip(series.split(chunk_size), sensor_indices.split(chunk_size), strict=True)
        ]
        spatial_states = self.spatial.encode(patches[:, :, -1], self.positions[:, -1])
        return torch.cat([torch.cat(temporal_states).view_as(spatial_states), spatial_states], -1)

    def compute_loss(self, values: Tensor, observed_mask: Tensor, sensor_count: int | None) -> Tensor:
        """Sum both losses, each on the share of its sequences that `sensor_count` is of the sensors."""
        patches = self.patchify(forward_fill(values, observed_mask))
        tensors = patches, self.patchify(observed_mask), self.positions.expand(len(values), -1, -1, -1)
        node_count, losses = len(self.positions), []
        for autoencoder, axis in ((self.temporal, 1), (self.spatial, 2)):
            if patches.shape[3 - axis] > 1:  # masking the only sensor would leave no input
                sample_size = math.ceil(patches.shape[axis] * (sensor_count or node_count) / node_count)
                indices = torch.rand(patches.shape[axis], device=values.device).argsort()[:sample_size]
                sequences = (tensor.transpose(1, axis)[:, indices].flatten(0, 1) for tensor in tensors)
                losses.append(autoencoder.compute_loss(*sequences))
        return torch.stack(losses).sum()


class DecoupledReconstruction:
    """The pre-training task. The autoencoders share no weight, so one phase trains both."""

    def __init__(self, model: "STDMAE", source: ScaledSeries, sensor_count: int | None) -> None:
        self.model, self.source, self.sensor_count = model, source, sensor_count
        train_end = source.series.bounds[0]
        self.origins = torch.arange(min(model.config.input_len, train_end // 2), train_end + 1)

    def draw_cpu_inputs(self, origins: Tensor) -> tuple:
        return ()

    def compute_loss(self, origins: Tensor, *cpu_inputs: Any) -> Tensor:
        rows = origins.to(self.model.lags.device, non_blocking=True).unsqueeze(1) + self.model.lags
        return self.model.autoencoders.compute_loss(*self.source.gather(rows), self.sensor_count)


class STDMAE(GraphArchitecture, TwoPhaseArchitecture):
    def __init__(self, config: STDMAEConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config, graph)
        self.autoencoders, self.state_width = DecoupledAutoencoders(config), 2 * config.encoder_width
        self.backbone_len = min(config.input_len, RECEPTIVE_FIELD - 1)
        shape = ModelConfig(self.backbone_len, config.output_len, *(config[name] for name in SHAPE_FIELDS))
        self.backbone = GraphWaveNet(
            BackboneSpec(
                shape, self.graph, config.backbone_width, config.backbone_dropout, {"adaptive_norm": "columns"}
            )
        )
        skip_width = self.backbone.output_width
        self.state_projections = nn.ModuleList(
            nn.Sequential(
                nn.Linear(config.encoder_width, 2 * skip_width),
                nn.ReLU(),
                nn.Linear(2 * skip_width, skip_width),
                nn.ReLU(),
            )
            for _ in range(2)
        )
        self.head = nn.Linear(skip_width, 2 * skip_width)
        self.output = nn.Linear(2 * skip_width, config.output_len * config.num_channels)

    @property
    def encoder(self) -> DecoupledAutoencoders:
        return self.autoencoders

    def get_encoder_shape(self) -> dict[str, Any]:
        return {"encoder": "STDMAE"} | {key: self.config[key] for key in _ENCODER_SHAPE}

    def build_pretraining_task(self, source: ScaledSeries, sensor_count: int | None) -> DecoupledReconstruction:
        return DecoupledReconstruction(self, source, sensor_count)

    def encode(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        return self.autoencoders.compute_states(values, observed_mask)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        states = self.encode(window.values, window.observed) if window.states is None else window.states
        hidden = self.backbone.compute_skip_sum(*get_inputs_and_calendar(window, self.backbone_len, self.config))
        for project, state in zip(self.state_projections, states.to(hidden.dtype).chunk(2, -1), strict=True):
            hidden = hidden + project(state)
        output = self.output(self.head(hidden.relu()).relu())
        return {"prediction": unflatten_time(output, self.config.num_channels).float()}
