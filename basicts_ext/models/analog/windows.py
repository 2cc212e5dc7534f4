"""AnalogNet's windows: a batch is its origins, and the model gathers from the bank block by block."""

from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basicts_ext.data.windows import ScaledSeries, Windows
from basicts_ext.models.analog.bank import Selection, SeriesBank
from basicts_ext.models.analog.config import BLOCK_LEN
from basicts_ext.models.analog.covariates import CovariateBank
from basicts_ext.models.analog.neighbours import NeighbourAverager, find_neighbours
from basicts_ext.models.base import get_covariate_specs


class AnalogWindows(Windows):
    """`sensor_indices` (node,) are the sensors' positions in the model's embeddings, or -1 for unseen ones."""

    def __init__(self, model: Any, source: ScaledSeries, origins: Tensor, mode: str, sensor_indices: Tensor) -> None:
        super().__init__(source, origins, torch.tensor([-1]), model.config.output_len, mode)
        series, device = source.series, source.device
        key = SeriesBank, self.horizon
        if key not in source.cache:
            source.cache[key] = SeriesBank([series], self.horizon + BLOCK_LEN, device, source.drop_mask)
        self.bank: SeriesBank = source.cache[key]
        channel_count = series.values.shape[2]
        indices = sensor_indices[:, None] * channel_count + torch.arange(channel_count)
        self.series_indices = indices.where(sensor_indices[:, None] >= 0, -1).flatten().to(device)
        # Cleaning may revise the two rows before an origin, once later ones are known.
        self.model, self.history_end = model, series.bounds[0] if mode == "train" else max(0, int(origins.min()) - 2)
        self.covariates = None
        if model.covariate_effects is not None:
            self.covariates = CovariateBank(get_covariate_specs(model.config), series, device)

    @cached_property
    def averager(self) -> NeighbourAverager:
        """The neighbours from fitting if the sensors are the fitted ones, else from the rows before the windows."""
        adapter, series, count = self.model.adapter, self.source.series, len(self.series_indices)
        if adapter is not None and self.series_indices.cpu().equal(torch.arange(len(adapter.neighbour_indices))):
            return NeighbourAverager.from_neighbours(adapter.neighbour_weights, adapter.neighbour_indices)
        values = series.values[: self.history_end]
        if (drop_mask := self.source.drop_mask) is not None:
            values = np.where(drop_mask[: self.history_end, :, None], np.nan, values)
        neighbours = find_neighbours(values.reshape(-1, count), series.timeline.steps_per_day)
        return NeighbourAverager.from_neighbours(*(each.to(self.source.device) for each in neighbours))

    def with_origins(self, origins: Tensor) -> "AnalogWindows":
        windows = copy(self)
        windows.origins, windows.averager = origins, self.averager
        return windows

    def get_batch(self, origins: Tensor) -> dict[str, Any]:
        return {"windows": self, "origins": origins.to(self.source.device, non_blocking=True)}

    def select(self, origins: Tensor, leads: Tensor) -> Selection:
        """Select every series at each of `origins` and `leads`, both (batch,)."""
        series = torch.arange(len(self.series_indices), device=origins.device).unsqueeze(0)
        return self.bank.select(torch.zeros_like(series[:, :1]), series, origins.unsqueeze(1), leads.unsqueeze(1))
