"""Replays a function's kernels as one CUDA graph: small ones take longer to launch than to run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MAX_GRAPHS = 16


class CudaGraphCache[T]:
    """The function must read no value back from the GPU, and the weights that it reads must change only in place.

    The graphs share their memory, so a call's output lasts only until the next call.
    """

    def __init__(self) -> None:
        self.graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Any], T]] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy starts empty, as the graphs read the original's weights."""
        return type(self), ()

    def call(
        self, function: Callable[..., T], *arguments: Any, state: tuple = (), restored: tuple[Tensor, ...] = ()
    ) -> T:
        """There is a graph for each `state`, shape of the tensors among `arguments`, and value of the others.

        `restored` are tensors that the function updates, and that its warm-up call must leave unchanged.
        """
        key = *state, *(each.shape if isinstance(each, Tensor) else each for each in arguments)
        if key not in self.graphs:
            if len(self.graphs) == _MAX_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
            static_inputs = [each.to("cuda", copy=True) if isinstance(each, Tensor) else each for each in arguments]
            _warm_up(function, static_inputs, restored)
            graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other, *_ in self.graphs.values()), None)
            # NCCL's own threads keep running during the capture.
            with _disable_gc(), torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self.graphs[key] = graph, static_inputs, function(*static_inputs)
        graph, static_inputs, output = self.graphs[key]
        for static_input, argument in zip(static_inputs, arguments, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(argument, non_blocking=True)
        graph.replay()
        return output


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Freeing an old graph in the middle of a capture would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _warm_up(function: Callable, arguments: list[Any], restored: tuple[Tensor, ...]) -> None:
    """Call `function` once without side effects: libraries initialise on first use, which cannot be captured."""
    saved, stream = [tensor.clone() for tensor in restored], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.random.fork_rng([torch.cuda.current_device()]), torch.cuda.stream(stream):
        function(*arguments)
    torch.cuda.current_stream().wait_stream(stream)
    for tensor, value in zip(restored, saved, strict=True):
        tensor.copy_(value)
