"""Ranks finished runs, with one leaderboard for each combination of data and test targets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from basicts_ext.benchmark.convergence import is_undertrained
from basicts_ext.benchmark.published import PublishedResult, describe_sources, get_published_results
from basicts_ext.benchmark.significance import compute_paired_p_value
from basicts_ext.config.config import Config
from basicts_ext.config.stored import get_previous_settings
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.runs.directory import (
    WINDOW_ERRORS,
    format_dataset_label,
    format_window_count,
    read_result,
    read_run_json,
)

SIGNIFICANCE_LEVEL = 0.05
REPORTED_STEPS = (3, 6, 12)
SPLITS = ("test", "val")
_NON_VARIANT_SETTINGS = {"seed", "device", "cache_states", "save_seconds", "save_results", "clean"}
_TEST_SETTINGS = {"eval_after_train", "test_stride"}  # they do not affect a validation score
_SIZE_COLUMNS = ["lookback", "parameters", "train_seconds"]


@dataclass
class Run:
    directory: Path
    result: dict[str, Any]
    settings: dict[str, Any]
    split: str = "test"  # whose scores are ranked

    @property
    def targets_key(self) -> tuple:
        """Equal for runs that were scored on the same targets."""
        window_keys = ("test_windows", "test_stride") if self.split == "test" else ()
        return tuple(self.result[key] for key in ("dataset", "fingerprint", "horizon", *window_keys, "invalid_count"))

    @property
    def dataset_label(self) -> str:
        return format_dataset_label(self.result["dataset"], self.result["is_benchmark"], self.result["synthetic"])

    @property
    def title(self) -> str:
        result = self.result
        windows = format_window_count(result) if self.split == "test" else "validation split"
        suffix = f", {result['invalid_count']} invalid readings left out" if result["invalid_count"] else ""
        return f"{self.dataset_label}, horizon {result['horizon']}, {windows}{suffix}"

    @property
    def column_values(self) -> dict[str, float | None]:
        """This run's value for each numeric leaderboard column."""
        result = self.result
        overall = result["metrics"]["overall"] if self.split == "test" else result["validation"]
        values = {name: overall[name] for name in ("MAE", "RMSE", "MAPE")}
        if self.split == "test":
            steps = [step for step in REPORTED_STEPS if step <= result["horizon"]]
            values["MAE_nonrepeated"] = overall.get("MAE_nonrepeated")
            values |= {f"MAE@{step}": result["metrics"][f"horizon_{step}"]["MAE"] for step in steps}
            values["CRPS"] = overall["CRPS"]
        sizes = result["lookback"], result["parameters"], result["seconds"]["train"]
        return values | dict(zip(_SIZE_COLUMNS, sizes, strict=True))


@dataclass
class Leaderboard:
    """`table` has one row per model variant, by ascending MAE: each metric's mean over seeds, and `<metric>_std`.

    Published rows follow those. They have a `source`, and no `seeds`.
    """

    title: str
    table: pd.DataFrame
    dataset_label: str = ""
    horizon: int = 0
    split: str = "test"
    is_probabilistic: bool = False  # whether a run draws samples, or a published row has a CRPS
    notes: list[str] = field(default_factory=list)  # on the published rows


def find_runs(directories: Iterable[Path], split: str = "test") -> list[Run]:
    """Search `directories` recursively for runs that have metrics on `split`. Each run is returned once."""
    if split not in SPLITS:
        raise make_unknown_name_error("split", split, SPLITS)
    runs_by_path, directories = {}, list(directories)
    for directory in directories:
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory. Pass run directories or their parent directories.")
        for path in sorted(directory.rglob("result.json")):
            if (path.parent / "config.json").is_file():
                runs_by_path[path.resolve()] = _read_run(path.parent, split)
    runs = [run for run in runs_by_path.values() if split == "val" or "metrics" in run.result]
    if not runs:
        advice = "Create runs with `basicts run` or `basicts bench`."
        if runs_by_path:
            advice = "`basicts leaderboard` ranks untested runs with `--split val`."
        raise UserError(
            f"No finished run with {split} metrics was found in {', '.join(map(str, directories))}. {advice}"
        )
    return runs


def _read_run(directory: Path, split: str) -> Run:
    result, config = read_result(directory / "result.json"), read_run_json(directory / "config.json")
    settings = config["settings"]
    with suppress(UserError):  # a model that is not registered here can still be ranked
        settings = get_previous_settings(Config(config["model"])) | settings
    return Run(
        directory,
        result,
        {"preset": config["preset"], "processes": config["processes"], **dict(sorted(settings.items()))},
        split,
    )


def build_leaderboards(
    runs: Sequence[Run], include_published: bool = False, share_names: bool = False
) -> list[Leaderboard]:
    """With `share_names`, a setting that distinguishes a model's rows on one leaderboard names them on all."""
    if include_published and any(run.split != "test" for run in runs):
        raise UserError("--published adds test scores, which do not compare with validation scores. Leave it out.")
    runs_by_targets = defaultdict(list)
    for run in runs:
        runs_by_targets[run.targets_key].append(run)
    groups = [group for _, group in sorted(runs_by_targets.items())]
    return [
        _build_leaderboard(group_by_variant(group, groups if share_names else None), include_published)
        for group in groups
    ]


