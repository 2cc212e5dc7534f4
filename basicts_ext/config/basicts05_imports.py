"""The names that a BasicTS 0.5 config imports. They exist only while such a config loads."""

import ast
import inspect
import json
import math
import random
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from basicts import metrics
from basicts.utils import adjacent_matrix_norm as norms
from torch import Tensor

from basicts_ext.data.catalog import CATALOG
from basicts_ext.data.series import Series
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.data.windows import PROTOCOL_INPUT_LEN
from basicts_ext.errors import UserError, make_unknown_name_error

_SECTIONS = {"RUNNER", "DATASET", "MODEL", "TRAIN"}
_SUPPORT_BUILDERS: dict[str, Callable[[np.ndarray], list]] = {
    "scalap": lambda graph: [norms.calculate_scaled_laplacian(graph).astype(np.float32).todense()],
    "normlap": lambda graph: [norms.calculate_symmetric_normalized_laplacian(graph).astype(np.float32).todense()],
    "symnadj": lambda graph: [norms.calculate_symmetric_message_passing_adj(graph).astype(np.float32).todense()],
    "transition": lambda graph: [norms.calculate_transition_matrix(graph).T],
    "doubletransition": lambda graph: [norms.calculate_transition_matrix(each).T for each in (graph, graph.T)],
    "identity": lambda graph: [np.eye(len(graph), dtype=np.float32)],
    "original": lambda graph: [graph],
}


class TimeSeriesForecastingDataset:
    """A placeholder: the windows are those of `basicts run`."""


class SimpleTimeSeriesForecastingRunner:
    """A placeholder: `BasicTS05Network` implements this runner's calling convention."""


class NoBPRunner:
    """A placeholder for the runner that does not train."""


def is_basicts05_config(path: Path) -> bool:
    """Return whether the file uses 0.5's upper-case sections, such as `CFG.MODEL`. The file is not run."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError, OSError):
        return False  # running the file reports the error
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr in _SECTIONS)
    return any(isinstance(node.value, ast.Name) and node.value.id == "CFG" for node in attributes)


class DatasetFunctions:
    """The functions of 0.5's `basicts.utils`, reading from `data_root` instead of `./datasets`."""

    def __init__(self, data_root: Path) -> None:
        self.data_root = data_root
        self._series: dict[str, Series] = {}

    def get_series(self, name: str) -> Series:
        if name not in self._series:
            self._series[name] = open_dataset(name, self.data_root)
        return self._series[name]

    def get_regular_settings(self, dataset_name: str) -> dict[str, Any]:
        return self.load_dataset_desc(dataset_name)["regular_settings"]

    def load_dataset_desc(self, dataset_name: str) -> dict[str, Any]:
        series = self.get_series(dataset_name)
        if (path := self.data_root / dataset_name / "desc.json").is_file():  # prepared by BasicTS 0.5
            return json.loads(path.read_text())
        step_count, node_count, channel_count = series.values.shape
        split_ratios = np.diff([0, *series.bounds, step_count]) / step_count
        return {
            "name": dataset_name,
            "shape": [step_count, node_count, channel_count + 2],
            "num_time_steps": step_count,
            "num_nodes": node_count,
            "num_features": channel_count + 2,
            "feature_description": [*series.channels, "time of day", "day of week"],
            "has_graph": series.graph is not None,
            "frequency (minutes)": 24 * 60 / series.timeline.steps_per_day,
            "regular_settings": {
                "INPUT_LEN": PROTOCOL_INPUT_LEN,
                "OUTPUT_LEN": 12,
                # Configs size layers by int(steps x ratio), so a benchmark needs its nominal ratios.
                "TRAIN_VAL_TEST_RATIO": (split_ratios.round(2) if dataset_name in CATALOG else split_ratios).tolist(),
                "NORM_EACH_CHANNEL": False,
                "RESCALE": True,
                "NULL_VAL": 0.0 if series.zero_is_missing else math.nan,
            },
        }

    def load_dataset_data(self, dataset_name: str) -> np.ndarray:
        """Return (time, node, feature): the readings with 0 where missing, the time of day and the day of week."""
        series = self.get_series(dataset_name)
        calendar = series.timeline.get_calendar(np.arange(len(series.values)))
        calendar = np.broadcast_to(calendar[:, None], (*series.values.shape[:2], 2))
        return np.concatenate([np.nan_to_num(series.values), calendar], -1, dtype=np.float32)

    def load_adj(self, file_path: str, adj_type: str) -> tuple[list, np.ndarray]:
        """Return the supports and the adjacency matrix. A benchmark's matrix has the form that 0.5 distributes."""
        path = Path(file_path)
        if path.name != "adj_mx.pkl":
            raise UserError(f"load_adj reads only datasets/NAME/adj_mx.pkl, the data set's graph, not {file_path}.")
        if adj_type not in _SUPPORT_BUILDERS:
            raise make_unknown_name_error("adj_type", adj_type, _SUPPORT_BUILDERS)
        series = self.get_series(path.parent.name)
        if series.graph is None:
            raise UserError(f"The config calls load_adj, but {series.name} has no graph. Import it with --graph.")
        graph = series.graph.toarray().astype(np.float32)
        channels = CATALOG[series.name].channels if series.name in CATALOG else ()
        if channels == ("flow",):
            graph = (graph + graph.T > 0).astype(np.float32)
        elif channels == ("speed",):
            np.fill_diagonal(graph, 1)
        with np.errstate(divide="ignore"):  # BasicTS inverts a degree of 0, and then replaces the infinity
            return _SUPPORT_BUILDERS[adj_type](graph), graph


