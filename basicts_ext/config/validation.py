"""Checks that every setting of a config can be obeyed, and fills in the sizes that come from the data."""

import math
from copy import deepcopy

import torch
from basicts.runners.callback import SelectiveLearning

from basicts_ext.config.config import (
    LENGTH_PAIRS,
    Config,
    assign_settings,
    get_fields,
    get_settings,
    parse_horizon,
    to_json_value,
)
from basicts_ext.data.cleaning.cleaner import should_clean
from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.series import Series
from basicts_ext.data.timeline import count_steps
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.models.base import SHAPE_FIELDS, ModelConfig

_PRETRAINING_SETTINGS = (*LENGTH_PAIRS[1], "pretrain_batch_size", "pretrain_sensors", "encoder_from", "cache_states")
_NON_SETTING_KEYS = {"model_config", "dataset_name", "shape", "entry", "notes", "data_directory", "null_val"}


def get_inapplicable_settings(cfg: Config) -> dict[str, str]:
    """Return the settings that would have no effect in `cfg`, each with the reason."""
    reasons: dict[str, str] = {}
    if not cfg.entry.runner.supports_pretraining:
        reasons |= dict.fromkeys(_PRETRAINING_SETTINGS, f"{cfg.model_name} has no encoder to pre-train")
    reasons |= dict.fromkeys(getattr(cfg.model, "unused_settings", ()), f"{cfg.model_name} does not use it")
    if getattr(cfg.model, "has_own_loss", False):
        reasons |= dict.fromkeys(("loss", "relative_weight"), f"{cfg.model_name} has its own loss")
    elif callable(cfg.loss):
        reasons["relative_weight"] = "loss is a function"
    if cfg.optimizer != "Muon":
        reasons["muon_lr"] = "optimizer is not Muon"
    if cfg.lr_scheduler is None:
        reasons["lr_scheduler_params"] = "there is no lr_scheduler"
    if not cfg.eval_after_train:
        reasons["save_results"] = "eval_after_train is false"
    return reasons


def validate_config(cfg: Config) -> None:
    """Validate what was assigned after construction, which BasicTS would accept or ignore without an error."""
    default_cfg, known = Config(cfg.entry, preset=cfg.preset), get_fields(cfg)
    for owner, default in ((cfg, default_cfg), (cfg.model_config, default_cfg.model_config)):
        for key in owner.keys() - default.keys():
            raise make_unknown_name_error(f"setting of {cfg.model_name}", key, known)
    for key in cfg.keys() - known.keys() - _NON_SETTING_KEYS - {"explicit_settings"}:
        if not key.startswith("_") and str(to_json_value(cfg[key])) != str(to_json_value(default_cfg[key])):
            raise UserError(f"The config changes {key}, which has no effect under `basicts run`. Leave it out.")
    _merge_duplicated_settings(cfg, default_cfg)
    settings, defaults = get_settings(cfg), get_settings(default_cfg)
    changed = {name: owner[name] for name, (owner, _) in known.items() if settings[name] != defaults[name]}
    assign_settings(cfg, changed)
    for name, reason in get_inapplicable_settings(cfg).items():
        if name in changed and changed[name] not in (None, {}):
            raise UserError(f"{name}={settings[name]} would have no effect: {reason}. Leave {name} out.")
    for pair in LENGTH_PAIRS:
        if not any(cfg[key] for key in pair):
            raise UserError(f"{' and '.join(pair)} cannot both be none. Set one of them.")
    if any(isinstance(callback, SelectiveLearning) for callback in cfg.callbacks):
        raise UserError("The SelectiveLearning callback loads a pickle, which can run code. Remove it from callbacks.")
    if cfg.device == "cuda" and not torch.cuda.is_available():
        raise UserError("device is cuda, but PyTorch finds no GPU here. Leave device out.")


def _merge_duplicated_settings(cfg: Config, default_cfg: Config) -> None:
    """Obey a setting that was given through `model_config` or `optimizer_params`, and refuse a contradiction."""
    for owner_name, names in {
        "model_config": ("input_len", "output_len"),
        "optimizer_params": ("lr", "weight_decay"),
    }.items():
        owner = cfg[owner_name]
        for name in names:
            if name in owner and owner[name] not in (default_cfg[owner_name].get(name), cfg[name]):
                if name in cfg.explicit_settings:
                    raise UserError(f"{name}={cfg[name]} contradicts {owner_name}.{name}={owner[name]}. Set one.")
                cfg[name] = owner[name]


def resolve_config(cfg: Config, series: Series) -> Config:
    """Return a validated copy with the data's sizes filled in. `shape` holds those sizes for any model."""
    cfg = deepcopy(cfg)
    validate_config(cfg)
    if not math.isnan(cfg.null_val) and (series.values == cfg.null_val).any():
        raise UserError(
            f"The config has null_val={cfg.null_val:g}, but in {series.name} that is a reading. Leave null_val out, "
            f"or import the data with --missing-value {cfg.null_val:g}."
        )
    cfg["output_len"] = parse_horizon(count_steps(cfg.output_len, series.timeline.step, "horizon"))
    input_len = cfg.input_len or cfg.model_config.get("input_len") or ModelConfig.input_len
    shape = ModelConfig(input_len, cfg.output_len, *series.values.shape[1:], series.timeline.steps_per_day)
    defaults = cfg.entry.config()
    for name in SHAPE_FIELDS:
        if isinstance(defaults, ModelConfig) and cfg.model_config[name] not in (defaults[name], shape[name]):
            raise UserError(
                f"model_config.{name}={cfg.model_config[name]}, but the data has {shape[name]}. Leave it out."
            )
    cfg.entry.fill_shape(cfg.model_config, shape)
    if cfg.entry.training_from_shape:
        derived = cfg.entry.training_from_shape(shape)
        cfg.update(
            {
                name: value
                for name, value in derived.items()
                if name not in cfg.explicit_settings and cfg[name] is not None
            }
        )
    if getattr(cfg.model, "supports_covariates", False):
        if cfg.model_config.covariates is None:
            cfg.model_config.covariates = cfg.model.describe_covariates(series) if cfg.use_covariates else []
    elif series.covariates and cfg.use_covariates:
        names = format_truncated_list(covariate.name for covariate in series.covariates)
        raise UserError(
            f"{cfg.model_name} cannot use the covariates {names}. Choose AnalogNet, or set use_covariates=false."
        )
    shape.input_len = cfg.model_config.get("input_len", input_len)
    if "input_len" in cfg.explicit_settings and cfg.input_len not in (None, shape.input_len):
        raise UserError(f"{cfg.model_name} needs input_len={shape.input_len} at this horizon, not {cfg.input_len}.")
    cfg.update(shape=shape, input_len=shape.input_len, clean=should_clean(series) if cfg.clean == "auto" else cfg.clean)
    is_operational = not series.is_benchmark
    automatic = {
        "refit": is_operational and cfg.eval_after_train,
        "fallback": is_operational,
        "adapt_intervals": is_operational,
    }
    cfg.update({name: value for name, value in automatic.items() if cfg[name] == "auto"})
    return cfg
