from pathlib import Path

import numpy as np
import pytest

from basicts_ext import Config, UserError, registry
from basicts_ext.config.config import get_settings
from basicts_ext.config.loader import load_config
from basicts_ext.config.validation import resolve_config, validate_config

CONFIG_PATHS = sorted((Path(__file__).parents[1] / "baselines_configs").glob("*/*.py"))


@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_configs_load_from_any_directory_and_match_their_paths(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cfg = load_config(Path(*path.parts[-3:]))
    validate_config(cfg)
    assert (cfg.model_name, cfg.dataset_name) == (path.parent.name, path.stem)


def test_fields_assigned_after_construction_take_effect(make_tiny_config, train_tiny_model):
    cfg = make_tiny_config("STID")
    cfg.lr, cfg.input_len, cfg.batch_size, cfg.num_steps, cfg.num_epochs = 0.5, 7, 200, None, 1
    runner = train_tiny_model(cfg)
    assert runner.optimizer.param_groups[0]["initial_lr"] == 0.5
    assert runner.model.network.input_len == 7
    assert runner.global_steps == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask_rato": 0.5}, "Did you mean 'mask_ratio'"),
        ({"mask_ratio": "2"}, "less than or equal to 0.99"),
        ({"lr": "fast"}, "lr must be a valid number"),
        ({"lr": "1e999"}, "lr must be a finite number"),
        ({"batch_size": 2.5}, "valid integer"),
        ({"identities": "maybe"}, "valid boolean"),
        ({"loss": "Huber"}, "'MAE' or 'MSE'"),
        ({"num_features": 3}, "comes from the data"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
    ],
)
def test_invalid_setting_raises_descriptive_error(settings, message):
    with pytest.raises(UserError, match=message):
        Config("STOT", **settings)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("lrr", 1, "'lr'"), ("rescale", False, "no effect"), ("lr", -1, "greater than or equal to 0")],
)
def test_invalid_assignment_raises_descriptive_error(key, value, message):
    cfg = Config("STOT")
    cfg[key] = value
    with pytest.raises(UserError, match=message):
        validate_config(cfg)


def test_strings_arrays_and_paths_convert_to_json_values(synthetic_series):
    cfg = Config("MSSTDT", share_ratios=np.array([1, 0.5]), scale_weights="0.9,0.1")
    cfg.lr = np.float32(0.5)
    settings = get_settings(resolve_config(cfg, synthetic_series))
    assert [settings[key] for key in ("share_ratios", "scale_weights", "lr")] == [[1, 0.5], [0.9, 0.1], 0.5]
    assert Config("STOT", encoder_from=Path("2024")).encoder_from == "2024"
    assert Config("STOT", ablation="none", patience="none").patience is None


def test_setting_num_steps_or_num_epochs_clears_the_other():
    assert Config("STOT", num_steps=10**6).num_epochs is None
    assert Config("STOT", num_epochs=500).num_steps is None


@pytest.mark.parametrize("name", [name for name, entry in registry.get_entries().items() if "paper" in entry.presets])
def test_paper_presets_train(name, train_tiny_model):
    runner = train_tiny_model(name, preset="paper", **({"diffusion_steps": 10} if name == "MSSTDT" else {}))
    assert type(runner.optimizer).__name__ == "Adam" or name in ("VAR", "HistoricalAverage")
    assert runner.trained.settings["preset"] == "paper"
    assert not any("identities" in name for name, _ in runner.model.named_parameters())
