"""Holidays, given as region codes such as US-WA or as dates. The `holidays` package is imported lazily: it is slow."""

import re
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from basicts_ext.errors import UserError, make_unknown_name_error

_ISO_DATE_REGEX = re.compile(r"\d{4}-\d\d-\d\d")
_FILE_DATE_REGEX = re.compile(r"(?<!\d)(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d{8})(?!\d)")
_FILE_DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y")


def normalize_holidays(holidays: object) -> tuple[str, ...]:
    """Convert codes, dates, files of dates and collections of these to sorted, distinct codes and ISO dates."""
    return tuple(sorted(set(_iter_holidays(holidays))))


def get_holiday_mask(holidays: tuple[str, ...], local_times: pd.DatetimeIndex) -> np.ndarray:
    """Return whether each of `local_times` is on one of the normalized `holidays`, observed days included."""
    days = local_times.tz_localize(None).to_numpy().astype("datetime64[D]")
    dates: list[str | date] = []
    for entry in holidays:
        if _ISO_DATE_REGEX.fullmatch(entry):
            dates.append(entry)
        else:
            dates += [day for year in local_times.year.unique() for day in _list_public_holidays(entry, int(year))]
    return np.isin(days, np.array(dates, dtype="datetime64[D]"))


@cache
def _list_public_holidays(code: str, year: int) -> tuple[date, ...]:
    from holidays import country_holidays

    country, _, subdivision = _resolve_code(code).partition("-")
    return tuple(country_holidays(country, subdivision or None, years=year, observed=True))


def _iter_holidays(entry: object) -> Iterator[str]:
    if isinstance(entry, date | np.datetime64) and not pd.isna(entry):
        yield pd.Timestamp(entry).date().isoformat()
    elif isinstance(entry, Path):
        yield from _read_dates(entry)
    elif isinstance(entry, str):
        text = entry.strip()
        if "," in text and not re.search(r"[./\\]", text):
            yield from _iter_holidays(text.split(","))
        elif re.fullmatch(r"\d{4}-\d\d-\d\d([T ][\d:]+)?", text):
            yield from _parse_dates([text[:10]], "--holidays")
        elif re.search(r"[./\\]", text) or (not re.fullmatch(r"[A-Z]{2}(-.+)?", text) and Path(text).is_file()):
            yield from _read_dates(Path(text))
        else:
            yield _resolve_code(text)
    elif isinstance(entry, Iterable) and not isinstance(entry, pd.DataFrame):
        for item in entry:
            yield from _iter_holidays(item)
    elif entry is not None:
        raise UserError(
            f"--holidays takes codes such as US-WA, dates or a file of dates, not a {type(entry).__name__}."
        )


@cache
def _resolve_code(code: str) -> str:
    """Return the canonical form of `code`: an ISO 3166 country, and optionally a subdivision."""
    from holidays import country_holidays
    from holidays.registry import COUNTRIES

    countries = {alias.upper(): names[1] for names in COUNTRIES.values() for alias in names}
    country_text, _, subdivision_text = code.replace("_", "-").partition("-")
    country = countries.get(country_text.upper().replace(" ", ""))
    if country is None:
        raise make_unknown_name_error("--holidays country", country_text, countries)
    if not subdivision_text:
        return country
    calendar = country_holidays(country)
    subdivisions = {name: name for name in calendar.subdivisions} | calendar.subdivisions_aliases
    for name, subdivision in subdivisions.items():
        if name.upper() == subdivision_text.upper():
            return f"{country}-{subdivision}"
    raise make_unknown_name_error("--holidays region", code, [country, *(f"{country}-{name}" for name in subdivisions)])


def _read_dates(path: Path) -> list[str]:
    """Read one date per line. Other cells, comments and a header are ignored."""
    if not (path := path.expanduser()).is_file():
        raise UserError(
            f"There is no file {path}. --holidays takes a code such as US-WA, YYYY-MM-DD or a file of dates."
        )
    # Only digits matter, so dropping the NULs of UTF-16 covers every common encoding.
    lines = [line.strip() for line in path.read_bytes().replace(b"\0", b"").decode("ascii", "ignore").splitlines()]
    texts: list[str] = []
    for line in lines:
        matches = [] if line.startswith("#") else _FILE_DATE_REGEX.findall(line)
        is_unparsed = not matches and texts and re.match(r"[^#]*\d", line)
        if is_unparsed or len(matches) > 1:
            raise UserError(f"{path}: the line '{line[:60]}' must have exactly one date, such as 2024-12-25.")
        texts += matches
    if not texts:
        raise UserError(f"{path} contains no dates. Write one per line, such as 2024-12-25.")
    return _parse_dates(texts, str(path))


def _parse_dates(texts: list[str], source: str) -> list[str]:
    hyphenated = [re.sub("[/.]", "-", text) for text in texts]
    parsed = [pd.to_datetime(hyphenated, format=date_format, errors="coerce") for date_format in _FILE_DATE_FORMATS]
    candidates = {tuple(dates.strftime("%Y-%m-%d")) for dates in parsed if not dates.hasnans}
    if len(candidates) != 1:
        example = texts[min((dates.isna() for dates in parsed), key=np.sum).argmax()]
        raise UserError(
            f"{source}: the date '{example}' is {'ambiguous' if candidates else 'invalid'}. Use YYYY-MM-DD."
        )
    return list(candidates.pop())
