"""Time `basicts data import` on a long CSV, against pandas reading it and parsing its dates.

    python benchmarks/import_speed.py [--rows 10000000] [--sensors 500] [--dates iso|day-first] [--shuffle]

Each side runs in its own process, start-up included. The import also writes the data set.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DATE_FORMATS = {"iso": "%Y-%m-%d %H:%M:%S", "day-first": "%d/%m/%Y %H:%M"}
PANDAS_SCRIPT = "import sys, pandas as pd; pd.to_datetime(pd.read_csv(sys.argv[1])['time'], format=sys.argv[2])"


def write_csv(path: Path, row_count: int, sensor_count: int, date_format: str, shuffle: bool) -> None:
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv

    rng = np.random.default_rng(0)
    step_indices, sensor_indices = np.divmod(
        rng.permutation(row_count) if shuffle else np.arange(row_count), sensor_count
    )
    times = pd.date_range("2024-01-13", periods=step_indices.max() + 1, freq="5min").strftime(date_format)
    columns = {
        "time": pa.array(times.tolist()).take(step_indices),
        "sensor": pa.array([f"S{index:04d}" for index in range(sensor_count)]).take(sensor_indices),
        "flow": rng.gamma(4, 50, row_count).round(1),
    }
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_style="none"))


def measure_process(*arguments: object) -> tuple[float, float, float]:
    """Return the wall seconds, CPU seconds and peak gigabytes of one Python process."""
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Python failed with the arguments {arguments}.")
    peak_gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, peak_gigabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--sensors", type=int, default=500)
    parser.add_argument("--dates", choices=DATE_FORMATS, default="iso")
    parser.add_argument("--shuffle", action="store_true", help="write the rows out of order")
    arguments = parser.parse_args()
    date_format = DATE_FORMATS[arguments.dates]
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "long.csv")
        # A child inherits its parent's peak memory, so this process must stay small.
        writer = multiprocessing.Process(
            target=write_csv, args=(path, arguments.rows, arguments.sensors, date_format, arguments.shuffle)
        )
        writer.start()
        writer.join()
        print(f"{arguments.rows:,} rows, {arguments.sensors} sensors, {path.stat().st_size / 1e6:.0f} MB")
        pandas_usage = measure_process("-c", PANDAS_SCRIPT, path, date_format)
        import_usage = measure_process(
            "-m", "basicts_ext", "data", "import", path, "--name", "Long", "--data", temporary_directory
        )
    for name, (wall_seconds, cpu_seconds, peak_gigabytes) in (("pandas", pandas_usage), ("import", import_usage)):
        print(f"{name}: {wall_seconds:.2f} s wall, {cpu_seconds:.2f} s CPU, {peak_gigabytes:.2f} GB peak")
    wall_ratio, cpu_ratio = import_usage[0] / pandas_usage[0], import_usage[1] / pandas_usage[1]
    print(f"import / pandas: {wall_ratio:.2f} by wall time, {cpu_ratio:.2f} by CPU time")


if __name__ == "__main__":
    main()
