"""`model.safetensors`: tensors, and a JSON header with everything else that a forecast needs."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from scipy import sparse
from torch import Tensor

from basicts_ext import registry
from basicts_ext.config.config import Config, get_settings, to_json_value
from basicts_ext.config.validation import validate_config
from basicts_ext.data.metadata import TrainingDataMetadata
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.errors import UnknownNameError, UserError, check_version
from basicts_ext.evaluation.calibration import QuantileCalibrator, ResidualCalibrator, SampleCalibrator
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.base import ModelConfig
from basicts_ext.training.config import TrainingConfig
from basicts_ext.utils import devices
from basicts_ext.utils.fields import get_previous_values
from basicts_ext.utils.io import write_atomically

MODEL_FILENAME = "model.safetensors"
FORMAT_VERSION = 2
_HEADER_KEY = "basicts_ext"
_DIGEST_KEY = "sha256"
_VARIANTS = ("latest", "fallback")
_GRAPH_ARRAYS = ("data", "indices", "indptr")


class DigestMismatchError(UserError):
    """A model file changed after it was written."""


def save_model(model: TrainedModel, path: Path) -> None:
    header, tensors = _serialise(model)
    write_tensor_file(path, json.dumps(header, default=to_json_value), tensors)


def _serialise(model: TrainedModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each of `_VARIANTS` is nested: its header under that key, and its tensors under that prefix."""
    assert model.calibration is not None
    groups = {
        "network": model.network.state_dict(),
        "scaler": model.scaler.stats,
        "calibration": model.calibration.state_dict(),
    }
    if model.coverage is not None:
        groups["coverage"] = {"hours": torch.from_numpy(model.coverage)}
    if model.graph is not None:
        groups["graph"] = {name: torch.tensor(getattr(model.graph, name)) for name in _GRAPH_ARRAYS}
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "model_config": model.model_config,
        "shape": None if model.network.config is model.model_config else model.network.config,
        "settings": model.settings,
        "data": asdict(model.metadata),
    }
    for name in _VARIANTS:
        if (variant := getattr(model, name)) is not None:
            header[name], variant_tensors = _serialise(variant)
            tensors |= {f"{name}/{key}": tensor for key, tensor in variant_tensors.items()}
    return header, tensors


def write_tensor_file(path: Path, header_json: str, tensors: dict[str, Tensor]) -> None:
    metadata = {_HEADER_KEY: header_json, _DIGEST_KEY: _compute_digest(header_json, tensors)}
    write_atomically(path, save(tensors, metadata))


def read_tensor_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors, verified by their digest. Format version 1 has none."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    header = json.loads(metadata[_HEADER_KEY])
    check_version(path, header["format_version"], FORMAT_VERSION)
    has_digest = header["format_version"] > 1 or _DIGEST_KEY in metadata
    if has_digest and metadata[_DIGEST_KEY] != _compute_digest(metadata[_HEADER_KEY], tensors):
        raise DigestMismatchError(
            f"{path} is damaged: its contents do not match its digest. Restore it from a copy, or train again."
        )
    return header, tensors


def _compute_digest(header_json: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def find_model_file(path: Path) -> Path:
    """Return `path`, or the model file in it if it is a run directory."""
    path = path / MODEL_FILENAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no model at {path}. Give a finished run's directory, or a {MODEL_FILENAME} file.")
    return path


def load_model(path: Path, overrides: dict[str, Any] | None = None) -> TrainedModel:
    """Load a model file or a run directory. The class is looked up by name in the registry: the file holds no code.

    `overrides` replace settings that the weights do not depend on.
    """
    path = find_model_file(path)
    try:
        return _deserialise(*read_tensor_file(path), overrides or {})
    except UnknownNameError as error:  # of a model or a backbone
        advice = "If a config file defines it, pass that with -c CONFIG, or to basicts_ext.register_configs."
        raise UserError(f"{error} A model file holds no code. {advice}") from error
    except UserError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not a basicts-ext model ({error!r:.200}).") from error


def _deserialise(header: dict[str, Any], tensors: dict[str, Tensor], overrides: dict[str, Any]) -> TrainedModel:
    entry = registry.get_entry(header["model"])
    _add_previous_settings(header, entry)
    _apply_overrides(header, entry, overrides)
    model = _build_model(header, entry, tensors)
    for name in header.keys() & set(_VARIANTS):
        applicable = {key: value for key, value in overrides.items() if name == "latest" or key == "device"}
        setattr(model, name, _deserialise(header[name], _get_group(tensors, name), applicable))
    return model


def _get_group(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}/")}


def _add_previous_settings(header: dict[str, Any], entry: registry.ModelEntry) -> None:
    """Fill in the settings that the release that wrote the file lacked."""
    previous = get_previous_values(entry.config())
    header["model_config"] = previous | header["model_config"]
    header["settings"] = get_previous_values(TrainingConfig) | previous | header["settings"]


def _apply_overrides(header: dict[str, Any], entry: registry.ModelEntry, overrides: dict[str, Any]) -> None:
    model_names = getattr(entry.architecture, "inference_settings", ())
    allowed = ["device", "precision", "test_stride", "adapt_intervals", *model_names]
    for key in overrides.keys() - allowed:
        raise UserError(f"{key} cannot change after training. For {entry.name}, these can: {', '.join(allowed)}.")
    header["settings"]["device"] = "auto"  # the device that trained the model may be absent
    if overrides:
        cfg = Config(entry, **overrides)
        validate_config(cfg)
        header["settings"] |= {key: value for key, value in get_settings(cfg).items() if key in overrides}
        header["model_config"] |= {key: cfg.model_config[key] for key in overrides if key in model_names}


def _build_model(header: dict[str, Any], entry: registry.ModelEntry, tensors: dict[str, Tensor]) -> TrainedModel:
    metadata, settings = TrainingDataMetadata(**header["data"]), header["settings"]
    graph = None
    if arrays := _get_group(tensors, "graph"):
        shape = (len(metadata.sensors),) * 2
        graph = sparse.csr_array(tuple(arrays[name].numpy() for name in _GRAPH_ARRAYS), shape=shape)
        graph.check_format()
    device, config = devices.choose_device(settings["device"]), entry.config(**header["model_config"])
    with torch.random.fork_rng([]):  # initialising the weights would advance the caller's generator
        network = entry.build(config, ModelConfig(**header["shape"] or {}), graph).to(device)
    network.load_state_dict(_get_group(tensors, "network"))
    scaler = MaskedScaler(settings["norm_each_channel"], stats=_get_group(tensors, "scaler"))
    calibrator_class: Any = SampleCalibrator if network.supports_samples else ResidualCalibrator
    calibrator_class = QuantileCalibrator if network.supports_quantiles else calibrator_class
    calibration = calibrator_class.from_state_dict(_get_group(tensors, "calibration"))
    coverage = tensors["coverage/hours"].numpy() if "coverage/hours" in tensors else None
    dtype = devices.get_inference_dtype(settings["precision"])
    return TrainedModel(
        entry.name,
        network.eval(),
        config,
        scaler,
        metadata,
        graph,
        settings,
        device,
        dtype,
        calibration=calibration,
        coverage=coverage,
    )
