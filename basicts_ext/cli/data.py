"""`basicts data`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from basicts_ext.cli.options import DEFAULT_DATA_ROOT, DataOption, JsonOption
from basicts_ext.cli.read_options import add_read_options

if TYPE_CHECKING:
    from basicts_ext.data.series import Series

app = typer.Typer(help="Import, fetch and inspect data sets.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(help="The name of a data set.", show_default=False)]
NewNameOption = Annotated[str, typer.Option("--name", help="The name of the new data set.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace a data set of that name.")]


@app.command("import")
@add_read_options
def import_dataset(
    sources: Annotated[
        list[Path], typer.Argument(help="Files, directories or archives of readings.", show_default=False)
    ],
    name: NewNameOption,
    graph: Annotated[Path | None, typer.Option(help="An edge list, a matrix, or the sensors' coordinates.")] = None,
    split: Annotated[str | None, typer.Option(help="Training, validation and test ratios, such as 6:2:2.")] = None,
    overwrite: OverwriteOption = False,
    data_root: DataOption = DEFAULT_DATA_ROOT,
    **reading: Any,
) -> None:
    """Create a data set from CSV, Excel, Parquet, NumPy, HDF5 or LibCity files."""
    from basicts_ext.data.read import ReadOptions, read
    from basicts_ext.data.storage import store

    store.check_name_available(name, data_root, overwrite)
    series = read(sources, graph, ReadOptions.from_json(reading | {"split": split}), name)
    store.save_dataset(series, data_root, overwrite)
    _print_saved_dataset(series, data_root)


@app.command("fetch")
def fetch_dataset(
    name: NameArgument, overwrite: OverwriteOption = False, data_root: DataOption = DEFAULT_DATA_ROOT
) -> None:
    """Download and prepare a benchmark."""
    from basicts_ext.data.storage import download, store

    if store.dataset_exists(name, data_root) and not overwrite:
        print(f"{data_root / name} already exists. Pass --overwrite to fetch it again.", file=sys.stderr)
        _print_summary(store.load_dataset(name, data_root))
    else:
        _print_saved_dataset(download.download_benchmark(name, data_root, overwrite), data_root)


@app.command("simulate")
def simulate_dataset(
    name: NewNameOption = "Synthetic",
    sensor_count: Annotated[int, typer.Option("--sensors", help="The number of sensors.")] = 24,
    step_count: Annotated[int, typer.Option("--steps", help="The number of time steps.")] = 288 * 21,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    freq: Annotated[str, typer.Option(help="The time step, such as 5min or 1h.")] = "5min",
    overwrite: OverwriteOption = False,
    data_root: DataOption = DEFAULT_DATA_ROOT,
) -> None:
    """Generate a data set of synthetic traffic on a road network."""
    from basicts_ext.data import synthetic
    from basicts_ext.data.storage import store

    store.check_name_available(name, data_root, overwrite)
    series = replace(synthetic.simulate_traffic(sensor_count, step_count, seed, freq), name=name)
    store.save_dataset(series, data_root, overwrite)
    _print_saved_dataset(series, data_root)


@app.command("list")
def print_datasets(as_json: JsonOption = False, data_root: DataOption = DEFAULT_DATA_ROOT) -> None:
    """List the local data sets, and the benchmarks that can be added."""
    from basicts_ext.data.storage.summary import list_datasets

    rows = list_datasets(data_root)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        header = [key.capitalize() for key in rows[0]]
        _print_columns([header, *([cell or "" for cell in row.values()] for row in rows)])


@app.command("show")
def show_dataset(name: NameArgument, as_json: JsonOption = False, data_root: DataOption = DEFAULT_DATA_ROOT) -> None:
    """Describe a data set, with its gaps and its dead or constant sensors."""
    from basicts_ext.data.storage.download import open_dataset
    from basicts_ext.data.storage.summary import describe_dataset

    series = open_dataset(name, data_root, download=False)
    if as_json:
        print(json.dumps(describe_dataset(series), indent=2))
    else:
        _print_summary(series)


def _print_saved_dataset(series: "Series", data_root: Path) -> None:
    print(*series.notes, f"Saved {data_root / series.name}.", sep="\n", file=sys.stderr)
    _print_summary(series)


def _print_summary(series: "Series") -> None:
    from basicts_ext.data.limits import format_truncated_list
    from basicts_ext.data.storage.summary import describe_dataset, get_dataset_kind

    summary = describe_dataset(series)
    for line in summary["invalid_readings"]:
        print(line, file=sys.stderr)
    period = f"{summary['start']} to {summary['end']}" if summary["start"] else "dates unknown"
    sensors_label = (
        f"a grid of {series.grid[0]} x {series.grid[1]}" if series.grid else format_truncated_list(series.sensors)
    )
    gaps = ", ".join(f"{gap['steps']} steps from {gap['start'] or gap['row']}" for gap in summary["longest_gaps"][:3])
    zero_meaning = "missing" if series.zero_is_missing else "real readings"
    _print_columns(
        [
            ["Data set", f"{series.name} ({get_dataset_kind(series)})"],
            ["Steps", f"{summary['steps']} of {summary['step']}, {period}"],
            ["Split", "{} training, {} validation, {} test".format(*summary["split_steps"])],
            ["Sensors", f"{summary['sensors']}: {sensors_label}"],
            ["Channels", f"{summary['channels']}: {format_truncated_list(series.channels)}"],
            *(["Covariate", _format_covariate(covariate)] for covariate in summary["covariates"]),
            *([["Holidays", format_truncated_list(summary["holidays"])]] if summary["holidays"] else []),
            ["Graph", "none; training derives one" if series.graph is None else f"{summary['edges']} edges"],
            ["Readings", f"mean {summary['mean'] or 0:.6g}, sum {summary['sum']:.12g}"],
            ["Missing", f"{summary['missing_fraction']:.2%}; zeros are {zero_meaning}"],
            ["Invalid", f"{summary['invalid_count']} readings"],
            ["Repeated", f"{summary['repeated_fraction'] or 0:.1%} of the test windows copy the week before"],
            ["Gaps", f"{summary['gaps']}; longest: {gaps}" if gaps else "none"],
            ["Dead sensors", format_truncated_list(summary["dead_sensors"]) or "none"],
            ["Constant sensors", format_truncated_list(summary["constant_sensors"]) or "none"],
        ]
    )


def _format_covariate(covariate: dict[str, Any]) -> str:
    properties = (
        "past and future" if covariate["is_future"] else "past only",
        "shared" if covariate["is_shared"] else "by sensor",
        f"{len(covariate['categories'])} categories" if covariate["categories"] else "numeric",
        f"{covariate['missing_fraction']:.2%} missing",
    )
    return f"'{covariate['name']}': {', '.join(properties)}"


def _print_columns(rows: list[list[Any]]) -> None:
    """Print aligned columns without rich, which would wrap names and parse them as markup."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
