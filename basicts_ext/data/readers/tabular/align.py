"""Aligns parsed tables, with rows in any order, into one array with a regular step."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from basicts_ext.data.limits import MAX_SPARSITY, SPARSITY_EXEMPT_CELLS, format_truncated_list
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.archives import make_natural_sort_key
from basicts_ext.data.readers.tabular import events, frequency
from basicts_ext.data.readers.tabular.covariate_columns import align_covariates
from basicts_ext.data.readers.tabular.dates import Timestamps, convert_to_datetime_index, format_timestamp
from basicts_ext.data.readers.tabular.parsed_table import ParsedTable
from basicts_ext.data.readers.tabular.resample import resample_series
from basicts_ext.data.readers.tabular.tables import normalize_id
from basicts_ext.data.readers.types import ParseContext, RawSeries, replace_missing_markers
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError

_ADVICE_FOR_FEW_DUPLICATES = (
    "If columns distinguish them, such as a site and a lane, name each with --sensor-column. "
    "Otherwise choose with --duplicates first, last, mean or sum."
)
_ADVICE_FOR_MANY_DUPLICATES = (
    "Most times have several readings, so part of the time or of the sensor id is lacking. Name all of their columns "
    "with --time-column and --sensor-column, or pass --sensor-column 'file' if each file is a sensor. Only if the rows "
    "describe one sensor, as its lanes or its revisions do, combine them with --duplicates sum, mean, first or last."
)


def align_tables(tables: list[ParsedTable], options: ReadOptions, context: ParseContext) -> RawSeries:
    """Merge `tables` into one series. Times without a reading become NaN. The sensors of long tables are sorted."""
    if options.timezone:
        tables = [_localize_table(table, options) for table in tables]
    if len({table.timestamps.offsets is None for table in tables}) > 1:
        raise UserError("Some files give UTC offsets and some do not. Set the local time zone with --timezone.")
    covariate_tables = [table for table in tables if not table.values.size]
    if not (tables := [table for table in tables if table.values.size]):
        raise UserError("The files contain covariates, but no readings. Name the readings with --value-column.")
    if len({table.values.shape[2] for table in tables}) > 1:
        raise UserError("The files contain different numbers of channels. Choose them with --value-column.")
    for table in tables:
        replace_missing_markers(table.values, options)
    try:
        return _align_readings(tables, covariate_tables, options, context)
    except UserError as error:
        if (
            options.aggregate
            or max(len(table.values) for table in tables) < 20
            or not events.are_events(tables, options)
        ):
            raise
        raise UserError(
            "The rows are not readings at a regular step. If they are events, such as trips, pass --freq 1h with "
            "--aggregate count to count them, or --aggregate sum to add their values. For measurements at uneven "
            "times, pass --freq 1h --aggregate mean."
        ) from error


def _align_readings(
    tables: list[ParsedTable], covariate_tables: list[ParsedTable], options: ReadOptions, context: ParseContext
) -> RawSeries:
    sensors = list(dict.fromkeys(sensor for table in tables for sensor in table.sensors))
    if tables[0].channels:
        sensors.sort(key=make_natural_sort_key)
        variant_counts = Counter(map(normalize_id, sensors))
        if similar_ids := [sensor for sensor in sensors if variant_counts[normalize_id(sensor)] > 1]:
            context.add_note(
                f"The ids {format_truncated_list(similar_ids)} are similar, but are kept as different sensors. "
                "Is one mistyped?"
            )
    aggregate = "sum" if options.aggregate == "count" else options.aggregate
    timestamps = _concatenate_timestamps([table.timestamps for table in tables])
    is_events = bool(aggregate) and events.are_events(tables, options)
    timestamps, step_us, duplicate_rule = _resolve_step(timestamps, aggregate, is_events, options, context)
    if options.is_explicit("duplicates") and duplicate_rule != options.duplicates:
        raise UserError("The times are uneven, so --aggregate combines all the rows of a period. Omit --duplicates.")
    timeline, rows = frequency.build_timeline(timestamps, step_us, len(sensors) * tables[0].values.shape[2])
    reading_count = sum(table.values.size for table in tables)
    if (int(rows.max()) + 1) * len(sensors) > max(SPARSITY_EXEMPT_CELLS, MAX_SPARSITY * reading_count):
        raise UserError(
            f"{reading_count:,} readings are spread over {len(sensors):,} sensors and {rows.max() + 1:,} steps. "
            "Are --sensor-column and --freq right?"
        )
    values = _scatter_values(tables, rows, timeline, sensors, duplicate_rule, context)
    if is_events and aggregate == "sum" and options.null != "zero":
        events.fill_empty_periods(values)
        context.add_note("The rows are events: a period without one is 0. To read it as missing, pass --null zero.")
    has_ids = all(table.has_ids for table in tables)
    raw_series = RawSeries(values, timeline, tuple(sensors) if has_ids else None, tables[0].channels)
    if options.freq and aggregate and frequency.parse_step_us(options.freq) != step_us:
        raw_series = resample_series(raw_series, timeline, frequency.parse_step_us(options.freq), aggregate, context)
    if not any(table.covariates for table in tables + covariate_tables):
        return raw_series
    indices = _split_by_table(np.arange(len(rows)), tables)
    tables = [replace(table, timestamps=timestamps.take(each)) for table, each in zip(tables, indices, strict=True)]
    return align_covariates(raw_series, raw_series.timeline or timeline, sensors, tables + covariate_tables, options)


def _concatenate_timestamps(all_timestamps: list[Timestamps]) -> Timestamps:
    offsets = [timestamps.offsets for timestamps in all_timestamps if timestamps.offsets is not None]
    local = np.concatenate([timestamps.local for timestamps in all_timestamps])
    has_same_zone = len({str(timestamps.zone) for timestamps in all_timestamps}) == 1
    return Timestamps(
        local, np.concatenate(offsets) if offsets else None, all_timestamps[0].zone if has_same_zone else None
    )


def _split_by_table(array: np.ndarray, tables: list[ParsedTable]) -> list[np.ndarray]:
    """Split `array`, which has an entry for each timestamp of each table."""
    return np.split(array, np.cumsum([len(table.timestamps.local) for table in tables[:-1]], dtype=int))


def _localize_table(table: ParsedTable, options: ReadOptions) -> ParsedTable:
    """Apply `options.timezone`. In the repeated autumn hour, a sensor's first reading is DST, its second is not."""
    zone, codes = options.timezone, table.time_codes
    if table.timestamps.offsets is not None:
        utc_index = convert_to_datetime_index(table.timestamps.utc_times).tz_localize("UTC")
        return replace(table, timestamps=Timestamps.from_index(utc_index.tz_convert(zone)))
    local = convert_to_datetime_index(table.timestamps.local)
    dst_times, standard_times = (
        local.tz_localize(zone, ambiguous=np.full(len(local), is_dst), nonexistent="NaT") for is_dst in (True, False)
    )
    if dst_times.hasnans:
        raise UserError(
            f"{local[dst_times.isna()][0]} does not exist in {zone}: it is in a DST gap. Is --timezone right?"
        )
    ambiguous_rows = np.flatnonzero((dst_times != standard_times)[codes])
    sensors = table.row_sensor_codes
    is_descending = table.timestamps.local[codes[0]] > table.timestamps.local[codes[-1]]
    pairs = pd.DataFrame({"time": codes[ambiguous_rows], "sensor": sensors[ambiguous_rows]})
    standard_rows = ambiguous_rows[pairs.duplicated(keep="last" if is_descending else "first").to_numpy()]
    repeated_codes, new_codes = np.unique(codes[standard_rows], return_inverse=True)
    codes = codes.copy()
    codes[standard_rows] = len(local) + new_codes
    return replace(
        table, timestamps=Timestamps.from_index(dst_times.append(standard_times[repeated_codes])), time_codes=codes
    )


