import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from basicts_ext.data.storage import store


@pytest.fixture
def run_model(run_cli, get_tiny_settings):
    def run_model(model, *arguments):
        set_options = [part for key, value in get_tiny_settings(model).items() for part in ("--set", f"{key}={value}")]
        return run_cli("run", "--model", model, "--dataset", "Synthetic", *set_options, *arguments)

    return run_model


def test_help_does_not_import_torch():
    code = (
        "import sys, basicts_ext.cli as c; c.app(['--help'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    assert "run" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("model", ["STOT", "STOTPlus", "MSSTDT", "STID", "SeasonalNaive"])
def test_eval_reproduces_run_metrics(model, run_model, run_cli):
    status, table, _ = run_model(model, "--out", "run", "--seed", 7, "--horizon", 5)
    assert status == 0 and "Synthetic (synthetic)" in table
    result = json.loads(Path("run/result.json").read_text())
    assert (result["seed"], result["horizon"], result["is_benchmark"], result["test_windows"]) == (7, 5, False, 119)
    assert list(result["metrics"]) == ["overall", *(f"horizon_{step}" for step in range(1, 6))]
    assert ("CRPS_sum" in result["metrics"]["overall"]) == ("Sums of the samples" in table) == (model == "MSSTDT")
    assert {"total", "train", "test"} <= result["seconds"].keys()
    assert {"config.json", "history.json", "tensorboard"} < {path.name for path in Path("run").iterdir()}
    for target in ("run", "run/model.safetensors"):
        assert json.loads(run_cli("eval", target, "--json")[1])["metrics"] == result["metrics"]


def test_metrics_are_in_original_units(run_model, synthetic_series):
    metrics = json.loads(run_model("LastValue", "--json")[1])["metrics"]
    values, errors = synthetic_series.values[..., 0].astype(float), []
    for origin in range(synthetic_series.bounds[1] + 12, len(values) - 11):
        last_values = np.nanmean(values[: synthetic_series.bounds[0]], 0)
        for row in values[origin - 12 : origin]:
            last_values = np.where(np.isnan(row), last_values, row)
        errors.append(abs(values[origin : origin + 12] - last_values))
    assert metrics["overall"]["MAE"] == pytest.approx(np.nanmean(errors), rel=1e-5)
    assert metrics["horizon_3"]["RMSE"] == pytest.approx(np.nanmean(np.square(errors)[:, 2]) ** 0.5, rel=1e-5)


def test_existing_run_rejects_different_settings_or_data(run_model, run_cli, synthetic_series, tmp_path):
    run_model("LastValue", "--out", "run")
    assert "already holds this run" in run_model("LastValue", "--out", "run")[2]
    store.save_dataset(replace(synthetic_series, values=synthetic_series.values * 2), tmp_path / "other")
    for options in (["--horizon", 3], ["--data", "other"]):
        status, _, message = run_model("LastValue", "--out", "run", *options)
        assert status == 2 and "Choose another --out" in message
    status, _, message = run_cli("eval", "run", "--data", "other")
    assert status == 2 and "not the data that this model was trained on" in message


def test_non_benchmark_data_with_benchmark_name_is_flagged(run_cli, synthetic_series, tmp_path):
    store.save_dataset(replace(synthetic_series, name="PEMS04", synthetic=False), tmp_path / "other")
    Path("config.py").write_text('from basicts_ext import Config\nCFG = Config("LastValue", "PEMS04")')
    assert "PEMS04 (not the benchmark)" in run_cli("run", "-c", "config.py", "--data", "other")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --model STOP --dataset Synthetic", "Did you mean 'STOT'"),
        ("run --model STOT --dataset Synthetik", "Did you mean 'Synthetic'"),
        ("run --model STOT --dataset Synthetic --set backbone=GWNe", "Did you mean 'GWNet'"),
        ("run --model STOT --dataset Synthetic --set lr", "KEY=VALUE"),
        ("run --model STOT --dataset Synthetic --set patch_len=7", "patch_len"),
        ("run --model STOT --dataset Synthetic --minutes 0", "minutes must be"),
        ("run --model STOT --dataset Synthetic --horizon 500", "shorter horizon"),
        ("run --model STID --dataset Synthetic --set encoder_from=x", "no encoder"),
        ("run -c baselines_configs/STOT/PEMS4.py", "PEMS04.py"),
        ("run --model STOT", "--dataset"),
        ("eval nowhere", "no model at"),
    ],
)
def test_invalid_arguments_print_one_error_and_create_no_run(arguments, message, run_cli):
    status, output, error = run_cli(*arguments.split())
    assert (status, output) == (2, "")
    assert message in error.splitlines()[-1]
    assert not list(Path().glob("checkpoints/*"))


