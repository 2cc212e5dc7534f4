"""Trains a model on from its present weights."""

import tempfile
import warnings
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from basicts_ext.config.config import Config, apply_overrides
from basicts_ext.data.cleaning.cleaner import find_end_of_readings
from basicts_ext.data.clock import find_row
from basicts_ext.data.reindex import slice_series
from basicts_ext.data.series import Series
from basicts_ext.data.windows import PROTOCOL_INPUT_LEN
from basicts_ext.errors import UserError
from basicts_ext.inference.inputs import bind_model
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runs import launcher
from basicts_ext.training.loop import RunContext
from basicts_ext.utils.progress import ProgressReporter

_UPDATE_FRACTION = 0.3  # of the first training's steps and learning rates
_VALIDATION_FRACTION = 0.15


def fit_model(
    cfg: Config, series: Series, reporter: ProgressReporter, initial_model: TrainedModel | None = None
) -> TrainedModel:
    """Train without a run directory."""
    with tempfile.TemporaryDirectory() as directory:
        runner = launcher.train_model(cfg, series, RunContext(Path(directory), reporter), initial_model)
    if runner.divergence:
        warnings.warn(f"{runner.divergence} The best weights before that are kept.", RuntimeWarning, stacklevel=3)
    return runner.trained


def update_model(
    model: TrainedModel, cfg: Config, series: Series, minutes: float | None, reporter: ProgressReporter
) -> TrainedModel:
    """Fine-tune `model`, which `cfg` trained, on `series`. Its last 15% validates, and is then refitted on too.

    A model that was only pre-trained is fitted with the whole schedule.
    """
    cfg, horizon = deepcopy(cfg), cfg.output_len
    series = slice_series(series, 0, find_end_of_readings(series.values))
    old, aligned = bind_model(model, series, horizon)
    row_count, min_rows = len(series.values), PROTOCOL_INPUT_LEN + old.horizon
    if row_count < 3 * min_rows:
        raise UserError(f"An update needs at least {3 * min_rows} steps, not {row_count}. Add the readings before.")
    validation_rows = max(int(_VALIDATION_FRACTION * row_count), min(2 * min_rows, row_count // 3))
    validation_start = row_count - validation_rows
    # Weights that were refitted on the validation rows could be neither judged nor calibrated there.
    if (
        model.latest
        and find_row(aligned.timeline, row_count, model.latest.metadata.first_unseen_time) <= validation_start
    ):
        old, aligned = bind_model(model.latest, series, horizon)
    series = replace(aligned, bounds=(validation_start, row_count))
    if not model.metadata.is_fitted:
        apply_overrides(cfg, {"minutes": minutes})
        return fit_model(cfg, series, reporter)
    if old.sensor_indices is not None and old.sensor_indices[0] < 0:
        raise UserError("The readings have none of the model's sensors. Train a new model on them.")
    for note in series.notes:
        reporter.log(note)

    overrides = {key: _UPDATE_FRACTION * cfg[key] for key in ("lr", "muon_lr")[: 2 if cfg.optimizer == "Muon" else 1]}
    overrides |= {key: max(1, round(_UPDATE_FRACTION * cfg[key])) for key in ("num_steps", "num_epochs") if cfg[key]}
    apply_overrides(cfg, overrides | {"minutes": minutes, "encoder_from": None, "clean": "auto"})
    cfg.update(model_config=deepcopy(old.model_config), output_len=old.horizon)
    if old.sensor_indices is not None:
        cfg.model_config.num_features = len(series.sensors)
    new = fit_model(cfg, series, reporter, old)
    for variant in new.list_variants():
        variant.metadata = old.metadata.merge(variant.metadata)
        if old.coverage is None or variant.coverage is None:
            variant.coverage = None
        else:
            variant.coverage = np.maximum(old.coverage, variant.coverage)
        if variant is not new.fallback:
            variant.settings = old.settings | {"clean": new.settings["clean"]}
    return new
