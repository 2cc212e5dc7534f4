"""Detects which columns of a table contain the time, the sensor id, the covariates and the readings."""

import re
from collections import Counter

import numpy as np

from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.read_options import ReadOptions, format_cli_flag
from basicts_ext.data.readers.tabular import column_names as names
from basicts_ext.data.readers.tabular import times_of_day
from basicts_ext.data.readers.tabular.columns import Column, format_column_names
from basicts_ext.data.readers.tabular.dates import DAY_US
from basicts_ext.data.readers.tabular.tables import Table, normalize_label
from basicts_ext.data.readers.tabular.time_columns import detect_time_columns
from basicts_ext.data.readers.types import ParseContext
from basicts_ext.errors import UserError, make_unknown_name_error

FILE_SENSOR_COLUMN = "file"  # `--sensor-column file`: each file is one sensor
NO_SENSOR_COLUMN = "none"  # `--sensor-column none`: no column has sensor ids
_MAX_NUMERIC_ID_CANDIDATES = 8


class ColumnRoleAssigner:
    """Assigns roles to the columns of a table. Call in this order: time, covariates, hours, sensor, masks, values."""

    def __init__(self, table: Table, options: ReadOptions, context: ParseContext) -> None:
        labels = table.cells.column_names
        if duplicates := [name for name, count in Counter(labels).items() if name and count > 1]:
            raise UserError(
                f"More than one column is named {format_truncated_list(duplicates)}. Give each its own name."
            )
        if not any(labels):
            labels = [str(position) for position in table.positions]
        self.columns = [Column(name, cells) for name, cells in zip(labels, table.cells.columns, strict=True)]
        self.unassigned = list(self.columns)
        self.options, self.context, self.has_header = options, context, table.has_header
        self._by_name = {column.name: column for column in self.columns}
        # If some names are numbers, a number that is not among them is more likely a mistake than a position.
        self._by_position = {}
        if not any(label.isdecimal() for label in labels):
            self._by_position = dict(zip(map(str, table.positions), self.columns, strict=False))
        self._has_covariates = False

    def assign_time_columns(self) -> list[Column]:
        return self._mark_assigned(self._get_option_columns("time_column") or detect_time_columns(self.unassigned))

    def assign_covariate_columns(self) -> dict[Column, bool]:
        """Return whether each covariate column is known for the future. It may also be a time column."""
        is_future: dict[Column, bool] = {}
        for option in sorted(("covariates", "past_covariates"), key=self.options.is_explicit):
            columns = self._get_option_columns(option, is_required=self.context.file_count == 1)
            is_future |= dict.fromkeys(columns, option == "covariates")
        for option in filter(self.options.is_explicit, ("value_column", "sensor_column")):
            for column in is_future.keys() & self._get_option_columns(option, is_required=False):
                if self.options.is_explicit("covariates" if is_future.pop(column) else "past_covariates"):
                    raise UserError(
                        f"Column '{column.name}' cannot be both a covariate and a {format_cli_flag(option)}."
                    )
        self._has_covariates = bool(self._mark_assigned(list(is_future)))
        return is_future

    def assign_hour_columns(self, has_repeated_days: bool, has_dates: bool) -> dict[Column, str]:
        """Return the label of each column that is a time of day. Call it only if the rows are days."""
        if not self.has_header:
            return {}
        reserved = self._get_option_columns("sensor_column", is_required=False)
        selected = self._get_option_columns("value_column", is_required=False)
        candidates = [column.name for column in self.unassigned if column not in reserved]
        first = self.columns[0]
        if not has_dates and first.kind != "text" and not first.matches_name(f"{names.SENSOR}|{names.ID}"):
            candidates = [name for name in candidates if not name.isdecimal()]  # numbered sensors, a row per step
        try:
            labels = times_of_day.find_hour_labels(candidates, has_repeated_days, self.options)
        except UserError:
            if selected or not has_dates:
                return {}
            raise
        self._check_half_days(labels, has_repeated_days, selected)
        if selected:
            return {}
        return {column: labels[column.name] for column in self._mark_assigned([self._by_name[name] for name in labels])}

    def assign_sensor_columns(
        self, time_codes: np.ndarray | None, needs_values: bool, is_daily: bool = False, is_events: bool = False
    ) -> list[Column]:
        """Return the columns that form the sensor id. Empty for a wide table. `time_codes` is None without times."""
        option = self.options.sensor_column
        if option in ((FILE_SENSOR_COLUMN,), (NO_SENSOR_COLUMN,)) and option[0] not in self._by_name:
            return []
        if selected := self._get_option_columns("sensor_column", is_required=not self._may_lack_readings):
            return self._mark_assigned(selected)
        values = self._get_option_columns("value_column", is_required=False)
        eligible = [
            column
            for column in self.unassigned
            if column not in values and column.kind in ("number", "text") and not column.matches_name(names.COVARIATE)
        ]
        id_named = [column for column in eligible if column.matches_name(names.SENSOR)]
        id_named += [column for column in eligible if column.matches_name(names.ID) and column not in id_named]
        has_only_values = needs_values and not values and len(eligible) < 2 and not self._may_lack_readings
        if has_only_values and not (is_events and id_named):
            return []
        if time_codes is None:
            return self._mark_assigned(
                [column for column in id_named if 1 < column.distinct_count < len(column.cells) / 2][:1]
            )
        if time_codes.any():
            keys = [
                column for column in eligible if (column in id_named or column.kind == "text") and _is_row_key(column)
            ]
            id_named, eligible = ([column for column in each if column not in keys] for each in (id_named, eligible))
        id_named = [column for column in id_named if not column.matches_name(names.END)] or id_named
        detected = [] if is_events else _detect_sensor_column(eligible, id_named, time_codes, is_daily)
        # Events whose times are rounded look regular, but no id makes their rows unique.
        if is_events or (
            detected and self.options.aggregate == "sum" and detected[0].count_pairs(time_codes) < 0.9 * len(time_codes)
        ):
            detected = _detect_event_sensor_column(eligible, id_named, needs_values)
        return self._mark_assigned(detected)

    def assign_mask_columns(self) -> list[tuple[Column, str | None, np.ndarray]]:
        """Return each column of flags, the normalized name of the column that it masks if any, and its missing rows."""
        masks, selected = [], self._get_option_columns("value_column", is_required=False)
        for column in self.unassigned:
            match = re.fullmatch(names.MASK, column.normalized_name)
            if not match or column.normalized_name == "observed" or column in selected or len(self.unassigned) < 2:
                continue
            if (flags := column.parse_booleans()) is not None:
                # A plain "mask" has either polarity, depending on the library. Most readings are valid.
                missing_flag = 1 if match["missing"] else 0 if match["valid"] else int(np.nanmean(flags) < 0.5)
                masks.append((column, match["target"], flags == missing_flag))
        self._mark_assigned([column for column, *_ in masks])
        return masks

    def assign_value_columns(self, is_long: bool, is_optional: bool = False) -> list[Column]:
        """Return the columns of readings. If `is_optional`, only those that `value_column` names."""
        selected = self._get_option_columns("value_column", is_required=not self._may_lack_readings)
        if self.options.is_explicit("value_column"):
            if assigned := [column for column in selected if column not in self.unassigned]:
                raise UserError(f"--value-column names {format_column_names(assigned)}, which has the times or ids.")
            if selected:
                self.context.detected_options["value_column"] = tuple(column.name for column in selected)
            return self._mark_assigned(selected)
        selected = [column for column in selected if column in self.unassigned]
        if selected or is_optional:
            return self._mark_assigned(selected)
        numeric = [column for column in self.unassigned if column.kind == "number"]
        if self.has_header:
            numeric = self._exclude_weather(_exclude_metadata(numeric, is_long), is_long)
        if is_long and len(numeric) > 1:
            numeric = (
                [column for column in numeric if column.matches_name(names.VALUE)]
                or [column for column in numeric if column.sample]
                or numeric
            )
            if len(numeric) > 1:
                positions_hint = "" if self.has_header else " Without a header, columns are numbered from 0."
                raise UserError(
                    f"Several columns are numeric: {format_column_names(numeric)}. Name the one to forecast with "
                    "--value-column, or several to keep them as channels. Name inputs such as weather with "
                    f"--covariate.{positions_hint}"
                )
        if not numeric and not self._may_lack_readings:
            others_hint = f" The others are {format_column_names(self.unassigned)}." if self.unassigned else ""
            raise UserError(
                f"No numeric column was found.{others_hint} Name it with --value-column. "
                "If each row is an event, count them with --freq 1h --aggregate count."
            )
        return self._mark_assigned(numeric)

    def describe_duplicates(self, sensor_columns: list[Column], cell_codes: np.ndarray, is_daily: bool) -> str | None:
        """Return advice if an unused column distinguishes the rows that have the same (time, sensor) `cell_codes`."""
        cell_count = len(np.unique(cell_codes))
        max_distinct_count = 4 * len(cell_codes) / cell_count
        candidates = [column for column in self.unassigned if 1 < column.distinct_count <= max_distinct_count]
        pair_counts = {column: column.count_pairs(cell_codes) for column in candidates}
        column = max(candidates, key=pair_counts.__getitem__, default=None)
        if column is None or pair_counts[column] < 1.1 * cell_count:
            return None
        if is_daily and _is_period_index(column):
            return _describe_period_index(column)
        flags = " ".join(f"--sensor-column '{each.name}'" for each in (*sensor_columns, column))
        return (
            f"Column '{column.name}' distinguishes them. To keep them apart, pass {flags}. "
            "To combine them, pass --duplicates sum (for counts) or mean (for speeds)."
        )

    @property
    def _may_lack_readings(self) -> bool:
        """Whether this table may be a file of covariates that accompanies the files of readings."""
        return self._has_covariates and self.context.file_count > 1

    def _mark_assigned(self, columns: list[Column]) -> list[Column]:
        assigned = set(columns)
        self.unassigned = [column for column in self.unassigned if column not in assigned]
        return columns

    def _get_option_columns(self, option: str, is_required: bool = True) -> list[Column]:
        """Return the columns that `option` gives by name, or by position from 0."""
        by_label = self._by_position | self._by_name if self.options.is_explicit(option) else self._by_name
        labels = list(dict.fromkeys(map(normalize_label, getattr(self.options, option))))
        unknown_labels = [label for label in labels if label not in by_label]
        if unknown_labels and is_required and self.options.is_explicit(option):
            raise make_unknown_name_error(f"{format_cli_flag(option)} name", unknown_labels[0], self._by_name)
        if unknown_labels and option in ("time_column", "sensor_column"):
            return []
        return [by_label[label] for label in labels if label in by_label]

    def _check_half_days(self, labels: dict[str, str], has_repeated_days: bool, selected: list[Column]) -> None:
        if not labels or not has_repeated_days or any(column.name not in labels for column in selected):
            return
        times = np.sort(times_of_day.parse_times_of_day(list(labels.values()), ParseContext()).local)
        step = times[1] - times[0]
        if 0 <= times[0] <= step and times[-1] - times[0] + step == DAY_US // 2:
            first_name, *_, last_name = labels
            raise UserError(
                f"Each row is half a day, with 12 hours in the columns '{first_name}' to '{last_name}'. This layout "
                "cannot be read. Put each day's 24 hours in one row, or write one row per time."
            )

    def _exclude_weather(self, numeric: list[Column], is_long: bool) -> list[Column]:
        """Drop the columns that are named like covariates. Raise UserError if the others may be covariates too."""
        options = self.options
        has_covariates = bool(options.covariates or options.past_covariates)
        if "freq" in options.remembered and not options.value_column and not has_covariates:
            return numeric  # the first import took every column as a sensor
        weather = [column for column in numeric if column.matches_name(names.COVARIATE)]
        others = [column for column in numeric if not column.matches_name(names.COVARIATE)]
        if not weather or not (others or self._may_lack_readings):
            return numeric
        if not has_covariates and not is_long:
            if len(others) > 1:
                raise UserError(
                    f"The columns {format_column_names(weather)} look like weather or calendar data, not sensors. "
                    f"Name each column to forecast with --value-column (the others are {format_column_names(others)}), "
                    "or name the inputs with --covariate."
                )
            self.context.detected_options["value_column"] = (others[0].name,)
        self.context.add_note(f"To use {format_column_names(weather)} as inputs, name each with --covariate.")
        return others


