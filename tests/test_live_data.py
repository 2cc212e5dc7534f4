"""Late, dead and outsized sensors, unobserved hours, clocks, and honest scores. All data here is synthetic."""

import json

import numpy as np
import pandas as pd
import pytest
from synthetic_counts import make_counts

from basicts_ext import Forecaster, UserError
from basicts_ext.data.read import read
from basicts_ext.data.storage import store
from basicts_ext.data.timeline import Timeline


@pytest.fixture(scope="module")
def counts():
    return make_counts()


@pytest.fixture(scope="module")
def fit(get_tiny_settings):
    def fit(model, frame, **settings):
        return Forecaster(model, verbose=False, **get_tiny_settings(model) | settings).fit(frame)

    return fit


def backtest_sensor(forecaster, frame, sensor):
    """Returns the MAE and the 90% coverage of one sensor's forecasts over the last week."""
    errors, is_covered = [], []
    for end in range(len(frame) - 168, len(frame) - 12, 7):
        forecast, targets = forecaster.predict(frame.iloc[:end]), frame[sensor].iloc[end : end + 12].to_numpy()
        errors.append(abs(forecast.point[sensor] - targets))
        is_covered.append((forecast.quantile(0.05)[sensor] <= targets) & (targets <= forecast.quantile(0.95)[sensor]))
    return np.mean(errors), np.mean(is_covered)


@pytest.mark.parametrize("model", ["STOTPlus", "STID"])
def test_outsized_sensor_does_not_affect_the_others(model, fit, counts):
    forecasts = []
    for factor in (1e3, 1e6):
        frame = counts.assign(d=counts["d"] * factor)
        forecaster = fit(model, frame, num_steps=30)
        forecasts.append(forecaster.predict(frame).point[["a", "b", "c"]])
        pooled_std = np.std(counts.iloc[:604, :3].to_numpy())
        np.testing.assert_allclose(
            (forecaster.model.scaler.stats["std"] / forecaster.model.scaler.stats["unit"])[:3], pooled_std
        )
    np.testing.assert_allclose(*forecasts, rtol=0.02, atol=0.5)


@pytest.mark.parametrize("start_fraction", [0.62, 0.81])
@pytest.mark.parametrize("earlier_value", [np.nan, 0])
def test_late_sensor_is_scaled_from_its_own_readings(earlier_value, start_fraction, fit):
    frame = make_counts(days=56, levels=(4000, 1500, 600, 9000, 40))
    frame.iloc[: int(start_fraction * len(frame)), 4] = earlier_value
    error, coverage = backtest_sensor(fit("STOTPlus", frame, num_steps=200), frame, "e")
    assert error < 0.6 * backtest_sensor(fit("LastValue", frame), frame, "e")[0] and coverage > 0.75


@pytest.mark.parametrize("model", ["STOTPlus", "MSSTDT", "LastValue"])
def test_sensor_without_readings_has_an_empty_forecast(model, fit, counts, tmp_path):
    frame = counts.assign(dead=np.nan)
    fit(model, frame).save(tmp_path / "model")
    forecast = Forecaster.load(tmp_path / "model", verbose=False).predict(frame)
    for table in (forecast.point, forecast.quantile(0.9)):
        assert table.isna().all().tolist() == table.isna().any().tolist() == [False] * 4 + [True]
    assert "'dead' are empty" in forecast.notes[0]


def test_unobserved_weekday_has_an_empty_forecast(fit, counts):
    weekdays = counts[counts.index.day_of_week < 5]
    forecaster = fit("LastValue", weekdays)
    forecast = forecaster.predict(weekdays.iloc[-30:-4])  # up to Friday 19:00
    assert forecast.point.isna().all(axis=1).tolist() == (forecast.times.day_of_week == 5).tolist()
    assert "8 steps from Saturday" in forecast.notes[0]
    assert forecaster.predict(counts.iloc[: 24 * 33 - 4]).point.notna().all(axis=None)  # this input has Saturdays


def test_forecast_starts_after_the_last_reading(fit, counts):
    forecaster = fit("SeasonalNaive", counts)
    padded = counts.reindex(pd.date_range(counts.index[0], periods=len(counts) + 24, freq="1h"))
    pd.testing.assert_frame_equal(forecaster.predict(padded).point, forecaster.predict(counts).point)


