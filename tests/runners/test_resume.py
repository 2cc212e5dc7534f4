"""Resuming after a kill or a signal, and handling corrupt checkpoints and insufficient disk space or memory."""

import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from basicts.runners.callback import BasicTSCallback, GradAccumulation
from safetensors.torch import load_file
from torch.optim.lr_scheduler import StepLR

from basicts_ext import UserError
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import read_run_json
from basicts_ext.training import budget, memory
from basicts_ext.training.checkpoints import CheckpointStore
from basicts_ext.training.loop import TrainingLoop
from basicts_ext.utils.progress import ProgressReporter

TRAINING_SCRIPT = """
from basicts_ext import Config
from basicts_ext.runs import launcher
from basicts_ext.utils.progress import ProgressReporter
launcher.run_training(Config(model, "Synthetic", **settings), data_root, run_directory, ProgressReporter(quiet=True))
"""


def load_run_outputs(directory):
    """Return a run's exact metrics, step count, history and weights, without its timings."""
    result, history = (json.loads((directory / name).read_text()) for name in ("result.json", "history.json"))
    weights = {name: tensor.tolist() for name, tensor in load_file(directory / "model.safetensors").items()}
    return result["metrics"], result["steps"], [record | {"seconds": 0} for record in history], weights


def get_saved_step(directory):
    return max((int(path.stem) for path in directory.glob("resume/*.state")), default=0)


def wait_for_step(process, directory, step):
    while process.is_alive() and get_saved_step(directory) < step:
        time.sleep(0.002)


@pytest.fixture
def run_training(make_tiny_config, data_root, tmp_path):
    def run_training(model, run_name="run", **overrides):
        launcher.run_training(make_tiny_config(model, **overrides), data_root, tmp_path / run_name)
        return tmp_path / run_name

    return run_training


@pytest.fixture
def start_training(start_process, get_tiny_settings, data_root, tmp_path):
    def start_training(model, run_name="run", **overrides):
        return start_process(
            TRAINING_SCRIPT,
            model=model,
            settings=get_tiny_settings(model) | overrides,
            data_root=data_root,
            run_directory=tmp_path / run_name,
        )

    return start_training


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("STOT", {"pretrain_steps": 12}), ("STOTPlus", {"members": 2, "num_steps": 9}), ("MSSTDT", {"test_stride": 9})],
)
def test_repeated_sigkill_does_not_change_outputs(model, overrides, start_training, tmp_path):
    settings = {"num_steps": 14, "validations": 3, "save_seconds": 0} | overrides
    start_training(model, "uninterrupted", **settings).join()
    rng, kill_count, directory = random.Random(0), 0, tmp_path / "run"
    while not (directory / "result.json").exists():
        # The last kills occur during calibration and testing.
        process, start_step = start_training(model, **settings), get_saved_step(directory)
        wait_for_step(process, directory, start_step + rng.randint(kill_count < 12, 3) if kill_count < 16 else 10**9)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kill_count += process.exitcode != 0
    assert kill_count >= 3
    assert load_run_outputs(directory) == load_run_outputs(tmp_path / "uninterrupted")
    assert not list(directory.rglob("*.partial"))


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def kill_after_saves(monkeypatch):
    """Returns a function that makes every `interval`-th checkpoint save raise `SimulatedKill` after writing."""

    def install(interval):
        save, call_counter = CheckpointStore.save, iter(range(1, 10**6))

        def save_and_raise(*arguments):
            save(*arguments)
            if next(call_counter) % interval == 0:
                raise SimulatedKill

        monkeypatch.setattr(CheckpointStore, "save", save_and_raise)

    return install


def retry_until_complete(function):
    while True:
        try:
            return function()
        except SimulatedKill:
            continue


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("STOT", {"hide_share": 0.25}),
        ("STOTPlus", {"members": 2, "num_steps": 3}),
        ("MSSTDT", {"anchor_search": True, "diffusion_steps": 10, "test_stride": 9, "validations": 2}),
        ("STID", {"patience": 2, "validations": 30, "num_steps": 30, "lr": 0.3, "batch_size": 200}),
        (
            "STID",
            {"callbacks": [GradAccumulation(2)], "optimizer": "Adam", "batch_size": 200, "num_steps": 7}
            | {"lr_scheduler": StepLR, "lr_scheduler_params": {"step_size": 3}},
        ),
    ],
)
def test_run_resumes_from_every_checkpoint(model, settings, run_training, kill_after_saves):
    expected = load_run_outputs(run_training(model, "uninterrupted", save_seconds=0, **settings))
    kill_after_saves(1)
    assert load_run_outputs(retry_until_complete(lambda: run_training(model, save_seconds=0, **settings))) == expected


