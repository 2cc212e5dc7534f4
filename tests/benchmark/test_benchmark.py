import hashlib
import io
import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from basicts_ext.benchmark import jobs, submission, tables
from basicts_ext.benchmark.leaderboard import Leaderboard, build_leaderboards, find_runs
from basicts_ext.benchmark.published import get_published_results
from basicts_ext.benchmark.significance import compute_paired_p_value
from basicts_ext.data.storage import store
from basicts_ext.runs import launcher, model_file
from basicts_ext.utils.progress import ProgressReporter


@pytest.fixture(scope="module")
def runs_root(make_tiny_config, data_root, synthetic_series, tmp_path_factory):
    directory, other_data_root = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("other")
    store.save_dataset(replace(synthetic_series, values=synthetic_series.values * 2), other_data_root)
    run_definitions = {
        "stid1": (make_tiny_config("STID", horizon=3), data_root),
        "stid2": (make_tiny_config("STID", horizon=3, seed=2), data_root),
        "zero_lr": (make_tiny_config("STID", horizon=3, lr=0.0, muon_lr=0.0), data_root),
        "seasonal": (make_tiny_config("SeasonalNaive", horizon=3), data_root),
        "horizon_6": (make_tiny_config("MSSTDT", horizon=6), data_root),
        "other_data": (make_tiny_config("LastValue", horizon=3), other_data_root),
    }
    for name, (cfg, run_data_root) in run_definitions.items():
        launcher.run_training(cfg, run_data_root, directory / name, ProgressReporter(quiet=True))
    return directory


def test_bench_continues_after_a_failure_and_skips_finished_runs(run_cli):
    arguments = "bench --models STOT,LastValue --datasets Synthetic --minutes 0.01 --out b --jobs 2 --set patch_len=7"
    status, output, error = run_cli(*arguments.split())
    assert status == 1 and "LastValue" in output
    assert "Failed: STOT_Synthetic_seed1: Error: input_len" in error
    assert json.loads(Path("b/LastValue_Synthetic_seed1/config.json").read_text())["settings"]["minutes"] == 0.01

    rerun_arguments = arguments.replace("STOT,", "").removesuffix(" --set patch_len=7")
    status, _, error = run_cli(*rerun_arguments.split())
    assert status == 0 and "1 are already finished" in error and "Starting" not in error
    assert "Choose another --out" in run_cli(*rerun_arguments.replace("0.01", "0.02").split())[2]


def test_bench_validates_names_before_the_first_run(run_cli):
    for arguments in ("--models LastValue,STOP --datasets Synthetic", "--models LastValue --datasets Synthetic,Nope"):
        assert run_cli("bench", *arguments.split(), "--out", "b")[0] == 2
    assert not Path("b").exists()


