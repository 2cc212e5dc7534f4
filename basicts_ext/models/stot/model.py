"""STOT's forecaster (Eq. 12), and the same predictor without the encoder."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn

from basicts_ext.errors import make_unknown_name_error
from basicts_ext.models.backbones.base import BACKBONES, BackboneSpec
from basicts_ext.models.base import SHAPE_FIELDS, Architecture, ModelConfig, Window
from basicts_ext.models.layers import (
    GatedMLP,
    SensorMixer,
    SensorTimeEmbedding,
    compute_patch_means,
    fill_gaps,
    flatten_time,
    make_small_init_linear,
    unflatten_time,
)
from basicts_ext.models.stot.config import EncoderConfig
from basicts_ext.models.stot.pretraining import MaskedEncoderModel
from basicts_ext.models.weekly_table import WeeklyTable
from basicts_ext.utils.fields import setting

_DETAIL_GAIN = 4  # amplifies deviations from the level, which vary far less than the level itself


@dataclass
class BackboneConfig(ModelConfig):
    backbone: str = "GWNet"
    backbone_params: dict[str, Any] = setting({}, previous={})
    backbone_len: int = setting(12, 1)
    backbone_width: int = setting(32, 1)
    backbone_dropout: float = setting(0.0, 0, 0.9)
    identities: bool = False  # learned sensor and calendar embeddings
    shortcut: bool = True  # the MLP also reads the backbone's inputs, and forecasts the difference from their level
    fusion_width: int = setting(128, 1)
    fusion_layers: int = setting(2, 0)
    fusion_dropout: float = setting(0.2, 0, 0.9)


@dataclass
class STOTConfig(EncoderConfig, BackboneConfig):
    identities: bool = True
    hubs: int = setting(16, 0, previous=0)  # mix the sensors after each block of the MLP
    day_summary: bool = setting(True, previous=False)  # the MLP also reads patch means, and two patches' readings
    weekly_profile: bool = setting(True, previous=False)  # and the training split's means at this time of week


class Predictor(nn.Module):
    """Eq. 12: an MLP on the backbone's hidden state, concatenated with the encoder's states if there are any."""

    def __init__(self, config: BackboneConfig, graph: sparse.csr_array | None, state_width: int, hubs: int = 0) -> None:
        super().__init__()
        self.config = config
        self.step_count = min(config.backbone_len, config.input_len)
        width = config.fusion_width
        if config.backbone not in BACKBONES:
            raise make_unknown_name_error("backbone", config.backbone, BACKBONES)
        shape = ModelConfig(self.step_count, config.output_len, *(config[name] for name in SHAPE_FIELDS))
        # BasicTS's own launcher builds a model without a graph.
        graph = sparse.csr_array((config.num_features,) * 2) if graph is None else graph
        spec = BackboneSpec(shape, graph, config.backbone_width, config.backbone_dropout, dict(config.backbone_params))
        self.backbone = BACKBONES[config.backbone](spec)
        self.replayable = getattr(self.backbone, "replayable", False)
        self.join = nn.Linear(self.backbone.output_width + state_width, width)  # projects the concatenation
        self.shortcut = nn.Linear(self.step_count * config.num_channels, width) if config.shortcut else None
        self.identities = (
            SensorTimeEmbedding(config.num_features, config.steps_per_day, width) if config.identities else None
        )
        self.blocks = nn.Sequential()
        for _ in range(config.fusion_layers):
            self.blocks.append(GatedMLP(width, 2 * width, config.fusion_dropout))
            if hubs:
                self.blocks.append(SensorMixer(config.num_features, hubs, width, config.fusion_dropout))
        self.output = make_small_init_linear(width, config.output_len * config.num_channels)

    def forward(self, window: Window, states: Tensor | None) -> Tensor:
        observed_mask = window.observed[:, -self.step_count :]
        values = fill_gaps(window.values[:, -self.step_count :], observed_mask.float())
        level = values[:, -3:].mean(1, keepdim=True)
        hidden = self.backbone(
            values, observed_mask, window.get_input_calendar(self.step_count, self.config.steps_per_day)
        )
        hidden = self.join(hidden if states is None else torch.cat([hidden, states.to(hidden.dtype)], -1))
        if self.shortcut is not None:
            hidden = hidden + self.shortcut(flatten_time(_DETAIL_GAIN * (values - level) + level))
        if self.identities is not None:
            hidden = hidden + self.identities(window.calendar)
        hidden = self.blocks(hidden) if self.blocks else hidden.relu()
        output = unflatten_time(self.output(hidden), self.config.num_channels).float()
        return output if self.shortcut is None else output + level


class BackboneForecaster(Architecture):
    """A backbone followed by STOT's output MLP, with no encoder."""

    supports_graph = True

    def __init__(self, config: BackboneConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config)
        self.predictor = Predictor(config, graph, 0)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        return {"prediction": self.predictor(window, None)}


class STOT(MaskedEncoderModel):
    supports_graph = True

    def __init__(self, config: STOTConfig, graph: sparse.csr_array | None = None) -> None:
        super().__init__(config)
        self.table = WeeklyTable(config) if config.weekly_profile else None
        self.patch_count, self.context_len = (
            config.input_len // config.patch_len,
            min(config.patch_len, config.input_len),
        )
        step_count = config.day_summary * (self.patch_count + 2 * self.context_len)
        step_count += config.weekly_profile * 2 * (self.context_len + config.output_len)
        self.predictor = Predictor(config, graph, self.state_width + step_count * config.num_channels, config.hubs)

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        for module in self.predictor.modules():
            if isinstance(module, Architecture):
                module.prepare(values, observed_mask, stats, grid)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        states = self.get_states(window)
        if parts := self._summarise_day(window) + self._look_up_profiles(window):
            features = flatten_time(torch.cat(parts, 1))
            states = features if states is None else torch.cat([states.to(features.dtype), features], -1)
        return {"prediction": self.predictor(window, states)}

    def _summarise_day(self, window: Window) -> list[Tensor]:
        """Return the patch means, and the first and the next-to-last patch, each (batch, step, node, channel)."""
        if not self.config.day_summary:
            return []
        length = self.context_len
        starts = 0, max(0, self.config.input_len - 2 * length)
        return [
            compute_patch_means(window.values, window.observed, self.patch_count, self.config.patch_len),
            *(
                fill_gaps(window.values.narrow(1, start, length), window.observed.narrow(1, start, length).float())
                for start in starts
            ),
        ]

    def _look_up_profiles(self, window: Window) -> list[Tensor]:
        """Return the table's two means over the last patch and the horizon, each (batch, step, node, channel)."""
        if self.table is None:
            return []
        length, own_totals = self.context_len, None
        if window.targets is not None and window.target_mask is not None:
            observed_mask = torch.cat([window.observed[:, -length:], window.target_mask], 1)
            values = torch.cat([window.values[:, -length:], window.targets], 1).where(observed_mask, 0.0)
            own_totals = torch.stack([values, observed_mask.float()])
        return list(
            self.table(window.get_calendar_through_horizon(length + self.config.output_len, self.config), own_totals)
        )
