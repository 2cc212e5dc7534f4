"""Detects the columns that give each row's time, and combines them into timestamps."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.tabular import column_names as names
from basicts_ext.data.readers.tabular import dates, times_of_day
from basicts_ext.data.readers.tabular.columns import Column, format_column_names
from basicts_ext.data.readers.tabular.dates import DAY_US, HOUR_US, INVALID_TIME, MINUTE_US, SECOND_US, Timestamps
from basicts_ext.data.readers.tabular.frequency import parse_step_us
from basicts_ext.data.readers.tabular.numbers import is_text_type
from basicts_ext.data.readers.tabular.tables import normalize_label
from basicts_ext.data.readers.types import ParseContext
from basicts_ext.data.timeline import parse_start
from basicts_ext.errors import UserError

_MIDNIGHT_PATTERN = r"[ t](0?0:00(:00(\.0+)?)?($|[ z+-])|12:00(:00)? ?am)"
_CAPTION_DATE_REGEX = re.compile(
    r"(?<!\d)(?:\d{4}[-_./ ]\d\d?[-_./ ]\d\d?|\d\d?[-_./]\d\d?[-_./]\d{4}|(?:19|20)\d\d[01]\d[0-3]\d)(?!\d)"
)


def detect_time_columns(columns: list[Column]) -> list[Column]:
    """Return the columns of the date, then those of the time of day. Either may be absent."""
    if date_columns := [column for column in columns if column.kind == "date"]:
        date_columns = [_select_date_column(date_columns)]
    elif sum(dates.is_date(column.name) and not column.name.isdigit() for column in columns[:9]) > 2:
        raise UserError("The header contains the times. Transpose the table, so that each row is one time.")
    else:
        date_columns = _find_date_parts(columns) or _find_named_date_column(columns)
    if not date_columns:
        return [column for column in columns if _is_time_of_day_column(column, has_repeated_dates=False)][:1]
    sample = date_columns[0].sample
    if any(re.search(r"\d:\d", text) and not re.search(_MIDNIGHT_PATTERN, text.lower()) for text in sample):
        return date_columns
    others = [column for column in columns if column not in date_columns]
    has_repeated_dates = date_columns[-1].distinct_count < len(date_columns[-1].cells)
    candidates = [column for column in others if _is_time_of_day_column(column, has_repeated_dates)]
    if not candidates:
        return date_columns
    clock = min(candidates, key=lambda column: (column.kind != "time_of_day", not column.matches_name(names.HOUR)))
    clock_columns = [clock]
    for pattern in (names.MINUTE, names.SECOND) if clock.kind == "number" else ():
        matching = (column for column in others if column is not clock and column.matches_name(pattern))
        if (part := next(filter(_has_minutes_or_seconds, matching), None)) is None:
            break
        clock_columns.append(part)
    return [*date_columns, *clock_columns, *[column for column in others if is_meridiem_column(column)][:1]]


def is_meridiem_column(column: Column) -> bool:
    return column.kind == "text" and {text.lower().replace(".", "") for text in column.sample} <= {"am", "pm"}


def parse_time_columns(
    columns: list[Column], captions: tuple[str, ...], options: ReadOptions, context: ParseContext
) -> tuple[Timestamps, np.ndarray]:
    """Return the distinct times, and each row's index into them. Without a date column, `captions` give the date."""
    columns = sorted(columns, key=lambda column: (column.kind != "date", column.kind == "time_of_day"))
    date_columns, date_options = columns[:1], options
    if columns[0].kind == "time_of_day" or (len(columns) == 1 and _is_hour_column(columns[0])):
        date_columns = []
    elif parts := _find_date_parts(columns):
        date_columns, date_options = parts, ReadOptions(date_order="ymd")
    elif len(columns) > 2 and columns[0].kind != "date" and all(len(text) < 5 for text in columns[0].sample):
        date_columns = columns[:3]
    if date_columns:
        days, codes = _parse_date_columns(date_columns, date_options, context)
    elif (day := find_caption_date(captions, options, context)) is not None:
        days, codes = day, np.zeros(len(columns[0].cells), dtype=np.int32)
    else:
        raise make_missing_date_error(f"Column '{columns[0].name}' has")
    if clock_columns := [column for column in columns if column not in date_columns]:
        return _add_times_of_day(days, codes, clock_columns, options, context)
    cells = columns[0].dictionary_encoding[1]
    if is_text_type(cells.type) and (is_day_end := _find_day_ends(cells, options, context)) is not None:
        times = np.where(days.local == INVALID_TIME, INVALID_TIME, days.local % DAY_US + DAY_US * is_day_end)
        shift = times_of_day.find_end_label_shift(times, options, context)
        days = replace(days, local=np.where(days.local == INVALID_TIME, INVALID_TIME, days.local - shift))
    return days, codes


