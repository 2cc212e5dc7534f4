"""Builds the contents of result.json, for a run that has just trained or for a stored model."""

import platform
import time
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from basicts_ext import __version__
from basicts_ext.data.cleaning.cleaner import CleanedSeries, clean_series
from basicts_ext.data.masking import make_drop_mask
from basicts_ext.data.reindex import drop_covariates
from basicts_ext.data.series import Series
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.data.windows import get_split_origins, widen_splits
from basicts_ext.errors import UserError
from basicts_ext.inference.baselines import compute_baseline_errors, describe_skill
from basicts_ext.inference.export import open_prediction_writer
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runners.base import Runner
from basicts_ext.runs import model_file
from basicts_ext.runs.directory import FORMAT_VERSION, Result, read_result
from basicts_ext.utils import devices
from basicts_ext.utils.distributed import SINGLE_PROCESS, DistributedContext
from basicts_ext.utils.progress import ProgressReporter

_GRID_THRESHOLDS = {"NYCTaxi": 10, "T-Drive": 10, "CHIBike": 5}  # PDFormer scores only targets of at least this


class DatasetMismatchError(UserError):
    """The data differs from what a model was trained on."""


def load_training_dataset(model: TrainedModel, data_root: Path) -> Series:
    """Open the data set that `model` was trained on, cleaned if it was cleaned then."""
    if not model.metadata.is_fitted:
        raise UserError(
            "A pre-trained model has no test split. Score it on a data set with "
            f"`basicts run --model {model.name} --set pretrained=PATH --set fine_tune=false`."
        )
    series = open_dataset(model.metadata.name, data_root)
    if series.readings_fingerprint != model.metadata.fingerprint:
        raise DatasetMismatchError(
            f"{data_root / series.name} is not the data that this model was trained on: its values, times or split "
            "differ. Point --data at the original, or train again."
        )
    series = widen_splits(series, model.horizon)
    if not model.settings["use_covariates"]:
        series = drop_covariates(series)
    return clean_series(series, first_origin=series.bounds[0]) if model.settings["clean"] else series


def evaluate_run(
    run_path: Path,
    data_root: Path,
    missing: float = 0.0,
    pattern: str = "point",
    overrides: dict[str, Any] | None = None,
    reporter: ProgressReporter | None = None,
    group: DistributedContext = SINGLE_PROCESS,
    predictions_path: Path | None = None,
) -> Result:
    """Score a stored model on its data set's test windows. Only `predictions_path` is written.

    If `overrides` alter the sampling, the intervals are calibrated for it on the validation windows.
    """
    reporter = reporter or ProgressReporter(quiet=not group.is_rank_zero)
    result_path = run_path / "result.json"
    stored_result = read_result(result_path) if result_path.is_file() else {"seconds": {}}
    model = model_file.load_model(run_path, overrides)
    model.group, series = group, load_training_dataset(model, data_root)
    if any(key in model.network.inference_settings for key in overrides or {}):
        with reporter.track_progress("Calibrating") as on_progress:
            origins = get_split_origins(series, "val", model.horizon)
            model.calibrate(model.build_windows(model.scale_series(series), origins, "val"), on_progress)
    result = stored_result | _describe_model(model, series)
    add_test_metrics(result, model, series, reporter, missing, pattern, predictions_path)
    return result


def build_result(runner: Runner) -> Result:
    return _describe_model(runner.trained, runner.source.series) | {
        "validation": runner.validation,
        "steps": runner.global_steps,
        "epochs": runner.epochs_trained,
        **runner.extra_results,
        "seconds": runner.seconds,
        "training_hardware": devices.describe_hardware(runner.device, runner.dtype) | {"processes": runner.group.size},
    }


def _describe_model(model: TrainedModel, series: Series) -> Result:
    return {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "dataset": series.name,
        "is_benchmark": series.is_benchmark,
        "synthetic": series.synthetic,
        "fingerprint": series.fingerprint,
        "invalid_count": len(series.invalid) if isinstance(series, CleanedSeries) else 0,
        **({"pretrained_on": names} if (names := model.metadata.pretrained_on) else {}),
        "preset": model.settings["preset"],
        "seed": model.settings["seed"],
        "horizon": model.horizon,
        "steps_per_day": series.timeline.steps_per_day,
        "lookback": model.network.lookback,
        **{key: model.model_config[key] for key in model.network.inference_settings},
        "parameters": model.network.parameter_count,
        "versions": {"basicts-ext": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("basicts", "torch", "numpy")},
        "hardware": devices.describe_hardware(model.device, model.dtype),
    }


def add_test_metrics(
    result: Result,
    model: TrainedModel,
    series: Series,
    reporter: ProgressReporter,
    missing: float = 0.0,
    pattern: str = "point",
    predictions_path: Path | None = None,
) -> np.ndarray:
    """Add the test scores to `result`, and return each window's summed error."""
    start_time = time.perf_counter()
    step_count, node_count, _ = series.values.shape
    drop_mask = make_drop_mask(step_count, node_count, missing, pattern) if missing or pattern != "point" else None
    origins = get_split_origins(series, "test", model.horizon)[:: model.settings["test_stride"]]
    windows = model.build_windows(model.scale_series(series, drop_mask), origins, "test")
    writer: Any = nullcontext()
    if predictions_path is not None:
        if model.group.is_rank_zero:
            writer = open_prediction_writer(predictions_path, series, origins, model.horizon)
        model = replace(model, group=SINGLE_PROCESS)  # rank 0 needs every window, in order
    with (
        writer as on_batch,
        reporter.track_progress("Testing") as on_progress,
    ):
        result["metrics"], window_errors = model.score(
            windows, _GRID_THRESHOLDS.get(series.name), on_progress, on_batch
        )
    baseline_errors = compute_baseline_errors(model, windows, origins, series.bounds[0])
    result |= describe_skill(result["metrics"]["overall"]["MAE"], baseline_errors)
    result["test_windows"], result["test_stride"] = len(windows), model.settings["test_stride"]
    result["seconds"]["test"] = time.perf_counter() - start_time
    if missing:
        result["missing"] = {"rate": missing, "pattern": pattern}
    return window_errors
