"""Parses the rows of a table into timestamps, sensor ids and values."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.tabular import column_names, events, time_columns, times_of_day
from basicts_ext.data.readers.tabular.column_roles import ColumnRoleAssigner
from basicts_ext.data.readers.tabular.columns import Column, format_column_names, is_number
from basicts_ext.data.readers.tabular.covariate_columns import parse_covariate
from basicts_ext.data.readers.tabular.dates import DAY_US, INVALID_TIME, Timestamps
from basicts_ext.data.readers.tabular.frequency import floor_to_step, parse_step_us
from basicts_ext.data.readers.tabular.numbers import NumberFormat, is_numeric_type, is_text_type, parse_numbers
from basicts_ext.data.readers.tabular.parsed_table import ParsedTable, make_wide_table
from basicts_ext.data.readers.tabular.tables import Table, convert_frame_to_table, normalize_label
from basicts_ext.data.readers.types import ParseContext, copy_as_float32
from basicts_ext.errors import UserError

_COLUMN_OPTIONS = ("time_column", "sensor_column", "value_column", "covariates", "past_covariates")


def parse_frame(frame: pd.DataFrame, options: ReadOptions, context: ParseContext) -> ParsedTable:
    index, names = frame.index, [normalize_label(name) for name in frame.columns.tolist()]
    has_header = not isinstance(frame.columns, pd.RangeIndex)
    # Fast path without column detection, because online forecasting passes a clean wide frame at every step.
    if (
        isinstance(index, pd.DatetimeIndex)
        and frame.size
        and index.is_unique
        and not index.hasnans
        and frame.columns.nlevels == 1
        and len(set(names)) == len(names)
        and not any(map(options.is_explicit, _COLUMN_OPTIONS))
        and set(names).isdisjoint(name for option in _COLUMN_OPTIONS[1:] for name in getattr(options, option))
        and options.aggregate != "count"
        and all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in set(frame.dtypes.tolist()))
        and column_names.are_all_value_columns(names)
        and not (has_header and index.is_normalized and times_of_day.find_hour_labels(names, False, options))
    ):
        parsed = make_wide_table(
            Timestamps.from_index(index), np.arange(len(index)), names, copy_as_float32(frame.to_numpy())
        )
        return replace(parsed, has_ids=has_header)
    return parse_table(replace(convert_frame_to_table(frame), has_header=has_header), options, context)


def parse_table(table: Table, options: ReadOptions, context: ParseContext) -> ParsedTable:
    assigner = ColumnRoleAssigner(table, options, context)
    if _is_pems_station_table(table, assigner.columns):
        context.detected_options.setdefault("date_order", "mdy")
    timed_columns = assigner.assign_time_columns()
    context.detected_options["time_column"] = _get_names(timed_columns)
    times = None
    if timed_columns:
        timestamps, time_codes = times = time_columns.parse_time_columns(
            timed_columns, table.captions, options, context
        )
        if (timestamps.local == INVALID_TIME).any():
            has_time = timestamps.local[time_codes] != INVALID_TIME
            time_columns.check_untimed_rows(timed_columns, assigner.unassigned, has_time, context)
            return parse_table(replace(table, cells=table.cells.filter(has_time)), options, context)
    covariate_columns = assigner.assign_covariate_columns()
    is_daily = times is not None and not (times[0].local % DAY_US).any()
    has_repeated_days = times is not None and len(times[0].local) < 0.75 * len(times[1])
    hour_labels = assigner.assign_hour_columns(has_repeated_days, has_dates=is_daily) if is_daily or not times else {}
    if times is None and hour_labels:
        if not (is_sensor_row := _find_sensor_rows(assigner.columns[0], list(hour_labels))).all():
            return parse_table(replace(table, cells=table.cells.filter(is_sensor_row)), options, context)
        times = _find_day_of_table(table, options, context)
    is_counted = times is not None and not hour_labels and _should_count_rows(*times, options)
    is_events = is_counted or (
        times is not None
        and options.aggregate == "sum"
        and events.are_irregular(np.diff(np.unique(times[0].utc_times)))
    )
    sensor_columns = assigner.assign_sensor_columns(
        times and times[1],
        not hour_labels and not is_counted,
        is_daily and not hour_labels,
        is_events and not hour_labels,
    )
    ids, sensor_codes = _build_sensor_ids(sensor_columns, table.cells.num_rows)
    if not timed_columns and hour_labels and len(ids) < len(sensor_codes):
        raise time_columns.make_missing_date_error("The column names are")
    timestamps, time_codes = times or _count_steps(assigner, sensor_codes, options)
    masks = assigner.assign_mask_columns()
    value_columns = list(hour_labels) or assigner.assign_value_columns(bool(sensor_columns), is_optional=is_counted)

    number_format = NumberFormat(
        table.delimiter, lambda: _sample_numbers(assigner.columns, timed_columns + sensor_columns)
    )
    if is_counted:
        values = _count_cells(value_columns, len(time_codes))
    else:
        values = _parse_value_columns(value_columns, number_format, len(time_codes), options, context)
    _apply_masks(values, value_columns, masks, context)
    covariates = tuple(
        parse_covariate(column, is_future, column.name in table.categorical_names, number_format, options, context)
        for column, is_future in covariate_columns.items()
    )
    names = [column.name or str(index) for index, column in enumerate(value_columns)] or ["count"] * is_counted
    if sensor_columns:
        parsed = ParsedTable(timestamps, time_codes, ids, sensor_codes[:, None], values[:, None], tuple(names))
    else:
        parsed = replace(make_wide_table(timestamps, time_codes, names, values), has_ids=table.has_header)
    parsed = replace(parsed, covariates=covariates, is_counted=is_counted)
    if len(time_codes) > 1.1 * len(timestamps.local) * len(ids) and not options.duplicates and not is_events:
        cell_codes = time_codes.astype(np.int64) * len(ids) + sensor_codes
        advice = assigner.describe_duplicates(sensor_columns, cell_codes, is_daily and not hour_labels)
        parsed = replace(parsed, duplicates_advice=advice)
    if values.size:
        _record_column_roles(timed_columns, sensor_columns, value_columns, bool(hour_labels), context)
    if assigner.unassigned:
        context.add_note(f"Ignored columns: {format_column_names(assigner.unassigned)}.")
    return _unpivot_hours(parsed, hour_labels, options, context) if hour_labels else parsed


def _is_pems_station_table(table: Table, columns: list[Column]) -> bool:
    """Return whether `table` is a Caltrans PeMS station file, which has one day and so cannot show its date order."""
    return (
        not table.has_header
        and len(columns) >= 10
        and bool(columns[5].sample)
        and {*columns[4].sample} <= {*"NSEW"}
        and {*columns[5].sample} <= {"ML", "HV", "OR", "FR", "FF", "CD", "CH"}
    )


def _find_sensor_rows(first_column: Column, hour_columns: list[Column]) -> np.ndarray:
    """Return the mask of the rows of a one-day table that are not blank, a row of units or a total."""
    labels = np.array([column_names.normalize_column_name(text) for text in first_column.distinct_texts])
    is_total = np.array([bool(re.fullmatch(column_names.TOTAL, label)) for label in labels])
    codes = first_column.dictionary_encoding[0]
    has_number = np.any(
        [np.array(list(map(is_number, each.distinct_texts)))[each.dictionary_encoding[0]] for each in hour_columns],
        axis=0,
    )
    is_sensor_row = ~is_total[codes] & (has_number | (labels[codes] != ""))
    return is_sensor_row | ~is_sensor_row.any()


def _find_day_of_table(table: Table, options: ReadOptions, context: ParseContext) -> tuple[Timestamps, np.ndarray]:
    if (day := time_columns.find_caption_date(table.captions, options, context)) is None:
        raise time_columns.make_missing_date_error("The column names are")
    return day, np.zeros(table.cells.num_rows, dtype=np.int32)


def _should_count_rows(timestamps: Timestamps, time_codes: np.ndarray, options: ReadOptions) -> bool:
    if options.aggregate != "count" or not options.freq:
        return False
    # Newer readings for a model that was trained on events may have been counted already.
    is_on_step = np.array_equal(floor_to_step(timestamps, parse_step_us(options.freq)).local, timestamps.local)
    return options.is_explicit("aggregate") or not is_on_step or bool(np.ptp(np.bincount(time_codes)) > 2)


def _count_steps(
    assigner: ColumnRoleAssigner, sensor_codes: np.ndarray, options: ReadOptions
) -> tuple[Timestamps, np.ndarray]:
    """Return the times of a table without a time column, in which each sensor's rows are consecutive steps."""
    columns, row_counts = assigner.columns, np.bincount(sensor_codes)
    is_id_named = columns[0].matches_name(f"{column_names.SENSOR}|{column_names.ID}")
    evidence_count = (columns[0].kind == "text") + is_id_named + (len(columns) > len(sensor_codes))
    has_row_labels = evidence_count >= 2 and columns[0].distinct_count == len(sensor_codes) > 1
    if has_row_labels or row_counts.max() == 1 < len(row_counts):
        raise UserError("Each row seems to be a sensor's series. Transpose the table, so that each row is one time.")
    if np.ptp(row_counts):
        raise UserError(
            f"No time column was found, and the sensors have from {row_counts.min()} to {row_counts.max()} rows, so "
            "their times are unknown. Name the time column with --time-column."
        )
    part_pattern = "|".join(patterns[0] for patterns in column_names.DATE_PARTS) + f"|{column_names.DATE}"
    if not options.start and (parts := [column for column in columns if column.matches_name(part_pattern)]):
        raise UserError(
            f"{format_column_names(parts)} do not form a date. Name the time column with --time-column, "
            "or each of the year, month, day, hour and minute columns, in that order."
        )
    if options.is_explicit("aggregate"):
        raise UserError("Rows without times cannot be resampled: --freq gives their existing step. Omit --aggregate.")
    step_indices = pd.Series(sensor_codes).groupby(sensor_codes).cumcount().to_numpy()
    timestamps = time_columns.make_timestamps_from_start(np.arange(row_counts[0]), options, "No time column was found")
    return timestamps, step_indices


