"""Runs a plain `BasicTSForecastingConfig` on our runner, windows and metrics."""

import math
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from basicts.configs import BasicTSForecastingConfig
from basicts.metrics import ALL_METRICS

from basicts_ext import registry
from basicts_ext.config.config import Config, to_json_value
from basicts_ext.errors import UserError, make_unknown_name_error

_COPIED_FIELDS = (
    "save_results",
    "seed",
    "norm_each_channel",
    "eval_after_train",
    "callbacks",
    "lr_scheduler",
    "optimizer",
)
_CONVERTED_FIELDS = {
    *_COPIED_FIELDS,
    *("model", "model_config", "dataset_name", "dataset_params", "input_len", "output_len", "null_val", "loss"),
    *("lr", "optimizer_params", "lr_scheduler_params", "num_steps", "num_epochs", "val_interval"),
    *("batch_size", "train_batch_size"),
}
# These cannot change a result: the windows always have timestamps, and metrics are summed over all batches and steps.
_NEUTRAL_FIELDS = {
    "use_timestamps",
    "memmap",
    "val_batch_size",
    "test_batch_size",
    "eval_horizons",
    "rescale",
    "gpu_num",
}
_REPORTED_METRICS = {"MAE", "MSE", "RMSE", "MAPE", "WAPE"}


def convert_basicts_config(source: BasicTSForecastingConfig) -> Config:
    """Convert the model, data set, optimiser, schedule, loss and callbacks. `notes` names the ignored fields."""
    defaults = BasicTSForecastingConfig(model=source.model, model_config=deepcopy(source.model_config))
    for key in source.keys() - defaults.keys() - source.model_config.keys() - source.dataset_params.keys():
        raise make_unknown_name_error(
            "key of a BasicTS config", key, [name for name in defaults if not name.startswith("_")]
        )
    if source.finetune_from:
        raise UserError("finetune_from loads a pickle, which can run code. Leave it out, or use Forecaster.update.")

    def build_config(**changes: Any) -> Any:
        config = deepcopy(source.model_config)
        config.update(changes)
        return config

    entry = replace(registry.get_entry_for_class(source.model), config=build_config, defaults={}, from_shape=None)
    # A shortcut wins even if it was set after construction, where BasicTS would ignore it.
    lengths: dict[str, Any] = {
        key: source[key] or source.model_config.get(key) or source.dataset_params.get(key) or 12
        for key in ("input_len", "output_len")
    }
    cfg = Config(entry, source.dataset_name or "", **lengths, **{key: source[key] for key in _COPIED_FIELDS})
    optimizer_params = dict(source.optimizer_params)
    cfg.update(
        lr=source.lr or optimizer_params.get("lr", 0.001),
        weight_decay=optimizer_params.get("weight_decay", 0.0),
        optimizer_params={key: value for key, value in optimizer_params.items() if key not in ("lr", "weight_decay")},
        lr_scheduler_params=source.lr_scheduler_params,
        batch_size=source.batch_size or source.train_batch_size,
        num_steps=source.num_steps,
        num_epochs=None if source.num_steps else source.num_epochs,
        validations=max(1, source.num_steps // (source.val_interval or source.num_steps)) if source.num_steps else None,
        loss=source.loss if source.loss in ("MAE", "MSE") else ALL_METRICS.get(source.loss, source.loss),
        precision="bfloat16" if "16" in str(source.get("model_dtype", "")) else "float32",
        schedule="constant",
        weight_average=0.0,
        patience=None,
        null_val=math.nan if source.null_val is None else source.null_val,
        notes=_describe_ignored_fields(source, defaults),
    )
    if directory := source.dataset_params.get("data_file_path"):
        cfg.update(dataset_name=Path(directory).name, data_directory=str(Path(directory).parent))
    return cfg


def _describe_ignored_fields(source: BasicTSForecastingConfig, defaults: BasicTSForecastingConfig) -> list[str]:
    names = {name for name in defaults if not name.startswith("_")} - _CONVERTED_FIELDS - _NEUTRAL_FIELDS
    if all(isinstance(metric, str) and metric in _REPORTED_METRICS for metric in source.metrics):
        names.remove("metrics")
    if source.num_epochs and not source.num_steps:
        names.add("val_interval")
    if source.ckpt_save_dir.startswith(f"checkpoints/{source.model.__name__}/"):  # BasicTS derives this default
        names.remove("ckpt_save_dir")
    values = {name: to_json_value(source[name]) for name in sorted(names)}
    ignored = [f"{name}={value}" for name, value in values.items() if str(value) != str(to_json_value(defaults[name]))]
    if not ignored:
        return []
    return [f"Ignoring config fields: {', '.join(ignored)}. `basicts run` has one protocol for all models."]
