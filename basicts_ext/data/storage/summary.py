"""Summary statistics and quality checks of data sets."""

from pathlib import Path
from typing import Any

import numpy as np

from basicts_ext.data.catalog import CATALOG
from basicts_ext.data.cleaning.cleaner import clean_series, should_clean
from basicts_ext.data.repeats import compute_repeated_fraction
from basicts_ext.data.series import Series, split_row_blocks
from basicts_ext.data.storage import store
from basicts_ext.data.timeline import format_step
from basicts_ext.errors import UserError

MAX_LISTED_GAPS = 5


def describe_dataset(series: Series) -> dict[str, Any]:
    """Return JSON-serializable statistics. A gap is a run of steps at which no sensor has a reading.

    Invalid readings count as missing, as they do in training.
    """
    invalid_count, invalid_notes = 0, []
    if should_clean(series):
        series = clean_series(series, first_origin=series.bounds[0])
        invalid_count, invalid_notes = len(series.invalid), series.describe_invalid()
    values, timeline = series.values, series.timeline
    blocks = split_row_blocks(values)
    observed_counts = np.concatenate([(~np.isnan(block)).sum(axis=(1, 2)) for block in blocks])
    total = sum(float(np.nansum(block, dtype=np.float64)) for block in blocks)
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)  # (N, C)
    is_dead = np.isnan(minimum).all(axis=1)
    is_constant = ~(minimum < maximum).any(axis=1) & ~is_dead
    start_time, end_time = timeline.get_times(np.array([0, len(values) - 1]))
    gaps = np.flatnonzero(np.diff(np.r_[0, observed_counts == 0, 0])).reshape(-1, 2)
    longest_gaps = gaps[np.argsort(gaps[:, 0] - gaps[:, 1], kind="stable")[:MAX_LISTED_GAPS]]
    step_minutes = timeline.step.total_seconds() / 60
    return {
        "name": series.name,
        "steps": len(values),
        "sensors": values.shape[1],
        "channels": values.shape[2],
        "grid": series.grid,
        "start": start_time.isoformat() if timeline.dated else None,
        "end": end_time.isoformat() if timeline.dated else None,
        "step": format_step(timeline.step),
        "step_minutes": int(step_minutes) if step_minutes.is_integer() else step_minutes,
        "split_steps": np.diff([0, *series.bounds, len(values)]).tolist(),
        "missing_fraction": float(1 - observed_counts.sum() / values.size),
        "invalid_count": invalid_count,
        "invalid_readings": invalid_notes,
        "repeated_fraction": compute_repeated_fraction(series),
        "mean": total / int(observed_counts.sum()) if observed_counts.any() else None,
        "sum": total,
        "min": float(np.nanmin(minimum)) if observed_counts.any() else None,
        "max": float(np.nanmax(maximum)) if observed_counts.any() else None,
        "zero_is_missing": series.zero_is_missing,
        "edges": None if series.graph is None else series.graph.nnz,
        "is_benchmark": series.is_benchmark,
        "synthetic": series.synthetic,
        "fingerprint": series.fingerprint,
        "gaps": len(gaps),
        "longest_gaps": [
            {"start": time.isoformat() if timeline.dated else None, "row": int(row), "steps": int(end_row - row)}
            for time, (row, end_row) in zip(timeline.get_times(longest_gaps[:, 0]), longest_gaps, strict=True)
        ],
        "dead_sensors": [series.sensors[index] for index in np.flatnonzero(is_dead)],
        "constant_sensors": [series.sensors[index] for index in np.flatnonzero(is_constant)],
        "covariates": [
            {
                "name": covariate.name,
                "is_future": covariate.is_future,
                "is_shared": covariate.values.shape[1] == 1,
                "categories": covariate.categories,
                "missing_fraction": float(np.isnan(covariate.values).mean()),
            }
            for covariate in series.covariates
        ],
        "holidays": series.options.holidays,
        "channel_names": series.channels,
        "sensor_ids": series.sensors,
    }


def get_dataset_kind(series: Series) -> str:
    if series.synthetic:
        return "synthetic"
    if series.is_benchmark:
        return "benchmark"
    return "not the benchmark" if series.name in CATALOG else "own data"


def list_datasets(root: Path) -> list[dict[str, Any]]:
    """List the data sets in `root`, then the benchmarks that are not stored there."""
    rows = []
    for name in (stored_names := store.list_dataset_names(root)):
        try:
            series = store.load_dataset(name, root)
            step = format_step(series.timeline.step)
            rows.append(
                _make_listing_row(name, get_dataset_kind(series), len(series.values), len(series.sensors), step)
            )
        except UserError:
            rows.append(_make_listing_row(name, "unreadable; see data show", None, None, None))
    for name, benchmark in CATALOG.items():
        if name not in stored_names:
            status = "not fetched" if benchmark.files else "download by hand"
            rows.append(_make_listing_row(name, status, benchmark.step_count, benchmark.sensor_count, benchmark.step))
    return rows


def _make_listing_row(
    name: str, status: str, step_count: int | None, sensor_count: int | None, step: str | None
) -> dict[str, Any]:
    return {"name": name, "status": status, "steps": step_count, "sensors": sensor_count, "step": step}
