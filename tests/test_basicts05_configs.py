"""Configs and architectures in the style of BasicTS 0.5."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from basicts_ext import UserError
from basicts_ext.benchmark.jobs import plan_jobs
from basicts_ext.config import basicts05_model
from basicts_ext.config.basicts05_imports import DatasetFunctions
from basicts_ext.config.loader import load_config
from basicts_ext.data.storage import store

pytestmark = pytest.mark.usefixtures("isolated_registry")

ARCHITECTURE = """
import torch

class Diffuser(torch.nn.Module):
    def __init__(self, supports, width, seed):
        super().__init__()
        print("building")
        self.support, self.width, self.calls = supports[0], width, []

    def forward(self, history_data, future_data, batch_seen, epoch, train, **kwargs):
        self.calls.append((history_data, future_data, batch_seen, epoch, train))
        if not hasattr(self, "layers"):
            self.layers = torch.nn.Sequential(torch.nn.Linear(12, self.width), torch.nn.Linear(self.width, 12))
        hidden = history_data[..., 0] @ self.support + history_data[..., 0]
        return {"prediction": self.layers(hidden.mT).mT.unsqueeze(-1), "penalty": torch.tensor(7.0)}
"""
CONFIG = """
import random
import torch
from easydict import EasyDict
from basicts.data import TimeSeriesForecastingDataset
from basicts.metrics import masked_mae
from basicts.runners import SimpleTimeSeriesForecastingRunner
from basicts.scaler import ZScoreScaler
from basicts.utils import get_regular_settings, load_adj
from .arch import Diffuser

def penalised_loss(prediction, target, penalty, weight, null_val):
    return masked_mae(prediction, target, null_val) + weight * penalty

