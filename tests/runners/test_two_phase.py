import tempfile
from dataclasses import replace

import pytest
import torch

from basicts_ext import UserError
from basicts_ext.runners.encoder_cache import EncoderStateCache
from basicts_ext.runs import model_file


def test_cached_states_match_recomputed_states_including_masked_windows(train_tiny_model):
    runner = train_tiny_model("STOT", device="cpu", precision="float32", hide_share=0.5)
    origins = torch.tensor([100, 101, 250, 300])
    with tempfile.TemporaryFile() as file:
        runner.cache = EncoderStateCache(
            file, (5, runner.model.state_width), torch.float16, runner._encode_origins, 500
        )
        for batch_origins in (origins, origins, origins.flip(0), origins):
            batch = runner.get_training_batch(batch_origins, 2)
            expected = runner.model.autoencoder.compute_states(batch["inputs"], batch["inputs_mask"])
            torch.testing.assert_close(batch["states"].float(), expected, atol=3e-3, rtol=0)
        assert len(runner.cache.offsets) == 3


def test_training_with_and_without_the_cache_agrees(train_tiny_model):
    settings = {"device": "cpu", "precision": "float32"}
    cached_mae, uncached_mae = (
        train_tiny_model("STOT", cache_states=use_cache, **settings).validation["MAE"] for use_cache in (True, False)
    )
    assert cached_mae == pytest.approx(uncached_mae, rel=2e-3)


def test_pretraining_reduces_loss(train_tiny_model):
    losses = [
        record["loss"]
        for record in train_tiny_model("STOT", pretrain_steps=200, validations=5).history
        if record["phase"] == "pretrain"
    ]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("backbone", ["GWNet", "LSTM", "ASTGCN"])
def test_encoder_affects_forecast_with_every_backbone(backbone, train_tiny_model):
    runner = train_tiny_model("STOT", backbone=backbone)
    batch = runner.val_windows.get_batch(runner.val_windows.origins[:2])
    before = runner.trained.predict(batch).point
    batch["inputs"][:, :24] += 1  # beyond the backbone's 12 steps
    assert not torch.equal(runner.trained.predict(batch).point, before)


def test_no_mask_ablation_removes_encoder(train_tiny_model):
    runner = train_tiny_model("STOT", ablation="no_mask")
    assert runner.model.autoencoder is None
    assert {record["phase"] for record in runner.history} == {"train"}


@pytest.fixture
def saved_source_model(train_tiny_model, tmp_path):
    model = train_tiny_model("STOT").trained
    model_file.save_model(model, tmp_path / "source.safetensors")
    return model, tmp_path / "source.safetensors"


def test_loaded_encoder_stays_frozen(train_tiny_model, saved_source_model):
    runner = train_tiny_model("STOT", backbone="LSTM", seed=9, encoder_from=saved_source_model[1])
    torch.testing.assert_close(
        runner.model.autoencoder.state_dict(), saved_source_model[0].network.autoencoder.state_dict(), rtol=0, atol=0
    )
    assert "pretrain" not in runner.seconds


@pytest.mark.parametrize(("key", "value"), [("encoder_width", 32), ("patch_len", 6), ("norm_each_channel", False)])
def test_incompatible_encoder_is_refused(key, value, train_tiny_model, saved_source_model):
    with pytest.raises(UserError, match=f"{key} is .* there and {value} here"):
        train_tiny_model("STOT", encoder_from=saved_source_model[1], **{key: value})


def test_encoder_trained_on_held_out_period_is_refused(train_tiny_model, saved_source_model, synthetic_series):
    with pytest.raises(UserError, match="validation or test period"):
        train_tiny_model("STOT", replace(synthetic_series, bounds=(200, 300)), encoder_from=saved_source_model[1])
