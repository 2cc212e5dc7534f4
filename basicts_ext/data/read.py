"""Entry point of the readers: converts any supported source to a `Series`, without printing or writing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from basicts_ext.data import adjacency
from basicts_ext.data.catalog import CATALOG, Benchmark
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers import archives
from basicts_ext.data.readers.calendar_channels import find_calendar_channels
from basicts_ext.data.readers.graph.match import read_graph, read_sensor_ids
from basicts_ext.data.readers.sources import read_source
from basicts_ext.data.readers.types import ParseContext, RawSeries, replace_missing_markers
from basicts_ext.data.series import (
    GRID_SPLIT,
    SENSOR_SPLIT,
    Series,
    check_values,
    compute_split_bounds,
    make_channel_names,
    make_positional_ids,
)
from basicts_ext.data.timeline import DAY, Timeline, format_step, parse_start, parse_step
from basicts_ext.errors import UserError, make_unknown_name_error, spell_options

__all__ = ["ReadOptions", "read"]


def read(source: Any, graph: Any = None, options: ReadOptions | None = None, name: str = "") -> Series:
    """Read a path, several paths, a pandas frame or series, or an array, with an optional graph.

    If `name` is a benchmark, the catalog supplies the start, step, split and whether zeros are missing. The result's
    `notes` describe what was detected, and its `options` can be reused to read newer data in the same format.
    """
    user_options, benchmark, context = options or ReadOptions(), CATALOG.get(name), ParseContext()
    options = user_options
    if benchmark and benchmark.zero_is_missing and not user_options.null:
        options = replace(user_options, null="zero")
    raw_series = read_source(source, options, context, archives.is_path(graph) or bool(options.sensor_ids))
    if raw_series.timeline is None:
        if options.is_explicit("value_column"):
            options = replace(options.merge(ReadOptions(array_channels=options.value_column)), value_column=())
        raw_series = _select_array_channels(raw_series, options)
        step = options.freq or (benchmark.step if benchmark else None)
        raw_series = _drop_calendar_channels(raw_series, step, options, context)
        replace_missing_markers(raw_series.values, options)
    if benchmark:
        raw_series = _apply_benchmark_layout(raw_series, benchmark, options, context)
    timeline = _resolve_timeline(raw_series, benchmark, options)
    check_values(raw_series.values)
    step_count, sensor_count, channel_count = raw_series.values.shape
    sensors, has_ids = raw_series.sensors or make_positional_ids(sensor_count), raw_series.sensors is not None
    if options.sensor_ids:
        if has_ids:
            raise UserError("--sensor-ids is for readings without ids, but these readings already have ids.")
        ids_file = archives.collect_files([options.sensor_ids])[0]
        sensors, has_ids = read_sensor_ids(ids_file, sensor_count, options, context), True
    weights = adjacency.build_from_grid(*raw_series.grid) if raw_series.grid else None
    if (graph := raw_series.graph if graph is None else graph) is not None:
        matched = read_graph(graph, sensors, has_ids, options, context)
        weights, sensors, has_ids = matched.graph, matched.sensors, has_ids or matched.sensors != sensors
    elif options.graph_values:
        raise UserError("--graph-values describes the values of a graph. Pass one with --graph, or omit it.")
    _record_covariates(raw_series, options, context)
    if any(covariate.is_future for covariate in raw_series.covariates):
        # The rows after the last reading only hold future covariates, and would empty the test split.
        step_count = int(np.flatnonzero(~np.isnan(raw_series.values).all(axis=(1, 2)))[-1]) + 1
    split = options.split or (benchmark.split if benchmark else GRID_SPLIT if raw_series.grid else SENSOR_SPLIT)
    series = Series(
        raw_series.values,
        timeline,
        sensors,
        channels=raw_series.channels or make_channel_names(channel_count),
        bounds=compute_split_bounds(step_count, split),
        graph=weights,
        grid=raw_series.grid,
        name=name,
        zero_is_missing=options.null == "zero",
        named=has_ids,
        options=options.make_remembered_options(**context.detected_options, freq=format_step(timeline.step)),
        notes=tuple(map(spell_options, context.notes)),
        covariates=raw_series.covariates,
    )
    return _verify_benchmark(series, benchmark, source, user_options) if benchmark else series


def _select_array_channels(raw_series: RawSeries, options: ReadOptions) -> RawSeries:
    available = make_positional_ids(raw_series.values.shape[2])
    unknown = [name for name in options.array_channels if name not in available]
    if unknown and options.is_explicit("array_channels"):
        raise make_unknown_name_error("channel", unknown[0], available)
    if unknown or not options.array_channels:
        return raw_series
    return replace(raw_series, values=raw_series.values.take([int(name) for name in options.array_channels], axis=2))


def _drop_calendar_channels(
    raw_series: RawSeries, step: str | None, options: ReadOptions, context: ParseContext
) -> RawSeries:
    channel_count = raw_series.values.shape[2]
    # A remembered step without remembered channels means that the first import kept every channel.
    if channel_count == 1 or not step or options.array_channels or "freq" in options.remembered:
        return raw_series
    if not (calendar := find_calendar_channels(raw_series.values, DAY / parse_step(step))):
        return raw_series
    kept = [channel for channel in range(channel_count) if channel not in calendar]
    context.detected_options["array_channels"] = tuple(map(str, kept))
    context.add_note(
        f"Left out channels {calendar}: they encode the calendar. To keep channels, name them with --value-column."
    )
    return replace(raw_series, values=raw_series.values.take(kept, axis=2))


def _record_covariates(raw_series: RawSeries, options: ReadOptions, context: ParseContext) -> None:
    """Remember the names of the covariates, which may have been given by position."""
    for option, is_future in (("covariates", True), ("past_covariates", False)):
        if options.is_explicit(option):
            names = [covariate.name for covariate in raw_series.covariates if covariate.is_future == is_future]
            context.detected_options[option] = tuple(names)


def _apply_benchmark_layout(
    raw_series: RawSeries, benchmark: Benchmark, options: ReadOptions, context: ParseContext
) -> RawSeries:
    """Keep only the benchmark's channel, and drop the empty rows that its daylight saving change skips."""
    values, timeline, published_timeline = raw_series.values, raw_series.timeline, benchmark.timeline
    selected_channels = options.value_column or options.array_channels
    if len(benchmark.channels) == 1 < values.shape[2] and not selected_channels:
        context.add_note(f"Kept the first of {values.shape[2]} channels, the {benchmark.channels[0]}.")
        context.detected_options |= (
            {"value_column": raw_series.channels[:1]}
            if raw_series.channels
            else {"array_channels": context.detected_options.get("array_channels", ("0",))[:1]}
        )
        values, raw_series = values[..., :1].copy(), replace(raw_series, channels=None)
    if published_timeline and timeline == Timeline(published_timeline.start, published_timeline.step):
        for row, seconds in published_timeline.shifts:
            skipped_rows = slice(row, row + round(seconds / published_timeline.step.total_seconds()))
            if not np.isnan(values[skipped_rows]).all():
                break
            values = np.delete(values, skipped_rows, axis=0)
        else:
            timeline = published_timeline
    has_benchmark_channels = len(benchmark.channels) == values.shape[2] and not selected_channels
    channels = raw_series.channels or (benchmark.channels if has_benchmark_channels else None)
    return replace(raw_series, values=values, timeline=timeline, channels=channels)