def test_corrupt_model_file_is_reported(run_model, run_cli):
    run_model("STID", "--out", "run")
    path = Path("run/model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    status, _, message = run_cli("eval", "run")
    assert status == 2 and "damaged" in message


@pytest.mark.parametrize(
    ("model", "expected_12", "expected_mae_24"),
    [("LastValue", (25.287, 38.611, 0.1561), 36.261), ("SeasonalNaive", (21.883, 43.974, 0.1474), 21.884)],
)
def test_naive_models_match_reference_metrics_on_pems08(
    model, expected_12, expected_mae_24, run_cli, real_data_directory
):
    run_cli("data", "import", real_data_directory / "PEMS08/PEMS08.npz", "--name", "PEMS08", "--data", "real")
    results = [
        json.loads(
            run_cli("run", "--model", model, "--dataset", "PEMS08", "--data", "real", "--horizon", horizon, "--json")[1]
        )
        for horizon in (12, 24)
    ]
    assert [(result["test_windows"], result["is_benchmark"]) for result in results] == [(3549, True), (3537, True)]
    metrics_12, metrics_24 = (result["metrics"]["overall"] for result in results)
    assert (metrics_12["MAE"], metrics_12["RMSE"], metrics_24["MAE"]) == pytest.approx(
        (*expected_12[:2], expected_mae_24), abs=6e-4
    )
    assert metrics_12["MAPE"] == pytest.approx(expected_12[2], abs=6e-5)


def test_grid_benchmarks_report_thresholded_metrics(run_cli, synthetic_series, tmp_path):
    store.save_dataset(replace(synthetic_series, name="CHIBike"), tmp_path / "grids")
    output = run_cli("run", "--model", "LastValue", "--dataset", "CHIBike", "--data", "grids", "--json")[1]
    assert {"MAE_busy", "RMSE_busy", "MAPE_busy"} < json.loads(output)["metrics"]["overall"].keys()


def test_missing_grid_dataset_error_gives_import_instructions(run_cli):
    status, _, message = run_cli("run", "-c", "baselines_configs/MSSTDT/NYCTaxi.py")
    assert status == 2 and "PDFormer" in message and "basicts data import" in message


def test_eval_uses_stored_graph_instead_of_dataset_graph(run_model, run_cli, synthetic_series, tmp_path):
    result = json.loads(run_model("GWNet", "--out", "run", "--json")[1])
    store.save_dataset(replace(synthetic_series, graph=None), tmp_path / "other")
    assert json.loads(run_cli("eval", "run", "--data", "other", "--json")[1])["metrics"] == result["metrics"]


def test_test_stride_subsamples_windows_and_marks_result_partial(run_model):
    run_model("LastValue", "--out", "all")
    assert "23 test windows (partial: 1 in 5)" in run_model("LastValue", "--out", "part", "--set", "test_stride=5")[1]
    assert np.load("part/window_errors.npy") == pytest.approx(np.load("all/window_errors.npy")[::5], rel=1e-5)


VALID_VALUES = np.random.default_rng(0).random((400, 3)) + 1


@pytest.mark.parametrize(
    ("values", "byte_count", "graph", "message"),
    [
        (VALID_VALUES, 0, None, "empty"),
        (VALID_VALUES, 3000, None, "damaged"),
        (VALID_VALUES[:0], None, None, "empty"),
        (VALID_VALUES * np.nan, None, None, "missing"),
        (np.where(VALID_VALUES > 1.99, np.inf, VALID_VALUES), None, None, "infinite"),
        (VALID_VALUES[:2], None, None, "too few"),
        (VALID_VALUES[:60], None, None, "Use more data"),
        (VALID_VALUES.reshape(400, 3, 1, 1, 1), None, None, "shape"),
        (np.where(np.arange(400)[:, None] < 240, np.nan, VALID_VALUES), None, None, "training split is missing"),
        (VALID_VALUES, None, np.eye(2), "3 sensors"),
        (VALID_VALUES, None, np.ones((5, 5)), "3 sensors"),
    ],
)
def test_invalid_data_prints_one_error_and_exits_with_status_2(values, byte_count, graph, message, run_cli):
    np.save("values.npy", values)
    Path("values.npy").write_bytes(Path("values.npy").read_bytes()[:byte_count])
    np.save("graph.npy", np.eye(3) if graph is None else graph)
    options = "--name Own --start 2024-01-01 --freq 1h --graph graph.npy --data own"
    status, output, error = run_cli("data", "import", "values.npy", *options.split())
    if status == 0:
        status, output, error = run_cli("run", "--model", "STID", "--dataset", "Own", "--data", "own")
    assert (status, output, error.count("Error: ")) == (2, "", 1) and message in error.splitlines()[-1]
