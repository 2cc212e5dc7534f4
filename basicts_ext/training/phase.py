"""One phase of optimisation: its module, windows, loss and budget, and its progress."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from basicts_ext.training.budget import Budget
from basicts_ext.utils.distributed import DistributedContext

# Attribute of `Phase` -> key in a checkpoint.
_STATE_KEYS = {
    "shuffled_origins": "order",
    "batch_index": "position",
    "losses": "losses",
    "last_validation_progress": "checked",
    "validation_seconds": "validation_seconds",
    "accumulated_batch_count": "backward_passes",
    "best_weights": "best_weights",
    "best_step": "best_step",
}


@dataclass
class Phase:
    name: str
    module: nn.Module
    origins: Tensor
    batch_size: int  # of each rank
    budget: Budget
    compute_loss: Callable[..., Tensor]  # takes a batch of origins, then the results of `draw_cpu_inputs`
    # A forecasting phase is validated, keeps its best weights, and runs the config's callbacks.
    is_forecasting: bool = True
    # Inputs of the loss that are drawn on the CPU, and so must stay outside a CUDA graph.
    draw_cpu_inputs: Callable[[Tensor], tuple] = lambda origins: ()
    lr_factor: float = 1.0

    shuffled_origins: Tensor | None = None  # of the current epoch
    batch_index: int = 0
    losses: list[Tensor] = field(default_factory=list)  # since the last validation
    last_validation_progress: float = 0.0
    validation_seconds: float = 0.0
    accumulated_batch_count: int = 0  # backward passes since the last optimiser step
    best_weights: dict[str, Tensor] | None = None
    best_step: int = 0

    def get_next_batch(self, group: DistributedContext) -> Tensor:
        """Return this rank's next batch of origins.

        Batch sizes differ by at most 1, to avoid a small final batch with a high-variance gradient.
        """
        batch_count = self.count_batches(group)
        if self.shuffled_origins is None:
            self.shuffled_origins = group.run_on_rank_zero(lambda: self.origins[torch.randperm(len(self.origins))])
        size, remainder = divmod(len(self.origins), batch_count)
        start = self.batch_index * size + min(self.batch_index, remainder)
        batch = self.shuffled_origins[start : start + size + (self.batch_index < remainder)]
        self.batch_index = (self.batch_index + 1) % batch_count
        if not self.batch_index:
            self.shuffled_origins = None
        return batch[group.rank % len(batch) :: group.size]

    def count_batches(self, group: DistributedContext) -> int:
        return count_batches_per_epoch(len(self.origins), self.batch_size, group)

    @property
    def is_between_epochs(self) -> bool:
        return self.shuffled_origins is None

    def state_dict(self) -> dict[str, Any]:
        progress = {key: getattr(self, name) for name, key in _STATE_KEYS.items()}
        return {"phase": self.name, "budget": self.budget.state_dict(), "progress": progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.budget.load_state_dict(state["budget"])
        for name, key in _STATE_KEYS.items():
            setattr(self, name, state["progress"][key])


def count_batches_per_epoch(window_count: int, batch_size: int, group: DistributedContext) -> int:
    return -(-window_count // (batch_size * group.size))
