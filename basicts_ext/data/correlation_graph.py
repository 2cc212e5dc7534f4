"""A graph derived from the readings, for data that has none."""

import numpy as np
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

NEIGHBOURS = 4


def build_correlation_graph(values: Tensor, observed_mask: Tensor) -> sparse.csr_array:
    """Join each sensor of the training split (time, node, channel) to those whose changes correlate most with it."""
    node_count = values.shape[1]
    changes = (values[1:] - values[:-1]) * (observed_mask[1:] & observed_mask[:-1])
    unit = F.normalize(changes.transpose(0, 1).flatten(1), dim=1)
    correlation = (unit @ unit.T).fill_diagonal_(0).clamp(min=0)
    weights, columns = (part.flatten().cpu().numpy() for part in correlation.topk(min(NEIGHBOURS, node_count)))
    graph = sparse.csr_array(
        (weights, (np.arange(node_count).repeat(min(NEIGHBOURS, node_count)), columns)), (node_count, node_count)
    )
    graph.eliminate_zeros()
    return graph
