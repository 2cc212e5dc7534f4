"""AnalogNet with its shipped weights. All data here is synthetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_counts import make_counts

from basicts_ext import Forecaster, UserError, registry
from basicts_ext.data.read import read
from basicts_ext.data.storage import store
from basicts_ext.inference.inputs import bind_model, clean_inputs
from basicts_ext.models.analog import neighbours
from basicts_ext.models.analog.bank import FIXED_DAYS, SeriesBank
from basicts_ext.runs import model_file
from basicts_ext.training.checkpoints import CheckpointStore


@pytest.fixture(scope="module")
def counts():
    return make_counts()


@pytest.fixture(scope="module")
def pretrained():
    return Forecaster.from_pretrained(verbose=False)


def fit(frame, options=None, **changes):
    changes = {"horizon": 24, "num_steps": 4, "batch_size": 16, "validations": 1, "fallback": False} | changes
    return Forecaster(verbose=False, **changes).fit(frame, **options or {})


def get_table(forecaster, frame, **options):
    return forecaster.predict(frame, **options).to_frame([0.05, 0.95]).set_index(["time", "sensor"])


def test_shipped_weights_are_small_and_name_their_data(pretrained):
    assert registry.PRETRAINED_MODEL_PATH.stat().st_size < 5e6
    names = pretrained.model.metadata.pretrained_on
    assert len(names) == 17 and not any(
        word in name for name in names for word in ("08", "METR", "Bike1", "melb", "wash")
    )


@pytest.mark.parametrize(
    ("freq", "days", "horizon"), [("1min", 9, 30), ("5min", 15, 12), ("1h", 4, 24), ("1h", 42, 168), ("1D", 200, 7)]
)
def test_forecast_without_training_beats_the_last_period(pretrained, freq, days, horizon):
    frame = make_counts(days, freq="1h").resample(freq).sum() if freq == "1D" else make_counts(days, freq=freq)
    # The history ends before a peak where the data allows it.
    end = len(frame) - max(horizon, 0 if freq == "1D" else pd.Timedelta("17h") // pd.Timedelta(freq))
    history, targets = frame.iloc[:end], frame.iloc[end : end + horizon]
    forecast = pretrained.predict(history, horizon=horizon)
    assert forecast.point.index.equals(targets.index)
    assert (forecast.point - targets).abs().mean(axis=None) < 0.7 * (history.iloc[-1] - targets).abs().mean(axis=None)
    assert ((forecast.quantile(0.05) <= targets) & (targets <= forecast.quantile(0.95))).mean(axis=None) > 0.7


@settings(max_examples=12)
@given(st.integers(30, 380), st.sampled_from([("1h", 5), ("1h", 168), ("1D", 7), ("1D", 48), ("6h", 28)]))
def test_nothing_from_the_origin_on_reaches_a_forecast(pretrained, origin, task):
    frame = make_counts(25)
    frame = frame.set_axis(pd.date_range("2024-03-20", periods=len(frame), freq=task[0], tz="Europe/Paris"))
    frame.iloc[origin - 2 : origin + 3, 0] *= 30  # a level shift, which only later rows tell from a spike
    altered = frame.copy()
    altered.iloc[origin:] = np.random.default_rng(0).uniform(-50, 5000, altered.iloc[origin:].shape)
    quantiles, origins = [], torch.tensor([origin])
    for data in (frame, altered):
        model, series = bind_model(pretrained.model, read(data), task[1])
        windows = model.build_windows(model.scale_series(clean_inputs(series, origin)), origins)
        quantiles.append(model.predict(windows.get_batch(origins)).quantiles)
    assert torch.equal(*quantiles)


def test_sensor_order_and_units_change_only_order_and_units(pretrained, counts):
    counts = counts.mask(np.random.default_rng(0).random(counts.shape) < 0.1).assign(sparse=counts["c"] // 50, idle=0.0)
    expected = get_table(pretrained, counts)
    reordered = get_table(pretrained, counts.iloc[:, ::-1]).loc[expected.index]
    pd.testing.assert_frame_equal(reordered, expected, rtol=1e-4, atol=1e-3)
    pd.testing.assert_frame_equal(get_table(pretrained, 100 * counts), 100 * expected, rtol=1e-3, atol=0.1)
    assert not expected.xs("idle", level="sensor").any(axis=None)


def test_analogs_are_the_same_local_hours_on_earlier_days():
    times = pd.date_range("2023-02-01", "2024-04-10", freq="1h", tz="Europe/Paris")
    local_hours = (times.tz_localize(None) - pd.Timestamp("2023-01-01")) // pd.Timedelta("1h")
    bank = SeriesBank([read(pd.DataFrame({"a": local_hours}, times))], 48, torch.device("cpu"))
    origin, zero = len(times) - 30, torch.zeros(1, 1, dtype=torch.long)
    analogs = bank.gather_inputs(bank.select(zero, zero, zero + origin, zero)).analogs[0, 0]
    for index, days in enumerate([*FIXED_DAYS, 366]):
        if days not in (7, 8, 9, 10):  # those spans hold the change itself
            assert analogs[index].tolist() == (local_hours[origin] - 24 * days + np.arange(-24, 24)).tolist()
    assert analogs[-1].isnan().all()  # there are no holidays


def test_sparse_neighbour_average_equals_the_dense_one(monkeypatch):
    weights, indices = neighbours.find_neighbours(np.random.default_rng(0).normal(size=(60, 30)).astype("f4"), 1)
    hidden, is_active = torch.randn(3, 30, 8), torch.rand(3, 30, 1) > 0.2
    expected = neighbours.NeighbourAverager.from_neighbours(weights, indices)(hidden, is_active)
    monkeypatch.setattr(neighbours, "_MAX_DENSE_SERIES", 0)
    torch.testing.assert_close(
        neighbours.NeighbourAverager.from_neighbours(weights, indices)(hidden, is_active), expected
    )


def test_holiday_calendar_lowers_the_error_on_a_holiday(pretrained):
    frame = make_counts(60, start="2024-04-01")
    frame.loc["2024-05-27"] = frame.loc["2024-05-19"].to_numpy()  # Memorial Day, with a Sunday's counts
    history, targets = frame.loc[:"2024-05-26"], frame.loc["2024-05-27"]
    without, by_code, by_date = (pretrained.predict(history, holidays=h).point for h in (None, "US-WA", ["2024-05-27"]))
    assert (by_code - targets).abs().mean(axis=None) < 0.6 * (without - targets).abs().mean(axis=None)
    np.testing.assert_allclose(by_code, by_date, rtol=0.1, atol=3)


def test_fitted_model_forecasts_and_learns_unseen_sensors(counts, tmp_path):
    fit(counts[["a", "b"]]).save(tmp_path / "model")
    forecaster = Forecaster.load(tmp_path / "model", verbose=False)
    history, targets = counts.iloc[:-24], counts.iloc[-24:]
    for sensors, expected in ((["d", "b", "a"], ["a", "b", "d"]), (["d", "c"], ["d", "c"])):
        forecast = forecaster.predict(history[sensors])
        assert list(forecast.point) == expected and "not fitted on 'd'" in forecast.notes[0]
        assert (forecast.point["d"] - targets["d"]).abs().mean() < 0.2 * targets["d"].mean()
    assert forecaster.update(history).model.network.adapter.series.shape[0] == 4 + 1
    assert not forecaster.predict(history).notes


@pytest.fixture(scope="module")
def rainy():
    """Rain halves the counts in the same hour, and cannot be foreseen from the past."""
    frame = make_counts(70, levels=(900, 400))
    is_raining = np.random.default_rng(1).random(len(frame)) < 0.3
    return (
        frame.mul(np.where(is_raining, 0.5, 1), axis=0)
        .round()
        .assign(sky=np.where(is_raining, "rain", "dry"), rain=1.5 * is_raining)
    )


def blank_readings(frame, row_count):
    return frame.assign(a=frame["a"].iloc[:-row_count], b=frame["b"].iloc[:-row_count])


@pytest.mark.parametrize("name", ["rain", "sky"])
def test_future_covariate_lowers_the_error_and_may_be_absent(name, rainy, tmp_path):
    frame = rainy[["a", "b", name]].iloc[:-48]
    fit(frame.iloc[:-24], {"covariates": [name]}, num_steps=70, lr=0.006).save(tmp_path / "model")
    forecaster = Forecaster.load(tmp_path / "model", verbose=False)
    informed, uninformed = (forecaster.predict(data) for data in (blank_readings(frame, 24), frame.iloc[:-24]))
    errors = [(each.point - frame[["a", "b"]].iloc[-24:]).abs().mean(axis=None) for each in (informed, uninformed)]
    assert errors[0] < 0.6 * errors[1]
    assert not informed.notes and f"'{name}' is known for 0 of the 24" in uninformed.notes[0]
    assert "is absent" in forecaster.predict(frame[["a", "b"]]).notes[0]


def test_past_covariate_is_not_read_from_the_origin_on(rainy):
    long = rainy[["a", "b"]].rename_axis("time").melt(var_name="sensor", ignore_index=False).reset_index()
    long["occupancy"] = long["value"] / 10 + 1
    forecaster = fit(long, {"past_covariates": ["occupancy"]}, num_steps=10, lr=0.02, muon_lr=0)
    forecaster.model.network.covariate_effects.output.weight.detach().normal_()
    is_future = long["time"] > rainy.index[-25]
    long.loc[is_future, "value"] = np.nan
    expected = forecaster.predict(long).point
    pd.testing.assert_frame_equal(
        forecaster.predict(long.assign(occupancy=long["occupancy"].mask(is_future, 99))).point, expected
    )
    assert not forecaster.predict(long.assign(occupancy=long["occupancy"].where(is_future, 99))).point.equals(expected)


def test_models_refuse_what_they_cannot_use(pretrained, rainy, counts):
    frame = rainy[["a", "b", "rain"]]
    with pytest.raises(UserError, match="not fitted with the covariates 'rain'"):
        pretrained.predict(frame, covariates=["rain"])
    with pytest.raises(UserError, match="STID cannot use the covariates 'rain'"):
        Forecaster("STID").fit(frame, covariates=["rain"])
    naive = Forecaster("LastValue", verbose=False).fit(counts)
    with pytest.raises(UserError, match="cannot use holidays"):
        naive.predict(counts, holidays="DE")
    with pytest.raises(UserError, match="trained for horizon=12"):
        naive.predict(counts, horizon="1D")
    with pytest.raises(UserError, match="up to 168 steps"):
        pretrained.predict(counts, horizon="8D")


def test_fitting_starts_from_the_shipped_weights_and_never_ends_worse(pretrained, counts):
    shipped = pretrained.model.network.network.state_dict()
    ruined, from_scratch = fit(counts, lr=1.0, muon_lr=1.0).model, fit(counts, pretrained=False).model
    torch.testing.assert_close(ruined.network.network.state_dict(), shipped, rtol=0, atol=0)
    assert not torch.allclose(from_scratch.network.network.project.weight, shipped["project.weight"], atol=0.01)
    assert (len(ruined.metadata.pretrained_on), from_scratch.metadata.pretrained_on) == (17, None)


def test_predict_command_needs_no_model(run_cli, counts, pretrained):
    counts.to_csv("counts.csv", index_label="time")
    arguments = "predict --input counts.csv --output forecast.csv --horizon 2D --holidays DE-NW"
    assert run_cli(*arguments.split())[0] == 0
    expected = pretrained.predict(counts, horizon=48, holidays="DE-NW").to_frame([0.05, 0.95])
    np.testing.assert_allclose(pd.read_csv("forecast.csv").iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-5)


class Interrupted(BaseException):
    pass


def test_pretraining_resumes_and_its_weights_start_a_run(run_cli, monkeypatch, tmp_path):
    for name, freq in (("Hourly", "1h"), ("Fine", "5min")):
        store.save_dataset(read(make_counts(21, freq=freq, levels=(400, 150, 60, 900) * 2), name=name), tmp_path)
    shape = ["--set=width=32", "--set=inner_width=32", "--set=layers=1", "--data=."]
    arguments = [
        "pretrain",
        "--datasets=Hourly,Fine",
        "--set=num_steps=6",
        "--set=validations=1",
        "--set=batch_size=2",
        "--set=save_seconds=0",
        *shape,
    ]
    assert run_cli(*arguments, "--out=whole")[0] == 0
    save = CheckpointStore.save

    def save_and_stop(self, state, step):
        save(self, state, step)
        if step == 3:
            raise Interrupted

    monkeypatch.setattr(CheckpointStore, "save", save_and_stop)
    with pytest.raises(Interrupted):
        run_cli(*arguments, "--out=resumed")
    assert "Resuming" in run_cli(*arguments, "--out=resumed")[2]
    weights = [model_file.load_model(Path(name)).network.state_dict() for name in ("whole", "resumed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    arguments = (
        "run",
        "--model=AnalogNet",
        "--dataset=Hourly",
        "--set=pretrained=whole",
        "--set=fine_tune=false",
        "--json",
    )
    assert json.loads(run_cli(*arguments, *shape, "--out=run")[1])["pretrained_on"] == ["Hourly", "Fine"]
    assert "[pre-trained]" in run_cli("leaderboard", "run")[1]
    assert "have width=32, not" in run_cli(*arguments, "--data=.")[2]
