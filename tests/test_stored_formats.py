"""Files that release 0.1.0 wrote (format version 1) open, resume and verify. `fixtures/write_fixtures.py` made them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from basicts_ext import Config, Forecaster
from basicts_ext.config.stored import get_previous_settings

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
METRIC_NAMES = "MAE", "RMSE", "MAPE", "coverage_90", "width_90"


@pytest.fixture
def run_on_fixtures(run_cli, tmp_path):
    """Runs `basicts` in a copy of the fixtures, and returns its standard output and standard error."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)

    def run(*arguments):
        status, output, log = run_cli(*arguments, "--data", "datasets")
        assert status == 0, output + log
        return output, log

    return run


def assert_same_metrics(output, expected):
    metrics = json.loads(output)["metrics"]["overall"]
    # Training amplifies the rounding differences between processors.
    assert [metrics[name] for name in METRIC_NAMES] == pytest.approx([expected[n] for n in METRIC_NAMES], rel=2e-3)


def load_values():
    return np.concatenate([np.load(FIXTURES / f"datasets/Synthetic/{x}_data.npy") for x in ("train", "val", "test")])


@pytest.mark.parametrize(("dataset", "run"), [("Synthetic", "STID"), ("Zoned", "STOTPlus_Zoned")])
def test_dataset_keeps_its_fingerprint(run_on_fixtures, dataset, run):
    summary = json.loads(run_on_fixtures("data", "show", dataset, "--json")[0])
    assert summary["fingerprint"] == json.loads((FIXTURES / "runs" / run / "config.json").read_text())["fingerprint"]


@pytest.mark.parametrize("model", EXPECTED["forecasts"])
def test_model_gives_the_same_forecast(model):
    forecaster = Forecaster.load(FIXTURES / "runs" / model, verbose=False, device="cpu")
    forecast = forecaster.predict(load_values(), start="2024-01-01", freq="1h").to_frame([0.05, 0.95])
    for column, expected in EXPECTED["forecasts"][model].items():
        np.testing.assert_allclose(forecast[column], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("model", EXPECTED["forecasts"])
def test_finished_run_is_recognised(run_on_fixtures, model):
    output, log = run_on_fixtures(*EXPECTED["runs"][model]["arguments"])
    assert "already holds this run" in log
    assert_same_metrics(output, EXPECTED["runs"][model]["metrics"])


@pytest.mark.parametrize("model", EXPECTED["interrupted"])
def test_interrupted_run_resumes_to_the_uninterrupted_scores(run_on_fixtures, model):
    output, log = run_on_fixtures(*EXPECTED["interrupted"][model]["arguments"])
    assert "Resuming" in log
    assert_same_metrics(output, EXPECTED["interrupted"][model]["metrics"])


@pytest.mark.parametrize("model", EXPECTED["runs"])
def test_seeded_run_repeats_the_stored_scores(run_on_fixtures, model):
    previous = get_previous_settings(Config(model)).items()
    options = [f"--set={key}={json.dumps(value)}" for key, value in previous if isinstance(value, int | float)]
    output, _ = run_on_fixtures(*EXPECTED["runs"][model]["arguments"], "--out=new_run", *options)
    assert_same_metrics(output, EXPECTED["runs"][model]["metrics"])


def test_bundle_verifies(run_on_fixtures):
    assert "Verified" in run_on_fixtures("verify", "bundle.zip")[0]


def test_runs_are_ranked(run_cli):
    status, output, _ = run_cli("leaderboard", FIXTURES / "runs", "--format", "csv")
    assert status == 0
    assert all(f",{model}," in output for model in EXPECTED["forecasts"])
