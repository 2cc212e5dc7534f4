"""A training step's gather, forward pass and backward pass, replayed as one CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from basicts_ext.training.phase import Phase
from basicts_ext.utils.cuda_graph import CudaGraphCache


class GraphedTrainStep:
    def __init__(self, phase: Phase, dtype: torch.dtype) -> None:
        self.phase, self.dtype = phase, dtype
        self.weights = [weight for weight in phase.module.parameters() if weight.requires_grad]
        self.buffers = tuple(phase.module.buffers())
        self.graphs: CudaGraphCache[tuple[Tensor, list[Tensor | None]]] = CudaGraphCache()

    def __call__(self, origins: Tensor) -> Tensor:
        """Return the loss, and set each weight's `grad`."""
        cpu_inputs = self.phase.draw_cpu_inputs(origins)
        loss, gradients = self.graphs.call(self._forward_backward, origins, *cpu_inputs, restored=self.buffers)
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient
        return loss.clone()

    def _forward_backward(self, *arguments: Any) -> tuple[Tensor, list[Tensor | None]]:
        self.phase.module.zero_grad()
        # A cached cast of a weight would be left out of the graph, and become stale.
        with torch.autocast("cuda", torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            loss = self.phase.compute_loss(*arguments)
        loss.backward()
        return loss.detach(), [weight.grad for weight in self.weights]