def find_caption_date(captions: tuple[str, ...], options: ReadOptions, context: ParseContext) -> Timestamps | None:
    """Return the date of a table that covers one day: that of `options.start`, else the one in its `captions`."""
    if options.start and context.file_count == 1:
        return Timestamps.from_index(pd.DatetimeIndex([parse_start(options.start).normalize()]))
    texts = [re.sub("[_./ ]", "-", text) for caption in captions for text in _CAPTION_DATE_REGEX.findall(caption)]
    texts = [re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text) for text in texts]
    if not texts:
        return None
    if len({tuple(sorted(map(int, text.split("-")))) for text in texts}) > 1:
        raise UserError(
            f"There is no date column, and the file's name and titles give different dates: {', '.join(texts[:4])}. "
            "Add a date column, or pass the date of a single file with --start."
        )
    text = max(texts, key=lambda text: text[:4].isdigit())
    day = dates.parse_times(pa.array([text]), options, context)
    context.add_note("There is no date column. The date is from the name or the title of each file.")
    return None if day.local[0] == INVALID_TIME else day


def make_missing_date_error(subject: str) -> UserError:
    return UserError(
        f"{subject} times of day, but no column has dates. Name the date column with --time-column. "
        "If each file is one day, put its date in the file's name, like 2024-03-01.csv."
    )


def make_timestamps_from_start(step_indices: np.ndarray, options: ReadOptions, problem: str) -> Timestamps:
    if not options.start or not options.freq:
        raise UserError(
            f"{problem}. Name the time column with --time-column, or, if the rows are consecutive steps, "
            "give --start and --freq."
        )
    start = Timestamps.from_index(pd.DatetimeIndex([parse_start(options.start)])).take(np.zeros_like(step_indices))
    return replace(start, local=start.local + step_indices * parse_step_us(options.freq))


def _find_date_parts(columns: list[Column]) -> list[Column]:
    """Return the year, month and day columns, or nothing unless all three exist."""
    parts: list[Column] = []
    for patterns in names.DATE_PARTS:
        matching = (column for pattern in patterns for column in columns if column.matches_name(pattern))
        if (part := next(matching, None)) is None or not part.sample:
            return []
        parts.append(part)
    # Sensors may be named d, m and y too.
    return (
        parts
        if (times_of_day.parse_integers(parts[2].sample) <= 31).mean() > 0.9 and len({*parts[1].sample}) <= 24
        else []
    )


def _find_named_date_column(columns: list[Column]) -> list[Column]:
    compact = [
        column
        for column in columns
        if column.matches_name(f"{names.TIME}|{names.DATE}") and dates.are_short_compact_dates(column.sample)
    ]
    named = [column for column in columns if column.matches_name(names.TIME) and column.kind != "time_of_day"]
    numbered = [  # Unix times or spreadsheet day numbers
        column
        for column in columns
        if column.matches_name(names.TIMESTAMP) and column.sample and re.match(r"\d{5}", column.sample[0])
    ]
    return (compact or named or numbered)[:1]


