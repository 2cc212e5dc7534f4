"""Runs models x data sets x seeds, each in its own subprocess so that a crash does not stop the other runs."""

import json
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from basicts_ext.config.basicts05_imports import is_basicts05_config
from basicts_ext.config.config import Config, apply_overrides, apply_preset, get_settings
from basicts_ext.config.loader import is_config_path, load_model_config
from basicts_ext.config.validation import get_inapplicable_settings
from basicts_ext.data.series import Series
from basicts_ext.data.storage.download import open_dataset
from basicts_ext.errors import UserError, make_unknown_name_error
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import RunStatus, get_run_status
from basicts_ext.utils.progress import ProgressReporter

DEFAULT_HORIZON = 12


@dataclass(frozen=True)
class Job:
    model: str  # a registered name, or the path of a config file
    dataset: str
    run_directory: Path
    settings: dict[str, Any] = field(default_factory=dict)
    preset: str | None = None

    def build_config(self, data_root: Path | None = None) -> Config:
        cfg = load_model_config(self.model, self.dataset, data_root)
        if self.preset:
            apply_preset(cfg, self.preset)
        apply_overrides(cfg, self.settings)
        return cfg

    def build_command(self, data_root: Path) -> list[str]:
        options = {
            "config" if is_config_path(self.model) else "model": self.model,
            "dataset": self.dataset,
            "preset": self.preset,
            "out": self.run_directory,
            "data": data_root,
        }
        flags = [f"--{key}={value}" for key, value in options.items() if value]
        overrides = [f"--set={key}={value}" for key, value in self.settings.items()]
        # Without -P, the `basicts` directory of a BasicTS clone in the working directory would replace the package.
        return [sys.executable, "-P", "-m", "basicts_ext", "run", *flags, *overrides]


def plan_jobs(
    models: Sequence[str],
    datasets: Sequence[str],
    seed_count: int,
    settings: dict[str, Any],
    output_directory: Path,
    data_root: Path | None = None,
) -> list[Job]:
    """Return one job per model, data set and seed, ordered by seed so that an interrupted bench covers every model.

    A BasicTS 0.5 config runs only on the data set that it was written for.
    """
    configs = {model: load_model_config(model, data_root=data_root) for model in models}
    jobs: dict[Path, Job] = {}
    for (model, cfg), model_settings in zip(
        configs.items(), _distribute_settings(configs.values(), settings), strict=True
    ):
        name, model_datasets = model, list(datasets)
        if not is_config_path(model):
            model_settings = {"horizon": DEFAULT_HORIZON} | model_settings
        else:
            name = f"{cfg.model_name}-{Path(model).stem}"
            if is_basicts05_config(Path(model)):
                if cfg.dataset_name not in datasets:
                    raise UserError(f"{model} builds its model for {cfg.dataset_name}. Add that to --datasets.")
                model_datasets = [cfg.dataset_name]
        for seed, dataset in product(range(1, seed_count + 1), model_datasets):
            job = Job(
                model, dataset, output_directory / f"{name}_{dataset}_seed{seed}", model_settings | {"seed": seed}
            )
            if (other := jobs.setdefault(job.run_directory, job)) != job:
                raise UserError(f"{other.model} and {model} would share {job.run_directory}. Rename one of the files.")
    return sorted(jobs.values(), key=lambda job: (job.settings["seed"], datasets.index(job.dataset)))


