"""Converts the `CFG` of a BasicTS 0.5 config to a `Config`. A key that cannot be obeyed is refused."""

import inspect
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from basicts.runners.callback import CurriculumLearning, GradientClipping, NoBP
from basicts.scaler import ZScoreScaler

from basicts_ext.config.basicts05_imports import (
    DatasetFunctions,
    NoBPRunner,
    SimpleTimeSeriesForecastingRunner,
    TimeSeriesForecastingDataset,
)
from basicts_ext.config.basicts05_model import build_entry
from basicts_ext.config.config import Config, to_json_value
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.models.adapters.basicts05 import BasicTS05Loss

_REQUIRED = object()
# These keys do not affect the trained model: they concern hardware, reporting and file names.
_REPLACED_KEYS = (
    *("DESCRIPTION", "_", "GPU_NUM", "MODEL.DDP_FIND_UNUSED_PARAMETERS", "METRICS.FUNCS"),
    *("ENV.TF32", "ENV.DETERMINISTIC", "ENV.CUDNN", "VAL.DATA", "TEST", "EVAL"),
    *("TRAIN.CKPT_SAVE_DIR", "TRAIN.CKPT_SAVE_STRATEGY", "SCALER.PARAM.train_ratio"),
    *(f"TRAIN.DATA.{key}" for key in ("NUM_WORKERS", "PIN_MEMORY", "PREFETCH")),
)
_NOTE = "This is a BasicTS 0.5 config. The device, test windows, metrics and run directory are those of `basicts run`."


class _KeyReader:
    """Reads dotted keys of a nested dictionary, and records them so that the remaining ones can be refused."""

    def __init__(self, source: dict[str, Any]) -> None:
        self.source, self.read_keys = source, set(_REPLACED_KEYS)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.read_keys.add(key)
        value: Any = self.source
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is None and default is _REQUIRED:
            raise UserError(f"The BasicTS 0.5 config must set CFG.{key}.")
        return default if value is None else value

    def require_value(self, key: str, expected: Any, default: Any) -> None:
        if (value := self.get(key, default)) != expected:
            raise UserError(f"CFG.{key} must be {to_json_value(expected)} here, not {to_json_value(value)}.")

    def find_unread_keys(self, section: dict[str, Any], prefix: str = "") -> Iterator[str]:
        for key, value in section.items():
            if f"{prefix}{key}" not in self.read_keys and value is not None:
                yield from (
                    self.find_unread_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
                )


