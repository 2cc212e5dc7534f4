import json
import logging
import os
import random
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import setproctitle
import torch

from basicts_ext import Forecaster, UserError, registry
from basicts_ext.data.masking import make_drop_mask
from basicts_ext.data.read import read
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.data.windows import get_split_origins

OUR_MODELS = ["STOT", "STOTPlus", "MSSTDT"]


def convert_to_frame(series, names=None):
    times = series.timeline.get_times(np.arange(len(series.values)))
    return pd.DataFrame(series.values[..., 0], times, names or list(series.sensors))


@pytest.fixture(scope="module")
def frame(synthetic_series):
    return convert_to_frame(synthetic_series, ["A12", "007", "Straße", "=1+1", "$x^$"])


@pytest.fixture(scope="module")
def fit_forecaster(get_tiny_settings):
    def fit_forecaster(model, data, options=None, **overrides):
        return Forecaster(model, verbose=False, **get_tiny_settings(model) | overrides).fit(data, **options or {})

    return fit_forecaster


@pytest.fixture(scope="module")
def fitted_forecaster(fit_forecaster, frame):
    return fit_forecaster("STOTPlus", frame)


@pytest.mark.parametrize("name", [*registry.get_entries(), "STID"])
def test_fit_save_load_predict(name, fit_forecaster, frame, tmp_path):
    forecaster = fit_forecaster(name, frame, horizon=5)
    forecaster.save(tmp_path / "city.safetensors")
    loaded = Forecaster.load(tmp_path / "city.safetensors")
    forecast = loaded.predict(frame)
    table = forecast.to_frame([0.95, 0.05, 0.5])
    pd.testing.assert_frame_equal(table, forecaster.predict(frame).to_frame([0.05, 0.5, 0.95]), check_exact=True)
    assert list(table) == ["time", "sensor", "forecast", "q0.05", "q0.5", "q0.95"]
    assert list(forecast.point.index) == list(pd.date_range(frame.index[-1], periods=6, freq="h")[1:])
    assert list(forecast.point) == list(frame)
    assert (table["q0.05"] >= 0).all() and (table.iloc[:, 3:].diff(axis=1).iloc[:, 1:] >= 0).all(axis=None)
    assert (table["q0.95"] > table["q0.05"]).all()
    has_samples = name in ("MSSTDT", "DiffSTG", "TimeGrad")
    assert forecast.samples.shape == (8, 5, 5, 1) if has_samples else forecast.samples is None
    assert loaded.update(frame.iloc[-300:]).predict(frame).point.notna().all(axis=None)


@pytest.mark.parametrize("name", [*registry.get_entries(), "STID"])
def test_predict_matches_evaluation_forecasts(name, fit_forecaster, frame, synthetic_series):
    forecaster = fit_forecaster(name, frame)
    model, origins = forecaster.model, get_split_origins(synthetic_series, "test", 12)
    prediction = model.predict(model.build_windows(model.scale_series(synthetic_series), origins).get_batch(origins))
    for index in (0, 57, len(origins) - 1):
        forecast = forecaster.predict(frame.iloc[: int(origins[index])])
        np.testing.assert_allclose(forecast.point, model.unscale(prediction.point)[index, ..., 0], rtol=1e-4, atol=1e-3)
        upper = model.compute_quantiles(prediction, torch.tensor([0.9]))[index, ..., 0, 0]
        np.testing.assert_allclose(forecast.quantile(0.9), upper, rtol=1e-4, atol=1e-3)


def test_backtest_evaluates_only_held_out_windows(fitted_forecaster, frame, synthetic_series):
    model = fitted_forecaster.model
    expected = model.score(
        model.build_windows(model.scale_series(synthetic_series), get_split_origins(synthetic_series, "test", 12))
    )[0]
    for data in (frame, frame.iloc[:, ::-1]):
        assert fitted_forecaster.backtest(data).loc["overall"].to_dict() == expected["overall"]
    assert fitted_forecaster.backtest(frame, since=frame.index[-20], stride=4).attrs["windows"] == 3
    with pytest.raises(UserError, match="nothing to score"):
        fitted_forecaster.backtest(frame.iloc[: synthetic_series.bounds[1]])


def test_forecast_is_independent_of_input_order_and_layout(fitted_forecaster, frame):
    expected = fitted_forecaster.predict(frame).point
    long_frame = frame.rename_axis("ds").melt(var_name="unique_id", value_name="y", ignore_index=False).reset_index()
    pd.testing.assert_frame_equal(fitted_forecaster.predict(frame.iloc[::-1, ::-1]).point, expected)
    pd.testing.assert_frame_equal(fitted_forecaster.predict(long_frame.sample(frac=1, random_state=0)).point, expected)
    pd.testing.assert_frame_equal(fitted_forecaster.predict(frame.to_numpy(), start=frame.index[0]).point, expected)


