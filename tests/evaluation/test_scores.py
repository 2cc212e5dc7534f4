import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from basicts_ext import UserError
from basicts_ext.data.masking import PATTERNS, make_drop_mask, mask_inputs
from basicts_ext.evaluation.calibration import ResidualCalibrator, SampleCalibrator
from basicts_ext.evaluation.metrics import LEVELS, MetricAccumulator, compute_sample_quantiles


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_overall_metrics(point, targets, quantiles=None, batch_size=1000, threshold=None):
    accumulator = MetricAccumulator(threshold)
    for indices in torch.arange(len(point)).split(batch_size):
        accumulator.add(point[indices], targets[indices], None if quantiles is None else quantiles[indices])
    return accumulator.compute_metrics()["overall"]


@given(st.integers(1, 20))
def test_metrics_match_numpy_and_scoringrules_at_any_batch_size(batch_size):
    targets = torch.poisson(torch.full((20, 3, 4, 2), 3.0)).where(torch.rand(20, 3, 4, 2) > 0.2, torch.nan)
    samples = 3 + 2 * torch.randn(20, 3, 4, 2, 32)
    point = samples.mean(-1)
    metrics = compute_overall_metrics(
        point, targets, compute_sample_quantiles(samples, LEVELS), batch_size, threshold=4
    )

    target_mask = ~targets.isnan()
    observed_targets, error = targets[target_mask].numpy(), (point - targets)[target_mask].abs().numpy()
    quantiles = np.quantile(samples[target_mask].numpy(), LEVELS.numpy(), axis=-1, method="weibull").T
    thresholded_maes = [
        (point - targets)[..., channel][targets[..., channel] >= 4].abs().mean() for channel in range(2)
    ]
    expected = {
        "MAE": error.mean(),
        "RMSE": np.square(error).mean() ** 0.5,
        "MAPE": (error[observed_targets > 0] / observed_targets[observed_targets > 0]).mean(),
        "CRPS": scoringrules.crps_quantile(observed_targets, quantiles, LEVELS.numpy()).sum() / observed_targets.sum(),
        "coverage_90": ((quantiles[:, 0] <= observed_targets) & (observed_targets <= quantiles[:, -1])).mean(),
        "width_50": (quantiles[:, 14] - quantiles[:, 4]).mean(),
        "MAE_busy": np.mean(thresholded_maes),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 4, 12])
def test_sum_metrics_match_a_literal_computation(batch_size):
    targets = (3 + torch.randn(12, 3, 4, 2)).where(torch.rand(12, 3, 4, 2) > 0.3, torch.nan)
    targets[0] = targets[1, 0] = targets[2, :, 1] = torch.nan  # each kind has a sum with no target
    samples = 3 + 0.7 * torch.randn(12, 3, 4, 2, 32)
    total = MetricAccumulator()
    for indices in torch.arange(12).split(batch_size):
        shard = MetricAccumulator()
        shard.add(samples[indices].mean(-1), targets[indices], samples=samples[indices])
        total += shard
    metrics = total.compute_metrics()["overall"]

    for coverage_name, crps_name, get_key in (
        ("coverage_90_horizon_sum", "CRPS_horizon_sum", lambda window, step, node, channel: (window, node, channel)),
        ("coverage_90_network_sum", "CRPS_sum", lambda window, step, node, channel: (window, step, channel)),
        ("coverage_90_total_sum", "CRPS_total_sum", lambda window, step, node, channel: (window, channel)),
    ):
        target_sums, sample_sums = {}, {}
        for cell in np.ndindex(targets.shape):
            if not targets[cell].isnan():
                key = get_key(*cell)
                target_sums[key] = target_sums.get(key, 0) + float(targets[cell])
                sample_sums[key] = sample_sums.get(key, 0) + samples[cell].numpy()
        observed = np.array(list(target_sums.values()))
        quantiles = np.quantile(list(sample_sums.values()), LEVELS.numpy(), axis=-1, method="weibull").T
        coverage = ((quantiles[:, 0] <= observed) & (observed <= quantiles[:, -1])).mean()
        crps = scoringrules.crps_quantile(observed, quantiles, LEVELS.numpy()).sum() / np.abs(observed).sum()
        assert 0 < coverage < 1
        assert (metrics[coverage_name], metrics[crps_name]) == pytest.approx((coverage, crps), rel=1e-4)


