"""The registries of models and backbones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

from basicts.configs import BasicTSModelConfig
from scipy import sparse
from torch import nn

from basicts_ext.baseline_entries import BACKBONE_PRESETS, BASELINE_ENTRY_FIELDS
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.models import chronos, stotplus
from basicts_ext.models.adapters import basicts_defaults
from basicts_ext.models.adapters.basicts import BasicTSAdapter
from basicts_ext.models.analog import config as analog_config
from basicts_ext.models.analog.model import SHIPPED_WEIGHTS, AnalogNet
from basicts_ext.models.backbones.astgcn import ASTGCN
from basicts_ext.models.backbones.base import BACKBONES, BackboneFactory, BackboneSpec
from basicts_ext.models.backbones.forecast_model import ForecastBackbone
from basicts_ext.models.backbones.gwnet import GraphWaveNet
from basicts_ext.models.backbones.lstm import LSTM
from basicts_ext.models.base import Architecture, ModelConfig
from basicts_ext.models.msstdt import presets as msstdt_presets
from basicts_ext.models.msstdt.config import MSSTDTConfig
from basicts_ext.models.msstdt.model import MSSTDT
from basicts_ext.models.naive import LastValue, SeasonalNaive, WeeklyProfile
from basicts_ext.models.stot import presets as stot_presets
from basicts_ext.models.stot.model import STOT, BackboneConfig, BackboneForecaster, STOTConfig
from basicts_ext.runners.base import Runner
from basicts_ext.runners.diffusion import DiffusionRunner
from basicts_ext.runners.ensemble import EnsembleRunner
from basicts_ext.runners.two_phase import TwoPhaseRunner
from basicts_ext.runners.zero_shot import ZeroShotRunner

ENTRY_POINT_GROUP = "basicts_ext.models"
PRETRAINED_MODEL_PATH = SHIPPED_WEIGHTS  # the model that forecasts without training


@dataclass(frozen=True)
class ModelEntry:
    """A model's name, classes and defaults. `defaults` and each of `presets` hold settings as `--set` names them."""

    name: str
    architecture: type[nn.Module]
    config: Callable[..., BasicTSModelConfig]
    summary: str = ""
    runner: type[Runner] = Runner
    defaults: dict[str, Any] = field(default_factory=dict)
    presets: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Derives further model settings from the task's shape.
    from_shape: Callable[[ModelConfig], dict[str, Any]] | None = None
    # Wraps an `architecture` that is not an `Architecture`.
    adapter: type[BasicTSAdapter] = BasicTSAdapter
    # Whether a training step can be a CUDA graph: it must read no tensor's value, and draw no random number on the CPU.
    replayable: bool = False
    # Keys of `defaults` that define the model's name, and so cannot be overridden.
    fixed_settings: tuple[str, ...] = ()
    # Derives the defaults of training settings from the task's shape.
    training_from_shape: Callable[[ModelConfig], dict[str, Any]] | None = None

    @property
    def supports_graph(self) -> bool:
        return getattr(self.architecture, "supports_graph", False)

    def fill_shape(self, config: BasicTSModelConfig, shape: ModelConfig) -> None:
        """Copy the sizes of `shape` into `config`, and derive the settings that the user left at their defaults."""
        sizes = dict(shape)
        if not isinstance(config, ModelConfig):
            sizes["num_features"] = shape.num_features * shape.num_channels
        derived, defaults = self.from_shape(shape) if self.from_shape else {}, self.config()
        defaults.update({key: value for key, value in self.defaults.items() if key in defaults})
        derived = {key: value for key, value in derived.items() if key in sizes or config[key] == defaults[key]}
        config.update({key: size for key, size in sizes.items() if key in config} | derived)

    def build(self, config: BasicTSModelConfig, shape: ModelConfig, graph: sparse.csr_array | None) -> Architecture:
        model = self.architecture(config, graph) if self.supports_graph else self.architecture(config)
        return model if isinstance(model, Architecture) else self.adapter(model, shape)


