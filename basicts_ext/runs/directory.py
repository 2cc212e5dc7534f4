"""The contents, status and lock of a run directory."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from basicts_ext.data.catalog import CATALOG
from basicts_ext.errors import UserError, check_version
from basicts_ext.training.config import SCHEDULE_SETTINGS
from basicts_ext.utils.io import TEMP_FILE_GLOB, write_json

FORMAT_VERSION = 1
WINDOW_ERRORS = "window_errors.npy"  # each test window's summed absolute error, for paired tests
_LOCK_FILENAME = ".lock"
type Result = dict[str, Any]


class RunStatus(Enum):
    NEW = auto()
    INCOMPLETE = auto()
    COMPLETE = auto()
    EXTENDABLE = auto()  # the directory holds the same run on a shorter schedule


class RunSpec(dict[str, Any]):
    """Everything that determines a run's result. It is stored as config.json.

    `previous_settings` gives the values to assume for settings that a stored spec from an earlier release lacks.
    """

    def __init__(self, content: dict[str, Any], previous_settings: dict[str, Any] | None = None) -> None:
        super().__init__(content)
        self.previous_settings = previous_settings or {}

    def find_differences(self, other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Return each key or setting that differs, with its value in `other` and its value here."""
        theirs = other | self.previous_settings | other.get("settings", {})
        ours = self | self["settings"]
        # Earlier releases stored no digest of the encoder's file.
        keys = [key for key in theirs | ours if key != "settings" and (key != "encoder_digest" or key in theirs)]
        return {key: (theirs.get(key), ours.get(key)) for key in keys if theirs.get(key) != ours.get(key)}


def format_dataset_label(name: str, is_benchmark: bool, synthetic: bool) -> str:
    """Return the data set's name, marked if it could be mistaken for real data or for a benchmark."""
    notes = ["synthetic"] * synthetic + ["not the benchmark"] * (name in CATALOG and not is_benchmark)
    return f"{name} ({', '.join(notes)})" if notes else name


def format_window_count(result: Result) -> str:
    suffix = f" (partial: 1 in {result['test_stride']})" if result["test_stride"] > 1 else ""
    return f"{result['test_windows']} test windows{suffix}"


def build_default_name(spec: RunSpec) -> str:
    """Settings at their previous values are not hashed, so that adding a setting renames no run."""
    previous = spec.previous_settings
    settings = {key: value for key, value in spec["settings"].items() if key not in previous or previous[key] != value}
    digest = hashlib.sha256(json.dumps(spec | {"settings": settings}).encode()).hexdigest()[:8]
    return f"{spec['model']}_{spec['dataset']}_{digest}"


def read_run_json(path: Path) -> dict[str, Any]:
    """Read a run's config.json or result.json."""
    try:
        content = json.loads(path.read_text())
        check_version(path, content["format_version"], FORMAT_VERSION)
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not from basicts-ext ({error!r:.200}). Move it away.") from error
    return content


def read_result(path: Path) -> Result:
    return migrate_result(read_run_json(path))


def migrate_result(result: Result) -> Result:
    """Release 0.1.0 stored a point model's WAPE as `CRPS`, and the CRPS of its quantiles as `CRPS_calibrated`."""
    for metrics in result.get("metrics", {}).values():
        if "CRPS_calibrated" in metrics:
            metrics["CRPS"] = metrics.pop("CRPS_calibrated")
    result.get("validation", {}).pop("CRPS", None)
    return {**result, "invalid_count": result.get("invalid_count", 0)}


def get_run_status(run_directory: Path, spec: RunSpec, may_extend: bool = False) -> RunStatus:
    """Return how much of the run `spec` the directory holds. A directory with other contents is refused."""
    if not run_directory.exists() or (run_directory.is_dir() and _is_empty(run_directory)):
        return RunStatus.NEW
    if not (run_directory / "config.json").is_file():
        raise UserError(f"{run_directory} holds other files. Choose another --out.")
    stored = read_run_json(run_directory / "config.json")
    if not (differences := spec.find_differences(stored)):
        return RunStatus.COMPLETE if (run_directory / "result.json").is_file() else RunStatus.INCOMPLETE
    # Without a checkpoint, a longer schedule would start again and overwrite the model.
    if may_extend and _is_longer_schedule(differences) and any(run_directory.glob("resume/*.state")):
        return RunStatus.EXTENDABLE
    key, (stored_value, _) = next(iter(differences.items()))
    difference = "other data" if "fingerprint" in differences else f"{key}={stored_value}"
    raise UserError(f"{run_directory} holds a run with {difference}. Choose another --out.")


def _is_empty(run_directory: Path) -> bool:
    return all(path.name == _LOCK_FILENAME or path.match(TEMP_FILE_GLOB) for path in run_directory.iterdir())


def _is_longer_schedule(differences: dict[str, tuple[Any, Any]]) -> bool:
    if differences.keys() - set(SCHEDULE_SETTINGS) or None in differences.get("minutes", ()):
        return False
    return all((new or math.inf) >= (old or math.inf) for old, new in differences.values())


@contextmanager
def lock_run_directory(run_directory: Path, spec: RunSpec) -> Iterator[None]:
    """Lock the directory against other runs, and write config.json. The lock is released if the process dies.

    A new run that fails with a `UserError` is removed, so that the corrected command can use the directory.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run_directory / _LOCK_FILENAME, blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another run is writing to {run_directory}. Wait for it, or choose another --out.") from None
    should_remove = False
    try:
        with lock:
            status = get_run_status(run_directory, spec, may_extend=True)
            for temp_path in run_directory.rglob(TEMP_FILE_GLOB):
                temp_path.unlink()
            if status is RunStatus.EXTENDABLE and (run_directory / "result.json").is_file():
                old_name = build_default_name(RunSpec(read_run_json(run_directory / "config.json")))
                (run_directory / "result.json").replace(run_directory / f"result_{old_name}.json")
            write_json(run_directory / "config.json", spec)
            try:
                yield
            except UserError:
                should_remove = status is RunStatus.NEW and not any(run_directory.glob("*.safetensors"))
                raise
    finally:
        if should_remove:  # after the release, as Windows cannot delete a lock file that is held
            _remove_run(run_directory)


def _remove_run(run_directory: Path) -> None:
    for name in ("tensorboard", "resume", "anchor_search"):
        shutil.rmtree(run_directory / name, ignore_errors=True)
    for name in ("config.json", _LOCK_FILENAME):
        (run_directory / name).unlink(missing_ok=True)
    if not any(run_directory.iterdir()) and run_directory.resolve() != Path.cwd():
        run_directory.rmdir()
