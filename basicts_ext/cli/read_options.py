"""Options shared by commands that read data files."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

# A field of `ReadOptions`: its type, flag, metavar and help.
_OPTIONS: dict[str, tuple[Any, str, str, str]] = {
    "time_column": (
        list[str],
        "--time-column",
        "NAME",
        "The timestamp column. Repeat it for a time in several columns.",
    ),
    "sensor_column": (
        list[str],
        "--sensor-column",
        "NAME",
        "The sensor id column. Repeat it to combine columns; 'file' uses each file's name, 'none' no column.",
    ),
    "value_column": (
        list[str],
        "--value-column",
        "NAME",
        "A column to keep: a sensor in a wide table, otherwise a channel. Can be repeated.",
    ),
    "covariates": (
        list[str],
        "--covariate",
        "NAME",
        "An input column that is also known for the future. Can be repeated.",
    ),
    "past_covariates": (
        list[str],
        "--past-covariate",
        "NAME",
        "An input column known only up to the last reading. Can be repeated.",
    ),
    "holidays": (
        list[str],
        "--holidays",
        "CODE|FILE",
        "A region such as US-WA or DE, or a file of dates. Can be repeated.",
    ),
    "clean": (bool, "--clean/--no-clean", "", "Whether invalid readings count as missing. By default they do."),
    "start": (str, "--start", "TIME", "The first timestamp of data without timestamps, such as 2024-03-01T06:00."),
    "freq": (str, "--freq", "STEP", "The time step, such as 5min, 1h or 1D."),
    "aggregate": (str, "--aggregate", "sum|mean|count", "Resample to --freq, or total events."),
    "null": (str, "--null", "zero|nan", "'zero' reads zeros as missing; 'nan' keeps them."),
    "missing_value": (list[str], "--missing-value", "TEXT", "An extra marker for missing readings. Can be repeated."),
    "date_order": (str, "--date-order", "dmy|mdy|ymd", "How to read a date such as 01/02/2024."),
    "decimal": (str, "--decimal", ".|,", "The decimal mark."),
    "encoding": (str, "--encoding", "NAME", "The encoding of text files, such as cp1252."),
    "timezone": (str, "--timezone", "ZONE", "The local time zone, such as Europe/Paris."),
    "duplicates": (str, "--duplicates", "first|last|mean|sum", "How to merge readings of the same sensor and time."),
    "key": (str, "--key", "NAME", "The sheet of a workbook, or the array of an .npz or HDF5 file."),
    "sensor_ids": (Path, "--sensor-ids", "FILE", "The ids of an array's sensors, one per line."),
    "graph_values": (str, "--graph-values", "distance|weight", "The meaning of the graph's edge values."),
}


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the reading options. Its `**reading` receives those that the user set."""
    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, (value_type, flag, metavar, text) in _OPTIONS.items():
        if name != "graph_values" or "graph" in signature.parameters:
            option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Reading", show_default=False)
            annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if value is not None or name not in _OPTIONS})

    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {each.name: each.annotation for each in parameters}
    return run_command
