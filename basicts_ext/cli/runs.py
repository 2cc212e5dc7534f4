"""`basicts run`, `eval`, `models` and `demo`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from basicts_ext.cli.options import (
    DEFAULT_DATA_ROOT,
    ConfigsOption,
    DataOption,
    JsonOption,
    RunArgument,
    SetOption,
    register_config_models,
)
from basicts_ext.cli.process import configure_process_memory
from basicts_ext.errors import UserError

_DEMO_STEPS = 300


def _print_result(result: dict[str, Any], as_json: bool) -> None:
    from basicts_ext.cli.tables import print_result

    if as_json:
        print(json.dumps(result, indent=1))
    else:
        print_result(result)


def run(
    config: Annotated[Path | None, typer.Option("--config", "-c", help="A Python file that defines CFG.")] = None,
    model: Annotated[str | None, typer.Option(help="A name from `basicts models`.")] = None,
    dataset: Annotated[str | None, typer.Option(help="A name from `basicts data list`.")] = None,
    horizon: Annotated[str | None, typer.Option(help="Steps to forecast, or a duration such as 1D.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Wall-clock budget for all training phases.")] = None,
    seed: Annotated[int | None, typer.Option(help="The random seed; 1 unless set.")] = None,
    preset: Annotated[str | None, typer.Option(help="'paper' for a paper's own settings.")] = None,
    settings: SetOption = None,
    out: Annotated[Path | None, typer.Option(help="The run directory; by default a new one in checkpoints.")] = None,
    no_clean: Annotated[bool, typer.Option("--no-clean", help="Keep invalid readings.")] = False,
    gpus: Annotated[int | None, typer.Option(min=1, help="Train on this many of this machine's GPUs.")] = None,
    data: DataOption = DEFAULT_DATA_ROOT,
    as_json: JsonOption = False,
) -> None:
    """Train a model, test it, and write a run directory. The same command resumes a run that was stopped."""
    if (config is None) == (model is None) or (config is None and dataset is None):
        raise UserError("Give either -c CONFIG, or --model and --dataset.")
    from basicts_ext.config.config import Config, apply_overrides, apply_preset
    from basicts_ext.config.loader import load_config
    from basicts_ext.runs import launcher
    from basicts_ext.utils.distributed import init_distributed, launch_on_gpus
    from basicts_ext.utils.fields import parse_assignments

    if gpus:
        launch_on_gpus(gpus, sys.argv[1:])
    configure_process_memory()
    cfg = load_config(config, data, dataset) if config else Config(model or "", dataset or "")
    if preset:
        apply_preset(cfg, preset)
    options = {"output_len": horizon, "minutes": minutes, "seed": seed, "clean": False if no_clean else None}
    apply_overrides(
        cfg, parse_assignments(settings or []) | {key: value for key, value in options.items() if value is not None}
    )
    with init_distributed(cfg.device) as group:
        result, directory = launcher.run_training(cfg, data, out, group=group)
    if group.is_rank_zero:
        _print_result(result, as_json)
        print(f"Run directory: {directory}", file=sys.stderr)


def evaluate(
    run: RunArgument,
    missing: Annotated[float, typer.Option(help="The fraction of inputs to mask, such as 0.3.")] = 0.0,
    pattern: Annotated[str, typer.Option(help="How inputs are masked: point, block or sensor.")] = "point",
    settings: SetOption = None,
    config_paths: ConfigsOption = None,
    predictions: Annotated[
        Path | None, typer.Option(help="Export forecasts, quantiles and targets to a .npz, .parquet or .csv file.")
    ] = None,
    data: DataOption = DEFAULT_DATA_ROOT,
    as_json: JsonOption = False,
) -> None:
    """Score a trained model on its test windows."""
    from basicts_ext.runs import results
    from basicts_ext.utils.distributed import init_distributed
    from basicts_ext.utils.fields import parse_assignments

    configure_process_memory()
    register_config_models(config_paths, data)
    overrides = parse_assignments(settings or [])
    with init_distributed(overrides.get("device", "auto")) as group:
        result = results.evaluate_run(run, data, missing, pattern, overrides, group=group, predictions_path=predictions)
    if group.is_rank_zero:
        _print_result(result, as_json)


def models() -> None:
    """List the models."""
    from basicts_ext import registry
    from basicts_ext.cli.tables import print_table

    print_table("Models", ["Name", "From", "What"], registry.list_models(), justify="left")


def demo(
    steps: Annotated[int | None, typer.Option(min=1, help=f"STOT's training steps; {_DEMO_STEPS} unless set.")] = None,
    minutes: Annotated[float | None, typer.Option(help="A wall-clock budget instead of --steps.")] = None,
    report: Annotated[Path, typer.Option(help="The report to write.")] = Path("checkpoints/demo/report.html"),
) -> None:
    """Train STOT on a simulated road network, and compare it with the naive baselines."""
    if steps is not None and minutes is not None:
        raise UserError("Give either --steps or --minutes.")
    from basicts_ext.cli.demo import run_demo
    from basicts_ext.cli.tables import print_metrics

    configure_process_memory()
    results = run_demo(steps or _DEMO_STEPS, minutes, report)
    rows = {result["model"]: result["metrics"]["overall"] for result in results}
    print_metrics("Synthetic road network: test errors, averaged over 12 steps of 5 minutes", "Model", rows)
    print(f"Report: {report}")
