"""Import AnalogNet's pre-training data and its evaluation suite as data sets.

    python benchmarks/corpus.py SOURCE_DIRECTORY --data DATA_ROOT

It prints the names for `basicts pretrain --datasets`. docs/analognet.md says where each file comes from. Each `.npz`
has `data`, shaped (time, sensor), (time, sensor, channel) or as a grid, in original units with NaN where missing.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.series import Series
from basicts_ext.data.storage import store

MIN_VALIDATION_STEPS = 60


class Source(NamedTuple):
    """`start` and `step` are read from the file if it has them. Without a `split`, nearly all rows are for training."""

    path: str
    holidays: str
    start: str | None = None
    step: str | None = None
    null: str = "nan"
    split: str | None = None


_CORPUS_REGIONS = {
    "pemsd7m_speed": "US-CA",
    "guangzhou_speed": "CN",
    "portland_volume": "US-OR",
    "birmingham_parking": "GB-ENG",
    "nyc_taxi_zones": "US-NY",
    "beijing_metro_inflow": "CN",
    "montevideo_bus": "UY",
    "muenster_bikes": "DE-NW",
    "helsinki_bikes": "FI",
    "i94_traffic_weather": "US-MN",
    "seoul_bikeshare_weather": "KR",
    "london_bikeshare_weather": "GB-ENG",
    "boroondara_intersections": "AU-VIC",
}
PRETRAINING = {name: Source(f"corpus/{name}.npz", region) for name, region in _CORPUS_REGIONS.items()} | {
    "NYCTaxi-STDN": Source("NYCTaxi-STDN/NYCTaxi.npz", "US-NY", "2015-01-01", "30min"),
    "NYCBike2": Source("NYCBike2/NYCBike2.npz", "US-NY", "2016-07-01", "30min"),
    "PEMS04-part": Source("PEMS04-part/flow_21_sensors.npz", "US-CA", "2018-01-01", "5min", "zero"),
    # Only the benchmark's training period: the rest is cut off below.
    "PEMS-BAY-part": Source("PEMS-BAY-part/speed_67_sensors.npz", "US-CA", "2017-01-01", "5min", "zero"),
}
SUITE = {
    "PEMS08": Source("PEMS08/PEMS08.npz", "", "2016-07-01", "5min", "zero", "6:2:2"),
    "METR-LA-part": Source("METR-LA-part/speed_29_sensors.npz", "US-CA", "2012-03-01", "5min", "zero", "7:1:2"),
    "NYCBike1": Source("NYCBike1/NYCBike1.npz", "US-NY", "2014-04-01", "1h", split="7:1:2"),
    "melbourne_pedestrians": Source("suite/melbourne_pedestrians.npz", "AU-VIC", split="6:2:2"),
    "washington_bikeshare_weather": Source("suite/washington_bikeshare_weather.npz", "US-DC", split="6:2:2"),
}


def load_series(name: str, source: Source, directory: Path, with_weather: bool = False) -> Series:
    arrays = np.load(directory / source.path)
    values = arrays["data"].astype(np.float32)
    start, step = source.start or str(arrays["start"]), source.step or f"{arrays['step_minutes']}min"
    options = ReadOptions(start=start, freq=step, null=source.null, split=source.split, holidays=source.holidays or ())
    series = replace(read(values, None, options, name if name == "PEMS08" else ""), name=name)
    if name == "PEMS-BAY-part":
        timeline = replace(series.timeline, shifts=((20184, 3600),))
        series = replace(series, values=series.values[: int(0.7 * len(values))], timeline=timeline)
    if source.split is None:
        end = len(series.values) - 1
        has_readings = np.flatnonzero(np.isfinite(series.values[:end]).any(axis=(1, 2)))
        series = replace(series, bounds=(int(has_readings[-max(MIN_VALIDATION_STEPS, len(has_readings) // 50)]), end))
    if with_weather:
        columns = zip(arrays["covariate_names"], arrays["covariates"].T.astype(np.float32), strict=True)
        weather = tuple(Covariate(str(key), column[:, None], True) for key, column in columns if key != "is_holiday")
        series = replace(series, covariates=weather)
    return series


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("--data", type=Path, default=Path("datasets"))
    arguments = parser.parse_args()
    for name, source in (PRETRAINING | SUITE).items():
        store.save_dataset(load_series(name, source, arguments.source_directory), arguments.data, overwrite=True)
    print(",".join(PRETRAINING))


if __name__ == "__main__":
    main()