def _is_time_of_day_column(column: Column, has_repeated_dates: bool) -> bool:
    # If no date repeats, a time of day is more likely metadata, such as the peak hour.
    if column.kind != "number":
        is_named = column.matches_name(f"{names.HOUR}|{names.TIME}")
        if column.kind == "text" and has_repeated_dates and column.matches_name(f"{names.HOUR}|{names.PERIOD}"):
            times = times_of_day.parse_times_of_day(column.distinct_texts, ParseContext()).local
            return bool((times != INVALID_TIME).mean() > 0.5)
        return column.kind == "time_of_day" and (has_repeated_dates or is_named)
    if not column.matches_name(f"{names.HOUR}|{names.PERIOD}" if has_repeated_dates else names.HOUR):
        return False
    numbers = times_of_day.parse_integers(column.distinct_texts)
    if column.matches_name(names.HOUR):
        return has_repeated_dates or bool(((numbers >= 0) & (numbers <= 24)).all())
    numbers = numbers[numbers >= 0]
    return len(numbers) >= 8 and times_of_day.convert_period_numbers(numbers) is not None


def _has_minutes_or_seconds(column: Column) -> bool:
    """A column with a short name may instead hold a minimum, or millimetres of rain."""
    if column.matches_name("minutes?|seconds?"):
        return True
    numbers = np.unique(times_of_day.parse_integers(column.distinct_texts))
    numbers = numbers[numbers >= 0]
    if not len(numbers) or numbers[-1] > 60 or len(numbers) < column.distinct_count - 2:
        return False
    is_even = len({*np.diff(np.unique(numbers % 60), append=60)}) == 1
    return 0 in numbers % 60 and (is_even or (numbers[0] == 0 and numbers[-1] >= 45))


def _is_hour_column(column: Column) -> bool:
    return column.kind == "number" and column.matches_name(names.HOUR) and not column.matches_name(names.TIME)


def _select_date_column(date_columns: list[Column]) -> Column:
    if len(date_columns) == 1:
        return date_columns[0]
    varying = [column for column in date_columns if column.distinct_count > 1] or date_columns
    time_named = [column for column in varying if column.matches_name(names.TIME)]
    if time_named:
        return max(time_named, key=lambda column: column.distinct_count)
    starts = [column for column in varying if not column.matches_name(names.END)] or varying
    if len({column.distinct_count for column in starts}) == 1:
        return starts[0]
    raise UserError(f"Several columns contain dates: {format_column_names(varying)}. Name one with --time-column.")


def _parse_date_columns(
    columns: list[Column], options: ReadOptions, context: ParseContext
) -> tuple[Timestamps, np.ndarray]:
    if len(columns) > 1:
        texts = [pc.utf8_trim_whitespace(column.cells.cast(pa.string())) for column in columns]
        joined = pc.replace_substring(pc.binary_join_element_wise(*texts, "-"), ".0", "")
        codes, cells = Column("", joined).dictionary_encoding
        return dates.parse_times(cells, options, context), codes
    (codes, cells), sample = columns[0].dictionary_encoding, columns[0].sample
    timestamps = dates.parse_times(cells, options, context)
    if (timestamps.local == INVALID_TIME).all() and sample and all(map(str.isdigit, sample)):
        indices = pd.to_numeric(cells.to_pandas(), errors="coerce").to_numpy(dtype=float)
        # Large numbers with gaps are more likely dates in an unknown format.
        if not np.isnan(indices).any() and np.ptp(indices) < (1e8 if indices.min() < 1e5 else len(indices)):
            problem = f"Column '{columns[0].name}' contains step indices, not dates"
            timestamps = make_timestamps_from_start((indices - indices.min()).astype(np.int64), options, problem)
    return timestamps, codes


def _find_day_ends(cells: pa.Array, options: ReadOptions, context: ParseContext) -> np.ndarray | None:
    """Return the mask of the timestamps written with 24:00, or None if neither these nor earlier ones have any."""
    is_day_end = pc.match_substring_regex(cells, r"[ T_]24:00").fill_null(False).to_numpy(zero_copy_only=False)
    has_shift = options.end_label_shift or "end_label_shift" in context.detected_options
    return is_day_end if has_shift or is_day_end.any() else None


