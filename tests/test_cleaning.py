"""Invalid readings count as missing, and real extremes do not. All data here is synthetic."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from synthetic_counts import make_counts

from basicts_ext import Forecaster
from basicts_ext.data.cleaning.cleaner import clean_series
from basicts_ext.data.read import read
from basicts_ext.inference.inputs import clean_inputs


def make_speeds(days=21):
    times = pd.date_range("2024-04-01", periods=days * 288, freq="5min")
    return pd.DataFrame(np.random.default_rng(0).normal(64, 2, (len(times), 2)).round(1), times, ["a", "b"])


def find_invalid(frame, **keywords):
    cleaned = clean_series(read(frame), **keywords)
    return sorted(zip(cleaned.invalid.rows.tolist(), cleaned.invalid.columns.tolist(), strict=True))


@pytest.fixture(scope="module")
def counts():
    return make_counts()


@pytest.fixture(scope="module")
def forecaster(counts, get_tiny_settings):
    return Forecaster("STOTPlus", verbose=False, **get_tiny_settings("STOTPlus") | {"num_steps": 60}).fit(counts)


@pytest.mark.parametrize("value", [-1, -999, -7, 9999, 65535, 999999, 5000])
@pytest.mark.parametrize("row", [0, 5, 500, 1007])
def test_marker_or_spike_is_found_in_any_row(value, row, counts):
    dirty = counts.copy()
    dirty.iloc[row, 0] = value
    assert find_invalid(dirty) == [(row, 0)]


@pytest.mark.parametrize("value", [9999, 4321, -1])
def test_day_of_one_impossible_value_is_found(value, counts):
    dirty = counts.copy()
    dirty.iloc[700:724, 1] = value
    assert find_invalid(dirty) == [(row, 1) for row in range(700, 724)]


def test_spike_is_judged_by_the_time_of_day(counts):
    dirty = counts.copy()
    dirty.iloc[[24 * 30 + 2, 24 * 30 + 8], 0] = 400  # usual at 08:00, not at 02:00
    assert find_invalid(dirty) == [(24 * 30 + 2, 0)]


def test_outage_zeros_are_found_and_congestion_is_not():
    speeds = make_speeds()
    speeds.iloc[3000:3012, 0], speeds.iloc[4000:5500, 1], speeds.iloc[-6:, 0] = 0, 0, [12, 8, 5, 9, 11, 7]
    assert find_invalid(speeds) == [(row, 0) for row in range(3000, 3012)] + [(row, 1) for row in range(4000, 5500)]


def scale_rows(frame, rows, factor):
    frame = frame.copy()
    frame.iloc[rows] = (frame.iloc[rows] * factor).round()
    return frame


REAL_EXTREMES = {
    "nights": lambda counts: counts,
    "sparse counts": lambda _: make_counts(levels=(0.3, 2, 5)),
    "holiday": lambda counts: scale_rows(counts, slice(720, 744), 0.1),
    "strike day": lambda counts: scale_rows(counts, slice(720, 744), 2.5),
    "evening event": lambda counts: scale_rows(counts, slice(739, 743), 12),
    "level doubles": lambda counts: scale_rows(counts, slice(610, None), 2),
    "level rises tenfold": lambda counts: scale_rows(counts, slice(608, None), 10),
    "closed on Sundays": lambda counts: counts.mul(counts.index.day_of_week != 6, axis=0),
    "signed values": lambda counts: counts.diff(),
    "large counts": lambda counts: counts + 9700,
}


@pytest.mark.parametrize("case", REAL_EXTREMES)
def test_real_extremes_survive(case, counts):
    assert find_invalid(REAL_EXTREMES[case](counts)) == []


def test_verdicts_do_not_depend_on_units_or_other_sensors(counts):
    dirty = counts.copy()
    dirty.iloc[300, 0], dirty.iloc[632:637, 0] = 5000, 0
    expected = [(row, 0) for row in (300, 632, 633, 634, 635, 636)]
    assert find_invalid(dirty) == find_invalid(dirty / 64) == find_invalid(dirty.assign(b=1e6 * dirty["b"])) == expected


@given(st.integers(0, 10**6), st.integers(200, 990))
def test_inputs_depend_on_nothing_after_the_origin(forecaster, counts, seed, origin):
    generator, dirty = np.random.default_rng(seed), counts.copy()
    dirty.iloc[origin - generator.integers(1, 4) : origin + generator.integers(3), 0] *= 40
    dirty.iloc[origin - 2 : origin + 4, 1] = 0
    altered = dirty.copy()
    altered.iloc[origin:] = generator.choice([0, 3, 700, 9999], altered.iloc[origin:].shape)
    model, origins = forecaster.model, torch.tensor([origin])
    first, second = (
        model.build_windows(model.scale_series(clean_inputs(read(frame), 200)), origins).get_batch(origins)
        for frame in (dirty, altered)
    )
    assert torch.equal(first["inputs"], second["inputs"]) and torch.equal(first["inputs_mask"], second["inputs_mask"])


@given(st.integers(0, 10**6), st.floats(0.001, 0.01), st.sampled_from([-1, -9999, 9999, 65535, 999999, "spike"]))
def test_corruption_changes_a_forecast_no_more_than_gaps_do(forecaster, counts, seed, fraction, value):
    generator = np.random.default_rng(seed)
    mask = generator.random(counts.shape) < fraction
    mask[-1, seed % 4] = True
    values = counts.max().to_numpy() * generator.uniform(6, 60, counts.shape) if value == "spike" else value
    dirty, with_gaps = (forecaster.predict(counts.mask(mask, other)).point for other in (values, np.nan))
    assert ((dirty - with_gaps).abs().mean() < 0.02 * counts.mean()).all()


def test_invalid_readings_are_reported_and_can_be_kept(forecaster, counts):
    dirty = counts.copy()
    dirty.iloc[-1, 2] = 9999
    cleaned, kept = forecaster.predict(dirty), forecaster.predict(dirty, clean=False)
    assert "1 markers" in cleaned.notes[1] and "9999 on 'c' at 2024-05-12 23:00" in cleaned.notes[1]
    assert cleaned.point["c"].max() < 100 < kept.point["c"].max() and not kept.notes


@pytest.mark.parametrize("rows", [slice(100, 101), slice(700, 724)], ids=["training", "validation"])
def test_invalid_readings_train_and_calibrate_as_gaps_do(rows, counts, get_tiny_settings):
    forecasts = []
    for value in (999999, np.nan):
        frame = counts.copy()
        frame.iloc[rows, 0] = value
        model = Forecaster("STID", verbose=False, **get_tiny_settings("STID")).fit(frame)
        forecasts.append(model.predict(counts).to_frame([0.05, 0.95]))
    pd.testing.assert_frame_equal(*forecasts)


@pytest.mark.parametrize("sensors", [["a"], ["a", "b", "c", "d"]])
def test_partial_last_period_is_left_out(sensors, counts):
    history = counts[sensors].iloc[: 24 * 38 + 18]
    model = Forecaster("SeasonalNaive", verbose=False).fit(history)
    forecast = model.predict(scale_rows(history, slice(-1, None), 0.3))
    pd.testing.assert_frame_equal(forecast.point, model.predict(history.iloc[:-1]).point)
    assert "partial last period" in forecast.notes[1]


def test_complete_periods_are_not_partial(counts):
    assert not any(find_invalid(counts.iloc[:end]) for end in range(800, 968))


def test_run_and_eval_clean_alike_and_no_clean_keeps_the_readings(run_cli, counts):
    dirty = counts.copy()
    dirty.iloc[[10, 950], 0] = 999999
    dirty.to_csv("dirty.csv", index_label="time")
    assert "2 invalid readings" in run_cli("data", "import", "dirty.csv", "--name=Dirty", "--data=.")[2]
    summary = json.loads(run_cli("data", "show", "Dirty", "--data=.", "--json")[1])
    assert (summary["invalid_count"], summary["sum"]) == (2, counts.sum().sum() - counts.iloc[[10, 950], 0].sum())
    assert np.load("Dirty/train_data.npy")[10, 0] == 999999
    arguments = "run", "--model=LastValue", "--dataset=Dirty", "--data=.", "--json"
    cleaned, kept = (json.loads(run_cli(*arguments, *more)[1]) for more in (["--out=run"], ["--no-clean"]))
    assert (cleaned["invalid_count"], kept["invalid_count"]) == (2, 0)
    assert cleaned["metrics"]["overall"]["MAE"] < 400 < kept["metrics"]["overall"]["MAE"]
    assert json.loads(run_cli("eval", "run", "--data=.", "--json")[1])["metrics"] == cleaned["metrics"]
