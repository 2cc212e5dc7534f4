"""The baselines against their equations, and the conditions that their registry entries declare."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from baseline_settings import TINY_BASELINE_SETTINGS
from scipy import sparse
from torch import nn
from torch.nn import functional as F

from basicts_ext import Config, UserError
from basicts_ext.data.windows import get_split_origins
from basicts_ext.models.base import ModelConfig, Window
from basicts_ext.models.baselines.layers import apply_dropout
from basicts_ext.models.baselines.propagation import GraphPropagation
from basicts_ext.models.baselines.transformer import PostNormLayer
from basicts_ext.models.graphs import convert_adjacency

ADJACENCY = np.array([[0, 1, 3, 0], [0, 0, 2, 0], [1, 0, 0, 0], [0, 0, 0, 0]], dtype=np.float32)


def build_model(name, node_count=4, channel_count=1, preset="default", **settings):
    torch.manual_seed(0)
    cfg = Config(name, preset=preset, **settings)
    shape = ModelConfig(cfg.input_len or cfg.model_config.input_len, cfg.output_len, node_count, channel_count, 288)
    cfg.entry.fill_shape(cfg.model_config, shape)
    graph = sparse.csr_array(ADJACENCY if node_count == 4 else (node_count, node_count))
    return cfg.entry.build(cfg.model_config, shape, graph)


def build_tiny_model(name, node_count=4, channel_count=1, **settings):
    return build_model(name, node_count, channel_count, **TINY_BASELINE_SETTINGS[name] | {"horizon": 3} | settings)


def make_window(model, has_targets=False):
    """Return 3 random windows with no gap."""
    shape, device = (model.config.num_features, model.config.num_channels), model.lags.device
    values = torch.randn(3, len(model.lags), *shape, device=device)
    calendar = torch.tensor([[0.25, 0], [0.5, 1 / 7], [0.75, 6 / 7]], device=device)
    targets = torch.randn(3, model.config.output_len, *shape, device=device) if has_targets else None
    return Window(values, torch.ones_like(values, dtype=torch.bool), calendar, sample=True, targets=targets)


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("STAEformer", 1_223_460),
        ("STDMAE", 1_795_948),
        ("DCRNN", 372_353),
        ("STGCN", 212_300),
        ("AGCRN", 747_440),
        ("STNorm", 203_756),
        ("DiffSTG", 996_793),
        ("TimeGrad", 226_556),
    ],
)
def test_paper_preset_has_documented_parameter_count(name, expected_count):
    assert sum(weight.numel() for weight in build_model(name, 170, preset="paper").parameters()) == expected_count


@pytest.mark.parametrize("name", TINY_BASELINE_SETTINGS)
def test_training_step_reads_no_tensor_value_and_reaches_every_weight(name, monkeypatch):
    """A CUDA graph needs the first, which fails on the meta device. DDP needs the second."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    model = build_tiny_model(name, horizon=2).to("meta")
    window = make_window(model, has_targets=True)
    output = model.forecast(window)
    loss = output.get("loss", output["prediction"].sum())
    (loss + model.encoder.compute_loss(window.values, window.observed, 2) if name == "STDMAE" else loss).backward()
    assert [key for key, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("name", TINY_BASELINE_SETTINGS)
def test_bfloat16_step_is_finite_for_one_sensor_with_no_readings(name):
    model = build_tiny_model(name, node_count=1, channel_count=2)
    window = make_window(model, has_targets=True)
    window.values[0], window.observed[0] = 0, False
    with torch.autocast("cpu", torch.bfloat16):
        output = model.forecast(window)
        loss = output.get("loss", output["prediction"].sum())
        loss = loss + model.encoder.compute_loss(window.values, window.observed, None) if name == "STDMAE" else loss
    loss.backward()
    assert output["prediction"].shape == window.targets.shape
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("STAEformer", {"heads": 5}, "multiple of heads"),
        ("STNorm", {"input_len": 14}, "reads 13 steps"),
        ("STGCN", {"input_len": 8}, "input_len above 8"),
        ("STDMAE", {"input_len": 30}, "whole patches"),
        ("STDMAE", {"encoder_heads": 3}, "encoder_heads=3"),
        ("VAR", {"node_count": 3000}, "Lower input_len to 2"),
        ("VAR", {"node_count": 8600}, "fewer sensors"),
        ("GWNet", {"backbone_params": {"adjacency": "dense"}}, "must be one of"),
        ("GWNet", {"backbone_params": {"adjacenc": "binary"}}, "Did you mean 'adjacency'"),
    ],
)
def test_invalid_setting_raises_descriptive_error(name, settings, message):
    with pytest.raises(UserError, match=message):
        build_model(name, **settings)


