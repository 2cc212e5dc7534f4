"""The training loop, including regression tests for faults in BasicTS's loop."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from basicts.runners.callback import AddAuxiliaryLoss, BasicTSCallback, GradAccumulation, GradientClipping, NoBP
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from basicts_ext import ModelEntry, UserError, registry
from basicts_ext.models.base import Architecture, ModelConfig
from basicts_ext.training import budget
from basicts_ext.training.losses import make_forecast_loss
from basicts_ext.training.optim import MuonAdamW, WeightAverage


class ConstantModel(Architecture):
    def __init__(self, config):
        super().__init__(config)
        self.level, self.auxiliary_loss = torch.nn.Parameter(torch.tensor(5.0)), torch.nn.Parameter(torch.tensor(1.0))

    def forecast(self, window):
        return {"prediction": self.level.expand_as(window.values), "aux_loss": self.auxiliary_loss}


@pytest.fixture
def train_constant_model(train_tiny_model, monkeypatch):
    monkeypatch.setitem(registry.get_entries(), "Constant", ModelEntry("Constant", ConstantModel, ModelConfig))
    settings = {"optimizer": "SGD", "lr": 0.1, "weight_decay": 0, "weight_average": 0, "schedule": "constant"}
    # The gradient of this loss is 1 for any batch. `factor` checks that a default argument is accepted.
    settings["loss"] = lambda prediction, factor=1.0: factor * prediction.mean()
    return lambda **overrides: train_tiny_model("Constant", **settings | overrides)


def approximate_level(runner):
    return pytest.approx(runner.model.level.item(), abs=1e-4)


def test_optimizer_runs_num_steps_times(train_constant_model):
    assert approximate_level(train_constant_model(num_steps=7)) == 4.3


def test_oversized_batch_gives_one_step_per_epoch(train_constant_model):
    runner = train_constant_model(num_steps=None, num_epochs=3, batch_size=10_000, validations=None)
    assert approximate_level(runner) == 4.7
    assert [record["step"] for record in runner.history] == [1, 2, 3]


def test_accumulated_gradients_are_averaged(train_constant_model):
    assert approximate_level(train_constant_model(num_steps=8, callbacks=[GradAccumulation(4)])) == 4.8


def test_gradients_are_clipped(train_constant_model):
    assert approximate_level(train_constant_model(num_steps=4, callbacks=[GradientClipping(0.5)])) == 4.8


def test_auxiliary_loss_is_optimised(train_constant_model):
    assert train_constant_model(
        num_steps=3, callbacks=[AddAuxiliaryLoss()]
    ).model.auxiliary_loss.item() == pytest.approx(0.7)


def test_training_with_nobp_callback_terminates(train_constant_model):
    assert approximate_level(train_constant_model(callbacks=[NoBP()])) == 5


def test_torch_schedulers_step_each_epoch(train_constant_model):
    scheduler_settings = {"lr_scheduler": StepLR, "lr_scheduler_params": {"step_size": 1, "gamma": 0.5}}
    assert approximate_level(train_constant_model(num_steps=3, batch_size=10_000, **scheduler_settings)) == 4.825


def test_plateau_scheduler_uses_validation_metric(train_constant_model):
    scheduler_settings = {"lr_scheduler": ReduceLROnPlateau, "lr_scheduler_params": {"patience": 0}}
    runner = train_constant_model(
        num_steps=3, validations=3, loss=lambda prediction: -prediction.mean(), **scheduler_settings
    )
    assert [record["lr"] for record in runner.history] == pytest.approx([0.1, 0.1, 0.01])


def test_early_stopping_keeps_the_best_weights(train_constant_model):
    runner = train_constant_model(
        num_steps=100, validations=100, patience=2, loss=lambda prediction: -prediction.mean()
    )
    assert runner.global_steps == 3
    assert approximate_level(runner) == 5.1


def test_torch_loss_receives_only_observed_targets(train_constant_model):
    assert approximate_level(train_constant_model(num_steps=2, loss=torch.nn.L1Loss())) == 4.8


class NaNInjector(BasicTSCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, runner, step):
        if step == self.step:
            runner.model.level.data.fill_(torch.nan)


def test_divergence_restores_best_finite_weights(train_constant_model):
    runner = train_constant_model(num_steps=10, validations=5, callbacks=[NaNInjector(5)])
    assert approximate_level(runner) == 4.6
    assert runner.global_steps == 6 and "by step 6: its loss is nan" in runner.divergence


def test_divergence_before_first_validation_raises_error(train_constant_model):
    with pytest.raises(UserError, match="diverged"):
        train_constant_model(callbacks=[NaNInjector(1)])


def test_split_without_windows_raises_error(train_tiny_model, synthetic_series):
    with pytest.raises(UserError, match="validation split has 20 steps"):
        train_tiny_model("LastValue", replace(synthetic_series, bounds=(400, 420)))


def test_time_budget_covers_both_phases_and_completes_lr_schedule(train_tiny_model, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(budget, "perf_counter", lambda: next(ticks) / 3)
    runner = train_tiny_model("STOT", minutes=0.5, num_steps=1, validations=3, patience=None)
    assert runner.seconds["train"] == pytest.approx(30, abs=2)
    assert 0 < runner.seconds["pretrain"] < 6
    assert runner.history[-1]["lr"] < 0.1 * runner.cfg.lr


@pytest.mark.parametrize("model", ["STOT", "STOTPlus", "MSSTDT"])
def test_seed_determines_result(model, train_tiny_model):
    first_mae, repeated_mae, other_seed_mae = (
        train_tiny_model(model, seed=seed).validation["MAE"] for seed in (3, 3, 4)
    )
    assert first_mae == repeated_mae != other_seed_mae


def test_validating_more_often_does_not_change_training(train_tiny_model):
    sparse_history, dense_history = (
        train_tiny_model("GWNet", num_steps=8, validations=count).history for count in (1, 4)
    )
    assert sparse_history[-1]["val_MAE"] == dense_history[-1]["val_MAE"]


def test_loss_is_proportional_to_error_in_original_units(train_tiny_model, synthetic_series):
    runner = train_tiny_model("LastValue", device="cpu")
    origins = runner.train_windows.origins[:50]
    batch, targets = runner.train_windows.get_batch(origins), runner.train_windows.get_targets(origins)
    prediction = torch.zeros_like(targets)
    error = (runner.scaler.inverse_transform(prediction) - targets).abs()
    std = np.nanstd(synthetic_series.values[: synthetic_series.bounds[0]])
    relative_error = (error / targets.clamp(min=0.02 * std) * (targets != 0)).nanmean()
    loss = make_forecast_loss("MAE", 0.2, runner.scaler, runner.device)(
        prediction, batch["targets"], batch["targets_mask"]
    )
    assert float(loss) == pytest.approx(float(error.nanmean() / std + 0.2 * relative_error), rel=1e-4)


def test_sparse_counts_get_no_relative_loss(train_tiny_model, synthetic_series):
    sparse_series = replace(synthetic_series, values=np.floor(synthetic_series.values / 100), zero_is_missing=False)
    for series, has_effect in ((synthetic_series, True), (sparse_series, False)):
        unweighted_mae, weighted_mae = (
            train_tiny_model("STID", series, relative_weight=weight).validation["MAE"] for weight in (0, 1)
        )
        assert (unweighted_mae != weighted_mae) == has_effect


@pytest.mark.parametrize("shape", [(32, 64), (64, 32)])
def test_muon_matches_torch(shape):
    torch.manual_seed(0)
    layer, reference_layer = torch.nn.Linear(*shape), torch.nn.Linear(*shape)
    reference_layer.load_state_dict(layer.state_dict())
    initial_weight = layer.weight.detach().clone()
    optimizers = [
        MuonAdamW(layer, 0.003, 0.01, 0.1, torch.float32),
        torch.optim.Muon([reference_layer.weight], lr=0.01, weight_decay=0.1),
        torch.optim.AdamW([reference_layer.bias], lr=0.003, weight_decay=0.1),
    ]
    for _ in range(3):
        for parameter, reference_parameter in zip(layer.parameters(), reference_layer.parameters(), strict=True):
            reference_parameter.grad = torch.randn_like(reference_parameter)
            parameter.grad = reference_parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # The tolerance is wide because torch orthogonalises in bfloat16.
    assert (layer.weight - reference_layer.weight).norm() < 0.02 * (reference_layer.weight - initial_weight).norm()
    torch.testing.assert_close(layer.bias, reference_layer.bias)


def test_weight_average_with_fraction_one_is_arithmetic_mean():
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(layer, 1.0)
    for value in (1.0, 2.0, 6.0):
        layer.weight.data.fill_(value)
        average.update()
    average.swap()
    assert layer.weight.item() == pytest.approx(3)
    average.swap()
    assert layer.weight.item() == 6
