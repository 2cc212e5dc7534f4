"""`basicts predict`, `backtest` and `update`: the commands that apply a model to a user's readings."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from basicts_ext.cli.options import ConfigsOption, JsonOption, SetOption, register_config_models, split_names
from basicts_ext.cli.process import configure_process_memory
from basicts_ext.cli.read_options import add_read_options
from basicts_ext.errors import UserError

if TYPE_CHECKING:
    from basicts_ext.forecaster import Forecaster

OptionalRunArgument = Annotated[
    Path | None, typer.Argument(help="A run directory or a model file. By default, the shipped pre-trained model.")
]
InputOption = Annotated[list[Path], typer.Option("--input", help="The readings. Can be repeated.")]
HorizonOption = Annotated[str | None, typer.Option(help="Steps to forecast, or a duration such as 1D.")]


@add_read_options
def write_forecast(
    sources: InputOption,
    output_path: Annotated[Path, typer.Option("--output", help="A .csv, .parquet or .json file.")],
    run: OptionalRunArgument = None,
    horizon: HorizonOption = None,
    quantiles: Annotated[
        str | None,
        typer.Option(help="Quantiles to add, such as 0.05,0.5,0.95. Without RUN, and for totals: 0.05,0.95."),
    ] = None,
    total: Annotated[str | None, typer.Option(metavar="PERIOD", help="Write sums over periods, such as 1D.")] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME=A,B", help="Write sums over these sensors. Can be repeated."),
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Also draw a fan chart, to a .png, .svg or .pdf file.")
    ] = None,
    plot_sensors: Annotated[
        list[str] | None, typer.Option("--plot-sensor", help="A sensor to draw. Can be repeated.")
    ] = None,
    settings: SetOption = None,
    config_paths: ConfigsOption = None,
    **reading: Any,
) -> None:
    """Forecast the steps that follow the latest readings."""
    quantiles = "0.05,0.95" if quantiles is None and (run is None or total or groups) else quantiles
    try:
        levels = [float(level) for level in quantiles.split(",")] if quantiles else []
    except ValueError as error:
        raise UserError(f"--quantiles takes fractions such as 0.05,0.5,0.95, not '{quantiles}'.") from error
    members = _parse_groups(groups) if groups else None
    _check_outside_inputs(output_path, sources)
    from basicts_ext.inference.forecast import TABLE_SUFFIXES, check_suffix

    check_suffix(output_path, TABLE_SUFFIXES)
    forecast = _load_forecaster(run, settings, config_paths).predict(sources, horizon, **reading)
    if total or members:
        note_count, forecast = len(forecast.notes), forecast.aggregate(total, members)
        print(*(f"{note}\n" for note in forecast.notes[note_count:]), sep="", end="", file=sys.stderr)
    if plot_path:
        forecast.plot(plot_sensors, plot_path)
    forecast.save(output_path, levels)
    print(f"Wrote {output_path}: {forecast.times[0]} to {forecast.times[-1]}", file=sys.stderr)


@add_read_options
def run_backtest(
    sources: InputOption,
    run: OptionalRunArgument = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The first origin. By default, the first unseen one."),
    ] = None,
    stride: Annotated[str, typer.Option(help="Steps between origins, or a duration such as 1D.")] = "1",
    horizon: HorizonOption = None,
    refit: Annotated[
        str | None, typer.Option(metavar="PERIOD", help="Update the model this often, such as 30D.")
    ] = None,
    by: Annotated[str, typer.Option(help="Print the scores by step, sensor, hour or date.")] = "step",
    output_path: Annotated[
        Path | None, typer.Option("--output", help="Export the forecasts to a .csv, .parquet or .npz file.")
    ] = None,
    report_path: Annotated[Path | None, typer.Option("--report", help="Also write an .html report.")] = None,
    settings: SetOption = None,
    config_paths: ConfigsOption = None,
    as_json: JsonOption = False,
    **reading: Any,
) -> None:
    """Forecast from rolling origins in past readings, and score the forecasts."""
    from basicts_ext.cli.tables import print_backtest
    from basicts_ext.inference.backtest import check_grouping
    from basicts_ext.utils.io import check_suffix

    check_grouping(by)
    if output_path:
        _check_outside_inputs(output_path, sources)
    if report_path:
        check_suffix(report_path, (".html", ".htm"))
    backtest = _load_forecaster(run, settings, config_paths).run_backtest(
        sources, since, stride, horizon, refit, output_path, **reading
    )
    if report_path:
        from basicts_ext.report.backtest import write_backtest_report

        write_backtest_report(backtest, report_path)
    if as_json:
        print(json.dumps(backtest.to_json(), indent=2))
    else:
        print_backtest(backtest, by)


@add_read_options
def update_model(
    sources: InputOption,
    output_path: Annotated[Path, typer.Option("--output", help="The new model, a .safetensors file.")],
    run: OptionalRunArgument = None,
    minutes: Annotated[float | None, typer.Option(help="The time budget for training.")] = None,
    settings: SetOption = None,
    config_paths: ConfigsOption = None,
    **reading: Any,
) -> None:
    """Train a model on from its present weights, on newer readings."""
    from basicts_ext.runs.model_file import MODEL_FILENAME
    from basicts_ext.utils.io import check_suffix

    check_suffix(output_path, (".safetensors",))
    if output_path.name == MODEL_FILENAME and output_path.with_name("result.json").exists():
        raise UserError(f"{output_path} is the model that its run's result describes. Choose another --output.")
    _load_forecaster(run, settings, config_paths).update(sources, minutes, **reading).save(output_path)
    print(f"Wrote {output_path}", file=sys.stderr)


def _load_forecaster(run: Path | None, settings: list[str] | None, config_paths: list[Path] | None) -> "Forecaster":
    from basicts_ext.forecaster import Forecaster
    from basicts_ext.utils.fields import parse_assignments

    configure_process_memory()
    register_config_models(config_paths)
    overrides = parse_assignments(settings or [])
    return Forecaster.load(run, True, **overrides) if run else Forecaster.from_pretrained(24, True, **overrides)


def _parse_groups(assignments: list[str]) -> dict[str, list[str]]:
    groups = {}
    for assignment in assignments:
        name, separator, sensors = assignment.partition("=")
        if not (name and separator) or name in groups:
            raise UserError(f"--group takes a new name and its sensors, such as bridge=east,west, not '{assignment}'.")
        groups[name] = split_names(sensors, "--group")
    return groups


def _check_outside_inputs(output_path: Path, sources: Sequence[Path]) -> None:
    resolved = output_path.resolve()
    if any(resolved.is_relative_to(source.resolve()) or resolved.match(str(source.resolve())) for source in sources):
        raise UserError(f"{output_path} is among the readings given by --input. Choose an --output outside them.")
