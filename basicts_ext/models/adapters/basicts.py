"""Adapters that give BasicTS's models the `Architecture` interface."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from basicts_ext.models.base import Architecture, ModelConfig

# BasicTS's models truncate timestamp x slots to an index, and float32 puts some products just under the integer.
_TIMESTAMP_EPSILON = 1e-6


class BasicTSAdapter(Architecture):
    """Converts to and from BasicTS's (batch, time, feature) layout, with one feature for each sensor and channel."""

    def __init__(self, network: nn.Module, config: ModelConfig) -> None:
        super().__init__(config)
        self.network: Any = network
        self.forward_parameters = set(inspect.signature(network.forward).parameters)

    def forward(self, inputs: Tensor, **batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        if not self.training or "targets" not in batch:
            # Decoders need only the shape of the targets, so zeros prevent a leak.
            batch["targets"] = inputs.new_zeros(len(inputs), self.config.output_len, *inputs.shape[2:])
            batch["targets_mask"] = torch.ones_like(batch["targets"], dtype=torch.bool)
        batch = {"train": self.training, "step": 0, "epoch": None} | batch
        arguments = {key: value for key, value in batch.items() if key in self.forward_parameters}
        for key, value in arguments.items():
            if isinstance(value, Tensor):
                arguments[key] = value + _TIMESTAMP_EPSILON if key.endswith("timestamps") else value.flatten(2)
        # DUET and Informer draw random numbers in evaluation too, and metrics must be reproducible.
        with torch.random.fork_rng([inputs.device] if inputs.is_cuda else [], enabled=not self.training):
            if not self.training:
                torch.manual_seed(0)
            output = self.network(inputs.flatten(2), **arguments)
        output = {"prediction": output} if isinstance(output, Tensor) else dict(output)
        output["prediction"] = output["prediction"].unflatten(2, inputs.shape[2:])
        return output


class PredictionOnlyAdapter(BasicTSAdapter):
    """Discards the model's own loss, which would include missing targets."""

    def forward(self, inputs: Tensor, **batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {"prediction": super().forward(inputs, **batch)["prediction"]}


class HIAdapter(BasicTSAdapter):
    """HI repeats the stored readings, so a missing input must be a raw 0 instead of the sensor's mean."""

    zero: Tensor  # (node, channel): a raw reading of 0, scaled

    def __init__(self, network: nn.Module, config: ModelConfig) -> None:
        super().__init__(network, config)
        self.register_buffer("zero", torch.zeros(config.num_features, config.num_channels))

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        self.zero.copy_(-stats["mean"] / stats["std"])

    def forward(self, inputs: Tensor, **batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return super().forward(inputs.where(batch["inputs_mask"], self.zero), **batch)


class _LeastSquaresBySVD(TorchFunctionMode):
    """The default CPU driver pivots on uninitialised memory, so it is nondeterministic (pytorch/pytorch#187411)."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.linalg.lstsq and args[0].is_cpu:
            # LAPACK crashes on non-finite values. They still reach the forecast, so the divergence is reported.
            return func(*(matrix.nan_to_num(0, 0, 0) for matrix in args), driver="gelsd")
        return func(*args, **kwargs or {})


class KoopaAdapter(BasicTSAdapter):
    """Koopa needs the dominant frequencies of the training data, and BasicTS's callback for them is never called."""

    frequencies: Tensor

    def __init__(self, network: Any, config: ModelConfig) -> None:
        super().__init__(network, config)
        self.register_buffer("frequencies", torch.arange(max(1, int(network.alpha * (config.input_len // 2 + 1)))))

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        if len(values) >= (input_len := self.config.input_len):
            amplitudes = torch.fft.rfft(values.unfold(0, input_len, input_len)).abs().mean((0, 1, 2))
            self.frequencies.copy_(amplitudes.topk(len(self.frequencies)).indices)

    def forward(self, inputs: Tensor, **batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        self.network.disentanglement.mask_spectrum = self.frequencies
        with _LeastSquaresBySVD():
            return super().forward(inputs, **batch)
