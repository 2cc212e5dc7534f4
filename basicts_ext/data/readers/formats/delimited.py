"""Splits CSV and other delimited text into string columns."""

import codecs
import csv
import io
from collections import Counter
from itertools import islice

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from basicts_ext.data.readers.types import ParseContext
from basicts_ext.errors import UserError

HEAD_ROWS = 100
_HEAD_BYTES = 2**22
# A table has too little text to distinguish code pages: with more candidates, accents are often decoded wrongly.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_DELIMITERS = "\t;|,"  # in order of priority; the comma is last, as it also occurs in numbers


def transcode_to_utf8(data: bytes, encoding: str | None, context: ParseContext) -> bytes:
    """Convert `data` to UTF-8 without a BOM. If `encoding` is None, detect it."""
    if encoding is None:
        match = charset_normalizer.from_bytes(data, threshold=1.0, cp_isolation=_ENCODINGS).best()
        if match is None:
            raise UserError(
                "The file is not Unicode or Western European text. Name its encoding, such as --encoding cp1251."
            )
        encoding = match.encoding
        if encoding in ("ascii", "utf_8"):
            return data.removeprefix(codecs.BOM_UTF8)
        context.add_note(f"Encoding: {encoding}. If names look wrong, pass --encoding.")
    try:
        return data.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
    except (LookupError, UnicodeError) as error:
        raise UserError(f"The file cannot be decoded with --encoding {encoding} ({error}).") from error


class DelimitedText:
    """A delimited file. `head` contains its first rows, so that the header can be located before the full parse."""

    def __init__(self, data: bytes, encoding: str | None, context: ParseContext) -> None:
        self.data = transcode_to_utf8(data, encoding, context)
        lines = self.data[:_HEAD_BYTES].splitlines(keepends=True)
        complete_lines = lines[:-1] if len(self.data) > _HEAD_BYTES else lines
        self._head_lines = [line.decode() for line in complete_lines[: 3 * HEAD_ROWS]]
        if not "".join(self._head_lines).strip():
            raise UserError("The file is empty.")
        self.delimiter = max(_DELIMITERS, key=self._score_delimiter)
        if not self._score_delimiter(self.delimiter):
            self.delimiter = " " if self._score_delimiter(" ") else ","
        self.head, self._row_start_lines = self._split_head(self.delimiter)
        if not any(map(any, self.head)):
            raise UserError("The file contains no values.")

    def read_columns(
        self, first_data_row: int, header: list[str] | None, context: ParseContext
    ) -> list[pa.ChunkedArray]:
        """Parse the columns from `head[first_data_row]` to the end of the file. Empty cells are null."""
        rows = [row for row in self.head[first_data_row:] if any(row)]
        if not rows:
            raise UserError("The file contains a header but no readings.")
        modal_width = Counter(map(len, rows)).most_common(1)[0][0]
        header_width = len(header) if header else modal_width
        table, ragged_rows = self._parse_rows(
            self._row_start_lines[first_data_row], header_width if header and any(header[modal_width:]) else modal_width
        )
        if ragged_rows:
            table = self._insert_ragged_rows(table, ragged_rows, context)
        self._check_quotes(table, self._row_start_lines[first_data_row])
        for column in table.columns[header_width:]:
            if any(cell.strip() for cell in column.unique().drop_null().to_pylist()):
                raise _make_too_many_cells_error(self.delimiter.join(rows[0]), header_width)
        return table.columns[:header_width]

    def _parse_rows(self, first_line: int, column_count: int) -> tuple[pa.Table, list[tuple[int, str]]]:
        """Return the rows that have `column_count` cells, and the index and text of every other row."""
        ragged_rows: list[tuple[int, str]] = []

        def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged_rows.append((row.number - 1, row.text))
            return "skip"

        byte_offset = sum(len(line.encode()) for line in self._head_lines[:first_line])
        names = [str(index) for index in range(column_count)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(self.data if column_count > 1 else self.data.rstrip())[byte_offset:]),
            # PyArrow reports row numbers only with use_threads=False.
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=2**14 * min(max(column_count, 2**10), 2**14)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=b'"' in self.data,
                ignore_empty_lines=column_count > 1,  # with one column, an empty line is a missing reading
                invalid_row_handler=collect_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        return table, ragged_rows

    def _check_quotes(self, table: pa.Table, first_line: int) -> None:
        """Raise UserError if an unclosed quotation mark has merged the following rows into one cell."""
        if b'"' not in self.data or self.data.count(b"\n") <= first_line + table.num_rows:
            return
        row_pattern = rf"\n([^\n]*[{self.delimiter}]){{{min(table.num_columns - 1, 20)}}}"
        for column in table.columns:
            if len(cells := column.filter(pc.match_substring_regex(column, row_pattern))):
                raise UserError(f"A quotation mark is never closed, before '{cells[0].as_py()[:60].splitlines()[0]}'.")

    def _split_head(self, delimiter: str) -> tuple[list[list[str]], list[int]]:
        """Return the first HEAD_ROWS rows, and the index of the line on which each starts."""
        reader = csv.reader(self._head_lines, delimiter=delimiter)
        rows, start_lines = [], [0]
        try:
            for row in islice(reader, HEAD_ROWS):
                rows.append([cell.strip() for cell in row])
                start_lines.append(reader.line_num)
        except csv.Error as error:
            raise UserError(f"The file is not delimited text ({error}).") from error
        return rows, start_lines

    def _score_delimiter(self, delimiter: str) -> int:
        """Count the head rows that `delimiter` splits, plus the number of them that have the most common width."""
        widths = Counter(len(row) for row in self._split_head(delimiter)[0] if len(row) > 1)
        return widths.total() + max(widths.values(), default=0)

    def _insert_ragged_rows(
        self, table: pa.Table, ragged_rows: list[tuple[int, str]], context: ParseContext
    ) -> pa.Table:
        """Pad short rows, trim trailing empty cells of long rows, and insert both at their original indices."""
        column_count, rows = table.num_columns, []
        for _, text in ragged_rows:
            cells = next(csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=self.delimiter), [])
            if any(cell.strip() for cell in cells[column_count:]):
                raise _make_too_many_cells_error(text, column_count)
            if 1 < len(cells) < column_count:
                context.add_note("Some rows have too few cells. The absent cells are read as empty.")
            rows.append([cell or None for cell in cells[:column_count]] + [None] * (column_count - len(cells)))
        last_line = ragged_rows[-1][1]
        is_only_ragged_row = len(ragged_rows) == 1 and (last_line[:1].isdigit() or self.delimiter in last_line)
        if (
            is_only_ragged_row
            and self.data.endswith(last_line.encode())
            and last_line.count(self.delimiter) < column_count - 1
        ):
            raise UserError(
                f"The file is truncated at '{last_line[:80]}'. Download it again, or remove that last line."
            )
        repaired = pa.table([pa.array(column, pa.string()) for column in zip(*rows, strict=True)], table.column_names)
        is_repaired = np.zeros(table.num_rows + len(rows), dtype=bool)
        is_repaired[[row_index for row_index, _ in ragged_rows]] = True
        order = np.where(is_repaired, table.num_rows + is_repaired.cumsum(), (~is_repaired).cumsum()) - 1
        return pa.concat_tables([table, repaired]).take(order)


def _make_too_many_cells_error(line: str, column_count: int) -> UserError:
    return UserError(
        f"The line '{line[:80]}' has more cells than the {column_count} columns of the table. "
        "Name every column, and quote any value that contains the delimiter."
    )
