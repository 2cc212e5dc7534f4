"""Time training steps on a GPU, eagerly and as CUDA graphs, and forecasts, on a synthetic network.

python benchmarks/gpu.py [--precision float32] [--sensors 170]

It exits with status 1 unless CUDA graphs are at least twice as fast. That limit is for 170 sensors.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from measure import select_model_settings
from speed import ONE_STEP_SETTINGS, measure_forecast_seconds, measure_step_seconds

from basicts_ext import Config
from basicts_ext.cli.tables import print_table
from basicts_ext.data.series import Series
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.runs import launcher
from basicts_ext.training.budget import Budget, Clock
from basicts_ext.training.loop import RunContext
from basicts_ext.utils.progress import ProgressReporter

Row = tuple[str, float | None, float]  # label, eager seconds, seconds with the default settings
MIN_SPEEDUP = 2


def measure_eager_and_graphed_seconds(runner: Any, phase: Any) -> list[float]:
    entry, durations = runner.cfg.entry, []
    for replayable in (False, True):
        runner.cfg.entry = replace(entry, replayable=replayable)
        durations.append(measure_step_seconds(runner, phase, call_count=8 if not replayable else 32))
    return durations


def generate_timings(series: Series, directory: Path, precision: str) -> Iterator[Row]:
    def train_one_step(model: str, **settings: Any) -> Any:
        cfg = Config(
            model, device="cuda", precision=precision, **select_model_settings(model, ONE_STEP_SETTINGS), **settings
        )
        return launcher.train_model(cfg, series, RunContext(directory, ProgressReporter(quiet=True)))

    def measure_training_seconds(runner: Any) -> list[float]:
        return measure_eager_and_graphed_seconds(
            runner, runner.build_forecast_phase("train", runner.model, Budget(Clock()))
        )

    stot = train_one_step("STOT", pretrain_sensors=None)
    yield (
        "STOT pre-training step, 8 windows, all sensors",
        *measure_eager_and_graphed_seconds(stot, stot.build_pretraining_phase()),
    )
    for runner in (stot, train_one_step("STOTPlus")):
        with runner.freeze_encoder():
            yield f"{runner.cfg.model_name} forecast training, 8 windows", *measure_training_seconds(runner)
        yield f"{runner.cfg.model_name} forecast from raw history, 8 windows", None, measure_forecast_seconds(runner, 8)
    msstdt = train_one_step("MSSTDT", horizon=24, samples=8)
    yield "MSSTDT training step, 8 windows, horizon 24", *measure_training_seconds(msstdt)
    yield "MSSTDT forecast, one window, 8 samples", None, measure_forecast_seconds(msstdt, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--sensors", type=int, default=170)
    arguments = parser.parse_args()
    series = replace(simulate_traffic(sensors=arguments.sensors, steps=17856), bounds=(10713, 10713 + 60))
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = list(generate_timings(series, Path(temporary_directory), arguments.precision))
    print_table(
        f"Synthetic data, {arguments.sensors} sensors, {torch.cuda.get_device_name()}",
        ["Work", "Eager, ms", "By default, ms"],
        (
            [label, *("" if seconds is None else f"{1000 * seconds:.2f}" for seconds in durations)]
            for label, *durations in rows
        ),
    )
    sys.exit(
        any(
            eager_seconds and eager_seconds < MIN_SPEEDUP * graphed_seconds
            for _, eager_seconds, graphed_seconds in rows
        )
    )


if __name__ == "__main__":
    main()
