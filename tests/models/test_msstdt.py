import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from basicts_ext.models.base import Window
from basicts_ext.models.msstdt import diffusion, structure, value_masks
from basicts_ext.models.msstdt.config import MSSTDTConfig
from basicts_ext.models.msstdt.denoiser import ColumnGRU, Denoiser
from basicts_ext.models.msstdt.encoder import MaskedAttention
from basicts_ext.models.msstdt.fusion import Resolution
from basicts_ext.models.msstdt.model import MSSTDT
from basicts_ext.models.msstdt.noise import NoiseCorrelation
from basicts_ext.models.seasonal import SeasonalConfig, SeasonalLookback

ABLATIONS = ["no_gdpm", "no_msfo", "no_mss", "no_spatial_attention", "joint_attention"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_exact_velocity_function(schedule, modes, std):
    """Return the closed-form optimal denoiser of an equally weighted Gaussian mixture."""

    def predict_velocity(latent, step):
        cos, sin = math.cos(schedule[step]), math.sin(schedule[step])
        variance = (cos * std) ** 2 + sin**2
        offsets = latent.unsqueeze(-1) - cos * modes
        weights = (-offsets.square() / (2 * variance)).softmax(-1)
        clean = (weights * (modes + cos * std**2 / variance * offsets)).sum(-1)
        return (cos * latent - clean) / sin

    return predict_velocity


@pytest.mark.parametrize(("modes", "std"), [([0.0], 1.0), ([0.0], 0.6), ([-0.9, 0.9], 0.35)])
@pytest.mark.parametrize(
    ("step_count", "anchor", "max_ks_distance"),
    [(6, 0, 0.04), (16, 0, 0.015), (8, 40, 0.025), (None, 0, 0.02), (None, 20, 0.02)],
)
def test_samplers_recover_a_known_distribution(modes, std, step_count, anchor, max_ks_distance):
    schedule = diffusion.compute_angles(100, anchor).tolist()
    predict_velocity, noise = (
        make_exact_velocity_function(schedule, torch.tensor(modes), std),
        torch.randn(1 if step_count else 100, 20_000),
    )
    if step_count:
        samples = diffusion.sample_fast(
            predict_velocity, noise[0], schedule, diffusion.select_fast_steps(schedule, anchor, step_count)
        )
    else:
        *_, samples = diffusion.generate_ddpm_latents(predict_velocity, noise, schedule, anchor)
    ks_result = stats.kstest(samples, lambda x: np.mean([stats.norm.cdf(x, mode, std) for mode in modes], 0))
    assert ks_result.statistic < max_ks_distance
    assert float(samples.std()) == pytest.approx((np.var(modes) + std**2) ** 0.5, rel=0.06)


def test_denoiser_learns_bimodal_distribution_and_keeps_mode_across_steps():
    denoiser = Denoiser(MSSTDTConfig(context_width=4, denoiser_width=32, sampling_steps=12))
    optimizer, context = torch.optim.Adam(denoiser.parameters(), 0.01), torch.zeros(512, 4)
    for step in range(500):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 500)
        paths = torch.randn(1, 1, 512).sign() + 0.15 * torch.randn(2, 1, 512)
        optimizer.zero_grad()
        denoiser.compute_loss(paths, paths.isfinite(), context, 0).backward()
        optimizer.step()
    first, second = denoiser.sample(torch.randn(1, 2, 1, 4096), context, 0)[:, 0]
    assert (first > 0).float().mean() == pytest.approx(0.5, abs=0.08)
    assert (first.abs() < 0.4).float().mean() < 0.1  # a single Gaussian of this variance has 31% there
    assert (first.sign() == second.sign()).float().mean() > 0.9


def test_schedule_matches_ddpm_above_anchor_and_is_noiseless_below():
    alpha = 1 - np.linspace(1e-4, 0.1, 100)
    np.testing.assert_allclose(diffusion.compute_angles(100, 20).cos()[21:] ** 2, alpha[20:].cumprod(), atol=1e-6)
    assert not diffusion.compute_angles(100, 20)[:21].any()
    assert diffusion.compute_angles(20, 0)[-1].cos() ** 2 < 0.01
    assert diffusion.compute_anchors((1, 0.8, 0.6), 100) == [0, 20, 40]