def _resolve_step(
    timestamps: Timestamps, aggregate: str | None, is_events: bool, options: ReadOptions, context: ParseContext
) -> tuple[Timestamps, int, str | None]:
    """Return timestamps aligned to a step, that step in microseconds, and the rule for duplicate readings."""
    detected_step, duplicate_rule = frequency.detect_step(timestamps), options.duplicates
    if options.freq is None:
        if detected_step is None:
            raise frequency.make_uneven_times_error(timestamps)
        return timestamps, detected_step, duplicate_rule
    requested_step = frequency.parse_step_us(options.freq)
    if is_events:
        context.add_note(f"Each {options.freq} period is the {options.aggregate} of its rows.")
        return frequency.floor_to_step(timestamps, requested_step), requested_step, aggregate
    if detected_step is None and not ((timestamps.utc_times - timestamps.utc_times[0]) % requested_step).any():
        return timestamps, requested_step, duplicate_rule
    if detected_step is None and (snapped := frequency.snap_to_step(timestamps, requested_step)) and not aggregate:
        context.add_note(f"Times were rounded to the nearest {options.freq}.")
        return snapped, requested_step, duplicate_rule
    if detected_step is None and aggregate:
        context.add_note(f"The times are uneven. Each {options.freq} period is the {aggregate} of its readings.")
        return (
            frequency.snap_to_step(timestamps, requested_step) or frequency.floor_to_step(timestamps, requested_step),
            requested_step,
            aggregate,
        )
    if detected_step is None:
        raise frequency.make_uneven_times_error(timestamps)
    if detected_step == requested_step or (aggregate and requested_step % detected_step == 0):
        return timestamps, detected_step, duplicate_rule
    hint = (
        f"To resample them, pass --freq {options.freq} --aggregate sum (for counts) or mean (for speeds)."
        if requested_step % detected_step == 0
        else "They can only be resampled to an integer multiple of their step."
    )
    raise UserError(
        f"The readings have a step of {frequency.format_step_us(detected_step)}, not {options.freq}. {hint}"
    )


