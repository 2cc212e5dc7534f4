"""The `basicts` command. Commands import the library lazily, so that `--help` does not import torch or pandas."""

import io
import sys
from collections.abc import Callable

import typer

from basicts_ext.cli import benchmark, data, experiments, predict, pretrain, runs, tune
from basicts_ext.cli.process import raise_gc_threshold
from basicts_ext.errors import UserError, use_command_line_spelling
from basicts_ext.utils.dependencies import MissingBasicTSError, translate_missing_basicts

app = typer.Typer(
    help="Traffic forecasting on BasicTS.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
_COMMANDS: dict[str, Callable] = {
    "run": runs.run,
    "eval": runs.evaluate,
    "predict": predict.write_forecast,
    "backtest": predict.run_backtest,
    "update": predict.update_model,
    "pretrain": pretrain.pretrain_model,
    "report": experiments.write_report,
    "models": runs.models,
    "bench": benchmark.run_benchmark,
    "tune": tune.search_settings,
    "leaderboard": benchmark.print_leaderboards,
    "experiment": experiments.run_experiment,
    "submit": benchmark.write_bundle,
    "verify": benchmark.verify_bundle,
    "demo": runs.demo,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(data.app, name="data")


def main() -> None:
    raise_gc_threshold()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be unable to encode a sensor id
    with use_command_line_spelling():
        try:
            with translate_missing_basicts():
                app()
        except (UserError, OSError, MissingBasicTSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
