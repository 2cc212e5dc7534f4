"""Muon for the hidden matrices and AdamW for the rest, as one optimiser."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from basicts_ext.errors import UserError
from basicts_ext.training.config import TrainingConfig
from basicts_ext.utils.cuda_graph import CudaGraphCache

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
_MIN_MUON_DIMENSION = 32


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values of (count, rows, columns) near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    first, second, third = _QUINTIC
    matrices = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).contiguous()
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=second, alpha=third)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=first)
    return matrices


def get_hidden_matrices(model: nn.Module) -> list[Tensor]:
    """Return the weights that Muon trains: those of wide linear layers whose names do not contain "output"."""
    return [
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and min(layer.weight.shape) >= _MIN_MUON_DIMENSION and "output" not in name
    ]


class MuonAdamW(torch.optim.AdamW):
    """Unlike `torch.optim.Muon`, it orthogonalises all matrices of one shape in one batch, in `dtype`."""

    def __init__(
        self, model: nn.Module, lr: float, muon_lr: float, weight_decay: float, dtype: torch.dtype, **adamw_params: Any
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in get_hidden_matrices(model):
            if matrix.requires_grad and not matrix.is_complex():
                by_shape[matrix.shape].append(matrix)
        muon_weights = {matrix for matrices in by_shape.values() for matrix in matrices}
        adamw_weights = [
            parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in muon_weights
        ]
        groups: list[dict[str, Any]] = [{"params": matrices, "lr": muon_lr} for matrices in by_shape.values()]
        adamw_params.setdefault("fused", not any(map(torch.is_complex, adamw_weights)))
        super().__init__(
            [{"params": adamw_weights}, *groups],
            lr=lr,
            weight_decay=weight_decay,
            **adamw_params,
        )
        self.dtype = dtype
        self.graphs: dict[torch.Size, CudaGraphCache[Tensor]] = {shape: CudaGraphCache() for shape in by_shape}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups[1:]:
            if matrices := [matrix for matrix in group["params"] if matrix.grad is not None]:
                self._muon_step(matrices, group["lr"], group["weight_decay"])
        super().step()

    def _muon_step(self, matrices: list[Any], lr: float, weight_decay: float) -> None:
        gradients = [matrix.grad for matrix in matrices]
        for matrix in matrices:
            if not self.state[matrix]:  # AdamW loads no state without a step count
                self.state[matrix] = {"momentum": torch.zeros_like(matrix), "step": torch.zeros(())}
            matrix.grad = None  # so that AdamW skips it
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        stacked = torch.stack(gradients)
        graphs = self.graphs[stacked.shape[1:]]
        updates = graphs.call(self._orthogonalise, stacked) if stacked.is_cuda else self._orthogonalise(stacked)
        rows, columns = matrices[0].shape
        torch._foreach_mul_(matrices, 1 - lr * weight_decay)
        torch._foreach_add_(matrices, updates.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)

    def _orthogonalise(self, stacked: Tensor) -> Tensor:
        return orthogonalise(stacked.to(self.dtype)).float().contiguous()


def build_optimizer(cfg: TrainingConfig, module: nn.Module, dtype: torch.dtype) -> torch.optim.Optimizer:
    """`cfg.optimizer` is "Muon", the name of one of torch's, or a class. Muon passes `optimizer_params` to AdamW."""
    params = {"lr": cfg.lr, "weight_decay": cfg.weight_decay, **cfg.optimizer_params}
    try:
        if cfg.optimizer == "Muon":
            return MuonAdamW(module, muon_lr=cfg.muon_lr, dtype=dtype, **params)
        optimizer_class = getattr(torch.optim, cfg.optimizer) if isinstance(cfg.optimizer, str) else cfg.optimizer
        return optimizer_class([weight for weight in module.parameters() if weight.requires_grad], **params)
    except (TypeError, ValueError) as error:
        raise UserError(f"The optimizer refuses optimizer_params={dict(cfg.optimizer_params)}: {error}") from error


class WeightAverage:
    """A running average of a module's weights over about the last `fraction` of the steps so far."""

    def __init__(self, module: nn.Module, fraction: float) -> None:
        self.fraction, self.update_count = fraction, 0
        self.weights = [weight.detach() for weight in module.parameters() if weight.requires_grad and fraction]
        self.averages = [weight.clone() for weight in self.weights]

    def update(self) -> None:
        self.update_count += 1
        if self.weights:
            torch._foreach_lerp_(self.averages, self.weights, 1 / (1 + self.fraction * (self.update_count - 1)))

    def swap(self) -> None:
        """Exchange the averages and the module's weights. A second call undoes it."""
        for weight, average in zip(self.weights, self.averages, strict=True):
            current = weight.clone()
            weight.copy_(average)
            average.copy_(current)

    def state_dict(self) -> dict[str, Any]:
        return {"average": (self.update_count, self.averages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update_count, averages = state["average"]
        self.averages = [average.to(weight.device) for average, weight in zip(averages, self.weights, strict=True)]
