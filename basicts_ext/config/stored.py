"""Rebuilds a config from the settings that a model file or a run directory stores."""

from dataclasses import replace
from typing import Any

import torch
from basicts.metrics import ALL_METRICS

from basicts_ext import registry
from basicts_ext.config.config import Config, assign_settings, get_fields, get_settings
from basicts_ext.config.validation import get_inapplicable_settings
from basicts_ext.errors import UserError
from basicts_ext.utils.fields import get_previous_values

# These settings may hold code, of which only the name is stored.
CODE_SETTINGS = ("loss", "optimizer", "lr_scheduler", "callbacks")


def get_previous_settings(cfg: Config) -> dict[str, Any]:
    """Return the settings that earlier releases lacked, with the values that reproduce those releases."""
    return get_previous_values(cfg) | get_previous_values(cfg.model_config)


def restore_config(model_name: str, stored: dict[str, Any], code: dict[str, Any] | None = None) -> Config:
    """Rebuild the config of `get_settings`. `code` supplies the objects of `CODE_SETTINGS` that cannot be looked up."""
    cfg = Config(replace(registry.get_entry(model_name), fixed_settings=()), preset=stored["preset"])
    settings = get_previous_settings(cfg) | {name: value for name, value in stored.items() if name != "preset"}
    if unknown_names := sorted(settings.keys() - get_fields(cfg).keys()):
        raise UserError(f"The model has the setting {unknown_names[0]}, which this release lacks. Upgrade basicts-ext.")
    code = code or {}
    defaults = get_settings(cfg)
    code = {name: code[name] if name in code else _find_code(name, settings[name]) for name in CODE_SETTINGS}
    assign_settings(cfg, {name: value for name, value in settings.items() if value != defaults[name]} | code)
    cfg.explicit_settings.add("batch_size")
    assign_settings(cfg, {name: defaults[name] for name in get_inapplicable_settings(cfg)})
    return cfg


def adopt_stored_settings(cfg: Config, stored: dict[str, Any]) -> None:
    """Replace the defaults of `cfg` by an earlier release's `stored` settings, so that its run can be resumed."""
    previous = get_previous_settings(cfg)
    if previous.keys() <= stored.keys():
        return
    settings, defaults = get_settings(cfg), get_settings(Config(cfg.entry, preset=cfg.preset))
    adopted = {name: previous[name] for name in previous.keys() - stored.keys()}
    unset_names = {name for name in settings if settings[name] == defaults[name]} - cfg.explicit_settings
    assign_settings(cfg, {name: value for name, value in adopted.items() if name in unset_names})


def _find_code(name: str, stored: Any) -> Any:
    """Look a stored name up among the public classes of torch and the metrics of BasicTS."""
    if not stored or (name, stored) in [("loss", "MAE"), ("loss", "MSE")]:
        return stored
    if name == "optimizer" and stored in ("Muon", "Adam", "AdamW", "SGD"):
        return stored
    candidates = {
        "loss": ALL_METRICS.values(),
        "optimizer": [cls for cls in vars(torch.optim).values() if isinstance(cls, type)],
        "lr_scheduler": [cls for cls in vars(torch.optim.lr_scheduler).values() if isinstance(cls, type)],
    }
    for candidate in candidates.get(name, ()):
        if candidate.__qualname__ == stored:
            return candidate
    raise UserError(
        f"The model was trained with {name}={stored}, and a model file stores no code. "
        f"Pass it again: Forecaster.load(path, {name}=...)."
    )
