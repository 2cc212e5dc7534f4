"""Published results, transcribed in published.csv, and how their test windows differ from ours."""

import csv
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from basicts_ext.data.catalog import CATALOG
from basicts_ext.data.windows import PROTOCOL_INPUT_LEN

_METRIC_NAMES = ("MAE", "RMSE", "MAPE", "CRPS")
_INDEX_SPLIT_WINDOW_COUNTS = {"PEMS04": 3394, "PEMS08": 3566}  # STAEformer's code splits the windows, not the steps


class PublishedResult(NamedTuple):
    model: str
    source: str
    location: str  # the table or section
    step: int | None  # the step that the metrics describe; None for the average over the horizon
    MAE: float | None
    RMSE: float | None
    MAPE: float | None  # in percent
    CRPS: float | None


def get_published_results(dataset: str, horizon: int) -> list[PublishedResult]:
    """Return the results by ascending MAE, with those of a single step after the averages."""
    lines = files("basicts_ext.benchmark").joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    results = [
        PublishedResult(
            row["model"],
            row["source"],
            row["location"],
            int(row["step"]) if row["step"] else None,
            *(float(row[name]) if row[name] else None for name in _METRIC_NAMES),
        )
        for row in csv.DictReader(lines)
        if (row["dataset"], int(row["horizon"])) == (dataset, horizon)
    ]
    return sorted(results, key=lambda result: (result.step or 0, result.MAE or result.CRPS))


def describe_sources(results: Sequence[PublishedResult], dataset: str, horizon: int, window_count: int) -> list[str]:
    """Return sentences that cite the sources of `results`, and compare their test windows with our `window_count`."""
    if not results:
        return []
    citations = sorted({f"{result.source} ({result.location})" for result in results})
    notes = [f"Published figures for {dataset}: {', '.join(citations)}."]
    if any(result.source == "MS-STDT paper" for result in results):
        return [*notes, f"The MS-STDT paper does not state its test windows; this table has {window_count}."]
    counts = f"this table has {window_count}, BasicTS 0.5.8 has {_count_basicts05_windows(dataset, horizon)}"
    if dataset in _INDEX_SPLIT_WINDOW_COUNTS:
        counts += f", and STAEformer's code has {_INDEX_SPLIT_WINDOW_COUNTS[dataset]}"
    notes.append(f"Test windows of {dataset}: {counts}.")
    if any(result.step for result in results):
        notes.append("The STOT paper's figures for it match step 12 of other sources, so they appear as MAE@12.")
    return notes


def _count_basicts05_windows(dataset: str, horizon: int) -> int:
    """BasicTS 0.5 rounds the test split's length down, and gives the remainder to training."""
    shares = [int(share) for share in CATALOG[dataset].split.split(":")]
    return CATALOG[dataset].step_count * shares[-1] // sum(shares) - PROTOCOL_INPUT_LEN - horizon + 1