def _sample_numbers(columns: list[Column], excluded: list[Column]) -> list[str]:
    """Return cells that may show the decimal mark. Coordinates and ids often have a point whatever the locale."""
    pattern = f"{column_names.METADATA}|{column_names.ID}|long|[xy]|(.* )?(version|coord).*"
    numeric = [column for column in columns if is_text_type(column.cells.type) and column.kind == "number"]
    return [
        text
        for column in numeric
        if column not in excluded and not column.matches_name(pattern)
        for text in column.sample
    ]


def _parse_value_columns(
    columns: list[Column], number_format: NumberFormat, row_count: int, options: ReadOptions, context: ParseContext
) -> np.ndarray:
    for column in columns:
        if not is_text_type(column.cells.type) and not is_numeric_type(column.cells.type):
            raise UserError(f"Column '{column.name}' contains {column.cells.type} values, not numbers.")
    if not columns:
        return np.empty((row_count, 0), dtype=np.float32)
    cells = pa.table([column.cells for column in columns], names=[column.name for column in columns])
    return copy_as_float32(parse_numbers(cells, number_format, options, context))


def _count_cells(columns: list[Column], row_count: int) -> np.ndarray:
    """Return (R, columns): 1 where a cell is not empty, else NaN. Without `columns`, every row counts."""
    is_filled = [column.cells.is_valid().to_numpy() for column in columns] or [np.ones(row_count, dtype=bool)]
    return np.where(np.stack(is_filled, axis=1), np.float32(1), np.float32(np.nan))


