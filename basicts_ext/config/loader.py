"""Finds and runs config files, and registers the models that they define."""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import FunctionType
from typing import Any

from basicts.configs import BasicTSForecastingConfig

from basicts_ext import registry
from basicts_ext.config import basicts05_imports
from basicts_ext.config.config import Config
from basicts_ext.config.from_basicts import convert_basicts_config
from basicts_ext.config.from_basicts05 import convert_basicts05_config
from basicts_ext.errors import UserError, make_unknown_name_error

type PathLike = str | os.PathLike[str]

_local_module_names: set[str] = set()  # the modules that the previous config imported from its own directory


def load_config(path: PathLike, data_root: PathLike | None = None, dataset: str | None = None) -> Config:
    """Run a config file, and return its config, for `dataset` if that is given.

    A missing path under baselines_configs is looked up among the packaged configs. A BasicTS 0.5 config reads its
    data set from `data_root`: by default $BASICTS_DATA, or else ./datasets.
    """
    path = _find_config(Path(path))
    if basicts05_imports.is_basicts05_config(path):
        cfg = _load_basicts05_config(path, Path(data_root or os.environ.get("BASICTS_DATA", "datasets")))
        if dataset and dataset != cfg.dataset_name:
            raise UserError(f"{path} builds its model for {cfg.dataset_name}, not for {dataset}. Edit a copy of it.")
        return cfg
    source = _run_file(path)
    if not isinstance(source, BasicTSForecastingConfig):
        raise UserError(f'{path} must define CFG: a BasicTSForecastingConfig, or Config("STOT", "PEMS08").')
    cfg = source if isinstance(source, Config) else convert_basicts_config(source)
    cfg["dataset_name"] = dataset or cfg.dataset_name
    return cfg


def is_config_path(model: str) -> bool:
    return model.endswith(".py")


def load_model_config(model: str, dataset: str | None = None, data_root: Path | None = None) -> Config:
    """Return the config of `model`, which is a registered name or the path of a config file."""
    return load_config(model, data_root, dataset) if is_config_path(model) else Config(model, dataset or "")


def register_configs(*paths: PathLike, data_root: PathLike | None = None) -> list[str]:
    """Run config files and register their models for this process, so that their runs load. Return the names."""
    entries = [load_config(path, data_root).entry for path in paths]
    first_definitions: dict[str, tuple[PathLike, list]] = {}
    for path, entry in zip(paths, entries, strict=True):
        first_path, code = first_definitions.setdefault(entry.name, (path, _list_method_code(entry)))
        if code != _list_method_code(entry):
            raise UserError(f"{first_path} and {path} define different models named {entry.name}. Rename one.")
        if not registry.is_built_in(entry.name):
            registry.register(entry)
    return list(first_definitions)


def _list_method_code(entry: registry.ModelEntry) -> list[tuple]:
    """Each run of a file creates new class objects, so classes are compared by the bytecode of their methods."""
    members = vars(getattr(entry.architecture, "network_class", entry.architecture)).values()
    return [(member.__code__.co_code, member.__code__.co_names) for member in members if type(member) is FunctionType]


def _find_config(path: Path) -> Path:
    if path.is_file():
        return path
    packaged, name = _list_packaged_configs(), "/".join(path.parts[-3:])
    if name not in packaged:
        raise make_unknown_name_error("config file", str(path), packaged)
    return packaged[name]


def _load_basicts05_config(path: Path, data_root: Path) -> Config:
    datasets = basicts05_imports.DatasetFunctions(data_root)
    with basicts05_imports.supply_compatibility_names(datasets), redirect_stdout(sys.stderr):
        source = _run_file(path, f"{basicts05_imports.create_package(path.parent.resolve())}._file")
    return convert_basicts05_config(source, datasets)


def _run_file(path: Path, module_name: str | None = None) -> Any:
    """Return the `CFG` that the file defines, or None."""
    try:
        with _allow_imports_from(path.parent.resolve()):
            return runpy.run_path(str(path), run_name=module_name).get("CFG")
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The config {path} failed: {type(error).__name__}: {error}") from error


@contextmanager
def _allow_imports_from(directory: Path) -> Iterator[None]:
    """Put `directory` and the working directory on the search path, for a model that has a file of its own."""
    while _local_module_names:  # two configs may each have a model.py
        sys.modules.pop(_local_module_names.pop(), None)
    search_path, known_names = list(sys.path), set(sys.modules)
    sys.path[:0] = [str(directory), str(Path.cwd())]
    try:
        yield
    finally:
        sys.path[:] = search_path
        for name in sys.modules.keys() - known_names:
            location = directory / name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__file__", None) or location)  # a namespace package has none
            if file.exists() and (file.is_relative_to(location) or file.with_suffix("") == location):
                _local_module_names.add(name)


def _list_packaged_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    directory = package / "baselines_configs"
    directory = directory if directory.is_dir() else package.parent / "baselines_configs"
    return {f"baselines_configs/{path.parent.name}/{path.name}": path for path in directory.glob("*/*.py")}
