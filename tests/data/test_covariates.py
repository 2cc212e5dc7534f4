"""Covariates through reading, resampling and storage."""

import json

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.storage import store
from basicts_ext.errors import UserError

OPTIONS = {"covariates": ("sky", "open"), "past_covariates": "degrees"}


@pytest.fixture
def weather(wide_frame):
    columns = {"sky": ["sun", "fog", "fog", None] * 18, "open": np.arange(72) % 3 > 0, "degrees": np.arange(72) / 2 - 1}
    return pd.DataFrame(columns, wide_frame.index)


def get_covariates(series):
    """Returns each covariate as a frame, with categories in place of their indices."""
    return {
        each.name: pd.DataFrame(each.values).replace(dict(enumerate(each.categories or ())))
        for each in series.covariates
    }


def assert_shared_covariates(series, expected):
    covariates = get_covariates(series)
    assert covariates.keys() == set(expected.columns)
    for name, values in covariates.items():
        assert (
            values.astype(object).fillna(-9).to_numpy().tolist()
            == expected[[name]].astype(object).fillna(-9).to_numpy().tolist()
        )


def test_shared_covariates_are_read_from_any_form(wide_frame, long_frame, weather, read_csv, assert_series_matches):
    wide, long = wide_frame.join(weather), long_frame.join(weather, on="time").sample(frac=1, random_state=0)
    for series in (
        *(read(frame, options=ReadOptions(**OPTIONS, missing_value="-1", null="nan")) for frame in (wide, long)),
        read_csv(wide.to_csv(sep=";", decimal=","), **OPTIONS),
        read_csv(pd.concat([long, long[:9]]), **OPTIONS),
    ):
        assert_series_matches(series, wide_frame)
        assert_shared_covariates(series, weather)
        assert [each.is_future for each in series.covariates] == [True, True, False]
        assert all(each.values.dtype == np.float32 for each in series.covariates)


def test_covariate_by_sensor_follows_the_sensor_order(long_frame, wide_frame, write_file):
    table = long_frame.assign(price=long_frame.flow + 1)[::-1]
    paths = [
        write_file(rows.drop(columns="sensor").to_csv(index=False), f"{name}.csv")
        for name, rows in table.groupby("sensor")
    ]
    for source in (table, paths):
        series = read(source, options=ReadOptions(covariates="price"))
        np.testing.assert_allclose(series.covariates[0].values, wide_frame + 1, rtol=1e-6)


def test_categorical_dtype_and_none_are_categories(wide_frame, read_csv):
    frame = wide_frame.assign(level=pd.Categorical([3, 5] * 36), event="None")
    series = read(frame, options=ReadOptions(covariates=("level", "event")))
    assert [each.categories for each in series.covariates] == [("3", "5"), ("None",)]


def test_resampling_takes_the_mean_or_the_most_frequent(wide_frame, weather, assert_series_matches):
    series = read(wide_frame.round().join(weather), options=ReadOptions(**OPTIONS, freq="4h", aggregate="sum"))
    assert_series_matches(series, wide_frame.round().resample("4h").sum())
    assert_shared_covariates(series, weather[["open", "degrees"]].resample("4h").mean().assign(sky="fog"))


@pytest.mark.parametrize(("rule", "expected"), [(None, 2), ("last", 3), ("sum", 2)])
def test_duplicate_covariates_are_merged(rule, expected, read_csv):
    series = read_csv(
        "time,a,x\n2024-01-01,1,1\n2024-01-01,1,3\n2024-01-02,1,-999\n",
        covariates="x",
        duplicates=rule,
        missing_value="-999",
    )
    np.testing.assert_array_equal(series.covariates[0].values.ravel(), [expected, np.nan])


def test_future_rows_are_kept_outside_the_split(wide_frame, weather):
    series = read(wide_frame[:60].join(weather, how="right"), options=ReadOptions(**OPTIONS))
    assert np.isnan(series.values[60:]).all() and series.bounds == (36, 48)
    assert_shared_covariates(series, weather)


