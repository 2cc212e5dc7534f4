"""DCRNN (Li et al., ICLR 2018): an encoder and a decoder of GRUs whose matmuls are diffusion convolutions.

Activations are (batch, node, feature). A diffused tensor holds its product with each support on the last axis.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor, nn

from basicts_ext.models.backbones.base import append_time_of_day
from basicts_ext.models.base import Window
from basicts_ext.models.baselines.inputs import get_inputs_and_calendar, get_targets
from basicts_ext.models.baselines.layers import compute_tanh
from basicts_ext.models.baselines.presets import PUBLISHED_LOSS_SCALE, make_paper_schedule, make_presets
from basicts_ext.models.baselines.propagation import GraphArchitecture, GraphConfig, GraphPropagation
from basicts_ext.models.graphs import compute_transition_matrix
from basicts_ext.models.layers import get_compute_dtype
from basicts_ext.utils.fields import setting

PRESETS = make_presets(
    {"width": 64, "layers": 2},
    make_paper_schedule(
        0.003, 64, 0, (80,), 0.3, optimizer_params={"eps": 1e-3 / PUBLISHED_LOSS_SCALE}, teacher_forcing_decay=2000
    ),
)


@dataclass
class DCRNNConfig(GraphConfig):
    width: int = setting(32, 1)
    layers: int = setting(1, 1)
    hops: int = setting(2, 1, 8)  # K, Eq. 2
    teacher_forcing_decay: int = setting(100, 0)  # tau of scheduled sampling, in steps; 0 disables teacher forcing


def compute_diffusion_supports(graph: sparse.csr_array, hop_count: int) -> list[sparse.csr_array]:
    """Return the identity and `hop_count` terms for each direction, as in the code behind the published figures.

    That code departs from Eq. 2: it uses Chebyshev's recurrence on the transposed transition matrices, and starts the
    second direction from the first one's second-last term.
    """
    previous = sparse.eye_array(graph.shape[0])
    supports = [previous]
    for weights in (graph, graph.T):
        transition = compute_transition_matrix(weights).T
        supports.append(transition @ previous)
        for _ in range(hop_count - 1):
            supports.append(2 * transition @ supports[-1] - previous)
            previous = supports[-2]
    return supports


class CellState(NamedTuple):
    hidden: Tensor
    diffused: Tensor  # shared by this cell's next gates and by the next layer's input


class DiffusionGRUCell(nn.Module):
    def __init__(self, in_width: int, width: int, propagate: GraphPropagation) -> None:
        super().__init__()
        self.propagate, support_count = propagate, propagate.support_count
        self.input_gates, self.input_candidate = (nn.Linear(support_count * in_width, n * width) for n in (2, 1))
        self.state_gates, self.state_candidate = (nn.Linear(support_count * width, n * width, False) for n in (2, 1))
        for layer in (self.input_gates, self.input_candidate, self.state_gates, self.state_candidate):
            # Xavier initialisation of the matrix that the input's and the state's weights form together.
            nn.init.normal_(layer.weight, std=math.sqrt(2 / (support_count * (in_width + width) + layer.out_features)))
        nn.init.ones_(self.input_gates.bias)
        nn.init.zeros_(self.input_candidate.bias)

    def forward(self, diffused_inputs: Tensor, state: CellState | None) -> CellState:
        """Advance by one step. A `state` of None is 0."""
        gates, candidate = self.input_gates(diffused_inputs), self.input_candidate(diffused_inputs)
        if state is None:
            hidden = (1 - gates.sigmoid().chunk(2, -1)[1]) * compute_tanh(candidate)
        else:
            reset, update = (gates + self.state_gates(state.diffused)).sigmoid_().chunk(2, -1)
            candidate = candidate + self.state_candidate(self.propagate(reset * state.hidden))
            hidden = compute_tanh(candidate).lerp(state.hidden, update)
        return CellState(hidden, self.propagate(hidden))


def advance_cells(cells: nn.ModuleList, diffused_inputs: Tensor, states: list[CellState] | None) -> list[CellState]:
    next_states: list[CellState] = []
    for index, cell in enumerate(cells):
        next_states.append(cell(next_states[-1].diffused if index else diffused_inputs, states and states[index]))
    return next_states


class DCRNN(GraphArchitecture):
    step_count: Tensor  # of training. It is a buffer, so that a CUDA graph advances it

    def __init__(self, config: DCRNNConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config, graph)
        self.propagate = GraphPropagation(compute_diffusion_supports(self.graph, config.hops))
        self.encoder_cells, self.decoder_cells = (
            nn.ModuleList(
                DiffusionGRUCell(config.width if index else in_width, config.width, self.propagate)
                for index in range(config.layers)
            )
            for in_width in (config.num_channels + 1, config.num_channels)
        )
        self.output = nn.Linear(config.width, config.num_channels)
        self.register_buffer("step_count", torch.zeros((), dtype=torch.int64))

    def draw_teacher_mask(self) -> Tensor:
        """Scheduled sampling: feed each target (horizon, 1, 1) back with probability tau / (tau + exp(step / tau))."""
        decay = self.config.teacher_forcing_decay
        probability = torch.sigmoid(math.log(decay) - self.step_count / decay)
        self.step_count += 1
        return torch.rand(self.config.output_len, 1, 1, device=probability.device) < probability

    def forecast(self, window: Window) -> dict[str, Tensor]:
        config, dtype, teacher_mask = self.config, get_compute_dtype(window.values), None
        if window.targets is not None and config.teacher_forcing_decay:
            targets, target_mask = get_targets(window)
            teacher_mask = self.draw_teacher_mask() & target_mask
        inputs = append_time_of_day(*get_inputs_and_calendar(window, config.input_len, config)).to(dtype)
        states = None
        for diffused_inputs in self.propagate(inputs.transpose(0, 1)):
            states = advance_cells(self.encoder_cells, diffused_inputs, states)
        outputs, previous = [], torch.zeros_like(window.values[:, 0])
        for step in range(config.output_len):
            states = advance_cells(self.decoder_cells, self.propagate(previous.to(dtype)), states)
            outputs.append(self.output(states[-1].hidden).float())
            previous = (
                outputs[-1] if teacher_mask is None else targets[:, step].where(teacher_mask[:, step], outputs[-1])
            )
        return {"prediction": torch.stack(outputs, 1)}
