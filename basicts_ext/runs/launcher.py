"""From a config to a trained model and a run directory."""

import gc
import hashlib
import io
import math
import tempfile
import time
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from basicts_ext.config.config import Config, get_settings
from basicts_ext.config.stored import adopt_stored_settings, get_previous_settings
from basicts_ext.config.validation import resolve_config, validate_config
from basicts_ext.data.cleaning.cleaner import clean_series
from basicts_ext.data.reindex import drop_covariates
from basicts_ext.data.series import Series
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.data.windows import get_split_origins, widen_splits
from basicts_ext.errors import UserError
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runners.base import Runner
from basicts_ext.runs import model_file, results
from basicts_ext.runs.directory import (
    FORMAT_VERSION,
    WINDOW_ERRORS,
    Result,
    RunSpec,
    RunStatus,
    build_default_name,
    format_dataset_label,
    get_run_status,
    lock_run_directory,
    read_result,
    read_run_json,
)
from basicts_ext.training import memory
from basicts_ext.training.global_state import preserve_global_state
from basicts_ext.training.loop import DivergenceError, RunContext
from basicts_ext.utils import devices
from basicts_ext.utils.distributed import SINGLE_PROCESS, DistributedContext
from basicts_ext.utils.io import write_atomically, write_json
from basicts_ext.utils.progress import ProgressReporter


def train_model(cfg: Config, series: Series, context: RunContext, initial_model: TrainedModel | None = None) -> Runner:
    """The one training path. It returns the runner, whose `trained` is the model."""
    if cfg.clean is False:  # the user's choice then also holds for the model's later inputs
        series = replace(series, options=replace(series.options, clean=False))
    cfg = resolve_config(cfg, series)
    series = widen_splits(series, cfg.output_len)
    if not cfg.use_covariates:
        series = drop_covariates(series)
    elif series.options.holidays and not getattr(cfg.model, "supports_covariates", False):
        context.reporter.log(f"{cfg.model_name} does not use the data set's holidays.")
    if cfg.clean:
        series = clean_series(series, first_origin=series.bounds[0])
        for line in series.describe_invalid():
            context.reporter.log(line)
    settings = {"preset": cfg.preset, **get_settings(cfg)}
    with preserve_global_state(devices.choose_device(cfg.device)), memory.translate_oom_errors():
        runner = cfg.entry.runner(cfg, series, context, initial_model)
        if cfg.encoder_from:
            runner.load_encoder(model_file.load_model(Path(cfg.encoder_from)))
        if initial_model is None and (path := runner.model.get_pretrained_path()):
            runner.load_pretrained(model_file.load_model(path))
        runner.train()
    for model in runner.trained.list_variants():
        model.settings = settings | model.settings
    return runner


def build_run_spec(cfg: Config, series: Series, process_count: int = 1) -> RunSpec:
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": cfg.model_name,
        "dataset": series.name,
        "fingerprint": series.fingerprint,
        "preset": cfg.preset,
        "processes": process_count,
        "settings": get_settings(resolve_config(cfg, series)),
    }
    pretrained = cfg.model_config.get("pretrained")
    paths = {"encoder_digest": cfg.encoder_from, "pretrained_digest": isinstance(pretrained, str) and pretrained}
    for key, path in paths.items():
        if path:
            content[key] = hashlib.sha256(model_file.find_model_file(Path(path)).read_bytes()).hexdigest()
    return RunSpec(content, get_previous_settings(cfg))


def adopt_earlier_release(cfg: Config, run_directory: Path, group: DistributedContext = SINGLE_PROCESS) -> Config:
    """Return a copy of `cfg` with the defaults of the release that started the run in `run_directory`, if any."""
    path, cfg = run_directory / "config.json", deepcopy(cfg)
    stored = group.run_on_rank_zero(lambda: read_run_json(path) if path.is_file() else {})
    if stored.get("model") == cfg.model_name:
        adopt_stored_settings(cfg, stored["settings"])
    return cfg


