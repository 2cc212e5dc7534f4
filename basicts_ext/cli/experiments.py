"""`basicts experiment` and `report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from basicts_ext.cli.options import (
    DEFAULT_DATA_ROOT,
    ConfigsOption,
    DataOption,
    JobsOption,
    RunDirectoriesArgument,
    SeedsOption,
    SetOption,
    register_config_models,
)
from basicts_ext.cli.process import configure_process_memory
from basicts_ext.errors import UserError

_DEFAULT_OUTPUT = Path("checkpoints/experiments")
_MAX_PRINTED_ROWS = 60


def run_experiment(
    name: Annotated[str | None, typer.Argument(help="The experiment to run. Omit it to list them all.")] = None,
    dataset: Annotated[str | None, typer.Option(help="A name from `basicts data list`.")] = None,
    seed_count: SeedsOption = 2,
    minutes: Annotated[float | None, typer.Option(help="Each run's time limit; by default a fixed schedule.")] = None,
    use_stotplus: Annotated[bool, typer.Option("--fast", help="Train STOTPlus instead of STOT.")] = False,
    run_directories: Annotated[
        list[Path] | None, typer.Option("--run", help="Analyse finished runs instead of training.")
    ] = None,
    settings: SetOption = None,
    worker_count: JobsOption = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for runs, tables and plots.")
    ] = _DEFAULT_OUTPUT,
    config_paths: ConfigsOption = None,
    data_root: DataOption = DEFAULT_DATA_ROOT,
) -> None:
    """Run one of the papers' experiments, and write its table and its plot."""
    from basicts_ext.benchmark.tables import format_table_rows
    from basicts_ext.cli.tables import print_table
    from basicts_ext.experiments import run
    from basicts_ext.experiments.definitions import EXPERIMENTS
    from basicts_ext.utils.fields import parse_assignments
    from basicts_ext.utils.progress import ProgressReporter

    if name is None:
        descriptions = (
            (key, experiment.summary, str(len(experiment.variants))) for key, experiment in EXPERIMENTS.items()
        )
        return print_table("Experiments", ["Name", "What", "Runs a seed"], descriptions, justify="left")
    if dataset is None:
        raise UserError("--dataset is required to run an experiment.")
    if config_paths and not run_directories:
        raise UserError("-c applies only to the models of --run. Leave it out.")
    configure_process_memory()
    register_config_models(config_paths, data_root)
    overrides = parse_assignments(settings or []) | ({} if minutes is None else {"minutes": str(minutes)})
    request = run.ExperimentRequest(
        name,
        dataset,
        data_root,
        output_directory,
        seed_count,
        overrides,
        use_stotplus,
        run_directories or [],
        worker_count,
    )
    title, result, csv_path = run.run_experiment(request, ProgressReporter())
    header, *rows = format_table_rows(result.table)
    print_table(title, header, rows[:: 1 + len(rows) // _MAX_PRINTED_ROWS])
    print(result.note)
    print(f"Full table: {csv_path}\nPlot: {csv_path.with_suffix('.png')}", file=sys.stderr)


def write_report(
    directories: RunDirectoriesArgument,
    output_path: Annotated[Path, typer.Option("--output", help="The HTML file to write.")] = Path("report.html"),
    config_paths: ConfigsOption = None,
    data_root: DataOption = DEFAULT_DATA_ROOT,
) -> None:
    """Write a self-contained HTML report with the runs' metrics and plots."""
    from basicts_ext.report import page
    from basicts_ext.utils.progress import ProgressReporter

    configure_process_memory()
    register_config_models(config_paths, data_root)
    page.write_report(directories, data_root, output_path, ProgressReporter())
    print(f"Report: {output_path}")
