"""Weighted adjacency matrices from edges, grids and coordinates."""

import numpy as np
from scipy.sparse import csr_array

from basicts_ext.errors import UserError

NEIGHBOUR_COUNT = 8


def build_from_edges(node_count: int, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> csr_array:
    """Return (node_count, node_count) weights without self loops or zeros. Duplicate edges keep the maximum."""
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise UserError("The graph's weights must be finite and not negative.")
    order = np.argsort(-weights, kind="stable")
    order = order[(sources != targets)[order] & (weights[order] > 0)]
    edge_indices = order[np.unique(sources[order].astype(np.int64) * node_count + targets[order], return_index=True)[1]]
    return csr_array(
        (weights[edge_indices].astype(np.float32), (sources[edge_indices], targets[edge_indices])),
        shape=(node_count, node_count),
    )


def build_from_distances(node_count: int, sources: np.ndarray, targets: np.ndarray, distances: np.ndarray) -> csr_array:
    """Use weights 1 / (1 + (distance / median)^2), which are unit-free and, unlike a Gaussian, do not underflow."""
    if not (distances >= 0).all():
        raise UserError("The graph's distances must be numbers, and not negative.")
    valid_distances = distances[(sources != targets) & (distances > 0) & np.isfinite(distances)]
    scale = np.median(valid_distances) if len(valid_distances) else 1.0
    return build_from_edges(node_count, sources, targets, 1 / (1 + (distances / scale) ** 2))


def build_from_grid(row_count: int, column_count: int) -> csr_array:
    """Connect each grid cell to its eight neighbours."""
    cells = np.arange(row_count * column_count).reshape(row_count, column_count)
    pairs = [
        (cells[:, :-1], cells[:, 1:]),
        (cells[:-1], cells[1:]),
        (cells[:-1, :-1], cells[1:, 1:]),
        (cells[:-1, 1:], cells[1:, :-1]),
    ]
    first_nodes, second_nodes = (np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
    return build_from_edges(
        cells.size, np.r_[first_nodes, second_nodes], np.r_[second_nodes, first_nodes], np.ones(2 * len(first_nodes))
    )


def find_nearest_neighbour_edges(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sources, targets and distances of the symmetric k-nearest-neighbour graph of `points`, shape (N, D)."""
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    query_count = min(NEIGHBOUR_COUNT + 1, len(points))
    distances, neighbour_indices = KDTree(points).query(points, k=list(range(1, query_count + 1)))
    first_nodes, second_nodes = np.repeat(np.arange(len(points)), query_count), neighbour_indices.ravel()
    return np.r_[first_nodes, second_nodes], np.r_[second_nodes, first_nodes], np.tile(distances.ravel(), 2)


def project_to_unit_sphere(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return (N, 3) points whose Euclidean distances are monotonic in the great-circle distance."""
    if (np.abs(latitude) > 90).any() or (np.abs(longitude) > 360).any():
        raise UserError("Latitudes and longitudes must be in degrees. Name projected coordinates x and y.")
    latitude_radians, longitude_radians = np.radians(latitude), np.radians(longitude)
    return np.stack(
        [
            np.cos(latitude_radians) * np.cos(longitude_radians),
            np.cos(latitude_radians) * np.sin(longitude_radians),
            np.sin(latitude_radians),
        ],
        axis=-1,
    )
