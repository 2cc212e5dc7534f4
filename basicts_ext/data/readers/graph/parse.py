"""Parses a graph file or object into an edge list, an adjacency matrix or sensor coordinates."""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from basicts_ext.data import adjacency
from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.archives import InputFile, check_zip_size
from basicts_ext.data.readers.formats.arrays import load_array, parse_sensor_ids, select_array_key
from basicts_ext.data.readers.formats.restricted_pickle import load_restricted_pickle
from basicts_ext.data.readers.tabular.column_names import normalize_column_name
from basicts_ext.data.readers.tabular.numbers import NUMBER_REGEX, NumberFormat, parse_numbers
from basicts_ext.data.readers.tabular.tables import (
    Rows,
    Table,
    convert_frame_to_table,
    find_first_full_row,
    normalize_label,
    read_table,
)
from basicts_ext.data.readers.types import ParseContext
from basicts_ext.errors import UserError

_SOURCE_PATTERN = r"(from|source|src|origin|start|upstream|u)( ?(id|node|sensor|station))*"
_TARGET_PATTERN = r"(to|target|dst|dest|destination|end|downstream|v)( ?(id|node|sensor|station))*"
_DISTANCE_PATTERN = r"(.* )?(cost|distance|dist|length|km|miles|meters|metres|time|duration)( .*)?"
_WEIGHT_PATTERN = r"(.* )?(weight|w|similarity|strength|connection|adjacency|correlation)( .*)?"
_LATITUDE_PATTERN = r"lat(itude)?"
_FORMAT_HINT = "Give an edge list (from, to, and a distance or weight), a square matrix, or sensors with coordinates."


@dataclass(frozen=True)
class EdgeList:
    sources: list[str]
    targets: list[str]
    values: np.ndarray | None
    value_kind: str | None = None  # "distance" or "weight", if the source states it


@dataclass(frozen=True)
class AdjacencyMatrix:
    entries: sparse.coo_array
    ids: tuple[str, ...] | None = None
    value_kind: str | None = None


@dataclass(frozen=True)
class Coordinates:
    points: np.ndarray  # (N, D); NaN for a sensor without coordinates
    id_columns: list[list[str]]  # candidates for the column of sensor ids


ParsedGraph = EdgeList | AdjacencyMatrix | Coordinates


def parse_graph_object(source: Any, sensor_count: int) -> ParsedGraph:
    if sparse.issparse(source):
        return _parse_matrix(source)
    if isinstance(source, pd.DataFrame):
        rows = [normalize_label(label) for label in source.index]
        columns = [normalize_label(label) for label in source.columns]
        is_square = sorted(set(rows)) == sorted(columns) and all(map(pd.api.types.is_numeric_dtype, source.dtypes))
        if is_square and (len(rows) == sensor_count or len(rows) > 3):
            ids = None if isinstance(source.columns, pd.RangeIndex) else rows
            return _parse_matrix(source.set_axis(columns, axis=1)[rows].to_numpy(), ids)
        has_header = not isinstance(source.columns, pd.RangeIndex)
        return _parse_graph_table(convert_frame_to_table(source), has_header, sensor_count, ReadOptions(decimal="."))
    if isinstance(source, np.ndarray):
        if source.ndim == 2 and source.shape[0] == 2 < source.shape[1] and source.shape[1] != 3:
            source = source.T  # a (2, E) edge index
        is_square = source.ndim == 2 and source.shape[0] == source.shape[1]
        if source.ndim != 2 or source.shape[1] not in (2, 3) or (is_square and source.dtype.kind in "fiub"):
            return _parse_matrix(source)
        source = [tuple(row) for row in source.tolist()]
    if isinstance(source, list | tuple | set) and all(isinstance(row, list | tuple) for row in source):
        row_lengths = {len(row) for row in source}
        if row_lengths == {sensor_count} == {len(source)} and all(_is_list_of_numbers(row) for row in source):
            return _parse_matrix(np.array(source))
        if row_lengths in (set(), {2}, {3}):
            values = _convert_to_float64([row[2] for row in source]) if row_lengths == {3} else None
            return EdgeList(
                [normalize_label(row[0]) for row in source], [normalize_label(row[1]) for row in source], values
            )
    raise UserError(f"This {type(source).__name__} is not a graph. {_FORMAT_HINT}")


