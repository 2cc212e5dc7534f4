"""No future or held-out data leaks into a forecast or into fitted state."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from basicts_ext import registry
from basicts_ext.data.windows import get_split_origins


def randomise_values_from(series, start_index):
    values = series.values.copy()
    values[start_index:] = np.random.default_rng(0).uniform(-500, 5000, values[start_index:].shape)
    return replace(series, values=values)


def predict_median(model, series, origin):
    origins = torch.tensor([origin])
    return model.compute_quantiles(
        model.predict(model.build_windows(model.scale_series(series), origins).get_batch(origins)), torch.tensor([0.5])
    )


@pytest.mark.parametrize("horizon", [5, 30])  # 30 hours is longer than a day
@pytest.mark.parametrize("name", [*registry.get_entries(), "STID"])
def test_forecast_ignores_values_from_origin_onwards(name, horizon, train_tiny_model, synthetic_series):
    model = train_tiny_model(name, horizon=horizon, num_steps=2).trained
    for origin in (20, 600):
        expected = predict_median(model, synthetic_series, origin)
        assert torch.equal(predict_median(model, randomise_values_from(synthetic_series, origin), origin), expected)
        changed_series = randomise_values_from(synthetic_series, origin - 170 * (origin > 170) - 3)
        ignores_inputs = name == "HistoricalAverage"
        assert torch.equal(predict_median(model, changed_series, origin), expected) == ignores_inputs


@pytest.mark.parametrize("name", ["STOT", "STOTPlus", "MSSTDT", "VAR", "HistoricalAverage"])
def test_fitted_state_is_independent_of_test_split(name, train_tiny_model, synthetic_series):
    synthetic_series = replace(synthetic_series, graph=None)  # so that the graph is also fitted from the data
    first, second = (
        train_tiny_model(name, series).trained
        for series in (synthetic_series, randomise_values_from(synthetic_series, synthetic_series.bounds[1]))
    )
    for get_state in (
        lambda trained: trained.network.state_dict(),
        lambda trained: trained.scaler.stats,
        lambda trained: vars(trained.calibration),
    ):
        torch.testing.assert_close(get_state(first), get_state(second), rtol=0, atol=0)
    assert first.metadata.never_negative and second.metadata.never_negative


def test_pretraining_reads_only_training_split(train_tiny_model, synthetic_series):
    first, second = (
        train_tiny_model("STOT", series, pretrain_steps=60)
        for series in (synthetic_series, randomise_values_from(synthetic_series, synthetic_series.bounds[0]))
    )
    assert torch.equal(first.pretraining_task.step_scores, second.pretraining_task.step_scores)
    torch.testing.assert_close(*(runner.model.autoencoder.state_dict() for runner in (first, second)), rtol=0, atol=0)
    torch.testing.assert_close(first.scaler.stats, second.scaler.stats, rtol=0, atol=0)


def test_test_targets_are_independent_of_input_len(train_tiny_model, synthetic_series):
    targets = []
    for input_len in (1, 12, 2000):
        model = train_tiny_model("LastValue", input_len=input_len).trained
        windows = model.build_windows(
            model.scale_series(synthetic_series), get_split_origins(synthetic_series, "test", 12)
        )
        targets.append(windows.get_batch(windows.origins)["targets"])
    assert len(targets[0]) == len(synthetic_series.values) - synthetic_series.bounds[1] - 23
    assert all(torch.equal(other, targets[0]) for other in targets)
