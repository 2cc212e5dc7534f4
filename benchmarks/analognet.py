"""Score AnalogNet on the five data sets that pre-training never sees, against Chronos-2's recorded errors.

    python benchmarks/analognet.py SOURCE_DIRECTORY [PART]... (see --help; by default all)

SOURCE_DIRECTORY is that of corpus.py. Its `suite/chronos2_NAME.csv` has a row for each test pair: `origin`, `sensor`
(a column of the array shaped (time, -1)), and Chronos-2's `mae` and `pinball` there. The status is 1 if a limit is
exceeded. `fitted` and `pems08` have time budgets, so run them on an idle machine.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
import torch
from corpus import SUITE, load_series
from yardstick import measure_y_seconds

from basicts_ext import Forecaster
from basicts_ext.data.holidays import get_holiday_mask
from basicts_ext.data.masking import make_drop_mask
from basicts_ext.data.reindex import drop_covariates, slice_series
from basicts_ext.data.series import Series
from basicts_ext.data.windows import get_split_origins, subsample_evenly
from basicts_ext.evaluation.metrics import LEVELS, compute_pinball_loss
from basicts_ext.inference.inputs import bind_model, clean_inputs
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.runners.hardware import keep_freed_memory

HORIZONS = dict.fromkeys(SUITE, 24) | {"PEMS08": 12, "METR-LA-part": 12}
WITH_WEATHER = "washington_bikeshare_weather"

type Figures = Iterator[tuple[str, float, float | None]]  # the name, the value and its upper limit


@cache
def load(directory: Path, name: str, with_weather: bool = False) -> Series:
    return load_series(name, SUITE[name], directory, with_weather)


def bind(model: TrainedModel, series: Series) -> tuple[TrainedModel, Series]:
    """Return the variant of `model` that a user gets in the test split, and the inputs that it gets."""
    model, series = bind_model(model.fallback or model.latest or model, series, HORIZONS[series.name])
    return model, clean_inputs(series, series.bounds[1])


def score(model: TrainedModel, series: Series, origins: torch.Tensor, drop_mask: np.ndarray | None = None) -> dict:
    model, series = bind(model, series)
    return model.score(model.build_windows(model.scale_series(series, drop_mask), origins))[0]["overall"]


def compute_ratios(model: TrainedModel, series: Series, pairs: pd.DataFrame) -> tuple[float, float]:
    """Return the model's MAE and pinball loss over Chronos-2's, on `pairs` and the raw targets."""
    values, losses = torch.from_numpy(series.values).flatten(1), {}
    model, series = bind(model, series)

    def add_batch(origins: torch.Tensor, point: torch.Tensor, _: torch.Tensor, quantiles: torch.Tensor) -> None:
        targets = values[origins.unsqueeze(1) + torch.arange(model.horizon)].view_as(point)
        errors = torch.stack([(point - targets).abs(), compute_pinball_loss(quantiles, targets, LEVELS)], -1)
        losses.update(zip(origins.tolist(), errors.mean(1).flatten(1, 2), strict=True))

    origins = torch.tensor(sorted(set(pairs["origin"])))
    model.score(model.build_windows(model.scale_series(series), origins), on_batch=add_batch)
    mae, pinball = sum(losses[origin][sensor] for origin, sensor in pairs[["origin", "sensor"]].to_numpy()).tolist()
    return mae / pairs["mae"].sum(), pinball / pairs["pinball"].sum()


def fit(series: Series) -> TrainedModel:
    """Fit for a minute on the rows before the test split. A benchmark keeps its protocol."""
    if not series.is_benchmark:
        end = series.bounds[1]
        series = replace(slice_series(series, 0, end), bounds=(int(0.8 * end), end))
    return Forecaster(horizon=HORIZONS[series.name], verbose=False).fit(series, minutes=1).model


def compare_with_chronos(directory: Path, is_fitted: bool) -> Figures:
    ratios = []
    for name in SUITE:
        with_weather = is_fitted and name == WITH_WEATHER
        series = load(directory, name, with_weather)
        model = fit(series) if is_fitted else Forecaster.from_pretrained().model
        pairs = pd.read_csv(directory / "suite" / f"chronos2_{name}{'_with_covariates' * with_weather}.csv")
        ratios.append(compute_ratios(model, series, pairs))
        for metric, ratio in zip(("MAE", "CRPS"), ratios[-1], strict=True):
            yield f"{name}, {metric} ratio", ratio, 1.02 if is_fitted else None
    for metric, values in zip(("MAE", "CRPS"), zip(*ratios, strict=True), strict=True):
        yield f"geometric mean, {metric} ratio", geometric_mean(values), 0.95 if is_fitted else 1.0


def score_pems08(directory: Path, model: TrainedModel, limits: dict[str, float]) -> Figures:
    series = load(directory, "PEMS08")
    metrics = score(model, series, get_split_origins(series, "test", 12))
    for name in ("MAE", "RMSE", "MAPE", "CRPS", "MAE_nonrepeated", "coverage_90"):
        yield f"PEMS08, {name}", metrics[name], limits.get(name)


def measure_pretrained(directory: Path) -> Figures:
    return compare_with_chronos(directory, is_fitted=False)


def measure_pretrained_pems08(directory: Path) -> Figures:
    yield from score_pems08(directory, Forecaster.from_pretrained().model, {"MAE": 12.55})


def measure_fitted(directory: Path) -> Figures:
    return compare_with_chronos(directory, is_fitted=True)


def measure_pems08(directory: Path) -> Figures:
    minutes = 600 * measure_y_seconds() / 60
    yield "budget in minutes", minutes, None
    model = Forecaster().fit(load(directory, "PEMS08"), minutes=minutes).model
    yield from score_pems08(directory, model, {"MAE": 11.95, "CRPS": 0.0392, "MAE_nonrepeated": 15.45})


def measure_holidays(directory: Path) -> Figures:
    """Forecast each holiday in the test split from its midnight, with and without the calendar."""
    model = Forecaster.from_pretrained().model
    for name in (WITH_WEATHER, "melbourne_pedestrians"):
        series = load(directory, name)
        origins = get_split_origins(series, "test", 24)
        times = series.timeline.get_local_times(origins.numpy())
        origins = origins[get_holiday_mask(series.options.holidays, times) & (times.hour == 0)]
        errors = [score(model, each, origins)["MAE"] for each in (series, drop_covariates(series))]
        yield f"{name}, MAE on {len(origins)} holidays over that without the calendar", errors[0] / errors[1], 0.85


def measure_missing(directory: Path) -> Figures:
    model, ratios = Forecaster.from_pretrained(adapt_intervals=False).model, []
    for name in SUITE:
        series = load(directory, name)
        origins = subsample_evenly(get_split_origins(series, "test", HORIZONS[name]), 300)
        drop_mask = make_drop_mask(*series.values.shape[:2], 0.3, "point")
        ratios.append(score(model, series, origins, drop_mask)["MAE"] / score(model, series, origins)["MAE"])
        yield f"{name}, MAE with 30% of inputs missing over that with all", ratios[-1], None
    yield "geometric mean", geometric_mean(ratios), 1.05


MEASUREMENTS = {
    "pretrained": measure_pretrained,
    "pretrained-pems08": measure_pretrained_pems08,
    "fitted": measure_fitted,
    "holidays": measure_holidays,
    "missing": measure_missing,
    "pems08": measure_pems08,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("parts", nargs="*", choices=MEASUREMENTS)
    arguments, has_miss = parser.parse_args(), False
    keep_freed_memory()
    for part in arguments.parts or MEASUREMENTS:
        for name, value, limit in MEASUREMENTS[part](arguments.source_directory):
            is_miss = limit is not None and not value <= limit
            verdict = "" if limit is None else f" ({'MISSES' if is_miss else 'within'} {limit})"
            print(f"{part}: {name}: {value:.4f}{verdict}", flush=True)
            has_miss |= is_miss
    sys.exit(has_miss)


if __name__ == "__main__":
    main()
