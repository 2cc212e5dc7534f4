"""Data set directories: BasicTS's layout, with extra metadata under the `basicts_ext` key of `meta.json`."""

import json
import math
import pickle
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from scipy import sparse

from basicts_ext.data.catalog import CATALOG
from basicts_ext.data.covariates import Covariate
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.series import Series, replace_zeros_with_nan
from basicts_ext.data.storage import basicts_format
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError, check_version, make_unknown_name_error

FORMAT_VERSION = 2
_VERSION_2_OPTIONS = {"covariates", "past_covariates", "holidays", "clean", "end_label_shift"}
MAX_DENSE_SENSORS = 4096  # BasicTS's adj_mx.pkl is dense
_EXTENSION_KEY = "basicts_ext"
_ARRAY_FILES = (
    "data.dat",
    *(f"{split_name}_{kind}.npy" for split_name in basicts_format.SPLITS for kind in ("data", "timestamps")),
)
_DATASET_FILES = ("meta.json", "desc.json", "adj_mx.pkl", "graph.npz", "covariates.npz", *_ARRAY_FILES)


def get_dataset_directory(name: str, root: Path) -> Path:
    if not re.fullmatch(r"\w([\w .+()-]{0,98}[\w+)-])?", name):
        raise UserError(
            f"'{name}' is not a valid data set name. Use up to 100 letters, digits, '-' and '_', and no path."
        )
    return Path(root) / name


def dataset_exists(name: str, root: Path) -> bool:
    return _is_dataset_directory(get_dataset_directory(name, root))


def list_dataset_names(root: Path) -> list[str]:
    """Return the sorted names of the data sets in `root`."""
    return sorted(path.name for path in Path(root).glob("[!.]*") if _is_dataset_directory(path))


def check_name_available(name: str, root: Path, overwrite: bool) -> None:
    """Raise UserError if `save_dataset` would reject `name`, so that callers can fail before a slow import."""
    directory = get_dataset_directory(name, root)
    if _is_dataset_directory(directory):
        if not overwrite:
            raise UserError(f"The data set {directory} exists. Choose another --name, or replace it with --overwrite.")
    elif directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UserError(
            f"{directory} exists and is not a data set, so it is not overwritten. Choose another --name or --data."
        )


def save_dataset(series: Series, root: Path, overwrite: bool = False) -> Path:
    """Write `root/<series.name>` atomically. Overwriting keeps the files that are not part of the data set."""
    check_name_available(series.name, root, overwrite)
    if not 0 < series.bounds[0] < series.bounds[1] < len(series.values):
        raise UserError(f"{len(series.values)} steps are too few to split into training, validation and test data.")
    directory = get_dataset_directory(series.name, root).resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=directory.parent) as temp_directory:
        staging_directory = Path(temp_directory, "new")
        staging_directory.mkdir()
        _write_dataset_files(series, staging_directory)
        check_name_available(series.name, root, overwrite)
        _replace_directory(staging_directory, directory, Path(temp_directory, "old"))
    return get_dataset_directory(series.name, root)


def load_dataset(name: str, root: Path) -> Series:
    """Load `root/name`, written by `save_dataset` or prepared by BasicTS 1.1 or 0.5."""
    directory = get_dataset_directory(name, root)
    if not _is_dataset_directory(directory):
        raise make_unknown_name_error("data set", name, list_dataset_names(root))
    try:
        meta = json.loads(basicts_format.get_metadata_path(directory).read_text(encoding="utf-8"))
        return (
            _load_extension_dataset(directory, meta[_EXTENSION_KEY])
            if _EXTENSION_KEY in meta
            else basicts_format.load_basicts_dataset(directory, meta)
        )
    except UserError as error:
        raise UserError(f"{directory}: {error}") from error
    except (OSError, ValueError, LookupError, TypeError, EOFError, BadZipFile) as error:
        raise UserError(
            f"The data set {directory} is damaged ({error!r}). Import it again with --overwrite."
        ) from error


def _is_dataset_directory(directory: Path) -> bool:
    return basicts_format.get_metadata_path(directory).is_file() and any(
        (directory / name).exists() for name in _ARRAY_FILES
    )


def _replace_directory(staging_directory: Path, directory: Path, backup_directory: Path) -> None:
    if not directory.exists():
        staging_directory.rename(directory)
        return
    # Other files, such as the raw data, are copied rather than moved, so that `directory` is intact until the rename.
    shutil.copytree(
        directory,
        staging_directory,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=lambda parent, _: _DATASET_FILES if Path(parent) == directory else [],
    )
    try:
        directory.rename(backup_directory)
        staging_directory.rename(directory)
    finally:
        if not directory.exists():
            backup_directory.rename(directory)


