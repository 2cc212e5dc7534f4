"""Analyses of STOT's indistinguishability score and masks (the paper's Figures 2 and 11, and Tables 5 and 7)."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.data.windows import sample_test_origins, subsample_evenly
from basicts_ext.errors import UserError
from basicts_ext.experiments.types import ExperimentInputs, ExperimentResult
from basicts_ext.models.stot.config import EncoderConfig
from basicts_ext.models.stot.mask import compute_transport_cost, make_mask, solve_sinkhorn
from basicts_ext.models.stot.score import (
    SEGMENT_LEN,
    compute_patch_scores,
    compute_step_scores,
    compute_window_scores,
    standardise_sensors,
)
from basicts_ext.runs import model_file

LOW_SIMILARITY_THRESHOLDS = (0.4, 0.45, 0.5, 0.55)
CONSISTENCY_WEIGHTS = (0.0, 0.1, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0)  # lambda in Eq. 7
SENSOR_COUNTS = (170, 207, 307, 325, 358, 883)  # of the paper's six data sets
_DEFAULT_CONFIG = EncoderConfig()
_SCORE_PARAMETERS = _DEFAULT_CONFIG.low_similarity, _DEFAULT_CONFIG.high_similarity, _DEFAULT_CONFIG.past_weight
_BATCH_SIZE, _BATCH_COUNT = 8, 200
_SCORE_BIN_LABELS = ("0", "low", "middle", "high")


def _split_values_and_mask(values: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return `values` with NaN replaced by 0, and the observed mask."""
    readings = torch.tensor(values)
    return readings.nan_to_num(), ~readings.isnan()


def select_high_score_sensors(series: Series) -> Series:
    """Keep the sensors whose mean score on the training split is above the average."""
    standardised = standardise_sensors(*_split_values_and_mask(series.values[: series.bounds[0]]))
    origins = subsample_evenly(torch.arange(len(standardised)), 2000)
    scores = compute_window_scores(standardised, origins, *_SCORE_PARAMETERS).mean(0)
    indices = np.flatnonzero(scores > scores.mean())
    if not len(indices):
        raise UserError(f"All sensors of {series.name} have the same score, so none is above the average.")
    return replace(
        series,
        values=series.values[:, indices],
        sensors=tuple(series.sensors[index] for index in indices),
        graph=None if series.graph is None else series.graph[indices][:, indices],
        grid=None,
        name=f"{series.name}-subset",
        is_benchmark=False,
    )


def compute_error_by_score(inputs: ExperimentInputs) -> ExperimentResult:
    """Tabulate MAE by score bin.

    The paper has two bins, zero and positive. Standardised sensors rarely score zero, so positive scores are split
    into terciles.
    """
    series, rows = inputs.series, []
    standardised = standardise_sensors(*_split_values_and_mask(series.values))
    for name, runs in inputs.runs_by_variant.items():
        models = [model_file.load_model(run.directory) for run in runs]
        origins = sample_test_origins(series, models[0].horizon)
        errors = torch.stack([model.compute_errors(series, origins).nanmean((1, 3)) for model in models]).mean(0)
        for threshold in LOW_SIMILARITY_THRESHOLDS:
            scores = compute_window_scores(standardised, origins, threshold, *_SCORE_PARAMETERS[1:])[errors.isfinite()]
            samples = pd.DataFrame({"score": scores.numpy(), "MAE": errors[errors.isfinite()].numpy()})
            bin_indices = np.ceil(3 * samples["score"].where(samples["score"] > 0).rank(pct=True)).fillna(0)
            for bin_index, group in samples.groupby(bin_indices):
                row = {"Model and threshold": f"{name}, {threshold:g}", "Score": _SCORE_BIN_LABELS[int(bin_index)]}
                rows.append(row | {"Share": len(group) / len(samples), "MAE": group["MAE"].mean()})
    note = "Share is the fraction of samples in the score bin. A sample is one sensor in one window."
    windows_label = f"{len(origins)} evenly spaced test windows"
    return ExperimentResult(pd.DataFrame(rows), "Score", ("MAE",), "Model and threshold", note, windows_label)


def compute_mean_jaccard(mask: Tensor) -> float:
    """Return the mean Jaccard similarity of all pairs of rows of `mask`, shape (batch, patch)."""
    return float(np.mean([(first & second).sum() / (first | second).sum() for first, second in combinations(mask, 2)]))


def sweep_consistency_weight(inputs: ExperimentInputs) -> ExperimentResult:
    series, input_len, patch_len = inputs.series, _DEFAULT_CONFIG.input_len, _DEFAULT_CONFIG.patch_len
    step_scores = compute_step_scores(*_split_values_and_mask(series.values[: series.bounds[0]]), *_SCORE_PARAMETERS)
    min_origin = min(input_len, max(SEGMENT_LEN, len(step_scores) // 2))
    rows = []
    for weight in CONSISTENCY_WEIGHTS:
        config = EncoderConfig(consistency=weight)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # use the same batches and random walks for every weight
            batches = torch.randint(min_origin, len(step_scores) + 1, (_BATCH_COUNT, _BATCH_SIZE))
            scores = torch.stack([compute_patch_scores(step_scores, batch, input_len, patch_len) for batch in batches])
            masks = torch.stack([make_mask(batch_scores, config)[..., 0] for batch_scores in scores])
        jaccard = np.mean([compute_mean_jaccard(mask) for mask in masks])
        score_ratio = float(scores[masks].mean() / scores.mean())
        rows.append({"Lambda": weight, "Consistency": jaccard, "Diversity": 1 - jaccard, "Masked score": score_ratio})
    note = (
        f"{_BATCH_COUNT} shuffled training batches of size {_BATCH_SIZE}. Consistency is the mean Jaccard similarity "
        "of the masks in a batch. Masked score is the mean score of masked patches divided by that of all patches."
    )
    return ExperimentResult(pd.DataFrame(rows), "Lambda", ("Consistency", "Masked score"), note=note)


def _measure_milliseconds(function: Callable[[], object], call_count: int) -> float:
    return 1000 * min(timeit.repeat(function, number=call_count, repeat=3)) / call_count


def _time_mask_stages(sensor_count: int) -> dict[str, float]:
    config = _DEFAULT_CONFIG
    step_count = 2 * config.input_len
    origins = torch.linspace(config.input_len, step_count, _BATCH_SIZE).long()
    values, observed_mask = _split_values_and_mask(simulate_traffic(sensor_count, step_count).values)
    score_steps = partial(compute_step_scores, values, observed_mask, *_SCORE_PARAMETERS)
    score_patches = partial(compute_patch_scores, score_steps(), origins, config.input_len, config.patch_len)
    cost = compute_transport_cost(score_patches(), config.consistency)
    return {
        "Score ms for 1000 steps": _measure_milliseconds(score_steps, 1) * 1000 / step_count,
        "Mask ms a batch": _measure_milliseconds(lambda: make_mask(score_patches(), config), 50),
        "Sinkhorn ms a batch": _measure_milliseconds(partial(solve_sinkhorn, cost, config.temperature, 3), 50),
    }


def measure_mask_time(inputs: ExperimentInputs) -> ExperimentResult:
    rows = [{"Sensors": sensor_count, **_time_mask_stages(sensor_count)} for sensor_count in SENSOR_COUNTS]
    note = "Measured on synthetic data, regardless of --dataset. The score is computed once, from at most 256 sensors."
    return ExperimentResult(pd.DataFrame(rows), "Sensors", tuple(rows[0])[1:], note=note)
