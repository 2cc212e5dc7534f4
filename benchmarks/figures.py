"""Draw the figures of docs/results.md from run directories.

python benchmarks/figures.py time RUN... --output docs/images/error_by_time.png
python benchmarks/figures.py fan RUN --sensors 9,153 --output docs/images/fan.png
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from basicts_ext import Forecaster
from basicts_ext.benchmark.leaderboard import find_runs
from basicts_ext.benchmark.published import get_published_results
from basicts_ext.data.storage import store
from basicts_ext.plotting.fan_chart import INTERVAL_LEVELS, draw_fan_chart

PLOTTED_RESULTS = {("STD-MAE", "STD-MAE paper"), *((model, "STOT paper") for model in ("STOT", "STAEformer", "STID"))}


def plot_error_by_time(directories: list[Path]) -> Figure:
    """Plot each run's test MAE against its training time, with the published results as horizontal lines."""
    results = [run.result for run in find_runs(directories)]
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    points = pd.DataFrame(
        {
            "model": result["model"],
            "minutes": result["seconds"]["train"] / 60,
            "MAE": result["metrics"]["overall"]["MAE"],
        }
        for result in results
    )
    for model, runs in points.sort_values("minutes").groupby("model"):
        axes.plot(runs["minutes"], runs["MAE"], marker="o", lw=1, label=model)
    all_published = get_published_results(results[0]["dataset"], results[0]["horizon"])
    for index, published in enumerate(each for each in all_published if (each.model, each.source) in PLOTTED_RESULTS):
        axes.axhline(published.MAE, color="grey", lw=0.8, ls="--")
        text = f"{published.model}, published: {published.MAE:.2f}"
        alignment = "top" if index == 0 else "bottom"
        x_position = 0.01 + 0.55 * (index == 1)
        axes.text(x_position, published.MAE, text, transform=axes.get_yaxis_transform(), va=alignment, size=8)
    axes.set(xscale="log", xlabel="Training time, all phases (minutes)", ylabel="Test MAE, averaged over the horizon")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.set_title(results[0]["dataset"], loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    return figure


def plot_fan_charts(run_directory: Path, data_root: Path, sensors: list[str]) -> Figure:
    """Plot the forecast made at 05:30 on the first Monday of the test split, with the actual readings."""
    forecaster = Forecaster.load(run_directory)
    series = store.load_dataset(forecaster.model.metadata.name, data_root)
    times = series.timeline.get_times(np.arange(len(series.values)))
    is_candidate = (times.day_of_week == 0) & (times.hour == 5) & (times.minute == 30)
    origin = next(index for index in np.flatnonzero(is_candidate) if index > series.bounds[1])
    forecast = forecaster.predict(replace(series, values=series.values[:origin]))
    readings = pd.DataFrame(series.values[..., 0], times, series.sensors)
    readings = readings.iloc[origin - 36 : origin + len(forecast.times)]
    figure = Figure(figsize=(4.5 * len(sensors), 3.4), layout="constrained")
    for axes, sensor in zip(figure.subplots(1, len(sensors), squeeze=False)[0], sensors, strict=True):
        quantiles = {level: forecast.quantile(level)[sensor] for band in INTERVAL_LEVELS for level in band}
        draw_fan_chart(axes, f"{series.name}, sensor {sensor}", readings[sensor], forecast.point[sensor], quantiles)
    figure.axes[0].legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["time", "fan"])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--sensors", default="0")
    parser.add_argument("--data", type=Path, default=Path("datasets"))
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    if arguments.kind == "time":
        figure = plot_error_by_time(arguments.runs)
    else:
        figure = plot_fan_charts(arguments.runs[0], arguments.data, arguments.sensors.split(","))
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
