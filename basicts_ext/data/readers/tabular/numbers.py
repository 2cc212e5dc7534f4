"""Parses numbers with any decimal mark, thousands separators and missing-value markers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.types import AmbiguousFormatError, ParseContext
from basicts_ext.errors import UserError

MISSING_MARKERS = (
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "nan",
    "<na>",
    "null",
    "none",
    "\\n",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "?",
    ".",
)
NUMBER_REGEX = re.compile(
    r"[-+\u2212]?(\d([\d.,'\u2019]|\s\d)*|[.,]\d+)(e[-+]?\d+)?\s*%?|[-+]?inf(inity)?", re.IGNORECASE
)
_AMBIGUOUS_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 may have a decimal point or a thousands separator
_UNGROUPED_PATTERN = r"^[-+]?\d{4,}$"


@dataclass(frozen=True)
class NumberFormat:
    """What the rest of a table shows about its decimal mark."""

    delimiter: str | None = None
    sample_other_cells: Callable[[], list[str]] = list  # called only if the parsed cells leave a doubt


def is_text_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def is_numeric_type(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def parse_numbers(
    table: pa.Table, number_format: NumberFormat, options: ReadOptions, context: ParseContext
) -> np.ndarray:
    """Return float64 values of shape (rows, columns). One decimal mark applies to the whole table."""
    numbers = np.empty((table.num_columns, table.num_rows))
    text_columns = [index for index, data_type in enumerate(table.schema.types) if is_text_type(data_type)]
    for index in set(range(table.num_columns)).difference(text_columns):
        numbers[index] = table.column(index).cast(pa.float64(), safe=False).to_numpy()
    if text_columns and table.num_rows:
        chunks = [chunk.cast(pa.string()) for index in text_columns for chunk in table.column(index).chunks]
        cells = pa.chunked_array(chunks)
        parsed = _parse_plain_numbers(cells, options)
        if parsed is None:
            names = [table.column_names[index] for index in text_columns]
            parsed = _parse_localized_numbers(cells, names, number_format, options, context)
        elif _has_decimal_point(cells):
            context.detected_options.setdefault("decimal", ".")
        numbers[text_columns] = parsed.reshape(len(text_columns), -1)
    return numbers.T


def _parse_plain_numbers(cells: pa.ChunkedArray, options: ReadOptions) -> np.ndarray | None:
    """Fast path: cast `cells` to float64. Return None if the cast fails or the decimal mark is ambiguous."""
    if options.is_explicit("decimal") and options.decimal == ",":
        return None
    try:
        numbers = cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return numbers if _has_decimal_point(cells) or not _has_match(cells, r"\.") else None


def _has_decimal_point(cells: pa.ChunkedArray) -> bool:
    head = cells.slice(0, 2000)
    return _has_match(head.filter(pc.invert(pc.match_substring_regex(head, _AMBIGUOUS_PATTERN))), r"\.")


def _parse_localized_numbers(
    cells: pa.ChunkedArray, names: list[str], number_format: NumberFormat, options: ReadOptions, context: ParseContext
) -> np.ndarray:
    distinct_cells = pc.unique(cells)
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(distinct_cells, "NFKC")))
    markers = pa.array([*MISSING_MARKERS, *(text.lower() for text in options.missing_value)])
    texts = pc.if_else(pc.is_in(texts, markers), None, texts)
    for pattern, replacement in ((r"[\s\pZ'\x{2019}](\d{3})", r"\1"), (r"^\x{2212}", "-"), (r"(\d)[\s\pZ]*%$", r"\1")):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    decimal = _detect_decimal_mark(texts, cells, len(names), number_format, options, context)
    group_mark = "," if decimal == "." else "."
    integer_pattern = rf"(\d+|[1-9]\d{{0,2}}([{group_mark}]\d{{2,3}})*[{group_mark}]\d{{3}})"
    number_pattern = rf"^[-+]?(({integer_pattern}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)$"
    invalid_cells = distinct_cells.filter(pc.invert(pc.match_substring_regex(texts, number_pattern)))
    if len(invalid_cells):
        column, row = divmod(pc.index(cells, invalid_cells[0]).as_py(), len(cells) // len(names))
        text = invalid_cells[0].as_py().strip()[:60]
        decimal_hint = f" with '{decimal}' as the decimal mark (see --decimal)" if NUMBER_REGEX.fullmatch(text) else ""
        raise UserError(
            f"'{text}' in column '{names[column]}', data row {row + 1}, is not a number{decimal_hint}. "
            f"If it marks a missing reading, pass --missing-value '{text}'."
        )
    normalized = pc.replace_substring(pc.replace_substring(texts, group_mark, ""), decimal, ".")
    return pc.take(normalized.cast(pa.float64()), pc.index_in(cells, distinct_cells)).to_numpy()


def _detect_decimal_mark(
    texts: pa.Array,
    cells: pa.ChunkedArray,
    column_count: int,
    number_format: NumberFormat,
    options: ReadOptions,
    context: ParseContext,
) -> str:
    """Judge from the distinct `texts` of `cells`, then from the table's other columns, then from earlier files."""
    if options.decimal and options.is_explicit("decimal"):
        return options.decimal
    ambiguous, delimiter = texts.filter(pc.match_substring_regex(texts, _AMBIGUOUS_PATTERN)), number_format.delimiter
    votes = _count_decimal_votes(texts)
    if not any(votes.values()) and not len(ambiguous):
        return "."
    is_mixed = False
    if not any(votes.values()):
        # 14.283 and 8693 in one column: more likely inconsistent thousands separators than decimals.
        is_mixed = bool(
            np.all(
                [_find_columns(cells, column_count, p) for p in (_AMBIGUOUS_PATTERN, _UNGROUPED_PATTERN)], axis=0
            ).any()
        )
        votes = _count_decimal_votes(pa.array(number_format.sample_other_cells(), pa.string()))
        if all(votes.values()) or (
            is_mixed and any(votes[mark] and _has_match(ambiguous, f"[{mark}]") for mark in votes)
        ):
            votes = {}
    previous_mark = context.detected_options.get("decimal") or options.decimal
    has_comma = _has_match(ambiguous, ",")
    if any(votes.values()):
        mark = max(votes, key=lambda candidate: votes[candidate])
    elif previous_mark and not previous_mark == delimiter == ",":
        mark = previous_mark
    elif not is_mixed and _has_match(texts, _UNGROUPED_PATTERN) and not (has_comma and _has_match(ambiguous, r"\.")):
        mark = "," if has_comma else "."  # thousands are not grouped in this file
    elif not is_mixed and delimiter == "," and has_comma == _has_match(texts, r"^[-+]?\d{3}$"):
        mark = "."  # the default in CSV, if the magnitudes agree: 987 occurs with "1,234", but not with 1.234
    else:
        text = ambiguous[0].as_py()
        mark, other_mark = (",", ".") if "," in text else (".", ",")
        raise AmbiguousFormatError(
            f"'{text}' may be {text.replace(',', '.')} or {re.sub('[.,]', '', text)}. Name the decimal mark: "
            f"--decimal {mark} for the first, or --decimal {other_mark} for the second."
        )
    context.detected_options["decimal"] = mark
    if mark == ",":
        context.add_note("Numbers have a decimal comma.")
    elif _has_match(ambiguous, ","):
        context.add_note("Commas in numbers separate thousands.")
    return mark


def _count_decimal_votes(texts: pa.Array) -> dict[str, int]:
    """Count the `texts` that are valid only with each decimal mark."""
    unambiguous = texts.filter(pc.invert(pc.match_substring_regex(texts, _AMBIGUOUS_PATTERN)))
    return {
        mark: _count_matches(
            unambiguous, rf"^[-+]?[\d{group_mark}]*[{mark}]\d+(e[-+]?\d+)?$|^[-+]?\d+([{group_mark}]\d{{3}}){{2,}}$"
        )
        for mark, group_mark in (".,", ",.")
    }


def _find_columns(cells: pa.ChunkedArray, column_count: int, pattern: str) -> np.ndarray:
    """Return whether each of the columns concatenated in `cells` has a match."""
    matches = pc.match_substring_regex(pc.utf8_trim_whitespace(cells), pattern).fill_null(False)
    return matches.to_numpy().reshape(column_count, -1).any(axis=1)


def _count_matches(texts: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(texts, pattern)).as_py() or 0


def _has_match(texts: pa.Array, pattern: str) -> bool:
    return _count_matches(texts, pattern) > 0
