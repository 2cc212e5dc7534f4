"""Parses dates and times from text and numbers. Times are int64 microseconds since 1970."""

import re
from dataclasses import dataclass
from datetime import tzinfo
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.tabular.numbers import is_numeric_type
from basicts_ext.data.readers.types import AmbiguousFormatError, ParseContext
from basicts_ext.errors import UserError

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
INVALID_TIME = np.iinfo(np.int64).min

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_PATTERN = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_WEEKDAY_PATTERN = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* )?"
_ORDINAL_PATTERN = r"(?:st|nd|rd|th)?"
_DATE_FIELDS = ("first_field", "second_field", "third_field")  # their meaning depends on the date order
_DATE_PATTERN = (
    rf"(?P<first_field>\d{{4}}|\d\d?|{_MONTH_PATTERN}){_ORDINAL_PATTERN}[-/. ]+"
    rf"(?P<second_field>\d\d?|{_MONTH_PATTERN}){_ORDINAL_PATTERN}[-/., ]+"
    r"(?P<third_field>\d{4}|\d\d?)\.?"
)
_TIME_OF_DAY_PATTERN = (
    r"(?P<hour>\d\d?)(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?)?"
    r" ?(?:(?P<meridiem>[ap])\.? ?m\.?)?"
)
_ZONE_PATTERN = r"(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+]) ?(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?"
_DATETIME_PATTERN = (
    rf"^{_WEEKDAY_PATTERN}{_DATE_PATTERN}(?:(?:t|,? (?:at |- )?|_){_TIME_OF_DAY_PATTERN})? ?{_ZONE_PATTERN}$"
)
_COMPACT_PATTERN = (
    r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[t _]?([0-2]\d):?([0-5]\d)?:?([0-5]\d)?(z|[-+][\d:]+)?)?$"
)
_MONTH_NUMBER, _DAY_NUMBER = r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_SHORT_COMPACT_REGEX = re.compile(
    rf"\d\d{_MONTH_NUMBER}{_DAY_NUMBER}|({_DAY_NUMBER}{_MONTH_NUMBER}|{_MONTH_NUMBER}{_DAY_NUMBER})\d\d"
)
_DATE_REGEX = re.compile(f"{_DATETIME_PATTERN}|{_COMPACT_PATTERN}")
_TIME_OF_DAY_REGEX = re.compile(rf"(?=.*(:|m\.?$)){_TIME_OF_DAY_PATTERN} ?{_ZONE_PATTERN}")
_DATE_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class Timestamps:
    """Local times, with their UTC offsets and time zone if known. Without offsets, `utc_times` equals `local`."""

    local: np.ndarray  # INVALID_TIME where parsing failed
    offsets: np.ndarray | None = None
    zone: tzinfo | None = None

    @property
    def utc_times(self) -> np.ndarray:
        return self.local if self.offsets is None else self.local - self.offsets

    def take(self, rows: np.ndarray) -> "Timestamps":
        return Timestamps(self.local[rows], None if self.offsets is None else self.offsets[rows], self.zone)

    @classmethod
    def from_index(cls, times: pd.DatetimeIndex) -> Self:
        utc_times = convert_to_microseconds(times)
        if times.tz is None:
            return cls(utc_times)
        local = convert_to_microseconds(times.tz_localize(None))
        return cls(local, local - utc_times, times.tz)


def convert_to_microseconds(times: pd.DatetimeIndex) -> np.ndarray:
    return (times if times.tz is None else times.tz_convert(None)).to_numpy().astype("datetime64[us]").view(np.int64)


