"""Measures the wall time and peak memory of a Python process."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from basicts_ext import registry

SHORT_RUN_SETTINGS = {"num_steps": 10, "pretrain_steps": 10, "validations": 1, "eval_after_train": False}
# A child inherits its parent's peak memory, so a small intermediate process starts the measured one.
_WRAPPER_SCRIPT = """
import resource, subprocess, sys
status = subprocess.run([sys.executable, *sys.argv[1:]]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
sys.exit(status)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def select_model_settings(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the `pretrain_*` settings if `model` has no pre-training phase, because it would refuse them."""
    if registry.get_entry(model).runner.supports_pretraining:
        return settings
    return {key: value for key, value in settings.items() if not key.startswith("pretrain_")}


def run_python(*arguments: object) -> tuple[str, ResourceUsage]:
    """Run Python with `arguments`, and return its standard output and resource usage."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-S", "-c", _WRAPPER_SCRIPT, *map(str, arguments)], capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{process.stderr}")
    output, _, peak_megabytes = process.stdout.rstrip().rpartition("\n")
    return output, ResourceUsage(time.perf_counter() - start_time, float(peak_megabytes))


def run_basicts(*arguments: object) -> tuple[str, ResourceUsage]:
    return run_python("-m", "basicts_ext", *arguments)


def run_model(
    model: str, data_root: Path, output_directory: Path, settings: dict[str, Any]
) -> tuple[dict[str, Any], ResourceUsage]:
    """Run `basicts run` on the data set named Synthetic, and return its result and resource usage."""
    set_options = [f"--set={key}={value}" for key, value in select_model_settings(model, settings).items()]
    data_options = "--dataset", "Synthetic", "--data", data_root, "--out", output_directory
    output, usage = run_basicts("run", "--model", model, "--json", *data_options, *set_options)
    return json.loads(output), usage
