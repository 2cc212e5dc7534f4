import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from basicts_ext.benchmark import tuning
from basicts_ext.benchmark.search_space import SearchSpace, parse_search_space
from basicts_ext.data.storage import store

pytest.importorskip("optuna")
COMMAND = ("tune", "--model=DLinear", "--dataset=Synthetic", "--set=num_steps=3", "--set=validations=1")


def test_search_ignores_the_test_split_and_is_ranked_by_validation(run_cli, synthetic_series):
    values = synthetic_series.values.copy()
    values[synthetic_series.bounds[1] :] *= 1.5
    store.save_dataset(replace(synthetic_series, values=values), Path("changed"))
    arguments = (*COMMAND, "--search=lr=0.001,0.1", "--trials=5", "--json")
    study = json.loads(run_cli(*arguments, "--out=study")[1])
    assert json.loads(run_cli(*arguments, "--data=changed")[1])["trials"] == study["trials"]
    first, second = study["trials"]  # the space has only two points
    assert first == study["best"] and first["val_MAE"] < second["val_MAE"]

    assert "--split val" in run_cli("leaderboard", "study")[2]
    rows = run_cli("leaderboard", "study", "--split=val", "--format=csv")[1].splitlines()
    assert f"DLinear (lr={first['settings']['lr']}),1,{first['val_MAE']}" in rows[1]
    assert run_cli("leaderboard", "study", "--split=val", "--published")[0] == 2
    assert "holds a search with other --search" in run_cli(*COMMAND, "--search=lr=0:1", "--out=study")[2]


def test_interrupted_search_resumes_with_the_same_trials(make_tiny_config, data_root, tmp_path, monkeypatch):
    started, interrupt_at = [], None

    def run_trial(cfg, settings, data_root, run_directory, reporter):
        started.append(run_directory.name)
        if len(started) == interrupt_at:
            raise KeyboardInterrupt
        return {"error": "diverged"} if settings["lr"] > 0.1 else {"val_MAE": settings["lr"]}

    def search(name):
        spaces = {"lr": "1e-4:1:log", "batch_size": "4:16"}
        return tuning.tune_settings(make_tiny_config("DLinear"), spaces, 9, data_root, tmp_path / name)[0]

    monkeypatch.setattr(tuning, "_run_trial", run_trial)
    expected = search("whole")
    assert "error" in expected[-1] and "val_MAE" in expected[0]
    started.clear()
    interrupt_at = 7
    with pytest.raises(KeyboardInterrupt):
        search("interrupted")
    assert search("interrupted") == expected
    assert started[6:] == ["trial_007", "trial_007", "trial_008", "trial_009"]


def test_diverged_trial_does_not_end_the_search(run_cli):
    status, output, _ = run_cli(*COMMAND, "--search=lr=0.01,1e30")
    assert status == 0 and "failed" in output and "--set=lr=0.01" in output


@pytest.mark.parametrize(
    ("text", "current_value", "expected"),
    [
        ("1:4", 2, SearchSpace((1, 4), True)),
        ("0:1", 0.5, SearchSpace((0.0, 1.0), True)),
        ("1e-4:1e-2:log", 0.5, SearchSpace((1e-4, 1e-2), True, True)),
        ("[1,2], [3]", [1], SearchSpace(("[1,2]", "[3]"))),
    ],
)
def test_search_space_is_parsed(text, current_value, expected):
    assert repr(parse_search_space("key", text, current_value)) == repr(expected)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("lr", "Cannot parse"),
        ("lr=0:1:log", "0 < LOW < HIGH"),
        ("batch_size=0:8", "batch_size must be"),
        ("batchsize=1:8", "Did you mean 'batch_size'"),
        ("horizon=3,6", "changes the targets"),
        ("num_steps=1:5", "given twice"),
        ("pretrain_steps=1:5", "no effect"),
    ],
)
def test_invalid_search_is_refused_before_the_first_trial(search, message, run_cli):
    status, _, log = run_cli(*COMMAND, f"--search={search}", "--out=study")
    assert status == 2 and message in log and not Path("study").exists()


def test_missing_optuna_is_reported(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    status, _, log = run_cli(*COMMAND, "--search=lr=0:1")
    assert status == 2 and "pip install optuna" in log