@given(st.lists(st.integers(0, 99), min_size=1, max_size=8))
def test_anchors_are_strictly_increasing(anchors):
    result = diffusion.make_strictly_increasing(anchors, 100)
    assert result == sorted(set(result)) and result[0] >= 0 and result[-1] < 100


def test_column_gru_matches_torch():
    cell, inputs, state = ColumnGRU(2, 5), torch.randn(7, 2), torch.randn(7, 5)
    torch.testing.assert_close(cell(inputs.T, state.T).T, torch.nn.GRUCell.forward(cell, inputs, state))


def test_resolution_pools_odd_horizon():
    resolution = Resolution(5, 1)
    assert resolution.repeat(resolution.pool(torch.tensor([1.0, 3, 5, 7, 10]))).tolist() == [2, 2, 6, 6, 10]
    noise = resolution.pool_noise(torch.randn(1, 5, 20_000))
    torch.testing.assert_close(noise[0].std(1), torch.ones(3), atol=0.02, rtol=0)


@pytest.mark.parametrize("make_mask", value_masks.MASK_FACTORIES)
def test_drop_masks_have_expected_ratio_and_pattern(make_mask):
    distance = (torch.arange(40) - torch.arange(40)[:, None]).abs().byte()
    drop_mask = make_mask(200, 24, distance, 0.25)
    assert float(drop_mask.float().mean()) == pytest.approx(0.25, abs=0.02)
    assert (drop_mask == drop_mask[:, :1]).all() == (make_mask is value_masks.make_tube_mask)
    assert drop_mask[:, -6:].all() == (make_mask is value_masks.make_future_mask)
    max_boundary_count = drop_mask.any(1).int().diff().abs().sum(1).max()
    assert 0 < max_boundary_count <= 2 or make_mask is not value_masks.make_block_mask


def test_eigenvectors_and_distances_of_path_graph_with_isolated_node():
    graph = sparse.csr_array(np.diag([1.0] * 11 + [0.0], 1))
    eigenvectors = structure.compute_laplacian_eigenvectors(graph).double().numpy()
    laplacian = sparse.csgraph.laplacian(graph + graph.T, normed=True).toarray()
    np.testing.assert_allclose(
        laplacian @ eigenvectors, eigenvectors * (1 - np.cos(np.pi * np.arange(1, 9) / 11)), atol=1e-5
    )
    assert structure.compute_distances(graph, None)[11].tolist() == [*range(11, -1, -1), 255]
    assert structure.compute_distances(graph, (3, 4))[0].tolist() == [0, 1, 2, 3, 1, 1, 2, 3, 2, 2, 2, 3]
    assert not structure.compute_laplacian_eigenvectors(sparse.csr_array((3, 3))).any()


def test_similar_sensors_have_nearest_daily_profile():
    values = torch.arange(10.0)[:, None] * torch.arange(48.0)[:, None, None].remainder(24)
    assert structure.find_similar_sensors(values, values.isfinite(), 24)[0].tolist() == [True] * 6 + [False] * 4


def test_attention_respects_input_and_graph_masks():
    layer = MaskedAttention(MSSTDTConfig(width=8)).eval()
    graph_masks = torch.eye(4, dtype=torch.bool).repeat(2, 1, 1)
    graph_masks[0, 0, 1] = graph_masks[1, 0, 2] = True

    def find_attended_tokens(input_mask):
        tokens = torch.randn(1, 3, 4, 8, requires_grad=True)
        output = layer(tokens, input_mask, graph_masks)
        assert output.isfinite().all()
        output[0, 1, 0].square().sum().backward()
        return tokens.grad[0].any(-1).int().tolist()

    input_mask = torch.ones(1, 3, 4, dtype=torch.bool)
    assert find_attended_tokens(input_mask) == [[1, 0, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]]
    input_mask[0, 1, 2] = input_mask[0, 0, 0] = False
    assert find_attended_tokens(input_mask) == [[0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]]
    assert not any(row[3] for row in find_attended_tokens(torch.zeros_like(input_mask)))
    with torch.no_grad():
        layer.mix.weight[:, :2] = 0  # disables the non-causal temporal head
    assert find_attended_tokens(torch.ones_like(input_mask)) == [[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]]


