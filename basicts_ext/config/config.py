"""`Config`: a model, a data set and a run's settings, as a BasicTS config."""

from dataclasses import Field, dataclass, fields, is_dataclass, make_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from basicts_ext import registry
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.timeline import SECOND, count_steps, format_step, parse_step
from basicts_ext.data.windows import MAX_HORIZON
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.models.base import DATA_FIELDS
from basicts_ext.training.config import TrainingConfig
from basicts_ext.utils.fields import parse_field_value

LENGTH_PAIRS = (("num_steps", "num_epochs"), ("pretrain_steps", "pretrain_epochs"))
_ALIASES = {"horizon": "output_len"}


@dataclass(init=False)
class Config(TrainingConfig):
    """`Config("STOT", "PEMS08", lr=0.002)`: a model, a data set, and overrides of the model's defaults.

    A setting is a field of `TrainingConfig` or of the model's own config. Fields may also be assigned later.
    """

    def __init__(
        self, model: str | registry.ModelEntry, dataset: str = "", preset: str = "default", **settings: Any
    ) -> None:
        entry = registry.get_entry(model) if isinstance(model, str) else model
        # BasicTS would copy its shortcuts once, here, and ignore later changes. The runner reads the fields instead.
        super().__init__(model=entry.architecture, model_config=entry.config(), dataset_name="", optimizer=None)
        self.update(entry=entry, notes=[], data_directory=None, explicit_settings=set())
        self.update(model_name=entry.name, preset="default", shape=None, model_config=entry.config())
        self.update(dataset_name=dataset, optimizer="Muon", scaler=MaskedScaler, rescale=True)
        assign_settings(self, entry.defaults)
        apply_preset(self, preset)
        apply_overrides(self, settings)

    def __setattr__(self, name: str, value: Any) -> None:
        """Record a user's assignment. Library code assigns items instead."""
        name = _ALIASES.get(name, name)
        self[name] = value
        if "explicit_settings" in self:
            self.explicit_settings.add(name)
            _clear_other_length(self, name, keep=self.explicit_settings)

    def __getattr__(self, name: str) -> Any:
        if name in _ALIASES:
            return self[_ALIASES[name]]
        raise AttributeError(name)


def get_fields(cfg: Config) -> dict[str, tuple[Any, Field]]:
    """Return each setting's owner (`cfg` or `cfg.model_config`) and field."""
    training = {each.name: (cfg, each) for each in fields(cfg) if each.name in TrainingConfig.__annotations__}
    declared = fields(cfg.model_config if is_dataclass(cfg.model_config) else make_dataclass("_", cfg.model_config))
    return {each.name: (cfg.model_config, each) for each in declared if each.name not in DATA_FIELDS} | training


def _normalise_key(key: str) -> str:
    return _ALIASES.get(key, key.removeprefix("model_config."))


def assign_settings(cfg: Config, settings: dict[str, Any]) -> None:
    """Validate and assign `settings`, given as values or as strings."""
    known = get_fields(cfg)
    for key, value in settings.items():
        name = _normalise_key(key)
        if name in DATA_FIELDS:
            raise UserError(f"{name} comes from the data, and cannot be set.")
        if name not in known:
            raise make_unknown_name_error(f"setting of {cfg.model_name}", key, known)
        owner, declared = known[name]
        owner[name] = parse_horizon(value) if name == "output_len" else parse_field_value(declared, value)
        if name in cfg.entry.fixed_settings and owner[name] != cfg.entry.defaults[name]:
            raise UserError(
                f"{cfg.model_name} has {name}={cfg.entry.defaults[name]}. Choose the model {value} instead."
            )


def parse_horizon(value: Any) -> int | str:
    """Return a number of steps, or a duration such as 1D."""
    if isinstance(value, timedelta) or (isinstance(value, str) and value.strip()[-1:].isalpha()):
        return format_step(parse_step(value))
    if (step_count := count_steps(value, SECOND, "horizon")) > MAX_HORIZON:
        raise UserError(f"horizon must be at most {MAX_HORIZON} steps, not {step_count}.")
    return step_count


def apply_overrides(cfg: Config, settings: dict[str, Any]) -> None:
    """Assign a user's `settings`."""
    assign_settings(cfg, settings)
    names = set(map(_normalise_key, settings))
    cfg.explicit_settings.update(names)
    for name in names:
        _clear_other_length(cfg, name, keep=names)


def _clear_other_length(cfg: Config, name: str, keep: set[str]) -> None:
    """Setting only `num_steps` or only `num_epochs` sets the other to None, so that it cannot end training first."""
    for pair in LENGTH_PAIRS:
        if name in pair and cfg[name] is not None:
            cfg.update(dict.fromkeys(set(pair) - {name} - keep))


def apply_preset(cfg: Config, preset: str) -> None:
    """Replace the current preset's settings by those of `preset`."""
    presets = {"default": {}, **cfg.entry.presets}
    if preset not in presets:
        raise make_unknown_name_error(f"preset of {cfg.model_name}", preset, presets)
    if stale_names := presets[cfg.preset].keys() - cfg.explicit_settings:
        defaults = get_fields(Config(cfg.entry))
        assign_settings(cfg, {name: defaults[name][0][name] for name in stale_names})
        for name in cfg.explicit_settings:
            _clear_other_length(cfg, name, keep=cfg.explicit_settings)
    assign_settings(cfg, presets[preset])
    cfg["preset"] = preset


def get_settings(cfg: Config) -> dict[str, Any]:
    """Return every setting as a JSON value. Classes and functions appear as their names."""
    return {name: to_json_value(owner[name]) for name, (owner, _) in sorted(get_fields(cfg).items())}


def to_json_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__qualname__") or isinstance(value, Path):
        return getattr(value, "__qualname__", str(value))
    public = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
    return {"class": type(value).__qualname__, **to_json_value(public)}
