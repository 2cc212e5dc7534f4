"""Check time and memory against their limits as the data grows, on synthetic data.

python benchmarks/scale.py [memory] [growth] [large] [large-stotplus]

Each part takes five to ten minutes. It exits with status 1 if a limit is exceeded. Run nothing else meanwhile.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from measure import SHORT_RUN_SETTINGS, run_model, run_python
from yardstick import measure_y_seconds

from basicts_ext.cli.tables import print_table
from basicts_ext.data.storage import store
from basicts_ext.data.synthetic import simulate_traffic

MODELS = "AnalogNet", "STOT", "STOTPlus", "MSSTDT"
Row = tuple[str, float, float, str]  # label, measured value, limit, unit


@contextmanager
def create_temporary_dataset(
    sensor_count: int, step_count: int, step: str = "5min", validation_step_count: int | None = None
) -> Iterator[Path]:
    series = simulate_traffic(sensor_count, step_count, step=step)
    if validation_step_count:
        series = replace(series, bounds=(series.bounds[0], series.bounds[0] + validation_step_count))
    with tempfile.TemporaryDirectory() as temporary_directory:
        store.save_dataset(series, Path(temporary_directory))
        del series
        yield Path(temporary_directory)


def measure_memory(_: float) -> Iterator[Row]:
    """Measure complete runs, with calibration and a test subsample. More steps or test windows add no memory."""
    with create_temporary_dataset(883, 28224) as data_root:
        for model in MODELS:
            settings = SHORT_RUN_SETTINGS | {"eval_after_train": True, "test_stride": 200}
            usage = run_model(model, data_root, data_root / model, settings)[1]
            yield f"{model} on PEMS07's shape", usage.megabytes, 6000, "MB"


def measure_growth(_: float) -> Iterator[Row]:
    def measure_one_epoch(
        model: str, overrides: dict[str, int], sensor_count: int, step_count: int
    ) -> tuple[float, float]:
        settings = {"num_epochs": 1, "pretrain_epochs": 1, "validations": 1, "eval_after_train": False}
        with create_temporary_dataset(sensor_count, step_count, validation_step_count=40) as data_root:
            result, usage = run_model(model, data_root, data_root / "run", settings | overrides)
        return result["seconds"]["train"], usage.megabytes

    short_input = {"input_len": 48}  # at 288, 10 times the steps would give 18 times the pre-training windows
    for model, overrides, axis, small_shape, large_shape in (
        ("STOT", short_input, "steps", (20, 1000), (20, 10_000)),
        ("STOTPlus", short_input, "steps", (20, 1000), (20, 10_000)),
        ("MSSTDT", {}, "steps", (20, 1000), (20, 10_000)),
        ("AnalogNet", {"batch_size": 8}, "steps", (20, 1000), (20, 10_000)),
        ("AnalogNet", {"batch_size": 8}, "sensors", (100, 1000), (1000, 1000)),
        ("STOTPlus", {}, "sensors", (100, 1000), (1000, 1000)),
    ):
        small_usage, large_usage = (
            measure_one_epoch(model, overrides, *small_shape),
            measure_one_epoch(model, overrides, *large_shape),
        )
        for quantity, small_value, large_value in zip(
            ("an epoch's time", "memory"), small_usage, large_usage, strict=True
        ):
            yield f"{model}, 10 times the {axis}: {quantity}", large_value / small_value, 12, "times"


_FORECAST_SCRIPT = """
import sys
from basicts_ext import Forecaster
from basicts_ext.data.storage import store
point = Forecaster.load(sys.argv[1]).predict(store.load_dataset("Synthetic", sys.argv[2])).point
assert point.shape == (12, 8600) and point.notna().all(axis=None)
"""


def measure_large_network(model: str, max_megabytes: int, y_seconds: float) -> Iterator[Row]:
    """Use the shape of LargeST's California set: 8,600 sensors for a year, at 15-minute steps."""
    with create_temporary_dataset(8600, 35040, "15min") as data_root:
        settings = SHORT_RUN_SETTINGS | {"num_steps": 200, "pretrain_steps": 200}
        training_usage = run_model(model, data_root, data_root / "run", settings)[1]
        forecast_usage = run_python("-c", _FORECAST_SCRIPT, data_root / "run", data_root)[1]
    label = f"{model} on 8,600 x 35,040: 200 steps per phase, and a forecast"
    yield label, (training_usage.seconds + forecast_usage.seconds) / y_seconds, 4500, "Y"
    yield label, max(training_usage.megabytes, forecast_usage.megabytes), max_megabytes, "MB"


def main() -> None:
    parts: dict[str, Callable[[float], Iterator[Row]]] = {
        "memory": measure_memory,
        "growth": measure_growth,
        "large": partial(measure_large_network, "AnalogNet", 8000),
        "large-stotplus": partial(measure_large_network, "STOTPlus", 12_000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    y_seconds = measure_y_seconds()
    rows = [row for name in parser.parse_args().parts for row in parts[name](y_seconds)]
    print_table(
        f"Synthetic data; Y = {y_seconds:.3f} s on {torch.get_num_threads()} threads",
        ["Work", "Measured", "Limit", "Met"],
        ([label, f"{value:.4g} {unit}", f"{limit} {unit}", str(value <= limit)] for label, value, limit, unit in rows),
    )
    sys.exit(any(value > limit for _, value, limit, _ in rows))


if __name__ == "__main__":
    main()
