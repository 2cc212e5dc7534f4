"""A two-layer LSTM that processes each sensor independently."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from basicts_ext.models.backbones.base import BackboneSpec, append_time_of_day


class LSTM(nn.Module):
    replayable = True

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        spec.reject_params()
        self.output_width = 2 * spec.width
        self.lstm = nn.LSTM(spec.shape.num_channels + 1, self.output_width, num_layers=2, dropout=spec.dropout)

    def forward(self, values: Tensor, observed_mask: Tensor, calendar: Tensor) -> Tensor:
        values = append_time_of_day(values, calendar)
        batch_size, _, node_count, _ = values.shape
        # cuDNN's dropout has its own RNG state, which neither a checkpoint nor a CUDA graph can capture.
        uses_dropout = self.training and self.lstm.dropout
        cudnn_context = torch.backends.cudnn.flags(enabled=False) if uses_dropout else nullcontext()
        # Not every CPU has a bfloat16 LSTM kernel.
        with cudnn_context, torch.autocast(values.device.type, enabled=False):
            return self.lstm(values.transpose(0, 1).flatten(1, 2))[0][-1].view(batch_size, node_count, -1)
