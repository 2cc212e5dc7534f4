"""The CUDA code path."""

from copy import deepcopy

import pytest
import torch

from basicts_ext.models.layers import compute_attention
from basicts_ext.runs import model_file
from basicts_ext.training.loop import TrainingLoop

MODELS = ["STOT", "STOTPlus", "MSSTDT"]
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


def build_phases(runner):
    pretraining_phases = [runner.build_pretraining_phase()] if hasattr(runner, "build_pretraining_phase") else []
    return [*pretraining_phases, runner.build_forecast_phase("train", runner.model, runner.build_budget())]


@pytest.mark.parametrize("model", MODELS)
def test_forward_and_backward_read_no_tensor_values(model, train_tiny_model, monkeypatch):
    """Tensors on the meta device have no values, so any operation that would synchronise a GPU fails there."""
    monkeypatch.setattr("basicts_ext.models.msstdt.model._FUSION_LOSS_PROBABILITY", 1.0)
    runner = train_tiny_model(model, device="cpu", loss="MAE", relative_weight=0.0)
    phases, meta = build_phases(runner), torch.device("meta")
    runner.device, runner.loss = meta, lambda prediction, targets: (prediction - targets).abs().mean()
    runner.model.to(meta).train()
    source, windows = runner.source, runner.train_windows
    source.values, source.observed_mask, windows.calendar = (
        tensor.to(meta) for tensor in (source.values, source.observed_mask, windows.calendar)
    )
    windows.offsets = {key: offsets.to(meta) for key, offsets in windows.offsets.items()}
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    for phase in phases:
        phase.compute_loss(phase.origins[:8], *phase.draw_cpu_inputs(phase.origins[:8])).backward()
        assert any(weight.grad is not None and weight.grad.is_meta for weight in phase.module.parameters())


@requires_gpu
@pytest.mark.parametrize("model", MODELS)
def test_training_step_does_not_synchronise_gpu(model, train_tiny_model, monkeypatch):
    monkeypatch.setattr("basicts_ext.models.msstdt.model._FUSION_LOSS_PROBABILITY", 1.0)
    runner = train_tiny_model(model, device="cuda")
    for phase in build_phases(runner):
        runner.setup_phase(phase)
        runner.run_step(phase.origins[:8])  # graph capture synchronises
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.run_step(phase.origins[8:16])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert phase.losses[-1].isfinite()


@requires_gpu
@pytest.mark.parametrize("model", MODELS)
def test_gpu_forecast_matches_cpu(model, train_tiny_model, synthetic_series, tmp_path):
    model_file.save_model(train_tiny_model(model, device="cuda").trained, tmp_path / "model")
    models = [model_file.load_model(tmp_path / "model", {"device": device}) for device in ("cuda", "cpu")]
    for first_origin in (500, 520):  # the second batch replays the sampler's graph
        origins = torch.arange(first_origin, first_origin + 4)
        gpu_prediction, cpu_prediction = (
            loaded.predict(loaded.build_windows(loaded.scale_series(synthetic_series), origins).get_batch(origins))
            for loaded in models
        )
        torch.testing.assert_close(vars(gpu_prediction), vars(cpu_prediction), atol=5e-3, rtol=5e-3)


@requires_gpu
@pytest.mark.parametrize("model", [*MODELS, "LSTM", "ASTGCN"])
def test_cuda_graph_training_matches_eager_training(model, train_tiny_model, monkeypatch):
    monkeypatch.setattr("basicts_ext.models.msstdt.model._FUSION_LOSS_PROBABILITY", 0.5)
    # SGD, because Adam and Muon would amplify the rounding error of a tiny gradient to a full-size update.
    settings = {"num_steps": 20, "precision": "float32", "optimizer": "SGD", "lr": 0.05}
    settings |= {"backbone_dropout": 0.3} if model in ("LSTM", "ASTGCN") else {}
    graphed_runner = train_tiny_model(model, device="cuda", **settings)
    assert graphed_runner.uses_cuda_graphs
    monkeypatch.setattr(TrainingLoop, "uses_cuda_graphs", False)
    eager_runner = train_tiny_model(model, device="cuda", **settings)
    torch.testing.assert_close(graphed_runner.model.state_dict(), eager_runner.model.state_dict(), atol=1e-4, rtol=1e-3)


@requires_gpu
def test_model_copy_samples_with_its_own_weights(train_tiny_model):
    runner = train_tiny_model("MSSTDT", device="cuda")
    batch = runner.val_windows.get_batch(runner.val_windows.origins[:2])
    before, copy = runner.trained.predict(batch), deepcopy(runner.trained)
    runner.model.denoiser.output.bias.detach().add_(1)
    torch.testing.assert_close(copy.predict(batch).samples, before.samples)
    assert not torch.allclose(runner.trained.predict(batch).samples, before.samples)


@requires_gpu
def test_attention_handles_batch_above_cuda_grid_limit():
    for dtype in (torch.float32, torch.bfloat16):
        query, key, value = torch.randn(3, 70_000, 2, 4, 16, device="cuda", dtype=dtype, requires_grad=True)
        for bias in (None, torch.randn(70_000, 1, 1, 4, device="cuda", dtype=dtype)):
            scores = query.float() @ key.float().mT / 4 + (0 if bias is None else bias)
            expected, actual = scores.softmax(-1) @ value.float(), compute_attention(query, key, value, bias).float()
            torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)
            gradients = [torch.autograd.grad(output.sum(), value)[0] for output in (actual, expected)]
            torch.testing.assert_close(*gradients, atol=0.05, rtol=0.05)
