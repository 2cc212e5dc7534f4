"""`basicts tune`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from basicts_ext.cli.options import DEFAULT_DATA_ROOT, DataOption, JsonOption, SetOption
from basicts_ext.cli.process import configure_process_memory
from basicts_ext.errors import UserError


def search_settings(
    model: Annotated[str, typer.Option(help="A name from `basicts models`, or a config file.")],
    dataset: Annotated[str, typer.Option(help="A name from `basicts data list`.")],
    search: Annotated[
        list[str],
        typer.Option(metavar="KEY=SPACE", help="A setting and its values: LOW:HIGH, LOW:HIGH:log or A,B,C."),
    ],
    trial_count: Annotated[int, typer.Option("--trials", min=1, help="The total number of trials.")] = 20,
    minutes: Annotated[float | None, typer.Option(help="Each trial's time limit; by default a fixed schedule.")] = None,
    horizon: Annotated[str | None, typer.Option(help="Steps to forecast, or a duration such as 1D.")] = None,
    seed: Annotated[int | None, typer.Option(help="The seed of the sampler and of every trial; 1 unless set.")] = None,
    settings: SetOption = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The study's directory; by default one in checkpoints/tune.")
    ] = None,
    data_root: DataOption = DEFAULT_DATA_ROOT,
    as_json: JsonOption = False,
) -> None:
    """Search settings with Optuna, by validation MAE. The same command resumes the search."""
    from basicts_ext.benchmark.tuning import format_settings, tune_settings
    from basicts_ext.cli.tables import print_table
    from basicts_ext.config.config import apply_overrides
    from basicts_ext.config.loader import is_config_path, load_model_config
    from basicts_ext.utils.fields import parse_assignments

    options = {"horizon": horizon, "minutes": minutes, "seed": seed}
    overrides = parse_assignments(settings or []) | {key: value for key, value in options.items() if value is not None}
    if "eval_after_train" in overrides:
        raise UserError("eval_after_train cannot be set: a search does not test.")
    spaces: dict[str, str] = {}
    for assignment in search:
        key, _, space = (part.strip() for part in assignment.partition("="))
        if key in spaces or key in overrides:
            raise UserError(f"{key} is given twice. Search it once, or set it.")
        spaces[key] = space
    configure_process_memory()
    cfg = load_model_config(model, dataset, data_root)
    apply_overrides(cfg, overrides)
    trials, directory = tune_settings(cfg, spaces, trial_count, data_root, output_directory)
    best = trials[0]
    if "error" in best:
        raise UserError(f"Every trial in {directory} failed. The first: {best['error']}")
    if as_json:
        return print(json.dumps({"directory": str(directory), "best": best, "trials": trials}, indent=1))
    rows = (
        [trial["run"], format_settings(trial["settings"]), "failed" if "error" in trial else f"{trial['val_MAE']:.5g}"]
        for trial in trials
    )
    print_table(f"{cfg.model_name} on {dataset}", ["Trial", "Settings", "Validation MAE"], rows)
    print("Best settings:", shlex.join(f"--set={key}={value}" for key, value in best["settings"].items()))
    arguments = [str(directory / best["run"]), *["-c", model] * is_config_path(model)]
    arguments += ["--data", str(data_root)] * (data_root != DEFAULT_DATA_ROOT)
    print(f"Test that trial with: basicts eval {shlex.join(arguments)}")
