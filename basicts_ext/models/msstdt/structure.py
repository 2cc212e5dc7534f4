"""The encoder's view of the sensor network: Laplacian eigenvectors, distances and similar sensors."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

EIGENVECTOR_COUNT = 8
SHORT_RANGE_HOPS = 7
SHORT_RANGE_CELLS = 3
SIMILAR_SENSOR_COUNT = 5


def compute_laplacian_eigenvectors(graph: sparse.csr_array) -> Tensor:
    """Return the smoothest eigenvectors of the normalised Laplacian, zero-padded to (node, EIGENVECTOR_COUNT).

    Eigenvectors of eigenvalue 0, one for each connected component, encode no position and are excluded.
    """
    laplacian = sparse.csgraph.laplacian(graph.maximum(graph.T).astype(np.float64), normed=True)
    eigenvalues, vectors = np.linalg.eigh(laplacian.toarray())
    vectors = vectors[:, eigenvalues > 1e-8][:, :EIGENVECTOR_COUNT]
    signs = np.sign(vectors[np.abs(vectors).argmax(0), np.arange(vectors.shape[1])])
    vectors = np.pad(vectors * signs * len(vectors) ** 0.5, ((0, 0), (0, EIGENVECTOR_COUNT - vectors.shape[1])))
    return torch.tensor(vectors, dtype=torch.float32)


def compute_distances(graph: sparse.csr_array, grid: tuple[int, int] | None) -> Tensor:
    """Return (node, node) uint8: undirected hop counts (255 if unreachable), or Euclidean distances on a `grid`."""
    if grid is None:
        distance = sparse.csgraph.shortest_path(graph, directed=False, unweighted=True)
    else:
        row, column = np.indices(grid).reshape(2, -1, 1)
        distance = np.hypot(row - row.T, column - column.T)
    return torch.tensor(np.minimum(distance, 255).astype(np.uint8))


def find_similar_sensors(values: Tensor, observed_mask: Tensor, slots_per_day: int) -> Tensor:
    """Return a mask (node, node) of each sensor and the `SIMILAR_SENSOR_COUNT` with the nearest mean daily profile.

    `values` and `observed_mask` are (time, node, channel).
    """
    slot_indices = torch.arange(len(values), device=values.device) % slots_per_day
    sums, counts = (
        values.new_zeros(slots_per_day, *values.shape[1:]).index_add_(0, slot_indices, tensor)
        for tensor in (values, observed_mask.float())
    )
    profiles = (sums / counts.clamp(min=1)).transpose(0, 1).flatten(1)
    distance = torch.cdist(profiles, profiles).fill_diagonal_(-1)
    nearest = distance.topk(min(SIMILAR_SENSOR_COUNT + 1, len(distance)), largest=False).indices
    return torch.zeros_like(distance, dtype=torch.bool).scatter_(1, nearest, True)