def convert_to_datetime_index(times: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(times.view("datetime64[us]"))


def format_timestamp(time_us: int) -> str:
    return str(np.datetime64(int(time_us), "us").astype("datetime64[s]")).replace("T", " ").removesuffix(":00")


def is_date(text: str) -> bool:
    return _DATE_REGEX.match(" ".join(text.lower().split())) is not None


def are_short_compact_dates(texts: list[str]) -> bool:
    """Return whether `texts` are dates such as YYMMDD or DDMMYY. A numeric column has lost its leading zeros."""
    numbers = [text for text in texts if text.isdecimal()]
    return (
        2 * len(numbers) > len(texts)
        and max(map(len, numbers)) == 6
        and all(_SHORT_COMPACT_REGEX.fullmatch(text.zfill(6)) for text in numbers)
    )


def is_time_of_day(text: str) -> bool:
    return _TIME_OF_DAY_REGEX.fullmatch(" ".join(text.lower().split())) is not None


def parse_times(cells: pa.Array, options: ReadOptions, context: ParseContext) -> Timestamps:
    """Parse timestamps, dates, text or numbers. Pass distinct values only: parsing dominates for a long table."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("us"))
    if pa.types.is_timestamp(cells.type):
        return Timestamps.from_index(pd.DatetimeIndex(cells.to_pandas()))
    if is_numeric_type(cells.type):
        cells = pa.array([None if cell is None else f"{cell:.15g}" for cell in cells.to_pylist()], pa.string())
    cells = cells.cast(pa.string())
    try:
        return Timestamps.from_index(pd.DatetimeIndex(cells.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)))
    except pa.ArrowInvalid:
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(pc.utf8_lower(cells), r"[\s\pZ]+", " "))
    if are_short_compact_dates(texts.slice(0, 1000).drop_null().to_pylist()):
        texts = pc.replace_substring_regex(texts, r"^(\d\d?)(\d\d)(\d\d)$", r"\1-\2-\3")
    return _parse_numeric_times(texts, context) or _parse_text_times(texts, options, context)


def _parse_numeric_times(texts: pa.Array, context: ParseContext) -> Timestamps | None:
    """Parse Unix times or spreadsheet day numbers. Return None if `texts` are neither."""
    is_number = pc.match_substring_regex(texts, r"^\d+([.,]\d+)?$")
    numeric_fraction = pc.mean(is_number.cast(pa.float64())).as_py() or 0
    if numeric_fraction < 0.5 or pc.all(pc.match_substring_regex(texts.filter(is_number), _COMPACT_PATTERN)).as_py():
        return None
    numbers = pc.replace_substring(pc.if_else(is_number, texts, None), ",", ".").cast(pa.float64())
    numbers = numbers.to_numpy(zero_copy_only=False)
    median, is_valid = np.nanmedian(numbers), numbers < 5e18
    numbers = np.where(is_valid, numbers, 0)
    if 25_000 < median < 75_000:
        context.add_note("Times are a spreadsheet's day numbers.")
        seconds = np.round((np.minimum(numbers, 1e6) - 25569) * 86400).astype(np.int64)
        return Timestamps(np.where(is_valid, seconds * SECOND_US, INVALID_TIME))
    for units_per_second in (1, 1e3, 1e6, 1e9):
        if 3e8 < median / units_per_second < 5e9:
            context.add_note("Times are Unix times, in UTC unless --timezone sets the local time zone.")
            local = np.round(np.minimum(numbers / units_per_second, 1e11) * 1000).astype(np.int64) * 1000
            return Timestamps(np.where(is_valid, local, INVALID_TIME), np.zeros_like(local))
    return None


def _parse_text_times(texts: pa.Array, options: ReadOptions, context: ParseContext) -> Timestamps:
    texts = pc.replace_substring_regex(texts, _COMPACT_PATTERN, r"\1-\2-\3 \4:\5:\6\7")
    texts = pc.replace_substring_regex(texts, r"[ :]+(z|[-+][\d:]+)?$", r"\1")
    parts = pc.extract_regex(texts, _DATETIME_PATTERN)
    is_matched = parts.is_valid().to_numpy(zero_copy_only=False)
    fields = {field.name: part.fill_null("") for field, part in zip(parts.type, parts.flatten(), strict=True)}
    days = _parse_days(fields, texts, is_matched, options, context)
    hour, minute, second = (_parse_numeric_field(fields[name]) for name in ("hour", "minute", "second"))
    is_am, is_pm = (_compare_field(fields["meridiem"], letter) & (hour <= 12) for letter in "ap")
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    time_of_day = np.round(((hour * 60 + minute) * 60 + second) * SECOND_US).astype(np.int64)
    # `<=`, because 24:00 is a valid end of day.
    is_valid = is_matched & (days != INVALID_TIME) & (minute < 60) & (second < 60) & (time_of_day <= DAY_US)
    local = np.where(is_valid, days * DAY_US + time_of_day, INVALID_TIME)

    has_offset = ~(_compare_field(fields["utc"], "") & _compare_field(fields["sign"], ""))
    if not has_offset[is_valid].any():
        return Timestamps(local)
    if not has_offset[is_valid].all():
        example = texts[int((is_valid & ~has_offset).argmax())]
        raise UserError(f"'{example}' has no UTC offset, but other times have one. Give all of them one, or none.")
    offset_minutes = (
        _parse_numeric_field(fields["zone_hour"]) * 60 + _parse_numeric_field(fields["zone_minute"])
    ).astype(np.int64)
    period_lengths = np.unique((offset_minutes * 60 * SECOND_US - time_of_day)[is_valid] % DAY_US)
    if (
        len(period_lengths) == 1 < len(np.unique(offset_minutes[is_valid]))
        and _compare_field(fields["sign"], "-")[is_valid].all()
    ):
        context.add_note("Times are periods, such as 06:00-06:15. Each is labelled by its start.")
        return Timestamps(local)
    if offset_minutes.max() > 14 * 60:
        raise UserError(
            f"'{texts[int(offset_minutes.argmax())]}' is neither a time with a UTC offset nor a regular period."
        )
    return Timestamps(
        local, np.where(_compare_field(fields["sign"], "-"), -offset_minutes, offset_minutes) * 60 * SECOND_US
    )


def _parse_days(
    fields: dict[str, pa.Array], texts: pa.Array, is_matched: np.ndarray, options: ReadOptions, context: ParseContext
) -> np.ndarray:
    """Return days since 1970, using the date order under which the most rows are valid."""
    first, second, third = (_parse_numeric_field(fields[name]).astype(np.int64) for name in _DATE_FIELDS)
    is_first_month_name, is_second_month_name = (
        pc.utf8_is_alpha(fields[name]).to_numpy(zero_copy_only=False) for name in _DATE_FIELDS[:2]
    )
    days = {
        "ymd": _compute_epoch_days(first, second, third),
        "dmy": _compute_epoch_days(third, second, first),
        "mdy": _compute_epoch_days(third, first, second),
    }
    # A leading four-digit year or a month name determines the order of its row.
    days["mdy"] = np.where(is_second_month_name, days["dmy"], days["mdy"])
    for order in days:
        days[order] = np.where(first > 99, days["ymd"], np.where(is_first_month_name, days["mdy"], days[order]))
    is_ambiguous = is_matched & (first <= 99) & ~is_first_month_name
    if not is_ambiguous.any():
        return days["ymd"]
    if options.date_order and options.is_explicit("date_order"):
        return days[options.date_order]

    valid_counts = {order: int((days[order][is_matched] != INVALID_TIME).sum()) for order in days}
    orders = [order for order in _DATE_ORDERS if valid_counts[order] == max(valid_counts.values())]
    if "ymd" in orders and len(orders) > 1:  # two-digit years: the year is the outer field with fewer distinct values
        first_count, third_count = len(np.unique(first[is_ambiguous])), len(np.unique(third[is_ambiguous]))
        if first_count != third_count:
            orders = ["ymd"] if first_count < third_count else orders[:-1]
    depends_on_order = is_matched & np.any([days[order] != days[orders[0]] for order in orders], axis=0)
    previous_order = context.detected_options.get("date_order") or options.date_order
    if depends_on_order.any() and previous_order not in orders:
        choices = " or ".join(f"--date-order {order} ({_DATE_ORDERS[order]})" for order in orders)
        raise AmbiguousFormatError(f"The date '{texts[int(depends_on_order.argmax())]}' is ambiguous. Pass {choices}.")
    order = previous_order if previous_order in orders else orders[0]
    if len(orders) == 1 or depends_on_order.any():
        context.detected_options["date_order"] = order
        context.add_note(f"Dates are written {_DATE_ORDERS[order]}.")
    return days[order]


def _compute_epoch_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    year = np.where(year > 99, year, year + np.where(year < 69, 2000, 1900))
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_valid = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
    return np.where(is_valid, dates.view(np.int64), INVALID_TIME)


def _parse_numeric_field(field: pa.Array) -> np.ndarray:
    """Convert a regex group of digits or month names to float64, with 0 for an empty group."""
    encoded = field.dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    numbers = [_MONTHS.index(text[:3]) + 1 if text.isalpha() else float(text.replace(",", ".") or 0) for text in texts]
    return np.array(numbers, dtype=np.float64)[encoded.indices.to_numpy()]


def _compare_field(field: pa.Array, text: str) -> np.ndarray:
    return pc.equal(field, text).to_numpy(zero_copy_only=False)
