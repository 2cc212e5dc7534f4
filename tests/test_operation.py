"""Backtests, totals, adaptive intervals, refits and fallbacks. All data here is synthetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_counts import make_counts

from basicts_ext import Forecaster, UserError


@pytest.fixture(scope="module")
def counts():
    return make_counts(56, levels=(400, 150, 900))


@pytest.fixture(scope="module")
def pretrained():
    return Forecaster.from_pretrained("1D", verbose=False)


@pytest.fixture(scope="module")
def fitted(counts):
    """Untrained weights improve at once, so the refit always runs."""
    return Forecaster("STID", 24, False, num_steps=30, validations=1, fallback=False).fit(counts)


def make_noisy_days(day_count, seed=0):
    """A factor that a whole day shares makes totals far less certain than independent errors would."""
    counts = make_counts(day_count, levels=(4000, 1500, 9000), seed=seed)
    return counts.mul(np.random.default_rng(seed).lognormal(0, 0.15, day_count).repeat(24), axis=0).round()


def test_backtest_exports_what_predict_gives_and_scores_it(pretrained, counts, tmp_path):
    backtest = pretrained.run_backtest(counts, counts.index[-96], "1D", output=tmp_path / "forecasts.parquet")
    table = pd.read_parquet(tmp_path / "forecasts.parquet")
    for origin, rows in table.groupby("origin"):
        expected = pretrained.predict(counts[counts.index < origin]).to_frame([0.05, 0.95])
        np.testing.assert_allclose(rows[expected.columns[2:]], expected.iloc[:, 2:], rtol=1e-3, atol=0.1)
    errors = (table["forecast"] - counts.iloc[-96:].to_numpy().ravel()).abs()
    for name, keys in {"sensor": table["sensor"], "hour": table["time"].dt.hour, "date": table["time"].dt.date}.items():
        np.testing.assert_allclose(backtest.get_scores(name)["MAE"], errors.groupby(keys).mean(), rtol=1e-4)
    weekly_errors = (counts.shift(168) - counts).iloc[-96:].abs()
    summary = backtest.summary
    assert summary["baseline_MAE"]["SeasonalNaive"] == pytest.approx(weekly_errors.mean(axis=None), rel=1e-4)
    assert summary["skill"] == pytest.approx(1 - errors.mean() / min(summary["baseline_MAE"].values()), abs=1e-4)


def test_backtest_command_prints_metrics_and_writes_a_report(counts, run_cli):
    counts.rename(columns={"a": "<b>a</b>"}).to_csv("counts.csv")
    arguments = "backtest", "--input=counts.csv", "--stride=1D", "--horizon=6h"
    status, stdout, _ = run_cli(*arguments, "--json", "--report=report.html", "--output=forecasts.csv")
    result, table = json.loads(stdout), pd.read_csv("forecasts.csv")
    assert status == 0 and list(result["metrics"]) == ["overall", *(f"horizon_{step}" for step in range(1, 7))]
    assert len(table) == result["windows"] * 6 * 3 and set(result["by_hour"]) == set("012345")
    page = Path("report.html").read_text()
    assert page.count("<img") == 3 and "&lt;b&gt;a" in page
    assert "bias" in run_cli(*arguments, "--by=sensor")[1]
    assert "among the readings" in run_cli(*arguments, "--output=counts.csv")[2]
    assert "whole number of 1h" in run_cli(*arguments, "--stride=90min")[2]


def test_forecasts_use_the_latest_data_and_scores_do_not(fitted, counts, tmp_path):
    changed = counts.copy()
    changed.iloc[-200:] *= 1.3
    other = Forecaster("STID", 24, False, num_steps=30, validations=1, fallback=False).fit(changed)
    pd.testing.assert_frame_equal(fitted.backtest(counts), other.backtest(counts))
    assert not fitted.backtest(counts).attrs["in_sample"]
    assert not np.allclose(fitted.predict(counts).point, other.predict(counts).point)
    fitted.save(tmp_path / "model")
    pd.testing.assert_frame_equal(
        Forecaster.load(tmp_path / "model").predict(counts).point, fitted.predict(counts).point
    )


def test_refits_in_a_backtest_see_only_earlier_readings(fitted, counts):
    changed = counts.copy()
    changed.iloc[-48:] *= 1.3
    keywords = {"since": counts.index[-144], "stride": "1D", "by": "date"}
    plain, refitted = fitted.backtest(counts, **keywords), fitted.backtest(counts, refit="3D", **keywords)
    pd.testing.assert_frame_equal(refitted.iloc[:3], plain.iloc[:3])
    assert refitted["MAE"].iloc[3] != plain["MAE"].iloc[3] and not refitted.attrs["in_sample"]
    pd.testing.assert_frame_equal(fitted.backtest(changed, refit="3D", **keywords).iloc[:4], refitted.iloc[:4])


def test_model_that_loses_on_validation_data_is_replaced_by_the_baseline(counts, tmp_path):
    Forecaster("STID", 24, False, num_steps=1, validations=1).fit(counts).save(tmp_path / "model")
    forecast = Forecaster.load(tmp_path / "model", verbose=False).predict(counts)
    expected = Forecaster("WeeklyProfile", 24, False).fit(counts).predict(counts)
    assert "WeeklyProfile forecasts instead of STID" in forecast.notes[0]
    pd.testing.assert_frame_equal(forecast.to_frame([0.05]), expected.to_frame([0.05]), atol=1e-3)


def test_thirty_days_forecast_a_week(counts):
    history, week = counts.iloc[: 30 * 24], counts.iloc[30 * 24 : 37 * 24]
    forecast = (
        Forecaster(horizon="7D", verbose=False, num_steps=2, batch_size=4, validations=1).fit(history).predict(history)
    )
    assert (forecast.point - week).abs().mean(axis=None) < 0.15 * week.mean(axis=None)


def test_update_command_accepts_new_sensors(counts, run_cli):
    Forecaster(verbose=False, num_steps=4, batch_size=8, validations=1).fit(counts[["a", "b"]]).save("old.safetensors")
    counts.to_csv("counts.csv")
    assert run_cli("update", "old.safetensors", "--input=counts.csv", "--output=new.safetensors")[0] == 0
    assert Forecaster.load("new.safetensors").model.metadata.sensors == ["a", "b", "c"]


def test_totals_sum_the_forecast_and_the_readings_of_a_period_in_progress(pretrained, counts):
    history = counts.iloc[:-14]
    forecast = pretrained.predict(history, horizon=48)
    totals = forecast.aggregate("1D", {"ab": ["a", "b"], "c": ["c"]})
    expected = pd.concat([history.iloc[-10:], forecast.point]).resample("1D").sum().iloc[:2]
    np.testing.assert_allclose(totals.point, np.c_[expected["a"] + expected["b"], expected["c"]], rtol=1e-5)
    assert list(totals.times) == list(expected.index) and "10 readings" in totals.notes[-1]
    with pytest.raises(UserError, match="longer horizon"):
        forecast.aggregate("30D")
    with pytest.raises(UserError, match="sensor 'x'"):
        forecast.aggregate(groups={"all": ["x"]})


def test_daily_totals_follow_the_local_clock(pretrained):
    history = make_counts(40, start="2024-02-21", tz="Europe/Paris")[:"2024-03-30"]
    forecast = pretrained.predict(history, horizon=47)
    np.testing.assert_allclose(forecast.aggregate("1D").point, forecast.point.resample("1D").sum(), rtol=1e-5)


@pytest.mark.parametrize("is_noisy", [False, True])
def test_intervals_of_totals_cover_whether_or_not_errors_are_correlated(is_noisy):
    frame = make_noisy_days(110) if is_noisy else make_counts(110, levels=(4000, 1500, 9000))
    forecaster, hits = Forecaster("WeeklyProfile", 24, False).fit(frame.iloc[: 70 * 24]), []
    for origin in range(70 * 24, len(frame), 24):
        totals, truth = forecaster.predict(frame.iloc[:origin]).aggregate("1D"), frame.iloc[origin : origin + 24].sum()
        hits.append((totals.quantile(0.05).iloc[0] <= truth) & (truth <= totals.quantile(0.95).iloc[0]))
    assert 0.8 < np.mean(hits) < 0.97


def test_total_option_writes_the_sums(pretrained, counts, run_cli):
    counts.to_csv("counts.csv")
    assert run_cli("predict", "--input=counts.csv", "--output=out.csv", "--total=1D", "--group=ab=a,b")[0] == 0
    expected = pretrained.predict(counts).aggregate("1D", {"ab": ["a", "b"]}).to_frame([0.05, 0.95])
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-5)


def test_intervals_recover_after_a_level_shift(counts):
    doubled = pd.concat([counts.iloc[:-168], 2 * counts.iloc[-168:]])
    coverages = [
        Forecaster.from_pretrained(24, False, adapt_intervals=adapts)
        .backtest(doubled, since=counts.index[-168], stride=6)
        .loc["overall", "coverage_90"]
        for adapts in (False, True)
    ]
    assert coverages[1] > max(0.8, coverages[0])
