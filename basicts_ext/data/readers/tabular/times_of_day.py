"""Parses times of day, from the cells of a column or from column names. They are microseconds since midnight."""

import re
from collections import defaultdict

import numpy as np
import pyarrow as pa

from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.tabular import dates
from basicts_ext.data.readers.tabular.column_names import normalize_column_name
from basicts_ext.data.readers.tabular.dates import DAY_US, HOUR_US, INVALID_TIME, MINUTE_US, Timestamps
from basicts_ext.data.readers.tabular.frequency import format_step_us, parse_step_us
from basicts_ext.data.readers.types import ParseContext
from basicts_ext.errors import UserError

PERIODS_PER_DAY = (24, 48, 96, 144, 288)
_MIN_HOUR_COLUMNS = 4
_HOUR_WORDS = r"h|hh|he|hrs?|hours?|hour ending|hor|hora|heure|stunde|std|uhr|uur|ora"
_PERIOD_WORDS = r"|[vtpq]|vol|volume|count|flow|value|period|interval|slot|bin|time"
_CLOCK = r"(\d\d?)(?:[:.h]?(\d\d))?(?::00)? ?(?:h|uhr|([ap])\.?m\.?)?"
_RANGE_REGEX = re.compile(rf"{_CLOCK} ?(?:-|\u2013|to|_) ?{_CLOCK}")


def parse_times_of_day(texts: list[str], context: ParseContext) -> Timestamps:
    """Parse distinct clock times, ranges such as 6-7, or integers. Anything else becomes INVALID_TIME."""
    numbers = parse_integers(texts)
    if 2 * (numbers >= 0).sum() >= len(texts) and (times := convert_period_numbers(numbers[numbers >= 0])) is not None:
        local = np.full(len(texts), INVALID_TIME)
        local[numbers >= 0] = times
        return Timestamps(local)
    if (starts := _parse_ranges(texts)) is not None:
        context.add_note("Times are periods, such as 06:00-06:15. Each is labelled by its start.")
        return Timestamps(starts)
    return dates.parse_times(pa.array([text and f"1970-01-01 {text}" for text in texts]), ReadOptions(), context)


def parse_integers(texts: list[str]) -> np.ndarray:
    """Return each text as an integer of up to four digits, or -1."""
    return np.array([int(match[1]) if (match := re.fullmatch(r"(\d{1,4})(\.0)?", text)) else -1 for text in texts])


def convert_period_numbers(numbers: np.ndarray) -> np.ndarray | None:
    """Convert hours, indices of a day's periods, HHMM or minutes to times of day. Return None if none of them fits."""
    first, last = numbers.min(), numbers.max()
    if last <= 24:
        return numbers * HOUR_US
    if 100 <= last <= 2400 and (numbers % 100 < 60).all():
        return numbers // 100 * HOUR_US + numbers % 100 * MINUTE_US
    if is_full_day(numbers):
        return numbers * (DAY_US // (last - first + 1))
    return numbers * MINUTE_US if 1380 <= last <= 1440 and first <= 60 else None


def is_full_day(numbers: np.ndarray) -> bool:
    """Return whether the distinct `numbers` count all the periods of a day, from 0 or 1."""
    return len(numbers) in PERIODS_PER_DAY and numbers.min() in (0, 1) and np.ptp(numbers) + 1 == len(numbers)


def find_end_label_shift(times_of_day: np.ndarray, options: ReadOptions, context: ParseContext) -> int:
    """Return what to subtract from times such as 1:00 to 24:00, which label each period by its end.

    A file with only part of a day has no 24:00, so it takes the shift of the files before it.
    """
    times = np.unique(times_of_day[times_of_day != INVALID_TIME])
    if not len(times) or times[0] == 0:
        return 0
    if times[-1] < DAY_US:
        has_same_columns = options.time_column == context.detected_options.get("time_column")
        shift = context.detected_options.get("end_label_shift") or (has_same_columns and options.end_label_shift)
        return parse_step_us(shift) if shift else 0
    if times[0] != times[-1] - DAY_US + np.diff(times, prepend=0).min():
        return 0
    context.detected_options["end_label_shift"] = format_step_us(int(times[0]))
    context.add_note("Times of day run up to 24, so they mark the end of each period. It is labelled by its start.")
    return int(times[0])


def find_hour_labels(names: list[str], has_repeated_days: bool, options: ReadOptions) -> dict[str, str]:
    """Return the time of day, as text, of each of the column `names` that is one. Empty if they are sensors."""
    labels = {name: name for name in names if dates.is_time_of_day(name) or _RANGE_REGEX.fullmatch(name.lower())}
    if len(labels) >= _MIN_HOUR_COLUMNS and (
        all(map(dates.is_time_of_day, labels)) or (len(labels) >= 10 and _parse_ranges([*labels]) is not None)
    ):
        return labels
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d{1,4}|\d\d?:\d\d)(?:\.0)?(\D*)", name):
            groups[normalize_column_name(f"{match[1]} {match[3]}")][name] = match[2].replace(":", "")
    found = [
        labels
        for word, labels in groups.items()
        if len(labels) >= _MIN_HOUR_COLUMNS
        and {"y", "target"}.isdisjoint(names)  # then the numbered columns are features
        and _are_periods(word, labels, has_repeated_days, options)
    ]
    if len(found) > 1:
        raise UserError(
            f"Both '{next(iter(found[0]))}' and '{next(iter(found[1]))}' start a set of columns that are times of day. "
            "Keep one set in each file, or write one row per time."
        )
    return found[0] if found else {}


