"""The settings of AnalogNet."""

from dataclasses import dataclass
from typing import Any

from basicts_ext.models.base import ModelConfig
from basicts_ext.utils.fields import setting

BLOCK_LEN = 24  # context steps, and target steps of one forward pass
RECENT_LEN = 288  # steps before the origin that set a window's scale

DEFAULTS = {
    "num_steps": 500,
    "num_epochs": None,
    "lr": 0.001,
    "muon_lr": 0.002,
    "weight_decay": 0.01,
    "validations": 3,
}
PRETRAINING_DEFAULTS = {
    "pretrained": False,
    "sensor_embeddings": False,
    "dropout": 0.05,
    "num_steps": 20_000,
    "batch_size": 8,
    "lr": 0.003,
    "muon_lr": 0.005,
    "weight_decay": 0.1,
    "patience": None,
    "validations": 10,
}
_SERIES_PER_STEP = 640
_FEW_SERIES, _FEW_SERIES_PER_STEP, _FEW_SERIES_STEPS = 8, 160, 250


@dataclass
class AnalogNetConfig(ModelConfig):
    input_len: int = setting(RECENT_LEN, RECENT_LEN, RECENT_LEN)
    covariates: list[list[Any]] | None = None  # `CovariateSpec`s; `basicts run` fills them in from the data
    pretrained: bool | str = True  # the shipped weights, none, or the path of a `basicts pretrain` run
    fine_tune: bool = True
    sensor_embeddings: bool = True  # with time-of-day embeddings and hubs; no other weight depends on the data's shape
    width: int = setting(160, 8)
    inner_width: int = setting(256, 8)
    layers: int = setting(3, 1)
    heads: int = setting(4, 1)
    dropout: float = setting(0.1, 0, 0.9)
    analog_dropout: float = setting(0.1, 0, 0.9)
    masked_fraction: float = setting(0.12, 0, 1)  # of the training windows, which lose random inputs


def derive_training_defaults(shape: ModelConfig) -> dict[str, Any]:
    """A step takes about the same number of series, whatever the sensor count. A few series need less training."""
    series_count = shape.num_features * shape.num_channels
    if series_count <= _FEW_SERIES:
        return {"batch_size": _FEW_SERIES_PER_STEP // series_count, "num_steps": _FEW_SERIES_STEPS}
    return {"batch_size": max(1, round(_SERIES_PER_STEP / series_count))}