def _adapt_metric(metric: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give a metric of 1.1, which takes a mask, the signature of 0.5, which takes the value of a missing target."""

    def compute_metric(prediction: Tensor, target: Tensor, null_val: float = math.nan, **options: Any) -> Tensor:
        observed_mask = ~target.isnan() & (target != null_val)
        return metric(prediction, target.nan_to_num(), observed_mask, **options)

    # A loss is stored by its name, and gets LOSS_ARGS by its signature, which must list options such as `delta`.
    options = [*inspect.signature(metric).parameters.values()][3:]
    parameters = [*inspect.signature(compute_metric).parameters.values()][:3]
    parameters += [option.replace(kind=option.KEYWORD_ONLY) for option in options]
    compute_metric.__qualname__ = metric.__qualname__
    compute_metric.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return compute_metric


def _list_compatibility_names(datasets: DatasetFunctions) -> dict[str, dict[str, Any]]:
    """Return the names to add or replace, by module."""
    losses = {name: _adapt_metric(value) for name, value in vars(metrics).items() if name.startswith("masked_")}
    function_names = ("get_regular_settings", "load_dataset_desc", "load_dataset_data", "load_adj")
    functions = {name: getattr(datasets, name) for name in function_names}
    dataset_classes = {"TimeSeriesForecastingDataset": TimeSeriesForecastingDataset}
    return {
        "basicts.data": dataset_classes,
        "basicts.data.simple_tsf_dataset": dataset_classes,
        "basicts.runners": {cls.__name__: cls for cls in (SimpleTimeSeriesForecastingRunner, NoBPRunner)},
        "basicts.metrics": losses,
        "basicts.losses": losses,
        "basicts.utils": functions,
        "basicts.utils.serialization": functions,
        # Several configs pass float bounds, which Python has refused since 3.12.
        "random": {"randint": lambda a, b: random.randint(int(a), int(b))},
    }


@contextmanager
def supply_compatibility_names(datasets: DatasetFunctions) -> Iterator[None]:
    """Put extended copies of the modules in `sys.modules`. The modules themselves are not modified."""
    names_by_module = _list_compatibility_names(datasets)
    originals = {name: import_module(name) for name in names_by_module if find_spec(name)}
    try:
        for name, names in names_by_module.items():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update((vars(originals[name]) if name in originals else {}) | names)
        yield
    finally:
        for name in names_by_module:
            sys.modules.pop(name, None)
        sys.modules.update(originals)


def create_package(directory: Path) -> str:
    """Make `directory` and its parent importable under a new name, for relative imports, and return that name."""
    parent_name = f"_basicts05_{uuid.uuid4().hex}"
    for name, path in ((parent_name, directory.parent), (f"{parent_name}._config", directory)):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    return name
