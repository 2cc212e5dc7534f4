"""Searches settings with Optuna, by validation MAE. No trial is tested."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from basicts_ext.benchmark.search_space import SearchSpace, parse_search_space
from basicts_ext.config.config import Config, apply_overrides, get_settings
from basicts_ext.config.validation import validate_config
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import FORMAT_VERSION, RunSpec, build_default_name, read_run_json
from basicts_ext.utils.io import write_json
from basicts_ext.utils.progress import ProgressReporter

STUDY_FILENAME = "study.json"
_RANDOM_TRIAL_COUNT = 5  # before the TPE sampler has enough scores to fit
_UNSEARCHABLE_SETTINGS = {
    **dict.fromkeys(("horizon", "output_len", "clean"), "it changes the targets, so the scores would not compare"),
    **dict.fromkeys(("eval_after_train", "test_stride", "save_results"), "a search does not test"),
}
# `settings`, the name of its `run` directory and, once it has ended, `val_MAE` or `error`.
type Trial = dict[str, Any]


def tune_settings(
    cfg: Config,
    search: dict[str, str],
    trial_count: int,
    data_root: Path,
    output_directory: Path | None = None,
    reporter: ProgressReporter | None = None,
) -> tuple[list[Trial], Path]:
    """Run trials until the study has `trial_count`, and return them, best first, with the study's directory.

    `search` maps each setting to its space, as `--search` spells it. The same call resumes an interrupted study.
    """
    if find_spec("optuna") is None:
        raise UserError("Tuning needs Optuna. Install the extra 'tune', or run: pip install optuna")
    reporter = reporter or ProgressReporter()
    cfg = _apply_settings(cfg, {"eval_after_train": False})
    spaces = _parse_spaces(cfg, search)
    series = open_dataset(cfg.dataset_name, Path(cfg.data_directory or data_root))
    spec = launcher.build_run_spec(cfg, series)
    spec["search"] = json.loads(json.dumps({key: asdict(space) for key, space in spaces.items()}))
    directory = output_directory or Path("checkpoints/tune", build_default_name(spec))
    trial_count = int(min(trial_count, math.prod(space.count_values() for space in spaces.values())))

    with _lock_study(directory):
        trials = _read_trials(directory, spec)

        def save_study() -> None:
            study = {"format_version": FORMAT_VERSION, "spec": spec, "trials": trials}
            write_json(directory / STUDY_FILENAME, study)

        for index in range(trial_count):
            if index == len(trials):
                trials.append(
                    {"run": f"trial_{index + 1:03d}", "settings": _suggest_settings(spaces, trials, cfg.seed)}
                )
                save_study()
            trial = trials[index]
            if not _has_ended(trial):
                reporter.log(f"Trial {index + 1} of {trial_count}: {format_settings(trial['settings'])}")
                trial |= _run_trial(cfg, trial["settings"], data_root, directory / trial["run"], reporter)
                save_study()
    return sorted(filter(_has_ended, trials), key=lambda trial: trial.get("val_MAE", math.inf)), directory


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _has_ended(trial: Trial) -> bool:
    return "val_MAE" in trial or "error" in trial


def _apply_settings(cfg: Config, settings: dict[str, Any]) -> Config:
    cfg = deepcopy(cfg)
    apply_overrides(cfg, settings)
    return cfg


def _parse_spaces(cfg: Config, search: dict[str, str]) -> dict[str, SearchSpace]:
    """Parse each space, and validate its choices or bounds as values of the setting."""
    if not search:
        raise UserError("Give at least one --search KEY=SPACE, such as lr=1e-4:1e-2:log.")
    settings, spaces = get_settings(cfg), {}
    for key, text in sorted(search.items()):
        if key in _UNSEARCHABLE_SETTINGS:
            raise UserError(f"{key} cannot be searched: {_UNSEARCHABLE_SETTINGS[key]}.")
        if key not in settings:
            raise make_unknown_name_error(f"setting of {cfg.model_name}", key, settings)
        spaces[key] = parse_search_space(key, text, settings[key])
        for value in spaces[key].values:
            validate_config(_apply_settings(cfg, {key: value}))
    return spaces


@contextmanager
def _lock_study(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock", blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another search is writing to {directory}. Wait for it, or choose another --out.") from None
    with lock:
        yield


def _read_trials(directory: Path, spec: RunSpec) -> list[Trial]:
    """Return the stored trials. A directory with another study or with other files is refused."""
    if not (directory / STUDY_FILENAME).is_file():
        if any(not path.name.startswith(".") for path in directory.iterdir()):
            raise UserError(f"{directory} holds other files. Choose another --out.")
        return []
    study = read_run_json(directory / STUDY_FILENAME)
    for key, (stored_value, _) in spec.find_differences(study["spec"]).items():
        difference = {"search": "other --search spaces", "fingerprint": "other data"}.get(key, f"{key}={stored_value}")
        raise UserError(f"{directory} holds a search with {difference}. Choose another --out.")
    return study["trials"]


def _suggest_settings(spaces: dict[str, SearchSpace], trials: list[Trial], seed: int) -> dict[str, Any]:
    """Return settings that no trial had. They depend only on the arguments, so no sampler state has to be stored."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: space.build_distribution() for key, space in spaces.items()}
    sampler_seed = int.from_bytes(hashlib.sha256(f"{seed},{len(trials)}".encode()).digest()[:4])
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, seed=sampler_seed)
    )
    for trial in trials:  # an infinite error steers the sampler away from settings that failed
        value = trial.get("val_MAE", math.inf)
        study.add_trial(optuna.trial.create_trial(params=trial["settings"], distributions=distributions, value=value))
    while True:
        settings = study.ask(distributions).params
        if all(settings != trial["settings"] for trial in trials):
            return settings
        if isinstance(study.sampler, optuna.samplers.TPESampler):  # it would keep suggesting the best choices
            study.sampler = optuna.samplers.RandomSampler(sampler_seed)


def _run_trial(
    cfg: Config, settings: dict[str, Any], data_root: Path, run_directory: Path, reporter: ProgressReporter
) -> dict[str, Any]:
    try:
        cfg = _apply_settings(cfg, settings)
        result, _ = launcher.run_training(cfg, data_root, run_directory, ProgressReporter(quiet=True))
    except UserError as error:  # such as divergence, or settings that do not combine
        reporter.log(f"Failed: {error}")
        return {"error": str(error)}
    reporter.log(f"Validation MAE {result['validation']['MAE']:.5g}")
    return {"val_MAE": result["validation"]["MAE"]}
