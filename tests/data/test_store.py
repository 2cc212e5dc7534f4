import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.series import compute_split_bounds
from basicts_ext.data.storage import store
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.errors import UserError

SPLITS = ("train", "val", "test")


@pytest.fixture
def series():
    return simulate_traffic(sensors=5, steps=600)


def test_save_and_load_round_trip(series, wide_frame, tmp_path):
    zoned = read(wide_frame.tz_localize("Europe/Paris").mask(lambda f: f > 2000), [("007", "North")], name="Zoned")
    grid = read(np.zeros((20, 2, 3, 2)), options=ReadOptions(start="2024-01-01", freq="1D"), name="Grid")
    for saved in (series, zoned, grid):
        store.save_dataset(saved, tmp_path)
        loaded = store.load_dataset(saved.name, tmp_path)
        np.testing.assert_array_equal(loaded.values, saved.values)
        for name in vars(saved).keys() - {"values", "graph", "notes"} | {"fingerprint"}:
            assert getattr(loaded, name) == getattr(saved, name), name


def test_basicts_reads_saved_dataset(series, tmp_path, monkeypatch):
    from basicts.data import BasicTSForecastingDataset
    from basicts.utils.serialization import get_regular_settings, load_adj

    monkeypatch.chdir(tmp_path)
    store.save_dataset(series, tmp_path / "datasets")
    window = BasicTSForecastingDataset("Synthetic", 12, 12, "test", use_timestamps=True)[0]
    np.testing.assert_array_equal(window["inputs"], np.nan_to_num(series.values[480:492, :, 0]))
    np.testing.assert_allclose(window["inputs_timestamps"][0], [192 / 288, 1 / 7])
    np.testing.assert_array_equal(load_adj("Synthetic", "original")[1], series.graph.toarray())
    assert get_regular_settings("Synthetic")["null_val"] == 0


def test_split_bounds_match_basicts_rounding():
    for step_count in (*range(10, 400), 17856, 34272, 52116):
        for split, (train_fraction, validation_fraction) in {
            "6:2:2": (0.6, 0.2),
            "7:1:2": (0.7, 0.1),
            ".7:.1:.2": (0.7, 0.1),
        }.items():
            assert compute_split_bounds(step_count, split) == (
                int(step_count * train_fraction),
                int(step_count * train_fraction) + int(step_count * validation_fraction),
            )


def write_basicts_dataset(directory, version, values, calendar):
    """Write a data set directory in the layout of BasicTS `version`."""
    directory.mkdir()
    settings = {"train_val_test_ratio": [0.6, 0.2, 0.2], "null_val": 0.0}
    meta = {"frequency (minutes)": 5, "regular_settings": settings}
    names = ["time of day", "day of week"]
    if version == "1.1":
        for kind, array in (("data", values), ("timestamps", calendar)):
            for split_name, rows in zip(SPLITS, np.split(array, [360, 480]), strict=True):
                np.save(directory / f"{split_name}_{kind}.npy", rows.astype(np.float32))
        (directory / "meta.json").write_text(json.dumps(meta | {"timestamps_description": names}))
    else:
        data = np.concatenate([values[..., None], calendar[:, None].repeat(2, axis=1)], axis=2).astype(np.float32)
        data.tofile(directory / "data.dat")
        meta["regular_settings"] = {key.upper(): value for key, value in settings.items()}
        meta |= {"shape": data.shape, "feature_description": ["traffic flow", *names]}
        (directory / "desc.json").write_text(json.dumps(meta))
    (directory / "adj_mx.pkl").write_bytes(pickle.dumps(np.array([[1.0, 1], [0, 1]])))


@pytest.mark.parametrize("version", ["1.1", "0.5"])
def test_basicts_prepared_directory_is_loaded(version, tmp_path):
    times = pd.date_range("2017-03-11", periods=600, freq="5min", tz="America/Los_Angeles")
    calendar = np.stack([(times.hour * 60 + times.minute) / 1440, times.day_of_week / 7], axis=1)
    values = np.arange(1200.0).reshape(600, 2)
    for name in ("Mine", "PEMS08"):
        write_basicts_dataset(tmp_path / name, version, values, calendar)
    series = store.load_dataset("Mine", tmp_path)
    np.testing.assert_array_equal(series.values.ravel(), [np.nan, *range(1, 1200)])
    np.testing.assert_allclose(series.timeline.get_calendar(np.arange(600)), calendar, atol=1e-6)
    assert series.bounds == (360, 480) and series.graph.toarray().tolist() == [[0, 1], [0, 0]]
    benchmark_named = store.load_dataset("PEMS08", tmp_path)
    assert benchmark_named.timeline.start == pd.Timestamp("2016-07-01") and not benchmark_named.is_benchmark


def test_overwrite_is_required_and_keeps_other_files(series, tmp_path):
    directory = store.save_dataset(series, tmp_path)
    (directory / "notes.txt").write_text("mine")
    other = replace(simulate_traffic(sensors=3, steps=50), graph=None)
    with pytest.raises(UserError, match="--overwrite"):
        store.save_dataset(other, tmp_path)
    store.save_dataset(other, tmp_path, overwrite=True)
    assert store.load_dataset("Synthetic", tmp_path).fingerprint == other.fingerprint
    assert (directory / "notes.txt").read_text() == "mine" and not (directory / "adj_mx.pkl").exists()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "meta.json").write_text("{}")
    with pytest.raises(UserError, match="not a data set"):
        store.save_dataset(replace(other, name="photos"), tmp_path, overwrite=True)


def test_failed_write_keeps_existing_dataset(series, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    store.save_dataset(series, tmp_path)
    monkeypatch.setattr(store.sparse, "save_npz", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        store.save_dataset(simulate_traffic(sensors=3, steps=50), tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["Synthetic"]
    assert store.load_dataset("Synthetic", tmp_path).fingerprint == series.fingerprint


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", "a\\b", ".hidden", "a\n", "x" * 300])
def test_invalid_dataset_name_is_rejected(name, series, tmp_path):
    with pytest.raises(UserError, match="not a valid data set name"):
        store.save_dataset(replace(series, name=name), tmp_path / "root")
    assert not any(tmp_path.iterdir())


def test_damaged_or_newer_format_is_rejected(series, tmp_path):
    directory = store.save_dataset(series, tmp_path)
    (directory / "val_data.npy").write_bytes((directory / "val_data.npy").read_bytes()[:200])
    with pytest.raises(UserError, match="damaged"):
        store.load_dataset("Synthetic", tmp_path)
    meta = (directory / "meta.json").read_text()
    (directory / "meta.json").write_text(meta.replace('"format_version": 1', '"format_version": 3'))
    with pytest.raises(UserError, match="Upgrade"):
        store.load_dataset("Synthetic", tmp_path)


def test_fingerprint_depends_on_content_not_name(series):
    changes = [
        {"values": series.values + 1},
        {"bounds": (300, 480)},
        {"graph": series.graph * 2},
        {"timeline": replace(series.timeline, start="2025-01-01")},
    ]
    assert len({replace(series, **change).fingerprint for change in [{}, *changes]}) == 5
    assert replace(series, name="Other").fingerprint == series.fingerprint