def _exclude_metadata(numeric: list[Column], is_long: bool) -> list[Column]:
    has_latitude = any(column.normalized_name == "lat" for column in numeric)
    kept = [
        column
        for column in numeric
        if not column.matches_name(f"{names.METADATA}|{names.CALENDAR}")
        and not (column.matches_name(names.ID) and (is_long or _is_row_key(column)))
        and not (has_latitude and column.normalized_name == "long")
    ]
    return kept or (numeric if len(numeric) == 1 else [])


def _detect_sensor_column(
    eligible: list[Column], id_named: list[Column], time_codes: np.ndarray, is_daily: bool
) -> list[Column]:
    time_count, row_count = int(time_codes.max()) + 1, len(time_codes)
    if time_count > 0.75 * row_count:  # about one row per time: a single sensor, or a wide table
        return [
            column
            for column in id_named
            if column.kind == "text" or column.distinct_count <= 2 or column.matches_name(r".+ id")
        ][:1]
    candidates = id_named + [column for column in eligible if column.kind == "text" and column not in id_named]
    if len(id_named) == 1 == len(candidates) and candidates[0].distinct_count > 1:
        return candidates
    pair_counts = {column: column.count_pairs(time_codes) for column in candidates}
    if max(pair_counts.values(), default=0) <= 0.9 * row_count:
        # Numeric ids under any name: they make the rows unique, and most (time, id) pairs occur.
        for column in eligible[:_MAX_NUMERIC_ID_CANDIDATES]:
            is_dense = column not in pair_counts and 1 < column.distinct_count < row_count / (0.6 * time_count)
            if is_dense and time_count > 1 and column.count_pairs(time_codes) > 0.9 * row_count:
                if is_daily and _is_period_index(column):
                    raise UserError(_describe_period_index(column))
                return [column]
    return [column for column in candidates if pair_counts[column] >= 0.99 * max(pair_counts.values())][:1]


