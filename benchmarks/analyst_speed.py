"""Time an analyst's commands on synthetic hourly counts.

python benchmarks/analyst_speed.py

The status is 1 if a limit is exceeded. Run nothing else meanwhile.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from measure import run_basicts, run_python

from basicts_ext.data.synthetic import simulate_traffic

YEAR_STEPS = 365 * 24
_FIT_SCRIPT = """
import sys, time, torch
from basicts_ext import Forecaster
torch.set_num_threads(1)
start_time = time.process_time()
Forecaster(horizon=24, verbose=False).fit(sys.argv[1])
print(time.process_time() - start_time)
"""


def write_counts(path: Path, sensor_count: int, year_count: int) -> pd.DatetimeIndex:
    series = simulate_traffic(sensor_count, year_count * YEAR_STEPS, step="1h")
    times = series.timeline.get_times(np.arange(len(series.values)))
    pd.DataFrame(series.values[..., 0], times, [f"S{index}" for index in range(sensor_count)]).to_csv(path)
    return times


def measure(directory: Path) -> Iterator[tuple[str, float, float | None]]:
    small, large, output = (directory / name for name in ("small.csv", "large.csv", "forecast.csv"))
    write_counts(small, 2, 5)
    since = write_counts(large, 40, 2)[YEAR_STEPS]
    import_seconds = min(run_python("-c", "import torch")[1].seconds for _ in range(3))
    small_seconds, large_seconds = (
        min(run_basicts("predict", "--input", path, "--output", output)[1].seconds for _ in range(3))
        for path in (small, large)
    )
    yield "predict, 2 sensors x 5 years, seconds", small_seconds, None
    yield "The same, over importing torch", small_seconds / import_seconds, 1.3
    yield "predict, 40 sensors x 2 years, seconds", large_seconds, None
    backtest_seconds = run_basicts("backtest", "--input", large, "--since", since, "--stride", "1D")[1].seconds
    yield "A year's daily backtest of those, over that", backtest_seconds / large_seconds, 3
    yield "Default fit, 2 sensors x 5 years, CPU seconds", float(run_python("-c", _FIT_SCRIPT, small)[0]), 30


def main() -> None:
    has_miss = False
    with tempfile.TemporaryDirectory() as directory:
        for name, value, limit in measure(Path(directory)):
            print(f"{name}: {value:.2f}" + ("" if limit is None else f" (limit {limit})"), flush=True)
            has_miss |= limit is not None and value > limit
    sys.exit(has_miss)


if __name__ == "__main__":
    main()