def test_time_budget_includes_time_before_resume(run_training, kill_after_saves, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(budget, "perf_counter", lambda: next(ticks) / 4)
    kill_after_saves(5)
    directory = retry_until_complete(lambda: run_training("STOTPlus", minutes=0.2, num_steps=8, save_seconds=0))
    result, history = (json.loads((directory / name).read_text()) for name in ("result.json", "history.json"))
    assert result["seconds"]["train"] == pytest.approx(12, abs=2.5)
    phases = [record["phase"] for record in history]
    assert len(phases) == len(set(phases)) > 3 and result["steps"] > 25


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_before_exit(signal_number, run_training, tmp_path, monkeypatch):
    expected, run_step, handler = (
        load_run_outputs(run_training("STID", "uninterrupted")),
        TrainingLoop.run_step,
        signal.getsignal(signal_number),
    )

    def run_step_with_signal(runner, *arguments):
        if runner.global_steps == 2:
            os.kill(os.getpid(), signal_number)
        run_step(runner, *arguments)

    monkeypatch.setattr(TrainingLoop, "run_step", run_step_with_signal)
    with pytest.raises(SystemExit) as exit_info:
        run_training("STID")
    assert (exit_info.value.code, get_saved_step(tmp_path / "run"), signal.getsignal(signal_number)) == (
        128 + signal_number,
        3,
        handler,
    )
    assert load_run_outputs(run_training("STID")) == expected


@pytest.mark.parametrize(
    ("corrupt_count", "message"), [(1, "Falling back to the one before"), (2, "Training starts again")]
)
def test_corrupt_checkpoint_is_skipped_and_reported(corrupt_count, message, run_training, capsys):
    directory = run_training("STID", save_seconds=0)
    expected = load_run_outputs(directory)
    (directory / "result.json").unlink()
    latest_path, previous_path = sorted(directory.glob("resume/*"), reverse=True)
    content = bytearray(latest_path.read_bytes())
    content[len(content) // 2] ^= 1
    latest_path.write_bytes(content)
    if corrupt_count == 2:
        previous_path.write_bytes(previous_path.read_bytes()[:1000])
    assert load_run_outputs(run_training("STID", save_seconds=0)) == expected
    assert message in capsys.readouterr().err


def test_loading_checkpoint_executes_no_code(tmp_path):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoints = CheckpointStore(tmp_path, ProgressReporter(quiet=True))
    checkpoints.save({"model": MaliciousPayload()}, 1)
    assert checkpoints.load_latest() is None and not (tmp_path / "ran").exists()


def test_full_disk_keeps_last_valid_checkpoint(run_training, tmp_path, monkeypatch):
    expected, call_counter = load_run_outputs(run_training("STID", "uninterrupted", save_seconds=0)), iter(range(100))

    def fail_fsync(_):
        if next(call_counter) >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        with pytest.raises(OSError, match=r"No space left on device.*is kept"):
            run_training("STID", save_seconds=0)
    assert sorted(int(path.stem) for path in tmp_path.glob("run/resume/*")) == [2, 3]
    assert load_run_outputs(run_training("STID", save_seconds=0)) == expected


def test_run_directory_is_locked_against_concurrent_runs(start_training, run_training, tmp_path):
    settings = {"num_steps": 10**6, "save_seconds": 0}
    process = start_training("STID", **settings)
    wait_for_step(process, tmp_path / "run", 1)
    with pytest.raises(UserError, match="Another run is writing"):
        run_training("STID", **settings)
    process.terminate()
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM and (tmp_path / "run/config.json").exists()


def test_longer_schedule_extends_run_and_keeps_previous_result(run_training):
    settings = {"schedule": "constant", "validations": 1}
    first_result = json.loads((run_training("STOT", num_steps=4, **settings) / "result.json").read_text())
    for overrides in ({"num_steps": 3}, {"num_steps": 8, "lr": 0.1}, {"num_steps": 4, "minutes": 1}):
        with pytest.raises(UserError, match=r"holds a run with (num_steps=4|lr=0.003|minutes=None)"):
            run_training("STOT", **settings | overrides)
    directory = run_training("STOT", num_steps=9, **settings)
    continued_history, expected = (
        load_run_outputs(directory)[2],
        load_run_outputs(run_training("STOT", "uninterrupted", num_steps=9, **settings))[2],
    )
    assert [record["step"] for record in continued_history] == [4, 4, 9]
    assert continued_history[-1]["val_MAE"] == expected[-1]["val_MAE"]
    assert [json.loads(path.read_text()) for path in directory.glob("result_*.json")] == [first_result]
    assert read_run_json(directory / "result.json")["continued_from"][0]["num_steps"] == 4
    shutil.rmtree(directory / "resume")
    with pytest.raises(UserError, match="num_steps=9"):
        run_training("STOT", num_steps=12, **settings)


def test_longer_time_limit_adds_members_to_finished_ensemble(run_training, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(budget, "perf_counter", lambda: next(ticks) / 4)
    short_history, long_history = (
        load_run_outputs(run_training("STOTPlus", minutes=minutes, num_steps=8))[2] for minutes in (0.12, 0.3)
    )
    assert long_history[: len(short_history)] == short_history and len(long_history) > len(short_history) + 1


class NaNInjector(BasicTSCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, runner, step):
        if step == self.step:
            runner.optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)


@pytest.mark.parametrize(("model", "step", "overrides"), [("STID", 4, {}), ("STOTPlus", 11, {"members": 3})])
def test_diverged_run_reports_cause_and_keeps_best_model(model, step, overrides, run_training, run_cli):
    for _ in range(2):  # a rerun raises the same error and keeps the model
        with pytest.raises(UserError, match=r"diverged in .* by step .* Lower lr .* is kept in"):
            run_training(model, validations=3, callbacks=[NaNInjector(step)], **overrides)
        assert not Path("run/result.json").exists()
        assert json.loads(run_cli("eval", "run", "--json")[1])["metrics"]["overall"]["MAE"] < 1000


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("STOT", {"batch_size": 300, "backbone_width": 64}, r"A step of 300 windows .* Lower batch_size to \d+"),
        ("STOT", {"pretrain_batch_size": 400, "input_len": 288, "encoder_width": 64}, "Lower pretrain_batch_size"),
        ("STOTPlus", {"width": 10**6}, "Training this model needs .* width"),
    ],
)
def test_run_exceeding_memory_is_refused_before_training(model, settings, message, run_training, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "get_available_bytes", lambda *_: 50 * 10**6)
    monkeypatch.setattr(TrainingLoop, "run_step", None)
    with pytest.raises(UserError, match=message):
        run_training(model, **settings)
    assert not (tmp_path / "run").exists()


def test_batch_memory_estimate_matches_closed_form():
    weight = torch.ones(1000, requires_grad=True)
    with pytest.raises(UserError, match=r"needs 5\.2 GB .* Lower batch_size to 192307 or less"):
        # exp saves its output: 4,000 bytes per window, plus 30% for the backward pass.
        memory.check_batch_size(lambda window_count: weight.expand(window_count, -1).exp(), "batch_size", 10**6, 10**9)


@pytest.mark.parametrize("name", ["config.json", "result.json", "resume"])
def test_newer_format_version_is_refused(name, run_training, run_cli):
    directory = run_training("STID")
    if name == "resume":
        (directory / "result.json").unlink()
        CheckpointStore(directory / name, ProgressReporter()).save({"format_version": 2}, 99)
    else:
        (directory / name).write_text(json.dumps(read_run_json(directory / name) | {"format_version": 2}))
        assert "Upgrade basicts-ext" in run_cli("leaderboard", directory)[2]
    with pytest.raises(UserError, match="format version 2, which is newer"):
        run_training("STID")
