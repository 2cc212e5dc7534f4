"""Writes the forecasts of many windows to one file, batch by batch."""

import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.evaluation.metrics import LEVELS
from basicts_ext.utils.io import check_suffix, escape_spreadsheet_formulas, open_atomically

EXPORT_SUFFIXES = (".npz", ".parquet", ".csv")
# Takes a batch's origins, then its point forecasts, targets and quantiles at `LEVELS`, in original units.
type OnBatch = Callable[[Tensor, Tensor, Tensor, Tensor], None]


def build_long_frame(
    times: pd.DatetimeIndex, sensors: Sequence[str], channels: Sequence[str], columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Return a row for each time, sensor and channel. Each of `columns` is (time, sensor, channel)."""
    axes = {"time": np.arange(len(times)), "sensor": sensors} | ({"channel": channels} if len(channels) > 1 else {})
    frame = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    return frame.assign(time=times[frame["time"]], **{name: values.ravel() for name, values in columns.items()})


def format_for_text(frame: pd.DataFrame, escape_formulas: bool) -> pd.DataFrame:
    """Convert the times to ISO 8601 and, for a spreadsheet, escape the ids that it would evaluate."""
    frame = frame.copy()
    for name in frame.columns.intersection(["origin", "time"]):
        codes, times = pd.factorize(frame[name])
        frame[name] = pd.Categorical.from_codes(codes, [time.isoformat() for time in times])
    for name in frame.columns.intersection(["sensor", "channel"] if escape_formulas else []):
        codes, ids = pd.factorize(frame[name])
        frame[name] = escape_spreadsheet_formulas(pd.Series(ids)).array.take(codes)
    return frame


@contextmanager
def open_prediction_writer(path: Path, series: Series, origins: Tensor, horizon: int) -> Iterator[OnBatch]:
    """Yield a function that appends a batch to `path`. The batches must cover `origins` in order."""
    suffix = check_suffix(path, EXPORT_SUFFIXES)
    with open_atomically(path) as file:
        if suffix == ".npz":
            with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as directory:
                yield from _write_arrays(file, Path(directory), series, origins, horizon)
        else:
            yield from _write_table(file, suffix, series, horizon)


def _write_table(file: IO[bytes], suffix: str, series: Series, horizon: int) -> Iterator[OnBatch]:
    import pyarrow as pa
    from pyarrow import csv, parquet

    writers: list[parquet.ParquetWriter] = []

    def append_batch(origins: Tensor, point: Tensor, targets: Tensor, quantiles: Tensor) -> None:
        rows = origins.numpy()[:, None] + np.arange(horizon)
        columns = {"forecast": point.numpy()}
        columns |= {f"q{level:g}": quantiles[..., index].numpy() for index, level in enumerate(LEVELS.tolist())}
        columns["target"] = targets.numpy()
        frame = build_long_frame(series.timeline.get_times(rows.ravel()), series.sensors, series.channels, columns)
        frame.insert(0, "origin", series.timeline.get_times(rows[:, 0]).repeat(len(frame) // len(origins)))
        table = pa.Table.from_pandas(format_for_text(frame, True) if suffix == ".csv" else frame, preserve_index=False)
        if suffix == ".csv":
            csv.write_csv(table, file, csv.WriteOptions(include_header=file.tell() == 0))
            return
        if not writers:
            writers.append(stack.enter_context(parquet.ParquetWriter(file, table.schema)))
        writers[0].write_table(table)

    with ExitStack() as stack:
        yield append_batch


def _write_arrays(file: IO[bytes], directory: Path, series: Series, origins: Tensor, horizon: int) -> Iterator[OnBatch]:
    """A zip archive takes one member at a time, so each array is first streamed to a file in `directory`."""
    shape = len(origins), horizon, *series.values.shape[1:]
    shapes = {"forecast": shape, "target": shape, "quantiles": (*shape, len(LEVELS))}
    times = series.timeline.get_times((origins.numpy()[:, None] + np.arange(horizon)).ravel())
    axes: dict[str, Any] = {
        "levels": LEVELS.double().numpy().round(2),
        "sensors": series.sensors,
        "channels": series.channels,
    }
    axes["times"] = (times if times.tz is None else times.tz_convert(None)).to_numpy().reshape(shape[:2])
    for name, values in axes.items():
        np.save(directory / name, values, allow_pickle=False)
    with ExitStack() as stack:
        files = [stack.enter_context((directory / f"{name}.npy").open("wb")) for name in shapes]
        for array_file, array_shape in zip(files, shapes.values(), strict=True):
            np.lib.format.write_array_header_1_0(
                array_file, {"descr": "<f4", "fortran_order": False, "shape": array_shape}
            )

        def append_batch(_: Tensor, *tensors: Tensor) -> None:
            for array_file, tensor in zip(files, tensors, strict=True):
                array_file.write(np.ascontiguousarray(tensor.numpy(), "<f4").data)

        yield append_batch
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(directory.iterdir()):
            archive.write(path, path.name)
