"""Writes and verifies bundles of runs. A bundle contains JSON, tensors and a Markdown table, but no executable code."""

import hashlib
import io
import json
import math
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from basicts_ext.benchmark.leaderboard import find_runs
from basicts_ext.benchmark.tables import format_markdown_table
from basicts_ext.config.config import Config
from basicts_ext.config.stored import get_previous_settings
from basicts_ext.errors import UserError, check_version
from basicts_ext.runs import model_file
from basicts_ext.runs.directory import Result, format_dataset_label, format_window_count, migrate_result
from basicts_ext.runs.results import DatasetMismatchError, evaluate_run
from basicts_ext.utils.io import write_atomically
from basicts_ext.utils.progress import ProgressReporter

FORMAT_VERSION = 1
RELATIVE_TOLERANCE = 1e-4  # float32 sums differ slightly between machines
MAX_UNCOMPRESSED_BYTES = 4 << 30
_RUN_FILENAMES = ("config.json", "result.json", model_file.MODEL_FILENAME)
_REQUIRED_METRICS = ("MAE", "RMSE", "MAPE", "WAPE", "CRPS", "coverage_50", "coverage_90", "width_50", "width_90")
_VERIFIED_RESULT_KEYS = (
    "invalid_count",
    "pretrained_on",
    "model",
    "dataset",
    "is_benchmark",
    "synthetic",
    "fingerprint",
    "preset",
    "seed",
    "horizon",
    "lookback",
    "parameters",
    "test_windows",
    "test_stride",
    "samples",
)


def format_results_table(results: Sequence[Result]) -> str:
    """Return results.md: one row per run, in BasicTS's columns. Param is in millions, Speed in seconds per epoch.

    Verification compares this text with the stored copy, so changing it invalidates existing bundles.
    """
    rows = [["Data", "Model", "Seed", "Horizon", "Look-back", "MAE", "RMSE", "MAPE", "WAPE", "Param", "Speed"]]
    format_specs = {"MAE": ".2f", "RMSE": ".2f", "MAPE": ".2%", "WAPE": ".2%"}
    for result in results:
        overall = result["metrics"]["overall"]
        rows.append(
            [
                format_dataset_label(result["dataset"], result["is_benchmark"], result["synthetic"])
                + (f", {format_window_count(result)}" if result["test_stride"] > 1 else ""),
                *(str(result[key]) for key in ("model", "seed", "horizon", "lookback")),
                *("" if overall[name] is None else format(overall[name], spec) for name, spec in format_specs.items()),
                f"{result['parameters'] / 1e6:.2f}",
                f"{result['seconds']['train'] / result['epochs']:.2f}" if result["epochs"] else "",
            ]
        )
    return format_markdown_table(rows) + "\n"


def write_bundle(directories: Sequence[Path], output_path: Path) -> str:
    """Write the runs in `directories` to a zip file, and return the text of its results.md."""
    if output_path.exists():
        raise UserError(f"{output_path} already exists. Delete it, or choose another --output.")
    runs = find_runs(directories)
    members = {
        f"{index}/{name}": (run.directory / name).read_bytes()
        for index, run in enumerate(runs)
        for name in _RUN_FILENAMES
    }
    table = format_results_table([run.result for run in runs])
    members["results.md"] = table.encode()
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    manifest = {"format_version": FORMAT_VERSION, "runs": len(runs), "sha256": digests}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, content in (members | {"manifest.json": json.dumps(manifest, indent=1).encode()}).items():
            bundle.writestr(name, content)
    write_atomically(output_path, buffer.getvalue())
    return table


