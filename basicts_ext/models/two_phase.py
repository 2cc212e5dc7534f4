"""The interface between the two-phase runner and a model whose encoder is pre-trained."""

from typing import Any, Protocol, Self

from torch import Tensor, nn

from basicts_ext.data.windows import ScaledSeries
from basicts_ext.models.base import Architecture


class PretrainingTask(Protocol):
    origins: Tensor  # (window_count,): the windows of one epoch

    def draw_cpu_inputs(self, origins: Tensor) -> tuple:
        """Draw the random inputs that need the CPU, so that a CUDA graph can take them as arguments."""

    def compute_loss(self, origins: Tensor, *cpu_inputs: Any) -> Tensor:
        """Return the pre-training loss of a batch. Without `cpu_inputs`, it draws them."""


class TwoPhaseArchitecture(Architecture):
    """`TwoPhaseRunner` pre-trains `encoder` and freezes it. Any other runner trains it with the other weights."""

    state_width: int  # of `encode`'s output
    encoder_batch_series: int = 500  # the most series (windows x sensors) that it pays to encode in one call

    @property
    def encoder(self) -> nn.Module | None:
        raise NotImplementedError

    def get_encoder_shape(self) -> dict[str, Any]:
        """Return the settings on which two models must agree to share the encoder's weights."""
        raise NotImplementedError

    def build_pretraining_task(self, source: ScaledSeries, sensor_count: int | None) -> PretrainingTask:
        """Build the task on the training split of `source`, with `sensor_count` sensors a window (None: all)."""
        raise NotImplementedError

    def encode(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        """Encode the last `input_len` steps of (batch, time, node, channel) as (batch, node, state_width)."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.encoder is not None and not next(self.encoder.parameters()).requires_grad:
            self.encoder.eval()
        return self