def _resolve_timeline(raw_series: RawSeries, benchmark: Benchmark | None, options: ReadOptions) -> Timeline:
    if raw_series.timeline:
        data_start = raw_series.timeline.start
        if options.start:
            start_time = parse_start(options.start)
            if None in (start_time.tz, data_start.tz):
                start_time, data_start = start_time.tz_localize(None), data_start.tz_localize(None)
            # Resampling moves the start to the boundary of a period.
            if start_time != data_start and not (
                options.aggregate and abs(start_time - data_start) < raw_series.timeline.step
            ):
                raise UserError(f"The readings have their own times, starting at {data_start}. Omit --start.")
        return raw_series.timeline
    if options.is_explicit("aggregate"):
        raise UserError("An array cannot be resampled: --freq gives its existing step. Omit --aggregate.")
    start, step = options.start or (benchmark and benchmark.start), options.freq or (benchmark and benchmark.step)
    if not start or not step:
        missing_flags = [
            text for text, value in (("--start 2024-03-01T00:00", start), ("--freq 5min", step)) if not value
        ]
        raise UserError(f"An array has no times. Give its start and step, such as {' '.join(missing_flags)}.")
    timeline = Timeline(start, step)
    if zone := options.timezone:
        start_time = timeline.start
        start_time = (
            start_time.tz_convert(zone) if start_time.tz else start_time.tz_localize(zone, True, "shift_forward")
        )
        return Timeline(start_time, step, by_wall_clock=timeline.step >= DAY)
    published_timeline = benchmark.timeline if benchmark else None
    if published_timeline and timeline == Timeline(published_timeline.start, published_timeline.step):
        return published_timeline
    return timeline


def _verify_benchmark(series: Series, benchmark: Benchmark, source: Any, options: ReadOptions) -> Series:
    paths = source if isinstance(source, list | tuple) else [source]
    is_source_verified = (
        bool(benchmark.files)
        and len(paths) == 1
        and archives.is_path(paths[0])
        and Path(paths[0]).is_file()
        and not options.missing_value
        and options.value_column + options.array_channels in ((), ("0",))
        and benchmark.files[0].verify_checksum(Path(paths[0]))
    )
    if differences := benchmark.find_differences(series, is_source_verified):
        note = f"This is not the {benchmark.name} benchmark ({'; '.join(differences)}), and results will say so."
        return replace(series, notes=(*series.notes, note))
    return replace(series, is_benchmark=True)