def test_seasonal_lookback_reads_earlier_days_and_no_target():
    seasonal = SeasonalLookback(SeasonalConfig(output_len=30, steps_per_day=24, days=2, weeks=2)).eval()
    lags = seasonal.join(torch.arange(-3, 0))
    values = lags.float().view(1, -1, 1, 1)  # each value equals its lag
    one_day_ago, two_days_ago, weekly_mean = seasonal(Window(values, values.isfinite(), torch.zeros(1, 2))).view(3, 42)
    assert lags.max() == -1
    assert one_day_ago[:36].tolist() == list(range(-36, 0)) and (one_day_ago[36:] < 0).all()
    assert two_days_ago.tolist() == list(range(-60, -18))
    assert weekly_mean.tolist() == list(range(-264, -222))


@pytest.fixture
def train_sampler(train_tiny_model):
    """Trains a tiny MSSTDT, and returns its runner and a function that draws uncalibrated samples."""

    def train_sampler(**overrides):
        runner = train_tiny_model("MSSTDT", **{"num_steps": 20, "horizon": 7} | overrides)
        runner.trained.calibration = None
        batch = runner.val_windows.get_batch(runner.val_windows.origins[:3])
        return runner, lambda: runner.trained.predict(batch).samples

    return train_sampler


def test_every_inference_tensor_affects_samples(train_sampler):
    runner, draw_samples = train_sampler()
    original_samples, unused_names, state_dict = draw_samples(), [], deepcopy(runner.model.state_dict())
    for name, tensor in state_dict.items():
        if tensor.is_floating_point():
            perturbed = tensor + 0.5 * torch.randn_like(tensor)
        else:
            perturbed = ~tensor if tensor.dtype == torch.bool else tensor + 15
        runner.model.load_state_dict(state_dict | {name: perturbed})
        if torch.equal(draw_samples(), original_samples):
            unused_names.append(name)
    # Only training uses these: for the reconstruction loss, the block mask and the loss weights.
    assert {name.split(".")[0] for name in unused_names} == {"restore_output", "distance", "unit"}


def test_every_parameter_receives_gradient():
    model = MSSTDT(MSSTDTConfig(num_features=4, steps_per_day=24, mask_share=1.0, width=16, context_width=16))
    model.encoder.eigenvectors.normal_()
    torch.nn.init.normal_(model.denoiser.output.weight)
    model(torch.randn(8, 200, 4), torch.rand(8, 200, 2), targets=torch.randn(8, 12, 4))["loss"].backward()
    unused_names = [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()]
    assert not unused_names


def test_every_ablation_changes_the_samples(train_sampler):
    results = [train_sampler(ablation=ablation, num_steps=3)[1]() for ablation in ("none", *ABLATIONS)]
    assert all(result.isfinite().all() for result in results)
    assert len({result.numpy().tobytes() for result in results}) == 6


def make_correlated_paths(count, time_correlation, sensor_correlation):
    """Return (count, 4 steps, 3 sensors, 1) of unit variance: AR(1) in time, equally correlated between sensors."""
    paths = sensor_correlation**0.5 * torch.randn(count, 4, 1, 1)
    paths = paths + (1 - sensor_correlation) ** 0.5 * torch.randn(count, 4, 3, 1)
    for step in range(1, 4):
        paths[:, step] = time_correlation * paths[:, step - 1] + (1 - time_correlation**2) ** 0.5 * paths[:, step]
    return paths