def _add_times_of_day(
    days: Timestamps, codes: np.ndarray, columns: list[Column], options: ReadOptions, context: ParseContext
) -> tuple[Timestamps, np.ndarray]:
    """Add a time of day or hours, and then minutes, seconds and AM or PM, to `days`."""
    meridiem_columns = [column for column in columns if len(columns) > 1 and is_meridiem_column(column)]
    columns = sorted(
        (column for column in columns if column not in meridiem_columns),
        key=lambda column: column.matches_name(names.MINUTE) + 2 * column.matches_name(names.SECOND),
    )
    if len(columns) > 3 or (days.local[days.local != INVALID_TIME] % DAY_US).any():
        raise UserError(
            f"{format_column_names(columns)} cannot be added to the times. --time-column takes one column of "
            "timestamps, or these in order: a date (or year, month and day), hour, minute and second."
        )
    times, is_valid, offsets = np.zeros_like(days.local), days.local != INVALID_TIME, days.offsets
    for index, column in enumerate(columns + meridiem_columns):
        codes, pair_codes = pd.factorize(column.combine_codes(codes))
        previous, cells = np.divmod(pair_codes, column.distinct_count)
        days, times, is_valid = days.take(previous), times[previous], is_valid[previous]
        offsets = None if offsets is None else offsets[previous]
        if column in meridiem_columns:
            times %= 12 * HOUR_US
            part = np.array([{"a": 0, "p": 12 * HOUR_US}.get(text[:1].lower(), -1) for text in column.distinct_texts])
        elif index == 0:
            clock = times_of_day.parse_times_of_day(column.distinct_texts, context)
            part, offsets = clock.local, offsets if clock.offsets is None else clock.offsets[cells]
        else:
            numbers = times_of_day.parse_integers(column.distinct_texts)
            part = np.where(numbers <= 60, numbers, -1) * (MINUTE_US if index == 1 else SECOND_US)
        times, is_valid = times + np.maximum(part[cells], 0), is_valid & (part[cells] >= 0)
    times -= times_of_day.find_end_label_shift(times[is_valid], options, context)
    return Timestamps(np.where(is_valid, days.local + times, INVALID_TIME), offsets), codes


def check_untimed_rows(
    time_columns: list[Column], other_columns: list[Column], has_time: np.ndarray, context: ParseContext
) -> None:
    """Raise UserError unless each row without a time is blank, a comment, a header or a footer."""
    untimed_rows = np.flatnonzero(~has_time)
    numeric_mask = np.zeros(len(untimed_rows), dtype=bool)
    for column in other_columns:
        cells = column.cells.take(untimed_rows)
        has_digit = pc.match_substring_regex(cells.cast(pa.string()), r"\d") if column.kind == "number" else None
        numeric_mask |= False if has_digit is None else has_digit.fill_null(False).to_numpy()
    texts = zip(*(column.cells.take(untimed_rows).to_pylist() for column in time_columns), strict=True)
    last_timed_row = len(has_time) - 1 - has_time[::-1].argmax()
    for row, has_numbers, parts in zip(untimed_rows, numeric_mask, texts, strict=True):
        text = " ".join(normalize_label(part) for part in parts if part is not None)
        is_header = normalize_label(parts[0] or "") == time_columns[0].name and (
            time_columns[0].name or _is_repeated_header(other_columns, int(row))
        )
        if is_header or (not text and not has_numbers and has_time.any()):
            continue
        if (
            not has_time.any()
            or text[:1].isdigit()
            or (has_numbers and (row < last_timed_row or any(map(str.isdigit, str(parts[0] or text)))))
        ):
            if not text:
                raise UserError(f"Data row {row + 1} has no time. Fill it in, or see --time-column.")
            raise UserError(
                f"'{text[:60]}' in column '{time_columns[0].name}', data row {row + 1}, is not a time. "
                "Write times like 2024-03-01 06:00, or see --time-column and --date-order."
            )
        context.add_note(f"Skipped a row without a time: '{text[:60]}'.")


def _is_repeated_header(columns: list[Column], row: int) -> bool:
    return all(normalize_label(column.cells[row].as_py()) == column.name for column in columns)
