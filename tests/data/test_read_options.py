"""An option is obeyed or refused, and messages spell it as the caller does."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.read import ReadOptions, read
from basicts_ext.data.read_options import OPTION_NAMES, format_cli_flag
from basicts_ext.errors import UserError

ARRAY_OPTIONS = {"start": "2024-01-01", "freq": "1h"}


@pytest.mark.parametrize(
    "option",
    [
        *({name: "a"} for name in ("time_column", "sensor_column", "covariates", "past_covariates", "key")),
        *({"date_order": "dmy"}, {"decimal": ","}, {"duplicates": "sum"}, {"encoding": "cp1251"}),
        *({"aggregate": "sum"}, {"graph_values": "weight"}),
    ],
    ids=str,
)
def test_table_option_is_refused_for_an_array(option):
    with pytest.raises(UserError, match=f"{next(iter(option))}="):
        read(np.ones((9, 2)), options=ReadOptions(**ARRAY_OPTIONS, **option))
    remembered = ReadOptions(**ARRAY_OPTIONS, **option, remembered=tuple(option))
    assert "graph_values" in option or read(np.ones((9, 2)), options=remembered).values.shape == (9, 2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "Sheet1"}, "key= applies only"),
        ({"encoding": "cp1251"}, "encoding= applies only"),
        ({"sensor_column": "file"}, "names of files"),
        ({"start": "2020-01-01", "freq": "2h", "aggregate": "sum"}, "Omit start="),
        ({"time_column": ("time", "007")}, "cannot be added"),
        ({"value_column": "time"}, "has the times"),
        ({"value_column": "North", "covariates": "North"}, "both"),
        ({"past_covariates": "North", "covariates": "North"}, "both"),
    ],
)
def test_inapplicable_option_is_refused_for_a_frame(options, message, wide_frame):
    with pytest.raises(UserError, match=message):
        read(wide_frame, options=ReadOptions(**options))


def test_every_flag_is_spelled_as_its_keyword():
    for name in set(OPTION_NAMES) - {"array_channels", "end_label_shift", "clean"}:
        assert str(UserError(f"Pass {format_cli_flag(name)} here.")) == f"Pass {name}= here."
    assert (
        str(UserError("Pass --no-clean, or --start 2024-03-01T06:00."))
        == "Pass clean=False, or start='2024-03-01T06:00'."
    )
    assert str(UserError(text := "Run:\n  basicts data import a --graph b\nSee a--key and --out.")) == text


def test_command_line_names_the_flag(run_cli, long_frame, write_file):
    path = write_file(long_frame.assign(speed=1).to_csv())
    status, _, stderr = run_cli("import", path, "--name", "City")
    assert status == 2 and "--value-column" in stderr and "value_column" not in stderr
    with pytest.raises(UserError, match="value_column="):
        read(path)


def test_accented_ids_work_under_an_ascii_locale(wide_frame, write_file, tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    arguments = [write_file(wide_frame.to_csv()), "--name", "City", "--value-column", "Côte", "--data", tmp_path]
    command = [sys.executable, "-m", "basicts_ext", "data", "import", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True)
    assert result.returncode == 0 and rb"C\xf4te" in result.stdout, result.stderr


def test_pickle_with_windows_line_endings_is_named(tmp_path):
    path = tmp_path / "adj_mx.pkl"
    for protocol in (0, 2):
        pd.to_pickle([["a", "b"], {"a": 0, "b": 1}, np.ones((2, 2))], path, protocol=protocol)
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        with pytest.raises(UserError, match="line endings"):
            read(np.ones((9, 2)), path, ReadOptions(**ARRAY_OPTIONS))


CALENDARS = {
    "fractions": lambda t: [t.hour / 24, t.day_of_week / 7],
    "integers": lambda t: [t.day_of_week, t.hour],
    "BasicTS 0.5": lambda t: [t.hour / 24, t.day_of_week / 7, (t.day - 1) / 31, (t.day_of_year - 1) / 366],
    "cyclic": lambda t: [np.sin(t.hour / 12 * np.pi), np.cos(t.hour / 12 * np.pi), t.day_of_week > 4, t.month],
}


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(("sensor_count", "position", "day_count"), [(3, 0, 30), (1, 1, 30), (3, 2, 5)])
def test_calendar_channels_are_left_out(calendar, sensor_count, position, day_count):
    times = pd.date_range("2024-03-08", periods=24 * day_count, freq="1h", tz="America/New_York")
    flow = np.random.default_rng(0).poisson(0.3, (len(times), sensor_count))
    channels = [np.broadcast_to(np.asarray(each)[:, None], flow.shape) for each in CALENDARS[calendar](times)]
    array = np.stack([*channels[:position], flow, *channels[position:]], axis=2)
    series = read(array, options=ReadOptions(**ARRAY_OPTIONS))
    np.testing.assert_array_equal(series.values, flow[..., None])
    newer = read(array[:2], options=series.options.merge(ReadOptions(start="2024-01-01")))
    np.testing.assert_array_equal(newer.values, flow[:2, :, None])
    assert read(array, options=ReadOptions(**ARRAY_OPTIONS, value_column=(0, 1, 2))).values.shape[2] == 3


@pytest.mark.parametrize("sensor_count", [1, 4])
def test_measured_channels_are_kept(sensor_count):
    array = np.random.default_rng(0).poisson([50, 0.02, 0], (500, sensor_count, 3))
    assert read(array, options=ReadOptions(**ARRAY_OPTIONS)).values.shape == array.shape
