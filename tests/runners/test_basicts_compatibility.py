"""Our classes match BasicTS's behaviour, and our architectures run under its launcher."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from basicts import BasicTSLauncher
from basicts.configs import BasicTSForecastingConfig
from basicts.data import BasicTSForecastingDataset
from basicts.runners import BasicTSRunner
from basicts.scaler import ZScoreScaler

from basicts_ext import Config, registry
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.storage import store
from basicts_ext.data.windows import ScaledSeries, Windows, get_split_origins
from basicts_ext.models.adapters.basicts import BasicTSAdapter
from basicts_ext.models.base import ModelConfig
from basicts_ext.training.global_state import preserve_global_state


@pytest.mark.parametrize("model", ["STOT", "STOTPlus", "MSSTDT"])
def test_architectures_train_under_basicts_launcher(model, make_tiny_config, data_root, tmp_path):
    tiny_config = make_tiny_config(model)
    tiny_config.model_config.update(num_features=5, steps_per_day=24)
    cfg = BasicTSForecastingConfig(
        model=tiny_config.model,
        model_config=tiny_config.model_config,
        dataset_name="Synthetic",
        dataset_params={"data_file_path": str(data_root / "Synthetic"), "use_timestamps": True},
        input_len=48,
        output_len=12,
        num_epochs=2,
        batch_size=32,
        lr=0.01,
        metrics=["MAE"],
        ckpt_save_dir=str(tmp_path),
    )
    with preserve_global_state(torch.device("cpu")):
        BasicTSLauncher.launch_training(cfg)
    metrics = json.loads(next(tmp_path.glob("*/test_metrics.json")).read_text())
    assert 0.05 < metrics["overall"]["MAE"] < 0.7  # scaled; forecasting the mean gives 0.85, and NaN gives 0


def test_config_and_runners_subclass_basicts():
    assert isinstance(Config("STOT"), BasicTSForecastingConfig)
    assert all(issubclass(entry.runner, BasicTSRunner) for entry in registry.get_entries().values())


@pytest.fixture
def series_without_nans(synthetic_series):
    return replace(synthetic_series, values=np.nan_to_num(synthetic_series.values, nan=50.0))


@pytest.mark.parametrize("mode", ["train", "val", "test"])
def test_windows_and_scaler_match_basicts(mode, series_without_nans, tmp_path):
    directory = str(store.save_dataset(series_without_nans, tmp_path))
    basicts_dataset = BasicTSForecastingDataset("Synthetic", 12, 6, mode, use_timestamps=True, data_file_path=directory)
    basicts_scaler, scaler = ZScoreScaler(True, True), MaskedScaler()
    basicts_scaler.fit(np.load(f"{directory}/train_data.npy"))
    scaler.fit(series_without_nans.values[: series_without_nans.bounds[0]])
    source = ScaledSeries(series_without_nans, scaler, torch.device("cpu"))
    windows = Windows(source, get_split_origins(series_without_nans, mode, 6), torch.arange(-12, 0), 6, mode)
    assert len(windows) == len(basicts_dataset)
    np.testing.assert_array_equal(windows.data[..., 0], basicts_dataset.data)
    for index in (0, 17, len(windows) - 1):
        for key in ("inputs", "targets"):
            expected = basicts_scaler.transform(torch.tensor(basicts_dataset[index][key]))
            torch.testing.assert_close(windows[index][key][..., 0], expected, atol=1e-4, rtol=0)
            np.testing.assert_array_equal(
                windows[index][f"{key}_timestamps"], basicts_dataset[index][f"{key}_timestamps"]
            )


def test_scaler_ignores_nans_and_handles_constant_and_all_missing_sensors():
    values = np.random.default_rng(0).normal(100, 20, (5000, 3, 1)).astype(np.float32)
    values[::7, 0], values[:, 1], values[:, 2] = np.nan, 123.456, np.nan
    shared_scaler, per_sensor_scaler = MaskedScaler(norm_each_channel=False), MaskedScaler()
    shared_scaler.fit(values), per_sensor_scaler.fit(values)
    mean, std = np.nanmean(values, dtype=float), np.nanstd(values, dtype=float)
    np.testing.assert_allclose([shared_scaler.stats["mean"], shared_scaler.stats["std"]], [[[mean]] * 3, [[std]] * 3])
    np.testing.assert_allclose(
        per_sensor_scaler.stats["mean"][:, 0], [np.nanmean(values[:, 0]), 123.456, mean], rtol=1e-5
    )
    np.testing.assert_allclose(
        per_sensor_scaler.stats["std"][:, 0], [np.nanstd(values[:, 0]), 0.01 * 123.456, std], rtol=1e-5
    )
    per_sensor_scaler.fit(values * 2)
    expected = [np.nanmean(values[:, 0]), 2 * 123.456]  # only the constant sensor was not fitted yet
    np.testing.assert_allclose(per_sensor_scaler.stats["mean"][:2, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("slot_count", [288, 720, 1440])
def test_stid_indexes_every_time_of_day_embedding(slot_count):
    cfg = Config("STID").model_config
    cfg.update(input_len=1, output_len=1, num_features=1, num_time_in_day=slot_count)
    stid = registry.get_entry("STID").architecture(cfg)
    timestamps = torch.stack(
        [torch.arange(slot_count).double() / slot_count, torch.arange(slot_count).double() % 7 / 7], -1
    ).float()
    output = BasicTSAdapter(stid, ModelConfig(1, 1))(
        torch.zeros(slot_count, 1, 1, 1), inputs_timestamps=timestamps[:, None]
    )
    output["prediction"].sum().backward()
    assert stid.time_in_day_emb.grad.any(1).all()
    assert stid.day_in_week_emb.grad.any(1).all()


def test_stid_slot_count_comes_from_the_data(train_tiny_model):
    assert train_tiny_model("STID").model.network.time_in_day_emb.shape[0] == 24
