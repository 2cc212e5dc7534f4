"""Distributed training and evaluation in real processes, over the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from basicts_ext import UserError
from basicts_ext.models.adapters import basicts_defaults
from basicts_ext.runs import results
from basicts_ext.training.budget import Budget, Clock
from basicts_ext.training.phase import Phase
from basicts_ext.utils import distributed
from basicts_ext.utils.distributed import DistributedContext

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
RANK_SCRIPT = """
import os, time
from basicts_ext import Config
from basicts_ext.data.storage import store
from basicts_ext.runners.pretraining import PretrainingRunner
from basicts_ext.runs import launcher
from basicts_ext.runs.pretraining import build_pretraining_config
from basicts_ext.training.loop import RunContext, TrainingLoop
from basicts_ext.utils.distributed import init_distributed
from basicts_ext.utils.progress import ProgressReporter
os.environ.update(environment)
with init_distributed() as group:
    for name, (model, settings) in runs.items():
        context = RunContext(output_directory / str(group.rank), ProgressReporter(quiet=True), group)
        if name == "time_limit" and group.rank:
            run_step = TrainingLoop.run_step
            TrainingLoop.run_step = lambda *arguments: (run_step(*arguments), time.sleep(0.01))
        runner = launcher.train_model(Config(model, **settings), store.load_dataset("Synthetic", data_root), context)
        outputs = runner.model.state_dict(), runner.history, runner.validation
        torch.save(outputs, output_directory / f"{name}{group.rank}")
    cfg = build_pretraining_config({"num_steps": 2, "validations": 1, "batch_size": 2, "width": 32, "layers": 1})
    runner = PretrainingRunner(cfg, [store.load_dataset("Synthetic", data_root)], context)
    runner.train()
    torch.save((runner.model.state_dict(), runner.history), output_directory / f"pretraining{group.rank}")
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def rank_outputs(start_process, get_tiny_settings, data_root, tmp_path_factory):
    """Maps each run's name to its (model, settings), and each rank's (state dict, history, validation metrics)."""
    output_directory, port = tmp_path_factory.mktemp("ranks"), str(find_free_port())
    runs = {name: (name, {"num_steps": 2, "batch_size": 2}) for name in basicts_defaults.MODELS}
    runs |= {name: (name, {}) for name in ("STOT", "STOTPlus", "ASTGCN", "AnalogNet")} | {
        "MSSTDT": ("MSSTDT", {"num_steps": 12})
    }
    runs["AnalogNet"][1].update(refit=True, fallback=True)
    runs["early_stopping"] = "STID", {"patience": 1, "validations": 40, "num_steps": 40, "lr": 0.5}
    sgd_settings = {"optimizer": "SGD", "schedule": "constant", "precision": "float32", "lr": 0.1}
    runs["full_batch"] = "DLinear", sgd_settings | {"batch_size": 190}
    runs["time_limit"] = "STOTPlus", {"minutes": 0.03, "num_steps": 10}
    runs = {name: (model, get_tiny_settings(model) | overrides) for name, (model, overrides) in runs.items()}
    environment = LOOPBACK_ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    processes = [
        start_process(
            RANK_SCRIPT,
            environment=environment | {"RANK": rank, "LOCAL_RANK": rank},
            runs=runs,
            data_root=data_root,
            output_directory=output_directory,
        )
        for rank in "01"
    ]
    for process in processes:
        process.join(500)
        assert process.exitcode == 0
    runs["pretraining"] = None
    return {name: (runs[name], *(torch.load(output_directory / f"{name}{rank}") for rank in "01")) for name in runs}


@pytest.mark.parametrize(
    "name",
    [
        "STOT",
        "STOTPlus",
        "MSSTDT",
        "ASTGCN",
        "early_stopping",
        "time_limit",
        "AnalogNet",
        "pretraining",
        *basicts_defaults.MODELS,
    ],
)
def test_ranks_end_with_equal_weights_after_equal_steps(name, rank_outputs):
    _, rank_0, rank_1 = rank_outputs[name]
    torch.testing.assert_close(rank_0[0], rank_1[0], rtol=0, atol=0)
    assert rank_0[1:] == rank_1[1:]
    if name == "early_stopping":
        assert rank_0[1][-1]["step"] < 40


def test_two_ranks_match_one_process_with_combined_batch(rank_outputs, train_tiny_model):
    (model, settings), (weights, *_), _ = rank_outputs["full_batch"]
    expected_weights = train_tiny_model(model, **settings | {"batch_size": 380}).model.state_dict()
    initial_weights = train_tiny_model(model, **settings | {"lr": 0.0}).model.state_dict()
    for name, tensor in expected_weights.items():
        # Not exact, because each rank divides by its own count of observed targets.
        assert (weights[name] - tensor).norm() < 0.01 * (tensor - initial_weights[name]).norm()


