"""The recent-hours branch of ASTGCN (Guo et al., 2019)."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.backbones.base import BackboneSpec, append_time_of_day

CHEBYSHEV_ORDER = 3


def compute_chebyshev_polynomials(graph: sparse.csr_array) -> Tensor:
    """Return T_0 to T_2 of the Laplacian, scaled to eigenvalues in [-1, 1]: (CHEBYSHEV_ORDER, node, node)."""
    laplacian = sparse.csgraph.laplacian(graph.maximum(graph.T)).toarray()
    identity = np.eye(len(laplacian))
    scaled = 2 * laplacian / max(np.linalg.eigvalsh(laplacian)[-1], 1e-9) - identity
    return torch.tensor(np.stack([identity, scaled, 2 * scaled @ scaled - identity]), dtype=torch.float32)


class AxisAttention(nn.Module):
    """Spatial (Eq. 1-2) or temporal (Eq. 3-4) attention: (batch, item, other, feature) -> (batch, item, item).

    `item` is the attended axis, node or time, and `other` is the remaining one.
    """

    def __init__(self, item_count: int, other_count: int, feature_count: int) -> None:
        super().__init__()
        # In the notation of Eq. 1, these are W_1, W_2, W_3, b_s and V_s.
        self.over_others = nn.Parameter(torch.randn(other_count) / other_count**0.5)
        self.to_others = nn.Linear(feature_count, other_count, bias=False)
        self.over_features = nn.Parameter(torch.randn(feature_count) / feature_count**0.5)
        self.bias = nn.Parameter(torch.zeros(item_count, item_count))
        self.gain = nn.Parameter(torch.randn(item_count, item_count) / item_count**0.5)

    def forward(self, hidden: Tensor) -> Tensor:
        left = self.to_others(torch.einsum("bitf,t->bif", hidden, self.over_others))
        right = torch.einsum("bitf,f->bti", hidden, self.over_features)
        return (self.gain @ (left @ right + self.bias).sigmoid()).softmax(-1)


class SpatioTemporalBlock(nn.Module):
    def __init__(self, node_count: int, step_count: int, feature_count: int, width: int) -> None:
        super().__init__()
        self.temporal, self.spatial = (
            AxisAttention(step_count, node_count, feature_count),
            AxisAttention(node_count, step_count, feature_count),
        )
        self.filters = nn.Linear(CHEBYSHEV_ORDER * feature_count, width, bias=False)
        self.convolve = nn.Linear(3 * width, width)
        self.residual = nn.Linear(feature_count, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, hidden: Tensor, polynomials: Tensor) -> Tensor:
        """(batch, node, time, feature) -> (batch, node, time, width)."""
        attended = torch.einsum("bst,bntf->bnsf", self.temporal(hidden.transpose(1, 2)), hidden)
        supports = polynomials * self.spatial(attended).unsqueeze(1)
        mixed = F.relu(self.filters(torch.einsum("bkmn,bntf->bmtkf", supports, hidden).flatten(3)))
        convolved = self.convolve(F.pad(mixed, (0, 0, 1, 1)).unfold(2, 3, 1).flatten(3))
        return self.norm(F.relu(convolved + self.residual(hidden)))


class ASTGCN(nn.Module):
    replayable = True
    polynomials: Tensor

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        spec.reject_params()
        node_count, step_count = spec.shape.num_features, spec.shape.input_len
        channel_count, width = spec.shape.num_channels + 1, spec.width
        self.output_width = step_count * width
        self.blocks = nn.ModuleList(
            SpatioTemporalBlock(node_count, step_count, feature_count, width)
            for feature_count in (channel_count, width)
        )
        self.dropout = nn.Dropout(spec.dropout)
        self.register_buffer("polynomials", compute_chebyshev_polynomials(spec.graph), persistent=False)

    def forward(self, values: Tensor, observed_mask: Tensor, calendar: Tensor) -> Tensor:
        values = append_time_of_day(values, calendar)
        hidden = values.transpose(1, 2)
        for block in self.blocks:
            hidden = self.dropout(block(hidden, self.polynomials))
        return hidden.flatten(2)
