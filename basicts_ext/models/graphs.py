"""The forms of the adjacency matrix that published results were obtained with."""

from typing import Literal

import numpy as np
from scipy import sparse

Adjacency = Literal["weighted", "binary", "self_loops"]


def convert_adjacency(graph: sparse.csr_array, adjacency: Adjacency) -> sparse.csr_array:
    """Return `graph` (node, node) unchanged, as symmetric 0/1 (PEMS03-08), or with unit self-loops (METR-LA)."""
    if adjacency == "binary":
        return sparse.csr_array((graph + graph.T) > 0, dtype=np.float32)
    if adjacency == "self_loops":
        return sparse.csr_array(graph + sparse.eye_array(graph.shape[0], dtype=np.float32))
    return graph


def compute_transition_matrix(weights: sparse.csr_array) -> sparse.csr_array:
    """Return D^-1 W, the random walk's transition matrix. The row of a node with no outgoing edge is 0."""
    return sparse.diags_array(1 / np.maximum(weights.sum(1), 1e-12)) @ weights
