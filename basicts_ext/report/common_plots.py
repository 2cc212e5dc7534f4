"""Report plots that apply to any model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.data.windows import ScaledSeries, get_split_origins
from basicts_ext.evaluation.metrics import INTERVALS, LEVELS
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.plotting.fan_chart import INTERVAL_LEVELS, draw_fan_chart
from basicts_ext.plotting.style import BLUE, DARK_GREY, ORANGE, add_legend, format_time_axis, make_panels, style_axes
from basicts_ext.runs.directory import Result

_WORST_SENSOR_COUNT = 8


def plot_training_curves(history: pd.DataFrame) -> Figure:
    figure, (loss_axes, validation_axes) = make_panels(2)
    for index, (phase, records) in enumerate(history.groupby("phase", sort=False)):
        style: dict[str, Any] = {"marker": ".", "color": f"C{index}"}
        loss_axes.plot(records["seconds"], records["loss"], label=phase, **style)
        validation_records = records.dropna(subset="val_MAE")
        validation_axes.plot(validation_records["seconds"], validation_records["val_MAE"], **style)
    style_axes(loss_axes, "Training loss", "Seconds")
    style_axes(validation_axes, "Validation MAE", "Seconds")
    add_legend(figure)
    return figure


def plot_error_by_step_and_hour(
    results: dict[str, Result], errors: dict[str, Tensor], target_hours: np.ndarray
) -> Figure:
    """Each of `errors` has shape (window, horizon, node, channel), and `target_hours` (window, horizon)."""
    figure, (step_axes, hour_axes) = make_panels(2, row_height=3.4)
    for name, result in results.items():
        steps = range(1, result["horizon"] + 1)
        step_axes.plot(steps, [result["metrics"][f"horizon_{step}"]["MAE"] for step in steps], marker=".", label=name)
        error_sums, target_counts = errors[name].nansum((2, 3)), errors[name].isfinite().sum((2, 3))
        totals = pd.DataFrame({"error": error_sums.ravel(), "count": target_counts.ravel()})
        hourly_totals = totals.groupby(target_hours.ravel()).sum()
        hour_axes.plot(hourly_totals["error"] / hourly_totals["count"], marker=".")
    step_axes.locator_params(axis="x", integer=True)
    hour_axes.set_xticks(range(0, 24, 3))
    style_axes(step_axes, "MAE by step", "Steps ahead")
    style_axes(hour_axes, "MAE by the target's hour", "Hour of the day")
    add_legend(figure)
    return figure


def compute_sensor_maes(errors: Tensor, sensors: Sequence[str]) -> pd.Series:
    """Return each sensor's MAE in ascending order, omitting sensors that have no observed target."""
    return pd.Series(errors.nanmean((0, 1, 3)).numpy(), sensors).dropna().sort_values()


def plot_error_by_sensor(sensor_maes_by_model: dict[str, pd.Series]) -> Figure:
    """Sensors are ordered by the first model's MAE."""
    figure, (all_sensors_axes, worst_sensors_axes) = make_panels(2, row_height=3.4)
    sensors = next(iter(sensor_maes_by_model.values())).index
    worst_sensors = sensors[-_WORST_SENSOR_COUNT:]
    for index, (name, maes) in enumerate(sensor_maes_by_model.items()):
        style: dict[str, Any] = {"marker": ".", "ls": "", "zorder": 10 - index}
        all_sensors_axes.plot(maes[sensors].to_numpy(), label=name, **style)
        worst_sensors_axes.plot(maes[worst_sensors].to_numpy(), range(len(worst_sensors)), ms=10, **style)
    labels = [sensor[:30] for sensor in worst_sensors]
    worst_sensors_axes.set_yticks(range(len(worst_sensors)), labels, parse_math=False)
    all_sensors_axes.locator_params(axis="x", integer=True)
    style_axes(all_sensors_axes, "MAE by sensor", "Sensors, by ascending MAE")
    style_axes(worst_sensors_axes, "Sensors with the highest MAE", "MAE")
    add_legend(figure)
    return figure


def format_sensor_title(series: Series, sensor_index: int) -> str:
    """Per-sensor plots show only the first channel, so the title names it if there are several."""
    channel_suffix = f", {series.channels[0][:20]}" if series.channels[1:] else ""
    return f"Sensor {series.sensors[sensor_index][:40]}{channel_suffix}"