def test_adjacency_forms():
    def convert(adjacency):
        return convert_adjacency(sparse.csr_array(ADJACENCY), adjacency).toarray().tolist()

    assert convert("binary") == [[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
    assert convert("self_loops") == (ADJACENCY + np.eye(4)).tolist()
    assert convert("weighted") == ADJACENCY.tolist()


def test_gwnet_backbone_params_select_graph_and_adaptive_axis():
    default, binary, transposed = (
        build_model("GWNet", backbone_params=params).eval()
        for params in ({}, {"adjacency": "binary"}, {"adaptive_norm": "columns"})
    )
    assert binary.predictor.backbone.static_supports.to_dense()[0, 0].tolist() == [0, 0.5, 0.5, 0]
    window = make_window(default)
    assert not torch.equal(default.forecast(window)["prediction"], transposed.forecast(window)["prediction"])


@pytest.mark.parametrize("density", [0.05, 0.5])
def test_graph_propagation_and_its_gradient_match_dense_products(density):
    supports = [sparse.random_array((20, 20), density=density, rng=seed, dtype=np.float32) for seed in range(3)]
    propagate, hidden = GraphPropagation(supports), torch.randn(2, 3, 20, 4, requires_grad=True)
    assert propagate.is_sparse == (density < 0.1)
    outputs = propagate(hidden), torch.cat([torch.tensor(support.toarray()) @ hidden for support in supports], -1)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), hidden) for output in outputs))


def test_dropout_has_requested_rate_and_preserves_mean():
    torch.manual_seed(0)
    output = apply_dropout(torch.ones(101, 999), 0.3, True)
    assert [(output == 0).float().mean(), output.mean()] == pytest.approx([0.3, 1], abs=0.01)


@pytest.mark.parametrize("token_count", [5, 40])  # on both sides of the switch to the fused kernel
def test_post_norm_layer_matches_torch(token_count):
    layer, reference = PostNormLayer(8, 16, 2, 0.1, 0.1).eval(), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for key in ("weight", "bias"):
        projections = [getattr(each, key) for each in (layer.query, layer.key, layer.value)]
        getattr(reference.self_attn, f"in_proj_{key}").data = torch.cat(projections).detach()
    reference.self_attn.out_proj, reference.linear1, reference.linear2 = layer.mix, layer.up, layer.down
    tokens = torch.randn(3, token_count, 8)
    expected = reference.eval()(tokens)
    torch.testing.assert_close(layer(tokens), expected)
    torch.testing.assert_close(layer(tokens, 2), expected[:, -2:])


def test_var_matches_numpy_least_squares():
    model, values = build_model("VAR", 3, 2, input_len=2, horizon=2, ridge=0), torch.randn(2500, 3, 2).cumsum(0) / 30
    model.prepare(values, torch.ones_like(values, dtype=torch.bool), {}, None)
    rows = values.flatten(1).double().numpy()
    coefficients = np.linalg.lstsq(np.c_[rows[:-2], rows[1:-1], np.ones(2498)], rows[2:])[0]
    first = np.r_[rows[-2], rows[-1], 1] @ coefficients
    expected = np.stack([first, np.r_[rows[-1], first, 1] @ coefficients]).reshape(2, 3, 2)
    window = replace(make_window(model), values=values[-2:].expand(3, -1, -1, -1))
    np.testing.assert_allclose(model.forecast(window)["prediction"][0], expected, atol=1e-4)


def test_var_fits_constant_and_unobserved_sensors_without_ridge():
    model, values = build_model("VAR", ridge=0), torch.randn(100, 4, 1)
    values[:, 0], values[:, 1] = 2, 0
    model.prepare(values, values != 0, {}, None)
    window = replace(make_window(model), values=values[-3:].expand(3, -1, -1, -1))
    torch.testing.assert_close(model.forecast(window)["prediction"][0, :, :2], values[:12, :2], atol=1e-3, rtol=0)


def test_historical_average_is_training_mean_at_time_of_week(train_tiny_model, synthetic_series):
    values = synthetic_series.values.copy()
    origin = int(get_split_origins(synthetic_series, "test", 30)[0])
    values[origin % 168 :: 168, 0] = np.nan  # this time of week falls back to the other days of its kind
    series = replace(synthetic_series, values=values)
    model, training_values = (
        train_tiny_model("HistoricalAverage", series, horizon=30).trained,
        values[: series.bounds[0]],
    )
    prediction = model.predict_points(model.build_windows(model.scale_series(series), torch.tensor([origin])))[0]
    expected = [np.nanmean(training_values[row % 168 :: 168, 1:], 0) for row in range(origin, origin + 30)]
    np.testing.assert_allclose(prediction[:, 1:], expected, rtol=1e-4)
    is_weekend = series.timeline.get_local_times(np.arange(len(values))).day_of_week >= 5
    rows = [row for row in range(origin % 24, len(training_values), 24) if is_weekend[row] == is_weekend[origin]]
    assert prediction[0, 0, 0] == pytest.approx(np.nanmean(training_values[rows, 0]), rel=1e-4)


