"""The progress of a training phase, in steps or in seconds."""

import math
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

_WARM_UP_STEPS = 30


class Clock:
    """Seconds of training. `seconds` changes only when it is assigned, so that all ranks read the same value."""

    def __init__(self) -> None:
        self.restart_at(0.0)

    def restart_at(self, seconds: float) -> None:
        self.seconds, self._epoch_time = seconds, perf_counter() - seconds

    def read_local_seconds(self) -> float:
        return perf_counter() - self._epoch_time


@dataclass
class Budget:
    """Ends after `max_steps` or `max_seconds`, whichever comes first."""

    clock: Clock
    max_steps: float = math.inf
    max_seconds: float = math.inf
    step_count: int = 0
    reserved_seconds: float = 0.0  # for the last validation
    start_time: float = field(init=False)

    def __post_init__(self) -> None:
        self.start_time = self.clock.seconds

    @property
    def elapsed_seconds(self) -> float:
        return self.clock.seconds - self.start_time

    @property
    def progress(self) -> float:
        """From 0 to 1. It is 0 until the first step, so that every phase takes one."""
        by_time = self.elapsed_seconds / max(self.max_seconds - self.reserved_seconds, 1e-9) if self.step_count else 0.0
        return min(1.0, max(self.step_count / self.max_steps, by_time))

    @property
    def learning_rate_factor(self) -> float:
        """A short warm-up, then a linear decay to 0."""
        progress = self.progress
        return min(max((self.step_count + 1) / _WARM_UP_STEPS, 10 * progress), 1 - progress)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.step_count, "reserve": self.reserved_seconds, "started": self.start_time}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count, self.reserved_seconds, self.start_time = state["taken"], state["reserve"], state["started"]