@pytest.mark.parametrize("world_size", [1, 2, 3, 7])
def test_shards_partition_the_windows(world_size):
    for count in (0, 1, 5, 22):
        items = [
            item for rank in range(world_size) for item in DistributedContext(rank, world_size).shard(range(count))
        ]
        assert items == list(range(count))
    visited_origins = []
    for rank in range(world_size):
        phase = Phase("", torch.nn.Identity(), torch.arange(100), 4, Budget(Clock()), None)
        phase.shuffled_origins = torch.arange(100).flip(0)
        while not phase.is_between_epochs:
            visited_origins += phase.get_next_batch(DistributedContext(rank, world_size)).tolist()
    assert sorted(visited_origins) == list(range(100))


@pytest.fixture
def start_torchrun(get_tiny_settings, data_root, tmp_path):
    @contextmanager
    def start_torchrun(options, run_name, **overrides):
        set_options = [f"--set={key}={value}" for key, value in (get_tiny_settings("STOT") | overrides).items()]
        command = ["-m", "basicts_ext", "run", "--model", "STOT", "--dataset", "Synthetic", "--json", *set_options]
        path_options = ["--data", data_root, "--out", tmp_path / run_name]
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--master-addr=127.0.0.1",
                *options,
                *command,
                *path_options,
            ],
            env=os.environ | LOOPBACK_ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            yield process
        finally:
            process.terminate()
            process.wait()

    return start_torchrun


def test_torchrun_resumes_after_killed_rank_and_sigterm_on_one_or_two_nodes(start_torchrun, data_root, tmp_path):
    settings = {"num_steps": 20, "pretrain_steps": 20, "save_seconds": 0, "validations": 2}

    def wait_for_step(process, step):
        while process.poll() is None and not any(
            int(path.stem) >= step for path in tmp_path.glob("run/resume/*.state")
        ):
            time.sleep(0.01)

    def make_single_node_options():
        return ["--nproc-per-node=2", f"--master-port={find_free_port()}"]

    def make_two_node_launches():
        options = ["--nnodes=2", f"--master-port={find_free_port()}"]
        # The second node's output directory is never created, because the nodes need no shared file system.
        return (
            start_torchrun([*options, f"--node-rank={node_rank}"], run_name, **settings)
            for node_rank, run_name in enumerate(("run", "unused"))
        )

    with start_torchrun(make_single_node_options(), "uninterrupted", **settings) as process:
        output, error = process.communicate(timeout=200)
        assert process.returncode == 0, error
    expected = json.loads(output)  # printed once
    single_process_result = results.evaluate_run(tmp_path / "uninterrupted", data_root)
    assert (expected["test_windows"], expected["training_hardware"]["processes"]) == (
        single_process_result["test_windows"],
        2,
    )
    for step, metrics in single_process_result["metrics"].items():
        assert expected["metrics"][step] == pytest.approx(metrics, rel=1e-9)

    first_launch, second_launch = make_two_node_launches()
    with first_launch as first_node, second_launch as second_node:
        wait_for_step(first_node, 3)
        psutil.Process(second_node.pid).children()[0].kill()
        assert (
            "lost its connection" in first_node.communicate(timeout=60)[1]
            and first_node.returncode
            and second_node.wait(60)
        )

    with start_torchrun(make_single_node_options(), "run", **settings) as process:
        wait_for_step(process, 23)
        process.send_signal(signal.SIGTERM)
        error = process.communicate(timeout=60)[1]
        assert "Resuming 'pretrain'" in error and "Stopped, and saved" in error

    first_launch, second_launch = make_two_node_launches()
    with first_launch as first_node, second_launch as second_node:
        output, error = first_node.communicate(timeout=200)
        assert (first_node.returncode, second_node.wait(60)) == (0, 0), error
    assert "Resuming 'train'" in error and not (tmp_path / "unused").exists()
    assert json.loads(output)["metrics"] == expected["metrics"]


def test_gpus_option_starts_torchrun_with_the_same_arguments(run_cli, monkeypatch):
    arguments = ["run", "--model", "STID", "--dataset", "Synthetic", "--gpus", "2"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    status, _, message = run_cli(*arguments)
    assert status == 2 and "finds 1 here" in message
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(distributed.os, "execv", lambda _, argv: sys.exit(argv[2:]))
    launch_arguments = ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "basicts_ext"]
    assert run_cli(*arguments)[0] == launch_arguments + arguments


def test_cpu_ranks_do_not_require_one_gpu_each(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(distributed.dist, "init_process_group", lambda backend, **_: sys.exit(backend))
    with pytest.raises(UserError, match="device=cpu"), distributed.init_distributed():
        pass
    with pytest.raises(SystemExit, match="gloo"), distributed.init_distributed("cpu"):
        pass
