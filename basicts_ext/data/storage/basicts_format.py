"""Loads data set directories prepared by BasicTS 1.1 or 0.5."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from basicts_ext.data.catalog import CATALOG
from basicts_ext.data.limits import check_series_size
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.series import (
    Series,
    check_values,
    compute_split_bounds,
    make_channel_names,
    make_positional_ids,
    replace_zeros_with_nan,
)
from basicts_ext.data.timeline import Timeline

SPLITS = ("train", "val", "test")
_PLACEHOLDER_MONDAY = pd.Timestamp("2001-01-01")
_CALENDAR_FEATURES = ("time of day", "day of week", "day of month", "day of year")
_SECONDS_PER_DAY = 86400

type StoredArrays = tuple[np.ndarray, tuple[int, int], dict[str, np.ndarray]]  # values, bounds, calendar by name


def get_metadata_path(directory: Path) -> Path:
    return directory / ("meta.json" if (directory / "meta.json").exists() else "desc.json")


def load_split_arrays(directory: Path) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the three splits as one (T, N, C) array, and the rows where validation and test start."""
    arrays = [np.load(directory / f"{array}_data.npy", mmap_mode="r", allow_pickle=False) for array in SPLITS]
    if any(array.ndim not in (2, 3) for array in arrays):
        raise ValueError("the arrays are not shaped (time, sensor) or (time, sensor, channel)")
    check_series_size(sum(map(len, arrays)), int(np.prod(arrays[0].shape[1:])))
    values = np.concatenate(arrays, dtype=np.float32)
    return np.atleast_3d(values), (len(arrays[0]), len(arrays[0]) + len(arrays[1]))


def load_basicts_dataset(directory: Path, meta: dict[str, Any]) -> Series:
    # Imported lazily: the readers are slow to import, and directories written by `save_dataset` do not need them.
    from basicts_ext.data.readers.graph.match import read_graph

    settings = {key.lower(): value for key, value in meta.get("regular_settings", {}).items()}
    is_version_1_1 = get_metadata_path(directory).name == "meta.json"
    values, bounds, calendar = (
        _read_version_1_1(directory, meta) if is_version_1_1 else _read_version_0_5(directory, meta, settings)
    )
    null_value = settings.get("null_val")
    if null_value == 0:
        replace_zeros_with_nan(values)
    elif null_value is not None:
        values[values == float(null_value)] = np.nan
    check_values(values)
    benchmark = CATALOG.get(directory.name)
    timeline = _infer_timeline(calendar, pd.Timedelta(minutes=meta["frequency (minutes)"]))
    if benchmark and benchmark.timeline and benchmark.timeline.step == timeline.step:
        has_same_time_of_day = timeline.start.time() == benchmark.timeline.start.time()
        timeline = benchmark.timeline if has_same_time_of_day else timeline
    graph_file = directory / "adj_mx.pkl"
    sensors = make_positional_ids(values.shape[1])
    matched = (
        read_graph(graph_file, sensors, False, ReadOptions(graph_values="weight")) if graph_file.exists() else None
    )
    series = Series(
        values,
        timeline,
        sensors=matched.sensors if matched else sensors,
        channels=make_channel_names(values.shape[2]),
        bounds=bounds,
        graph=matched.graph if matched else None,
        name=directory.name,
        zero_is_missing=null_value == 0,
        named=matched is not None and matched.sensors != sensors,
        options=ReadOptions().make_remembered_options(freq=timeline.step, null="zero" if null_value == 0 else "nan"),
    )
    return replace(series, is_benchmark=benchmark is not None and not benchmark.find_differences(series))


def _read_version_1_1(directory: Path, meta: dict[str, Any]) -> StoredArrays:
    files = [directory / f"{split_name}_timestamps.npy" for split_name in SPLITS]
    calendar = {}
    if files[0].exists():
        timestamps = np.concatenate([np.load(file, allow_pickle=False) for file in files])
        calendar = dict(zip(meta.get("timestamps_description", _CALENDAR_FEATURES), timestamps.T, strict=False))
    return *load_split_arrays(directory), calendar


def _read_version_0_5(directory: Path, meta: dict[str, Any], settings: dict[str, Any]) -> StoredArrays:
    """`data.dat` is (T, N, features), with the calendar among the features."""
    step_count, sensor_count, feature_count = meta["shape"]
    if (directory / "data.dat").stat().st_size != 4 * step_count * sensor_count * feature_count:
        raise ValueError("the size of data.dat does not match the shape in desc.json")
    data = np.memmap(
        directory / "data.dat", dtype=np.float32, mode="r", shape=(step_count, sensor_count, feature_count)
    )
    feature_names = list(meta["feature_description"])[:feature_count]
    value_indices = [index for index, name in enumerate(feature_names) if name not in _CALENDAR_FEATURES]
    check_series_size(step_count, sensor_count * len(value_indices))
    calendar = {
        name: np.array(data[:, 0, index]) for index, name in enumerate(feature_names) if name in _CALENDAR_FEATURES
    }
    split = ":".join(map(str, settings["train_val_test_ratio"]))
    return np.array(data[..., value_indices], order="C"), compute_split_bounds(step_count, split), calendar


def _infer_timeline(calendar: dict[str, np.ndarray], step: pd.Timedelta) -> Timeline:
    """Return a timeline with a placeholder date that reproduces the stored time of day, weekday and clock changes."""
    if "time of day" not in calendar:
        return Timeline(_PLACEHOLDER_MONDAY, step, dated=False)
    seconds, period = np.round(calendar["time of day"].astype(np.float64) * _SECONDS_PER_DAY), _SECONDS_PER_DAY
    if "day of week" in calendar:
        weekday = calendar["day of week"]
        seconds, period = (
            seconds + np.round(weekday * (1 if weekday.max() > 1 else 7)) * _SECONDS_PER_DAY,
            7 * _SECONDS_PER_DAY,
        )
    jumps = np.round((np.diff(seconds) - step.total_seconds() + period / 2) % period - period / 2)
    rows = np.flatnonzero(jumps)
    shifts = tuple(zip((rows + 1).tolist(), np.cumsum(jumps[rows]).astype(int).tolist(), strict=True))
    return Timeline(_PLACEHOLDER_MONDAY + pd.Timedelta(seconds=seconds[0]), step, shifts, dated=False)
