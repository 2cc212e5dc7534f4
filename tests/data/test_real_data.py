"""Tests on published data files. They are skipped if the files are not available."""

import numpy as np
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.storage.summary import describe_dataset


@pytest.mark.parametrize(
    ("file", "column", "expected"),
    [
        ("muenster_bikes_2023-03.csv", (), (3, 15, "2023-03-01T00:00:00", "2023-03-30T23:45:00", 386990)),
        ("montreal_bikes_2012.csv", (), (9, 1440, "2012-01-01T00:00:00", "2012-11-05T00:00:00", 4805856)),
        (
            "paris_comptages_routiers.csv",
            "Débit horaire",
            (1, 60, "2023-10-01T03:00:00+00:00", "2024-11-09T23:00:00+00:00", 2124986),
        ),
        (
            "pems_vds1202078_flow.xlsx",
            "Flow (Veh/5 Minutes)",
            (1, 5, "2022-01-01T00:00:00", "2022-01-07T23:55:00", 621295),
        ),
    ],
)
def test_agency_exports_have_expected_statistics(file, column, expected, real_data_directory):
    summary = describe_dataset(
        read(real_data_directory / "exports" / file, options=ReadOptions(value_column=column, clean=False))
    )
    assert tuple(summary[key] for key in ("sensors", "step_minutes", "start", "end", "sum")) == expected


def test_pems08_is_identified_by_its_digest(real_data_directory):
    array = np.load(real_data_directory / "PEMS08/PEMS08.npz")["data"].astype(float)
    series = read(array, real_data_directory / "PEMS08/PEMS08.csv", name="PEMS08")
    assert series.is_benchmark and series.bounds == (10713, 14284)
    array[5, 5] += 1
    assert not read(array, name="PEMS08").is_benchmark


@pytest.mark.parametrize(
    ("graph", "sensor_count"),
    [("graphs/PEMS03.csv", 358), ("graphs/PEMS04.csv", 307), ("graphs/PEMS07.csv", 883), ("libcity/PeMS04.rel", 307)],
)
def test_every_listed_edge_is_kept(graph, sensor_count, real_data_directory):
    rows = [line.split(",")[-3:-1] for line in (real_data_directory / graph).read_text().split()[1:]]
    series = read(np.ones((5, sensor_count)), real_data_directory / graph, name="PEMS04")
    edges = {
        (series.sensors[source], series.sensors[target]) for source, target in zip(*series.graph.nonzero(), strict=True)
    }
    assert edges == {(source, target) for source, target in rows if source != target}


@pytest.mark.parametrize(
    ("name", "file", "graph", "end"),
    [
        ("METR-LA", "speed_29_sensors.npz", "adj_mx_METR-LA.pkl", "2012-06-27T23:55:00"),
        ("METR-LA", "speed_29_sensors.npz", "locations_METR-LA.csv", "2012-06-27T23:55:00"),
        ("PEMS-BAY", "speed_67_sensors.npz", "distances_bay_2017.csv", "2017-06-30T23:55:00"),
    ],
)
def test_sensor_subset_accepts_the_full_graph(name, file, graph, end, real_data_directory):
    summary = describe_dataset(
        read(real_data_directory / f"{name}-part" / file, real_data_directory / "graphs" / graph, name=name)
    )
    assert summary["end"] == end and summary["edges"] > summary["sensors"] and not summary["is_benchmark"]


def test_t_drive_sample_is_read_as_a_grid(real_data_directory):
    series = read(real_data_directory / "libcity/T_DRIVE_SMALL.zip", name="T-Drive")
    assert (series.values.shape, series.grid, series.is_benchmark) == ((168, 1024, 2), (32, 32), False)
    assert not np.isnan(series.values).any()
