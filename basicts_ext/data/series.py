"""A data set in memory."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError

SENSOR_SPLIT = "6:2:2"
GRID_SPLIT = "7:1:2"


@dataclass(frozen=True, eq=False)
class Series:
    values: np.ndarray = field(repr=False)  # (T, N, C) float32 in original units; NaN is missing
    timeline: Timeline
    sensors: tuple[str, ...] = field(repr=False)
    channels: tuple[str, ...]
    bounds: tuple[int, int]  # the rows where validation and test start
    graph: csr_array | None = field(default=None, repr=False)  # (N, N) weights, larger is closer, no self loops
    grid: tuple[int, int] | None = None  # rows and columns; sensors are its cells in row-major order
    name: str = ""
    zero_is_missing: bool = False
    is_benchmark: bool = False
    synthetic: bool = False
    named: bool = True  # False if the sensor ids are only indices
    options: ReadOptions = field(default_factory=ReadOptions, repr=False)  # reused to read newer data in this format
    notes: tuple[str, ...] = field(default=(), repr=False)  # what the reader detected, shown to the user
    covariates: tuple[Covariate, ...] = ()

    @cached_property
    def _fingerprint_payload(self) -> bytes:
        bounds = [int(row) for row in self.bounds]
        return (compute_values_digest(self.values) + json.dumps([self.timeline.to_json(), bounds])).encode()

    @cached_property
    def readings_fingerprint(self) -> str:
        """Hash of the values, timeline and split. It excludes the graph, as a stored model contains its own."""
        return hashlib.sha256(self._fingerprint_payload).hexdigest()[:16]

    def replace_view(self, **changes: Any) -> Self:
        """Return a copy with `changes`, under the same fingerprints: it is still the same stored data set."""
        view = replace(self, **changes)
        vars(view).update(fingerprint=self.fingerprint, readings_fingerprint=self.readings_fingerprint)
        return view

    @cached_property
    def fingerprint(self) -> str:
        """Hash of the values, timeline, split, graph, covariates and holidays."""
        digest = hashlib.sha256(self._fingerprint_payload)
        if self.graph is not None:
            graph = self.graph.sorted_indices()
            for array, dtype in ((graph.indptr, "<i8"), (graph.indices, "<i8"), (graph.data, "<f4")):
                digest.update(array.astype(dtype).tobytes())
        for covariate in self.covariates:
            description = [covariate.name, covariate.is_future, covariate.categories]
            digest.update((json.dumps(description) + compute_values_digest(covariate.values)).encode())
        if self.options.holidays:
            digest.update(json.dumps(self.options.holidays).encode())
        return digest.hexdigest()[:16]


def split_row_blocks(values: np.ndarray) -> list[np.ndarray]:
    """Split `values` along axis 0 into views of about four million cells, to bound the size of temporary arrays."""
    block_rows = max(1, 2**22 // max(1, math.prod(values.shape[1:])))
    return [values[start_row : start_row + block_rows] for start_row in range(0, len(values), block_rows)]


def compute_values_digest(values: np.ndarray) -> str:
    digest = hashlib.sha256(str(values.shape).encode())
    for block in split_row_blocks(values):
        # NaN has many bit patterns, so it is hashed as infinity.
        digest.update(np.where(np.isnan(block), np.float32(np.inf), block).astype("<f4", order="C").data)
    return digest.hexdigest()


def compute_split_bounds(step_count: int, split: str) -> tuple[int, int]:
    """Return the rows where the validation and test splits start, rounded as in BasicTS."""
    try:
        train, validation, test = (float(ratio) for ratio in split.split(":"))
    except ValueError:
        train = validation = test = math.nan
    if not all(0 < ratio < math.inf for ratio in (train, validation, test)):
        raise UserError(f"'{split}' is not a split. Give three positive numbers, such as 6:2:2.")
    total = train + validation + test
    # 0.7 + 0.1 + 0.2 is not exactly 1, which would move a bound by a row.
    train_steps, validation_steps = (int(step_count * round(ratio / total, 12)) for ratio in (train, validation))
    return train_steps, train_steps + validation_steps


def make_positional_ids(count: int) -> tuple[str, ...]:
    """Return the ids "0", "1", ... for sensors or channels that have no names."""
    return tuple(map(str, range(count)))


def make_channel_names(count: int) -> tuple[str, ...]:
    return ("value",) if count == 1 else make_positional_ids(count)


def replace_zeros_with_nan(values: np.ndarray) -> None:
    """Replace zeros with NaN, in place."""
    for block in split_row_blocks(values):
        block[block == 0] = np.nan


def check_values(values: np.ndarray) -> None:
    """Raise UserError if `values`, shape (T, N, C), is empty, contains infinity or is all NaN."""
    if values.size == 0:
        raise UserError("The data contains no readings.")
    if any(np.isinf(block).any() for block in split_row_blocks(values)):
        row, sensor, _ = np.unravel_index(np.isinf(values).argmax(), values.shape)
        raise UserError(
            f"Step {row + 1} of sensor number {sensor + 1} is infinite or too large. "
            "Correct it, or read it as missing with --missing-value inf."
        )
    if all(np.isnan(block).all() for block in split_row_blocks(values)):
        raise UserError("Every reading is missing. If zeros are real readings here, pass --null nan.")