def test_sensor_without_inputs_gets_forecast(fitted_forecaster, frame):
    without_column, with_nan_column = (
        fitted_forecaster.predict(data).point for data in (frame.drop(columns="007"), frame.assign(**{"007": np.nan}))
    )
    pd.testing.assert_frame_equal(without_column, with_nan_column)
    assert (without_column["007"] > 0).all()


def test_interval_keeps_coverage_for_sensor_without_inputs(fit_forecaster, frame):
    model = fit_forecaster("STID", frame, num_steps=300, if_time_in_day=False).model
    series, drop_mask = read(frame), make_drop_mask(*frame.shape, 1.0, "sensor")
    windows = model.build_windows(model.scale_series(series, drop_mask), get_split_origins(series, "test", 12))
    assert model.score(windows)[0]["horizon_1"]["coverage_90"] > 0.8
    model.calibration.missing_input_scale.fill_(1)
    assert model.score(windows)[0]["horizon_1"]["coverage_90"] < 0.6


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame.assign(B7=1.0), "does not know the sensors 'B7'"),
        (lambda frame: frame.iloc[::2], "1h"),
        (lambda frame: frame.iloc[-100:], "needs the latest 168 steps"),
    ],
)
def test_incompatible_input_raises_descriptive_error(transform, message, fitted_forecaster, frame):
    with pytest.raises(UserError, match=message):
        fitted_forecaster.predict(transform(frame))


@pytest.mark.parametrize("name", [*OUR_MODELS, "STID"])
def test_metrics_scale_with_the_data(name, fit_forecaster, frame):
    counts = frame.round()
    metrics, scaled_metrics = (
        fit_forecaster(name, data).backtest(data).loc["overall"] for data in (counts, 100 * counts)
    )
    factors = [100 if key.startswith(("MAE", "RMSE", "width")) else 1 for key in metrics.index]
    np.testing.assert_allclose(scaled_metrics, metrics * factors, rtol=2e-3)


EDGE_CASES = {
    "one sensor": lambda frame: frame[["A12"]],
    "constant, late-starting and all-missing sensors": lambda frame: frame.assign(
        A12=7.0, Straße=frame["Straße"].iloc[560:], missing=np.nan
    ),
    "all constant": lambda frame: frame * 0 + 3,
    "negative": lambda frame: frame - 1000,
    "daily": lambda frame: frame.iloc[:200].set_axis(pd.date_range("2024-01-01", periods=200, freq="D")),
    "weekly": lambda frame: frame.iloc[:200].set_axis(pd.date_range("2024-01-01", periods=200, freq="7D")),
    "under a day": lambda frame: frame.iloc[:200].set_axis(pd.date_range("2024-01-01", periods=200, freq="7min")),
}


@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.parametrize("name", OUR_MODELS)
def test_edge_case_data_gives_bounded_forecast(name, case, fit_forecaster, frame):
    data = EDGE_CASES[case](frame)
    forecast = fit_forecaster(name, data, horizon=3, num_steps=3).predict(data)
    low, high = data.min(axis=None), data.max(axis=None)
    margin = max(high - low, 1)
    has_readings = data.notna().any()
    assert (((forecast.point > low - margin) & (forecast.point < high + margin)).all() == has_readings).all()
    assert (np.isfinite(forecast.quantile(0.95)).all() == has_readings).all()


@pytest.mark.parametrize("name", OUR_MODELS)
def test_single_step_horizon_has_intervals(name, fit_forecaster, frame):
    forecast = fit_forecaster(name, frame, horizon=1, num_steps=2).predict(frame)
    assert forecast.point.shape == (1, 5) and (forecast.quantile(0.9) > forecast.quantile(0.1)).all(axis=None)


@pytest.mark.parametrize("name", [*registry.get_entries(), "STID"])
def test_two_channel_grid_keeps_channels_separate(name, fit_forecaster):
    grid = np.random.default_rng(0).poisson([1, 100], (200, 2, 3, 2))
    times = {"start": "2024-01-01", "freq": "30min"}
    forecast = fit_forecaster(name, grid, times, horizon=3, num_steps=2).predict(grid, start="2024-01-01")
    means = forecast.to_frame().groupby("channel")["forecast"].mean()
    assert forecast.point.shape == (3, 12) and means["0"] < 5 and 70 < means["1"] < 130


def test_update_adapts_to_shift_and_keeps_encoder_frozen(fit_forecaster, frame):
    forecaster = fit_forecaster("STOTPlus", frame, num_steps=400)
    shifted_frame = frame.set_axis(frame.index + pd.Timedelta(days=28, hours=6))  # shifts the daily profile
    since, encoder_state = shifted_frame.index[-80], dict(forecaster.model.network.autoencoder.state_dict())
    initial_mae = forecaster.backtest(shifted_frame, since).loc["overall", "MAE"]
    assert (
        forecaster.update(shifted_frame.iloc[:-80]).backtest(shifted_frame, since).loc["overall", "MAE"]
        < 0.9 * initial_mae
    )
    torch.testing.assert_close(dict(forecaster.model.network.autoencoder.state_dict()), encoder_state, rtol=0, atol=0)
    assert forecaster.backtest(shifted_frame).attrs["windows"] == 80 - 23


