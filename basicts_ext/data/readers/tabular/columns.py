"""A table column, with lazily computed properties of its cells."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from basicts_ext.data.limits import format_truncated_list
from basicts_ext.data.readers.tabular import column_names as names
from basicts_ext.data.readers.tabular.column_names import normalize_column_name
from basicts_ext.data.readers.tabular.dates import is_date, is_time_of_day
from basicts_ext.data.readers.tabular.numbers import MISSING_MARKERS, NUMBER_REGEX, is_numeric_type, is_text_type

_SAMPLE_SIZE = 200
_BOOLEANS = dict.fromkeys(("true", "yes", "1", "1.0"), 1.0) | dict.fromkeys(("false", "no", "0", "0.0"), 0.0)


class Column:
    def __init__(self, name: str, cells: pa.ChunkedArray) -> None:
        self.name, self.cells, self.normalized_name = name, cells, normalize_column_name(name)

    def matches_name(self, pattern: str) -> bool:
        return re.fullmatch(pattern, self.normalized_name) is not None

    @cached_property
    def sample(self) -> list[str]:
        """Up to _SAMPLE_SIZE evenly spaced cells as text, without missing values."""
        cells = self.cells.drop_null() if self.cells.null_count else self.cells
        # If every sampled cell is a marker, as in a column of holiday names, the rare others decide.
        return _sample_cells(cells) or _sample_cells(cells.unique())

    @cached_property
    def kind(self) -> str:
        """One of "date", "time_of_day", "number" and "text". An empty column is "number"."""
        data_type = self.cells.type
        if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
            return "date"
        if not is_text_type(data_type):
            return "number" if is_numeric_type(data_type) else "time_of_day" if pa.types.is_time(data_type) else "text"
        # Ids can look like dates, so the column name takes precedence over the values.
        if self.matches_name(f"{names.SENSOR}|{names.ID}") and not self.matches_name(".*(date|time).*"):
            return "number" if all(map(is_number, self.sample)) else "text"
        head = [text.strip() for text in self.cells.slice(0, 8).to_pylist() if text]
        if len(head) == 8 and all(map(NUMBER_REGEX.fullmatch, head)) and not any(map(is_date, head)):
            return "number"  # fast path: avoids sampling every column of a wide table
        for name, predicate, min_fraction in (
            ("date", is_date, 0.5),
            ("time_of_day", is_time_of_day, 0.5),
            ("number", is_number, 0.2),
        ):
            if self.sample and sum(map(predicate, self.sample)) >= min_fraction * len(self.sample):
                return name
        return "text" if self.sample else "number"

    @cached_property
    def dictionary_encoding(self) -> tuple[np.ndarray, pa.Array]:
        """Each row's index into the distinct values, and those values."""
        chunks = pc.dictionary_encode(self.cells, null_encoding="encode").chunks
        return np.concatenate([chunk.indices.to_numpy() for chunk in chunks]), chunks[-1].dictionary

    @property
    def distinct_count(self) -> int:
        return len(self.dictionary_encoding[1])

    @cached_property
    def distinct_texts(self) -> list[str]:
        """The distinct values as trimmed text, with "" for null."""
        return pc.utf8_trim_whitespace(self.dictionary_encoding[1].cast(pa.string())).fill_null("").to_pylist()

    def parse_booleans(self) -> np.ndarray | None:
        """Return 1, 0 or NaN for each row, or None if a cell is neither a boolean nor missing."""
        if not self.sample or any(text.lower() not in _BOOLEANS for text in self.sample):
            return None
        texts = [text.lower() for text in self.distinct_texts]
        if not {*texts} <= {*_BOOLEANS, *MISSING_MARKERS}:
            return None
        return np.array([_BOOLEANS.get(text, np.nan) for text in texts], np.float32)[self.dictionary_encoding[0]]

    def count_pairs(self, codes: np.ndarray) -> int:
        """Count the distinct pairs of a row's entry in `codes` and its cell."""
        return pc.count_distinct(pa.array(self.combine_codes(codes))).as_py()

    def combine_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return `codes * distinct_count` plus each row's index into the distinct values."""
        return codes.astype(np.int64) * self.distinct_count + self.dictionary_encoding[0]


def is_number(text: str) -> bool:
    return NUMBER_REGEX.fullmatch(text) is not None


def format_column_names(columns: Iterable[Column]) -> str:
    return format_truncated_list(column.name or "(no name)" for column in columns)


def _sample_cells(cells: pa.Array) -> list[str]:
    rows = np.unique(np.linspace(0, len(cells) - 1, min(len(cells), _SAMPLE_SIZE)).astype(int))
    texts = (str(cells[row].as_py()).strip() for row in rows.tolist())
    return [text for text in texts if text.lower() not in MISSING_MARKERS]
