"""Graph WaveNet (Wu et al., 2019), laid out as (node, time, batch, feature) so that each convolution is one matmul."""

from collections.abc import Callable
from typing import Any, Self, get_args

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.models.backbones.base import BackboneSpec, append_time_of_day
from basicts_ext.models.graphs import Adjacency, compute_transition_matrix, convert_adjacency
from basicts_ext.models.layers import get_compute_dtype

DILATIONS = (1, 2) * 4
RECEPTIVE_FIELD = 1 + sum(DILATIONS)
_MAX_DENSE_NODES = 400  # up to this size, a dense bfloat16 matmul is faster than a sparse float32 one
# The choices for each key of `backbone_params`, the default first. `adaptive_norm` is the axis of the adaptive matrix
# that sums to 1: Eq. 5 has rows, and the authors' code applies the transpose.
_PARAM_CHOICES = {"adjacency": get_args(Adjacency), "adaptive_norm": ("rows", "columns")}


def resolve_params(params: dict[str, Any]) -> dict[str, Any]:
    """Validate `backbone_params`, and add the defaults."""
    for key, value in params.items():
        if key not in _PARAM_CHOICES:
            raise make_unknown_name_error("key of backbone_params for GWNet", key, _PARAM_CHOICES)
        if value not in _PARAM_CHOICES[key]:
            raise UserError(f"{key} in backbone_params must be one of {_PARAM_CHOICES[key]}, not {value!r}.")
    return {key: choices[0] for key, choices in _PARAM_CHOICES.items()} | params


def compute_diffusion_supports(graph: sparse.csr_array) -> Tensor:
    """Return the forward and backward transition matrices, each followed by its square: sparse (4, node, node)."""
    supports = []
    with torch.sparse.check_sparse_tensor_invariants():  # torch warns unless the checks are set explicitly
        for weights in (graph, graph.T):
            transition = compute_transition_matrix(weights)
            for support in (transition.tocoo(), (transition @ transition).tocoo()):
                indices = torch.tensor(np.stack([support.row, support.col]))
                supports.append(torch.sparse_coo_tensor(indices, support.data, support.shape))
        return torch.stack(supports).coalesce()


def apply_support(support: Tensor, hidden: Tensor) -> Tensor:
    """Multiply a dense or sparse `support` (node, node) by `hidden` (node, ...)."""
    if not support.is_sparse:
        return (support @ hidden.flatten(1)).view_as(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return torch.sparse.mm(support, hidden.flatten(1).float()).to(hidden.dtype).view_as(hidden)


class GraphConvolution(nn.Module):
    """Eq. 6: the sum of A X W over the supports, accumulated to avoid one wide concatenation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own = nn.Linear(width, width)  # the zero-hop term
        self.hops: Any = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(6))

    def forward(self, hidden: Tensor, supports: list[Tensor]) -> Tensor:
        output = self.own(hidden.flatten(0, 2))
        for support, hop in zip(supports, self.hops, strict=True):
            output = torch.addmm(output, apply_support(support, hidden).flatten(0, 2), hop.weight.T)
        return output.view_as(hidden)


class GraphWaveNet(nn.Module):
    replayable = True
    static_supports: Tensor

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        params = resolve_params(spec.params)
        graph = convert_adjacency(spec.graph, params["adjacency"])
        self.transposes_adaptive_support = params["adaptive_norm"] == "columns"
        node_count, channel_count, width = spec.shape.num_features, spec.shape.num_channels + 1, spec.width
        self.output_width = 8 * width
        self.start = nn.Linear(channel_count, width)
        self.filters, self.gates = (nn.ModuleList(nn.Linear(2 * width, width) for _ in DILATIONS) for _ in range(2))
        # Only skip connections leave the stack, so the last layer needs no graph convolution.
        self.convolutions = nn.ModuleList(GraphConvolution(width) for _ in DILATIONS[1:])
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in DILATIONS[1:])
        self.skip = nn.Linear(len(DILATIONS) * width, self.output_width)
        self.dropout = nn.Dropout(spec.dropout)
        # The node embeddings of the adaptive adjacency matrix (Eq. 5).
        self.sources, self.sinks = (nn.Parameter(torch.randn(node_count, 10)) for _ in range(2))
        self.register_buffer("static_supports", compute_diffusion_supports(graph).float(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Densify the supports when leaving the CPU: a conversion in each step would synchronise the GPU."""
        if not fn(torch.empty(0)).is_cpu:
            self.static_supports = self.static_supports.to_dense()
        return super()._apply(fn, recurse)

    def forward(self, values: Tensor, observed_mask: Tensor, calendar: Tensor) -> Tensor:
        return F.relu(self.compute_skip_sum(values, calendar))

    def compute_skip_sum(self, values: Tensor, calendar: Tensor) -> Tensor:
        """Return the sum of the skip connections (batch, node, output_width), before its activation."""
        values = append_time_of_day(values, calendar)
        dtype = get_compute_dtype(values)
        use_dense = not values.is_cpu or (dtype != torch.float32 and len(self.sources) <= _MAX_DENSE_NODES)
        static_supports = self.static_supports.to_dense().to(dtype) if use_dense else self.static_supports
        adaptive_support = F.relu(self.sources @ self.sinks.T).softmax(1).to(dtype)
        adaptive_support = adaptive_support.T if self.transposes_adaptive_support else adaptive_support
        supports = [*static_supports, adaptive_support, adaptive_support @ adaptive_support]

        # Left-pad or left-truncate the input to the receptive field.
        hidden = self.start(F.pad(values.permute(2, 1, 0, 3), (0, 0, 0, 0, RECEPTIVE_FIELD - values.shape[1], 0)))
        skips = []
        for layer_index, dilation in enumerate(DILATIONS):
            residual = hidden[:, dilation:]
            pairs = torch.cat([hidden[:, :-dilation], residual], -1)
            # tanh(x) = 2 sigmoid(2x) - 1, and a CPU's sigmoid is several times faster.
            gated = (self.filters[layer_index](pairs).sigmoid() * 2 - 1) * self.gates[layer_index](pairs).sigmoid()
            skips.append(gated[:, -1])
            if layer_index < len(self.convolutions):
                hidden = self.dropout(self.convolutions[layer_index](gated, supports)) + residual
                hidden = self.norms[layer_index](hidden.flatten(0, 2)).view_as(hidden)
        return self.skip(torch.cat(skips, -1).transpose(0, 1))
