import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from basicts_ext import Config
from basicts_ext.benchmark import jobs
from basicts_ext.experiments import indistinguishability
from basicts_ext.experiments.comparisons import classify_difference, compare_accuracy
from basicts_ext.experiments.definitions import EXPERIMENTS
from basicts_ext.experiments.types import Experiment
from basicts_ext.models.stot.score import compute_step_scores, compute_window_scores
from basicts_ext.plotting.table_plot import plot_table
from basicts_ext.runs import launcher
from basicts_ext.utils.progress import ProgressReporter


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.fixture
def run_experiment(run_cli, output_directory, monkeypatch, get_tiny_settings):
    """Run `basicts experiment` with tiny models in this process, for speed. The bench tests cover subprocesses."""

    def run_in_process(job, data_root, _):
        launcher.run_training(job.build_config(), data_root, job.run_directory, ProgressReporter(quiet=True))

    def build_tiny_config(job, data_root=None):
        tiny_settings = get_tiny_settings(job.model) | {"num_steps": 2, "test_stride": 2}
        if job.preset:
            tiny_settings |= {"preset": job.preset, "patch_len": 6, "denoiser_width": 8, "sampler": "fast"}
        return Config(job.model, job.dataset, **tiny_settings | job.settings)

    monkeypatch.setattr(jobs, "_run_in_subprocess", run_in_process)
    monkeypatch.setattr(jobs.Job, "build_config", build_tiny_config)
    monkeypatch.setattr(indistinguishability, "SENSOR_COUNTS", (5, 9))
    monkeypatch.setattr(indistinguishability, "_BATCH_COUNT", 20)
    default_arguments = "--dataset", "Synthetic", "--out", output_directory, "--seeds", 1
    return lambda name, *arguments: run_cli("experiment", name, *default_arguments, *arguments)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_writes_a_table_and_a_plot(name, run_experiment, output_directory):
    status, output, error = run_experiment(name)
    assert status == 0, error
    assert "(synthetic)" in output
    (path,) = output_directory.glob(f"{name}_*.csv")
    table = pd.read_csv(path)
    numbers = table.select_dtypes("number").filter(regex=r"(?<!_std)$").drop(columns="Verdict", errors="ignore")
    assert len(table) > 1 and np.isfinite(numbers).all(axis=None)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    if "Variant" in table:
        assert list(table["Variant"]) == list(EXPERIMENTS[name].variants)
        assert "partial: 1 in 2" in output
    if name.endswith("ablation"):
        assert table["CRPS_sum"].nunique() == 6 and "coverage_90_total_sum" in table


@pytest.mark.parametrize(
    ("seed_count", "group_size", "expected"),
    [
        (2, None, ["", "better", "better", "inconclusive"]),
        (2, 2, ["", "better", "", "worse"]),
        (1, None, ["", "inconclusive", "inconclusive", "inconclusive"]),
    ],
)
def test_verdict_compares_each_variant_with_its_reference(
    seed_count, group_size, expected, run_experiment, output_directory, monkeypatch
):
    # SeasonalNaive has a much lower error than LastValue. The short horizon leaves enough blocks for the paired test.
    models = "LastValue", "SeasonalNaive", "SeasonalNaive", "LastValue"
    variants = {f"variant {index}": (model, {"test_stride": 1}) for index, model in enumerate(models)}
    analyse = partial(compare_accuracy, group_size=group_size)
    monkeypatch.setitem(EXPERIMENTS, "baselines", Experiment("Baselines", analyse, variants, horizon=3))
    status, _, error = run_experiment("baselines", "--seeds", seed_count)
    assert status == 0, error
    table = pd.read_csv(output_directory / "baselines_Synthetic.csv", keep_default_na=False)
    assert list(table["Verdict"]) == expected


def test_experiments_reuse_identical_runs(run_experiment, tmp_path):
    status, _, error = run_experiment("stot-mask", "--out", tmp_path)
    assert status == 0 and "6 runs, of which 0 are already finished" in error
    # Only the reference variant, which has the default settings, is in both experiments.
    status, _, error = run_experiment("stot-walk", "--out", tmp_path)
    assert status == 0 and "4 runs, of which 1 are already finished" in error
    assert error.count("Starting") == 3 and len(list(tmp_path.glob("runs/*/result.json"))) == 9


