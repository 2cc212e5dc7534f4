import itertools

import pytest
import torch

from basicts_ext.runs import model_file
from basicts_ext.training import budget


def test_forecast_is_mean_of_distinct_members(train_tiny_model):
    runner = train_tiny_model("STOTPlus", members=3)
    batch, forecasts = runner.val_windows.get_batch(runner.val_windows.origins[:4]), []
    for runner.model.active_member_index in (0, 1, 2, None):
        forecasts.append(runner.trained.predict(batch).point)
    assert not torch.equal(forecasts[0], forecasts[1])
    torch.testing.assert_close(forecasts[3], torch.stack(forecasts[:3]).mean(0))
    assert [record["phase"] for record in runner.history] == ["pretrain", "member 1", "member 2", "member 3"]


def test_remaining_budget_adds_and_saves_members(train_tiny_model, monkeypatch, tmp_path):
    ticks = itertools.count()
    monkeypatch.setattr(budget, "perf_counter", lambda: next(ticks) / 4)
    runner = train_tiny_model("STOTPlus", minutes=0.25, num_steps=10)
    assert len(runner.model.members) >= 3
    assert runner.seconds["train"] == pytest.approx(15, abs=2.5)
    model_file.save_model(runner.trained, tmp_path / "model")
    assert len(model_file.load_model(tmp_path / "model").network.members) == len(runner.model.members)


def test_model_size_is_linear_in_sensor_count(make_tiny_config):
    def count_elements(sensor_count):
        cfg = make_tiny_config("STOTPlus")
        cfg.model_config.num_features = sensor_count
        model = cfg.model(cfg.model_config)
        return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))

    assert count_elements(3000) - count_elements(2000) == count_elements(2000) - count_elements(1000)
