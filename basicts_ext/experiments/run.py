"""Trains an experiment's unfinished runs, analyses them, and writes the table and the plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from basicts_ext.benchmark.jobs import Job, distribute_settings, run_jobs
from basicts_ext.benchmark.leaderboard import Run, find_runs, group_by_variant
from basicts_ext.data.series import Series
from basicts_ext.data.storage import store
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.experiments.definitions import EXPERIMENTS
from basicts_ext.experiments.types import Experiment, ExperimentInputs, ExperimentResult
from basicts_ext.plotting.style import render_png
from basicts_ext.plotting.table_plot import plot_table
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import build_default_name, format_dataset_label, format_window_count
from basicts_ext.utils.io import escape_spreadsheet_formulas, write_atomically
from basicts_ext.utils.progress import ProgressReporter


@dataclass
class ExperimentRequest:
    name: str
    dataset: str
    data_root: Path
    output_directory: Path
    seed_count: int = 2
    settings: dict[str, Any] = field(default_factory=dict)
    use_stotplus: bool = False  # train STOTPlus instead of STOT (--fast)
    run_directories: Sequence[Path] = ()  # existing runs to analyse instead of training (--run)
    worker_count: int | None = None


def run_experiment(request: ExperimentRequest, reporter: ProgressReporter) -> tuple[str, ExperimentResult, Path]:
    """Return the title, the result and the path of the CSV file. The plot has the same path with the suffix .png."""
    if request.name not in EXPERIMENTS:
        raise make_unknown_name_error("experiment", request.name, EXPERIMENTS)
    experiment, data_root = EXPERIMENTS[request.name], request.data_root
    skips_training = request.run_directories or not experiment.variants
    if skips_training and (unused_keys := request.settings.keys() - {"test_stride"}):
        raise UserError(f"This command trains no model, so the setting {min(unused_keys)} would have no effect.")
    series = open_dataset(request.dataset, data_root)
    if experiment.select_subset:
        series, data_root = experiment.select_subset(series), request.output_directory / "datasets"
        store.save_dataset(series, data_root, overwrite=True)
    if request.run_directories:
        runs_by_variant = _load_existing_runs(experiment, request, series)
    else:
        runs_by_variant = _train_variants(experiment, request, series, data_root, reporter)
    result = experiment.analyse(ExperimentInputs(series, data_root, runs_by_variant, request.settings, reporter))

    data_label = format_dataset_label(series.name, series.is_benchmark, series.synthetic)
    if runs_by_variant:
        run_result = next(iter(runs_by_variant.values()))[0].result
        data_label += f", horizon {run_result['horizon']}, {result.windows_label or format_window_count(run_result)}"
    title = f"{experiment.summary}{', with STOTPlus' * request.use_stotplus}: {data_label}"
    csv_path = request.output_directory / f"{request.name}{'-fast' * request.use_stotplus}_{series.name}.csv"
    table = result.table.assign(Experiment=title)
    for column in table.select_dtypes(exclude="number"):
        table[column] = escape_spreadsheet_formulas(table[column])
    write_atomically(csv_path, table.to_csv(index=False).encode())
    figure = plot_table(result.table, result.x_column, result.y_columns, result.group_column, title)
    write_atomically(csv_path.with_suffix(".png"), render_png(figure))
    return title, result, csv_path


def _load_existing_runs(experiment: Experiment, request: ExperimentRequest, series: Series) -> dict[str, list[Run]]:
    if not experiment.accepts_existing_runs:
        supported_names = ", ".join(name for name, other in EXPERIMENTS.items() if other.accepts_existing_runs)
        raise UserError(f"{request.name} does not accept --run. These experiments do: {supported_names}.")
    runs = find_runs(request.run_directories)
    if len({run.targets_key for run in runs}) > 1 or runs[0].result["fingerprint"] != series.fingerprint:
        raise UserError(f"Every --run must have been scored on {series.name}, with the same horizon and test_stride.")
    return group_by_variant(runs)


def _train_variants(
    experiment: Experiment, request: ExperimentRequest, series: Series, data_root: Path, reporter: ProgressReporter
) -> dict[str, list[Run]]:
    """Run directories are named by a hash of the run spec, so experiments reuse each other's identical runs."""
    variants = experiment.variants
    models = ["STOTPlus" if request.use_stotplus and model == "STOT" else model for model, _ in variants.values()]
    if request.use_stotplus and "STOTPlus" not in models:
        raise UserError(f"--fast replaces STOT with STOTPlus, but {request.name} does not train STOT. Remove --fast.")
    if request.use_stotplus and any("backbone" in settings for _, settings in variants.values()):
        raise UserError(f"{request.name} varies the backbone setting, which STOTPlus does not have. Remove --fast.")
    if not models:
        return {}
    base_settings = distribute_settings(models, {"horizon": experiment.horizon} | request.settings)
    named_jobs: list[tuple[str, Job]] = []
    for seed in range(1, request.seed_count + 1):
        for (name, (_, overrides)), model, settings in zip(variants.items(), models, base_settings, strict=True):
            job = Job(model, series.name, request.output_directory, settings | overrides | {"seed": seed})
            job = replace(job, preset=experiment.preset)
            run_name = build_default_name(launcher.build_run_spec(job.build_config(), series))
            named_jobs.append((name, replace(job, run_directory=request.output_directory / "runs" / run_name)))
    failures = run_jobs([job for _, job in named_jobs], data_root, request.worker_count, reporter)
    for run_directory, error in failures.items():
        raise UserError(f"{run_directory.name} failed: {error}. Repeating the command skips the finished runs.")
    return {
        variant: [find_runs([job.run_directory])[0] for name, job in named_jobs if name == variant]
        for variant in variants
    }