def _detect_event_sensor_column(eligible: list[Column], id_named: list[Column], needs_values: bool) -> list[Column]:
    candidates = [column for column in id_named if column.distinct_count > 1] or id_named[:1]
    if len(candidates) == 1:
        return candidates
    candidates += [
        column
        for column in eligible
        if column not in candidates
        and (column.kind == "text" or not needs_values)
        and 1 < column.distinct_count < len(column.cells)
        and not column.matches_name(names.METADATA)
    ]
    if candidates:
        raise UserError(
            f"The rows are combined for each sensor, whose id may be in {format_column_names(candidates)}. "
            f"Name its columns with --sensor-column, or pass --sensor-column '{NO_SENSOR_COLUMN}' for one total."
        )
    return []


def _is_row_key(column: Column) -> bool:
    """Return whether `column` has a different value in every row, like a database's primary key."""
    return column.distinct_count == len(column.cells) > 3


def _is_period_index(column: Column) -> bool:
    return times_of_day.is_full_day(times_of_day.parse_integers(column.distinct_texts))


def _describe_period_index(column: Column) -> str:
    return (
        f"Column '{column.name}' may number the {column.distinct_count} periods of each day, or sensors. For periods, "
        "name both the date column and this one with --time-column. For sensors, name it with --sensor-column."
    )
