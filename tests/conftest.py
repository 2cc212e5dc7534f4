import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
from baseline_settings import TINY_BASELINE_SETTINGS
from hypothesis import settings

from basicts_ext import Config, registry
from basicts_ext.cli import main
from basicts_ext.data.storage import store
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.models import chronos
from basicts_ext.models.backbones.base import BACKBONES
from basicts_ext.runs import launcher
from basicts_ext.training.loop import RunContext
from basicts_ext.utils.progress import ProgressReporter

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models here are too small to benefit from more threads

# Six steps lose to any baseline, so most tests must switch the fallback off to see the model's own forecasts.
_PLAIN_FORECASTS = {"refit": False, "fallback": False, "adapt_intervals": False}
_TINY_ENCODER_SETTINGS = {"input_len": 48, "encoder_width": 16, "pretrain_steps": 4}
TINY_SETTINGS = TINY_BASELINE_SETTINGS | {
    "STOT": _TINY_ENCODER_SETTINGS | {"backbone_width": 8, "fusion_width": 32},
    "STOTPlus": _TINY_ENCODER_SETTINGS | {"width": 32, "inner_width": 32, "layers": 1},
    "MSSTDT": {"width": 16, "context_width": 32, "samples": 8, "diffusion_series": 32},
    **{name: {"backbone_width": 8, "fusion_width": 32} for name in ("GWNet", "LSTM", "ASTGCN")},
}


@pytest.fixture(scope="session")
def real_data_directory():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"the real data directory {directory} does not exist")
    return directory


@pytest.fixture(scope="session")
def synthetic_series():
    """Synthetic: 5 sensors, hourly, for 4 weeks."""
    return simulate_traffic(sensors=5, steps=24 * 28, step="1h")


@pytest.fixture(scope="session")
def data_root(synthetic_series, tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    store.save_dataset(synthetic_series, root)
    return root


@pytest.fixture(scope="session")
def get_tiny_settings():
    return lambda model: (
        {"num_steps": 6, "validations": 1, "batch_size": 8} | _PLAIN_FORECASTS | TINY_SETTINGS.get(model, {})
    )


@pytest.fixture(scope="session")
def make_tiny_config(get_tiny_settings):
    return lambda model, **overrides: Config(model, "Synthetic", **get_tiny_settings(model) | overrides)


@pytest.fixture
def train_tiny_model(make_tiny_config, synthetic_series, tmp_path):
    """Trains a tiny model, and returns its runner."""

    def train_tiny_model(model, series=synthetic_series, **overrides):
        cfg = make_tiny_config(model, **overrides) if isinstance(model, str) else model
        return launcher.train_model(cfg, series, RunContext(tmp_path / "training", ProgressReporter(quiet=True)))

    return train_tiny_model


@pytest.fixture(scope="session")
def tiny_chronos_directory(tmp_path_factory):
    """A small Chronos-2 with random weights, saved as the real one is."""
    module = pytest.importorskip("chronos.chronos2")
    patch_sizes = dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], 16)
    levels = [0.01, *(index / 20 for index in range(1, 20)), 0.99]
    forecasting = {"context_length": 8192, "max_output_patches": 4, "quantiles": levels, "use_reg_token": True}
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "initializer_factor": 0.3}
    config = module.config.Chronos2CoreConfig(**sizes, chronos_config=forecasting | patch_sizes)
    directory = tmp_path_factory.mktemp("chronos")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        module.Chronos2Model(config).save_pretrained(directory)
    return directory


@pytest.fixture
def tiny_chronos(tiny_chronos_directory, monkeypatch):
    """Replaces the download of Chronos-2's weights."""
    monkeypatch.setattr(chronos, "download_weights", lambda: tiny_chronos_directory)
    yield
    chronos.load_pipeline.cache_clear()


@pytest.fixture(autouse=True)
def _use_tiny_chronos_when_parametrized(request):
    """Tests over all registered models thus skip Chronos2 without its extra, and never download it."""
    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    if any(isinstance(value, str) and value == "Chronos2" for value in parameters):
        request.getfixturevalue("tiny_chronos")


@pytest.fixture
def isolated_registry():
    """Removes the models and backbones that a test registers."""
    saved = [(table, dict(table)) for table in (registry.get_entries(), BACKBONES)]
    yield
    for table, content in saved:
        table.clear()
        table.update(content)


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path, data_root):
    """Runs `basicts` in an empty directory, and returns its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BASICTS_DATA", str(data_root))

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["basicts", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code, *capsys.readouterr())

    return run_cli


@pytest.fixture(scope="session")
def start_process():
    """Runs Python code in a real process, forked from a server that has preloaded the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["basicts_ext.runs.launcher", "basicts_ext.cli", "torch._dynamo"])
    processes = []

    def start(code, **variables):
        code = f"import torch; torch.set_num_threads(1)\n{code}"
        processes.append(context.Process(target=exec, args=(code, variables)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
