"""AGCRN (Bai et al., NeurIPS 2020): a GRU whose graph and per-sensor weights come from learned sensor embeddings.

Activations are (node, batch, feature), so that the per-sensor weights apply as one batched matmul.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.backbones.gwnet import apply_support
from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.baselines.inputs import fill_recent_inputs
from basicts_ext.models.baselines.layers import compute_tanh
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.layers import get_compute_dtype, unflatten_time
from basicts_ext.utils.fields import setting

PRESETS = make_presets({"width": 64, "layers": 2}, make_paper_schedule(0.003, 64))


@dataclass
class AGCRNConfig(ModelConfig):
    width: int = setting(32, 1)
    layers: int = setting(1, 1)
    embedding_width: int = setting(10, 1)


def append_neighbours(support: Tensor, hidden: Tensor) -> Tensor:
    """Concatenate X and A X: (node, batch, feature) -> (node, batch, 2 x feature)."""
    return torch.cat([hidden, apply_support(support, hidden)], -1)


class WeightPool(nn.Module):
    """Node-adaptive parameter learning: a sensor's weights are its embedding times a shared pool."""

    def __init__(self, in_width: int, out_width: int, config: AGCRNConfig) -> None:
        super().__init__()
        self.part_widths = [in_width, config.width]
        self.weight = nn.Parameter(torch.empty(config.embedding_width, 2, in_width + config.width, out_width))
        self.bias = nn.Parameter(torch.empty(config.embedding_width, out_width))
        for parameter in (self.weight, self.bias):
            nn.init.xavier_uniform_(parameter)

    def forward(self, embeddings: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projected `inputs` (node, row, out_width), and the state weights (node, 2 x width, out_width)."""
        input_weights, state_weights = (
            (embeddings @ pool.flatten(1)).view(len(embeddings), -1, pool.shape[-1])
            for pool in self.weight.split(self.part_widths, 2)
        )
        return torch.baddbmm((embeddings @ self.bias).unsqueeze(1), inputs, input_weights), state_weights


class AdaptiveGRU(nn.Module):
    """The weights and the inputs' projections are computed once for the whole sequence, not at each step."""

    def __init__(self, in_width: int, config: AGCRNConfig) -> None:
        super().__init__()
        self.gates = WeightPool(in_width, 2 * config.width, config)
        self.candidate = WeightPool(in_width, config.width, config)

    def forward(self, steps: list[Tensor], embeddings: Tensor, support: Tensor) -> list[Tensor]:
        """Map each step's inputs (node, batch, in_width) to its state (node, batch, width)."""
        inputs = append_neighbours(support, torch.cat(steps, 1))
        gate_inputs, gate_weights = self.gates(embeddings, inputs)
        candidate_inputs, candidate_weights = self.candidate(embeddings, inputs)
        states: list[Tensor] = []
        for gates, candidate in zip(
            gate_inputs.chunk(len(steps), 1), candidate_inputs.chunk(len(steps), 1), strict=True
        ):
            if not states:  # the initial state is 0
                states.append((1 - gates.chunk(2, -1)[1].sigmoid()) * compute_tanh(candidate))
                continue
            state = states[-1]
            reset, update = torch.baddbmm(gates, append_neighbours(support, state), gate_weights).sigmoid().chunk(2, -1)
            candidate = torch.baddbmm(candidate, append_neighbours(support, reset * state), candidate_weights)
            states.append(compute_tanh(candidate).lerp(state, update))
        return states


class AGCRN(Architecture):
    def __init__(self, config: AGCRNConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Parameter(torch.empty(config.num_features, config.embedding_width))
        in_widths = [config.num_channels] + [config.width] * (config.layers - 1)
        self.layers = nn.ModuleList(AdaptiveGRU(in_width, config) for in_width in in_widths)
        self.output = nn.Linear(config.width, config.output_len * config.num_channels)
        nn.init.xavier_uniform_(self.embeddings)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        dtype = get_compute_dtype(window.values)
        support = F.relu(self.embeddings @ self.embeddings.T).softmax(1).to(dtype)  # data-adaptive graph generation
        steps = list(fill_recent_inputs(window, self.config.input_len).to(dtype).permute(1, 2, 0, 3))
        for layer in self.layers:
            steps = layer(steps, self.embeddings, support)
        return {"prediction": unflatten_time(self.output(steps[-1]).transpose(0, 1), self.config.num_channels).float()}