def test_categories_are_merged_between_files(wide_frame, weather, write_file):
    weather["sky"] = ["sun"] * 30 + [None] * 12 + ["fog"] * 30
    frame = wide_frame.join(weather)
    paths = [write_file(frame[row : row + 12].to_csv(), f"{row}.csv") for row in range(0, 72, 12)]
    assert_shared_covariates(read(paths, options=ReadOptions(**OPTIONS)), weather)
    with pytest.raises(UserError, match="No file has the column 'mist'"):
        read(paths, options=ReadOptions(covariates=("mist", *weather)))


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_separate_file_of_covariates_is_joined(zone, long_frame, weather, write_file):
    readings = write_file(long_frame[long_frame.time < "2024-01-13"].to_csv(index=False))
    options = ReadOptions(**OPTIONS, value_column="flow", sensor_column="sensor", timezone=zone)
    assert_shared_covariates(read([readings, write_file(weather.to_csv(), "w.csv")], options=options), weather)
    daily = write_file("day,rain\n2024-01-10,9\n2024-01-11,1\n2024-01-12,2\n2024-01-13,3\n", "w.csv")
    series = read([daily, readings], options=ReadOptions(past_covariates="rain", timezone=zone))
    assert series.values.shape == (48, 3, 1) and series.covariates[0].values.ravel().tolist() == [1] * 24 + [2] * 24


def test_libcity_covariate_follows_the_grid(write_file):
    rows = [f"2024-01-0{day}T00:00:00Z,{cell},{cell},5,{cell + 1}\n" for day in (1, 2) for cell in (1, 0)]
    path = write_file("time,row_id,column_id,flow,docks\n" + "".join(rows), "a.grid")
    series = read(path, options=ReadOptions(covariates="docks"))
    assert series.channels == ("flow",)
    np.testing.assert_array_equal(series.covariates[0].values[0], [1, np.nan, np.nan, 2])


def test_only_an_explicit_covariate_must_exist(wide_frame, weather, assert_series_matches):
    options = read(wide_frame.join(weather), options=ReadOptions(**OPTIONS)).options
    assert read(wide_frame, options=options).covariates == ()
    series = read(wide_frame.join(weather[["degrees"]]), options=options.merge(ReadOptions(covariates="degrees")))
    assert_series_matches(series, wide_frame)
    assert [(each.name, each.is_future) for each in series.covariates] == [("degrees", True)]
    with pytest.raises(UserError, match="Did you mean 'degrees'"):
        read(wide_frame.join(weather), options=ReadOptions(covariates="degree"))


def test_covariates_are_stored_and_shown(wide_frame, weather, run_cli, write_file, tmp_path):
    path, root = write_file(wide_frame.join(weather).to_csv()), tmp_path / "datasets"
    flags = [
        "--covariate",
        "sky",
        "--covariate",
        "open",
        "--past-covariate",
        "degrees",
        "--holidays",
        "DE",
        "--no-clean",
    ]
    status, stdout, _ = run_cli("import", path, "--name", "City", *flags)
    assert status == 0 and "'sky': past and future, shared, 2 categories, 25.00% missing" in stdout and "'DE'" in stdout
    stored = store.load_dataset("City", root)
    assert_shared_covariates(stored, weather)
    assert stored.fingerprint == read(path, options=ReadOptions(**OPTIONS, holidays="DE")).fingerprint
    assert not stored.options.clean
    summary = json.loads(run_cli("show", "City", "--json")[1])
    assert (summary["min"], summary["max"]) == (wide_frame.min(axis=None), wide_frame.max(axis=None))
    assert summary["holidays"] == ["DE"] and len(summary["covariates"]) == 3
    assert '"format_version": 2' in (root / "City/meta.json").read_text()
    run_cli("import", write_file(wide_frame.to_csv()), "--name", "City", "--overwrite")
    assert '"format_version": 1' in (root / "City/meta.json").read_text()
    assert not (root / "City/covariates.npz").exists()
