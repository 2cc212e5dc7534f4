import json
import subprocess
import sys

import numpy as np
import pytest


def test_show_describes_imported_dataset(run_cli, wide_frame, write_file):
    frame = wide_frame.assign(**{"[red]dead[/]": np.nan, "stuck": 4}).drop(wide_frame.index[10:13])
    status, stdout, stderr = run_cli(
        "import", write_file(frame.to_csv()), "--name", "City", "--split", "2:1:1", "--no-clean"
    )
    assert status == 0 and "Wide form" in stderr and "[red]dead[/]" in stdout
    summary = json.loads(run_cli("show", "City", "--json")[1])
    expected = {"steps": 72, "sensors": 5, "channels": 1, "start": "2024-01-11T00:00:00", "step_minutes": 60}
    expected |= {"dead_sensors": ["[red]dead[/]"], "constant_sensors": ["stuck"], "split_steps": [36, 18, 18]}
    assert summary.items() >= expected.items()
    assert summary["longest_gaps"] == [{"start": "2024-01-11T10:00:00", "row": 10, "steps": 3}]
    assert summary["mean"] == pytest.approx(np.nanmean(frame))
    assert summary["missing_fraction"] == pytest.approx(1 - 69 * 4 / 360)


def test_simulated_data_is_labelled(run_cli):
    assert "synthetic" in run_cli("simulate", "--name", "Town", "--sensors", 3, "--steps", 50)[1]
    status_by_name = {row["name"]: row["status"] for row in json.loads(run_cli("list", "--json")[1])}
    assert (status_by_name["Town"], status_by_name["PEMS08"], status_by_name["T-Drive"]) == (
        "synthetic",
        "not fetched",
        "download by hand",
    )
    assert "Town" in run_cli("list")[1]
    status, _, stderr = run_cli("simulate", "--name", "Town")
    assert status == 2 and "--overwrite" in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "too few"),
        (["--split", "6:4"], "not a split"),
        (["--null", "zeros"], "Did you mean 'zero'"),
        (["--timezone", "Paris"], "time zone"),
        (["--start", "01/02/2024"], "not a start time"),
        (["--encoding", "ebcdic9"], "--encoding"),
        (["--graph", "absent.csv"], "no file absent.csv"),
    ],
)
def test_failed_import_leaves_no_files(options, message, run_cli, wide_frame, write_file, tmp_path):
    status, stdout, stderr = run_cli("import", write_file(wide_frame[:3].to_csv()), "--name", "City", *options)
    assert (status, stdout) == (2, "") and message in stderr
    assert not (tmp_path / "datasets").exists()


def test_cli_module_does_not_import_pandas_or_torch():
    code = "import sys, basicts_ext.cli.data; print({'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