def verify_bundle(path: Path, data_root: Path, reporter: ProgressReporter) -> list[str]:
    """Re-evaluate every run on the data in `data_root`, and return one message per mismatch."""
    try:
        with zipfile.ZipFile(path) as bundle:
            if sum(member.file_size for member in bundle.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(f"{path} exceeds the limit of {MAX_UNCOMPRESSED_BYTES >> 30} GiB when uncompressed.")
            return list(_find_mismatches(bundle, data_root, reporter))
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or is not a basicts-ext bundle ({error!r:.200}).") from error


def _find_mismatches(bundle: zipfile.ZipFile, data_root: Path, reporter: ProgressReporter) -> Iterator[str]:
    manifest = json.loads(bundle.read("manifest.json"))
    check_version("The bundle", manifest["format_version"], FORMAT_VERSION)
    run_count, actual_names = manifest["runs"], sorted(bundle.namelist())
    run_indices = range(min(run_count, len(actual_names)))  # bounded, because the manifest is untrusted
    expected_names = ["results.md", *(f"{index}/{name}" for index in run_indices for name in _RUN_FILENAMES)]
    if run_count < 1 or actual_names != sorted([*expected_names, "manifest.json"]):
        yield "the bundle does not contain exactly the files that its manifest lists"
        return
    for name in expected_names:
        if hashlib.sha256(bundle.read(name)).hexdigest() != manifest["sha256"][name]:
            yield f"{name} does not match its SHA-256 digest in the manifest"
    # The digests are not signed and can be updated after an edit, so every reproducible value is recomputed.
    results = [json.loads(bundle.read(f"{index}/result.json")) for index in range(run_count)]
    if bundle.read("results.md").decode() != format_results_table(results):
        yield "results.md does not match the result.json files"
    for index, claimed_result in enumerate(results):
        reporter.log(f"Scoring run {index + 1} of {run_count}")
        settings = json.loads(bundle.read(f"{index}/config.json"))["settings"]
        with tempfile.TemporaryDirectory() as temp_directory:
            model_path = Path(temp_directory, model_file.MODEL_FILENAME)  # a fixed name prevents path traversal
            model_path.write_bytes(bundle.read(f"{index}/{model_file.MODEL_FILENAME}"))
            for mismatch in _find_run_mismatches(model_path, claimed_result, settings, data_root, reporter):
                yield f"run {index + 1}: {mismatch}"


def _find_run_mismatches(
    model_path: Path, claimed_result: Result, settings: dict[str, Any], data_root: Path, reporter: ProgressReporter
) -> Iterator[str]:
    try:
        model = model_file.load_model(model_path)
    except model_file.DigestMismatchError:
        yield "the model file does not match its own digest"
        return
    model_settings, settings = model.settings, get_previous_settings(Config(model.name)) | settings
    for key in settings.keys() | model_settings.keys() - {"preset"}:
        if key != "device" and settings.get(key) != model_settings.get(key):
            yield f"config.json has {key}={settings.get(key)}, but the model file has {key}={model_settings.get(key)}"
    claimed_result = migrate_result(claimed_result)
    try:
        actual_result = evaluate_run(model_path, data_root, reporter=reporter)
    except DatasetMismatchError as error:
        yield str(error)
        return
    for key in _VERIFIED_RESULT_KEYS:
        if claimed_result.get(key) != actual_result.get(key):
            yield f"{key} is claimed as {claimed_result.get(key)}, but is {actual_result.get(key)}"
    claimed_metrics, actual_metrics = _flatten_metrics(claimed_result), _flatten_metrics(actual_result)
    for scope, name in actual_metrics.keys() - claimed_metrics.keys():
        if name not in _REQUIRED_METRICS:  # an earlier release did not report it
            del actual_metrics[scope, name]
    for scope, name in sorted(claimed_metrics.keys() | actual_metrics.keys()):
        claimed, actual = claimed_metrics.get((scope, name)), actual_metrics.get((scope, name))
        if not _is_within_tolerance(claimed, actual, name):
            yield f"{scope} {name} is claimed as {claimed}, but scores {actual}"


def _flatten_metrics(result: Result) -> dict[tuple[str, str], float | None]:
    """Key the metrics by (scope, name), such as ("horizon_3", "MAE")."""
    return {(scope, name): value for scope, metrics in result["metrics"].items() for name, value in metrics.items()}


def _is_within_tolerance(claimed: float | None, actual: float | None, metric_name: str) -> bool:
    if claimed is None or actual is None:
        return claimed is actual
    # Rounding can move a target across an interval's boundary, which changes coverage by a discrete amount.
    absolute_tolerance = 1e-3 if metric_name.startswith("coverage") else 0
    return math.isclose(claimed, actual, rel_tol=RELATIVE_TOLERANCE, abs_tol=absolute_tolerance)
