"""Builds the registry entry of a BasicTS 0.5 network, with the items of `MODEL.PARAM` as its settings."""

import hashlib
import json
from copy import deepcopy
from dataclasses import field, fields, make_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from basicts_ext import registry
from basicts_ext.config.config import to_json_value
from basicts_ext.errors import UserError
from basicts_ext.models.adapters.basicts05 import BasicTS05Adapter, BasicTS05ModelConfig, BasicTS05Network
from basicts_ext.models.base import DATA_FIELDS, ModelConfig
from basicts_ext.training.config import TrainingConfig

_RESERVED_NAMES = {
    *(each.name for each in fields(TrainingConfig)),
    *dir(BasicTS05ModelConfig),
    *DATA_FIELDS,
    *("horizon", "preset"),
}
_ARRAY_PREFIX = "array sha256:"
# (model, parameter, its description as JSON) -> its value. A model file holds only the description. The table is
# shared, because a model has one registry entry, but a config and a graph for each data set.
_PARAMETER_VALUES: dict[tuple[str, str, str], Any] = {}


def build_entry(
    name: str,
    network_class: type[nn.Module],
    parameters: dict[str, Any],
    target_features: list[int] | None,
    **defaults: Any,
) -> registry.ModelEntry:
    """`defaults` are the config's values for the fields of `BasicTS05ModelConfig`."""
    name = f"Own{name}" if registry.is_built_in(name) else name
    setting_names = {key: f"param_{key}" if key in _RESERVED_NAMES else key for key in parameters}
    for key, value in parameters.items():
        defaults[setting_names[key]] = description = describe_value(value)
        _PARAMETER_VALUES[name, key, json.dumps(description)] = value

    def get_parameter(key: str, description: Any) -> Any:
        text = json.dumps(description)
        if (name, key, text) not in _PARAMETER_VALUES and _ARRAY_PREFIX in text:
            raise UserError(
                f"{name} was trained with other arrays in MODEL.PARAM['{key}'] than its config gives now. "
                "Use the config and the data set that it was trained with."
            )
        return deepcopy(_PARAMETER_VALUES.get((name, key, text), description))

    def build_network(_: BasicTS05Network, config: BasicTS05ModelConfig) -> nn.Module:
        feature_count = config.num_channels + 2
        if not set(config.forward_features or ()) <= set(range(feature_count)):
            raise UserError(
                f"MODEL.FORWARD_FEATURES={config.forward_features}, but the data has {feature_count} features: its "
                "channels, the time of day and the day of week."
            )
        arguments = {key: get_parameter(key, config[setting]) for key, setting in setting_names.items()}
        try:
            return network_class(**arguments)
        except (ImportError, OSError, TypeError) as error:  # a missing package or checkpoint, or a wrong parameter
            raise UserError(f"Building {name} from MODEL.PARAM failed: {type(error).__name__}: {error}") from error

    def check_shape(shape: ModelConfig) -> dict[str, Any]:
        for key in ("input_len", "output_len"):
            if shape[key] != defaults[key]:
                raise UserError(f"The config builds {name} for {key}={defaults[key]}, not {shape[key]}. Edit the file.")
        if target_features != (channels := list(range(shape.num_channels))):
            raise UserError(f"MODEL.TARGET_FEATURES must be {channels}, the data's channels, not {target_features}.")
        return {}

    declared = [(key, Any, field(default_factory=partial(deepcopy, value))) for key, value in defaults.items()]
    return registry.ModelEntry(
        name,
        type(name, (BasicTS05Network,), {"network_class": network_class, "build_network": build_network}),
        make_dataclass(f"{name}Config", declared, bases=(BasicTS05ModelConfig,)),
        from_shape=check_shape,
        adapter=BasicTS05Adapter,
    )


def describe_value(value: Any) -> Any:
    """Return `value` as JSON, with each array replaced by a digest."""
    if isinstance(value, list | tuple):
        return [describe_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): describe_value(item) for key, item in value.items()}
    if sparse.issparse(value):
        value = value.toarray()
    if not isinstance(value, Tensor | np.ndarray):
        return to_json_value(value)
    tensor = value.detach().cpu().to_dense() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if tensor.is_floating_point():
        tensor = tensor.bfloat16().float()  # so that rounding differences between machines do not change the digest
    return _ARRAY_PREFIX + hashlib.sha256(f"{tuple(tensor.shape)}".encode() + tensor.numpy().tobytes()).hexdigest()[:16]
