"""Writes a self-contained HTML report of finished runs."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from basicts_ext.benchmark import tables
from basicts_ext.benchmark.leaderboard import Run, build_leaderboards, find_runs, group_by_variant
from basicts_ext.config.config import Config
from basicts_ext.data.series import Series
from basicts_ext.data.windows import get_split_origins, sample_test_origins, subsample_evenly
from basicts_ext.errors import UserError
from basicts_ext.inference.backtest import score_segments
from basicts_ext.report import common_plots
from basicts_ext.report.backtest import generate_backtest_plots
from basicts_ext.report.html import build_part, write_page
from basicts_ext.report.model_plots import MODEL_PLOT_GENERATORS
from basicts_ext.report.types import Plot, PlotContext
from basicts_ext.runs import launcher, model_file
from basicts_ext.runs.directory import Result
from basicts_ext.runs.results import load_training_dataset
from basicts_ext.utils.progress import ProgressReporter

NAIVE_BASELINES = ("LastValue", "SeasonalNaive")


def write_report(directories: Sequence[Path], data_root: Path, output_path: Path, reporter: ProgressReporter) -> None:
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output must end in .html or .htm, but is '{output_path.name}'.")
    runs = find_runs(directories)
    comparisons = []
    for targets_key in dict.fromkeys(run.targets_key for run in runs):
        comparable_runs = [run for run in runs if run.targets_key == targets_key]
        with tempfile.TemporaryDirectory() as temp_directory:
            comparisons.append(_build_comparison(comparable_runs, data_root, Path(temp_directory), reporter))
    write_page(comparisons, tables.LEGEND, output_path)


def _build_comparison(runs: list[Run], data_root: Path, temp_directory: Path, reporter: ProgressReporter) -> dict:
    """Return the template variables for runs that have the same test targets. Plots use one run of each variant."""
    load_model = cache(model_file.load_model)
    series = load_training_dataset(load_model(runs[0].directory), data_root)
    requested_variants = list(group_by_variant(runs))
    runs = [*runs, *_run_missing_baselines(runs, series.name, data_root, temp_directory, reporter)]
    (leaderboard,) = build_leaderboards(runs)
    runs_by_variant = group_by_variant(runs)
    first_runs = {name: runs_by_variant[name][0] for name in leaderboard.table["model"]}
    results = {name: run.result for name, run in first_runs.items()}
    models = {name: load_model(run.directory) for name, run in first_runs.items()}

    origins = sample_test_origins(series, runs[0].result["horizon"])
    errors = {name: model.compute_errors(series, origins) for name, model in models.items()}
    sensor_maes = {name: common_plots.compute_sensor_maes(errors[name], series.sensors) for name in models}
    sections = [("All models", list(_generate_overview_plots(series, origins, results, errors, sensor_maes)))]

    peak_origin = int(origins[np.nansum(series.values[origins.numpy()], (1, 2)).argmax()])
    non_naive_variants = [
        name for name in models if name in requested_variants and results[name]["model"] not in NAIVE_BASELINES
    ]
    for name in non_naive_variants or requested_variants:
        reporter.log(f"Plotting {name}")
        sensor_indices = _select_example_sensors(series, sensor_maes[name])
        context = PlotContext(models[name], models[name].scale_series(series), origins, peak_origin, sensor_indices)
        sections.append((name, list(_generate_run_plots(first_runs[name], context))))
    return build_part(leaderboard.title, tables.format_leaderboard_rows(leaderboard), sections)


def _run_missing_baselines(
    runs: list[Run], dataset: str, data_root: Path, output_directory: Path, reporter: ProgressReporter
) -> Iterator[Run]:
    """Score the naive baselines that are not among `runs`, on the same test targets."""
    result = runs[0].result
    for name in sorted(set(NAIVE_BASELINES) - {run.result["model"] for run in runs}):
        reporter.log(f"Scoring {name} for comparison")
        cfg = Config(name, dataset, horizon=result["horizon"], use_covariates=False, test_stride=result["test_stride"])
        _, run_directory = launcher.run_training(cfg, data_root, output_directory / name, ProgressReporter(quiet=True))
        yield from find_runs([run_directory])


def _select_example_sensors(series: Series, sorted_maes: pd.Series) -> list[int]:
    """Return the distinct indices of the sensors at the 10th, 50th and 90th percentile of MAE."""
    sensors = [sorted_maes.index[int(level * len(sorted_maes))] for level in (0.1, 0.5, 0.9)]
    return [series.sensors.index(sensor) for sensor in dict.fromkeys(sensors)]


def _generate_overview_plots(
    series: Series,
    origins: Tensor,
    results: dict[str, Result],
    errors: dict[str, Tensor],
    sensor_maes: dict[str, pd.Series],
) -> Iterator[Plot]:
    time_indices = origins.numpy()[:, None] + np.arange(next(iter(results.values()))["horizon"])
    target_hours = series.timeline.get_local_times(time_indices.ravel()).hour.to_numpy().reshape(time_indices.shape)
    windows_label = f"{len(origins)} evenly spaced test windows"
    figure = common_plots.plot_error_by_step_and_hour(results, errors, target_hours)
    yield Plot("Error by step and hour", f"By hour: from {windows_label}.", figure)
    yield Plot("Error by sensor", f"From {windows_label}.", common_plots.plot_error_by_sensor(sensor_maes))


def _generate_run_plots(run: Run, context: PlotContext) -> Iterator[Plot]:
    model, scaled_series, sensor_indices = context.model, context.scaled_series, context.sensor_indices
    history = pd.DataFrame(json.loads((run.directory / "history.json").read_text()))
    if len(history):
        yield Plot("Training", f"Seed {run.result['seed']}.", common_plots.plot_training_curves(history))
    caption = "Sensors at the 10th, 50th and 90th percentile of MAE, at the start of the test split."
    yield Plot("Forecasts", caption, common_plots.plot_forecasts(model, scaled_series, sensor_indices))
    figure = common_plots.plot_fan_charts(model, scaled_series, context.example_origin, sensor_indices)
    yield Plot("Fan charts", "A test window with high readings, and its actual targets.", figure)
    origins = subsample_evenly(context.test_origins, len(context.test_origins) // 4 + 1)
    caption = f"Left: {len(origins)} test windows. Dashed lines mark perfect calibration."
    yield Plot("Calibration", caption, common_plots.plot_calibration(model, scaled_series, origins, run.result))
    series = scaled_series.series
    origins = get_split_origins(series, "test", model.horizon)[
        :: max(model.horizon, round(series.timeline.steps_per_day / 4))
    ]
    yield from generate_backtest_plots(score_segments([(model, origins)], series, origins, None, None), ("date",))
    for generate_plots in MODEL_PLOT_GENERATORS:
        yield from generate_plots(context)