def distribute_settings(models: Sequence[str], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return, for each model, the `settings` that apply to it. A setting that applies to no model is refused."""
    return _distribute_settings([Config(model) for model in models], settings)


def _distribute_settings(configs: Collection[Config], settings: dict[str, Any]) -> list[dict[str, Any]]:
    distributed = []
    for cfg in map(deepcopy, configs):
        known = {"horizon", *get_settings(cfg)}
        applicable = {key: value for key, value in settings.items() if key in known}
        apply_overrides(cfg, applicable)
        for key in get_inapplicable_settings(cfg):
            applicable.pop(key, None)
        distributed.append(applicable)
    for key in settings.keys() - set().union(*distributed):
        known = {"horizon"}.union(*map(get_settings, configs))
        if key in known:
            names = dict.fromkeys(cfg.model_name for cfg in configs)
            raise UserError(f"{key} would have no effect on {', '.join(names)}. Leave it out.")
        raise make_unknown_name_error("setting", key, known)
    return distributed


def run_jobs(
    jobs: Sequence[Job], data_root: Path, worker_count: int | None, reporter: ProgressReporter
) -> dict[Path, str]:
    """Run the unfinished jobs, and return the error message of each failed one, keyed by run directory.

    All configs are validated, and all data sets downloaded, before the first run starts.
    """
    pending_jobs = _find_pending_jobs(jobs, data_root, reporter)
    reporter.log(f"{len(jobs)} runs, of which {len(jobs) - len(pending_jobs)} are already finished")

    idle_environments: SimpleQueue[dict[str, str]] = SimpleQueue()
    for environment in build_worker_environments(worker_count):
        idle_environments.put(environment)

    def run_job(job: Job) -> str | None:
        environment = idle_environments.get()
        try:
            reporter.log(f"Starting {job.run_directory.name}")
            return _run_in_subprocess(job, data_root, environment)
        finally:
            idle_environments.put(environment)

    pool = ThreadPoolExecutor(idle_environments.qsize())
    try:
        errors = list(pool.map(run_job, pending_jobs))
    finally:
        pool.shutdown(cancel_futures=True)  # so that queued jobs do not start after Ctrl-C
    return {job.run_directory: error for job, error in zip(pending_jobs, errors, strict=True) if error}


def _find_pending_jobs(jobs: Sequence[Job], data_root: Path, reporter: ProgressReporter) -> list[Job]:
    """Validate every job, and return the unfinished ones, without covariates for the models that cannot use them."""
    open_series, log_once = lru_cache(maxsize=1)(open_dataset), cache(reporter.log)
    pending_jobs: dict[int, Job] = {}
    models_by_spec: dict[str, str] = {}
    for index, job in sorted(enumerate(jobs), key=lambda item: item[1].dataset):  # to open each data set once
        cfg = job.build_config(data_root)
        series = open_series(job.dataset, Path(cfg.data_directory or data_root))
        if _should_drop_covariates(cfg, series):
            log_once(f"{cfg.model_name} cannot use the covariates of {job.dataset}, so it gets use_covariates=false.")
            job = replace(job, settings=job.settings | {"use_covariates": False})
            apply_overrides(cfg, job.settings)
        spec = launcher.build_run_spec(launcher.adopt_earlier_release(cfg, job.run_directory), series)
        if (other_model := models_by_spec.setdefault(json.dumps(spec), job.model)) != job.model:
            raise UserError(
                f"{other_model} and {job.model} have the same model name and settings, so they would share a "
                "leaderboard row. Give each model its own name."
            )
        if get_run_status(job.run_directory, spec) is not RunStatus.COMPLETE:
            pending_jobs[index] = job
    return [pending_jobs[index] for index in sorted(pending_jobs)]


def _should_drop_covariates(cfg: Config, series: Series) -> bool:
    is_default = cfg.use_covariates and "use_covariates" not in cfg.explicit_settings
    return bool(series.covariates) and is_default and not getattr(cfg.model, "supports_covariates", False)


def build_worker_environments(worker_count: int | None) -> Iterator[dict[str, str]]:
    """Yield each worker's environment variables: an equal number of CPU threads, and a GPU assigned round-robin.

    `worker_count` defaults to the number of GPUs, or to 1 if there are none.
    """
    if worker_count is not None and worker_count < 1:
        raise UserError(f"--jobs must be at least 1, not {worker_count}.")
    gpu_count = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible_devices.split(",")[:gpu_count] if visible_devices else [str(index) for index in range(gpu_count)]
    worker_count = worker_count or max(1, gpu_count)
    for index in range(worker_count):
        environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // worker_count))}
        yield environment | ({"CUDA_VISIBLE_DEVICES": gpu_ids[index % gpu_count]} if gpu_count else {})


def _run_in_subprocess(job: Job, data_root: Path, environment: dict[str, str]) -> str | None:
    """Return the error message if the job fails, else None."""
    log_path = job.run_directory.with_name(f"{job.run_directory.name}.log")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    command = job.build_command(data_root)
    with log_path.open("ab") as log_file:
        exit_code = subprocess.run(command, stdout=log_file, stderr=log_file, env=os.environ | environment).returncode
    if exit_code == 0:
        return None
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"{last_line if exit_code > 0 else f'terminated by signal {-exit_code}'} (see {log_path})"
