"""ST-Norm (Deng et al., KDD 2021): a WaveNet whose layers also read temporally and spatially normalised features.

Activations are (time, batch, node, feature).
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.errors import UserError
from basicts_ext.models.backbones.base import append_time_of_day
from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.baselines.inputs import get_inputs_and_calendar
from basicts_ext.models.baselines.layers import TemporalConvolution, compute_tanh
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.layers import unflatten_time
from basicts_ext.utils.fields import setting

_BLOCK_DILATIONS = (1, 2)

PRESETS = make_presets({"width": 32}, make_paper_schedule(0.002, 64, 1e-4, (1, 50)))


@dataclass
class STNormConfig(ModelConfig):
    width: int = setting(16, 1)
    blocks: int = setting(4, 1)


class SpatialNorm(nn.Module):
    """Standardises each feature over the sensors, with the unbiased variance."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, hidden: Tensor) -> Tensor:
        centred = hidden - hidden.mean(2, keepdim=True)
        variance = (centred * centred).sum(2, keepdim=True) / max(1, hidden.shape[2] - 1)
        return torch.addcmul(self.bias, centred, self.weight * (variance + 1e-5).rsqrt()).to(hidden.dtype)


class NormalisedGate(nn.Module):
    """A gated dilated convolution of the features and their two normalisations."""

    def __init__(self, node_count: int, width: int, dilation: int) -> None:
        super().__init__()
        # Temporal normalisation is batch normalisation with separate statistics for each sensor.
        self.temporal_norm, self.spatial_norm = nn.BatchNorm1d(node_count * width), SpatialNorm(width)
        self.convolution = TemporalConvolution(3 * width, 2 * width, 2, dilation)

    def forward(self, hidden: Tensor) -> Tensor:
        temporal = self.temporal_norm(hidden.flatten(2).flatten(0, 1)).view_as(hidden)
        signal, gate = self.convolution(hidden, temporal, self.spatial_norm(hidden)).chunk(2, -1)
        return compute_tanh(signal) * gate.contiguous().sigmoid()


class STNorm(Architecture):
    def __init__(self, config: STNormConfig) -> None:
        super().__init__(config)
        width, dilations = config.width, _BLOCK_DILATIONS * config.blocks
        self.receptive_field = 1 + sum(dilations)
        if config.input_len > self.receptive_field:
            raise UserError(
                f"blocks={config.blocks} reads {self.receptive_field} steps, fewer than input_len={config.input_len}. "
                f"Each further block reads {sum(_BLOCK_DILATIONS)} more."
            )
        self.start = nn.Linear(config.num_channels + 1, width)
        self.gates = nn.ModuleList(NormalisedGate(config.num_features, width, dilation) for dilation in dilations)
        self.skips = nn.ModuleList(nn.Linear(width, width) for _ in dilations)
        # Only skip connections leave the stack, so the last layer needs no residual projection.
        self.residuals = nn.ModuleList(nn.Linear(width, width) for _ in dilations[1:])
        self.head = nn.Linear(width, width)
        self.output = nn.Linear(width, config.output_len * config.num_channels)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        inputs = append_time_of_day(*get_inputs_and_calendar(window, self.config.input_len, self.config)).transpose(
            0, 1
        )
        hidden = self.start(F.pad(inputs, (0, 0, 0, 0, 0, 0, self.receptive_field - len(inputs), 0)))
        skips = []
        for index, (gate, skip) in enumerate(zip(self.gates, self.skips, strict=True)):
            gated = gate(hidden)
            skips.append(skip(gated[-1]))
            if index < len(self.residuals):
                hidden = self.residuals[index](gated) + hidden[-len(gated) :]
        output = self.output(self.head(torch.stack(skips).sum(0).relu()).relu())
        return {"prediction": unflatten_time(output, self.config.num_channels).float()}