def plot_forecasts(model: TrainedModel, scaled_series: ScaledSeries, sensor_indices: list[int]) -> Figure:
    """Plot the readings at the start of the test split, with the forecasts from 1 and `horizon` steps earlier."""
    series = scaled_series.series
    window_count = max(48, min(400, round(series.timeline.steps_per_day)))
    origins = get_split_origins(series, "test", model.horizon)[:window_count]
    points = model.predict_points(model.build_windows(scaled_series, origins))
    time_indices = np.arange(int(origins[0]), int(origins[-1]) + model.horizon)
    times = series.timeline.get_local_times(time_indices)
    figure, panels = make_panels(len(sensor_indices))
    for axes, sensor_index in zip(panels, sensor_indices, strict=True):
        axes.plot(times, series.values[time_indices, sensor_index, 0], color=DARK_GREY, lw=0.8, label="readings")
        for step, colour in {model.horizon: ORANGE, 1: BLUE}.items():
            target_times = times[step - 1 :][: len(origins)]
            axes.plot(target_times, points[:, step - 1, sensor_index, 0], color=colour, lw=1, label=f"{step} ahead")
        format_time_axis(axes)
        style_axes(axes, format_sensor_title(series, sensor_index))
    add_legend(figure)
    return figure


def plot_fan_charts(model: TrainedModel, scaled_series: ScaledSeries, origin: int, sensor_indices: list[int]) -> Figure:
    series, origins = scaled_series.series, torch.tensor([origin])
    prediction = model.predict(model.build_windows(scaled_series, origins).get_batch(origins))
    levels = [level for band in INTERVAL_LEVELS for level in band]
    point, quantiles = model.unscale(prediction.point)[0], model.compute_quantiles(prediction, torch.tensor(levels))[0]
    time_indices = np.arange(max(0, origin - 2 * model.horizon), origin + model.horizon)
    times = series.timeline.get_local_times(time_indices)
    target_times = times[-model.horizon :]
    figure, panels = make_panels(len(sensor_indices))
    for axes, sensor_index in zip(panels, sensor_indices, strict=True):
        readings = pd.Series(series.values[time_indices, sensor_index, 0], times)
        sensor_point = pd.Series(point[:, sensor_index, 0].numpy(), target_times)
        sensor_quantiles = {
            level: pd.Series(quantiles[:, sensor_index, 0, level_index].numpy(), target_times)
            for level_index, level in enumerate(levels)
        }
        draw_fan_chart(axes, format_sensor_title(series, sensor_index), readings, sensor_point, sensor_quantiles)
    add_legend(figure)
    return figure


def plot_calibration(model: TrainedModel, scaled_series: ScaledSeries, origins: Tensor, result: Result) -> Figure:
    """Plot a reliability diagram of the windows at `origins`, and the interval coverage by step from `result`."""
    windows = model.build_windows(scaled_series, origins)
    below_counts, target_count = torch.zeros(len(LEVELS)), 0
    for batch_origins in model.iterate_batches(origins):
        targets = windows.get_targets(batch_origins).unsqueeze(-1)
        quantiles = model.compute_quantiles(model.predict(windows.get_batch(batch_origins)), LEVELS)
        below_counts += ((targets < quantiles).float() + 0.5 * (targets == quantiles)).sum((0, 1, 2, 3))
        target_count += int(targets.isfinite().sum())
    figure, (reliability_axes, coverage_axes) = make_panels(2)
    reliability_axes.plot([0, 1], [0, 1], color="grey", lw=0.8, ls="--")
    reliability_axes.plot(LEVELS, below_counts / max(1, target_count), color=BLUE, marker=".")
    steps = range(1, model.horizon + 1)
    for percent in INTERVALS:
        coverage_axes.axhline(percent / 100, color="grey", lw=0.8, ls="--")
        coverages = [result["metrics"][f"horizon_{step}"][f"coverage_{percent}"] for step in steps]
        coverage_axes.plot(steps, coverages, color=BLUE, marker=".")
    coverage_axes.set_ylim(0, 1)
    coverage_axes.locator_params(axis="x", integer=True)
    style_axes(reliability_axes, "Fraction of targets below each quantile", "Quantile")
    style_axes(coverage_axes, "Coverage of the 50% and 90% intervals", "Steps ahead")
    return figure
