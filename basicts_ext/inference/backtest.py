"""Forecasts from rolling origins, and their scores by step, sensor, hour and date."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.errors import make_unknown_name_error
from basicts_ext.evaluation.metrics import LEVELS, MetricAccumulator, compute_pinball_loss
from basicts_ext.inference.baselines import compute_baseline_errors, describe_skill
from basicts_ext.inference.export import OnBatch
from basicts_ext.inference.trained_model import OnProgress, TrainedModel

GROUPINGS = ("step", "sensor", "hour", "date")
_SUM_NAMES = ("count", "error", "square", "bias", "pinball", "size", "covered")


def check_grouping(by: str) -> None:
    if by not in GROUPINGS:
        raise make_unknown_name_error("grouping", by, GROUPINGS)


@dataclass(frozen=True)
class Backtest:
    """`summary` has `metrics` as `basicts eval` reports them, the skill, and the count of `windows`."""

    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]  # for each of `GROUPINGS`

    @property
    def title(self) -> str:
        template = "Backtest of {model}: {windows} windows of {horizon} steps, from {first_origin} to {last_origin}"
        labels = [label for label in ("synthetic", "in_sample") if self.summary.get(label)]
        return template.format_map(self.summary) + "".join(f" ({label.replace('_', '-')})" for label in labels)

    def get_scores(self, by: str = "step") -> pd.DataFrame:
        check_grouping(by)
        scores = self.tables[by].copy()
        scores.attrs = {key: value for key, value in self.summary.items() if key != "metrics"}
        return scores

    def to_json(self) -> dict[str, Any]:
        tables = {
            f"by_{name}": table.astype(object).where(table.notna(), None)
            for name, table in self.tables.items()
            if name != "step"
        }
        return self.summary | {
            key: {str(label): row for label, row in table.to_dict("index").items()} for key, table in tables.items()
        }


class _GroupedSums:
    def __init__(self, series: Series) -> None:
        self.series = series
        self.by_row = torch.zeros(len(series.values), len(_SUM_NAMES), dtype=torch.float64)
        self.by_sensor = torch.zeros(len(series.sensors), len(_SUM_NAMES), dtype=torch.float64)

    def add(self, origins: Tensor, point: Tensor, targets: Tensor, quantiles: Tensor) -> None:
        errors, is_covered = point - targets, (quantiles[..., 0] <= targets) & (targets <= quantiles[..., -1])
        terms = [
            errors == errors,
            errors.abs(),
            errors.square(),
            errors,
            compute_pinball_loss(quantiles, targets, LEVELS),
            targets.abs(),
            is_covered,
        ]
        sums = torch.stack(terms, -1).nan_to_num_().sum(3)
        self.by_sensor += sums.sum((0, 1), dtype=torch.float64)
        rows = origins.unsqueeze(1) + torch.arange(point.shape[1])
        self.by_row.index_add_(0, rows.flatten(), sums.sum(2, dtype=torch.float64).flatten(0, 1))

    def build_tables(self) -> dict[str, pd.DataFrame]:
        by_row = pd.DataFrame(self.by_row.numpy(), columns=_SUM_NAMES).query("count > 0")
        times = self.series.timeline.get_local_times(by_row.index.to_numpy())
        groups = {
            "sensor": pd.DataFrame(self.by_sensor.numpy(), list(self.series.sensors), _SUM_NAMES),
            "hour": by_row.groupby(times.hour).sum(),
            "date": by_row.groupby(times.date).sum(),
        }
        return {name: _compute_scores(sums).rename_axis(name) for name, sums in groups.items()}


def _compute_scores(sums: pd.DataFrame) -> pd.DataFrame:
    means = sums.div(sums["count"], axis=0)
    scores = {
        "MAE": means["error"],
        "RMSE": means["square"] ** 0.5,
        "bias": means["bias"],
        "CRPS": sums["pinball"] / sums["size"],
    }
    return pd.DataFrame(scores | {"coverage_90": means["covered"], "count": sums["count"].astype(int)}).replace(
        np.inf, np.nan
    )


def score_segments(
    segments: Iterable[tuple[TrainedModel, Tensor]],
    series: Series,
    origins: Tensor,
    on_progress: OnProgress,
    on_batch: OnBatch | None,
) -> Backtest:
    """Score each model at its own consecutive part of `origins`."""
    accumulator, grouped, done_count = MetricAccumulator(), _GroupedSums(series), 0

    def add_batch(batch: Tensor, *outputs: Tensor) -> None:
        nonlocal done_count
        grouped.add(batch, *outputs)
        if on_batch:
            on_batch(batch, *outputs)
        done_count += len(batch)
        if on_progress:
            on_progress(done_count / len(origins))

    source = None
    for model, segment_origins in segments:
        model = model.restrict_sign(series, int(segment_origins[0]))
        if source is None or not (model.network.scales_windows and source.cache):
            source = model.scale_series(series)
        windows = model.build_windows(source, segment_origins)
        accumulator += model.accumulate_scores(windows, on_batch=add_batch)
    metrics = accumulator.compute_metrics()
    skill = describe_skill(metrics["overall"]["MAE"], compute_baseline_errors(model, windows, origins, int(origins[0])))
    times = series.timeline.get_times(origins[[0, -1]].numpy())
    summary = {
        "model": model.name,
        "horizon": model.horizon,
        "windows": len(origins),
        "first_origin": times[0].isoformat(),
        "last_origin": times[1].isoformat(),
    }
    by_step = pd.DataFrame.from_dict(metrics, orient="index", dtype=float)
    return Backtest(summary | skill | {"metrics": metrics}, {"step": by_step, **grouped.build_tables()})
