"""The settings that the training loop and the runners read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from basicts.configs import BasicTSForecastingConfig

from basicts_ext.utils.fields import setting

SCHEDULE_SETTINGS = ("minutes", "num_steps", "num_epochs")  # these may increase when a run is continued


@dataclass(init=False)
class TrainingConfig(BasicTSForecastingConfig):
    """The field names are documented, and are keys of `config.json` and of model files."""

    seed: int = setting(1, 0, 2**32 - 1)
    input_len: int | None = setting(None, 1, 100_000)
    output_len: Any = setting(12)  # steps or a duration; `resolve_config` converts it to steps
    norm_each_channel: bool = True
    clean: bool | Literal["auto"] = setting("auto", previous=False)
    # "auto" is true except on a published benchmark.
    refit: bool | Literal["auto"] = setting("auto", previous=False)
    fallback: bool | Literal["auto"] = setting("auto", previous=False)
    adapt_intervals: bool | Literal["auto"] = setting("auto", previous=False)
    use_covariates: bool = setting(True, previous=True)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    eval_after_train: bool = True
    test_stride: int = setting(1, 1)
    save_results: bool = setting(False, previous=False)

    minutes: float | None = setting(None, 0.001)
    num_steps: int | None = setting(4000, 1)
    num_epochs: int | None = setting(40, 1)
    batch_size: int = setting(8, 1)
    validations: int | None = setting(10, 1)
    patience: int | None = setting(6, 1)
    save_seconds: float = setting(30.0, 0)

    loss: Literal["MAE", "MSE"] | Callable = "MAE"
    relative_weight: float = setting(0.0, 0)
    hide_share: float = setting(0.0, 0, 1)
    optimizer: Literal["Muon", "Adam", "AdamW", "SGD"] | type = "Muon"
    optimizer_params: dict = field(default_factory=dict)
    lr: float = setting(0.003, 0)
    muon_lr: float = setting(0.007, 0)
    weight_decay: float = setting(0.1, 0)
    weight_average: float = setting(0.1, 0, 1)
    schedule: Literal["linear", "constant"] = "linear"
    lr_scheduler: type | None = None
    lr_scheduler_params: dict | None = None
    callbacks: list = field(default_factory=list)

    pretrain_steps: int | None = setting(1000, 1)
    pretrain_epochs: int | None = setting(10, 1)
    pretrain_batch_size: int = setting(8, 1)
    pretrain_sensors: int | None = setting(16, 1)
    encoder_from: str | None = None
    cache_states: bool = True