def _are_periods(word: str, labels: dict[str, str], has_repeated_days: bool, options: ReadOptions) -> bool:
    """Return whether the columns `labels`, each named by `word` and a number, are the periods of a day."""
    numbers = parse_integers(list(labels.values()))
    times = convert_period_numbers(numbers)
    if times is None or not (step := int(np.diff(np.sort(times)).min())):
        return False
    is_hour_word = bool(re.fullmatch(rf"(.* )?({_HOUR_WORDS})( .*)?", word))
    if is_hour_word and (len(word) > 2 or len(times) > 12):  # H1 to H4 are more likely sensors
        return True
    coverage = len(times) * step / DAY_US
    is_whole_day, is_half_day = 0.9 < coverage <= 1, has_repeated_days and coverage == 0.5
    is_daytime = 4 * HOUR_US <= times.min() <= 9 * HOUR_US and times.max() >= 17 * HOUR_US and coverage > 0.4
    is_generic = is_hour_word or bool(re.fullmatch(_PERIOD_WORDS, word))
    if not (is_whole_day and has_repeated_days) and not (is_generic and (is_whole_day or is_daytime or is_half_day)):
        return False
    if options.freq:
        return parse_step_us(options.freq) < DAY_US or (options.aggregate is not None and not word) or has_repeated_days
    if has_repeated_days or (not word and coverage == 1 and (len(times) == 24 or numbers.max() > len(times))):
        return True
    first_name, *_, last_name = labels
    raise UserError(
        f"The columns '{first_name}' to '{last_name}' may be times of day or sensors. "
        f"If they are times of day, pass --freq {format_step_us(step)}. If they are sensors, --freq 1D."
    )


def _parse_ranges(texts: list[str]) -> np.ndarray | None:
    """Return the starts of ranges such as 6-7 or 11:00-12:00PM, or None unless most `texts` are equal ranges."""
    starts, lengths = np.full(len(texts), INVALID_TIME), set()
    for index, text in enumerate(texts):
        if not (match := _RANGE_REGEX.fullmatch(text.lower())):
            continue
        start, end = (int(match[group]) * 60 + int(match[group + 1] or 0) for group in (1, 4))
        length = (end - start) % 720
        if match[3]:
            start = start % 720 + 720 * (match[3] == "p")
        elif match[6]:
            start = (end % 720 + 720 * (match[6] == "p") - length) % 1440
        starts[index] = start * MINUTE_US
        lengths.add(length)
    is_range = starts != INVALID_TIME
    return starts if len(lengths) == 1 and is_range.sum() > max(1, len(texts) / 2) and starts.max() < DAY_US else None
