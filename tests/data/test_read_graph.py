import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.errors import UserError

IDS = ["007", "Côte", "North"]
WEIGHTS = np.array([[0, 0.5, 0], [0, 0, 0.25], [1, 0, 0]])
EDGES = [("007", "Côte", 0.5), ("Côte", "North", 0.25), ("North", "007", 1.0)]
TIME_OPTIONS = ReadOptions(start="2024-01-01", freq="1h")


@pytest.mark.parametrize(
    "text",
    [
        "from,to,weight\n007,Côte,0.5\nCôte,North,0.25\nNorth,007,1\nNorth,North,1\n",
        "Roads\n\nweight;target;source\n0,5;Côte;007\n0,25;North;Côte\n \n1;007;North\n",
        "from,to,weight\n0,1,0.5\n1,2,0.25\n2,0,1\n",
        "0,0.5,0\n0,0,0.25\n1,0,0\n",
        "007,Côte,North\n0,0.5,0\n0,0,0.25\n1,0,0\n",
        "0 0.5 0\n0 0 0.25\n1 0 0\n",
        ",North,007,Côte\nCôte,0.25,0,0\n007,0,1,0.5\nNorth,0,1,0\n",
    ],
)
def test_weights_are_read_from_text(text, wide_frame, write_file):
    np.testing.assert_array_equal(read(wide_frame, write_file(text, "graph.csv")).graph.toarray(), WEIGHTS)


def test_weights_are_read_from_objects_and_binary_files(wide_frame, tmp_path):
    edges = pd.DataFrame(EDGES, columns=["source", "target", "weight"])
    order = [2, 0, 1]
    matrix = pd.DataFrame(WEIGHTS, IDS, IDS).iloc[order, order]
    np.save(tmp_path / "a.npy", WEIGHTS)
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_array(WEIGHTS))
    edges.to_parquet(tmp_path / "a.parquet")
    edges.to_excel(tmp_path / "a.xlsx", index=False)
    for protocol in (0, 2, 5):
        content = [list(matrix), {}, matrix.to_numpy()]
        (tmp_path / f"{protocol}.pkl").write_bytes(pickle.dumps(content, protocol))
    for graph in (WEIGHTS, WEIGHTS.tolist(), sparse.coo_matrix(WEIGHTS), edges, matrix, *tmp_path.iterdir()):
        np.testing.assert_array_equal(read(wide_frame, graph).graph.toarray(), WEIGHTS, err_msg=str(graph))
    np.testing.assert_array_equal(read(wide_frame, [edge[:2] for edge in EDGES]).graph.toarray(), WEIGHTS > 0)


def test_distances_become_positive_decreasing_weights(wide_frame, write_file):
    path = write_file("007,Côte,0\nCôte,North,100\nNorth,007,90000\nCôte,007,101\n", "g.csv")
    graph = read(wide_frame, path).graph.toarray()
    assert graph[0, 1] > graph[1, 2] > graph[1, 0] > graph[2, 0] > 0 and np.count_nonzero(graph) == 4


def test_ambiguous_values_require_graph_values_option(wide_frame):
    for graph in (EDGES, WEIGHTS * 800):
        with pytest.raises(UserError, match="graph_values="):
            read(wide_frame, graph)
    np.testing.assert_array_equal(read(wide_frame, EDGES, ReadOptions(graph_values="weight")).graph.toarray(), WEIGHTS)


def test_coordinates_connect_nearest_neighbours(write_file):
    ids = [f"s{index}" for index in range(20)]
    frame = pd.DataFrame(1.0, pd.date_range("2024", periods=3), ids)
    coordinates = pd.DataFrame({"lon": 7 + np.arange(20) / 100, "lat": 52.5, "sensor": ids})[::-1]
    for source in (
        coordinates,
        write_file(coordinates[["sensor", "lat", "lon"]].to_csv(index=False, header=False), "g.csv"),
    ):
        graph = read(frame, source).graph.toarray()
        assert np.flatnonzero(graph[0]).tolist() == list(range(1, 9)) and (np.diff(graph[0, 1:9]) < 0).all()


def test_sibling_id_file_names_array_sensors(write_file):
    write_file("31\n17\n25", "roads.txt")
    series = read(np.ones((5, 3)), write_file("from,to,distance\r\r\n25,31,0.8\r\r\n", "roads.csv"), TIME_OPTIONS)
    assert series.sensors == ("31", "17", "25") and np.argwhere(series.graph.toarray()).tolist() == [[2, 0]]


def test_nodes_without_readings_are_dropped(wide_frame):
    series = read(wide_frame, [("007", "Côte"), ("North", "Far")])
    assert series.graph.nnz == 1 and any("'Far'" in note for note in series.notes)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([("007", "Côte"), ("Côte", "Nort")], "'Nort'.*'North'"),
        ([("007", "Côte"), ("North", "CÔTE")], "'CÔTE'"),
        ([(0, 1), (1, 3)], "'3'"),
        (np.ones((4, 4)), "4 x 4 matrix.*3 sensors"),
        (np.ones((5, 4)), "not square"),
        (-WEIGHTS, "negative"),
        (WEIGHTS * np.nan, "finite"),
        ({"007": "North"}, "not a graph"),
        ([], "connects none"),
    ],
)
def test_invalid_graph_is_rejected(graph, message, wide_frame):
    with pytest.raises(UserError, match=message):
        read(wide_frame, graph)


def test_pickle_cannot_execute_code(wide_frame, tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    (tmp_path / "g.pkl").write_bytes(pickle.dumps(MakesDirectory()))
    with pytest.raises(UserError, match="only arrays and built-in types"):
        read(wide_frame, tmp_path / "g.pkl")
    assert not (tmp_path / "ran").exists()
