"""Analyses that compare the runs of an experiment's variants."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from basicts_ext.benchmark.leaderboard import SIGNIFICANCE_LEVEL, Run, compute_variant_p_value
from basicts_ext.evaluation.metrics import SUM_METRIC_NAMES
from basicts_ext.experiments.types import ExperimentInputs, ExperimentResult
from basicts_ext.runs.directory import format_window_count
from basicts_ext.runs.results import evaluate_run

MISSING_RATES = (0.0, 0.1, 0.2, 0.3)
_ACCURACY_METRICS = ("MAE", "RMSE", "MAPE", "CRPS")
SUM_METRICS = tuple(name for names in SUM_METRIC_NAMES.values() for name in names)
_VERDICT_NOTE = (
    "± is the standard deviation over seeds. MAE is better or worse than in {reference} only if it differs by more "
    "than twice the pooled standard deviation, with p < 0.05 on blocks of test windows."
)


def classify_difference(errors: Sequence[float], reference_errors: Sequence[float], p_value: float | None) -> str:
    """Return "better", "worse" or "inconclusive", from one error per seed. The variance needs at least two seeds."""
    if min(len(errors), len(reference_errors)) < 2 or p_value is None or p_value >= SIGNIFICANCE_LEVEL:
        return "inconclusive"
    difference = np.mean(errors) - np.mean(reference_errors)
    pooled_std = np.sqrt((np.var(errors, ddof=1) + np.var(reference_errors, ddof=1)) / 2)
    if abs(difference) <= 2 * pooled_std:
        return "inconclusive"
    return "better" if difference < 0 else "worse"


def _aggregate_over_seeds(rows: list[dict[str, float | None]]) -> dict[str, float]:
    values = pd.DataFrame(rows, dtype=float)
    return {"Seeds": len(rows), **values.mean(), **values.std().add_suffix("_std")}


def _get_metrics(run: Run, names: Sequence[str]) -> dict[str, float | None]:
    overall = run.result["metrics"]["overall"]
    return {name: overall.get(name) for name in names}  # an earlier release's run lacks the sums


def _get_maes(runs: list[Run]) -> list[float]:
    return [run.result["metrics"]["overall"]["MAE"] for run in runs]


def _compute_verdict(runs: list[Run], reference_runs: list[Run]) -> str:
    if runs is reference_runs:
        return ""
    p_value = compute_variant_p_value(runs, reference_runs)
    return classify_difference(_get_maes(runs), _get_maes(reference_runs), p_value)


def compare_accuracy(
    inputs: ExperimentInputs, group_size: int | None = None, extra_metrics: Sequence[str] = ()
) -> ExperimentResult:
    """Compare each variant with the first, or with the first of each `group_size` consecutive variants."""
    variants, rows = list(inputs.runs_by_variant.items()), []
    for index, (name, runs) in enumerate(variants):
        _, reference_runs = variants[index - index % group_size if group_size else 0]
        step_count = round(np.mean([run.result["steps"] for run in runs]))
        metrics = _aggregate_over_seeds([_get_metrics(run, (*_ACCURACY_METRICS, *extra_metrics)) for run in runs])
        verdict = _compute_verdict(runs, reference_runs)
        rows.append({"Variant": name, **metrics, "Steps": step_count, "Verdict": verdict})
    note = _VERDICT_NOTE.format(reference="the row above" if group_size else "the first row")
    return ExperimentResult(pd.DataFrame(rows), "Variant", _ACCURACY_METRICS, note=note)


def evaluate_missing_inputs(inputs: ExperimentInputs) -> ExperimentResult:
    rows = []
    overrides = {key: value for key, value in inputs.user_settings.items() if key == "test_stride"}
    for name, runs in inputs.runs_by_variant.items():
        for rate in MISSING_RATES:
            inputs.reporter.log(f"Scoring {name} with {rate:.0%} of the inputs masked")
            results = [evaluate_run(run.directory, inputs.data_root, rate, "point", overrides) for run in runs]
            metrics = [{key: result["metrics"]["overall"][key] for key in ("MAE", "CRPS")} for result in results]
            rows.append({"Model": name, "Hidden": rate, **_aggregate_over_seeds(metrics)})
    note = "Hidden is the fraction of inputs masked at random. The models are not retrained."
    windows_label = format_window_count(results[0])
    return ExperimentResult(pd.DataFrame(rows), "Hidden", ("MAE", "CRPS"), "Model", note, windows_label)


def compare_resource_usage(inputs: ExperimentInputs) -> ExperimentResult:
    def get_resource_usage(run: Run) -> dict[str, float | None]:
        result = run.result
        return {
            "Training ms a step": 1000 * result["seconds"]["train"] / max(1, result["steps"]),
            "Test ms a window": 1000 * result["seconds"]["test"] / result["test_windows"],
            "Peak MB": result["peak_memory_mb"],
            "Parameters": result["parameters"],
        }

    rows = [
        {"Model": name, **_aggregate_over_seeds([get_resource_usage(run) for run in runs])}
        for name, runs in inputs.runs_by_variant.items()
    ]
    note = (
        "Training time includes all phases and validation. Test time includes sampling and scoring. "
        "Peak MB is the memory of the whole process."
    )
    y_columns = ("Training ms a step", "Test ms a window", "Peak MB")
    return ExperimentResult(pd.DataFrame(rows), "Model", y_columns, note=note)


def summarise_anchor_search(inputs: ExperimentInputs) -> ExperimentResult:
    """Tabulate the CRPS curves that the first seed's anchor search recorded."""
    default_runs, searched_runs = inputs.runs_by_variant.values()
    search_record = searched_runs[0].result["anchor_search"]
    rows = [
        {"Scale": f"blocks of {2**scale}", "Diffusion step": step, "CRPS": crps}
        for scale, curve in enumerate(search_record["CRPS_by_scale_and_step"])
        for step, crps in enumerate(curve)
    ]
    note = (
        f"CRPS of the diffusion latents against the coarse validation data. Anchors found: {search_record['anchors']}. "
        f"Test MAE is {np.mean(_get_maes(searched_runs)):.4g} with searched anchors and "
        f"{np.mean(_get_maes(default_runs)):.4g} with the defaults: {_compute_verdict(searched_runs, default_runs)}."
    )
    return ExperimentResult(pd.DataFrame(rows), "Diffusion step", ("CRPS",), "Scale", note)
