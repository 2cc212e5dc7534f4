"""Time every path that a user calls, through the command and through Python, on synthetic data.

python benchmarks/paths.py [--sensors 20,170,883] [--models AnalogNet,STOT,STOTPlus,MSSTDT]

Each time is one complete call, in multiples of Y. A command's time includes start-up. Run nothing else meanwhile.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from measure import SHORT_RUN_SETTINGS, ResourceUsage, run_basicts, run_model, run_python, select_model_settings
from yardstick import measure_y_seconds

from basicts_ext.cli.tables import print_table
from basicts_ext.data.synthetic import simulate_traffic

STEP_COUNT, SPLIT = 2000, "49:1:1"  # 16 windows to validate and calibrate on, and 18 to test
Row = tuple[str, ResourceUsage, ResourceUsage]  # label, usage through the command, usage through Python

_SCRIPT_PREAMBLE = """
import json, sys, time
from basicts_ext import Forecaster
from basicts_ext.data.read import read
def print_seconds(function):
    start_time = time.perf_counter()
    function()
    print(time.perf_counter() - start_time)
"""
_READ_SCRIPT = _SCRIPT_PREAMBLE + "print_seconds(lambda: read(sys.argv[1]))"
_MODEL_SCRIPT = (
    _SCRIPT_PREAMBLE
    + """
import pandas as pd
name, path, split, settings = sys.argv[1:]
frame, forecaster = pd.read_csv(path, index_col=0, parse_dates=True), Forecaster(name, **json.loads(settings))
print_seconds(lambda: forecaster.fit(frame, split=split))
print_seconds(lambda: forecaster.backtest(frame))
print_seconds(lambda: forecaster.predict(frame).quantile(0.95))
"""
)


def measure_python_calls(code: str, *arguments: object) -> list[ResourceUsage]:
    """Return the usage of each call that `code` times. The peak memory is that of the whole process."""
    output, usage = run_python("-c", code, *arguments)
    return [ResourceUsage(float(line), usage.megabytes) for line in output.split()]


def generate_timings(sensor_count: int, models: list[str], directory: Path) -> Iterator[Row]:
    series, csv_path = simulate_traffic(sensor_count, STEP_COUNT), directory / "readings.csv"
    times = series.timeline.get_times(np.arange(STEP_COUNT)).rename("time")
    pd.DataFrame(series.values[..., 0], times, series.sensors).to_csv(csv_path)
    import_usage = run_basicts(
        "data", "import", csv_path, "--name", "Synthetic", "--split", SPLIT, "--data", directory
    )[1]
    yield f"Import {STEP_COUNT} rows of CSV", import_usage, measure_python_calls(_READ_SCRIPT, csv_path)[0]
    for model in models:
        run_directory = directory / model
        command_usages = [
            run_model(model, directory, run_directory, SHORT_RUN_SETTINGS)[1],
            run_basicts("eval", run_directory, "--data", directory)[1],
            run_basicts(
                "predict",
                run_directory,
                "--input",
                csv_path,
                "--output",
                directory / "forecast.csv",
                "--quantiles",
                0.95,
            )[1],
        ]
        labels = f"train {SHORT_RUN_SETTINGS['num_steps']} steps per phase", "evaluate 18 windows", "forecast"
        python_usages = measure_python_calls(
            _MODEL_SCRIPT, model, csv_path, SPLIT, json.dumps(select_model_settings(model, SHORT_RUN_SETTINGS))
        )
        yield from zip((f"{model}: {label}" for label in labels), command_usages, python_usages, strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sensors", default="20,170,883")
    parser.add_argument("--models", default="AnalogNet,STOT,STOTPlus,MSSTDT")
    options, y_seconds = parser.parse_args(), measure_y_seconds()

    def print_rows(title: str, rows: Iterator[Row] | list[Row]) -> None:
        cells = (
            [
                label,
                *(text for usage in usages for text in (f"{usage.seconds / y_seconds:.2f}", f"{usage.megabytes:.0f}")),
            ]
            for label, *usages in rows
        )
        print_table(title, ["Work", "Command, Y", "MB", "Python, Y", "MB"], cells)

    startup_row = (
        "--help; import Forecaster",
        run_basicts("--help")[1],
        run_python("-c", "from basicts_ext import Forecaster")[1],
    )
    print_rows(f"Start-up; Y = {y_seconds:.3f} s on {torch.get_num_threads()} threads", [startup_row])
    for sensor_count in map(int, options.sensors.split(",")):
        with tempfile.TemporaryDirectory() as temporary_directory:
            print_rows(
                f"Synthetic data, {sensor_count} sensors",
                generate_timings(sensor_count, options.models.split(","), Path(temporary_directory)),
            )


if __name__ == "__main__":
    main()
