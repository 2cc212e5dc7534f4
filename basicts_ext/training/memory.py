"""Refuses a run that cannot fit in memory, before it starts and before the memory is allocated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from basicts_ext.errors import UserError

WEIGHT_COPY_COUNT = 6  # with their gradients, two moments, the average and the best
_BACKWARD_OVERHEAD = 1.3
_SMALLER_MODEL_ADVICE = "Lower the model's width or layers, input_len or the horizon, or use fewer sensors"
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand, torch.eye}


def get_available_bytes(device: torch.device, process_count: int = 1) -> int:
    """Return the free bytes for each of this machine's `process_count` processes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free_bytes = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's own limit, which psutil does not see
        free_bytes = min(
            free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    free_bytes //= process_count
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free_bytes = min(free_bytes, limit - psutil.Process().memory_info().vms)
    return free_bytes


def require_memory(required_bytes: float, free_bytes: int, subject: str, remedy: str) -> None:
    if required_bytes > free_bytes:
        raise UserError(
            f"{subject} needs {required_bytes / 1e9:.3g} GB or more, and {free_bytes / 1e9:.3g} GB is free. {remedy}."
        )


class WeightLimit(TorchFunctionMode):
    """Sums the sizes of the tensors that a model's constructor creates, and raises before they exceed `free_bytes`."""

    def __init__(self, free_bytes: int) -> None:
        super().__init__()
        self.free_bytes, self.total_bytes = free_bytes, 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and not kwargs.keys() & {"out", "generator"}:
            self.total_bytes += func(*args, **kwargs | {"device": "meta"}).nbytes
            require_memory(
                WEIGHT_COPY_COUNT * self.total_bytes, self.free_bytes, "Training this model", _SMALLER_MODEL_ADVICE
            )
        return func(*args, **kwargs)


def check_batch_size(forward: Callable[[int], object], setting: str, batch_size: int, free_bytes: int) -> None:
    """Refuse `batch_size` if it cannot fit. `forward(window_count)` runs on 2 and 3 windows, to extrapolate."""
    two, three = (_measure_saved_bytes(forward, window_count, free_bytes) for window_count in (2, 3))
    required_bytes = _BACKWARD_OVERHEAD * (two + (batch_size - 2) * (three - two))
    max_batch_size = int(2 + (free_bytes / _BACKWARD_OVERHEAD - two) / max(1, three - two))
    remedy = f"Lower {setting} to {max_batch_size} or less" if max_batch_size >= 1 else _SMALLER_MODEL_ADVICE
    require_memory(required_bytes, free_bytes, f"A step of {batch_size} windows", remedy)


def _measure_saved_bytes(forward: Callable[[int], object], window_count: int, free_bytes: int) -> int:
    """Return the size of the tensors that a forward pass saves for the backward pass."""
    saved_sizes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            saved_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            require_memory(
                sum(saved_sizes.values()), free_bytes, f"Even a step of {window_count} windows", _SMALLER_MODEL_ADVICE
            )
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        forward(window_count)
    return sum(saved_sizes.values())


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    """Raise a `UserError` for a failed allocation that the estimates missed."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"The memory ran out. Lower batch_size. {_SMALLER_MODEL_ADVICE}.") from error
