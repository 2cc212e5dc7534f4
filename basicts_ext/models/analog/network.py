"""AnalogNet's pre-trained part. None of its weights depends on the sensor count, the step or the horizon."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.analog.bank import AnalogInputs
from basicts_ext.models.analog.config import BLOCK_LEN, AnalogNetConfig
from basicts_ext.models.analog.neighbours import NeighbourAverager
from basicts_ext.models.analog.pooling import AnalogPooling, PooledWindow
from basicts_ext.models.layers import GatedMLP, drop_rows, make_small_init_linear, normalise_layer

_SIDE_COUNT = 9  # quantiles on each side of the median: 0.05 to 0.95 in all
_MESSAGE_WIDTH = 48
_RESIDUAL_DECAY_DAYS = 1 / 6


class MixingBlock(nn.Module):
    def __init__(self, config: AnalogNetConfig) -> None:
        super().__init__()
        self.mlp = GatedMLP(config.width, config.inner_width, config.dropout)
        self.message = nn.Linear(config.width, _MESSAGE_WIDTH)
        self.receive = nn.Linear(3 * _MESSAGE_WIDTH, config.width, bias=False)
        self.dropout = config.dropout

    def forward(self, hidden: Tensor, averager: NeighbourAverager, is_active: Tensor) -> Tensor:
        hidden = self.mlp(hidden)
        messages = averager(self.message(normalise_layer(hidden)), is_active)
        return hidden + drop_rows(self.receive(messages), self.dropout, self.training)


class AnalogNetwork(nn.Module):
    ranks: Tensor
    gaps_to_offsets: Tensor

    def __init__(self, config: AnalogNetConfig) -> None:
        super().__init__()
        self.pooling = AnalogPooling(config.heads, config.analog_dropout)
        self.project = nn.Linear(self.pooling.feature_count, config.width)
        self.blocks = nn.ModuleList(MixingBlock(config) for _ in range(config.layers))
        self.last_mlp = GatedMLP(config.width, config.inner_width, config.dropout)
        self.gate_output = make_small_init_linear(config.width, (config.heads + 4) * BLOCK_LEN)
        self.spread_output = make_small_init_linear(config.width, 4 * BLOCK_LEN + 2 * _SIDE_COUNT)
        ranks = torch.arange(_SIDE_COUNT)
        self.register_buffer("ranks", ranks / _SIDE_COUNT - 0.5, persistent=False)
        # Maps the gaps below and above the median to the offsets of all quantiles.
        cumulative = (ranks[:, None] <= ranks).float()
        offsets = torch.block_diag(-cumulative.flip(1), torch.zeros(0, 1), cumulative)
        self.register_buffer("gaps_to_offsets", offsets, persistent=False)

    def pool(self, inputs: AnalogInputs) -> PooledWindow:
        with torch.autocast(inputs.recent.device.type, enabled=False):
            return self.pooling(inputs)

    def forward(
        self,
        inputs: AnalogInputs,
        window: PooledWindow,
        averager: NeighbourAverager,
        step_count: int = BLOCK_LEN,
        adapt: Callable[[int, Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scaled median (batch, series, step_count), and the 19 quantiles' offsets from it.

        `adapt(index, hidden)` may change the hidden state before each block.
        """
        hidden = self.project(window.features)
        for index, block in enumerate(self.blocks):
            hidden = block(hidden if adapt is None else adapt(index, hidden), averager, window.is_active)
        hidden = normalise_layer(self.last_mlp(hidden)).float()
        with torch.autocast(hidden.device.type, enabled=False):
            selection, mean_profile = inputs.selection, window.profiles.mean(2)
            steps = selection.leads.unsqueeze(-1) + torch.arange(BLOCK_LEN, device=hidden.device)
            decay = (
                (-steps / (_RESIDUAL_DECAY_DAYS * selection.steps_per_day.unsqueeze(-1)).clamp(min=2))
                .clamp(min=-20)
                .exp()
            )
            local_scale, level = window.deviation + 0.1, (mean_profile - window.zero_level).clamp(-4, 4)
            terms = torch.stack(
                [torch.full_like(level, 0.3), local_scale, 0.3 * level, window.residual.expand_as(level)], 2
            )
            terms = torch.cat([terms, 2 * (window.profiles - mean_profile.unsqueeze(2))], 2)
            gates = self.gate_output(hidden).view_as(terms)
            median = mean_profile + 0.7 * window.residual * decay + (gates * terms).sum(2)

            by_step, shape = self.spread_output(hidden).split([4 * BLOCK_LEN, 2 * _SIDE_COUNT], -1)
            size, tilt = by_step.unflatten(-1, (BLOCK_LEN, 2, 2, 1))[:, :, :step_count].unbind(-2)
            logits = shape.unflatten(-1, (1, 2, _SIDE_COUNT)) + torch.addcmul(2 * size - 1.3, tilt + 1.5, self.ranks)
            gaps = F.softplus(logits.flatten(-2)) * local_scale[..., :step_count, None]
            return median[..., :step_count], gaps @ self.gaps_to_offsets


def compute_loss(median: Tensor, offsets: Tensor, window: PooledWindow, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of the absolute error and the pinball loss of `AnalogNetwork`'s outputs.

    `targets` (batch, series, step) is in original units and NaN where missing. `weights` (batch, series, 1) multiplies
    the scaled errors.
    """
    target_mask = (targets == targets) & (window.scale > 0)
    scaled = ((targets - window.loc) / window.scale).where(target_mask, 0).clamp(-50, 50)
    errors = (scaled - median).unsqueeze(-1) - offsets
    # Forecasts of counts are clamped at 0, so a quantile below a target of 0 is no error.
    is_clamped = (targets == 0) & (window.zero_level <= 0)
    levels = torch.arange(1, 2 * _SIDE_COUNT + 2, device=targets.device) / (2 * _SIDE_COUNT + 2)
    level_weights = 2 / len(levels) + 2.0 * (levels == 0.5)
    over, under = (-errors).relu() @ ((1 - levels) * level_weights), errors.relu() @ (levels * level_weights)
    losses = (over + under * ~is_clamped) * weights * target_mask
    return losses.sum() / target_mask.sum().clamp(min=1)