def run_training(
    cfg: Config,
    data_root: Path,
    output_directory: Path | None = None,
    reporter: ProgressReporter | None = None,
    group: DistributedContext = SINGLE_PROCESS,
) -> tuple[Result, Path]:
    """Train, test and write a run directory. A directory that holds this run is read if complete, else resumed.

    Only rank 0 accesses the directory, so the machines need no shared disk.
    """
    start_time, reporter = time.perf_counter(), reporter or ProgressReporter(quiet=not group.is_rank_zero)
    validate_config(cfg)
    series = open_dataset_on_all_ranks(cfg.dataset_name, Path(cfg.data_directory or data_root), group)
    if output_directory:
        cfg = adopt_earlier_release(cfg, output_directory, group)
    spec = build_run_spec(cfg, series, group.size)
    if cfg.eval_after_train:
        horizon = spec["settings"]["output_len"]
        get_split_origins(widen_splits(series, horizon), "test", horizon)
    check_same_spec(spec, group)
    run_directory = output_directory or Path("checkpoints", build_default_name(spec))
    status = group.run_on_rank_zero(lambda: get_run_status(run_directory, spec, may_extend=True))
    if status is RunStatus.COMPLETE and not group.run_on_rank_zero(lambda: _has_model(run_directory)):
        reporter.log(f"The model in {run_directory} is missing or damaged, so the run is resumed to restore it.")
    elif status is RunStatus.COMPLETE:
        reporter.log(f"{run_directory} already holds this run. Delete it, or choose another --out, to train again.")
        return group.run_on_rank_zero(lambda: read_result(run_directory / "result.json")), run_directory

    with ExitStack() as stack:
        group.run_on_rank_zero(lambda: stack.enter_context(lock_run_directory(run_directory, spec)))
        rank_directory = (
            run_directory if group.is_rank_zero else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        reporter.log(f"{cfg.model_name} on {format_dataset_label(series.name, series.is_benchmark, series.synthetic)}")
        for note in cfg.notes:
            reporter.log(note)
        if status is RunStatus.EXTENDABLE:
            reporter.log(f"Continuing {run_directory} on a longer schedule")
        runner = train_model(cfg, series, RunContext(rank_directory, reporter, group, resumable=True))
        group.run_on_rank_zero(partial(save_model_and_history, runner.trained, runner.history, run_directory))
        if runner.divergence:
            raise DivergenceError(f"{runner.divergence} The best model before that is kept in {run_directory}.")
        result, window_errors = results.build_result(runner), None
        model, series, resumed_seconds = runner.trained, runner.source.series, runner.resumed_seconds
        del runner
        gc.collect()  # testing builds its own copy of the series, so the runner's must be freed first
        if cfg.eval_after_train:
            predictions_path = rank_directory / "predictions.npz" if cfg.save_results else None
            window_errors = results.add_test_metrics(result, model, series, reporter, predictions_path=predictions_path)
        result["seconds"]["total"] = time.perf_counter() - start_time + resumed_seconds
        result["peak_memory_mb"] = devices.get_peak_memory_mb()
        group.run_on_rank_zero(lambda: _save_result(result, window_errors, run_directory))
    return result, run_directory


def _has_model(run_directory: Path) -> bool:
    try:
        model_file.read_tensor_file(run_directory / model_file.MODEL_FILENAME)
    except (OSError, ValueError, LookupError, SafetensorError):
        return False
    return True


def check_same_spec(spec: RunSpec, group: DistributedContext) -> None:
    specs = group.all_gather(lambda: dict(spec))
    for rank, other in enumerate(specs):
        for key, (theirs, ours) in RunSpec(specs[0]).find_differences(other).items():
            raise UserError(
                f"Run settings differ between ranks: {key}={ours} on rank 0, {key}={theirs} on rank {rank}."
            )


def open_dataset_on_all_ranks(name: str, data_root: Path, group: DistributedContext) -> Series:
    """Each machine's local rank 0 opens the data set first, as it may have to download it."""
    opened: list[Series] = []
    for is_turn in (group.local_rank == 0, group.local_rank > 0):
        group.all_gather(lambda: opened.append(open_dataset(name, data_root)) if is_turn else None)  # noqa: B023
    return opened[0]


def save_model_and_history(model: TrainedModel, history: list[dict[str, Any]], run_directory: Path) -> None:
    model_file.save_model(model, run_directory / model_file.MODEL_FILENAME)
    history = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()}
        for record in history
    ]
    write_json(run_directory / "history.json", history)


def _save_result(result: Result, window_errors: np.ndarray | None, run_directory: Path) -> None:
    """result.json is written last, as it marks the run as complete."""
    if window_errors is not None:
        np.save(buffer := io.BytesIO(), window_errors)
        write_atomically(run_directory / WINDOW_ERRORS, buffer.getvalue())
    write_json(run_directory / "result.json", result)
