"""HDF5 files. pandas.read_hdf would unpickle attributes, which can run code, so its layouts are read with h5py."""

import io
import re
from typing import Any

import h5py
import numpy as np
import pandas as pd

from basicts_ext.data.limits import check_unpacked_size
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.archives import InputFile
from basicts_ext.data.readers.formats.arrays import ID_KEYS, convert_array, select_array_key
from basicts_ext.data.readers.formats.restricted_pickle import load_restricted_pickle
from basicts_ext.data.readers.types import RawSeries
from basicts_ext.errors import UserError

_CONVERSION_HINT = "Save it as Parquet or CSV."


def read_hdf5(file: InputFile, options: ReadOptions) -> pd.DataFrame | RawSeries:
    with file.open() as stream, h5py.File(stream, "r") as store:
        items: dict[str, Any] = {}
        store.visititems(items.__setitem__)
        frames = {name: item for name, item in items.items() if "pandas_type" in item.attrs}
        if frames:
            return _read_frame(frames[select_array_key(frames, options)])
        array_names = [name for name, item in items.items() if isinstance(item, h5py.Dataset) and name not in ID_KEYS]
        ids = next((_read_dataset(items[name]) for name in ID_KEYS if name in items), None)
        return convert_array(_read_dataset(items[select_array_key(array_names, options)]), ids)


def _read_dataset(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise UserError(f"The array '{dataset.name}' is stored in external files. {_CONVERSION_HINT}")
    check_unpacked_size(dataset.nbytes)
    return np.asarray(dataset[()])


def _get_text_attribute(item: Any, attribute: str) -> str:
    value = item.attrs.get(attribute, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _read_frame(group: h5py.Group) -> pd.DataFrame:
    pandas_type = _get_text_attribute(group, "pandas_type")
    if pandas_type == "frame_table":
        return _read_table_format_frame(group)
    if pandas_type != "frame" or "axis1" not in group:
        raise UserError(
            f"The pandas object of type '{pandas_type}' is not a DataFrame with a flat index. {_CONVERSION_HINT}"
        )
    blocks = []
    for block_index in range(int(group.attrs["nblocks"])):
        block = group[f"block{block_index}_values"]
        if block.dtype.kind not in "fiu" or "value_type" in block.attrs:
            raise UserError(f"The frame has non-numeric columns, which pandas stores as pickles. {_CONVERSION_HINT}")
        blocks.append(pd.DataFrame(_read_dataset(block), columns=_read_labels(group[f"block{block_index}_items"])))
    frame = pd.concat(blocks, axis=1)[_read_labels(group["axis0"])]
    index = group["axis1"]
    return frame.set_axis(
        _build_index(_read_dataset(index), _get_text_attribute(index, "kind"), _get_text_attribute(index, "tz"))
    )


def _read_table_format_frame(group: h5py.Group) -> pd.DataFrame:
    table = group["table"]
    rows, blocks = _read_dataset(table), []
    for name in (rows.dtype.names or ())[1:]:
        if not _get_text_attribute(table, f"{name}_dtype").startswith(("float", "int", "uint")):
            raise UserError(f"The frame has non-numeric columns. {_CONVERSION_HINT}")
        blocks.append(pd.DataFrame(rows[name], columns=load_restricted_pickle(io.BytesIO(table.attrs[f"{name}_kind"]))))
    column_order = load_restricted_pickle(io.BytesIO(group.attrs["non_index_axes"]))[0][1]
    info = _get_text_attribute(group, "info")
    zone = info if re.search("zoneinfo|pytz|timezone|dateutil", info) else ""
    return pd.concat(blocks, axis=1)[column_order].set_axis(
        _build_index(rows["index"], _get_text_attribute(table, "index_kind"), zone)
    )


def _read_labels(dataset: h5py.Dataset) -> list[Any]:
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else item for item in _read_dataset(dataset).tolist()
    ]


def _build_index(stored: np.ndarray, kind: str, zone: str) -> pd.Index:
    if not kind.startswith("datetime64"):
        return pd.Index(np.char.decode(stored, "utf-8") if stored.dtype.kind == "S" else stored)
    times = pd.DatetimeIndex(stored.astype(np.int64).view("datetime64[ns]" if kind == "datetime64" else kind))
    if zone in ("", "N."):  # a pickled None
        return times
    name = re.search(r"[A-Z][A-Za-z]+(/[A-Z][\w-]+)+|UTC", zone)  # `zone` is a name, or a pickle that contains one
    if name is None:
        raise UserError(f"The time zone of the index is stored as a pickle. {_CONVERSION_HINT}")
    return times.tz_localize("UTC").tz_convert(name[0])