@pytest.mark.parametrize("start", ["2024-02-26", "2024-09-23"], ids=["spring", "autumn"])
@pytest.mark.parametrize("form", ["zone", "offsets"])
def test_seasonal_lags_follow_the_local_clock(start, form, fit):
    times = pd.date_range(start, periods=24 * 42, freq="1h", tz="Europe/Paris")
    frame = pd.DataFrame({"a": 100.0 + 10 * times.hour + times.day_of_week}, times)
    data = (
        frame
        if form == "zone"
        else frame.set_axis([time.isoformat() for time in times]).rename_axis("time").reset_index()
    )
    scores = fit("SeasonalNaive", data, horizon=24).backtest(data, since=times[24 * 30])
    # Only the hour that spring skips has no reading a week later.
    assert scores.loc["overall", "MAE"] < (0.05 if "02" in start else 1e-4)


def test_timeline_slices_keep_their_times():
    start = pd.Timestamp("2024-03-30", tz="Europe/Paris")
    for timeline in (
        Timeline(start, "1h"),
        Timeline(start, "1D", by_wall_clock=True),
        Timeline("2024-03-30", "1h", ((26, 3600),)),
    ):
        for first in (3, 40):
            assert (
                timeline.slice_from(first)
                .get_local_times(np.arange(50))
                .equals(timeline.get_local_times(first + np.arange(50)))
            )


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "+08:00"])
def test_input_is_converted_to_the_training_zone(zone, fit):
    frame = make_counts(start="2024-02-12", tz=zone)
    forecaster = fit("STOTPlus", frame)
    expected = forecaster.predict(frame).point
    for other in (frame.tz_convert("UTC"), frame.tz_convert("Europe/Paris"), read(frame.tz_convert("UTC"))):
        pd.testing.assert_frame_equal(forecaster.predict(other).point, expected)


def test_utc_input_needs_the_zone_of_a_model_without_one(fit, counts):
    forecaster, in_utc = fit("STOTPlus", counts), counts.tz_localize("Asia/Tokyo").tz_convert("UTC")
    with pytest.raises(UserError, match="timezone"):
        forecaster.predict(in_utc)
    np.testing.assert_array_equal(
        forecaster.predict(in_utc, timezone="Asia/Tokyo").point, forecaster.predict(counts).point
    )


def test_backtest_converts_since_and_marks_in_sample_windows(fit):
    frame = make_counts(tz="Asia/Tokyo")
    forecaster = fit("LastValue", frame)
    local, in_utc = (forecaster.backtest(frame, since=since) for since in ("2024-05-10 09:00", "2024-05-10 00:00Z"))
    assert local.attrs == in_utc.attrs and (local.attrs["windows"], local.attrs["in_sample"]) == (52, False)
    assert forecaster.backtest(frame, since="2024-04-20").attrs["in_sample"]


def test_crps_is_that_of_the_exported_quantiles_and_repeats_are_left_out(run_cli, counts, tmp_path):
    frame = counts.copy()
    frame.iloc[-120:, 0] = frame.iloc[-288:-168, 0].to_numpy()
    store.save_dataset(read(frame, name="Copied"), tmp_path)
    run_cli("run", "--model=SeasonalNaive", "--dataset=Copied", "--data=.", "--out=run")
    metrics = json.loads(run_cli("eval", "run", "--data=.", "--json", "--predictions=out.npz")[1])["metrics"]["overall"]
    arrays = np.load("out.npz")
    excess, errors = arrays["target"][..., None] - arrays["quantiles"], abs(arrays["target"] - arrays["forecast"])
    pinball = np.maximum(arrays["levels"] * excess, (arrays["levels"] - 1) * excess).mean(-1)
    assert metrics["CRPS"] == pytest.approx(2 * pinball.sum() / arrays["target"].sum(), rel=1e-4)
    is_repeated = np.zeros(errors.shape, bool)
    is_repeated[-109:, :, 0] = True
    assert metrics["MAE_nonrepeated"] == pytest.approx(errors[~is_repeated].mean(), rel=1e-4)
    summary = json.loads(run_cli("data", "show", "Copied", "--data=.", "--json")[1])
    assert summary["repeated_fraction"] == pytest.approx(is_repeated.mean())
    assert "MAE_nonrepeated" in run_cli("leaderboard", "run")[1]


def test_model_with_zeroed_bytes_is_refused(fit, counts, tmp_path):
    fit("STID", counts).save(path := tmp_path / "model")
    content = path.read_bytes()
    path.write_bytes(content[:-9000] + bytes(64) + content[-8936:])
    with pytest.raises(UserError, match="digest"):
        Forecaster.load(path)
