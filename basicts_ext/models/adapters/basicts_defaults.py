"""BasicTS's own forecasting models, with settings that suit traffic data. Each is imported only when it is used."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from basicts_ext.models.adapters.basicts import BasicTSAdapter, HIAdapter, KoopaAdapter, PredictionOnlyAdapter
from basicts_ext.models.base import ModelConfig

BROKEN_MODELS = {
    "SOFTS": "its encoder layer passes arguments that its STAR block does not take",
    "Timer": "it predicts the next patch of each input patch, not the horizon",
}


@dataclass(frozen=True)
class BasicTSModel:
    summary: str
    settings: dict[str, Any] = field(default_factory=dict)
    from_shape: Callable[[ModelConfig], dict[str, Any]] | None = None
    adapter: type[BasicTSAdapter] = BasicTSAdapter

    @property
    def defaults(self) -> dict[str, Any]:
        # Most of their papers use input_len=96 on PEMS. Several models use operations with no bfloat16 kernel.
        return {"input_len": 96, "precision": "float32", "batch_size": 16, "num_steps": 4000} | self.settings


def _get_timestamp_settings(shape: ModelConfig) -> dict[str, Any]:
    return {"use_timestamps": True, "timestamp_sizes": [shape.slots_per_day, 7]}


def _get_decoder_settings(shape: ModelConfig) -> dict[str, Any]:
    return _get_timestamp_settings(shape) | {"label_len": max(1, shape.input_len // 2)}


def _compute_segment_len(shape: ModelConfig) -> int:
    """Return the largest divisor of 12 that also divides `input_len` and `output_len`."""
    return math.gcd(shape.input_len, shape.output_len, 12)


# BasicTS's default widths suit a GPU and a few series, not hundreds of sensors.
_WIDE_LAYERS = {"hidden_size": 128, "intermediate_size": 256}
_NARROW_LAYERS = {"hidden_size": 32, "intermediate_size": 64}
_DAY_INPUT = {"input_len": 288}
_STID_SETTINGS = {"if_time_in_day": True, "if_day_in_week": True, "num_layers": 3, "norm_each_channel": False}

MODELS = {
    "Autoformer": BasicTSModel("Decomposition and auto-correlation", _WIDE_LAYERS, _get_decoder_settings),
    "Crossformer": BasicTSModel(
        "Attention across time, then sensors", _NARROW_LAYERS | {"n_heads": 2, "patch_len": 24}
    ),
    "DLinear": BasicTSModel("Linear maps of trend and remainder", _DAY_INPUT),
    "DUET": BasicTSModel("Clusters of time patterns and of sensors", _WIDE_LAYERS),
    "FiLM": BasicTSModel("Legendre memory in the frequency domain", {"hidden_size": [32]}),
    "FITS": BasicTSModel(
        "Interpolation of frequencies",
        _DAY_INPUT,
        lambda shape: {"cut_freq": max(1, shape.input_len // 3)},
        PredictionOnlyAdapter,
    ),
    "FreTS": BasicTSModel("MLPs in the frequency domain", {"embed_size": 16, "hidden_size": 128}),
    "HI": BasicTSModel(
        "The latest steps, repeated",
        {"input_len": None},
        lambda shape: {"input_len": max(shape.input_len, shape.output_len)},
        HIAdapter,
    ),
    "Informer": BasicTSModel("Sparse attention", _WIDE_LAYERS, _get_decoder_settings),
    "iTransformer": BasicTSModel(
        "Attention across sensors", _WIDE_LAYERS | {"num_layers": 2, "use_revin": False, "precision": "auto"}
    ),
    "Koopa": BasicTSModel(
        "Koopman operators",
        {},
        lambda shape: {"enc_in": shape.num_features * shape.num_channels, "seg_len": max(1, shape.input_len // 4)},
        KoopaAdapter,
    ),
    "Leddam": BasicTSModel("Learned decomposition and dual attention", _WIDE_LAYERS),
    "LightTS": BasicTSModel(
        "MLPs on chunks", {"hidden_size": 128}, lambda shape: {"chunk_size": math.gcd(shape.input_len, 12)}
    ),
    "MTSMixer": BasicTSModel("Factorised mixing of time and sensors", {"temporal_hidden_size": 128}),
    "NLinear": BasicTSModel("A linear map of the change from the latest reading", _DAY_INPUT),
    "NonstationaryTransformer": BasicTSModel("De-stationary attention", _WIDE_LAYERS, _get_decoder_settings),
    "PatchTST": BasicTSModel(
        "A Transformer on patches", _NARROW_LAYERS | {"patch_len": 12, "patch_stride": 12, "precision": "auto"}
    ),
    "SegRNN": BasicTSModel(
        "A GRU on segments", {"hidden_size": 64}, lambda shape: {"seg_len": _compute_segment_len(shape)}
    ),
    "SparseTSF": BasicTSModel(
        "A linear map across periods", _DAY_INPUT, lambda shape: {"period_len": _compute_segment_len(shape)}
    ),
    "StemGNN": BasicTSModel("A spectral graph network", {"input_len": 12}),
    "STID": BasicTSModel(
        "An MLP with sensor and time embeddings",
        _STID_SETTINGS | {"input_len": 12, "precision": "auto"},
        lambda shape: {"num_time_in_day": shape.slots_per_day},
    ),
    # In BasicTS 1.1.0 TiDE requires input_len == output_len.
    "TiDE": BasicTSModel(
        "A dense encoder and decoder",
        {"hidden_size": 128, "intermediate_size": 128, "num_timestamps": 2},
        lambda shape: {"input_len": shape.output_len},
    ),
    "TimeKAN": BasicTSModel("Kolmogorov-Arnold layers by frequency", {"hidden_size": 16, "down_sampling_layers": 1}),
    "TimeMixer": BasicTSModel("Mixing across time scales", {"hidden_size": 16, "intermediate_size": 32}),
    "TimesNet": BasicTSModel(
        "Convolutions over periods", {"hidden_size": 64, "intermediate_size": 64, "top_k": 3}, _get_timestamp_settings
    ),
    "TimeXer": BasicTSModel(
        "Patch attention with a global token",
        _NARROW_LAYERS,
        lambda shape: {"patch_len": math.gcd(shape.input_len, 24)},
    ),
}


def import_classes(name: str) -> tuple[type, Callable[..., Any]]:
    """Return the model class and its config factory."""
    module = import_module(f"basicts.models.{name}")
    architecture = getattr(module, f"{name}ForForecasting", None) or getattr(module, name)
    return architecture, partial(getattr(module, f"{name}Config"), input_len=12, output_len=12)
