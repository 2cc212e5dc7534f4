"""The demo, which trains on synthetic data and needs no download."""

import math
import tempfile
from pathlib import Path
from typing import Any

from basicts_ext.config.config import Config
from basicts_ext.data.storage import store
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.report.page import NAIVE_BASELINES, write_report
from basicts_ext.runs import launcher
from basicts_ext.runs.directory import Result
from basicts_ext.utils.progress import ProgressReporter

_STEPS_PER_PRETRAINING_STEP = 3
_TEST_STRIDE = 5  # coprime with the steps of a day, so that the windows start at all times


def run_demo(step_count: int, minutes: float | None, report_path: Path) -> list[Result]:
    """Return the results of the naive baselines and STOT on synthetic data. Only `report_path` is kept on disk.

    STOT trains for `minutes` if that is given. Otherwise it takes `step_count` steps, whatever the machine's load.
    """
    series = simulate_traffic()
    pretraining_step_count = math.ceil(step_count / _STEPS_PER_PRETRAINING_STEP)
    budget: dict[str, Any] = {"num_steps": step_count, "pretrain_steps": pretraining_step_count}
    configs = [Config(model, series.name, test_stride=_TEST_STRIDE) for model in NAIVE_BASELINES]
    budget = budget if minutes is None else {"minutes": minutes}
    # Only live forecasts use the refitted weights, and the demo makes none.
    configs.append(Config("STOT", series.name, test_stride=_TEST_STRIDE, validations=3, refit=False, **budget))
    with tempfile.TemporaryDirectory() as temp_directory:
        data_root, runs_root = Path(temp_directory, "data"), Path(temp_directory, "runs")
        store.save_dataset(series, data_root)
        results = [launcher.run_training(cfg, data_root, runs_root / cfg.model_name)[0] for cfg in configs]
        write_report([runs_root], data_root, report_path, ProgressReporter())
    return results
