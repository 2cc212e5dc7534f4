"""Time our models on the CPU against their limits, in multiples of Y, on a synthetic network of PEMS08's shape.

python benchmarks/speed.py [--precision float32] [--sensors 170]

It exits with status 1 if a limit is exceeded. The limits are for 170 sensors. Run nothing else meanwhile.
"""

import argparse
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from measure import run_model, select_model_settings
from yardstick import measure_y_seconds

from basicts_ext import Config, Forecaster
from basicts_ext.cli.tables import print_table
from basicts_ext.data.series import Series
from basicts_ext.data.storage import store
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.runners.hardware import keep_freed_memory
from basicts_ext.runs import launcher
from basicts_ext.training.budget import Budget, Clock
from basicts_ext.training.loop import RunContext
from basicts_ext.utils.progress import ProgressReporter

Row = tuple[str, float, float]  # label, seconds, limit in Y
ONE_STEP_SETTINGS: dict[str, Any] = {"num_steps": 1, "pretrain_steps": 1, "validations": 1}
MEMORY_LIMIT_MB = 3000


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the seconds per call: the median of five timings, after a warm-up."""

    def call_and_synchronise() -> None:
        for _ in range(call_count):
            function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return statistics.median(timeit.repeat(call_and_synchronise, number=1, repeat=6)[1:]) / call_count


def measure_step_seconds(runner: Any, phase: Any, call_count: int = 1) -> float:
    """Time a training step on 8 random windows: batch gathering, forward, backward and optimiser."""
    origins = phase.origins[torch.randperm(len(phase.origins))[:8]]
    phase.budget.max_steps = 1000
    runner.setup_phase(phase)
    return measure_seconds(lambda: runner.run_step(origins), call_count)


def measure_forecast_seconds(runner: Any, window_count: int) -> float:
    origins = runner.val_windows.origins[::2][:window_count]
    return measure_seconds(lambda: runner.trained.predict(runner.val_windows.get_batch(origins)))


def generate_timings(series: Series, directory: Path, precision: str) -> Iterator[Row]:
    def train_one_step(model: str, **settings: Any) -> Any:
        cfg = Config(
            model, device="cpu", precision=precision, **select_model_settings(model, ONE_STEP_SETTINGS), **settings
        )
        return launcher.train_model(cfg, series, RunContext(directory, ProgressReporter(quiet=True)))

    stot = train_one_step("STOT", pretrain_sensors=None)
    yield (
        "STOT pre-training step, 8 windows, all sensors",
        measure_step_seconds(stot, stot.build_pretraining_phase()),
        1.5,
    )
    with stot.freeze_encoder(), stot.cache_states():
        phase = stot.build_forecast_phase("train", stot.model, Budget(Clock()))
        yield "STOT forecast training, 8 windows, cached states", measure_step_seconds(stot, phase), 0.35
    yield "STOT forecast from raw history, 8 windows", measure_forecast_seconds(stot, 8), 0.44

    msstdt = train_one_step("MSSTDT", horizon=24, samples=8)
    # Only some steps include the fusion loss, so several are timed together.
    phase = msstdt.build_forecast_phase("train", msstdt.model, Budget(Clock()))
    yield "MSSTDT training step, 8 windows, horizon 24", measure_step_seconds(msstdt, phase, call_count=8), 2.4
    yield "MSSTDT forecast, one window, 8 samples", measure_forecast_seconds(msstdt, 1), 0.4
    msstdt.model.config.samples = 32
    yield "MSSTDT forecast, 32 samples, per window of 8", measure_forecast_seconds(msstdt, 8) / 8, 0.8

    frame = pd.DataFrame(
        series.values[..., 0], series.timeline.get_times(np.arange(len(series.values))), series.sensors
    )
    Forecaster("STOTPlus", verbose=False, device="cpu", precision=precision, **ONE_STEP_SETTINGS).fit(series).save(
        directory / "model"
    )
    forecaster, recent_frame = Forecaster.load(directory / "model", device="cpu"), frame.iloc[-8100:]
    yield (
        "STOTPlus Forecaster.predict, one window",
        measure_seconds(lambda: forecaster.predict(recent_frame).point),
        0.1,
    )


def measure_peak_memory_mb(series: Series, directory: Path, precision: str) -> float:
    """Measure a short `basicts run` of STOT in a subprocess. States are cached on disk, so more steps add no memory."""
    store.save_dataset(series, directory)
    settings = ONE_STEP_SETTINGS | {"num_steps": 30, "pretrain_steps": 30, "eval_after_train": False}
    settings |= {"device": "cpu", "precision": precision}
    return run_model("STOT", directory, directory / "run", settings)[1].megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--sensors", type=int, default=170)
    arguments = parser.parse_args()
    # A short validation split shortens calibration, which is not timed here.
    series = replace(simulate_traffic(sensors=arguments.sensors, steps=17856), bounds=(10713, 10713 + 40))
    with tempfile.TemporaryDirectory() as temporary_directory:
        peak_memory_mb = measure_peak_memory_mb(series, Path(temporary_directory), arguments.precision)
        y_seconds = measure_y_seconds()
        keep_freed_memory()  # as the command does
        rows = [
            (label, seconds / y_seconds, limit, "Y")
            for label, seconds, limit in generate_timings(series, Path(temporary_directory), arguments.precision)
        ]
    rows.append(("STOT training, peak memory", peak_memory_mb, MEMORY_LIMIT_MB, "MB"))
    print_table(
        f"Synthetic data, {arguments.sensors} sensors; Y = {y_seconds:.3f} s on {torch.get_num_threads()} threads",
        ["Work", "Measured", "Limit", "Met"],
        (
            [label, f"{round(value, 3):g} {unit}", f"{limit} {unit}", str(value <= limit)]
            for label, value, limit, unit in rows
        ),
    )
    sys.exit(any(value > limit for _, value, limit, _ in rows))


if __name__ == "__main__":
    main()
