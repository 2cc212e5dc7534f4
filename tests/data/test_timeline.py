"""Steps, gaps, clock changes and resampling."""

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.timeline import Timeline, parse_step
from basicts_ext.errors import UserError

ZONE = "Europe/Paris"


def make_ramp_frame(times):
    return pd.DataFrame({"a": np.arange(len(times), dtype=float)}, times.rename("time"))


def compute_expected_calendar(times):
    return np.stack([(times.hour * 60 + times.minute) / 1440, times.day_of_week / 7], axis=1).astype(np.float32)


@pytest.mark.parametrize("zone", [None, ZONE])
def test_timeline_extrapolates_in_both_directions(zone):
    times = pd.date_range("2024-03-29", periods=400, freq="15min", tz=zone)
    timeline = Timeline.from_json(Timeline(times[100], pd.Timedelta("15min")).to_json())
    rows = np.arange(-100, 300)
    assert list(timeline.get_times(rows)) == list(times) and timeline.steps_per_day == 96
    np.testing.assert_array_equal(timeline.get_calendar(rows), compute_expected_calendar(times))


@pytest.mark.parametrize(
    ("text", "seconds"), [("5min", 300), ("5T", 300), ("H", 3600), ("2 days", 172800), ("30s", 30)]
)
def test_valid_step_is_parsed(text, seconds):
    assert parse_step(text).total_seconds() == seconds


@pytest.mark.parametrize("text", ["5", "1M", "MS", "0min", "-5min", "often"])
def test_invalid_step_is_rejected(text):
    with pytest.raises(UserError, match="step"):
        parse_step(text)


@pytest.mark.parametrize("variant", ["frame", "offsets", "named zone", "named zone, newest first"])
def test_dst_transitions_keep_every_reading(variant, write_file):
    times = pd.date_range("2024-03-30", "2024-10-29", freq="1h", tz=ZONE)
    frame = make_ramp_frame(times)
    if variant.startswith("named"):
        text = frame.tz_localize(None)[:: -1 if "newest" in variant else 1].to_csv()
        series = read(write_file(text), options=ReadOptions(timezone=ZONE))
    else:
        series = read(frame if variant == "frame" else write_file(frame.to_csv()))
    rows, timeline = np.arange(len(times)), Timeline.from_json(series.timeline.to_json())
    np.testing.assert_array_equal(series.values.ravel(), rows)
    np.testing.assert_array_equal(timeline.get_calendar(rows), compute_expected_calendar(times))
    assert list(timeline.get_times(rows)) == list(times)


def test_repeated_dst_hour_is_averaged_without_a_zone():
    times = pd.date_range("2024-03-30", "2024-10-29", freq="30min", tz=ZONE).tz_localize(None)
    series = read(make_ramp_frame(times))
    expected = make_ramp_frame(times).groupby("time").mean().asfreq("30min")
    np.testing.assert_array_equal(series.values[..., 0], expected)
    assert any("2024-10-27" in note for note in series.notes)


def test_daily_step_follows_local_time(write_file):
    times = pd.date_range("2024-03-25", periods=20, freq="D", tz=ZONE)
    assert list(read(make_ramp_frame(times[:4])).timeline.get_times(np.arange(20))) == list(times)
    series = read(write_file(make_ramp_frame(times).to_csv()))
    np.testing.assert_array_equal(series.timeline.get_calendar(np.arange(20)), compute_expected_calendar(times))
    assert len(series.values) == 20


def test_unix_times_are_converted_to_the_time_zone(wide_frame, write_file):
    seconds = wide_frame.set_axis(pd.Index(1704931200 + 3600 * np.arange(72), name="timestamp"))
    series = read(write_file(seconds.to_csv()), options=ReadOptions(timezone=ZONE))
    assert series.timeline.start.isoformat() == "2024-01-11T01:00:00+01:00" and len(series.values) == 72


@pytest.mark.parametrize("zone", [None, ZONE, "Asia/Kolkata"])
@pytest.mark.parametrize("step", ["1h", "1D"])
def test_resampling_agrees_with_pandas(step, zone):
    frame = make_ramp_frame(pd.date_range("2024-10-24 00:30", "2024-10-30 10:15", freq="15min", tz=zone))
    frame.iloc[130] = np.nan
    periods = frame.resample(step)
    mean = read(frame, options=ReadOptions(freq=step, aggregate="mean"))
    np.testing.assert_allclose(mean.values[..., 0], periods.mean(), rtol=1e-6)
    total = read(frame, options=ReadOptions(freq=step, aggregate="sum"))
    expected_sums = periods.sum().mask(frame.isna().resample(step).sum() > 0)[1:-1]
    np.testing.assert_array_equal(total.values[..., 0], expected_sums)
    assert list(total.timeline.get_times(np.arange(len(expected_sums)))) == list(expected_sums.index)


def test_mean_excludes_zeros_marked_missing():
    frame = make_ramp_frame(pd.date_range("2024-01-01", periods=4, freq="30min"))
    series = read(frame, options=ReadOptions(freq="1h", aggregate="mean", null="zero"))
    assert series.values.ravel().tolist() == [1, 2.5]


@pytest.mark.parametrize(("step", "message"), [("2h", "aggregate="), ("5min", "step of 1h, not 5min")])
def test_mismatched_freq_is_rejected(step, message, wide_frame):
    with pytest.raises(UserError, match=message):
        read(wide_frame, options=ReadOptions(freq=step))


def test_uneven_times_require_freq(wide_frame, assert_series_matches):
    jittered = wide_frame.set_axis(wide_frame.index + pd.to_timedelta(np.arange(72) % 7 - 3, "s"))
    with pytest.raises(UserError, match=r"uneven.*freq='1h'"):
        read(jittered)
    assert_series_matches(read(jittered, options=ReadOptions(freq="1h")), wide_frame)
    with_outlier = pd.concat([wide_frame, wide_frame[:1].shift(freq="30min")])
    with pytest.raises(UserError, match="2024-01-11 00:30 is not on that step"):
        read(with_outlier)
    assert (
        read(with_outlier, options=ReadOptions(freq="1h", aggregate="sum")).values[0, 2] == 2 * wide_frame.North.iloc[0]
    )


@pytest.mark.parametrize("year", [2042, 2204, 1024, 9024])
def test_mistyped_year_is_reported(year, wide_frame, write_file):
    with pytest.raises(UserError, match=f"{year}-01-12 05:00.*mistyped"):
        read(write_file(wide_frame.to_csv().replace("2024-01-12 05", f"{year}-01-12 05")))


@pytest.mark.parametrize(("rule", "expected"), [("first", 1), ("last", 3), ("mean", 2), ("sum", 4)])
def test_duplicates_option_selects_the_reduction(rule, expected, write_file):
    path = write_file("time,a\n2024-01-01,1\n2024-01-02,9\n2024-01-01,3\n")
    assert read(path, options=ReadOptions(duplicates=rule)).values.ravel().tolist() == [expected, 9]


def test_start_conflicting_with_the_data_is_rejected(wide_frame):
    with pytest.raises(UserError, match="Omit start="):
        read(wide_frame, options=ReadOptions(start="2020-01-01"))
