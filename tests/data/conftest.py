import sys

import numpy as np
import pandas as pd
import pytest

from basicts_ext.cli import main
from basicts_ext.data.read import ReadOptions, read


@pytest.fixture
def wide_frame():
    """72 hourly rows from 11 January. They include the 13th, so the date order is unambiguous."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-01-11", periods=72, freq="1h", name="time")
    columns = {"007": rng.integers(0, 90, 72), "Côte": rng.uniform(0, 2500, 72).round(1)}
    return pd.DataFrame(columns | {"North": rng.integers(0, 3000, 72)}, times)


@pytest.fixture
def long_frame(wide_frame):
    return wide_frame.reset_index().melt("time", var_name="sensor", value_name="flow")


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="readings.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.fixture
def read_csv(write_file):
    """Writes text, or a frame without its index, to a CSV file, and reads it with the given options."""

    def read_csv(content, **options):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        return read(write_file(text), options=ReadOptions(**options))

    return read_csv


@pytest.fixture
def assert_series_matches():
    def assert_matches(series, frame):
        assert series.sensors == tuple(frame.columns)
        assert list(series.timeline.get_times(np.arange(len(series.values)))) == list(frame.index)
        np.testing.assert_array_equal(series.values[..., 0], frame.to_numpy(dtype=np.float32))

    return assert_matches


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Runs `basicts data ...` with `--data tmp_path/datasets`, and returns (status, stdout, stderr)."""

    def run_data_command(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["basicts", "data", *map(str, arguments), "--data", str(tmp_path / "datasets")]
        )
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_data_command
