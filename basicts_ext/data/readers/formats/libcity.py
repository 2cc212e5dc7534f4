"""LibCity's atomic files: readings in .grid or .dyna, with an optional .geo, .rel and config.json."""

import json
from dataclasses import replace

import numpy as np

from basicts_ext.data.limits import check_series_size, format_truncated_list
from basicts_ext.data.read_options import ReadOptions, format_cli_flag
from basicts_ext.data.readers.archives import InputFile, translate_read_errors
from basicts_ext.data.readers.tabular.align import align_tables
from basicts_ext.data.readers.tabular.columns import Column
from basicts_ext.data.readers.tabular.dates import Timestamps
from basicts_ext.data.readers.tabular.parsed_table import ParsedTable
from basicts_ext.data.readers.tabular.records import parse_table
from basicts_ext.data.readers.tabular.tables import normalize_label, read_table
from basicts_ext.data.readers.types import ParseContext, RawSeries
from basicts_ext.errors import UserError

READING_SUFFIXES = (".grid", ".dyna")
_SENSOR_COLUMNS = {".grid": ("row_id", "column_id"), ".dyna": ("entity_id",)}


def read_libcity(files: list[InputFile], options: ReadOptions, context: ParseContext) -> RawSeries:
    data_files = [file for file in files if file.suffix in READING_SUFFIXES]
    if len({file.suffix for file in data_files}) > 1:
        raise UserError("There are both .grid and .dyna files. Import one kind at a time.")
    for option, expected in (("time_column", ("time",)), ("sensor_column", _SENSOR_COLUMNS[data_files[0].suffix])):
        if options.is_explicit(option) and getattr(options, option) != expected:
            raise UserError(f"LibCity files have fixed time and sensor columns. Omit {format_cli_flag(option)}.")
    channels = options.value_column or _read_configured_channels(
        _find_companion_file(files, data_files[0], "config.json")
    )
    raw_series = align_tables(
        [_parse_reading_file(file, channels, options, context) for file in data_files], options, context
    )
    context.detected_options.pop("sensor_column", None)
    if data_files[0].suffix == ".grid":
        return _convert_to_grid(raw_series)
    if geo_file := _find_companion_file(files, data_files[0], ".geo"):
        raw_series = _sort_by_geo_file(geo_file, raw_series)
    return replace(raw_series, graph=_find_companion_file(files, data_files[0], ".rel"))


def _find_companion_file(files: list[InputFile], data_file: InputFile, suffix: str) -> InputFile | None:
    listed_file = next((file for file in files if file.name.lower().endswith(suffix)), None)
    return listed_file or data_file.find_sibling(data_file.stem + suffix if suffix.startswith(".") else suffix)


def _read_configured_channels(config: InputFile | None) -> tuple[str, ...]:
    if config is None:
        return ()
    with translate_read_errors(config.name):
        settings = json.loads(config.read())
    info = settings.get("info") if isinstance(settings, dict) else None
    columns = info.get("data_col") if isinstance(info, dict) else None
    return tuple(map(str, columns)) if isinstance(columns, list) else (str(columns),) if columns else ()


def _parse_reading_file(
    file: InputFile, channels: tuple[str, ...], options: ReadOptions, context: ParseContext
) -> ParsedTable:
    with translate_read_errors(file.name):
        table = read_table(file, options, context)
        names, sensor_columns = table.cells.column_names, _SENSOR_COLUMNS[file.suffix]
        if missing_columns := [name for name in ("time", *sensor_columns) if name not in names]:
            raise UserError(f"A LibCity {file.suffix} file needs the columns {format_truncated_list(missing_columns)}.")
        reserved_names = ("", "dyna_id", "time", *sensor_columns, *options.covariates, *options.past_covariates)
        other_columns = [name for name in names if name not in reserved_names]
        numeric_columns = tuple(name for name in other_columns if Column(name, table.cells[name]).kind == "number")
        if not options.is_explicit("value_column") and not set(channels) <= set(numeric_columns):
            channels = ()
        table_options = replace(
            options, time_column=("time",), sensor_column=sensor_columns, value_column=channels or numeric_columns
        )
        parsed = parse_table(table, table_options, context)
    if parsed.timestamps.offsets is not None and parsed.timestamps.offsets.any():
        return parsed
    return replace(parsed, timestamps=Timestamps(parsed.timestamps.local))  # LibCity writes a Z after local times


def _convert_to_grid(raw_series: RawSeries) -> RawSeries:
    cells = [sensor.split(" ") for sensor in raw_series.sensors or ()]
    if invalid_cells := [" ".join(cell) for cell in cells if len(cell) != 2 or not all(map(str.isdecimal, cell))]:
        raise UserError(
            f"row_id and column_id must be non-negative integers, not {format_truncated_list(invalid_cells)}."
        )
    height, width = (max(int(cell[axis]) for cell in cells) + 1 for axis in (0, 1))
    step_count, _, channel_count = raw_series.values.shape
    check_series_size(step_count, height * width * channel_count, "Is a row_id or column_id mistyped?")
    indices = np.full(height * width, -1)
    indices[[int(row) * width + int(column) for row, column in cells]] = np.arange(len(cells))
    return replace(_take_sensors(raw_series, indices), sensors=None, grid=(height, width))


def _take_sensors(raw_series: RawSeries, indices: np.ndarray) -> RawSeries:
    """Select sensors of the values and covariates. An index of -1 gives a sensor without readings."""

    def take(values: np.ndarray) -> np.ndarray:
        taken = values.take(indices, axis=1)
        taken[:, indices < 0] = np.nan
        return taken

    covariates = tuple(
        replace(each, values=take(each.values)) if each.values.shape[1] > 1 else each for each in raw_series.covariates
    )
    return replace(raw_series, values=take(raw_series.values), covariates=covariates)


def _sort_by_geo_file(geo_file: InputFile, raw_series: RawSeries) -> RawSeries:
    with translate_read_errors(geo_file.name):
        cells = read_table(geo_file, ReadOptions(), ParseContext()).cells
        geo_ids = [normalize_label(cell) for cell in cells["geo_id"].to_pylist()]
    rank = {sensor: index for index, sensor in enumerate(geo_ids)}
    sensors = raw_series.sensors or ()
    order = sorted(range(len(sensors)), key=lambda index: rank.get(sensors[index], len(rank)))
    return replace(_take_sensors(raw_series, np.array(order)), sensors=tuple(sensors[index] for index in order))
