"""BasicTS's own models and configs, run through `basicts run`."""

import json
from pathlib import Path

import basicts.models
import numpy as np
import pytest
import torch

from basicts_ext import Config, UserError, registry
from basicts_ext.models.adapters import basicts_defaults
from basicts_ext.models.base import ModelConfig
from basicts_ext.runs import model_file


def test_every_basicts_model_is_listed(run_cli):
    basicts_names = {path.name for path in Path(basicts.models.__path__[0]).glob("[!_]*")}
    assert basicts_names == {*basicts_defaults.MODELS, *basicts_defaults.BROKEN_MODELS}
    assert basicts_names < set(run_cli("models")[1].split())


@pytest.mark.parametrize("horizon", [12, 5])
@pytest.mark.parametrize("name", basicts_defaults.MODELS)
def test_every_working_model_trains_scores_and_loads(name, horizon, run_cli):
    arguments = f"run --model {name} --dataset Synthetic --horizon {horizon} --out run --json"
    status, output, error = run_cli(
        *arguments.split(), "--set=num_steps=3", "--set=validations=1", "--set=batch_size=4"
    )
    assert status == 0, error
    result = json.loads(output)
    assert result["test_windows"] == 124 - horizon
    assert result["steps"] == (0 if name == "HI" else 3)
    # The metrics must match the model's exported forecasts, in original units.
    output = run_cli("eval", "run", "--json", "--predictions", "predictions.npz")[1]
    arrays = np.load("predictions.npz")
    assert np.nanmean(abs(arrays["forecast"] - arrays["target"])) == pytest.approx(
        result["metrics"]["overall"]["MAE"], rel=1e-4
    )
    assert 0.6 < arrays["forecast"].mean() / np.nanmean(arrays["target"]) < 1.4
    assert json.loads(output)["metrics"] == result["metrics"]


@pytest.mark.parametrize("name", basicts_defaults.BROKEN_MODELS)
def test_broken_model_is_refused_and_fails_in_basicts(name):
    with pytest.raises(UserError, match="cannot forecast"):
        Config(name)
    architecture, config = basicts_defaults.import_classes(name)
    inputs = [torch.randn(2, 96, 3), torch.rand(2, 96, 2)][: 2 if name == "SOFTS" else 1]
    with pytest.raises((TypeError, AssertionError)):
        small_settings = {"hidden_size": 16, "intermediate_size": 16}
        assert architecture(config(input_len=96, **small_settings))(*inputs).shape == (2, 12, 3)


def test_koopa_stores_dominant_frequencies(train_tiny_model, tmp_path):
    model_file.save_model(train_tiny_model("Koopa", num_steps=1).trained, tmp_path / "model")
    network = model_file.load_model(tmp_path / "model").network
    assert 4 in network.frequencies[:2]  # the daily period is frequency 4 in a 96-hour input


def test_koopa_operator_matches_numpy_lstsq(train_tiny_model):
    runner, operators = train_tiny_model("Koopa", device="cpu", num_steps=1), []
    layer = runner.model.network.time_var_kps[0].dynamics
    states = torch.randn(8, 4, 64, generator=torch.Generator().manual_seed(0))
    states[1::2, :, 0] = 0  # after a full matrix, torch's default solver pivots on this empty column
    layer.register_forward_pre_hook(lambda _, arguments: (states, *arguments[1:]))
    layer.register_forward_hook(lambda *_: operators.append(layer.K))
    runner.trained.predict(runner.val_windows.get_batch(runner.val_windows.origins[:8]))
    expected = [np.linalg.lstsq(matrix[:-1], matrix[1:], rcond=None)[0] for matrix in states.numpy()]
    np.testing.assert_allclose(operators[0], expected, atol=1e-5)


def test_koopa_divergence_is_reported(train_tiny_model):
    with pytest.raises(UserError, match="diverged"):
        train_tiny_model("Koopa", device="cpu", lr=1e30, num_steps=6)


def test_hi_matches_reference_metrics_on_pems08(run_cli, real_data_directory):
    run_cli("data", "import", real_data_directory / "PEMS08/PEMS08.npz", "--name", "PEMS08", "--data", "real")
    output = run_cli("run", "--model", "HI", "--dataset", "PEMS08", "--data", "real", "--json")[1]
    overall = json.loads(output)["metrics"]["overall"]
    assert (overall["MAE"], overall["RMSE"], 100 * overall["MAPE"]) == pytest.approx((34.715, 50.511, 21.69), abs=6e-3)


CONFIG_TEMPLATE = """
import torch
from basicts.configs import BasicTSForecastingConfig, BasicTSModelConfig
from basicts.models.DLinear import DLinear, DLinearConfig
from basicts.runners.callback import EarlyStopping
from basicts.scaler import MinMaxScaler

class CustomModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer = torch.nn.Linear(config.steps, 6)

    def forward(self, inputs):
        return self.layer(inputs.transpose(1, 2)).transpose(1, 2)

CFG = BasicTSForecastingConfig(dataset_name="Synthetic", input_len=24, output_len=6, batch_size=200, {})
"""
DLINEAR_ARGUMENTS = "model=DLinear, model_config=DLinearConfig(num_features=5), "


@pytest.mark.parametrize(
    ("arguments", "model", "step_count"),
    [
        (DLINEAR_ARGUMENTS + "num_epochs=3, callbacks=[EarlyStopping(5)], loss='HUBER'", "DLinear", 6),
        (
            DLINEAR_ARGUMENTS
            + "num_steps=4, lr_scheduler=torch.optim.lr_scheduler.ExponentialLR, lr_scheduler_params={'gamma': 0.5}",
            "DLinear",
            4,
        ),
        (
            "model=CustomModel, model_config=BasicTSModelConfig(steps=24), num_epochs=1, scaler=MinMaxScaler",
            "CustomModel",
            2,
        ),
    ],
)
def test_native_basicts_config_runs(arguments, model, step_count, run_cli):
    Path("basicts_config.py").write_text(CONFIG_TEMPLATE.format(arguments))
    status, output, error = run_cli("run", "-c", "basicts_config.py", "--out", "run", "--json")
    assert status == 0, error
    result = json.loads(output)
    assert [result[key] for key in ("model", "steps", "lookback", "horizon", "seed")] == [model, step_count, 24, 6, 42]
    assert ("scaler=MinMaxScaler" in error) == (model == "CustomModel")
    learning_rates = [record["lr"] for record in json.loads(Path("run/history.json").read_text())]
    np.testing.assert_allclose(learning_rates, 2e-4 * (0.5 ** np.arange(1, 5) if step_count == 4 else 1))
    eval_output = run_cli("eval", "run", "--json", *["-c", "basicts_config.py"] * (model == "CustomModel"))[1]
    assert json.loads(eval_output)["metrics"] == result["metrics"]


def test_misspelt_key_in_native_config_gets_suggestion(run_cli):
    Path("basicts_config.py").write_text(CONFIG_TEMPLATE.format(DLINEAR_ARGUMENTS + "num_epoch=1"))
    status, _, error = run_cli("run", "-c", "basicts_config.py")
    assert status == 2 and "Did you mean 'num_epochs'" in error


def test_packages_add_models_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(
        "from basicts_ext.registry import *\nENTRY = ModelEntry('Plugin', LastValue, ModelConfig)"
    )
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[basicts_ext.models]\nplugin = plugin:ENTRY")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.get_entries.__wrapped__()["Plugin"].config is ModelConfig