def test_agcrn_matches_stepwise_equations():
    model = build_tiny_model("AGCRN")
    window, embeddings, layer = make_window(model), model.embeddings, model.layers[0]
    supports = torch.stack([torch.eye(4), F.relu(embeddings @ embeddings.T).softmax(1)])

    def convolve(pool, *parts):
        product = torch.einsum("knm,bmi,nd,dkio->bno", supports, torch.cat(parts, -1), embeddings, pool.weight)
        return product + embeddings @ pool.bias

    state = torch.zeros(3, 4, 4)
    for inputs in window.values.unbind(1):
        reset, update = convolve(layer.gates, inputs, state).sigmoid().chunk(2, -1)
        state = update * state + (1 - update) * convolve(layer.candidate, inputs, reset * state).tanh()
    torch.testing.assert_close(model.forecast(window)["prediction"][..., 0], model.output(state).mT)


def test_dcrnn_teacher_forcing_decays_and_skips_missing_targets():
    model = build_tiny_model("DCRNN", teacher_forcing_decay=10**6)
    window = make_window(model, has_targets=True)
    free_running = model.forecast(replace(window, targets=None))["prediction"]
    forced = model.forecast(window)["prediction"]
    assert model.step_count == 1
    assert torch.equal(forced[:, 0], free_running[:, 0]) and not torch.equal(forced[:, 1], free_running[:, 1])
    no_targets = replace(window, target_mask=torch.zeros_like(window.targets, dtype=torch.bool))
    assert torch.equal(model.forecast(no_targets)["prediction"], free_running)
    model.step_count += 10**8
    assert torch.equal(model.forecast(window)["prediction"], free_running)


def test_stdmae_states_equal_last_patch_of_full_encodings():
    model = build_tiny_model("STDMAE", input_len=36, encoder_layers=2)
    window, encoder = make_window(model), model.encoder
    patches, positions = encoder.patchify(window.values)[1], encoder.positions
    temporal = encoder.temporal.encode(patches, positions)[:, -1]
    spatial = encoder.spatial.encode(patches.transpose(0, 1), positions.transpose(0, 1))[-1]
    torch.testing.assert_close(model.encode(window.values, window.observed)[1], torch.cat([temporal, spatial], -1))


@pytest.mark.parametrize("objective", ["noise", "velocity"])
@pytest.mark.parametrize(("sampling_steps", "tolerance"), [(100, 0.03), (30, 0.06)])
def test_optimal_denoiser_of_gaussian_samples_it_and_minimises_loss(objective, sampling_steps, tolerance):
    model = build_tiny_model("TimeGrad", diffusion_steps=100, sampling_steps=sampling_steps, objective=objective)

    def denoise(latent, step, gain=1.0):
        """Return `gain` x E[objective | latent] for clean values from N(1, 0.5^2)."""
        alpha_bar = model.alpha_bars[step]
        noise = (1 - alpha_bar).sqrt() * (latent - alpha_bar.sqrt()) / (1 - 0.75 * alpha_bar)
        return gain * (noise if objective == "noise" else (noise - (1 - alpha_bar).sqrt() * latent) / alpha_bar.sqrt())

    samples = model.reverse_diffusion(denoise, torch.randn(sampling_steps, 10_000))
    assert [samples.mean(), samples.std()] == pytest.approx([1, 0.5], abs=tolerance)
    clean, mask = 1 + 0.5 * torch.randn(50_000), torch.ones(50_000, dtype=torch.bool)
    losses = [model.compute_denoising_loss(partial(denoise, gain=gain), clean, mask)[0] for gain in (1, 0.7, 1.3)]
    assert losses[0] == min(losses)


@pytest.mark.parametrize("name", ["DiffSTG", "TimeGrad"])
def test_samples_are_independent_of_batch_and_global_seed(name):
    model = build_tiny_model(name, samples=3).eval().requires_grad_(False)
    for weight in model.parameters():  # TimeGrad's output layer starts at 0
        weight += 0.1 * torch.randn_like(weight)
    window = make_window(model)
    output = model.forecast(window)
    alone = model.forecast(Window(window.values[2:], window.observed[2:], window.calendar[2:], sample=True))
    torch.testing.assert_close(alone["samples"], output["samples"][2:])
    torch.testing.assert_close(model.forecast(replace(window, sample=False))["prediction"], output["samples"].mean(-1))


def test_timegrad_conditions_each_step_only_on_earlier_values():
    model = build_tiny_model("TimeGrad", mean_scaling=True).eval()
    window, conditions = make_window(model, has_targets=True), []
    model.denoiser.upsample.register_forward_hook(lambda _, __, output: conditions.append(output.unflatten(0, (3, -1))))
    for change in (0, math.pi):
        window.targets[:, 1] += change
        model.forecast(window)
    assert (conditions[0] != conditions[1]).any(2)[0].tolist() == [False] * 6 + [True]
