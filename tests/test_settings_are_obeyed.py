"""Every setting and hook is either obeyed or refused."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from basicts.configs import BasicTSForecastingConfig, BasicTSModelConfig
from basicts.models.DLinear import DLinear, DLinearConfig
from basicts.runners.callback import SelectiveLearning
from torch.optim.lr_scheduler import StepLR

from basicts_ext import Config, Forecaster, ModelEntry, UserError, register, register_backbone
from basicts_ext.config.config import apply_preset, get_settings
from basicts_ext.config.from_basicts import convert_basicts_config
from basicts_ext.config.validation import resolve_config, validate_config
from basicts_ext.models.base import ModelConfig
from basicts_ext.models.naive import LastValue
from basicts_ext.runners import base
from basicts_ext.runs import launcher, model_file


@pytest.mark.parametrize("batch_size", [1, 2, 4, 6, 8])
def test_masked_window_fraction_is_exact_at_any_batch_size(batch_size, train_tiny_model, monkeypatch):
    counts = []
    monkeypatch.setattr(base, "mask_inputs", lambda _, count: counts.append(count))
    train_tiny_model("STID", hide_share=0.125, batch_size=batch_size, num_steps=16)
    assert sum(counts) == 0.125 * 16 * batch_size


class StepRecorder(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.scale, self.training_calls = torch.nn.Parameter(torch.ones(())), []

    def forward(self, inputs, step, epoch):
        if self.training:
            self.training_calls.append((step, epoch))
        return self.scale * inputs


def test_model_receives_step_and_epoch(train_tiny_model):
    entry = ModelEntry("StepRecorder", StepRecorder, BasicTSModelConfig)
    runner = train_tiny_model(Config(entry, num_steps=3, batch_size=200, validations=1))
    assert runner.model.network.training_calls[-3:] == [(1, 1), (2, 1), (3, 2)]


def compute_cubic_loss(prediction, targets):
    return (prediction - targets).abs().pow(3).mean()


def test_update_restores_the_stored_optimizer_and_asks_for_a_custom_loss(synthetic_series, tmp_path, monkeypatch):
    settings = {"optimizer": torch.optim.RMSprop, "optimizer_params": {"alpha": 0.5}, "loss": compute_cubic_loss}
    settings |= {"lr_scheduler": StepLR, "lr_scheduler_params": {"step_size": 2}, "num_steps": 4, "validations": 1}
    Forecaster("STID", verbose=False, **settings).fit(synthetic_series).save(tmp_path / "model")
    with pytest.raises(UserError, match=r"loss=compute_cubic_loss.*Forecaster.load\(path, loss="):
        Forecaster.load(tmp_path / "model").update(synthetic_series)
    runners, train_model = [], launcher.train_model
    monkeypatch.setattr(launcher, "train_model", lambda *a: (runners.append(train_model(*a)), runners[-1])[1])
    Forecaster.load(tmp_path / "model", verbose=False, loss=compute_cubic_loss).update(synthetic_series)
    (runner,) = runners
    assert (type(runner.optimizer), runner.optimizer.defaults["alpha"]) == (torch.optim.RMSprop, 0.5)
    assert (runner.loss, runner.lr_scheduler.step_size) == (compute_cubic_loss, 2)


def test_update_refuses_an_unknown_stored_setting(synthetic_series):
    forecaster = Forecaster("LastValue", verbose=False).fit(synthetic_series)
    forecaster._config, forecaster.model.settings["from_a_later_release"] = None, 1
    with pytest.raises(UserError, match="from_a_later_release"):
        forecaster.update(synthetic_series)


def test_every_spelling_of_the_horizon_is_obeyed(synthetic_series):
    by_alias, by_model_config, contradictory = Config("STOT"), Config("STOT"), Config("STOT", horizon=6)
    by_alias.horizon = by_model_config.model_config.output_len = contradictory.model_config.output_len = 24
    for cfg in (by_alias, by_model_config):
        resolved = resolve_config(cfg, synthetic_series)
        assert resolved.horizon == resolved.output_len == resolved.model_config.output_len == 24
    with pytest.raises(UserError, match="contradicts"):
        validate_config(contradictory)


def test_assigning_a_length_clears_only_the_default_of_the_other():
    cfg = Config("STOT")
    cfg.num_steps = 10**6
    assert cfg.num_epochs is None
    cfg.num_epochs = 40
    assert (cfg.num_steps, cfg.num_epochs) == (10**6, 40)


def test_optimizer_params_reach_adamw_under_muon(train_tiny_model):
    runner = train_tiny_model("STID", optimizer_params={"betas": (0.5, 0.6), "lr": 0.25})
    assert [runner.optimizer.param_groups[0][key] for key in ("betas", "initial_lr")] == [(0.5, 0.6), 0.25]
    with pytest.raises(UserError, match="momentun"):
        train_tiny_model("STID", optimizer_params={"momentun": 0.9})


def make_basicts_config(**fields):
    lengths = {"input_len": 24, "output_len": 6, "num_steps": 2}
    return BasicTSForecastingConfig(
        model=DLinear, model_config=DLinearConfig(num_features=5), dataset_name="Synthetic", **lengths | fields
    )


def test_save_results_writes_the_scored_predictions(data_root, tmp_path):
    cfg = convert_basicts_config(make_basicts_config(save_results=True))
    result, run_directory = launcher.run_training(cfg, data_root, tmp_path / "run")
    arrays = np.load(run_directory / "predictions.npz")
    error = np.nanmean(abs(arrays["forecast"] - arrays["target"]))
    assert error == pytest.approx(result["metrics"]["overall"]["MAE"], rel=1e-5)


def test_ignored_fields_of_a_basicts_config_are_listed():
    assert convert_basicts_config(make_basicts_config()).notes == []
    (note,) = convert_basicts_config(make_basicts_config(compile_model=True, train_data_shuffle=False)).notes
    assert "compile_model=True" in note and "train_data_shuffle=False" in note


@pytest.mark.parametrize("model", ["STOT", "MSSTDT", "GWNet"])
def test_default_preset_undoes_the_paper_preset(model):
    cfg = Config(model, preset="paper", num_steps=7)
    apply_preset(cfg, "default")
    assert get_settings(cfg) == get_settings(Config(model, num_steps=7))


def test_a_model_name_cannot_stand_for_another_model():
    for name in ("STOT", "STID"):
        with pytest.raises(UserError, match="built-in"):
            register(ModelEntry(name, LastValue, ModelConfig))
    with pytest.raises(UserError, match="built-in"):
        register_backbone("GWNet", torch.nn.Identity)
    with pytest.raises(UserError, match="Choose the model LSTM"):
        Config("GWNet", backbone="LSTM")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("STID", {"pretrain_steps": 5}),
        ("MSSTDT", {"loss": "MSE"}),
        ("STID", {"loss": compute_cubic_loss, "relative_weight": 0.5}),
        ("STID", {"optimizer": "Adam", "muon_lr": 0.1}),
        ("STID", {"lr_scheduler_params": {"gamma": 0.5}}),
    ],
)
def test_a_setting_without_effect_is_refused(model, settings):
    with pytest.raises(UserError, match=f"{list(settings)[-1]}=.* would have no effect"):
        validate_config(Config(model, **settings))


def test_encoder_leak_is_found_in_reordered_sensors_and_its_file_is_hashed(
    train_tiny_model, make_tiny_config, synthetic_series, tmp_path
):
    path = tmp_path / "encoder.safetensors"
    model_file.save_model(train_tiny_model("STOT").trained, path)
    series = synthetic_series
    reordered = replace(series, values=series.values[:, ::-1].copy(), sensors=series.sensors[::-1], bounds=(200, 300))
    with pytest.raises(UserError, match="validation or test period"):
        train_tiny_model("STOT", reordered, encoder_from=path)
    spec = launcher.build_run_spec(make_tiny_config("STOT", encoder_from=path), series)
    model_file.save_model(train_tiny_model("STOT", seed=2).trained, path)
    assert "encoder_digest" in launcher.build_run_spec(
        make_tiny_config("STOT", encoder_from=path), series
    ).find_differences(spec)


def test_selective_learning_is_refused():
    callback = SelectiveLearning(0.1, None, DLinear, DLinearConfig(input_len=12, output_len=12), "estimator.pt")
    with pytest.raises(UserError, match="SelectiveLearning"):
        validate_config(Config("STID", callbacks=[callback]))


@pytest.mark.parametrize("model", ["STOTPlus", "STID"])
def test_inherited_eval_and_inference_work(model, train_tiny_model, synthetic_series):
    runner, values = train_tiny_model(model), torch.tensor(synthetic_series.values[..., 0])
    calendar = torch.tensor(synthetic_series.timeline.get_calendar(np.arange(len(values))))
    errors = [
        runner.inference({"inputs": values[None, :origin], "inputs_timestamps": calendar[None, :origin]})[0]
        - values[origin : origin + 12]
        for origin in range(synthetic_series.bounds[1] + 12, len(values) - 11)
    ]
    assert runner.eval()["overall"]["MAE"] == pytest.approx(float(torch.stack(errors).abs().nanmean()), rel=1e-4)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npz"])
def test_exported_predictions_are_the_scored_ones(suffix, run_cli, synthetic_series, monkeypatch):
    monkeypatch.setattr("basicts_ext.inference.trained_model._SERIES_PER_BATCH", 200)  # several batches
    run_cli("run", "--model", "SeasonalNaive", "--dataset", "Synthetic", "--out", "run")
    metrics = json.loads(run_cli("eval", "run", "--json", "--predictions", f"out{suffix}")[1])["metrics"]["overall"]
    if suffix == ".npz":
        arrays = np.load("out.npz")
        index = pd.MultiIndex.from_product([arrays["times"].ravel(), arrays["sensors"]], names=["time", "sensor"])
        columns = {"forecast": arrays["forecast"], "target": arrays["target"]}
        columns |= {f"q{level:g}": arrays["quantiles"][..., i] for i, level in enumerate(arrays["levels"])}
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()
    else:
        table = (
            pd.read_parquet("out.parquet") if suffix == ".parquet" else pd.read_csv("out.csv", dtype={"sensor": str})
        )
        assert (pd.to_datetime(table["time"]) - pd.to_datetime(table["origin"])).max() == pd.Timedelta(hours=11)
    rows = (pd.to_datetime(table["time"]) - synthetic_series.timeline.start) // pd.Timedelta(hours=1)
    sensors = pd.Index(synthetic_series.sensors).get_indexer(table["sensor"])
    np.testing.assert_allclose(table["target"], synthetic_series.values[rows, sensors, 0], rtol=1e-6)
    table = table.dropna()
    assert (table["forecast"] - table["target"]).abs().mean() == pytest.approx(metrics["MAE"], rel=1e-5)
    coverage = table["target"].between(table["q0.05"], table["q0.95"]).mean()
    assert coverage == pytest.approx(metrics["coverage_90"], abs=1e-3)
    assert sorted(path.name for path in Path().iterdir()) == [f"out{suffix}", "run"]
