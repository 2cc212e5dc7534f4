"""`basicts pretrain`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from basicts_ext.cli.options import DEFAULT_DATA_ROOT, DataOption, JsonOption, SetOption, split_names
from basicts_ext.cli.process import configure_process_memory


def pretrain_model(
    datasets: Annotated[str, typer.Option(help="Names, separated by commas.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The run directory.")],
    minutes: Annotated[float | None, typer.Option(help="Wall-clock budget for training.")] = None,
    settings: SetOption = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Train on this many of this machine's GPUs.")] = None,
    data_root: DataOption = DEFAULT_DATA_ROOT,
    as_json: JsonOption = False,
) -> None:
    """Pre-train AnalogNet on the training splits of many data sets. The same command resumes."""
    names = split_names(datasets, "--datasets")
    from basicts_ext.cli.tables import print_metrics
    from basicts_ext.runs.pretraining import build_pretraining_config, run_pretraining
    from basicts_ext.utils.distributed import init_distributed, launch_on_gpus
    from basicts_ext.utils.fields import parse_assignments

    if gpus:
        launch_on_gpus(gpus, sys.argv[1:])
    configure_process_memory()
    overrides: dict[str, Any] = parse_assignments(settings or []) | ({} if minutes is None else {"minutes": minutes})
    cfg = build_pretraining_config(overrides)
    with init_distributed(cfg.device) as group:
        result = run_pretraining(cfg, names, data_root, output_directory, group)
    if not group.is_rank_zero:
        return
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        rows = {name: {"MAE": error} for name, error in result["last_validation_MAE"].items()}
        print_metrics(f"{result['model']} after {result['steps']} steps: validation windows", "Data set", rows)
    print(f"Run directory: {output_directory}", file=sys.stderr)
