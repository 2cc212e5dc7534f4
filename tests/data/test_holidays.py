"""Holidays, and the other options that are stored for later steps."""

import json
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.holidays import get_holiday_mask
from basicts_ext.data.read import ReadOptions, read
from basicts_ext.errors import UserError


def test_mask_covers_observed_days_regions_and_dates():
    times = pd.date_range("2021-07-02", "2021-07-07 23:00", freq="1h")
    assert set(times[get_holiday_mask(("2021-07-07", "US-WA"), times)].day) == {4, 5, 7}
    epiphany = pd.DatetimeIndex(["2024-01-06 00:30"], tz="Europe/Berlin")
    assert [get_holiday_mask(codes, epiphany).item() for codes in (("DE-BY",), ("DE",), ())] == [True, False, False]


@pytest.mark.parametrize(
    ("holidays", "expected"),
    [
        ("us-wa", ("US-WA",)),
        (["Germany", "UK", "DE-Bayern"], ("DE", "DE-BY", "GB")),
        ("FR,2024-05-02", ("2024-05-02", "FR")),
        (pd.date_range("2024-05-02", periods=2), ("2024-05-02", "2024-05-03")),
        (["DE", [date(2024, 5, 2), np.datetime64("2024-05-02")]], ("2024-05-02", "DE")),
    ],
)
def test_holidays_are_normalized(holidays, expected):
    assert ReadOptions(holidays=holidays).holidays == expected


@pytest.mark.parametrize("text", ["2024-05-02\n\n2024-12-25\n", "name;day\nFête;02.05.2024\nNoël;25.12.2024\n# 2 days"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_of_dates_is_stored_as_dates(text, encoding, write_file):
    assert ReadOptions(holidays=str(write_file(text, encoding=encoding))).holidays == ("2024-05-02", "2024-12-25")


@pytest.mark.parametrize(
    ("holidays", "message"),
    [("US-WAA", "Did you mean 'US-WA'"), ("Germny", "GERMANY"), ("2024-02-30", "invalid"), ("a.csv", "no file")],
)
def test_invalid_holidays_are_rejected(holidays, message):
    with pytest.raises(UserError, match=message):
        ReadOptions(holidays=holidays)


@pytest.mark.parametrize("text", ["01/02/2024\n", "2024-01-01\n2 May\n", "2024-01-01,2024-01-05\n", "none\n"])
def test_ambiguous_file_of_dates_is_rejected(text, write_file):
    with pytest.raises(UserError, match="date"):
        ReadOptions(holidays=write_file(text))


def test_holidays_and_clean_are_remembered(wide_frame):
    options = read(wide_frame, options=ReadOptions(holidays="DE", clean=False)).options
    stored = ReadOptions.from_json(json.loads(json.dumps(options.to_json())))
    merged = stored.merge(ReadOptions(null="zero"))
    assert stored == options and (merged.holidays, merged.clean) == (("DE",), False)
    assert stored.merge(ReadOptions.from_json({"clean": True})).clean
    assert not ReadOptions().merge(ReadOptions(clean=False)).clean
    assert ReadOptions.from_json({}).clean and ReadOptions().to_json() == {}


def test_only_the_full_fingerprint_includes_covariates_and_holidays(wide_frame):
    plain = read(wide_frame)
    variants = [
        plain,
        read(wide_frame, options=ReadOptions(holidays="DE")),
        *(replace(plain, covariates=(Covariate("rain", np.full((72, 1), x, np.float32), True),)) for x in (0, 1)),
    ]
    assert len({series.fingerprint for series in variants}) == 4
    assert len({series.readings_fingerprint for series in variants}) == 1
