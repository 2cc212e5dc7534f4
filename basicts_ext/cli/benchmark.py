"""`basicts bench`, `leaderboard`, `submit` and `verify`."""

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
    split_names,
)
from basicts_ext.cli.process import configure_process_memory
from basicts_ext.errors import UserError, make_unknown_name_error

_DEFAULT_OUTPUT = Path("checkpoints/bench")
_MAX_PRINTED_MISMATCHES = 10
_LAYOUTS = ("ranking", "paper")


def run_benchmark(
    models: Annotated[str, typer.Option(help="Comma-separated model names and config files.")],
    datasets: Annotated[str, typer.Option(help="Comma-separated data set names.")],
    seed_count: SeedsOption = 1,
    minutes: Annotated[float, typer.Option(help="The training time limit of each run.")] = 5,
    horizon: Annotated[
        int | None, typer.Option(help="The number of steps to forecast: 12, or a config file's own.")
    ] = None,
    settings: SetOption = None,
    worker_count: JobsOption = None,
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for the runs.")] = _DEFAULT_OUTPUT,
    data_root: DataOption = DEFAULT_DATA_ROOT,
) -> None:
    """Run models x data sets x seeds with equal time limits, and print the leaderboard."""
    from basicts_ext.benchmark.jobs import plan_jobs, run_jobs
    from basicts_ext.runs.directory import read_result
    from basicts_ext.utils.fields import parse_assignments
    from basicts_ext.utils.progress import ProgressReporter

    overrides = (
        {"minutes": minutes} | ({} if horizon is None else {"horizon": horizon}) | parse_assignments(settings or [])
    )
    if "seed" in overrides:
        raise UserError("bench runs the seeds 1 to --seeds. Leave seed out of --set.")
    model_names, dataset_names = split_names(models, "--models"), split_names(datasets, "--datasets")
    jobs = plan_jobs(model_names, dataset_names, seed_count, overrides, output_directory, data_root)
    failures = run_jobs(jobs, data_root, worker_count, ProgressReporter())
    for run_directory, error in failures.items():
        print(f"Failed: {run_directory.name}: {error}", file=sys.stderr)
    if finished_directories := [job.run_directory for job in jobs if job.run_directory not in failures]:
        is_tested = all("metrics" in read_result(directory / "result.json") for directory in finished_directories)
        print_leaderboards(finished_directories, split="test" if is_tested else "val")
    raise typer.Exit(1 if failures else 0)


def print_leaderboards(
    directories: RunDirectoriesArgument,
    output_format: Annotated[str, typer.Option("--format", help="table, markdown, csv or latex.")] = "table",
    include_published: Annotated[
        bool, typer.Option("--published", help="Add published results and their sources.")
    ] = False,
    split: Annotated[str, typer.Option(help="test, or val, which ranks untested runs too.")] = "test",
    layout: Annotated[str, typer.Option(help="ranking, or paper: one table of models by data sets.")] = "ranking",
) -> None:
    """Rank finished runs, with one leaderboard for each set of test targets."""
    from basicts_ext.benchmark import paper_table, tables
    from basicts_ext.benchmark.leaderboard import build_leaderboards, find_runs
    from basicts_ext.cli.tables import print_table

    if output_format not in ("table", *tables.FORMATTERS):
        raise make_unknown_name_error("format", output_format, ("table", *tables.FORMATTERS))
    if layout not in _LAYOUTS:
        raise make_unknown_name_error("layout", layout, _LAYOUTS)
    leaderboards = build_leaderboards(find_runs(directories, split), include_published, share_names=layout == "paper")
    if layout == "paper":
        table = paper_table.build_paper_table(leaderboards)
        if output_format != "table":
            return print(paper_table.FORMATTERS[output_format](table))
        print_table("Models by data sets", table.get_flat_header(), paper_table.format_terminal_rows(table))
        return print(table.caption.replace("in bold", "in bold after *", 1))
    if output_format != "table":
        return print(tables.FORMATTERS[output_format](leaderboards))
    for leaderboard in leaderboards:
        header, *rows = tables.format_leaderboard_rows(leaderboard)
        print_table(leaderboard.title, header, rows)
    print(tables.format_legend(leaderboards))


def write_bundle(
    directories: RunDirectoriesArgument,
    output_path: Annotated[Path, typer.Option("--output", help="The bundle to write, a .zip file.")],
) -> None:
    """Bundle runs for others to verify, and print their rows for BasicTS's results table."""
    from basicts_ext.benchmark import submission

    print(submission.write_bundle(directories, output_path), end="")
    print(f"Wrote {output_path}", file=sys.stderr)


def verify_bundle(
    bundle: Annotated[Path, typer.Argument(help="A file that `basicts submit` wrote.", show_default=False)],
    config_paths: ConfigsOption = None,
    data_root: DataOption = DEFAULT_DATA_ROOT,
) -> None:
    """Re-evaluate a bundle on local data. Exits with status 1 if any claimed value does not match."""
    from basicts_ext.benchmark import submission
    from basicts_ext.utils.progress import ProgressReporter

    configure_process_memory()
    register_config_models(config_paths, data_root)
    if mismatches := submission.verify_bundle(bundle, data_root, ProgressReporter()):
        omitted_count = len(mismatches) - _MAX_PRINTED_MISMATCHES
        footer = [f"and {omitted_count} more"] if omitted_count > 0 else []
        print("\n  ".join(["Not verified:", *mismatches[:_MAX_PRINTED_MISMATCHES], *footer]))
        raise typer.Exit(1)
    print("Verified: the models give the claimed scores on this data.")