def _scatter_values(
    tables: list[ParsedTable],
    rows: np.ndarray,
    timeline: Timeline,
    sensors: list[str],
    duplicate_rule: str | None,
    context: ParseContext,
) -> np.ndarray:
    """Return the (T, N, C) values. `rows` has the output row of each timestamp, concatenated over `tables`."""
    first_table, shape = tables[0], (int(rows.max()) + 1, len(sensors), tables[0].values.shape[2])
    is_single_wide_table = len(tables) == 1 and first_table.values.shape == shape and not first_table.channels
    if is_single_wide_table and np.array_equal(rows[first_table.time_codes], np.arange(shape[0])):
        return first_table.values
    index_by_id = {sensor: index for index, sensor in enumerate(sensors)}
    values = np.full((shape[0] * shape[1], shape[2]), np.nan, dtype=np.float32)
    write_counts = np.zeros(len(values), dtype=np.int32)
    writes = []
    for table, table_rows in zip(tables, _split_by_table(rows, tables), strict=True):
        columns = np.array([index_by_id[sensor] for sensor in table.sensors], dtype=np.int32)[table.sensor_codes]
        cell_indices = ((table_rows * shape[1]).astype(np.int32)[table.time_codes, None] + columns).ravel()
        writes.append((cell_indices, table.values.reshape(-1, shape[2])))
        values[cell_indices] = writes[-1][1]
        np.add.at(write_counts, cell_indices, np.int32(1))
    if write_counts.max() > 1:
        duplicates = pd.concat(
            pd.DataFrame(written[write_counts[indices] > 1], index=indices[write_counts[indices] > 1])
            for indices, written in writes
        )
        advice = next((table.duplicates_advice for table in tables if table.duplicates_advice), None)
        if advice is None and 2 * np.count_nonzero(write_counts > 1) > np.count_nonzero(write_counts):
            advice = _ADVICE_FOR_MANY_DUPLICATES
        merged = _merge_duplicates(
            duplicates, timeline, sensors, duplicate_rule, advice or _ADVICE_FOR_FEW_DUPLICATES, context
        )
        values[merged.index] = merged.to_numpy()
    return values.reshape(shape)


def _merge_duplicates(
    duplicates: pd.DataFrame,
    timeline: Timeline,
    sensors: list[str],
    duplicate_rule: str | None,
    advice: str,
    context: ParseContext,
) -> pd.DataFrame:
    """Reduce `duplicates`, indexed by the flat (time, sensor) index, to one row per index."""
    by_cell = duplicates.groupby(level=0)
    if duplicate_rule:
        return by_cell.sum(min_count=1) if duplicate_rule == "sum" else by_cell.agg(duplicate_rule)
    minimum, maximum = by_cell.min(), by_cell.max()
    conflicts = minimum.index[(minimum < maximum).any(axis=1)].to_numpy()
    if not len(conflicts):
        context.add_note(f"{len(minimum):,} readings are listed more than once, without conflict. Each counts once.")
        return minimum
    times = timeline.get_local_times(conflicts // len(sensors))
    is_dst_repeat = _is_in_repeated_hour(times, timeline) & (by_cell.size()[conflicts].to_numpy() == 2)
    if is_dst_repeat.all():
        context.add_note(
            f"Daylight saving time ended on {format_truncated_list(np.unique(times.date))}: the two readings of each "
            "repeated time were averaged. To keep both, set the local time zone with --timezone."
        )
        return by_cell.mean()
    conflicts, times = conflicts[~is_dst_repeat], times[~is_dst_repeat]
    examples = "; ".join(
        f"'{sensors[cell % len(sensors)]}' at {format_timestamp(Timestamps.from_index(times[[index]]).local[0])} is "
        + " and ".join(
            f"{value:g}" for value in duplicates.loc[cell, (maximum - minimum).loc[cell].idxmax()].dropna().unique()[:3]
        )
        for index, cell in enumerate(conflicts[:3])
    )
    raise UserError(f"Duplicate readings conflict in {len(conflicts):,} cells: {examples}. {advice}")


def _is_in_repeated_hour(times: pd.DatetimeIndex, timeline: Timeline) -> np.ndarray:
    """Return a mask of the `times` in an hour repeated at the end of DST in Europe, North America or Australia."""
    if timeline.start.tz is not None or timeline.step > pd.Timedelta(hours=1):
        return np.zeros(len(times), dtype=bool)
    zones = ("Europe/London", "Europe/Paris", "Europe/Athens", "America/New_York", "Australia/Sydney")
    repeated = [times.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna() for zone in zones]
    return max(repeated, key=np.sum)