def _apply_masks(
    values: np.ndarray, columns: list[Column], masks: list[tuple[Column, str | None, np.ndarray]], context: ParseContext
) -> None:
    """Set the masked readings to NaN. A mask such as `north_valid` applies to its own column, a plain one to all."""
    for mask_column, target, is_missing in masks:
        is_target = [target in (None, column.normalized_name) for column in columns] or [True]
        if any(is_target):
            values[np.ix_(is_missing, is_target)] = np.nan
            context.add_note(f"Readings that column '{mask_column.name}' marks as unavailable are missing.")


def _build_sensor_ids(columns: list[Column], row_count: int) -> tuple[tuple[str, ...], np.ndarray]:
    ids: list[str] = [""]
    codes = np.zeros(row_count, dtype=np.int32)
    for column in columns:
        column_codes, cells = column.dictionary_encoding
        column_ids = ["" if cell is None or cell != cell else normalize_label(cell) for cell in cells.to_pylist()]
        if "" in column_ids:
            row = (column_codes == column_ids.index("")).argmax()
            raise UserError(f"Data row {row + 1} has no sensor id in column '{column.name}'.")
        if column is columns[0]:
            ids, codes = column_ids, column_codes
        else:
            codes, pair_codes = pd.factorize(codes.astype(np.int64) * len(column_ids) + column_codes)
            ids = [
                f"{ids[pair_code // len(column_ids)]} {column_ids[pair_code % len(column_ids)]}"
                for pair_code in pair_codes
            ]
    return tuple(ids), codes