regular = get_regular_settings("Synthetic")
supports, _ = load_adj("datasets/Synthetic/adj_mx.pkl", "doubletransition")
CFG = EasyDict(_=random.randint(-1e3, 1e3), RUNNER=SimpleTimeSeriesForecastingRunner, GPU_NUM=1)
CFG.DATASET = dict(NAME="Synthetic", TYPE=TimeSeriesForecastingDataset, PARAM=dict(input_len=12, output_len=12))
CFG.DATASET.PARAM.train_val_test_ratio = regular["TRAIN_VAL_TEST_RATIO"]
CFG.SCALER = dict(TYPE=ZScoreScaler, PARAM=dict(norm_each_channel=False, rescale=True))
CFG.MODEL = dict(ARCH=Diffuser, FORWARD_FEATURES=[0, 2], TARGET_FEATURES=[0], SETUP_GRAPH=True)
CFG.MODEL.PARAM = dict(supports=[torch.tensor(support) for support in supports], width=4, seed=0)
CFG.METRICS = dict(NULL_VAL=regular["NULL_VAL"])
CFG.TRAIN = dict(NUM_EPOCHS=2, LOSS=penalised_loss, LOSS_ARGS=dict(weight=2), DATA=dict(BATCH_SIZE=200))
CFG.TRAIN.OPTIM = dict(TYPE="Adam", PARAM=dict(lr=0.01))
CFG.TRAIN.LR_SCHEDULER = dict(TYPE="MultiStepLR", PARAM=dict(milestones=[1], gamma=0.5))
CFG.TRAIN.CLIP_GRAD_PARAM = dict(max_norm=5.0)
CFG.TRAIN.CL = dict(WARM_EPOCHS=0, CL_EPOCHS=1, PREDICTION_LENGTH=12)
"""


@pytest.fixture
def write_config(tmp_path):
    def write_config(suffix=""):
        (directory := tmp_path / "baselines" / "Diffuser").mkdir(parents=True, exist_ok=True)
        (directory / "arch.py").write_text(ARCHITECTURE)
        (directory / "Synthetic.py").write_text(CONFIG + suffix)
        return directory / "Synthetic.py"

    return write_config


def test_config_trains_and_its_run_is_evaluated(write_config, run_cli):
    path, modules = write_config(), {name: sys.modules[name] for name in ("basicts.metrics", "random")}
    status, output, log = run_cli("run", "-c", path, "--out=run", "--json", "--set=width=6", "--set=param_seed=1")
    assert status == 0, log
    result = json.loads(output)
    assert (result["model"], result["steps"], result["parameters"]) == ("Diffuser", 4, 2 * 12 * 6 + 6 + 12)
    assert [record["lr"] for record in json.loads(Path("run/history.json").read_text())] == [0.01, 0.005]
    assert json.loads(run_cli("eval", "run", "-c", path, "--json")[1])["metrics"] == result["metrics"]
    assert all(sys.modules[name] is module for name, module in modules.items())
    assert "basicts.losses" not in sys.modules

    basicts05_model._PARAMETER_VALUES.clear()  # as in a new process
    status, _, log = run_cli("eval", "run", "-c", write_config("CFG.MODEL.PARAM.supports[0] *= 2"))
    assert status == 2 and "other arrays in MODEL.PARAM['supports']" in log


def test_network_and_loss_get_the_inputs_of_basicts05(write_config, data_root, synthetic_series, train_tiny_model):
    values = synthetic_series.values.copy()
    values[101, 0] = np.nan
    runner = train_tiny_model(load_config(write_config(), data_root), replace(synthetic_series, values=values))
    calls = runner.model.network.network.calls
    assert [call[2:4] for call in calls if call[4]][-4:] == [(0, 1), (1, 1), (2, 2), (3, 2)]
    assert all(call[1][..., 0].any() == call[4] for call in calls)  # only training sees the targets

    runner.model.train()
    runner.status, origins = type(runner.status).TRAINING, torch.tensor([100])
    loss = runner.compute_loss(origins)
    weekdays = synthetic_series.timeline.get_calendar(np.arange(88, 100))[:, 1]
    np.testing.assert_allclose(calls[-1][0][0, :, 3, 1], weekdays, atol=1e-5)
    prediction = runner.scaler.inverse_transform(runner.trained.predict(runner.train_windows.get_batch(origins)).point)
    errors = abs(prediction[0, :2].numpy() - values[100:102])  # in epoch 2 the curriculum covers two steps
    assert loss.item() == pytest.approx(np.nanmean(errors) + 2 * 7, rel=1e-4)


@pytest.mark.parametrize(
    ("suffix", "arguments", "message"),
    [
        ("class SubgraphRunner(CFG.RUNNER): ...\nCFG.RUNNER = SubgraphRunner", [], "own runner, SubgraphRunner"),
        ("CFG.TRAIN.FINETUNE_FROM = 'a.pt'", [], "cannot obey CFG.TRAIN.FINETUNE_FROM"),
        ("CFG.METRICS.TARGET = 'RMSE'", [], "CFG.METRICS.TARGET must be MAE"),
        ("CFG.DATASET.PARAM.train_val_test_ratio = [0.8, 0.1, 0.1]", [], "train_val_test_ratio"),
        ("CFG.MODEL.FORWARD_FEATURES = [0, 3]", [], "the data has 3 features"),
        ("CFG.MODEL.PARAM.depth = 2", [], "Building Diffuser from MODEL.PARAM failed"),
        ("", ["--horizon=6"], "output_len=12, not 6"),
        ("", ["--dataset=Other"], "for Synthetic, not for Other"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(suffix, arguments, message, write_config, run_cli):
    status, _, log = run_cli("run", "-c", write_config(suffix), *arguments)
    assert status == 2 and message in log


def test_bench_runs_a_config_only_on_its_dataset(write_config, data_root):
    path = str(write_config())
    jobs = plan_jobs([path, "STID"], ["Other", "Synthetic"], 1, {}, Path("runs"), data_root)
    assert [(job.model, job.dataset) for job in jobs] == [("STID", "Other"), (path, "Synthetic"), ("STID", "Synthetic")]
    with pytest.raises(UserError, match="Add that to --datasets"):
        plan_jobs([path], ["Other"], 1, {}, Path("runs"), data_root)


def test_benchmark_graphs_have_the_form_of_basicts05(synthetic_series, tmp_path):
    for name in ("PEMS08", "METR-LA"):
        store.save_dataset(replace(synthetic_series, name=name), tmp_path)
    load_adj, weights = DatasetFunctions(tmp_path).load_adj, synthetic_series.graph.toarray()
    np.testing.assert_array_equal(load_adj("datasets/PEMS08/adj_mx.pkl", "original")[1], (weights + weights.T) > 0)
    np.testing.assert_allclose(load_adj("datasets/METR-LA/adj_mx.pkl", "original")[1], weights + np.eye(5))
