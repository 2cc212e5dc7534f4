"""A config file with a user's model, in every command."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from basicts_ext import Forecaster, UserError, register_configs, registry
from basicts_ext.benchmark import jobs
from basicts_ext.data.covariates import Covariate
from basicts_ext.data.storage import store
from basicts_ext.report import page

pytestmark = pytest.mark.usefixtures("isolated_registry")

MODEL = """
import torch
from basicts_ext.models.base import Architecture

class Network(Architecture):
    def __init__(self, config):
        super().__init__(config)
        self.bias = torch.nn.Parameter(torch.zeros(config.output_len, 1, 1))

    def forecast(self, window):
        return {{"prediction": window.values[:, -1:] {operator} self.bias}}
"""
CONFIG = """
from basicts_ext import Config, ModelEntry, register
from basicts_ext.models.base import ModelConfig
from own_network import Network

register(ModelEntry("{name}", Network, ModelConfig))
CFG = Config("{name}", "PEMS08", horizon=3)
"""


def write_config(directory, name, operator="+"):
    Path(directory).mkdir()
    Path(directory, "own_network.py").write_text(MODEL.format(operator=operator))
    Path(directory, "config.py").write_text(CONFIG.format(name=name))
    return f"{directory}/config.py"


@pytest.fixture
def run_bench(run_cli, monkeypatch):
    """Runs `basicts bench`, and then each job's command in this process, which saves the imports."""

    def run_bench(*arguments):
        commands = []
        monkeypatch.setattr(
            jobs, "_run_in_subprocess", lambda job, root, _: commands.append(job.build_command(root)) or "queued"
        )
        _, _, log = run_cli("bench", "--minutes=0.001", "--out=runs", *arguments)
        for command in commands:
            assert run_cli(*command[command.index("run") :])[0] == 0
        return log

    return run_bench


def test_own_models_go_from_bench_to_report_and_verify(run_bench, run_cli, monkeypatch):
    first, second = write_config("a", "Shift"), write_config("b", "Gain", "*")
    run_bench(f"--models={first},{second}", "--datasets=Synthetic")
    assert "2 are already finished" in run_bench(f"--models={first},{second}", "--datasets=Synthetic")
    assert json.loads(Path("runs/Gain-config_Synthetic_seed1/result.json").read_text())["horizon"] == 3
    assert run_cli("submit", "runs", "--output=bundle.zip")[0] == 0
    monkeypatch.setattr(page, "_generate_run_plots", lambda *_: [])  # plots are slow, and tested elsewhere
    monkeypatch.setattr(page, "_generate_overview_plots", lambda *_: [])
    for command in (["verify", "bundle.zip"], ["report", "runs"], ["eval", "runs/Gain-config_Synthetic_seed1"]):
        for name in ("Shift", "Gain"):
            registry.get_entries().pop(name)
        status, _, log = run_cli(*command)
        assert status == 2 and "-c CONFIG" in log
        assert run_cli(*command, "-c", first, "-c", second)[0] == 0
    assert register_configs(second, first) == ["Gain", "Shift"]
    forecasts = {}
    for name in ("Shift", "Gain"):
        network = Forecaster.load(f"runs/{name}-config_Synthetic_seed1").model.network
        forecasts[name] = type(network).forecast.__code__.co_filename
    assert [Path(file).parent.name for file in forecasts.values()] == ["a", "b"]


def test_two_models_with_one_name_are_refused(run_bench):
    first, second = write_config("a", "Shift"), write_config("b", "Shift", "*")
    with pytest.raises(UserError, match="different models named Shift"):
        register_configs(first, second)
    assert "Rename one of the files" in run_bench(f"--models={first},{second}", "--datasets=Synthetic")
    renamed = Path(second).rename("b/other.py")
    assert "would share a leaderboard row" in run_bench(f"--models={first},{renamed}", "--datasets=Synthetic")


def test_bench_drops_covariates_unless_the_user_asks_for_them(run_bench, synthetic_series):
    rain = Covariate("rain", np.ones((len(synthetic_series.values), 1), np.float32), True)
    store.save_dataset(replace(synthetic_series, covariates=(rain,)), Path("datasets"))
    arguments = "--models=LastValue", "--datasets=Synthetic", "--data=datasets", "--seeds=2"
    assert "cannot use the covariates 'rain'" in run_bench(*arguments, "--set=use_covariates=true")
    assert run_bench(*arguments).count("so it gets use_covariates=false") == 1
    assert "2 are already finished" in run_bench(*arguments)
