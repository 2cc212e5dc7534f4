"""The optional weights that fitting adds for particular sensors. They start near 0, and an unseen sensor has none."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.analog.config import AnalogNetConfig
from basicts_ext.models.analog.neighbours import NEIGHBOUR_COUNTS
from basicts_ext.models.layers import drop_rows, normalise_layer

_HUB_COUNT = 16
_MIN_SERIES_FOR_HUBS = 24
_TIME_SLOTS = 48
_SENSOR_DROPOUT = 0.1


class SensorAdapter(nn.Module):
    neighbour_weights: Tensor
    neighbour_indices: Tensor

    def __init__(self, config: AnalogNetConfig) -> None:
        super().__init__()
        count = config.num_features * config.num_channels
        # The last row of each table, index -1, stands for an unseen series.
        self.series = nn.Parameter(torch.zeros(count + 1, config.width))
        self.covariate_gains = nn.Parameter(torch.zeros(count + 1, 1))
        self.time_of_day = nn.Parameter(torch.zeros(_TIME_SLOTS, config.width))
        hub_layers = config.layers - 1 if count >= _MIN_SERIES_FOR_HUBS else 0
        self.hub_logits = nn.Parameter(0.1 * torch.randn(hub_layers, 2, count + 1, _HUB_COUNT))
        self.hub_outputs = nn.Parameter(torch.zeros(hub_layers, config.width, config.width))
        self.dropout = config.dropout
        self.register_buffer("neighbour_weights", torch.zeros(count, NEIGHBOUR_COUNTS[-1]))
        self.register_buffer("neighbour_indices", torch.zeros(count, NEIGHBOUR_COUNTS[-1], dtype=torch.long))

    def embed(self, series_indices: Tensor, time_of_day: Tensor) -> Tensor:
        """Map (series,) and (batch, 1) to (batch, series, width)."""
        slots = (time_of_day * _TIME_SLOTS + 0.01).long() % _TIME_SLOTS
        by_series = F.embedding(series_indices % len(self.series), self.series).expand(len(slots), -1, -1)
        if self.training:
            by_series = by_series * (torch.rand_like(by_series[..., :1]) > _SENSOR_DROPOUT)
        return 2 * by_series + F.embedding(slots, self.time_of_day)

    def mix(self, index: int, hidden: Tensor, series_indices: Tensor, is_active: Tensor) -> Tensor:
        """Before each block but the first, the series write to a few learned hubs, and read back from them."""
        if not 0 < index <= len(self.hub_logits):
            return hidden
        write, read = (
            4 * F.embedding(series_indices % len(self.series), logits) for logits in self.hub_logits[index - 1]
        )
        write = (write.softmax(0) * is_active).mT.to(hidden.dtype)
        hubs = write @ normalise_layer(hidden) @ self.hub_outputs[index - 1]
        return hidden + drop_rows(read.softmax(1) @ hubs, self.dropout, self.training)
