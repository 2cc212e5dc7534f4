"""Measure what an analyst relies on: the intervals' coverage, totals, and skill at long horizons.

    python benchmarks/operation.py SOURCE_DIRECTORY [coverage] [skill] [--split val] [--fit]

SOURCE_DIRECTORY is that of corpus.py. It uses the shipped weights, or with `--fit` the default `fit` on the rows before
the split. The status is 1 if a figure is outside its range.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from analognet import HORIZONS
from corpus import PRETRAINING, SUITE, load_series

from basicts_ext import Forecaster
from basicts_ext.data.reindex import slice_series
from basicts_ext.data.series import Series
from basicts_ext.runners.hardware import keep_freed_memory

MAX_SERIES = 40
MAX_TOTAL_DAYS = 40
SKILL_SOURCES = {
    name: (PRETRAINING | SUITE)[name] for name in ("muenster_bikes", "helsinki_bikes", "melbourne_pedestrians")
}

type Figures = Iterator[tuple[str, float, float, float]]  # the name, the value and its range


def prepare(series: Series, horizon: int | str, arguments: argparse.Namespace) -> tuple[Forecaster, Series, int]:
    """Return the forecaster, the readings up to the split's end as a user's own data, and the split's first row."""
    start, end = series.bounds if arguments.split == "val" else (series.bounds[1], len(series.values))
    stride = -(-series.values[0].size // MAX_SERIES)
    series = slice_series(series, 0, end)
    series = replace(series, values=series.values[:, ::stride].copy(), sensors=series.sensors[::stride], grid=None)
    if not arguments.fit:
        return Forecaster.from_pretrained(horizon, verbose=False), series, start
    history = replace(slice_series(series, 0, start), bounds=(int(0.8 * start), start))
    return Forecaster(horizon=horizon, verbose=False).fit(history), series, start


def get_time(series: Series, row: int) -> pd.Timestamp:
    return series.timeline.get_times(np.array([row]))[0]


def compute_total_coverage(forecaster: Forecaster, series: Series, start: int) -> tuple[float, float]:
    """Return how often the 90% intervals of the next day's totals cover: of each sensor, and of all together."""
    day_steps, hits, network_hits = round(series.timeline.steps_per_day), [], []
    midnights = np.arange(-(-start // day_steps), len(series.values) // day_steps) * day_steps
    for origin in midnights[:: -(-len(midnights) // MAX_TOTAL_DAYS)]:
        forecast = forecaster.predict(slice_series(series, 0, origin), horizon="1D")
        if forecast.times[0] != get_time(series, origin):
            continue
        day = series.values[origin : origin + day_steps]
        truth = day.sum(0).ravel()
        totals = forecast.aggregate("1D")
        lower, upper = (totals.quantile(level).to_numpy()[0] for level in (0.05, 0.95))
        # An empty grid cell is covered trivially.
        is_scored = np.isfinite(truth + lower) & (truth > 0)
        hits += list(((lower <= truth) & (truth <= upper))[is_scored])
        members = np.flatnonzero(np.isfinite(truth + lower).reshape(day.shape[1:]).all(1))
        if len(members):
            network = forecast.aggregate("1D", {"all": [series.sensors[index] for index in members]})
            lower, upper = (network.quantile(level).to_numpy()[0] for level in (0.05, 0.95))
            truth = day[:, members].sum((0, 1))
            network_hits += list((lower <= truth) & (truth <= upper))
    return float(np.mean(hits)), float(np.mean(network_hits))


def measure_coverage(arguments: argparse.Namespace) -> Figures:
    for name, source in SUITE.items():
        forecaster, series, start = prepare(
            load_series(name, source, arguments.source_directory), HORIZONS[name], arguments
        )
        day_steps = round(series.timeline.steps_per_day)
        keywords = {"since": get_time(series, start), "stride": 12 if day_steps > 24 else 6}
        backtest = forecaster.run_backtest(series, **keywords)
        hours = series.timeline.get_local_times(np.arange(len(series.values))).hour
        levels = pd.DataFrame(series.values.reshape(len(hours), -1)).mean(axis=1).groupby(hours).mean()
        peak_hour = levels.idxmin() if name == "METR-LA-part" else levels.idxmax()  # speeds are lowest at the peak
        yield f"{name}, overall", backtest.summary["metrics"]["overall"]["coverage_90"], 0.87, 0.93
        yield f"{name}, at {peak_hour}:00", backtest.tables["hour"].loc[peak_hour, "coverage_90"], 0.84, 0.95
        sensor_coverage, network_coverage = compute_total_coverage(forecaster, series, start)
        yield f"{name}, daily totals", sensor_coverage, 0.84, 0.95
        yield f"{name}, daily totals of all sensors", network_coverage, 0, 1
        doubled = slice_series(series, 0, start + 7 * day_steps)
        doubled = replace(doubled, values=np.concatenate([doubled.values[:start], 2 * doubled.values[start:]]))
        metrics = forecaster.run_backtest(doubled, **keywords).summary["metrics"]
        yield f"{name}, in the week after all readings double", metrics["overall"]["coverage_90"], 0.8, 1


def measure_skill(arguments: argparse.Namespace) -> Figures:
    for name, source in SKILL_SOURCES.items():
        for horizon in ("1D", "7D"):
            series = load_series(name, source._replace(split="6:2:2"), arguments.source_directory)
            forecaster, series, start = prepare(series, horizon, arguments)
            summary = forecaster.run_backtest(series, get_time(series, start), "1D").summary
            yield f"{name}, {horizon}, against {summary['best_baseline']}", summary["skill"], 0, 1


MEASUREMENTS = {"coverage": measure_coverage, "skill": measure_skill}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("parts", nargs="*", choices=MEASUREMENTS)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--fit", action="store_true")
    arguments, has_miss = parser.parse_args(), False
    keep_freed_memory()
    for part in arguments.parts or MEASUREMENTS:
        for name, value, low, high in MEASUREMENTS[part](arguments):
            is_miss = not low <= value <= high
            print(f"{part}: {name}: {value:.3f}{f' (OUTSIDE {low} to {high})' * is_miss}", flush=True)
            has_miss |= is_miss
    sys.exit(has_miss)


if __name__ == "__main__":
    main()
