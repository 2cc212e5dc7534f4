"""Prepares a user's readings for a trained model, and finds the forecasts that no reading supports."""

from copy import copy, deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from basicts_ext.data import window_scaling
from basicts_ext.data.cleaning.cleaner import clean_series, find_end_of_readings, should_clean
from basicts_ext.data.clock import convert_timeline, describe_clock
from basicts_ext.data.coverage import OBSERVED, WEEK_HOURS, compute_coverage, find_unobserved_times
from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.reindex import reindex_series, slice_series
from basicts_ext.data.series import Series
from basicts_ext.data.timeline import count_steps
from basicts_ext.errors import UserError
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.base import get_covariate_specs

_CLEANING_HISTORY_DAYS = 35  # before the look-back, so that its oldest readings are judged as in the whole series
_MIN_CLEANING_HISTORY_STEPS = 256


def bind_model(model: TrainedModel, series: Series, horizon: int | str | None = None) -> tuple[TrainedModel, Series]:
    """Return `model` set up for the sensors and step of `series`, and `series` in its order and on its clock.

    The series' `notes` has only what this step found.
    """
    metadata, network, series = model.metadata, model.network, replace(series, notes=())
    if metadata.clock is not None and (metadata.clock["zone"] or not series.options.timezone):
        series = replace(series, timeline=convert_timeline(series.timeline, metadata.clock))
    if not metadata.is_fitted:
        step_seconds, clock = series.timeline.step.total_seconds(), describe_clock(series.timeline)
        metadata = replace(
            metadata, channels=list(series.channels), step_seconds=step_seconds, clock=clock, never_negative=True
        )
    model = replace(model, metadata=metadata)
    if network.supports_unseen_sensors and (series.named or len(series.sensors) != len(metadata.sensors)):
        model, series = _add_unseen_sensors(model, series)
    series = _check_covariates(model, reindex_series(series, model.metadata.sensors, metadata.channels, metadata.step))

    step_count = model.horizon if horizon is None else count_steps(horizon, metadata.step, "horizon")
    if step_count != model.horizon and not network.supports_any_horizon:
        raise UserError(f"This {model.name} was trained for horizon={model.horizon}. Train it again for {step_count}.")
    if network.supports_any_horizon:
        model.network = copy(network)  # it shares the weights
        model.network.config = model.model_config = deepcopy(network.config)
        model.network.config.update(output_len=step_count, steps_per_day=series.timeline.steps_per_day)
    return model, series


def _add_unseen_sensors(model: TrainedModel, series: Series) -> tuple[TrainedModel, Series]:
    """Append the sensors that the model does not know. If it knows none of them, its own are dropped."""
    known = model.metadata.sensors if series.named else []
    unseen = pd.Index(series.sensors).difference(known, sort=False).tolist()
    if not unseen:
        return model, series
    if len(unseen) == len(series.sensors):
        known = []
    coverage = np.zeros((WEEK_HOURS, len(known) + len(unseen), len(model.metadata.channels)), np.uint8)
    if known and model.coverage is not None:
        coverage[:, : len(known)] = model.coverage
    indices = torch.cat([torch.arange(len(known)), torch.full((len(unseen),), -1)])
    notes = (f"The model was not fitted on {format_truncated_list(unseen)}.",) * bool(model.metadata.sensors)
    model = replace(
        model, metadata=replace(model.metadata, sensors=known + unseen), coverage=coverage, sensor_indices=indices
    )
    return model, replace(series, named=True, notes=notes)


def _check_covariates(model: TrainedModel, series: Series) -> Series:
    """Refuse covariates that the model cannot use, unless it was told to leave them out."""
    specs = get_covariate_specs(model.model_config)
    names = {covariate.name for covariate in series.covariates} - {spec.name for spec in specs}
    if names and model.settings["use_covariates"]:
        advice = "Fit AnalogNet with them, or leave them out"
        raise UserError(
            f"This {model.name} was not fitted with the covariates {format_truncated_list(sorted(names))}. {advice}."
        )
    return series