def convert_basicts05_config(source: dict[str, Any], datasets: DatasetFunctions) -> Config:
    keys = _KeyReader(source)
    runner = keys.get("RUNNER", SimpleTimeSeriesForecastingRunner)
    if runner not in (SimpleTimeSeriesForecastingRunner, NoBPRunner):
        raise UserError(
            f"The config has its own runner, {to_json_value(runner)}, whose code `basicts run` cannot execute. Move "
            "its logic into the model's forward method, and set CFG.RUNNER = SimpleTimeSeriesForecastingRunner."
        )
    dataset = _read_dataset_name(keys, datasets)
    keys.require_value("METRICS.TARGET", "MAE", default="MAE")
    keys.require_value("METRICS.BEST", "min", default="min")
    keys.require_value("TRAIN.DATA.SHUFFLE", True, default=True)
    lengths = {key: keys.get(f"DATASET.PARAM.{key}") for key in ("input_len", "output_len")}
    network_class = keys.get("MODEL.ARCH")
    entry = build_entry(
        keys.get("MODEL.NAME", network_class.__name__),
        network_class,
        keys.get("MODEL.PARAM", {}),
        list(keys.get("MODEL.TARGET_FEATURES", [0])),
        forward_features=to_json_value(keys.get("MODEL.FORWARD_FEATURES", None)),
        setup_graph=keys.get("MODEL.SETUP_GRAPH", False),
        **lengths,
    )
    null_val, epoch_count = keys.get("METRICS.NULL_VAL", math.nan), keys.get("TRAIN.NUM_EPOCHS")
    loss_arguments, rescale = dict(keys.get("TRAIN.LOSS_ARGS", {})), keys.get("SCALER.PARAM.rescale")
    validation_interval = keys.get("VAL.INTERVAL", 1)
    cfg = Config(
        entry,
        dataset,
        **lengths,
        **_read_optimizer_settings(keys),
        seed=keys.get("ENV.SEED", 1),
        norm_each_channel=keys.get("SCALER.PARAM.norm_each_channel"),
        loss=BasicTS05Loss(keys.get("TRAIN.LOSS"), loss_arguments, null_val, rescale),
        num_epochs=epoch_count,
        batch_size=keys.get("TRAIN.DATA.BATCH_SIZE"),
        validations=None if validation_interval == 1 else max(1, epoch_count // validation_interval),
        patience=keys.get("TRAIN.EARLY_STOPPING_PATIENCE", None),
        callbacks=_build_callbacks(keys) + ([NoBP()] if runner is NoBPRunner else []),
        precision="float32",
        schedule="constant",
        weight_average=0.0,
    )
    cfg.update(null_val=null_val, notes=[_NOTE])
    if unread_keys := [f"CFG.{key}" for key in keys.find_unread_keys(source)]:
        raise UserError(f"`basicts run` cannot obey {', '.join(unread_keys)}. Remove that from the config.")
    return cfg


def _read_dataset_name(keys: _KeyReader, datasets: DatasetFunctions) -> str:
    """Return the data set's name, after checking that the config asks for its stored split and a z-score."""
    keys.require_value("DATASET.TYPE", TimeSeriesForecastingDataset, default=TimeSeriesForecastingDataset)
    keys.require_value("DATASET.PARAM.overlap", False, default=False)
    keys.require_value("SCALER.TYPE", ZScoreScaler, default=None)
    name = keys.get("DATASET.NAME")
    for section in ("DATASET", "SCALER"):
        keys.require_value(f"{section}.PARAM.dataset_name", name, default=name)
    stored_ratios = datasets.get_regular_settings(name)["TRAIN_VAL_TEST_RATIO"]
    ratios = keys.get("DATASET.PARAM.train_val_test_ratio", stored_ratios)
    if not np.allclose(ratios, stored_ratios, atol=0.005):
        raise UserError(
            f"The config has train_val_test_ratio={ratios}, but {name} is split {np.round(stored_ratios, 3).tolist()}. "
            "Change the config, or import the data with that --split."
        )
    return name


def _read_optimizer_settings(keys: _KeyReader) -> dict[str, Any]:
    optimizer = _find_class(torch.optim, "TRAIN.OPTIM.TYPE", keys.get("TRAIN.OPTIM.TYPE"))
    params, signature = dict(keys.get("TRAIN.OPTIM.PARAM", {})), inspect.signature(optimizer).parameters
    settings = {key: params.pop(key, signature[key].default) for key in ("lr", "weight_decay") if key in signature}
    settings |= {"optimizer": optimizer, "optimizer_params": params}
    if scheduler := keys.get("TRAIN.LR_SCHEDULER.TYPE", None):
        settings["lr_scheduler"] = _find_class(torch.optim.lr_scheduler, "TRAIN.LR_SCHEDULER.TYPE", scheduler)
        scheduler_params = dict(keys.get("TRAIN.LR_SCHEDULER.PARAM", {}))
        scheduler_params.pop("verbose", None)  # it only printed the rate, and torch has removed it
        settings["lr_scheduler_params"] = scheduler_params
    return settings


def _find_class(module: ModuleType, key: str, value: str | type) -> type:
    classes = {name: member for name, member in vars(module).items() if isinstance(member, type)}
    if isinstance(value, str) and value not in classes:
        raise make_unknown_name_error(f"CFG.{key}", value, classes)
    return classes[value] if isinstance(value, str) else value


def _build_callbacks(keys: _KeyReader) -> list[Any]:
    callbacks = []
    if clipping := keys.get("TRAIN.CLIP_GRAD_PARAM", None):
        callbacks.append(GradientClipping(**clipping))
    if length := keys.get("TRAIN.CL.PREDICTION_LENGTH", None):
        warm_up_epochs, step_size = keys.get("TRAIN.CL.WARM_EPOCHS", 0), keys.get("TRAIN.CL.STEP_SIZE", 1)
        callbacks.append(CurriculumLearning(length, warm_up_epochs, keys.get("TRAIN.CL.CL_EPOCHS"), step_size))
    return callbacks
