"""Reader for NumPy arrays, and .npy and .npz files."""

from collections.abc import Collection
from typing import Any

import numpy as np

from basicts_ext.data.limits import check_series_size, format_truncated_list
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.archives import InputFile, check_zip_size
from basicts_ext.data.readers.tabular.tables import normalize_label
from basicts_ext.data.readers.types import RawSeries, copy_as_float32
from basicts_ext.errors import UserError, make_unknown_name_error

ID_KEYS = ("sensor_id", "sensor_ids", "sensor_index")
_SUPPORTED_SHAPES = "(time,), (time, sensor), (time, sensor, channel) or (time, row, column, channel)"


def convert_array(array: np.ndarray, ids: np.ndarray | None = None) -> RawSeries:
    if array.dtype.kind not in "fiub":
        raise UserError(f"The array contains {array.dtype} values, not real numbers.")
    if not 1 <= array.ndim <= 4 or array.size == 0:
        raise UserError(f"The array has shape {array.shape}. It must be {_SUPPORTED_SHAPES}, and not empty.")
    if array.ndim == 4 and array.shape[1] <= 4 < array.shape[3]:
        raise UserError(
            f"The array has shape {array.shape}, so its channels seem to come first. It must be {_SUPPORTED_SHAPES}."
        )
    check_series_size(len(array), array[0].size)
    values = copy_as_float32(array)
    if np.ma.is_masked(array):
        values[np.ma.getmaskarray(array)] = np.nan
    if array.ndim == 4:
        return RawSeries(values.reshape(len(array), -1, array.shape[3]), grid=(array.shape[1], array.shape[2]))
    values = values.reshape(*values.shape, *(1,) * (3 - values.ndim))
    return RawSeries(values, sensors=None if ids is None else parse_sensor_ids(ids.ravel().tolist(), values.shape[1]))


def read_numpy(file: InputFile, options: ReadOptions) -> RawSeries:
    with file.open() as stream:
        if file.suffix == ".npy":
            return convert_array(load_array(stream))
        check_zip_size(file)
        with np.load(stream, allow_pickle=False) as arrays:
            key = select_array_key([name for name in arrays.files if name not in ID_KEYS], options)
            ids = next((arrays[name] for name in ID_KEYS if name in arrays), None)
            return convert_array(arrays[key], ids)


def load_array(stream: Any) -> np.ndarray:
    return np.lib.format.read_array(stream, allow_pickle=False)


def select_array_key(keys: Collection[str], options: ReadOptions) -> str:
    if options.key and (options.key in keys or options.is_explicit("key")):
        if options.key not in keys:
            raise make_unknown_name_error("--key", options.key, keys)
        return options.key
    if "data" in keys or len(keys) == 1:
        return "data" if "data" in keys else next(iter(keys))
    raise UserError(
        f"The file contains several arrays: {format_truncated_list(keys)}. Choose one with --key."
        if keys
        else "The file contains no array."
    )


def parse_sensor_ids(ids: list[Any], sensor_count: int) -> tuple[str, ...]:
    sensor_ids = tuple(
        normalize_label(item.decode(errors="replace") if isinstance(item, bytes) else item) for item in ids
    )
    if len(sensor_ids) != sensor_count or len(set(sensor_ids)) != sensor_count:
        raise UserError(
            f"There are {sensor_count} sensors, but {len(sensor_ids)} ids, {len(set(sensor_ids))} of them distinct."
        )
    return sensor_ids
