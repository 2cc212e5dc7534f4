"""Types and helpers shared by the readers."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.series import split_row_blocks
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError


class AmbiguousFormatError(UserError):
    """The date or number format of a file is ambiguous. Another file of the data set may resolve it."""


@dataclass
class ParseContext:
    """Notes and options that the readers have detected so far."""

    notes: list[str] = field(default_factory=list)  # shown to the user
    detected_options: dict[str, Any] = field(default_factory=dict)  # reused to read newer data in this format
    file_count: int = 1

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class RawSeries:
    """Values at regular steps. A field that the source does not provide is None."""

    values: np.ndarray  # (T, N, C) float32, owned by the reader
    timeline: Timeline | None = None
    sensors: tuple[str, ...] | None = None
    channels: tuple[str, ...] | None = None
    grid: tuple[int, int] | None = None
    graph: Any = None  # a graph source that accompanies the readings
    covariates: tuple[Covariate, ...] = ()


def copy_as_float32(values: np.ndarray) -> np.ndarray:
    """Return a C-contiguous float32 copy. Overflow gives infinity, which `check_values` reports."""
    with np.errstate(over="ignore"):
        return np.array(values, dtype=np.float32, order="C")


def replace_missing_markers(values: np.ndarray, options: ReadOptions) -> None:
    """Replace numeric missing-value markers (`options.missing_value`, `options.null`) with NaN, in place."""
    markers = [0.0] if options.null == "zero" else []
    for text in options.missing_value:
        with suppress(ValueError):  # `parse_numbers` handles non-numeric markers
            markers.append(float(text))
    for block in split_row_blocks(values):
        for marker in markers:
            block[block == np.float32(marker)] = np.nan