@pytest.mark.parametrize(("target", "mean", "std"), [("residuals", 0.0, 0.3), ("values", 0.7, 0.6)])
def test_samples_recover_a_known_correlation_across_time_and_sensors(target, mean, std):
    settings = {"width": 4, "context_width": 8, "context_layers": 0, "days": 0, "weeks": 0, "identities": False}
    settings |= {"input_len": 6, "output_len": 4, "num_features": 3, "dropout": 0.0, "ablation": "no_mss"}
    model = MSSTDT(MSSTDTConfig(diffusion_target=target, samples=1000, sampling_steps=12, **settings))
    inputs, timestamps = torch.zeros(400, 6, 3, 1), torch.zeros(400, 6, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 150)
        optimizer.zero_grad()
        targets = mean + std * make_correlated_paths(96, 0.7, 0.6)
        model(inputs[:96], timestamps[:96], targets=targets)["loss"].backward()
        optimizer.step()
    window, targets = Window(inputs, inputs == 0, timestamps[:, 0]), mean + std * make_correlated_paths(400, 0.7, 0.6)
    model.eval().noise_correlation.fit(model.compute_latents(window, targets, targets.isfinite()))
    with torch.no_grad():
        output, point_output = (model(inputs[:1], timestamps[:1], sample=sample) for sample in (True, False))

    samples = output["samples"].view(12, 1000)
    expected = torch.kron(0.7 ** (torch.arange(4) - torch.arange(4)[:, None]).abs(), 0.6 + 0.4 * torch.eye(3))
    torch.testing.assert_close(samples.corrcoef(), expected, atol=0.15, rtol=0)
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((mean, std), abs=0.2 * std)
    assert torch.equal(output["prediction"], point_output["prediction"])
    assert torch.equal(output["prediction"], output["samples"].mean(-1)) == (target == "values")


@pytest.mark.parametrize("series_count", [20, 100])  # fewer and more than the factors
def test_noise_shares_slow_variation_and_stays_white_in_each_series(series_count):
    latents = torch.randn(600, 6, series_count)
    latents += (0.8**0.5 * torch.randn(600, 1, 1) / 6**0.5) + (0.2**0.5 - 1) * latents.mean(1, keepdim=True)
    latents[..., 0] = torch.nan  # a sensor with no validation reading
    correlation = NoiseCorrelation(6, series_count)
    correlation.fit(3 * latents)
    noise = correlation(torch.randn(1, 6, 4000, series_count), torch.Generator().manual_seed(0))[0]
    torch.testing.assert_close(noise[..., 1].cov(), torch.eye(6), atol=0.08, rtol=0)
    assert float(noise.sum(0).T.corrcoef()[0, 1:].mean()) == pytest.approx(0.8, abs=0.06)
    assert float(noise.diff(dim=0)[0].T.corrcoef()[1, 2:].mean()) == pytest.approx(0, abs=0.05)


def test_samplers_agree_and_fusion_preserves_std(train_sampler):
    runner, draw_samples = train_sampler(samples=256)
    fast_std = float(draw_samples().std(-1).mean())
    runner.model.config.sampler = "ddpm"
    assert draw_samples().std(-1).mean() == pytest.approx(fast_std, rel=0.08)
    runner.model.resolutions = runner.model.resolutions[:1]
    assert draw_samples().std(-1).mean() == pytest.approx(fast_std, rel=0.1)


def test_anchor_search_records_curves_and_selects_minima(train_tiny_model):
    runner = train_tiny_model("MSSTDT", anchor_search=True, diffusion_steps=10)
    curves = np.array(runner.extra_results["anchor_search"]["CRPS_by_scale_and_step"])
    assert curves.shape == (3, 10) and (curves > 0).all() and np.ptp(curves, 1).all()
    assert runner.model.denoiser.anchors == diffusion.make_strictly_increasing([0, *curves[1:].argmin(1)], 10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_features": 9000}, "Lower samples or the horizon"), ({"num_features": 900, "sampler": "ddpm"}, "DDPM")],
)
def test_too_many_sampled_values_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        MSSTDT(MSSTDTConfig(samples=1000, output_len=24, **settings))