def _unpivot_hours(
    days: ParsedTable, labels: dict[Column, str], options: ReadOptions, context: ParseContext
) -> ParsedTable:
    """Convert a table with one row per day and one column per time of day to one row per time."""
    times = times_of_day.parse_times_of_day(list(labels.values()), context).local
    if (times == INVALID_TIME).any():
        raise UserError(f"Column '{list(labels)[(times == INVALID_TIME).argmax()].name}' is not a time of day.")
    if options.is_explicit("aggregate") and options.aggregate == "count":
        raise UserError("--aggregate count counts rows, but each row is a day. Pass --aggregate sum to add readings.")
    times = times - times_of_day.find_end_label_shift(times, options, context)
    context.add_note(f"A row per day, with the times of day in columns {format_column_names(labels)}.")
    is_long = days.channels is not None
    return replace(
        days,
        timestamps=Timestamps((days.timestamps.local[:, None] + times).ravel()),
        time_codes=(days.time_codes[:, None] * len(times) + np.arange(len(times))).ravel(),
        sensors=days.sensors if is_long else ("value",),
        sensor_codes=days.sensor_codes.repeat(len(times), axis=0) if is_long else np.zeros((1, 1), dtype=int),
        values=days.values.reshape(-1, 1, 1),
        channels=("value",) if is_long else None,
        covariates=tuple(replace(each, values=each.values.repeat(len(times))) for each in days.covariates),
    )


def _get_names(columns: list[Column]) -> tuple[str, ...]:
    return tuple(column.name for column in columns if column.name)


def _record_column_roles(
    timed_columns: list[Column],
    sensor_columns: list[Column],
    value_columns: list[Column],
    has_hour_columns: bool,
    context: ParseContext,
) -> None:
    times = f"times in {format_column_names(timed_columns)}" if timed_columns else "times counted from --start"
    if sensor_columns:
        context.detected_options["sensor_column"] = _get_names(sensor_columns)
    if has_hour_columns:
        context.add_note(f"Sensors are in {format_column_names(sensor_columns)}." if sensor_columns else "One sensor.")
    elif sensor_columns:
        readings = f", readings in {format_column_names(value_columns)}" if value_columns else ""
        context.add_note(f"Long form: {times}, sensors in {format_column_names(sensor_columns)}{readings}.")
        context.detected_options["value_column"] = _get_names(value_columns)
    else:
        context.add_note(f"Wide form: {times}, and {'a column per sensor' if value_columns else 'one sensor'}.")