def describe_missing_covariates(model: TrainedModel, history: Series, origin: int) -> list[str]:
    """Return a note on each covariate that the forecast had to do without."""
    covariates, notes = {covariate.name: covariate.values for covariate in history.covariates}, []
    for spec in get_covariate_specs(model.model_config):
        name = spec.name
        if name not in covariates:
            notes.append(f"The covariate '{name}' is absent, so the forecast does not use it.")
        elif spec.is_future:
            known_count = int((~np.isnan(covariates[name][origin : origin + model.horizon])).any(axis=1).sum())
            if known_count < model.horizon:
                notes.append(
                    f"The covariate '{name}' is known for {known_count} of the {model.horizon} forecast steps, and the "
                    "others are forecast without it. Add rows after the last reading, with empty readings."
                )
    return notes


def clean_inputs(series: Series, first_origin: int | None = None) -> Series:
    """Clean `series` unless its options say not to, and add the report to its `notes`."""
    if not should_clean(series):
        return series
    cleaned = clean_series(series, first_origin)
    return replace(cleaned, notes=(*series.notes, *cleaned.describe_invalid()))


def prepare_history(model: TrainedModel, series: Series) -> tuple[Series, int]:
    """Return the cleaned rows of `series` that a forecast can use, and its origin: the row after the last reading."""
    steps_per_day, end = series.timeline.steps_per_day, find_end_of_readings(series.values)
    used_steps = max(model.network.lookback, round(window_scaling.HISTORY_DAYS * steps_per_day))
    margin = max(_MIN_CLEANING_HISTORY_STEPS, round(_CLEANING_HISTORY_DAYS * steps_per_day))
    history = slice_series(series, max(0, end - used_steps - margin), len(series.values))
    history = clean_inputs(history) if should_clean(series) else history
    if not (origin := find_end_of_readings(history.values)):
        raise UserError("There is no valid reading to forecast from. If the readings are right, pass --no-clean.")
    if origin < len(history.values) and not history.covariates:
        start = history.timeline.get_times(np.array([origin]))[0]
        note = f"The last {len(history.values) - origin} rows have no valid reading, so the forecast starts at {start}."
        history = replace(history, notes=(*history.notes, note))
    return history, origin


def find_unsupported(model: TrainedModel, history: Series, origin: int) -> tuple[np.ndarray, list[str]]:
    """Return the mask (horizon, node, channel) of the forecasts that are left empty, and the notes that say why."""
    coverage = compute_coverage(history, origin)
    has_no_readings = (coverage < OBSERVED).all(axis=0)
    if model.coverage is None:
        has_no_readings &= False  # the model may have been trained on them
    else:
        # A sensor that is scaled by window needs recent readings, whatever training saw.
        needs_history = model.scaler.unfitted_mask.numpy() | model.network.scales_windows
        has_no_readings &= (model.coverage < OBSERVED).all(axis=0) | needs_history
        coverage = np.maximum(coverage, model.coverage)
    times = history.timeline.get_local_times(np.arange(origin, origin + model.horizon))
    is_unobserved, notes = find_unobserved_times(coverage, times) & ~has_no_readings, []
    sensors = pd.Index(history.sensors)
    if has_no_readings.any():
        names = format_truncated_list(sensors[has_no_readings.any(axis=1)])
        notes.append(f"The forecasts of {names} are empty: they have no readings.")
    if is_unobserved.any():
        names, empty_times = (
            format_truncated_list(sensors[is_unobserved.any(axis=(0, 2))]),
            times[is_unobserved.any(axis=(1, 2))],
        )
        notes.append(
            f"The forecasts of {names} are empty at {len(empty_times)} steps from {empty_times[0]:%A %Y-%m-%d %H:%M}: "
            "they have never had a reading at those hours of the week."
        )
    return is_unobserved | has_no_readings, notes
