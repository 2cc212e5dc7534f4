"""Arrays, grids and LibCity files."""

import itertools
import json
import zipfile
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.errors import UserError

TIME_OPTIONS = ReadOptions(start="2024-01-01", freq="30min")


@pytest.mark.parametrize(
    ("shape", "expected"), [((9,), (9, 1, 1)), ((9, 4), (9, 4, 1)), ((9, 4, 3), (9, 4, 3)), ((9, 2, 3, 2), (9, 6, 2))]
)
def test_array_is_reshaped_to_time_sensor_channel(shape, expected, tmp_path):
    array = np.arange(np.prod(shape)).reshape(shape)
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "a.npz", flow=array)
    if find_spec("h5py"):  # it has no build for Python 3.15
        with import_module("h5py").File(tmp_path / "a.h5", "w") as file:
            file["city/flow"] = array
    for source in (array, *tmp_path.iterdir()):
        series = read(source, options=TIME_OPTIONS)
        np.testing.assert_array_equal(series.values, array.reshape(expected))
        assert not series.named and series.values.dtype == np.float32


def test_grid_gets_neighbour_graph_and_default_split():
    series = read(np.zeros((100, 3, 4, 2)), options=TIME_OPTIONS)
    cells = list(itertools.product(range(3), range(4)))
    expected_adjacency = [
        [max(abs(row - other_row), abs(column - other_column)) == 1 for other_row, other_column in cells]
        for row, column in cells
    ]
    np.testing.assert_array_equal(series.graph.toarray(), expected_adjacency)
    assert (series.grid, series.bounds, series.zero_is_missing) == ((3, 4), (70, 80), False)


def test_benchmark_name_supplies_default_options():
    array = np.arange(600, dtype=np.float32).reshape(100, 2, 3)
    series = read(array, name="PEMS04")
    np.testing.assert_array_equal(series.values.ravel(), [np.nan, *range(3, 600, 3)])
    assert (str(series.timeline.start), series.bounds, series.channels) == ("2018-01-01 00:00:00", (60, 80), ("flow",))
    assert not series.is_benchmark and array[0, 0, 0] == 0
    reread = read(array, options=series.options.merge(ReadOptions(start="2019-01-01")))
    np.testing.assert_array_equal(reread.values, series.values)
    frame = pd.DataFrame(array[..., 0], pd.date_range("2019", periods=100, freq="5min"), ["0", "1"])
    np.testing.assert_array_equal(read(frame, options=series.options).values, series.values)


def test_pems_bay_keeps_its_rows_across_the_skipped_hour():
    times = pd.date_range("2017-01-01", periods=20300, freq="5min", tz="America/Los_Angeles").tz_localize(None)
    frame = pd.DataFrame({"400001": np.arange(1.0, 20301)}, times)
    for source in (frame, frame.to_numpy()):
        series = read(source, name="PEMS-BAY")
        np.testing.assert_array_equal(series.values[..., 0], frame)
        assert (series.timeline.get_times(np.arange(20300)) == times).all()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((0, 3)), "not empty"),
        (np.zeros((4, 1, 1, 1, 1)), "shape"),
        (np.zeros((4, 2, 16, 8)), "channels seem to come first"),
        (np.array(["a", "b"]), "not real numbers"),
        (np.full(4, np.nan), "missing"),
        (np.broadcast_to(np.float32(1), (10**6, 10**4)), "limit"),
    ],
)
def test_invalid_array_is_rejected(array, message):
    with pytest.raises(UserError, match=message):
        read(array, options=TIME_OPTIONS)


def test_array_requires_start_and_freq():
    with pytest.raises(UserError, match=r"start=.*freq="):
        read(np.ones((5, 2)))


def test_npz_requires_key_and_rejects_pickles(tmp_path):
    np.savez(tmp_path / "a.npz", flow=np.ones((5, 2)), speed=np.zeros((5, 2)), sensor_id=[71, 5])
    with pytest.raises(UserError, match="key="):
        read(tmp_path / "a.npz", options=TIME_OPTIONS)
    series = read(tmp_path / "a.npz", options=TIME_OPTIONS.merge(ReadOptions(key="speed")))
    assert series.sensors == ("71", "5") and not series.values.any()
    np.savez(tmp_path / "b.npz", data=np.array([{}], dtype=object))
    with pytest.raises(UserError, match="pickle"):
        read(tmp_path / "b.npz", options=TIME_OPTIONS)


def test_libcity_grid_file_is_read(write_file):
    array = np.arange(4 * 2 * 11 * 2).reshape(4, 2, 11, 2)
    rows = [
        f"0,state,2020-01-01T0{hour}:00:00Z,{row},{column},"
        f"{array[hour, row, column, 0]},{array[hour, row, column, 1]}\n"
        for column, row, hour in np.ndindex(11, 2, 4)
    ]
    series = read(write_file("dyna_id,type,time,row_id,column_id,inflow,outflow\n" + "".join(rows), "city.grid"))
    np.testing.assert_array_equal(series.values, array.reshape(4, 22, 2))
    assert (series.grid, series.channels) == ((2, 11), ("inflow", "outflow"))
    assert series.timeline.start == pd.Timestamp("2020-01-01")


@pytest.mark.parametrize("source_kind", ["zip", "directory", "file"])
def test_libcity_dyna_file_is_read_with_companion_files(source_kind, tmp_path, write_file):
    rows = [
        f"0,state,2020-01-01T0{hour}:00:00Z,{sensor},{sensor + hour},9\n"
        for sensor in (10, 20, 30)
        for hour in range(3)
    ]
    texts = {
        "city.dyna": "dyna_id,type,time,entity_id,traffic_flow,other\n" + "".join(rows),
        "city.geo": "geo_id,type,coordinates\n30,Point,[]\n10,Point,[]\n20,Point,[]\n",
        "city.rel": "rel_id,type,origin_id,destination_id,cost\n0,geo,10,30,250.0\n",
        "config.json": json.dumps({"info": {"data_col": ["traffic_flow"]}}),
    }
    if source_kind == "zip":
        with zipfile.ZipFile(tmp_path / "city.zip", "w") as archive:
            for name, text in texts.items():
                archive.writestr(f"city/{name}", text)
    else:
        for name, text in texts.items():
            write_file(text, name)
    series = read(tmp_path / {"zip": "city.zip", "directory": "", "file": "city.dyna"}[source_kind])
    assert series.sensors == ("30", "10", "20") and series.values[1].tolist() == [[31], [11], [21]]
    assert np.argwhere(series.graph.toarray()).tolist() == [[1, 0]]
