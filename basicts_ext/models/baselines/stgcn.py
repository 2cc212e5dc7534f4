"""STGCN (Yu et al., IJCAI 2018): gated temporal convolutions around a Chebyshev graph convolution.

Activations are (time, batch, node, feature).
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.errors import UserError
from basicts_ext.models.base import Window
from basicts_ext.models.baselines.inputs import fill_recent_inputs
from basicts_ext.models.baselines.layers import TemporalConvolution, apply_dropout
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.baselines.propagation import GraphArchitecture, GraphConfig, GraphPropagation
from basicts_ext.models.layers import unflatten_time
from basicts_ext.utils.fields import setting

_KERNEL_SIZE = 3

PRESETS = make_presets({"width": 64, "dropout": 0.5}, make_paper_schedule(0.0004, 16, 3e-4, (1, 50)))


@dataclass
class STGCNConfig(GraphConfig):
    width: int = setting(32, 1)
    graph_width: int = setting(16, 1)
    blocks: int = setting(2, 1)
    dropout: float = setting(0.1, 0, 0.9)


def compute_chebyshev_supports(graph: sparse.csr_array) -> list[sparse.csr_array]:
    """Return T_0, T_1 and T_2 of the normalised Laplacian, which BasicTS does not rescale to [-1, 1]."""
    degrees, identity = graph.sum(1), sparse.eye_array(graph.shape[0])
    scale = sparse.diags_array((degrees > 0) / np.sqrt(np.maximum(degrees, 1e-12)))
    laplacian = identity - scale @ graph @ scale
    return [identity, laplacian, 2 * laplacian @ laplacian - identity]


def make_width_adapter(in_width: int, out_width: int) -> nn.Module:
    """Return the map of a residual connection: a projection if it narrows, and else zero padding."""
    return nn.Linear(in_width, out_width) if in_width > out_width else nn.ZeroPad1d((0, out_width - in_width))


class GatedConvolution(nn.Module):
    """The temporal gated convolution with its residual connection: (P + X) sigmoid(Q)."""

    def __init__(self, in_width: int, out_width: int, kernel_size: int = _KERNEL_SIZE) -> None:
        super().__init__()
        self.convolution = TemporalConvolution(in_width, 2 * out_width, kernel_size)
        self.adapter = make_width_adapter(in_width, out_width)

    def forward(self, hidden: Tensor) -> Tensor:
        signal, gate = self.convolution(hidden).chunk(2, -1)
        return (signal + self.adapter(hidden[-len(signal) :])) * gate.contiguous().sigmoid()


class SpatioTemporalBlock(nn.Module):
    """The ST-Conv block: a temporal, a graph and a second temporal convolution, then layer normalisation."""

    def __init__(self, in_width: int, config: STGCNConfig, propagate: GraphPropagation) -> None:
        super().__init__()
        self.propagate, self.dropout = propagate, config.dropout
        self.first = GatedConvolution(in_width, config.width)
        self.adapter = make_width_adapter(config.width, config.graph_width)
        self.graph_convolution = nn.Linear(propagate.support_count * config.graph_width, config.graph_width)
        self.second = GatedConvolution(config.graph_width, config.width)
        self.norm = nn.LayerNorm([config.num_features, config.width])

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.adapter(self.first(hidden))
        hidden = (hidden + self.graph_convolution(self.propagate(hidden))).relu_()
        return apply_dropout(self.norm(self.second(hidden)), self.dropout, self.training)


class STGCN(GraphArchitecture):
    def __init__(self, config: STGCNConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config, graph)
        consumed_steps = 2 * (_KERNEL_SIZE - 1) * config.blocks
        if config.input_len <= consumed_steps:
            raise UserError(f"blocks={config.blocks} needs input_len above {consumed_steps}, not {config.input_len}.")
        propagate, head_width = GraphPropagation(compute_chebyshev_supports(self.graph)), 2 * config.width
        in_widths = [config.num_channels] + [config.width] * (config.blocks - 1)
        self.blocks = nn.Sequential(*(SpatioTemporalBlock(in_width, config, propagate) for in_width in in_widths))
        self.collapse = GatedConvolution(config.width, head_width, config.input_len - consumed_steps)
        self.norm = nn.LayerNorm([config.num_features, head_width])
        self.head = nn.Linear(head_width, head_width)
        self.output = nn.Linear(head_width, config.output_len * config.num_channels)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        hidden = self.blocks(fill_recent_inputs(window, self.config.input_len).transpose(0, 1))
        output = self.output(F.relu(self.head(self.norm(self.collapse(hidden)[0]))))
        return {"prediction": unflatten_time(output, self.config.num_channels).float()}