def test_workers_are_assigned_visible_gpus_round_robin(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    for worker_count, expected in ((None, ["3", "5"]), (3, ["3", "5", "3"])):
        environments = jobs.build_worker_environments(worker_count)
        assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected


def test_leaderboards_are_grouped_by_data_and_targets(runs_root, run_cli):
    _, output, _ = run_cli("leaderboard", runs_root, runs_root / "stid1", "--format", "csv", "--published")
    table = pd.read_csv(io.StringIO(output))
    assert sorted(table.groupby("board").size()) == [1, 1, 3]
    row = table.set_index("model").loc["STID (lr=0.003, muon_lr=0.007)"]
    errors = [
        json.loads((runs_root / name / "result.json").read_text())["metrics"]["overall"]["MAE"]
        for name in ("stid1", "stid2")
    ]
    assert (row["seeds"], row["MAE"], row["MAE_std"]) == pytest.approx((2, np.mean(errors), np.std(errors, ddof=1)))
    ranked = table[table["board"] == row["board"]]
    assert ranked["MAE"].is_monotonic_increasing and ranked["lead"].iloc[0] == "yes"


def test_published_results_are_labelled_and_added_only_for_benchmarks(runs_root):
    run = find_runs([runs_root / "horizon_6"])[0]
    run.result["metrics"]["horizon_12"] = run.result["metrics"]["horizon_6"]
    run.result |= {"dataset": "PEMS08", "horizon": 12, "synthetic": False}
    assert len(build_leaderboards([run], True)[0].table) == 1
    run.result["is_benchmark"] = True
    assert "| STOT (published: STOT paper) |  | 13.37 | 21.90 | 8.49 |" in tables.format_markdown(
        build_leaderboards([run], True)
    )


@pytest.mark.parametrize(
    ("dataset", "horizon", "count", "expected"),
    [
        ("PEMS07", 12, 32, ("STD-MAE", "STD-MAE paper", "Table 2", None, 18.65, 31.44, 7.84, None)),
        ("PEMS08", 12, 33, ("HimNet", "STOT paper", "Table 4", None, 13.56, 23.36, None, None)),
        ("METR-LA", 12, 29, ("STOT", "STOT paper", "Table 4", 12, 3.27, 6.75, 9.15, None)),
        ("T-Drive", 24, 13, ("MS-STDT", "MS-STDT paper", "Table 2", None, 12.681, 27.053, None, 0.30)),
    ],
)
def test_published_results_match_their_papers(dataset, horizon, count, expected):
    results = get_published_results(dataset, horizon)
    assert len(results) == count and expected in results


def test_names_are_escaped_in_every_format():
    leaderboard = Leaderboard("a_b", pd.DataFrame({"model": ["=x|<b>&\\input{y}"], "MAE": [12.0], "MAE_std": [0.5]}))
    assert r"| =x\|\<b\>\&\\input{y} | 12.00 ± 0.50 |" in tables.format_markdown([leaderboard])
    assert r"=x$|$$<$b$>$\&\textbackslash{}input\{y\} & 12.00 $\pm$ 0.50 \\" in tables.format_latex([leaderboard])
    assert "a_b,'=x" in tables.format_csv([leaderboard])
    assert tables.escape_latex("[a]*\n\nb") == "{[}a{]}{*} b"


def test_paired_test_accounts_for_overlapping_windows():
    rng = np.random.default_rng(0)
    # Two models with equal expected error. Each window sums 12 steps' errors, and shares 11 of them with the next.
    pairs = [[np.convolve(rng.exponential(size=3011), np.ones(12), "valid") for _ in range(2)] for _ in range(300)]
    assert np.mean([compute_paired_p_value(*pair, 12, 288) < 0.05 for pair in pairs]) == pytest.approx(0.05, abs=0.03)
    assert np.mean([stats.ttest_rel(*pair).pvalue < 0.05 for pair in pairs]) > 0.4
    assert compute_paired_p_value(pairs[0][0], 1.3 * pairs[0][1], 12, 288) < 0.001
    assert compute_paired_p_value(pairs[0][0], pairs[0][0], 12, 288) == 1
    assert compute_paired_p_value(pairs[0][0][:100], pairs[0][1][:100], 12, 288) is None


@pytest.fixture
def bundle_path(runs_root, run_cli, data_root, monkeypatch):
    """Write a bundle to an empty working directory, next to a copy of the data sets."""
    status, table, _ = run_cli("submit", runs_root / "stid1", runs_root / "horizon_6", "--output", "bundle.zip")
    assert status == 0 and "| Synthetic (synthetic) | STID | 1 | 3 |" in table
    shutil.copytree(data_root, "datasets")
    monkeypatch.delenv("BASICTS_DATA")
    return Path("bundle.zip")


def test_bundle_verifies_only_on_its_training_data(bundle_path, run_cli, synthetic_series):
    assert run_cli("verify", bundle_path)[:2] == (0, "Verified: the models give the claimed scores on this data.\n")
    store.save_dataset(replace(synthetic_series, values=synthetic_series.values + 1), Path("datasets"), overwrite=True)
    status, output, _ = run_cli("verify", bundle_path)
    assert status == 1 and "is not the data" in output


def edit_json(content, *keys, transform):
    document = parent = json.loads(content)
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = transform(parent[keys[-1]])
    return json.dumps(document).encode()


def zero_output_weights(content):
    Path("modified.safetensors").write_bytes(content)
    header, tensors = model_file.read_tensor_file(Path("modified.safetensors"))
    tensors["network/network.regression_layer.weight"].zero_()
    model_file.write_tensor_file(Path("modified.safetensors"), json.dumps(header), tensors)
    return Path("modified.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "modify", "message"),
    [
        (
            "0/result.json",
            lambda content: edit_json(content, "metrics", "overall", "MAE", transform=lambda value: value * 0.999),
            "overall MAE",
        ),
        (
            "1/result.json",
            lambda content: edit_json(content, "metrics", "horizon_2", "CRPS", transform=lambda value: value / 2),
            "horizon_2 CRPS",
        ),
        (
            "0/result.json",
            lambda content: edit_json(content, "is_benchmark", transform=lambda _: True),
            "is_benchmark is claimed",
        ),
        (
            "0/config.json",
            lambda content: edit_json(content, "settings", "lr", transform=lambda _: 1),
            "config.json has lr=1",
        ),
        ("0/model.safetensors", zero_output_weights, "but scores"),
        ("results.md", lambda content: content.replace(b"STID", b"STOT"), "results.md does not match"),
        ("../../extra.py", lambda content: b"", "exactly the files"),
    ],
)
def test_modified_bundle_fails_despite_updated_digests(name, modify, message, bundle_path, run_cli):
    with zipfile.ZipFile(bundle_path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = modify(members.get(name))
    digests = {member: hashlib.sha256(content).hexdigest() for member, content in members.items()}
    members["manifest.json"] = edit_json(members["manifest.json"], "sha256", transform=lambda _: digests)
    with zipfile.ZipFile(bundle_path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    mismatches = submission.verify_bundle(bundle_path, Path("datasets"), ProgressReporter(quiet=True))
    assert any(message in mismatch for mismatch in mismatches)
    assert run_cli("verify", bundle_path)[0] == 1


def test_truncated_bundle_is_reported_as_damaged(bundle_path, run_cli):
    bundle_path.write_bytes(bundle_path.read_bytes()[:1000])
    status, _, error = run_cli("verify", bundle_path)
    assert status == 2 and "damaged" in error
