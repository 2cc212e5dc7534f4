"""From data set names to a pre-trained model in a run directory."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from basicts_ext.config.config import Config, apply_overrides, assign_settings, get_settings
from basicts_ext.config.validation import validate_config
from basicts_ext.data.cleaning.cleaner import clean_series, should_clean
from basicts_ext.errors import UserError
from basicts_ext.models.analog.config import BLOCK_LEN, PRETRAINING_DEFAULTS
from basicts_ext.models.base import ModelConfig
from basicts_ext.runners.pretraining import PretrainingRunner
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import (
    FORMAT_VERSION,
    Result,
    RunSpec,
    RunStatus,
    get_run_status,
    lock_run_directory,
    read_result,
)
from basicts_ext.training import memory
from basicts_ext.training.global_state import preserve_global_state
from basicts_ext.training.loop import DivergenceError, RunContext
from basicts_ext.utils import devices
from basicts_ext.utils.distributed import SINGLE_PROCESS, DistributedContext
from basicts_ext.utils.io import write_json
from basicts_ext.utils.progress import ProgressReporter

_FIXED_SETTINGS = {
    "pretrained",
    "sensor_embeddings",
    "fine_tune",
    "output_len",
    "test_stride",
    "save_results",
    "eval_after_train",
    "use_covariates",
}


def build_pretraining_config(overrides: dict[str, Any]) -> Config:
    cfg = Config("AnalogNet")
    assign_settings(cfg, PRETRAINING_DEFAULTS | {"output_len": BLOCK_LEN})
    apply_overrides(cfg, overrides)
    for name in cfg.explicit_settings & _FIXED_SETTINGS:
        raise UserError(f"{name} would have no effect on pre-training. Leave it out.")
    validate_config(cfg)
    cfg.model_config.update(output_len=BLOCK_LEN, covariates=[])
    cfg["shape"] = ModelConfig(output_len=BLOCK_LEN)
    return cfg


def run_pretraining(
    cfg: Config,
    dataset_names: Sequence[str],
    data_root: Path,
    run_directory: Path,
    group: DistributedContext = SINGLE_PROCESS,
) -> Result:
    """Pre-train and write a run directory. A directory that holds this run is read if complete, else resumed."""
    reporter = ProgressReporter(quiet=not group.is_rank_zero)
    datasets = [launcher.open_dataset_on_all_ranks(name, data_root, group) for name in dict.fromkeys(dataset_names)]
    content = {
        "format_version": FORMAT_VERSION,
        "model": cfg.model_name,
        "dataset": ",".join(each.name for each in datasets),
    }
    content |= {"fingerprint": [each.fingerprint for each in datasets], "preset": cfg.preset, "processes": group.size}
    spec = RunSpec(content | {"settings": get_settings(cfg)})
    launcher.check_same_spec(spec, group)
    if group.run_on_rank_zero(lambda: get_run_status(run_directory, spec, may_extend=True)) is RunStatus.COMPLETE:
        reporter.log(f"{run_directory} already holds this run. Delete it, or choose another --out, to train again.")
        return group.run_on_rank_zero(lambda: read_result(run_directory / "result.json"))

    datasets = [
        clean_series(each, each.bounds[0]) if (should_clean(each) if cfg.clean == "auto" else cfg.clean) else each
        for each in datasets
    ]
    with ExitStack() as stack:
        group.run_on_rank_zero(lambda: stack.enter_context(lock_run_directory(run_directory, spec)))
        directory = run_directory if group.is_rank_zero else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with preserve_global_state(devices.choose_device(cfg.device)), memory.translate_oom_errors():
            runner = PretrainingRunner(cfg, datasets, RunContext(directory, reporter, group, resumable=True))
            runner.train()
        runner.trained.settings = {"preset": cfg.preset, **get_settings(cfg)}
        group.run_on_rank_zero(lambda: launcher.save_model_and_history(runner.trained, runner.history, run_directory))
        if runner.divergence:
            raise DivergenceError(f"{runner.divergence} The best model before that is kept in {run_directory}.")
        result = {
            "format_version": FORMAT_VERSION,
            "model": cfg.model_name,
            "pretrained_on": runner.trained.metadata.pretrained_on,
            "parameters": sum(weight.numel() for weight in runner.model.parameters()),
            "steps": runner.global_steps,
            "seconds": runner.seconds,
            "training_hardware": devices.describe_hardware(runner.device, runner.dtype) | {"processes": group.size},
            **runner.extra_results,
        }
        group.run_on_rank_zero(lambda: write_json(run_directory / "result.json", result))
    return result
