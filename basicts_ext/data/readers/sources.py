"""Dispatches each kind of source to its reader."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.read_options import ReadOptions, format_cli_flag
from basicts_ext.data.readers import archives
from basicts_ext.data.readers.archives import InputFile, translate_read_errors
from basicts_ext.data.readers.formats import libcity
from basicts_ext.data.readers.formats.arrays import convert_array, read_numpy
from basicts_ext.data.readers.tabular.align import align_tables
from basicts_ext.data.readers.tabular.column_roles import FILE_SENSOR_COLUMN
from basicts_ext.data.readers.tabular.parsed_table import ParsedTable
from basicts_ext.data.readers.tabular.records import parse_frame, parse_table
from basicts_ext.data.readers.tabular.tables import normalize_label, read_table
from basicts_ext.data.readers.types import AmbiguousFormatError, ParseContext, RawSeries
from basicts_ext.errors import UserError

_TABLE_OPTIONS = (
    "time_column",
    "sensor_column",
    "covariates",
    "past_covariates",
    "date_order",
    "decimal",
    "duplicates",
)
_KEYED_SUFFIXES = (".xlsx", ".xlsm", ".npz", *archives.HDF5_SUFFIXES)
_BINARY_SUFFIXES = (*_KEYED_SUFFIXES, ".npy", ".parquet", ".pq", ".feather")


def read_source(source: Any, options: ReadOptions, context: ParseContext, has_text_companion: bool) -> RawSeries:
    """`has_text_companion` is True if a graph or a list of ids is read too, which the text options also apply to."""
    if isinstance(source, pd.Series):
        source = source.to_frame()
    files = [] if isinstance(source, pd.DataFrame | np.ndarray) else _collect_files(source)
    suffixes = {file.suffix for file in files}
    if suffixes.isdisjoint(_KEYED_SUFFIXES):
        _refuse_options(options, ["key"], "workbooks, .npz and HDF5 files")
    if suffixes <= {*_BINARY_SUFFIXES} and not has_text_companion:
        _refuse_options(options, ["encoding"], "text files")
    if files:
        raw_series = _read_files(files, options, context)
    elif isinstance(source, np.ndarray):
        raw_series = convert_array(source)
    elif (
        options.is_explicit("sensor_column")
        and options.sensor_column == (FILE_SENSOR_COLUMN,)
        and FILE_SENSOR_COLUMN not in source
    ):
        raise UserError(
            f"--sensor-column '{FILE_SENSOR_COLUMN}' takes the names of files, but the readings are a frame."
        )
    else:
        raw_series = align_tables([parse_frame(source, options, context)], options, context)
    if raw_series.timeline is None:
        names = [name for name in _TABLE_OPTIONS if name != "decimal" or not has_text_companion]
        _refuse_options(options, names, "tables, and the readings are an array")
    return raw_series


def _refuse_options(options: ReadOptions, names: list[str], supported_sources: str) -> None:
    for name in filter(options.is_explicit, names):
        raise UserError(f"{format_cli_flag(name)} applies only to {supported_sources}. Omit it.")


def _collect_files(source: Any) -> list[InputFile]:
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(map(archives.is_path, paths)):
        raise UserError(f"Readings must be paths, a pandas frame or a NumPy array, not a {type(source).__name__}.")
    return archives.collect_files(paths)


def _read_files(files: list[InputFile], options: ReadOptions, context: ParseContext) -> RawSeries:
    if any(file.suffix in libcity.READING_SUFFIXES for file in files):
        return libcity.read_libcity(files, options, context)
    if graph_files := [file.name for file in files if file.suffix in archives.LIBCITY_SUFFIXES]:
        raise UserError(
            f"{format_truncated_list(graph_files)} describe a graph. Give a .dyna or .grid file with the readings too."
        )
    context.file_count = len(files)
    results = _read_files_with_retry(files, options, context)
    tables = [table for table in results if isinstance(table, ParsedTable)]
    if len(results) == 1 and isinstance(results[0], RawSeries):
        return results[0]
    if len(tables) < len(results):
        raise UserError(
            f"An array must be the only source, got {format_truncated_list(file.name for file in files)}. "
            "Pass a graph with --graph."
        )
    if len(tables) > 1 and options.start and not context.detected_options.get("time_column"):
        raise UserError("Files without a time column must be imported one at a time.")
    _check_covariates_found(tables, options)
    if _is_file_per_sensor([table for table in tables if table.values.size], options):
        tables = [
            _convert_to_single_sensor(table, file, options) if table.values.size else table
            for table, file in zip(tables, files, strict=True)
        ]
        context.add_note("Each file is one sensor, named after the file.")
        context.detected_options["sensor_column"] = (FILE_SENSOR_COLUMN,)
    return align_tables(tables, options, context)


def _check_covariates_found(tables: list[ParsedTable], options: ReadOptions) -> None:
    """A covariate may be absent from some of several files, but not from all."""
    found_names = {covariate.name for table in tables for covariate in table.covariates}
    for option in filter(options.is_explicit, ("covariates", "past_covariates")):
        absent_names = [name for name in getattr(options, option) if normalize_label(name) not in found_names]
        if len(tables) > 1 and (
            absent_names := [name for name in absent_names if not (name.isdecimal() and found_names)]
        ):
            raise UserError(
                f"No file has the column {format_truncated_list(absent_names)} of {format_cli_flag(option)}."
            )


def _read_files_with_retry(
    files: list[InputFile], options: ReadOptions, context: ParseContext
) -> list[ParsedTable | RawSeries]:
    """Read every file. One with ambiguous dates or numbers is retried with the formats detected in the others."""
    results = {}
    for index, file in enumerate(files):
        try:
            results[index] = _read_file(file, options, context)
        except AmbiguousFormatError:
            if len(files) == 1:
                raise
    return [results.get(index) or _read_file(file, options, context) for index, file in enumerate(files)]


def _read_file(file: InputFile, options: ReadOptions, context: ParseContext) -> ParsedTable | RawSeries:
    with translate_read_errors(file.name):
        if file.suffix in archives.ARRAY_SUFFIXES:
            return read_numpy(file, options)
        if file.suffix in archives.HDF5_SUFFIXES:
            if not find_spec("h5py"):
                raise UserError(
                    f"{file.name} cannot be read: HDF5 needs h5py, which is installed only on Python 3.14. "
                    "Install h5py, or save the data as Parquet or CSV."
                )
            from basicts_ext.data.readers.formats.hdf5 import read_hdf5  # slow to import

            content = read_hdf5(file, options)
            return content if isinstance(content, RawSeries) else parse_frame(content, options, context)
        return parse_table(read_table(file, options, context), options, context)


def _is_file_per_sensor(tables: list[ParsedTable], options: ReadOptions) -> bool:
    """Return whether each file is one sensor: the files have the same columns, but conflict at shared times."""
    if not tables or any(table.channels for table in tables):
        return False
    has_single_sensor = all(len(table.sensors) <= max(1, len(options.value_column)) for table in tables)
    has_same_columns = len({table.sensors for table in tables}) == 1
    if options.sensor_column == (FILE_SENSOR_COLUMN,) and (
        options.is_explicit("sensor_column") or (has_single_sensor and has_same_columns)
    ):
        return True
    if len(tables) == 1 or not has_same_columns or not has_single_sensor or options.duplicates:
        return False
    times = np.concatenate([table.timestamps.utc_times[table.time_codes] for table in tables])
    by_time = pd.Series(np.concatenate([table.values[:, 0, 0] for table in tables])).groupby(times)
    return (by_time.nunique() > 1).sum() > 0.25 * min(len(table.values) for table in tables) > 0.25


def _convert_to_single_sensor(table: ParsedTable, file: InputFile, options: ReadOptions) -> ParsedTable:
    if len(table.sensors) > 1 and not options.value_column:
        raise UserError(
            f"{file.name} has the columns {format_truncated_list(table.sensors)}. "
            "Name the readings with --value-column."
        )
    values, sensor_codes = table.values.transpose(0, 2, 1), np.zeros((1, 1), dtype=int)
    return replace(
        table,
        sensors=(normalize_label(file.stem),),
        sensor_codes=sensor_codes,
        values=values,
        channels=table.sensors,
        has_ids=True,
    )
