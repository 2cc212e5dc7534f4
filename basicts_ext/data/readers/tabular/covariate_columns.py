"""Parses covariate columns, and aligns them with the rows and sensors of the readings."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.limits import check_series_size, format_truncated_list
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.tabular import frequency
from basicts_ext.data.readers.tabular.columns import Column, is_number
from basicts_ext.data.readers.tabular.dates import Timestamps
from basicts_ext.data.readers.tabular.numbers import MISSING_MARKERS, NumberFormat, is_numeric_type, parse_numbers
from basicts_ext.data.readers.tabular.parsed_table import ParsedTable
from basicts_ext.data.readers.tabular.tables import normalize_label
from basicts_ext.data.readers.types import ParseContext, RawSeries, copy_as_float32, replace_missing_markers
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError

_ALL_SENSORS = -1


def parse_covariate(
    column: Column,
    is_future: bool,
    is_categorical: bool,
    number_format: NumberFormat,
    options: ReadOptions,
    context: ParseContext,
) -> Covariate:
    """Return the (R,) values of `column`: numbers, booleans as 0 and 1, or indices of categories."""
    if column.kind in ("date", "time_of_day"):
        raise UserError(f"The covariate '{column.name}' contains times. It must be numeric, boolean or categorical.")
    if (booleans := column.parse_booleans()) is not None and not is_categorical:
        return Covariate(column.name, booleans, is_future)
    # A marker such as -1 or 0 is also a real temperature or rainfall.
    markers = [text for text in options.missing_value if not _is_plausible_value(text)]
    options = ReadOptions(missing_value=tuple(markers), decimal=options.decimal, remembered=options.remembered)
    if is_categorical or not is_numeric_type(column.cells.type):
        # "None" is a category, as in a column of holiday names.
        missing_texts = {*MISSING_MARKERS, *map(str.lower, markers)} - {"none"}
        labels = [None if text.lower() in missing_texts else normalize_label(text) for text in column.distinct_texts]
        categories = sorted({label for label in labels if label is not None})
        if is_categorical or 2 * sum(map(is_number, categories)) < len(categories):
            codes = pd.Index(categories).get_indexer(labels).astype(np.float32)
            codes[codes < 0] = np.nan
            return Covariate(column.name, codes[column.dictionary_encoding[0]], is_future, tuple(categories))
    values = copy_as_float32(parse_numbers(pa.table([column.cells], [column.name]), number_format, options, context))
    replace_missing_markers(values, options)
    if np.isinf(values).any():
        raise UserError(f"The covariate '{column.name}' is infinite in data row {np.isinf(values).argmax() + 1}.")
    return Covariate(column.name, values[:, 0], is_future)


def align_covariates(
    raw_series: RawSeries, timeline: Timeline, sensors: list[str], tables: list[ParsedTable], options: ReadOptions
) -> RawSeries:
    """Add the covariates of `tables`. A file of future covariates extends the series with rows of NaN."""
    step_count = len(raw_series.values)
    frames: dict[str, list[tuple[Covariate, pd.DataFrame]]] = {}
    has_same_sensors = len({table.sensors for table in tables if table.values.size}) == 1
    for table in (table for table in tables if table.covariates):
        locations = _locate_rows(table, timeline, sensors, has_same_sensors)
        for covariate in table.covariates:
            frame = locations.assign(value=covariate.values[locations.index]).dropna()
            frames.setdefault(covariate.name, []).append((covariate, frame))
            if covariate.is_future and not table.values.size and len(frame):
                step_count = max(step_count, int(frame["row"].max()) + 1)
    check_series_size(step_count, raw_series.values[0].size, "Is a date of the covariates mistyped?")
    values = raw_series.values
    if step_count > len(values):
        values = np.pad(values, ((0, step_count - len(values)), (0, 0), (0, 0)), constant_values=np.nan)
    covariates = tuple(_merge_covariate(parts, (step_count, len(sensors)), options) for parts in frames.values())
    return replace(raw_series, values=values, covariates=covariates)


def _is_plausible_value(marker: str) -> bool:
    try:
        return -99 < float(marker) < 9999
    except ValueError:
        return False


def _locate_rows(table: ParsedTable, timeline: Timeline, sensors: list[str], has_same_sensors: bool) -> pd.DataFrame:
    """Return the time, output row and output sensor of the rows of `table`, indexed by their row in it."""
    step_us, timestamps = frequency.parse_step_us(timeline.step), table.timestamps
    # A separate file may have a longer step, such as daily weather for hourly counts.
    own_step_us = None if table.values.size else frequency.detect_step(timestamps)
    frames = []
    for offset in range(0, own_step_us or 1, step_us):
        rows = _find_rows(replace(timestamps, local=timestamps.local + offset), timeline)
        frames.append(
            pd.DataFrame({"time": (timestamps.utc_times + offset)[table.time_codes], "row": rows[table.time_codes]})
        )
    frame, indices = pd.concat(frames), pd.Index(sensors).get_indexer(table.sensors)
    if table.channels is not None:
        frame = frame.assign(sensor=indices[table.row_sensor_codes][frame.index]).query("sensor >= 0")
    elif has_same_sensors or not table.sensors:
        frame = frame.assign(sensor=_ALL_SENSORS)
    else:
        frame = pd.concat(frame.assign(sensor=index) for index in indices)
    return frame[frame["row"] >= 0]


def _find_rows(timestamps: Timestamps, timeline: Timeline) -> np.ndarray:
    """Return the row of `timeline` whose period contains each of `timestamps`. It is negative before the start."""
    start = Timestamps.from_index(pd.DatetimeIndex([timeline.start]))
    is_local = timeline.by_wall_clock or timeline.start.tz is None
    elapsed = timestamps.local - start.local if is_local else timestamps.utc_times - start.utc_times
    return elapsed // frequency.parse_step_us(timeline.step)


def _merge_covariate(
    parts: list[tuple[Covariate, pd.DataFrame]], shape: tuple[int, int], options: ReadOptions
) -> Covariate:
    """Reduce the values of one covariate from all tables to one per row, and per sensor unless all sensors agree."""
    parts = [part for part in parts if len(part[1])] or parts[:1]
    first = parts[0][0]
    categories = sorted({category for covariate, _ in parts for category in covariate.categories or ()})
    if categories and not all(covariate.categories for covariate, _ in parts):
        raise UserError(
            f"The covariate '{first.name}' is numeric in one file, but has the categories "
            f"{format_truncated_list(categories)} in another."
        )
    frames = [
        frame.assign(value=pd.Index(categories).get_indexer(covariate.categories)[frame["value"].astype(int)])
        if categories
        else frame
        for covariate, frame in parts
    ]
    frame, reduction = pd.concat(frames), "mode" if categories else "mean"
    duplicates = options.duplicates if options.duplicates in ("first", "last") else reduction
    frame = _reduce(frame[frame["row"] < shape[0]], ["time", "row", "sensor"], duplicates)
    if is_shared := (frame.groupby("time")["value"].nunique() <= 1).all():
        frame = frame.drop_duplicates("time").assign(sensor=_ALL_SENSORS)
    frame = _reduce(frame, ["row", "sensor"], reduction)
    values = np.full((shape[0], 1 if is_shared else shape[1]), math.nan, dtype=np.float32)
    shared, by_sensor = frame[frame["sensor"] == _ALL_SENSORS], frame[frame["sensor"] != _ALL_SENSORS]
    values[shared["row"]] = shared[["value"]]
    values[by_sensor["row"], by_sensor["sensor"]] = by_sensor["value"]
    return replace(first, values=values, categories=tuple(categories) or None)


def _reduce(frame: pd.DataFrame, keys: list[str], reduction: str) -> pd.DataFrame:
    if reduction != "mode":
        return frame.groupby(keys, sort=False)["value"].agg(reduction).reset_index()
    counts = frame.groupby([*keys, "value"], sort=False).size().sort_values(ascending=False, kind="stable")
    return counts.index.to_frame(index=False).drop_duplicates(keys)