def _write_dataset_files(series: Series, directory: Path) -> None:
    values = series.values[..., 0] if len(series.channels) == 1 else series.values
    calendar = series.timeline.get_calendar(np.arange(len(values)))
    splits = zip(basicts_format.SPLITS, np.split(values, series.bounds), np.split(calendar, series.bounds), strict=True)
    for split_name, data, timestamps in splits:
        np.save(
            directory / f"{split_name}_data.npy", np.where(np.isnan(data), 0, data) if series.zero_is_missing else data
        )
        np.save(directory / f"{split_name}_timestamps.npy", timestamps)
    if series.graph is not None:
        sparse.save_npz(directory / "graph.npz", series.graph)
        if len(series.sensors) <= MAX_DENSE_SENSORS:
            index_by_id = {sensor: index for index, sensor in enumerate(series.sensors)}
            (directory / "adj_mx.pkl").write_bytes(
                pickle.dumps([list(index_by_id), index_by_id, series.graph.toarray()], protocol=4)
            )
    if series.covariates:
        np.savez(directory / "covariates.npz", *(covariate.values for covariate in series.covariates))
    meta = _build_basicts_meta(series, values.shape) | {_EXTENSION_KEY: _build_extension_meta(series)}
    (directory / "meta.json").write_text(json.dumps(meta, indent=2), encoding="utf-8")


def _build_basicts_meta(series: Series, shape: tuple[int, ...]) -> dict[str, Any]:
    step_minutes = series.timeline.step.total_seconds() / 60
    return {
        "name": series.name,
        "domain": "synthetic traffic" if series.synthetic else "traffic",
        "frequency (minutes)": int(step_minutes) if step_minutes.is_integer() else step_minutes,
        "shape": shape,
        "timestamps_shape": [shape[0], 2],
        "timestamps_description": ["time of day", "day of week"],
        "num_time_steps": shape[0],
        "num_vars": shape[1],
        "has_graph": series.graph is not None and shape[1] <= MAX_DENSE_SENSORS,
        "regular_settings": {
            "train_val_test_ratio": (np.diff([0, *series.bounds, shape[0]]) / shape[0]).round(3).tolist(),
            "norm_each_channel": False,
            "rescale": True,
            "metrics": ["MAE", "RMSE", "MAPE"],
            "null_val": 0.0 if series.zero_is_missing else math.nan,
        },
    }


def _build_extension_meta(series: Series) -> dict[str, Any]:
    options = series.options.to_json()
    needs_version_2 = series.covariates or _VERSION_2_OPTIONS & options.keys() or options.get("aggregate") == "count"
    return {
        "format_version": 2 if needs_version_2 else 1,  # the lowest that suffices, so that older releases can read it
        "timeline": series.timeline.to_json(),
        "channels": series.channels,
        "grid": series.grid,
        "has_graph": series.graph is not None,
        "zero_is_missing": series.zero_is_missing,
        "benchmark_fingerprint": series.fingerprint if series.is_benchmark else None,
        "synthetic": series.synthetic,
        "named": series.named,
        "options": options,
        "covariates": [
            {"name": each.name, "is_future": each.is_future, "categories": each.categories}
            for each in series.covariates
        ],
        "sensors": series.sensors,
    }


def _load_covariates(
    directory: Path, descriptions: list[dict[str, Any]], shape: tuple[int, ...]
) -> tuple[Covariate, ...]:
    if not descriptions:
        return ()
    covariates = []
    with np.load(directory / "covariates.npz", allow_pickle=False) as arrays:
        for index, each in enumerate(descriptions):
            values = arrays[f"arr_{index}"].astype(np.float32, copy=False)
            if values.shape not in ((shape[0], 1), shape[:2]):
                raise ValueError(f"the shape of covariate '{each['name']}' does not match the readings")
            categories = None if each["categories"] is None else tuple(each["categories"])
            covariates.append(Covariate(each["name"], values, each["is_future"], categories))
    return tuple(covariates)


def _load_extension_dataset(directory: Path, meta: dict[str, Any]) -> Series:
    check_version("The data set", meta["format_version"], FORMAT_VERSION)
    values, bounds = basicts_format.load_split_arrays(directory)
    if values.shape[1:] != (len(meta["sensors"]), len(meta["channels"])):
        raise ValueError("the array shapes do not match meta.json")
    if meta["zero_is_missing"]:
        replace_zeros_with_nan(values)
    series = Series(
        values,
        Timeline.from_json(meta["timeline"]),
        sensors=tuple(meta["sensors"]),
        channels=tuple(meta["channels"]),
        bounds=bounds,
        graph=sparse.csr_array(sparse.load_npz(directory / "graph.npz")) if meta["has_graph"] else None,
        grid=(meta["grid"][0], meta["grid"][1]) if meta["grid"] else None,
        name=directory.name,
        zero_is_missing=meta["zero_is_missing"],
        synthetic=meta["synthetic"],
        named=meta["named"],
        options=ReadOptions.from_json(meta["options"]),
        covariates=_load_covariates(directory, meta.get("covariates", []), values.shape),
    )
    # Editing the files or renaming the directory clears `is_benchmark`.
    benchmark = CATALOG.get(directory.name) if meta["benchmark_fingerprint"] else None
    if benchmark and meta["benchmark_fingerprint"] == series.fingerprint and not benchmark.find_differences(series):
        return replace(series, is_benchmark=True)
    return series
