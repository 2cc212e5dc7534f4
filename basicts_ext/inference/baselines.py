"""Compares a model with the simple baselines on the same windows."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from basicts_ext.data.reindex import slice_series
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.windows import ScaledSeries, Windows
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.base import ModelConfig
from basicts_ext.models.naive import BASELINES


def build_baseline(name: str, model: TrainedModel, scaler: MaskedScaler) -> TrainedModel:
    """Return the baseline `name` for the task of `model`, without a calibration."""
    metadata = replace(model.metadata, pretrained_on=None)
    config = ModelConfig(
        12, model.horizon, len(metadata.sensors), len(metadata.channels), model.network.config.steps_per_day
    )
    settings = model.settings | {"use_covariates": False, "precision": "float32", "norm_each_channel": True}
    network = BASELINES[name](config).to(model.device).eval()
    return TrainedModel(
        name,
        network,
        config,
        scaler,
        metadata,
        None,
        settings,
        model.device,
        torch.float32,
        model.group,
        coverage=model.coverage,
    )


def compute_baseline_errors(
    model: TrainedModel, windows: Windows, origins: Tensor, history_end: int
) -> dict[str, float | None]:
    """Return each baseline's MAE on the targets of `windows` at `origins`, scaled by the rows before `history_end`."""
    series, scaler, drop_mask = windows.source.series, MaskedScaler(), windows.source.drop_mask
    scaler.fit(series.values[:history_end])
    baselines = [build_baseline(name, model, scaler) for name in BASELINES]
    start, end = max(0, int(origins[0]) - baselines[-1].network.lookback), int(origins[-1]) + model.horizon
    drop_mask = None if drop_mask is None else drop_mask[start:end]
    source = ScaledSeries(slice_series(series, start, end), scaler, model.device, drop_mask)

    def compute_error(baseline: TrainedModel) -> float | None:
        own_windows = baseline.build_windows(source, origins - start)

        def sum_errors(batch: Tensor) -> Tensor:
            errors = (
                baseline.unscale(baseline.predict(own_windows.get_batch(batch - start)).point)
                - windows.get_targets(batch)
            ).abs()
            return torch.stack([errors.nansum(dtype=torch.float64), (errors == errors).sum()])

        total, count = torch.stack(baseline.map_batches(sum_errors, origins)).sum(0).tolist()
        return total / count if count else None

    return {baseline.name: compute_error(baseline) for baseline in baselines}


def describe_skill(error: float | None, baseline_errors: dict[str, float | None]) -> dict[str, Any]:
    """`skill` is 1 - the model's MAE / the best baseline's: above 0 if the model is better."""
    name = min(baseline_errors, key=lambda name: baseline_errors[name] or 0)
    best_error = baseline_errors[name]
    return {
        "skill": 1 - error / best_error if error is not None and best_error else None,
        "best_baseline": name,
        "baseline_MAE": baseline_errors,
    }


def format_skill(result: dict[str, Any]) -> str:
    name, skill = result["best_baseline"], result["skill"]
    if skill is None:
        return f"Skill: undefined, as {name} has no error."
    comparison = f"{abs(skill):.1%} {'below' if skill >= 0 else 'ABOVE'}"
    best_error = result["baseline_MAE"][name]
    return f"Skill {skill:.3f}: MAE is {comparison} that of the best baseline, {name} ({best_error:.5g})."