def parse_graph_file(file: InputFile, sensor_count: int, options: ReadOptions) -> ParsedGraph:
    if file.suffix in (".pkl", ".pickle", ".npy"):
        with file.open() as stream:
            content = load_array(stream) if file.suffix == ".npy" else load_restricted_pickle(stream)
        if isinstance(content, list | tuple) and len(content) == 3 and isinstance(content[1], dict):
            # DCRNN's layout: [ids, index by id, matrix].
            return _parse_matrix(np.asarray(content[2]), np.ravel(content[0]).tolist())
        return parse_graph_object(content, sensor_count)
    if file.suffix == ".npz":
        check_zip_size(file)
        with file.open() as stream, np.load(stream, allow_pickle=False) as arrays:
            if "format" not in arrays:
                return parse_graph_object(arrays[select_array_key(arrays.files, ReadOptions())], sensor_count)
        with file.open() as stream:
            return _parse_matrix(sparse.load_npz(stream))
    text_options = ReadOptions(encoding=options.encoding, decimal=options.decimal, remembered=("decimal",))
    table = _drop_comment_rows(read_table(file, text_options, ParseContext(), _find_table_start))
    if not table.cells.num_rows:
        raise UserError(f"The file contains no graph. {_FORMAT_HINT}")
    if any(table.cells.column_names):
        return _parse_graph_table(table, True, sensor_count, text_options)
    first_row = _normalize_cells([column[0].as_py() for column in table.cells.columns])
    if table.cells.shape == (sensor_count, sensor_count) and all(map(NUMBER_REGEX.fullmatch, first_row)):
        return _parse_matrix(_parse_numeric_columns(table, range(sensor_count), text_options))
    body = Table(table.cells.slice(1).rename_columns(first_row), table.delimiter)
    has_header = _is_header(first_row, body, sensor_count)
    return _parse_graph_table(body if has_header else table, has_header, sensor_count, text_options)


def _find_table_start(rows: Rows) -> tuple[None, int]:
    """Return (None, first row index). A header is read as data, because `_is_header` needs the whole table."""
    for index, row in enumerate(rows[:20]):
        source_column, target_column, latitude_column = (
            _find_column(pattern, row[:20]) for pattern in (_SOURCE_PATTERN, _TARGET_PATTERN, _LATITUDE_PATTERN)
        )
        if latitude_column is not None or (
            None not in (source_column, target_column) and len(row[source_column or 0]) > 1
        ):
            return None, index
    return None, find_first_full_row(rows)


def _find_column(pattern: str, names: list[str]) -> int | None:
    return next((index for index, name in enumerate(names) if re.fullmatch(pattern, normalize_column_name(name))), None)


def _drop_comment_rows(table: Table) -> Table:
    """Drop blank rows and, in a table of several columns, rows with only one non-empty cell."""
    filled_counts = sum(np.asarray(column.is_valid()).astype(int) for column in table.cells.columns)
    return replace(table, cells=table.cells.filter(filled_counts >= min(2, table.cells.num_columns)))


def _is_header(first_row: list[str], body: Table, sensor_count: int) -> bool:
    if not first_row[0] or (body.cells.shape == (sensor_count, sensor_count) and sensor_count > 3):
        return True
    if len(first_row) > 2:
        return not all(map(NUMBER_REGEX.fullmatch, first_row[2:])) or first_row[1:] == _get_column_texts(body, 0)
    body_ids = {*_get_column_texts(body, 0), *_get_column_texts(body, len(first_row) - 1)}
    return bool(re.fullmatch(_SOURCE_PATTERN, normalize_column_name(first_row[0]))) or (
        body_ids.isdisjoint(first_row) and not re.search(r"\d", "".join(first_row))
    )


