"""Reads files and frames as tables of named columns. Cells of text files remain strings."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import Any

import pandas as pd
import pyarrow as pa

from basicts_ext.data.limits import check_unpacked_size
from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.archives import InputFile, check_zip_size
from basicts_ext.data.readers.formats import delimited
from basicts_ext.data.readers.tabular.dates import is_date
from basicts_ext.data.readers.tabular.numbers import NUMBER_REGEX
from basicts_ext.data.readers.types import ParseContext
from basicts_ext.errors import UserError, make_unknown_name_error

type Rows = list[list[str]]
type HeaderFinder = Callable[[Rows], tuple[int | None, int]]  # leading rows -> (header index, first data row index)


@dataclass(frozen=True)
class Table:
    cells: pa.Table  # a column without a name has the name ""
    delimiter: str | None = None
    has_header: bool = True
    positions: tuple[int, ...] = ()  # of each column in the source, whose unnamed empty columns are dropped
    categorical_names: frozenset[str] = frozenset()  # columns that had a categorical dtype
    captions: tuple[str, ...] = ()  # the file's name, and the cells above the data


def find_header(rows: Rows) -> tuple[int | None, int]:
    """Return the indices of the header (or None) and of the first data row.

    The header is the row above the data with the most distinct cells, which skips title and unit rows.
    """
    date_counts = Counter(index for row in rows for index, cell in enumerate(row[:50]) if is_date(cell))
    if not date_counts or 4 * max(date_counts.values()) < sum(map(any, rows)) - 20:
        return _find_header_without_dates(rows)
    date_column = max(date_counts, key=lambda index: date_counts[index])
    has_date = [date_column < len(row) and is_date(row[date_column]) for row in rows]

    def is_data_start(index: int) -> bool:
        other_cells = [cell for column_index, cell in enumerate(rows[index]) if cell and column_index != date_column]
        next_row = next((later_row for later_row in range(index + 1, len(rows)) if any(rows[later_row])), index)
        return has_date[index] and (has_date[next_row] or any(map(NUMBER_REGEX.fullmatch, other_cells)))

    first_data_row = next(filter(is_data_start, range(len(rows))), has_date.index(True))
    # A single date among several rows is in a title, or is a sensor id.
    if sum(has_date) == 1 and sum(map(any, rows[first_data_row:])) > 2:
        return _find_header_without_dates(rows)
    width = max(map(len, rows[first_data_row:]))
    preceding_rows = [index for index in range(first_data_row) if any(rows[index][1:])]
    header_candidates = [index for index in preceding_rows if not any(rows[index][width:])] or preceding_rows
    return max(reversed(header_candidates), key=lambda index: len({*rows[index]} - {""}), default=None), first_data_row


def find_first_full_row(rows: Rows) -> int:
    """Return the index of the first row with about the modal number of non-empty cells, which skips title rows."""
    filled_counts = [sum(map(bool, row)) for row in rows]
    modal_count = Counter(count for count in reversed(filled_counts) if count).most_common(1)[0][0]
    return next(
        index for index, count in enumerate(filled_counts) if count >= min(modal_count, max(2, modal_count - 1))
    )


def _find_header_without_dates(rows: Rows) -> tuple[int | None, int]:
    first_row = find_first_full_row(rows)
    first_cells = rows[first_row]
    if all(NUMBER_REGEX.fullmatch(cell) for cell in first_cells if cell):
        max_integer_digits = max(
            (len(cell.partition(".")[0]) for row in rows[first_row + 1 :] for cell in row), default=99
        )
        ids = [cell for cell in first_cells if cell]
        is_index_sequence = len(ids) > 2 and ids == [str(index) for index in range(len(ids))]
        if not is_index_sequence and not all(cell.isdigit() and len(cell) > max_integer_digits + 1 for cell in ids):
            return None, first_row
    return first_row, first_row + 1


def read_table(
    file: InputFile, options: ReadOptions, context: ParseContext, header_finder: HeaderFinder = find_header
) -> Table:
    if file.suffix in (".xlsx", ".xlsm"):
        return _read_workbook(file, options, context, header_finder)
    if file.suffix in (".parquet", ".pq", ".feather"):
        return replace(_read_columnar(file), captions=(file.stem,))
    if file.suffix in (".xls", ".ods", ".json", ".pkl", ".pickle", ".mat"):
        raise UserError(f"Readings cannot be taken from a {file.suffix} file. Save them as .csv, .xlsx or .parquet.")
    text = delimited.DelimitedText(file.read(), options.encoding, context)
    if any(row and row[0].lower().startswith("@data") for row in text.head):
        raise UserError(
            "This is a Monash .tsf, sktime .ts or ARFF file, with one series per line, which cannot be read. "
            "Convert it to a CSV file with the columns unique_id, ds and y."
        )
    header_row, first_data_row = header_finder(text.head)
    names = None if header_row is None else text.head[header_row]
    table = _build_table(text.read_columns(first_data_row, names, context), names, text.delimiter)
    return replace(table, captions=(file.stem, *(cell for row in text.head[:first_data_row] for cell in row)))


def convert_frame_to_table(frame: pd.DataFrame) -> Table:
    if isinstance(frame.columns, pd.MultiIndex):
        raise UserError("The frame has MultiIndex columns. Pass one column per sensor, or the long form.")
    names, columns = [normalize_label(name) for name in frame.columns], [column for _, column in frame.items()]
    for level, name in reversed(list(enumerate(frame.index.names))):
        index = frame.index.get_level_values(level)
        is_row_number = name is None and frame.index.nlevels == 1 and pd.api.types.is_integer_dtype(index)
        if not is_row_number and (name is None or normalize_label(name) not in names):
            names.insert(0, "" if name is None else normalize_label(name))
            columns.insert(0, index.to_series())
    return _build_table([_convert_pandas_column(column) for column in columns], names)


def normalize_label(name: object) -> str:
    """Convert an id or a column name to NFC-normalized text, with whitespace collapsed and 7.0 written as 7."""
    text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
    if text.isascii() and text.isprintable():
        return text.strip()
    # Under an ASCII locale, UTF-8 arguments and file names arrive as surrogates.
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def normalize_id(name: str) -> str:
    """Return a case-insensitive key for `name`. Ids with equal keys are probably variants of one id."""
    return unicodedata.normalize("NFKC", name).casefold().strip(".\0")


def _build_table(columns: Iterable[Any], names: list[str] | None, delimiter: str | None = None) -> Table:
    named_columns = {
        position: (normalize_label(name or ""), column)
        for position, (column, name) in enumerate(zip_longest(columns, names or []))
        if column is not None and (normalize_label(name or "") or column.null_count < len(column))
    }
    cells = pa.table(
        [_normalize_column_type(column) for _, column in named_columns.values()],
        names=[name for name, _ in named_columns.values()],
    )
    if not cells.num_rows:
        raise UserError("The table contains no readings.")
    categorical_names = frozenset(
        name for name, column in named_columns.values() if pa.types.is_dictionary(column.type)
    )
    return Table(cells, delimiter, names is not None, tuple(named_columns), categorical_names)


def _normalize_column_type(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column.cast(pa.float64()) if pa.types.is_null(column.type) else column


def _convert_pandas_column(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        return _convert_object_cells(
            [None if is_missing else cell for cell, is_missing in zip(column, column.isna(), strict=True)]
        )
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException as error:
        raise UserError(f"Column '{column.name}' has the unsupported dtype {column.dtype}.") from error


def _convert_object_cells(cells: list[Any]) -> pa.Array:
    cell_types = {type(cell) for cell in cells if cell is not None}
    if all(issubclass(cell_type, int | float) and cell_type is not bool for cell_type in cell_types):
        fits_int64 = cell_types == {int} and all(abs(cell or 0) < 2**63 for cell in cells)
        return pa.array(cells if fits_int64 else [None if cell is None else float(cell) for cell in cells])
    return pa.array([_format_cell(cell) or None for cell in cells], pa.string())


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float) and len(repr(cell).partition(".")[2]) == 3:
        return f"{cell!r}0"  # a fourth decimal prevents 1.234 from being parsed as 1,234
    return "" if cell is None else str(cell).strip()


def _read_columnar(file: InputFile) -> Table:
    from pyarrow import feather, parquet

    with file.open() as stream:
        if file.suffix == ".feather":
            cells = feather.read_table(stream)
        else:
            parquet_file = parquet.ParquetFile(stream)
            check_unpacked_size(4 * parquet_file.metadata.num_rows * parquet_file.metadata.num_columns)
            cells = parquet_file.read()
    names = ["" if name.startswith("__index_level_") else name for name in cells.column_names]
    return _build_table(cells.columns, names)


def _read_workbook(file: InputFile, options: ReadOptions, context: ParseContext, header_finder: HeaderFinder) -> Table:
    import openpyxl

    check_zip_size(file)
    with file.open() as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns about unsupported styles
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some writers store wrong dimensions, which would truncate the rows
        sheet = _select_sheet({sheet.title: sheet for sheet in workbook.worksheets}, options, context)
        rows = [[_round_to_second(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
    filled_rows = [index for index, row in enumerate(rows) if any(map(_format_cell, row))]
    if not filled_rows:
        raise UserError("The sheet is empty.")
    rows = rows[filled_rows[0] : filled_rows[-1] + 1]
    head = [[_format_cell(cell) for cell in row] for row in rows[: delimited.HEAD_ROWS]]
    header_row, first_data_row = header_finder(head)
    width = max(map(len, rows))
    columns = [
        _convert_object_cells([row[column_index] if column_index < len(row) else None for row in rows[first_data_row:]])
        for column_index in range(width)
    ]
    names = None if header_row is None else ["" if cell is None else normalize_label(cell) for cell in rows[header_row]]
    captions = (file.stem, *(cell for row in head[:first_data_row] for cell in row))
    return replace(_build_table(columns, names), captions=captions)


def _select_sheet(sheets: dict[str, Any], options: ReadOptions, context: ParseContext) -> Any:
    """Return the sheet `options.key`, else the only sheet with a date column, else the first sheet."""
    if options.key in sheets:
        return sheets[options.key]
    if options.key and options.is_explicit("key"):
        raise make_unknown_name_error("sheet", options.key, sheets)
    if len(sheets) == 1:
        return next(iter(sheets.values()))

    def count_date_rows(sheet: Any) -> int:
        rows = sheet.iter_rows(max_row=delimited.HEAD_ROWS, max_col=20, values_only=True)
        return sum(any(is_date(_format_cell(cell)) for cell in row) for row in rows)

    counts = {title: count_date_rows(sheet) for title, sheet in sheets.items()}
    titles = [title for title, count in counts.items() if count and (count > 5 or count == max(counts.values()))]
    if len(titles) > 1:
        raise UserError(f"Several sheets contain readings: {', '.join(titles)}. Choose one with --key.")
    title = next(iter(titles or sheets))
    context.add_note(f"Sheet: '{title}'.")
    return sheets[title]


def _round_to_second(cell: Any) -> Any:
    """Round a datetime to the second: spreadsheets store fractions of a day, so 00:05 may load as 00:04:59.997."""
    if isinstance(cell, datetime) and cell.microsecond:
        return (cell + timedelta(seconds=0.5)).replace(microsecond=0)
    return cell
