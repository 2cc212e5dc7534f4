"""Multiplication by a graph convolution's fixed support matrices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from basicts_ext.models.base import Architecture, ModelConfig
from basicts_ext.models.graphs import Adjacency, convert_adjacency
from basicts_ext.models.layers import get_compute_dtype

_MAX_SPARSE_DENSITY = 0.15  # above it, a dense matmul is faster on a CPU too


@dataclass
class GraphConfig(ModelConfig):
    adjacency: Adjacency = "binary"


class GraphArchitecture(Architecture):
    """Holds `graph` in the form that the `adjacency` setting names. BasicTS's own launcher passes no graph."""

    supports_graph = True

    def __init__(self, config: GraphConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config)
        graph = sparse.csr_array((config.num_features,) * 2) if graph is None else graph
        self.graph = convert_adjacency(graph, config.adjacency)


def multiply_sparse(matrix: sparse.csr_array, hidden: Tensor) -> Tensor:
    """Return `matrix` (row, column) @ `hidden` (count, column, feature). Unlike `sparse.mm`, it needs no transpose."""
    count, column_count, width = hidden.shape
    blocks = np.arange(count)[:, None]
    indices, offsets = matrix.indices + column_count * blocks, matrix.indptr[:-1] + matrix.nnz * blocks
    arrays = indices.ravel(), offsets.ravel(), np.tile(matrix.data, count)
    index_tensor, offset_tensor, weights = map(torch.from_numpy, arrays)
    table = hidden.detach().float().contiguous().view(-1, width)
    product = F.embedding_bag(index_tensor, table, offset_tensor, mode="sum", per_sample_weights=weights)
    return product.view(count, -1, width).to(hidden.dtype)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: sparse.csr_array, transposed: sparse.csr_array) -> Tensor:
        ctx.transposed = transposed
        return multiply_sparse(matrix, hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return multiply_sparse(ctx.transposed, gradient), None, None


class GraphPropagation:
    """Applies each of the (node, node) `supports`: (..., node, feature) -> (..., node, support x feature)."""

    def __init__(self, supports: list[sparse.csr_array]) -> None:
        self.support_count, node_count = len(supports), supports[0].shape[0]
        # Rows are ordered by node and then by support, so that the product needs no permutation.
        rows = np.arange(self.support_count * node_count).reshape(-1, node_count).T.ravel()
        self.matrix = sparse.csr_array(sparse.vstack(supports), dtype=np.float32)[rows]
        self.transposed = sparse.csr_array(self.matrix.T)
        self.is_sparse = self.matrix.nnz <= _MAX_SPARSE_DENSITY * len(rows) * node_count
        self.dense_matrices: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __call__(self, hidden: Tensor) -> Tensor:
        blocks = hidden.reshape(-1, *hidden.shape[-2:])
        if hidden.is_cpu and self.is_sparse:
            product = _SparseProduct.apply(blocks, self.matrix, self.transposed)
        else:
            key = hidden.device, get_compute_dtype(hidden)
            if key not in self.dense_matrices:  # a CUDA graph's warm-up call fills it before the capture
                self.dense_matrices[key] = torch.from_numpy(self.matrix.toarray()).to(*key)
            product = torch.bmm(self.dense_matrices[key].expand(len(blocks), -1, -1), blocks)
        return product.view(*hidden.shape[:-1], -1)