def _parse_graph_table(table: Table, has_header: bool, sensor_count: int, options: ReadOptions) -> ParsedGraph:
    names, (row_count, column_count) = table.cells.column_names, table.cells.shape
    find_column = partial(_find_column, names=names if has_header else [])
    source_column, target_column = find_column(_SOURCE_PATTERN), find_column(_TARGET_PATTERN)
    if source_column is None or target_column is None:
        for patterns in ((_LATITUDE_PATTERN, r"lon(g|gitude)?|lng"), ("x", "y")):
            if len(axes := [axis for axis in map(find_column, patterns) if axis is not None]) == 2:
                return _parse_coordinates(table, axes, options, in_degrees=_LATITUDE_PATTERN in patterns)
        if (column := find_column("coordinates")) is not None:
            return _parse_geo_coordinates(table, column)
        if has_header and column_count == row_count + 1 and sorted(_get_column_texts(table, 0)) == sorted(names[1:]):
            ids = _get_column_texts(table, 0)
            return _parse_matrix(
                _parse_numeric_columns(table, [names.index(sensor, 1) for sensor in ids], options), ids
            )
        if has_header and column_count == row_count + 1 > 3 and row_count == sensor_count:
            raise UserError(
                "The matrix's row and column ids differ in "
                f"{format_truncated_list(set(_get_column_texts(table, 0)) ^ set(names[1:]))}."
            )
        if column_count == row_count and (
            column_count > 3 or (has_header and column_count == sensor_count and _is_numeric_table(table))
        ):
            return _parse_matrix(
                _parse_numeric_columns(table, range(column_count), options), names if has_header else None
            )
        if column_count not in (2, 3):
            raise UserError(
                f"The graph has {row_count} rows and {column_count} columns, for {sensor_count} sensors. {_FORMAT_HINT}"
            )
        if (
            column_count == 3
            and row_count
            and all(re.fullmatch(r"-?\d+\.\d+", text) for text in _get_column_texts(table, 1))
        ):
            return _parse_coordinates(table, [1, 2], options, in_degrees=True)
        source_column, target_column = 0, 1
    weight_column, distance_column = find_column(_WEIGHT_PATTERN), find_column(_DISTANCE_PATTERN)
    remaining_columns = (
        {0, 1, 2} - {source_column, target_column} if column_count == 3 and (not has_header or all(names)) else set()
    )
    value_column = next(
        (index for index in (weight_column, distance_column, *remaining_columns) if index is not None), None
    )
    values = None if value_column is None else _parse_numeric_columns(table, [value_column], options)[:, 0]
    value_kind = "weight" if weight_column is not None else "distance" if distance_column is not None else None
    return EdgeList(
        _get_column_texts(table, source_column), _get_column_texts(table, target_column), values, value_kind
    )


def _parse_coordinates(table: Table, axes: list[int], options: ReadOptions, in_degrees: bool) -> Coordinates:
    points = _parse_numeric_columns(table, axes, options)
    if in_degrees:
        points = adjacency.project_to_unit_sphere(points[:, 0], points[:, 1])
    return Coordinates(
        points, [_get_column_texts(table, index) for index in range(table.cells.num_columns) if index not in axes]
    )


def _parse_geo_coordinates(table: Table, column: int) -> Coordinates:
    """Parse LibCity's coordinates: [longitude, latitude], or a polygon, which is reduced to its mean vertex."""
    corners = [
        _convert_to_float64(json.loads(text or "[]")).reshape(-1, 2) for text in _get_column_texts(table, column)
    ]
    centres = np.array([points.mean(axis=0) if len(points) else (np.nan, np.nan) for points in corners])
    return Coordinates(adjacency.project_to_unit_sphere(centres[:, 1], centres[:, 0]), [_get_column_texts(table, 0)])


def _parse_matrix(matrix: Any, ids: list[Any] | None = None) -> AdjacencyMatrix:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise UserError(f"The graph has shape {matrix.shape}, which is not square. {_FORMAT_HINT}")
    labels = None if ids is None else parse_sensor_ids(ids, matrix.shape[0])
    if sparse.issparse(matrix):
        return AdjacencyMatrix(sparse.coo_array(matrix, dtype=np.float64), labels)
    matrix = _convert_to_float64(matrix)
    if np.isposinf(matrix).any():  # only distances can be infinite, and then 0 is an edge, not an absent one
        finite_indices = np.nonzero(np.isfinite(matrix))
        return AdjacencyMatrix(
            sparse.coo_array((matrix[finite_indices], finite_indices), shape=matrix.shape), labels, "distance"
        )
    return AdjacencyMatrix(sparse.coo_array(matrix), labels)


def _is_numeric_table(table: Table) -> bool:
    return all(
        NUMBER_REGEX.fullmatch(cell)
        for index in range(table.cells.num_columns)
        for cell in _get_column_texts(table, index)
    )


def _is_list_of_numbers(row: Any) -> bool:
    return isinstance(row, list) and all(isinstance(cell, int | float) for cell in row)


def _convert_to_float64(values: Any) -> np.ndarray:
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"The graph contains non-numeric values ({error}).") from error


def _normalize_cells(cells: list[Any]) -> list[str]:
    return ["" if cell is None else normalize_label(cell) for cell in cells]


def _get_column_texts(table: Table, column: int) -> list[str]:
    return _normalize_cells(table.cells.column(column).to_pylist())


def _parse_numeric_columns(table: Table, columns: Any, options: ReadOptions) -> np.ndarray:
    cells: pa.Table = table.cells.select(list(columns))
    return parse_numbers(cells, NumberFormat(table.delimiter), options, ParseContext())