def test_forecaster_leaves_no_global_state_files_or_output(fit_forecaster, frame, tmp_path, monkeypatch, capfd):
    def get_global_state():
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", [])}
        rng_states = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()
        torch_flags = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.get_num_threads()
        return handlers, rng_states, torch_flags, dict(os.environ), setproctitle.getproctitle()

    fit_forecaster("STID", frame)  # the first optimiser triggers torch's lazy imports
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected = get_global_state()
    for name in OUR_MODELS:
        fit_forecaster(name, frame, precision="bfloat16").update(frame).predict(frame).plot("A12")
    assert get_global_state() == expected
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_predict_command_writes_every_format_and_keeps_sensor_ids_as_strings(fitted_forecaster, frame, run_cli):
    fitted_forecaster.save("model.safetensors")
    frame.to_csv("recent.csv", index_label="time")
    expected = fitted_forecaster.predict(frame).to_frame([0.05, 0.95])
    for name, load in (("f.csv", pd.read_csv), ("f.parquet", pd.read_parquet), ("f.json", pd.read_json)):
        arguments = f"predict model.safetensors --input recent.csv --output {name} --quantiles 0.05,0.95 --plot f.png"
        assert run_cli(*arguments.split())[0] == 0
        table = load(name)
        np.testing.assert_allclose(table.iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-5, atol=1e-4)
        assert list(pd.to_datetime(table["time"])) == list(expected["time"])
        assert list(table["sensor"][:4]) == ["A12", "007", "Straße", "'=1+1" if name == "f.csv" else "=1+1"]
    assert Path("f.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output recent.csv", "among the readings"),
        ("--output f.txt", ".parquet"),
        ("--output f.csv --quantiles 5,95", "fraction"),
        ("--output f.csv --plot f.png --plot-sensor A13", "Did you mean 'A12'"),
        ("--output f.csv --set width=3", "cannot change after training"),
    ],
)
def test_invalid_predict_options_modify_no_files(arguments, message, fitted_forecaster, frame, run_cli):
    fitted_forecaster.save("model.safetensors")
    frame.to_csv("recent.csv", index_label="time")
    status, _, error = run_cli("predict", "model.safetensors", "--input", "recent.csv", *arguments.split())
    assert status == 2 and message in error
    assert len(pd.read_csv("recent.csv")) == len(frame) and not list(Path().glob("f.*"))


def test_eval_overrides_sampling_settings(run_cli, get_tiny_settings):
    set_options = [f"--set={key}={value}" for key, value in get_tiny_settings("MSSTDT").items()]
    run_cli(
        "run", "--model", "MSSTDT", "--dataset", "Synthetic", "--out", "run", "--set=diffusion_steps=10", *set_options
    )
    variants = ["", "--set samples=20", "--set sampling_steps=2", "--set sampler=ddpm", "--missing 0.5 --pattern block"]
    results = [json.loads(run_cli("eval", "run", "--json", *options.split())[1]) for options in variants]
    assert results[1]["samples"] == 20 and results[4]["missing"] == {"rate": 0.5, "pattern": "block"}
    assert len({result["metrics"]["overall"]["CRPS"] for result in results}) == 5
    assert all(0.8 < result["metrics"]["overall"]["coverage_90"] < 0.97 for result in results[:4])


@pytest.fixture
def write_counts_csv(request, run_cli, monkeypatch):
    """Writes counts.csv to the working directory, and limits each training phase to 3 steps."""
    if request.param == "synthetic":
        convert_to_frame(simulate_traffic(3, 24 * 30, step="1h"), ["north", "south", "east"]).to_csv(
            "counts.csv", index_label="time"
        )
    else:
        shutil.copy(request.getfixturevalue("real_data_directory") / "exports/muenster_bikes_2023-03.csv", "counts.csv")
    monkeypatch.delenv("BASICTS_DATA")
    monkeypatch.setattr(
        "basicts_ext.training.budget.Budget.progress", property(lambda self: min(1, self.step_count / 3))
    )
    monkeypatch.setattr("basicts_ext.runners.ensemble.MAX_MEMBERS", 2)


@pytest.mark.parametrize(
    ("page", "write_counts_csv"),
    [("README.md", "synthetic"), ("README.md", "Münster"), ("docs/forecasting.md", "synthetic")],
    indirect=["write_counts_csv"],
)
def test_documentation_examples_run(page, write_counts_csv, run_cli):
    text = (Path(__file__).parents[1] / page).read_text()
    commands = re.findall(r"^basicts .*(?:counts.csv|City).*", text, re.MULTILINE)
    for line in commands:
        assert run_cli(*shlex.split(line, comments=True)[1:])[0] == 0
    assert len(pd.read_csv("forecast.csv").dropna(subset=["q0.05", "q0.95"])) == 3 * 24
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    assert namespace["forecast"].quantile(0.9).shape[1] == 3
