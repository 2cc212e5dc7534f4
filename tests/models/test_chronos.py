"""The Chronos-2 baseline. A stub records what the library gets; tests with `tiny_chronos` need the extra."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from basicts_ext import Config, Forecaster, UserError
from basicts_ext.config.validation import resolve_config
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.models import chronos
from basicts_ext.runs import model_file

TIMES = pd.date_range("2024-12-01", periods=24 * 23, freq="h", name="time")  # ends on 23 December


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).poisson([50, 500], (len(TIMES), 2)).astype(float), TIMES, ["a", "b"])


@pytest.fixture
def covariate_frame(frame):
    """Its last 4 rows have covariates and no readings."""
    frame.iloc[-4:] = np.nan
    rows = np.arange(len(frame), dtype=float)
    return frame.assign(rain=rows, incidents=-rows, sky=np.where(rows % 2, "wet", "dry"))


COVARIATE_OPTIONS = {"covariates": ["rain", "sky"], "past_covariates": ["incidents"], "holidays": "US"}


@pytest.fixture
def recorded_inputs(monkeypatch):
    """Replaces Chronos-2 by a stub whose quantile at each level is the last reading + the step + 20 x the level."""
    recorded = []

    def predict_quantiles(inputs, horizon, levels, batch_size):
        recorded[:] = inputs
        offsets = torch.arange(horizon).view(1, -1, 1) + 20 * torch.tensor(levels)
        return [float(np.nan_to_num(each["target"][-1])) + offsets for each in inputs], None

    pipeline = SimpleNamespace(predict_quantiles=predict_quantiles, model=torch.nn.Linear(9, 1))
    monkeypatch.setattr(chronos, "load_pipeline", lambda device: pipeline)
    return recorded


def fit_chronos(data, options=None, **settings):
    return Forecaster("Chronos2", verbose=False, clean=False, **settings).fit(data, **options or {})


def test_context_is_raw_with_gaps_and_quantiles_are_unchanged(recorded_inputs, frame):
    frame.iloc[-9:-5, 0] = np.nan
    forecast = fit_chronos(frame, horizon=3, input_len=100).predict(frame)
    np.testing.assert_array_equal([each["target"] for each in recorded_inputs], frame.iloc[-100:].T)
    last_readings = frame.iloc[-1].to_numpy() + np.arange(3)[:, None]
    np.testing.assert_allclose(forecast.point, last_readings + 10, rtol=1e-6)
    np.testing.assert_allclose(forecast.quantile(0.95), last_readings + 19, rtol=1e-6)


def test_covariates_and_holidays_are_aligned_with_origin(recorded_inputs, covariate_frame):
    fit_chronos(covariate_frame, COVARIATE_OPTIONS, horizon=30, input_len=10).predict(covariate_frame)
    past, future, origin = *map(recorded_inputs[0].get, ["past_covariates", "future_covariates"]), len(TIMES) - 4
    np.testing.assert_array_equal(past["rain"], np.arange(origin - 10, origin))
    np.testing.assert_array_equal(past["incidents"], -past["rain"])
    np.testing.assert_array_equal(future["rain"], [*range(origin, origin + 4), *[np.nan] * 26])
    assert list(future["sky"][:5]) == ["dry", "wet", "dry", "wet", None]
    assert "incidents" not in future and list(future["<holiday>"]) == [0] * 28 + [1] * 2


@pytest.mark.parametrize(
    ("step", "settings", "expected"), [("5min", {}, 4032), ("1h", {}, 2048), ("1h", {"input_len": 12}, 12)]
)
def test_default_context_depends_on_step(step, settings, expected):
    series = simulate_traffic(sensors=2, steps=300, step=step)
    assert resolve_config(Config("Chronos2", **settings), series).model_config.input_len == expected


def test_context_beyond_limit_is_refused(synthetic_series):
    with pytest.raises(UserError, match="at most 8192, not 9000"):
        resolve_config(Config("Chronos2", input_len=9000), synthetic_series)


def test_run_does_not_train_and_stores_no_weights(recorded_inputs, run_cli, tmp_path):
    status, output, _ = run_cli("run", "--model=Chronos2", "--dataset=Synthetic", "--out=run", "--json")
    result = json.loads(output)
    assert (status, result["steps"], result["parameters"], result["lookback"]) == (0, 0, 10, 2048)
    assert result["pretrained_on"] == ["the training data of amazon/chronos-2"]
    header, tensors = model_file.read_tensor_file(tmp_path / "run" / "model.safetensors")
    assert header["model_config"]["revision"] == chronos.REVISION
    assert not any(name.startswith("network/") for name in tensors)
    assert json.loads(run_cli("eval", "run", "--json")[1])["metrics"] == result["metrics"]
    assert "Chronos2 [pre-trained]" in run_cli("leaderboard", "run", "--format=csv")[1]


@pytest.mark.parametrize("change", [{"repository": "someone/else"}, {"revision": "refs/pr/1"}])
def test_model_file_cannot_choose_weights(change, recorded_inputs, frame, tmp_path):
    forecaster = fit_chronos(frame)
    forecaster.model.model_config.update(change)
    forecaster.save(tmp_path / "model")
    with pytest.raises(UserError, match="loads only repository=amazon/chronos-2"):
        Forecaster.load(tmp_path / "model")


def test_absent_extra_gives_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    status, _, message = run_cli("run", "--model=Chronos2", "--dataset=Synthetic")
    assert status == 2 and "pip install" in message and "chronos-forecasting" in message


def test_failed_download_names_cache(monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=fail_download))
    with pytest.raises(UserError, match=r"HF_HOME.*no route"):
        chronos.download_weights()


def test_forecast_equals_library_forecast(tiny_chronos, frame):
    frame.iloc[-20:-5, 1] = np.nan
    forecast = fit_chronos(frame, horizon=20).predict(frame)
    pipeline = chronos.load_pipeline(torch.device("cpu"))
    for sensor in frame:
        expected = pipeline.predict_quantiles([torch.tensor(frame[sensor].to_numpy())], 20, [0.5])[1][0][0]
        np.testing.assert_allclose(forecast.point[sensor], expected, rtol=1e-5)


def test_library_reads_future_covariates_and_accepts_absent_ones(tiny_chronos, covariate_frame):
    forecaster = fit_chronos(covariate_frame, COVARIATE_OPTIONS, horizon=6)
    expected = forecaster.predict(covariate_frame).point
    covariate_frame.loc[TIMES[-4] :, "incidents"] = 1e6
    pd.testing.assert_frame_equal(forecaster.predict(covariate_frame).point, expected, check_exact=True)
    covariate_frame.loc[TIMES[-4] :, "rain"] = 1e6
    assert not forecaster.predict(covariate_frame).point.equals(expected)
    assert forecaster.predict(covariate_frame[["a", "b"]]).point.notna().all(axis=None)