_BUILT_IN_BACKBONES: dict[str, BackboneFactory] = {"GWNet": GraphWaveNet, "LSTM": LSTM, "ASTGCN": ASTGCN}
_BUILT_IN_ENTRIES = [
    ModelEntry(
        "AnalogNet",
        AnalogNet,
        analog_config.AnalogNetConfig,
        "Pre-trained pooling of similar earlier days: quantiles, holidays, covariates and unseen sensors",
        defaults=analog_config.DEFAULTS,
        replayable=True,
        training_from_shape=analog_config.derive_training_defaults,
    ),
    ModelEntry(
        "STOT",
        STOT,
        STOTConfig,
        "A masked encoder pre-trained with optimal transport, fused with Graph WaveNet",
        TwoPhaseRunner,
        stot_presets.STOT_DEFAULTS,
        {"paper": stot_presets.PAPER},
        replayable=True,
    ),
    ModelEntry(
        "STOTPlus",
        stotplus.STOTPlus,
        stotplus.STOTPlusConfig,
        "STOT's encoder, a fast predictor and a seasonal look-back",
        EnsembleRunner,
        stotplus.DEFAULTS,
        replayable=True,
    ),
    ModelEntry(
        "MSSTDT",
        MSSTDT,
        MSSTDTConfig,
        "Multi-scale guided diffusion: samples and calibrated intervals",
        DiffusionRunner,
        msstdt_presets.DEFAULTS,
        {"paper": msstdt_presets.PAPER},
        replayable=True,
    ),
    *(
        ModelEntry(
            name,
            BackboneForecaster,
            BackboneConfig,
            "A backbone of STOT, without the encoder",
            # Without sensor embeddings only its level identifies a sensor, so all sensors share one scale.
            defaults=stot_presets.DEFAULTS | {"backbone": name, "norm_each_channel": False},
            presets={"paper": stot_presets.PAPER_BACKBONE} | BACKBONE_PRESETS.get(name, {}),
            replayable=True,
            fixed_settings=("backbone",),
        )
        for name in _BUILT_IN_BACKBONES
    ),
    *(ModelEntry(**fields) for fields in BASELINE_ENTRY_FIELDS),
    ModelEntry(
        "Chronos2",
        chronos.Chronos2,
        chronos.Chronos2Config,
        "Baseline: Amazon's pre-trained Chronos-2, without training. It needs the `chronos` extra",
        ZeroShotRunner,
        chronos.DEFAULTS,
        from_shape=chronos.derive_input_len,
    ),
    ModelEntry("LastValue", LastValue, ModelConfig, "The latest observed reading"),
    ModelEntry("SeasonalNaive", SeasonalNaive, ModelConfig, "The same time a week earlier"),
    ModelEntry("WeeklyProfile", WeeklyProfile, ModelConfig, "The mean of the same time in the latest four weeks"),
]
_RESERVED_NAMES = {
    *(entry.name for entry in _BUILT_IN_ENTRIES),
    *basicts_defaults.MODELS,
    *basicts_defaults.BROKEN_MODELS,
}


@cache
def get_entries() -> dict[str, ModelEntry]:
    """Return the built-in entries, and those of installed packages in the entry point group."""
    entries = {entry.name: entry for entry in _BUILT_IN_ENTRIES}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        entry = point.load()
        _check_name_available(entry.name)
        entries[entry.name] = entry
        BACKBONES.setdefault(entry.name, partial(_build_forecast_backbone, entry.name))
    return entries


def is_built_in(name: str) -> bool:
    return name in _RESERVED_NAMES


def register(entry: ModelEntry) -> None:
    """Add a model for this process, as a config file may. It also becomes available as a backbone of STOT."""
    _check_name_available(entry.name)
    get_entries()[entry.name] = entry
    BACKBONES.setdefault(entry.name, partial(_build_forecast_backbone, entry.name))


def register_backbone(name: str, factory: BackboneFactory) -> None:
    """Add a backbone for this process. `factory` is usually a module class that takes a `BackboneSpec`."""
    _check_name_available(name)
    BACKBONES[name] = factory


def _check_name_available(name: str) -> None:
    if is_built_in(name):
        raise UserError(f"The name '{name}' belongs to a built-in model. Register yours under another name.")


def get_entry(name: str) -> ModelEntry:
    if name in get_entries():
        return get_entries()[name]
    if reason := basicts_defaults.BROKEN_MODELS.get(name):
        raise UserError(f"{name} cannot forecast in BasicTS 1.1.0: {reason}. Choose another model.")
    if name not in basicts_defaults.MODELS:
        raise make_unknown_name_error("model", name, [*get_entries(), *basicts_defaults.MODELS])
    model = basicts_defaults.MODELS[name]
    architecture, config = basicts_defaults.import_classes(name)
    return ModelEntry(
        name,
        architecture,
        config,
        model.summary,
        defaults=model.defaults,
        from_shape=model.from_shape,
        adapter=model.adapter,
    )


def get_entry_for_class(architecture: type[nn.Module]) -> ModelEntry:
    """Return the entry that has this class, or else a new one under the class's name."""
    if architecture.__module__.startswith("basicts.models."):
        return get_entry(architecture.__module__.split(".")[2])
    matches = (entry for entry in get_entries().values() if entry.architecture is architecture)
    name = architecture.__name__
    # A user's class must not appear as the registered model of that name, on a leaderboard or in a model file.
    name = f"Own{name}" if is_built_in(name) or name in get_entries() else name
    return next(matches, ModelEntry(name, architecture, BasicTSModelConfig))


def list_models() -> list[tuple[str, str, str]]:
    """Return each model's name, origin and summary."""
    return [
        *((name, "basicts-ext" if is_built_in(name) else "plugin", e.summary) for name, e in get_entries().items()),
        *((name, "BasicTS", model.summary) for name, model in basicts_defaults.MODELS.items()),
        *((name, "BasicTS", f"Refused: {reason}") for name, reason in basicts_defaults.BROKEN_MODELS.items()),
    ]


def _build_forecast_backbone(name: str, spec: BackboneSpec) -> ForecastBackbone:
    entry = get_entry(name)
    config = entry.config()
    for key in spec.params.keys() - config.keys():
        raise make_unknown_name_error(f"key of backbone_params for {name}", key, config)
    config.update({key: value for key, value in entry.defaults.items() if key in config} | spec.params)
    entry.fill_shape(config, spec.shape)
    if (input_len := config.get("input_len", spec.shape.input_len)) != spec.shape.input_len:
        raise UserError(f"backbone={name} reads {input_len} steps. Set backbone_len={input_len}.")
    return ForecastBackbone(entry.build(config, spec.shape, spec.graph))


BACKBONES.update(
    {name: partial(_build_forecast_backbone, name) for name in basicts_defaults.MODELS} | _BUILT_IN_BACKBONES
)
