"""Detects runs that were stopped while their validation error was still falling."""

import json
from pathlib import Path

from basicts_ext.errors import UserError

MIN_IMPROVEMENT = 0.01
_FINAL_FRACTION = 0.2  # of a phase's steps


def is_undertrained(run_directory: Path) -> bool:
    """Return whether the last fifth of training lowered the best validation MAE by more than `MIN_IMPROVEMENT`.

    It uses the last phase that has two validations, and is false if there is none.
    """
    path = run_directory / "history.json"
    errors_by_phase: dict[str, dict[int, float]] = {}
    try:
        for record in json.loads(path.read_text()) if path.is_file() else []:
            if record.get("val_MAE") is not None:
                errors_by_phase.setdefault(record["phase"], {})[record["step"]] = record["val_MAE"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r:.200}). Delete it, or repeat the run.") from error
    for errors in reversed(errors_by_phase.values()):
        if len(errors) > 1:
            # With few validations, the first one stands in for the state before the last fifth.
            boundary = max(min(errors), round((1 - _FINAL_FRACTION) * max(errors)))
            earlier_best = min(error for step, error in errors.items() if step <= boundary)
            return min(errors.values()) < (1 - MIN_IMPROVEMENT) * earlier_best
    return False
