"""Reads a graph and matches its nodes to the sensors of a series."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from basicts_ext.data import adjacency
from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers import archives
from basicts_ext.data.readers.archives import InputFile, translate_read_errors
from basicts_ext.data.readers.formats.arrays import parse_sensor_ids
from basicts_ext.data.readers.formats.delimited import transcode_to_utf8
from basicts_ext.data.readers.graph import parse
from basicts_ext.data.readers.graph.parse import AdjacencyMatrix, Coordinates, EdgeList, ParsedGraph
from basicts_ext.data.readers.tabular.tables import normalize_id
from basicts_ext.data.readers.types import ParseContext
from basicts_ext.errors import UserError


@dataclass(frozen=True)
class MatchedGraph:
    graph: csr_array
    sensors: tuple[str, ...]  # taken from the graph if the readings have no ids


def read_graph(
    source: Any, sensors: tuple[str, ...], has_ids: bool, options: ReadOptions, context: ParseContext | None = None
) -> MatchedGraph:
    """Read a graph from a path or an object. If `has_ids` is False, `sensors` are positional ids."""
    context = context or ParseContext()
    if not archives.is_path(source) and not isinstance(source, InputFile):
        return _match_graph(parse.parse_graph_object(source, len(sensors)), sensors, has_ids, options, context)
    file = source if isinstance(source, InputFile) else _collect_graph_file(source)
    with translate_read_errors(file.name):
        parsed = parse.parse_graph_file(file, len(sensors), options)
        has_unknown_ids = isinstance(parsed, EdgeList) and not {*parsed.sources, *parsed.targets} <= set(sensors)
        if has_unknown_ids and not has_ids and (id_file := file.find_sibling(f"{file.stem}.txt")) and id_file != file:
            sensors, has_ids = read_sensor_ids(id_file, len(sensors), options, context), True  # the layout of PEMS03
        return _match_graph(parsed, sensors, has_ids, options, context)


def read_sensor_ids(file: InputFile, sensor_count: int, options: ReadOptions, context: ParseContext) -> tuple[str, ...]:
    """Read sensor ids, one per line or comma-separated on a single line."""
    with translate_read_errors(file.name):
        text = transcode_to_utf8(file.read(), options.encoding, context).decode()
        lines = [line for line in text.splitlines() if line.strip()]
        context.add_note(f"Sensor ids are from {file.name}.")
        return parse_sensor_ids(lines[0].split(",") if len(lines) == 1 else lines, sensor_count)


def _collect_graph_file(path: Any) -> InputFile:
    files = archives.collect_files([path])
    files = [file for file in files if file.suffix == ".rel"] or files
    if len(files) > 1:
        raise UserError(f"The graph must be one file, not {format_truncated_list(file.name for file in files)}.")
    return files[0]


def _match_graph(
    parsed: ParsedGraph, sensors: tuple[str, ...], has_ids: bool, options: ReadOptions, context: ParseContext
) -> MatchedGraph:
    if isinstance(parsed, Coordinates):
        if options.graph_values == "weight":
            raise UserError("The graph has coordinates, which give distances, not weights. Omit --graph-values.")
        sources, targets, values = _connect_nearest_sensors(parsed, sensors, has_ids, context)
        value_kind = "distance"
    else:
        if isinstance(parsed, AdjacencyMatrix):
            if parsed.ids and not has_ids and len(parsed.ids) == len(sensors) and set(parsed.ids) != set(sensors):
                sensors, has_ids = parsed.ids, True
            sensor_indices = _get_matrix_sensor_indices(parsed, sensors, has_ids, context)
            sources, targets = sensor_indices[parsed.entries.row], sensor_indices[parsed.entries.col]
            values = parsed.entries.data
        else:
            sources, targets = np.split(
                _get_sensor_indices(parsed.sources + parsed.targets, sensors, has_ids, context), 2
            )
            values = np.ones(len(sources)) if parsed.values is None else parsed.values
        value_kind = options.graph_values or parsed.value_kind or _infer_value_kind(parsed, values[sources != targets])
    is_matched = (sources >= 0) & (targets >= 0)
    if not is_matched.any() and len(sensors) > 1:
        raise UserError("The graph connects none of the sensors. Correct it, or omit it to derive one from the data.")
    build_adjacency = adjacency.build_from_distances if value_kind == "distance" else adjacency.build_from_edges
    graph = build_adjacency(len(sensors), sources[is_matched], targets[is_matched], values[is_matched])
    context.add_note(
        f"Graph: {graph.nnz:,} edges, from {'coordinates' if isinstance(parsed, Coordinates) else value_kind + 's'}."
    )
    return MatchedGraph(graph, sensors)


def _infer_value_kind(parsed: EdgeList | AdjacencyMatrix, values: np.ndarray) -> str:
    """Infer whether unlabelled values are weights or distances. A wrong guess would invert them, so raise if unsure."""
    if len(np.unique(values)) <= 1 or not np.isfinite(values).all():
        return "weight"
    if isinstance(parsed, AdjacencyMatrix) and values.max() <= 1 + 1e-6:
        return "weight"
    if isinstance(parsed, AdjacencyMatrix) and parsed.entries.diagonal().any():
        return "weight"  # a distance matrix has a zero diagonal
    if isinstance(parsed, EdgeList) and values.max() > 1:
        return "distance"
    raise UserError(
        f"The graph's values, {values.min():g} to {values.max():g}, may be distances or weights (larger is closer). "
        "Pass --graph-values distance or --graph-values weight."
    )


def _get_matrix_sensor_indices(
    parsed: AdjacencyMatrix, sensors: tuple[str, ...], has_ids: bool, context: ParseContext
) -> np.ndarray:
    if parsed.ids:
        return _get_sensor_indices(list(parsed.ids), sensors, has_ids, context)
    size = parsed.entries.shape[0]
    if size != len(sensors):
        raise UserError(f"The graph is a {size} x {size} matrix, but the readings have {len(sensors)} sensors.")
    context.add_note(
        f"The matrix has no ids, so its rows are assumed to be {format_truncated_list(sensors)}, in that order."
    )
    return np.arange(size)


def _get_sensor_indices(ids: list[str], sensors: tuple[str, ...], has_ids: bool, context: ParseContext) -> np.ndarray:
    """Return the index in `sensors` of each of `ids`, or -1 for a graph node that has no readings."""
    index_by_id = {sensor: index for index, sensor in enumerate(sensors)}
    graph_ids = dict.fromkeys(ids)
    unknown_ids = [graph_id for graph_id in graph_ids if graph_id not in index_by_id]
    absent_sensors = [sensor for sensor in sensors if sensor not in graph_ids]
    normalized_sensors = set(map(normalize_id, sensors))
    has_typo = any(not graph_id or normalize_id(graph_id) in normalized_sensors for graph_id in unknown_ids)
    positional_indices = {str(index): index for index in range(len(sensors))}
    if (
        unknown_ids
        and len(unknown_ids) == len(graph_ids)
        and graph_ids.keys() <= positional_indices.keys()
        and not _has_index_like_ids(sensors)
    ):
        context.add_note(f"The graph's ids are read as 0-based indices into {format_truncated_list(sensors)}.")
        index_by_id = positional_indices
    elif unknown_ids and (absent_sensors or has_typo or not has_ids):
        absent_hint = f" It does not mention {format_truncated_list(absent_sensors)}." if absent_sensors else ""
        raise UserError(
            f"The graph names sensors that are not among the {len(sensors)} of the readings: "
            f"{format_truncated_list(unknown_ids)}.{absent_hint} "
            "Use the same ids in both, or name the sensors of an array with --sensor-ids."
        )
    elif unknown_ids:
        context.add_note(f"The graph's sensors {format_truncated_list(unknown_ids)} have no readings, and are ignored.")
    elif absent_sensors:
        context.add_note(
            f"The graph does not mention {format_truncated_list(absent_sensors)}. They have no neighbours."
        )
    return np.array([index_by_id.get(graph_id, -1) for graph_id in ids], dtype=np.int64)


def _has_index_like_ids(sensors: tuple[str, ...]) -> bool:
    """Return whether any sensor id is a small integer, which could be confused with an index."""
    return any(sensor.isdecimal() and int(sensor) <= len(sensors) for sensor in sensors)


def _connect_nearest_sensors(
    parsed: Coordinates, sensors: tuple[str, ...], has_ids: bool, context: ParseContext
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ids = max(parsed.id_columns, key=lambda column: len(set(column) & set(sensors)), default=None)
    if ids is None and len(parsed.points) != len(sensors):
        raise UserError(f"The graph has {len(parsed.points)} coordinate rows without ids, for {len(sensors)} sensors.")
    sensor_indices = np.arange(len(sensors)) if ids is None else _get_sensor_indices(ids, sensors, has_ids, context)
    located_rows = np.flatnonzero((sensor_indices >= 0) & np.isfinite(parsed.points).all(axis=1))
    located_rows = located_rows[np.unique(sensor_indices[located_rows], return_index=True)[1]]
    if not len(located_rows):
        raise UserError("The graph has coordinates for none of the sensors.")
    sources, targets, distances = adjacency.find_nearest_neighbour_edges(parsed.points[located_rows])
    return sensor_indices[located_rows][sources], sensor_indices[located_rows][targets], distances
