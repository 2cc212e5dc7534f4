"""Fast traffic forecasting for BasicTS."""

from importlib import import_module
from typing import Any

from basicts_ext.utils.dependencies import translate_missing_basicts

__version__ = "0.1.0"

# Imported on first use, so that `basicts --help` needs no torch.
_EXPORTS = {
    "Config": "config.config",
    "ModelEntry": "registry",
    "register": "registry",
    "register_backbone": "registry",
    "register_configs": "config.loader",
    "UserError": "errors",
    "Forecaster": "forecaster",
    "Forecast": "inference.forecast",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with translate_missing_basicts():
        return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
