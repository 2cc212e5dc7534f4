"""Any forecasting model as a backbone."""

import torch
from torch import Tensor, nn

from basicts_ext.models.base import Architecture
from basicts_ext.models.layers import flatten_time


class ForecastBackbone(nn.Module):
    """Uses the model's forecast as the hidden state, as BasicTS's models expose no other."""

    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.model = model
        self.output_width = model.config.output_len * model.config.num_channels

    def forward(self, values: Tensor, observed_mask: Tensor, calendar: Tensor) -> Tensor:
        # Several of BasicTS's models use operations with no bfloat16 kernel.
        with torch.autocast(values.device.type, enabled=False):
            output = self.model(values.float(), inputs_mask=observed_mask, inputs_timestamps=calendar)
        return flatten_time(output["prediction"])
