"""The model in checkpoints/. It is also the stored example of model format 1, which every release must open."""

import json
from pathlib import Path

import numpy as np
import pytest

from basicts_ext import Forecaster

SHIPPED_MODEL_PATH = Path(__file__).parents[1] / "checkpoints" / "STOTPlus_PEMS08.safetensors"


def test_shipped_model_is_small_and_forecasts_synthetic_daily_wave():
    assert SHIPPED_MODEL_PATH.stat().st_size < 5e6
    model = Forecaster.load(SHIPPED_MODEL_PATH, verbose=False)
    mean, std = (model.model.scaler.stats[key][:, 0].numpy() for key in ("mean", "std"))
    wave = mean + std * np.sin((np.arange(288 * 8 + 108)[:, None] / 288 - 0.3) * 2 * np.pi)
    point = model.predict(wave[:-12], start="2016-09-01", freq="5min").point.to_numpy()
    assert np.abs(point - wave[-12:]).mean() < np.abs(wave[-13] - wave[-12:]).mean()


def test_shipped_model_reproduces_documented_metrics(run_cli, real_data_directory):
    run_cli("data", "import", real_data_directory / "PEMS08/PEMS08.npz", "--name", "PEMS08", "--data", "real")
    result = json.loads(run_cli("eval", SHIPPED_MODEL_PATH, "--data", "real", "--json")[1])
    assert (result["is_benchmark"], result["test_windows"]) == (True, 3549)
    metrics = [result["metrics"]["overall"][name] for name in ("MAE", "RMSE", "MAPE")]
    assert metrics == pytest.approx([12.80, 21.57, 0.0834], rel=6e-4)