def test_wape_equals_crps_of_identical_quantiles():
    point, targets = torch.rand(2, 9, 3, 4, 1)
    expected = compute_overall_metrics(point, targets, point.unsqueeze(-1).repeat(1, 1, 1, 1, 19))["CRPS"]
    assert compute_overall_metrics(point, targets)["WAPE"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_non_finite_forecast_raises_error(non_finite_value):
    point = torch.ones(2, 3, 4, 1)
    point[1, 2, 3] = non_finite_value
    with pytest.raises(UserError, match="no score"):
        compute_overall_metrics(point, torch.ones_like(point))


def test_mape_is_none_without_nonzero_targets():
    assert compute_overall_metrics(torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1, 1))["MAPE"] is None


@pytest.mark.parametrize(
    ("sample_count", "level", "tolerance"), [(32, 0.05, 0.006), (32, 0.01, 0.004), (8, 0.05, 0.015), (8, 0.95, 0.015)]
)
def test_quantiles_of_few_samples_are_unbiased_in_probability(sample_count, level, tolerance):
    quantiles = compute_sample_quantiles(torch.randn(20_000, sample_count), torch.tensor([level]))
    assert stats.norm.cdf(quantiles).mean() == pytest.approx(level, abs=tolerance)


@given(st.integers(2, 40), st.lists(st.floats(0.001, 0.999), min_size=2, max_size=9))
def test_quantiles_never_cross(sample_count, levels):
    samples = torch.randn(50, sample_count).round(decimals=1)
    assert (compute_sample_quantiles(samples, torch.tensor(sorted(levels))).diff() >= 0).all()


def test_calibration_corrects_underdispersed_light_tailed_samples():
    def draw_forecasts():
        targets = torch.distributions.StudentT(4).sample((500, 2, 20, 1)) * torch.tensor([1.0, 3.0])[:, None, None]
        return torch.zeros_like(targets), targets, 0.5 * torch.randn(*targets.shape, 32)

    point, targets, samples = draw_forecasts()
    calibrator = SampleCalibrator.fit(point, targets, SampleCalibrator.summarise_samples(point, samples))
    point, targets, samples = draw_forecasts()
    quantiles = compute_sample_quantiles(calibrator.apply(point, samples), LEVELS)
    for step in (slice(0, 1), slice(1, 2)):
        metrics = compute_overall_metrics(point[:, step], targets[:, step], quantiles[:, step])
        assert (metrics["coverage_50"], metrics["coverage_90"]) == pytest.approx((0.5, 0.9), abs=0.02)


def test_residual_quantiles_scale_with_sensor_step_and_level():
    point = torch.rand(8000, 2, 3, 1)
    std = (0.5 + point) * torch.tensor([1.0, 2.0])[:, None, None] * torch.tensor([1.0, 5.0, 1.0])[:, None]
    targets = point + std * torch.randn_like(point)
    targets[:, :, 2] = torch.nan
    upper = ResidualCalibrator.fit(point, targets).compute_quantiles(point, torch.tensor([0.95]))[..., 0]
    assert ((upper - point) / std / 1.645 - 1)[:, :, :2].abs().mean() < 0.04
    assert (upper > point)[:, :, 2].all()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_drop_masks_have_expected_rate_and_pattern(pattern):
    drop_mask = make_drop_mask(2400, 50, 0.3, pattern)
    assert drop_mask.mean() == pytest.approx(0.3, abs=0.02)
    transition_rate = {"point": 0.42, "block": 0.42 / 12, "sensor": 0}[pattern]
    assert (drop_mask[1:] != drop_mask[:-1]).mean() == pytest.approx(transition_rate, rel=0.1)


def test_drop_mask_applies_to_entire_lookback_and_no_target(train_tiny_model, synthetic_series):
    drop_mask, origins = make_drop_mask(*synthetic_series.values.shape[:2], 0.3, "point"), torch.tensor([600])
    model = train_tiny_model("STOTPlus", device="cpu").trained
    unmasked_batch, masked_batch = (
        model.build_windows(model.scale_series(synthetic_series, mask), origins).get_batch(origins)
        for mask in (None, drop_mask)
    )
    keep_mask = torch.tensor(~drop_mask[(600 + model.network.lags).clamp(min=0)]).unsqueeze(-1)
    assert torch.equal(masked_batch["inputs_mask"], unmasked_batch["inputs_mask"] & keep_mask)
    assert torch.equal(masked_batch["inputs"], unmasked_batch["inputs"] * keep_mask)
    assert torch.equal(masked_batch["targets"], unmasked_batch["targets"])


def test_mask_inputs_affects_only_the_first_windows():
    batch = {"inputs": torch.ones(40, 100, 30, 2), "inputs_mask": torch.ones(40, 100, 30, 2, dtype=torch.bool)}
    mask_inputs(batch, 30)
    assert torch.equal(batch["inputs"], batch["inputs_mask"].float())
    assert batch["inputs"][30:].all()
    assert float(batch["inputs"][:30].mean()) == pytest.approx(0.7, abs=0.08)
