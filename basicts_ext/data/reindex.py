"""Reorders new readings to a model's sensors and channels."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.series import Series
from basicts_ext.data.timeline import format_step
from basicts_ext.errors import UserError


def reindex_series(series: Series, sensors: Sequence[str], channels: Sequence[str], step: pd.Timedelta) -> Series:
    """Sensors are matched by id, or by position if the readings have none. An absent sensor is all missing."""
    if series.timeline.step != step:
        raise UserError(
            f"The readings are {format_step(series.timeline.step)} apart, and the model's {format_step(step)}. "
            f"If they are finer, resample them with --freq {format_step(step)} --aggregate sum (or mean)."
        )
    values, notes = _match_channels(series, channels), series.notes
    if not series.named and len(series.sensors) != len(sensors):
        raise UserError(f"The readings have {len(series.sensors)} sensors and no ids; the model has {len(sensors)}.")
    if series.named and series.sensors != tuple(sensors):
        indices = pd.Index(sensors).get_indexer(series.sensors)
        if unknown_sensors := [name for name, index in zip(series.sensors, indices, strict=True) if index < 0]:
            raise UserError(
                f"The model does not know the sensors {format_truncated_list(unknown_sensors)}. "
                f"It knows {format_truncated_list(sensors)}. Leave those out, or use AnalogNet."
            )
        source_values, values = values, np.full((len(values), len(sensors), len(channels)), np.nan, dtype=np.float32)
        values[:, indices] = source_values
        series = replace(
            series, covariates=tuple(_reindex_covariate(c, indices, len(sensors)) for c in series.covariates)
        )
        if absent := sorted(set(sensors) - set(series.sensors)):
            notes = (*notes, f"There are no readings of {format_truncated_list(absent)}: they are treated as missing.")
    return replace(series, values=values, sensors=tuple(sensors), channels=tuple(channels), graph=None, notes=notes)


def drop_covariates(series: Series) -> Series:
    """Return `series` without its covariates and holidays, under the same fingerprint."""
    options = replace(series.options, covariates=(), past_covariates=(), holidays=())
    return series.replace_view(covariates=(), options=options)


def slice_series(series: Series, start: int, end: int) -> Series:
    """Return a plain view of the rows from `start` to `end`. Its splits are undefined."""
    covariates = tuple(replace(each, values=each.values[start:end]) for each in series.covariates)
    attributes: dict[str, Any] = {each.name: getattr(series, each.name) for each in fields(Series)}
    attributes |= {
        "values": series.values[start:end],
        "covariates": covariates,
        "timeline": series.timeline.slice_from(start),
        "bounds": (0, 0),
        "is_benchmark": False,
    }
    return Series(**attributes)


def _reindex_covariate(covariate: Covariate, indices: np.ndarray, sensor_count: int) -> Covariate:
    if covariate.values.shape[1] == 1:
        return covariate
    values = np.full((len(covariate.values), sensor_count), np.nan, dtype=np.float32)
    values[:, indices] = covariate.values
    return replace(covariate, values=values)


def _match_channels(series: Series, channels: Sequence[str]) -> np.ndarray:
    given = series.channels
    unnamed = len(given) == 1 or any(all(name.isdigit() for name in names) for names in (given, channels))
    if given == tuple(channels) or (unnamed and len(given) == len(channels)):
        return series.values
    if set(channels) <= set(given):
        return series.values[..., [given.index(name) for name in channels]]
    raise UserError(
        f"The readings have the channels {format_truncated_list(given)}, "
        f"and the model needs {format_truncated_list(channels)}."
    )
