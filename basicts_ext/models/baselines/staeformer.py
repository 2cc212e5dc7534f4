"""STAEformer (Liu et al., CIKM 2023): an adaptive embedding, then attention over time and over sensors."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from basicts_ext.errors import UserError
from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.baselines.inputs import get_inputs_and_calendar
from basicts_ext.models.baselines.presets import make_paper_schedule, make_presets
from basicts_ext.models.baselines.transformer import PostNormLayer
from basicts_ext.models.layers import compute_calendar_indices, unflatten_time
from basicts_ext.utils.fields import setting

PRESETS = make_presets(
    {"embedding_width": 24, "adaptive_width": 80, "inner_width": 256, "layers": 3},
    make_paper_schedule(0.001, 16, 0.0015, (25, 45, 65), 0.1, num_epochs=300, patience=30),
)


@dataclass
class STAEformerConfig(ModelConfig):
    embedding_width: int = setting(12, 1)  # of each of the value, time-of-day and weekday embeddings
    adaptive_width: int = setting(28, 1)
    inner_width: int = setting(128, 1)
    heads: int = setting(4, 1)
    layers: int = setting(1, 1)  # over time, and as many over sensors
    dropout: float = setting(0.1, 0, 0.9)


class STAEformer(Architecture):
    def __init__(self, config: STAEformerConfig) -> None:
        super().__init__(config)
        width = 3 * config.embedding_width + config.adaptive_width
        if width % config.heads:
            raise UserError(
                f"3 x embedding_width + adaptive_width ({width}) must be a multiple of heads ({config.heads})."
            )
        self.project = nn.Linear(config.num_channels + 2, config.embedding_width)
        self.time_of_day = nn.Embedding(config.slots_per_day, config.embedding_width)
        self.day_of_week = nn.Embedding(7, config.embedding_width)
        self.adaptive = nn.Parameter(torch.empty(config.input_len, config.num_features, config.adaptive_width))
        nn.init.xavier_uniform_(self.adaptive)
        self.temporal_layers, self.spatial_layers = (
            nn.Sequential(
                *(
                    PostNormLayer(width, config.inner_width, config.heads, config.dropout, 0)
                    for _ in range(config.layers)
                )
            )
            for _ in range(2)
        )
        self.output = nn.Linear(config.input_len * width, config.output_len * config.num_channels)

    def embed(self, window: Window) -> Tensor:
        """Concatenate the feature, periodicity and adaptive embeddings: (batch, node, time, width)."""
        values, calendar = get_inputs_and_calendar(window, self.config.input_len, self.config)
        values, calendar = values.transpose(1, 2), calendar.unsqueeze(1)
        slot_indices, day_indices = compute_calendar_indices(calendar, self.config.slots_per_day)
        shape = *values.shape[:3], -1
        time_features = torch.stack([calendar[..., 0], day_indices], -1)
        embeddings = (
            self.project(torch.cat([values, time_features.expand(shape)], -1)),
            self.time_of_day(slot_indices),
            self.day_of_week(day_indices),
            self.adaptive.transpose(0, 1),
        )
        return torch.cat([embedding.expand(shape) for embedding in embeddings], -1)

    def forecast(self, window: Window) -> dict[str, Tensor]:
        hidden = self.embed(window)
        for layers in (self.temporal_layers, self.spatial_layers):
            hidden = layers(hidden.flatten(0, 1).contiguous()).view(hidden.shape).transpose(1, 2)
        return {"prediction": unflatten_time(self.output(hidden.flatten(2)), self.config.num_channels).float()}