def _find_varied_settings(groups: Sequence[Sequence[Run]]) -> set[tuple[str, str]]:
    """Return each (model, setting) that differs between the runs of one of `groups`."""
    varied = set()
    for group in groups:
        for run, other in permutations(group, 2):
            if (model := run.result["model"]) == other.result["model"]:
                keys = run.settings.keys() - _NON_VARIANT_SETTINGS - (_TEST_SETTINGS if run.split == "val" else set())
                varied |= {(model, key) for key in keys if other.settings.get(key) != run.settings[key]}
    return varied


def group_by_variant(runs: Sequence[Run], naming_groups: Sequence[Sequence[Run]] | None = None) -> dict[str, list[Run]]:
    """Group runs that differ only in their seed.

    Each key is the model's name, followed by the settings that differ between that model's runs, in `runs` or else
    within any of `naming_groups`.
    """
    groups: dict[str, dict[int, Run]] = defaultdict(dict)
    varied_settings = _find_varied_settings(naming_groups or [runs])
    for run in runs:
        model = run.result["model"]
        differing_keys = [key for key in run.settings if (model, key) in varied_settings]
        if run.settings["preset"] != "default" and "preset" not in differing_keys:
            differing_keys.insert(0, "preset")
        assignments = ", ".join(f"{key}={run.settings[key]}" for key in differing_keys)
        name = f"{model} ({assignments})" if assignments else model
        name += " [pre-trained]" * bool(run.result.get("pretrained_on"))
        groups[name][run.result["seed"]] = run  # keyed by seed, so that a copied run directory counts once
    return {name: list(runs_by_seed.values()) for name, runs_by_seed in groups.items()}


def _build_leaderboard(runs_by_variant: dict[str, list[Run]], include_published: bool) -> Leaderboard:
    runs = [run for variant_runs in runs_by_variant.values() for run in variant_runs]
    first_run, result, rows = runs[0], runs[0].result, []
    for name, variant_runs in runs_by_variant.items():
        values = pd.DataFrame([run.column_values for run in variant_runs], dtype=float)
        stds = values.drop(columns=_SIZE_COLUMNS).std().add_suffix("_std")
        undertrained = any(is_undertrained(run.directory) for run in variant_runs)
        rows.append({"model": name, "seeds": len(variant_runs), **values.mean(), **stds, "undertrained": undertrained})
    rows.sort(key=lambda row: row["MAE"])

    for row, next_row in pairwise(rows if first_run.split == "test" else []):
        p_value = compute_variant_p_value(runs_by_variant[row["model"]], runs_by_variant[next_row["model"]])
        row["p_lead"] = p_value
        row["lead"] = "untestable" if p_value is None else "yes" if p_value < SIGNIFICANCE_LEVEL else "no"
    published, notes = [], []
    if include_published:
        if result["is_benchmark"] and result["test_stride"] == 1 and not result["invalid_count"]:
            published = get_published_results(result["dataset"], result["horizon"])
        notes = describe_sources(published, result["dataset"], result["horizon"], result["test_windows"])
        notes = notes or ["Published figures exist only for whole benchmarks, at the papers' horizons."]
    has_samples = first_run.split == "test" and any("samples" in run.result for run in runs)
    return Leaderboard(
        f"{first_run.title}, data {result['fingerprint']}",
        pd.DataFrame([*rows, *map(_build_published_row, published)]),
        first_run.dataset_label,
        result["horizon"],
        first_run.split,
        has_samples or any(each.CRPS for each in published),
        notes,
    )


def _build_published_row(result: PublishedResult) -> dict[str, Any]:
    row = {"model": f"{result.model} (published: {result.source})", "source": f"{result.source}, {result.location}"}
    if result.step:
        return row | {f"MAE@{result.step}": result.MAE}
    metrics = {"MAE": result.MAE, "RMSE": result.RMSE, "MAPE": result.MAPE and result.MAPE / 100, "CRPS": result.CRPS}
    return row | {name: value for name, value in metrics.items() if value is not None}


def compute_variant_p_value(first_runs: Sequence[Run], second_runs: Sequence[Run]) -> float | None:
    """Return the paired test's p-value for two variants' window errors, each averaged over its seeds."""
    result = first_runs[0].result
    horizon, steps_per_day, stride = result["horizon"], result["steps_per_day"], result["test_stride"]
    first_errors, second_errors = _load_mean_window_errors(first_runs), _load_mean_window_errors(second_runs)
    return compute_paired_p_value(first_errors, second_errors, -(-horizon // stride), steps_per_day / stride)


def _load_mean_window_errors(runs: Sequence[Run]) -> np.ndarray:
    try:
        return np.mean([np.load(run.directory / WINDOW_ERRORS) for run in runs], axis=0)
    except (OSError, ValueError, EOFError) as error:
        directories = " or ".join(str(run.directory) for run in runs)
        raise UserError(f"{WINDOW_ERRORS} is missing or damaged in {directories} ({error}). Repeat the run.") from error
