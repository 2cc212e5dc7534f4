"""The protocol of STOT's backbones, and their registry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from scipy import sparse
from torch import Tensor

from basicts_ext.errors import UserError
from basicts_ext.models.base import ModelConfig


@dataclass(frozen=True)
class BackboneSpec:
    """The argument of a backbone's constructor."""

    shape: ModelConfig  # `input_len` is the number of steps that the backbone reads
    graph: sparse.csr_array  # (node, node)
    width: int = 32
    dropout: float = 0.0
    params: dict[str, Any] = field(default_factory=dict)  # the `backbone_params` setting

    def reject_params(self) -> None:
        if self.params:
            raise UserError(f"This backbone takes no backbone_params, but got {self.params}. Leave the setting out.")


class Backbone(Protocol):
    """A `torch.nn.Module` that maps recent readings to one hidden state for each sensor.

    It may set `replayable = True` if it meets the CUDA graph conditions of `ModelEntry.replayable`.
    """

    output_width: int

    def __call__(self, values: Tensor, observed_mask: Tensor, calendar: Tensor) -> Tensor:
        """Return (batch, node, output_width).

        `values` (gaps filled) and `observed_mask` are (batch, time, node, channel); `calendar` is (batch, time, 2).
        """


type BackboneFactory = Callable[[BackboneSpec], Backbone]

BACKBONES: dict[str, BackboneFactory] = {}


def append_time_of_day(values: Tensor, calendar: Tensor) -> Tensor:
    """Add the time of day as a last channel, as Graph WaveNet does: (batch, time, node, channel + 1)."""
    return torch.cat([values, calendar[:, :, None, :1].expand_as(values[..., :1])], -1)
