"""Event records, such as trips, are counted or summed for each period."""

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.errors import UserError


def make_trips(trip_count=300, resolution="1s"):
    rng = np.random.default_rng(0)
    starts = (pd.Timestamp("2024-01-11") + pd.to_timedelta(rng.uniform(0, 4, trip_count), "D")).floor(resolution)
    ends = starts + pd.to_timedelta(rng.integers(60, 900, trip_count), "s")
    columns = {"ride_id": [f"r{index}" for index in range(trip_count)], "started_at": starts, "ended_at": ends}
    return pd.DataFrame(columns | {"zone": rng.choice([*"abc"], trip_count), "riders": rng.integers(1, 5, trip_count)})


def total_trips(trips, aggregate, step="1h"):
    totals = trips.groupby([trips.started_at.dt.floor(step), "zone"]).riders.agg(aggregate)
    return totals.unstack(fill_value=0).asfreq(step, fill_value=0)


@pytest.mark.parametrize(
    ("trip_count", "resolution"), [(12, "1s"), (300, "1s"), (3000, "1min"), (900, "15min"), (900, "1h")]
)
@pytest.mark.parametrize("aggregate", ["count", "sum"])
def test_events_are_totalled_with_empty_periods_as_zero(trip_count, resolution, aggregate, assert_series_matches):
    trips = make_trips(trip_count, resolution)
    series, expected = read(trips, options=ReadOptions(freq="1h", aggregate=aggregate)), total_trips(trips, aggregate)
    assert_series_matches(series, expected)
    assert_series_matches(read(trips, options=series.options), expected)
    assert_series_matches(read(expected, options=series.options), expected)


def test_advice_for_events_can_be_followed(read_csv, assert_series_matches):
    trips = make_trips()
    for table in (trips, trips.drop(columns="riders")):
        with pytest.raises(UserError, match=r"freq='1h'.*aggregate='count'"):
            read_csv(table)
        assert_series_matches(read_csv(table, freq="1h", aggregate="count"), total_trips(trips, "count"))


def test_unclear_location_of_events_is_asked_for(read_csv, assert_series_matches):
    trips = make_trips()
    table, options = trips.rename(columns={"zone": "dock"}), {"freq": "1D", "aggregate": "count"}
    with pytest.raises(UserError, match=r"'dock'.*sensor_column='none'"):
        read_csv(table, **options)
    expected = total_trips(trips, "count", "1D")
    assert_series_matches(read_csv(table, sensor_column="dock", **options), expected)
    assert_series_matches(read_csv(table, sensor_column="none", **options), expected.sum(axis=1).to_frame("count"))


def test_empty_periods_are_missing_for_a_mean_or_null_zero():
    trips = make_trips()
    expected = (total_trips(trips, "count") == 0).to_numpy()
    for options in (ReadOptions(freq="1h", aggregate="mean"), ReadOptions(freq="1h", aggregate="count", null="zero")):
        np.testing.assert_array_equal(np.isnan(read(trips, options=options).values[..., 0]), expected)


@pytest.mark.parametrize("step", ["1min", "15min"])
def test_gaps_in_regular_readings_stay_missing(step):
    frame = pd.DataFrame({"a": 1}, pd.date_range("2024-01-11", "2024-01-14", freq=step)).between_time("8:00", "11:59")
    values = read(frame, options=ReadOptions(freq="1h", aggregate="sum")).values
    assert np.isfinite(values).sum() == 12 and not (values == 0).any()


def test_unix_times_of_events_are_read(read_csv, assert_series_matches):
    trips = make_trips()
    table = trips.drop(columns="ended_at").assign(started_at=trips.started_at.dt.as_unit("s").astype("int64"))
    assert_series_matches(read_csv(table, freq="1h", aggregate="sum"), total_trips(trips, "sum").tz_localize("UTC"))


def test_ids_are_not_summed(read_csv):
    with pytest.raises(UserError, match="aggregate='count'"):
        read_csv(make_trips()[["started_at"]].assign(zone_id=[1, 2] * 150), freq="1h", aggregate="sum")
