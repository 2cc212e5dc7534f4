"""Collective operations among the processes of one run. With a single process they do no communication."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from basicts_ext.errors import UserError

TIMEOUT = timedelta(minutes=15)  # for a process that hangs; one that dies is detected immediately


@dataclass(frozen=True)
class DistributedContext:
    """Every process must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cpu_group: Any = None  # carries scalars and objects over gloo, so that no GPU has to synchronise

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Return each rank's `function()`, in rank order. A `UserError` or `OSError` on any rank is raised on all."""
        if self.size == 1:
            return [function()]
        results: list[Any] = [None] * self.size
        try:
            local_result: Any = function()
        except (UserError, OSError) as error:
            local_result = error
        dist.all_gather_object(results, local_result, self.cpu_group)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on every rank."""
        return self.all_gather(lambda: function() if self.is_rank_zero else None)[0]  # type: ignore[return-value]

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX, self.cpu_group)
        return tensor.tolist()

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's contiguous slice of `items`. The ranks' slices partition it."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def broadcast_state(self, module: nn.Module) -> None:
        """Copy the `state_dict` of `module` from rank 0 to every rank."""
        if self.size > 1:
            for tensor in module.state_dict().values():
                buffer = tensor.contiguous()  # NCCL refuses strided tensors
                dist.broadcast(buffer, 0, None if tensor.is_cuda else self.cpu_group)
                if buffer is not tensor and not self.is_rank_zero:
                    tensor.copy_(buffer)

    def wrap_ddp(self, module: nn.Module, compute_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wrap `compute_loss` so that its backward pass averages the gradients of `module` over the ranks."""
        if self.size == 1:
            return compute_loss
        self.broadcast_state(module)
        group = None if next(module.parameters()).is_cuda else self.cpu_group
        # Some weights get a gradient only in some steps.
        return DistributedDataParallel(
            _LossModule(module, compute_loss), process_group=group, find_unused_parameters=True
        )


class _LossModule(nn.Module):
    """Exposes a loss function as the forward pass that DDP hooks into.

    It holds the parameters but no buffers: DDP would broadcast those at every step, and fail on sparse ones.
    """

    def __init__(self, module: nn.Module, compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.weights, self.compute_loss = nn.ParameterList(module.parameters()), compute_loss

    def forward(self, *arguments: Any) -> Tensor:
        return self.compute_loss(*arguments)


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(device: str = "auto") -> Iterator[DistributedContext]:
    """Join torchrun's process group, over NCCL for GPUs and gloo for CPUs. Outside torchrun, use one process."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    if any(name not in os.environ for name in names) or os.environ["WORLD_SIZE"] == "1":
        yield SINGLE_PROCESS
        return
    rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
    if gpu_count := 0 if device == "cpu" else torch.cuda.device_count():
        if local_size > gpu_count:
            raise UserError(
                f"{local_size} processes need a GPU each, and there are {gpu_count}. "
                "Lower --nproc-per-node, or add --set device=cpu."
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if gpu_count and dist.is_nccl_available() else "gloo", timeout=TIMEOUT)
    try:
        yield DistributedContext(rank, size, local_rank, local_size, dist.new_group(backend="gloo", timeout=TIMEOUT))
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise SystemExit(
            f"Error: rank {rank} lost its connection to the other ranks. The same command resumes. ({error})"
        ) from error
    dist.destroy_process_group()  # not after a failure, when it could wait for a dead process


def launch_on_gpus(count: int, arguments: Sequence[str]) -> None:
    """Replace this process by torchrun, with the same command on each GPU. Under torchrun it returns."""
    if count > (gpu_count := torch.cuda.device_count()):
        raise UserError(f"--gpus is {count}, but PyTorch finds {gpu_count} here. Lower it, or leave it out.")
    if count > 1 and "LOCAL_RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        os.execv(sys.executable, [*torchrun, "-m", "basicts_ext", *arguments])
