"""Runs a network and a loss function that follow the conventions of BasicTS 0.5."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from basicts_ext.errors import UserError
from basicts_ext.models.adapters.basicts import BasicTSAdapter
from basicts_ext.models.base import ModelConfig


@dataclass
class BasicTS05ModelConfig(ModelConfig):
    forward_features: Any = None  # indices into (*channels, time of day, day of week); None selects all
    setup_graph: bool = False  # whether the network creates parameters in its first forward pass


class BasicTS05Network(nn.Module):
    """Gives a 0.5 network the calling convention of BasicTS 1.1. A subclass implements `build_network`."""

    network_class: type[nn.Module]
    mean: Tensor  # (node, channel)
    std: Tensor

    def __init__(self, config: BasicTS05ModelConfig) -> None:
        super().__init__()
        with redirect_stdout(sys.stderr):  # some constructors print, and standard output is for results
            self.config, self.network = config, self.build_network(config)
        self.register_buffer("mean", torch.zeros(config.num_features, config.num_channels))
        self.register_buffer("std", torch.ones_like(self.mean))
        if config.setup_graph:
            inputs, targets = (
                torch.zeros(2, length, self.mean.numel()) for length in (config.input_len, config.output_len)
            )
            with torch.no_grad(), redirect_stdout(sys.stderr):
                self.eval()(inputs, torch.zeros(*inputs.shape[:2], 2), targets, torch.zeros(*targets.shape[:2], 2))
            self.train()

    def build_network(self, config: BasicTS05ModelConfig) -> nn.Module:
        raise NotImplementedError

    def _stack_features(self, values: Tensor, timestamps: Tensor) -> Tensor:
        """Return (batch, time, node, feature) from `values` (batch, time, node x channel) and (batch, time, 2)."""
        values = values.unflatten(2, self.mean.shape)
        features = torch.cat([values, timestamps[:, :, None].expand(*values.shape[:3], -1).to(values.dtype)], -1)
        return features if self.config.forward_features is None else features[..., self.config.forward_features]

    def forward(
        self,
        inputs: Tensor,
        inputs_timestamps: Tensor,
        targets: Tensor,
        targets_timestamps: Tensor,
        step: int = 0,
        epoch: int | None = None,
    ) -> dict[str, Any]:
        output = self.network(
            history_data=self._stack_features(inputs, inputs_timestamps),
            future_data=self._stack_features(targets, targets_timestamps),
            batch_seen=step - 1 if self.training else None,
            epoch=epoch,
            train=self.training,
        )
        output = {"prediction": output} if isinstance(output, Tensor) else dict(output)
        # Further channels, such as STWave's, are auxiliary outputs for the loss function.
        prediction = output["prediction"][..., : self.config.num_channels]
        if prediction.shape != (expected_shape := (*targets.shape[:2], *self.mean.shape)):
            raise UserError(
                f"{self.network_class.__name__} returned the shape {tuple(output['prediction'].shape)}, but "
                f"(batch, horizon, node, channel) is {expected_shape}. Correct MODEL.PARAM."
            )
        return {"prediction": prediction.flatten(2), "network_output": output, "scaler_stats": (self.mean, self.std)}


class BasicTS05Adapter(BasicTSAdapter):
    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        self.network.mean.copy_(stats["mean"])
        self.network.std.copy_(stats["std"])


class BasicTS05Loss:
    """Calls a 0.5 loss function by parameter name, with `null_val` for missing targets.

    With `rescale` the values are in original units, which the config's clipping norm and weight decay assume.
    """

    def __init__(self, function: Callable, arguments: dict[str, Any], null_val: float, rescale: bool) -> None:
        # The public attributes are part of a run's identity.
        self.function, self.arguments, self.rescale, self._null_val = function, arguments, rescale, null_val
        self.keywords = getattr(function, "keywords", {})  # of a functools.partial

    def __call__(
        self,
        prediction: Tensor,
        inputs: Tensor,
        targets: Tensor,
        targets_mask: Tensor,
        network_output: dict[str, Any],
        scaler_stats: tuple[Tensor, Tensor],
    ) -> Tensor:
        mean, std = scaler_stats if self.rescale else (0.0, 1.0)
        available = {"inputs": inputs * std + mean, **self.arguments, **network_output}
        # A curriculum shortens `prediction`, and the network's own tensor may have further channels.
        available["prediction"] = network_output["prediction"][:, : prediction.shape[1]] * std + mean
        available["target"] = (targets * std + mean).where(targets_mask, self._null_val)
        available["null_val"] = self.keywords.get("null_val", self._null_val)
        names = inspect.signature(self.function).parameters
        return self.function(**{name: available[name] for name in names if name in available})
