import io
import json

import numpy as np
import pandas as pd
import pytest

from basicts_ext.benchmark.convergence import is_undertrained
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import WINDOW_ERRORS
from basicts_ext.utils.progress import ProgressReporter

UNSAFE_NAME = "=[a]_&|b"


def write_history(directory, errors):
    records = [{"phase": "train", "step": 10 * index, "val_MAE": error} for index, error in enumerate(errors, 1)]
    (directory / "history.json").write_text(json.dumps([{"phase": "pretrain", "step": 500}, *records]))


@pytest.fixture(scope="module")
def runs_root(make_tiny_config, data_root, tmp_path_factory):
    """Runs with chosen scores, on two benchmarks."""
    template, root = tmp_path_factory.mktemp("template"), tmp_path_factory.mktemp("runs")
    launcher.run_training(make_tiny_config("LastValue"), data_root, template, ProgressReporter(quiet=True))
    scores = [("PEMS08", "Net", 14.0, 25.0, 0.1), ("PEMS08", UNSAFE_NAME, 15.0, 24.0, 0.1)]
    scores += [("METR-LA", "Net", 3.0, 6.0, 0.1), ("METR-LA", "Net", 3.5, 7.0, 0.2)]
    for index, (dataset, model, mae, rmse, lr) in enumerate(scores):
        (directory := root / str(index)).mkdir()
        result, config = (json.loads((template / name).read_text()) for name in ("result.json", "config.json"))
        result |= {"dataset": dataset, "model": model, "is_benchmark": True, "synthetic": False, "invalid_count": 0}
        result["metrics"]["overall"] |= {"MAE": mae, "RMSE": rmse, "MAPE": mae / 100}
        config["settings"]["lr"] = lr
        (directory / "result.json").write_text(json.dumps(result))
        (directory / "config.json").write_text(json.dumps(config))
        np.save(directory / WINDOW_ERRORS, np.ones(10))
    write_history(root / "1", [20, 15])
    return root


def test_paper_layout_marks_the_best_measured_values(runs_root, run_cli):
    def format_table(output_format):
        return run_cli("leaderboard", runs_root, "--layout=paper", "--published", f"--format={output_format}")[1]

    markdown = format_table("markdown")
    assert "| Model | METR-LA MAE | METR-LA RMSE | METR-LA MAPE % | PEMS08 MAE |" in markdown
    assert "| Net (lr=0.1) | **3.000** | **6.000** | **3.00** | **14.00** | 25.00 | **14.00** |" in markdown
    assert r"| =\[a\]\_\&\|b |  |  |  | 15.00† | **24.00** | 15.00 |" in markdown
    assert "| STID (published: BasicTS paper) | 3.12 | 6.49 | 9.13 | 14.21 | 23.35 | 9.32 |" in markdown
    assert "| STOT (published: STOT paper) |  |  |  | 13.37 | 21.90 | 8.49 |" in markdown
    assert "BasicTS 0.5.8 has 3548, and STAEformer's code has 3566" in markdown and "STOT paper (Table 4)" in markdown

    latex = format_table("latex")
    assert r"={[}a{]}\_\&$|$b &  &  &  & 15.00$^\dagger$ & \textbf{24.00} & 15.00 \\" in latex
    assert r"\cmidrule(lr){2-4} \cmidrule(lr){5-7}" in latex and "{lrrrrrr}" in latex
    table = pd.read_csv(io.StringIO(format_table("csv")), index_col="model")
    assert list(table.index[table["PEMS08 RMSE_best"].eq(True)]) == [f"'{UNSAFE_NAME}"]
    assert "*24.00" in format_table("table")


def test_ranking_marks_undertrained_rows_and_shows_single_step_figures(runs_root, run_cli):
    output = run_cli("leaderboard", runs_root, "--published", "--format=csv")[1]
    table = pd.read_csv(io.StringIO(output))
    row = table[table["board"].str.startswith("METR-LA") & (table["model"] == "STOT (published: STOT paper)")].iloc[0]
    assert row["MAE@12"] == 3.27 and pd.isna(row["MAE"])
    output = run_cli("leaderboard", runs_root)[1]
    assert f"{UNSAFE_NAME} [undertrained]" in output and "Net [undertrained]" not in output


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([20, 18, 17, 16, 15], True),
        ([20, 16, 15, 15.1, 14.9], False),
        ([20, 14, 17, 16, 15], False),
        ([20, 18, 17, 16, None], True),
        ([20], False),
    ],
)
def test_run_is_undertrained_if_its_last_fifth_improved(errors, expected, tmp_path):
    write_history(tmp_path, errors)
    assert is_undertrained(tmp_path) is expected
