"""Options for reading a data file."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import pandas as pd

from basicts_ext.data.holidays import normalize_holidays
from basicts_ext.data.timeline import format_step, parse_start, parse_step
from basicts_ext.errors import IRREGULAR_FLAGS, UserError, make_unknown_name_error

_CHOICES = {
    "aggregate": ("sum", "mean", "count"),
    "null": ("zero", "nan"),
    "date_order": ("dmy", "mdy", "ymd"),
    "decimal": (".", ","),
    "duplicates": ("first", "last", "mean", "sum"),
    "graph_values": ("distance", "weight"),
}
_TUPLE_OPTIONS = (
    *("time_column", "sensor_column", "value_column", "array_channels"),
    *("covariates", "past_covariates", "missing_value", "holidays", "remembered"),
)


@dataclass(frozen=True)
class ReadOptions:
    """An unset option is detected from the data. If the data is ambiguous, the error names the option to set.

    `remembered` lists the options inherited from an earlier import. They are only defaults: a remembered column may
    be absent from new data, and a remembered date order applies only to ambiguous dates.
    """

    time_column: tuple[str, ...] = ()  # one column, or those of the date and then of the time of day
    sensor_column: tuple[str, ...] = ()  # several are joined into one id, such as a site and a direction
    value_column: tuple[str, ...] = ()  # the sensors of a wide table, or the channels of a long one
    array_channels: tuple[str, ...] = ()  # channel indices that value_column selected from an array; tables ignore it
    start: str | None = None
    freq: str | None = None
    aggregate: str | None = None
    null: str | None = None
    split: str | None = None
    date_order: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    timezone: str | None = None
    duplicates: str | None = None
    missing_value: tuple[str, ...] = ()  # additional markers of a missing reading, such as -1
    key: str | None = None  # the sheet of a workbook, or the array in an .npz or HDF5 file
    sensor_ids: str | None = None  # path of a file with one id per line, for the columns of an array
    graph_values: str | None = None
    remembered: tuple[str, ...] = ()
    clean: bool = True  # whether invalid readings count as missing; the readers themselves keep the raw values
    covariates: tuple[str, ...] = ()  # columns that are also known for the forecast period
    past_covariates: tuple[str, ...] = ()  # columns that are known only up to the last reading
    holidays: tuple[str, ...] = ()  # normalized to codes such as US-WA and ISO dates, so that no path is stored
    end_label_shift: str | None = None  # detected: the step that was subtracted from times such as 1:00 to 24:00
    _is_clean_given: bool = field(default=False, repr=False, compare=False)  # lets clean=True override in `merge`

    def __post_init__(self) -> None:
        if "holidays" not in (self.remembered or ()):  # stored holidays are normalized, and must not name a file
            object.__setattr__(self, "holidays", normalize_holidays(self.holidays))
        for name in _TUPLE_OPTIONS:
            value = getattr(self, name)
            items = value if isinstance(value, list | tuple) else () if value is None else (value,)
            object.__setattr__(self, name, tuple(map(str, items)))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise make_unknown_name_error(f"{format_cli_flag(name)} value", str(getattr(self, name)), choices)
        if self.start is not None:
            object.__setattr__(self, "start", parse_start(str(self.start)).isoformat())
        if self.freq is not None:
            object.__setattr__(self, "freq", format_step(parse_step(self.freq)))
        if self.sensor_ids is not None:
            object.__setattr__(self, "sensor_ids", str(self.sensor_ids))
        if self.aggregate and not self.freq and not self.remembered:
            raise UserError("--aggregate needs the step to resample to, such as --freq 1h.")
        is_both_explicit = {"covariates", "past_covariates"}.isdisjoint(self.remembered)
        if is_both_explicit and (names := set(self.covariates) & set(self.past_covariates)):
            raise UserError(f"'{min(names)}' cannot be both a --covariate and a --past-covariate. Choose one.")
        if not isinstance(self.clean, bool):
            raise UserError(f"clean must be True or False, not {self.clean!r}.")
        if self.timezone is not None:
            _check_timezone(self.timezone)

    def get_set_options(self) -> dict[str, Any]:
        """Return the options that have a value, except `remembered`."""
        options = {name: getattr(self, name) for name in OPTION_NAMES if name != "clean" and getattr(self, name)}
        return options | ({"clean": self.clean} if self._is_clean_given or not self.clean else {})

    def is_explicit(self, name: str) -> bool:
        """Return whether option `name` was set for this call, rather than inherited from an earlier import."""
        return name in self.get_set_options() and name not in self.remembered

    def merge(self, overrides: Self) -> Self:
        """Return a copy in which the options set in `overrides` take precedence."""
        set_options = overrides.get_set_options()
        still_remembered = [name for name in self.remembered if name not in set_options]
        return replace(self, **set_options, remembered=(*still_remembered, *overrides.remembered))

    def make_remembered_options(self, **detected: Any) -> "ReadOptions":
        """Return these options plus `detected`, all marked as remembered, without the file-specific ones."""
        reusable = self.get_set_options() | {name: value for name, value in detected.items() if value}
        for name in ("start", "split", "encoding", "sensor_ids", "graph_values"):
            reusable.pop(name, None)
        return ReadOptions(**reusable, remembered=tuple(sorted(reusable)))

    def to_json(self) -> dict[str, Any]:
        options = self.get_set_options() | ({"remembered": self.remembered} if self.remembered else {})
        return {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Build options from stored JSON or keyword arguments. An unknown key raises UserError."""
        for name in stored:
            if name not in (*OPTION_NAMES, "remembered"):
                raise make_unknown_name_error("reading option", name, OPTION_NAMES)
        return cls(**stored, _is_clean_given="clean" in stored)


OPTION_NAMES = tuple(
    option.name for option in fields(ReadOptions) if option.name not in ("remembered", "_is_clean_given")
)


def format_cli_flag(name: str) -> str:
    """Return the command-line flag of option `name`."""
    return IRREGULAR_FLAGS.get(name, "--" + name.replace("_", "-"))


def _check_timezone(zone: str) -> None:
    try:
        pd.Timestamp(0, tz=zone)
    except (KeyError, ValueError, TypeError, OSError) as error:
        raise UserError(f"Unknown time zone '{zone}'. Write it like Europe/Paris or UTC.") from error