def test_zero_missing_rate_reproduces_the_stored_mae(run_experiment, run_cli, output_directory):
    run_cli("run", "--model", "LastValue", "--dataset", "Synthetic", "--out", "existing")
    assert run_experiment("msstdt-missing", "--run", "existing")[0] == 0
    errors = pd.read_csv(output_directory / "msstdt-missing_Synthetic.csv")["MAE"]
    assert errors[0] == pytest.approx(json.loads(Path("existing/result.json").read_text())["metrics"]["overall"]["MAE"])
    assert errors.is_monotonic_increasing and errors.is_unique
    assert "(partial: 1 in 9)" in run_experiment("msstdt-missing", "--run", "existing", "--set", "test_stride=9")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stot-masks"], "Did you mean 'stot-mask'"),
        (["stot-mask", "--run", "."], "does not accept --run"),
        (["msstdt-steps", "--fast"], "does not train STOT"),
        (["stot-backbones", "--fast"], "Remove --fast"),
        (["stot-lambda", "--minutes", "1"], "minutes would have no effect"),
        (["stot-mask", "--set", "lrr=1"], "Did you mean 'lr'"),
    ],
)
def test_invalid_arguments_are_rejected_with_the_cause(arguments, message, run_experiment):
    status, _, error = run_experiment(*arguments)
    assert status == 2 and message in error


def test_difference_within_seed_variation_is_inconclusive():
    assert classify_difference([13.0, 13.4], [13.3, 13.6], 0.001) == "inconclusive"
    assert classify_difference([13.0], [14.0], 0.001) == "inconclusive"
    assert classify_difference([13.0, 13.1], [14.0, 14.1], 0.2) == "inconclusive"
    assert classify_difference([13.0, 13.1], [14.0, 14.1], 0.001) == "better"
    assert classify_difference([14.0, 14.1], [13.0, 13.1], 0.001) == "worse"


def test_subset_contains_the_dissimilar_sensors(synthetic_series):
    values = np.repeat(synthetic_series.values[:, :1], 5, 1)
    values[:, [1, 3], 0] = np.random.default_rng(0).random((len(values), 2))
    subset = indistinguishability.select_high_score_sensors(replace(synthetic_series, values=values, is_benchmark=True))
    assert subset.sensors == (synthetic_series.sensors[1], synthetic_series.sensors[3]) and not subset.is_benchmark
    assert np.array_equal(subset.graph.toarray(), synthetic_series.graph.toarray()[np.ix_([1, 3], [1, 3])])


def test_mean_sensor_score_equals_the_step_score():
    values = torch.randn(60, 6, 1, generator=torch.Generator().manual_seed(0)).cumsum(0)
    values = (values - values.mean(0)) / values.std(0, correction=0)
    step_scores = compute_step_scores(values, torch.ones_like(values, dtype=torch.bool), 0.5, 0.9, 0.3)
    assert torch.allclose(compute_window_scores(values, torch.arange(60), 0.5, 0.9, 0.3).mean(1), step_scores)


def test_mean_jaccard_averages_all_pairs():
    masks = torch.tensor([[1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0]]).bool()
    assert indistinguishability.compute_mean_jaccard(masks) == pytest.approx((1 / 3 + 1 + 1 / 3) / 3)


def test_table_plot_uses_display_units_and_tick_labels_do_not_overlap():
    metrics = {"MAE": [13.851, 13.949], "RMSE": [23.262, 23.368], "MAPE": [0.0943, 0.0957], "CRPS": [0.0463, 0.0465]}
    table = pd.DataFrame({"Variant": ["ablation=none", "ablation=no_spatial_attention"], **metrics})
    figure = plot_table(table, "Variant", list(metrics), None, "")
    figure.draw_without_rendering()
    assert figure.axes[2].lines[0].get_xdata() == pytest.approx([9.43, 9.57])
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
