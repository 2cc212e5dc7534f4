"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from basicts_ext.errors import UserError

DEFAULT_DATA_ROOT = Path("datasets")
DataOption = Annotated[
    Path, typer.Option("--data", envvar="BASICTS_DATA", help="The directory that contains the data sets.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
SeedsOption = Annotated[int, typer.Option("--seeds", min=1, help="The number of seeds; runs use seeds 1 to N.")]
JobsOption = Annotated[
    int | None, typer.Option("--jobs", help="The number of parallel runs; by default one per GPU, else 1.")
]
ConfigsOption = Annotated[
    list[Path] | None,
    typer.Option("--config", "-c", help="A config file that defines your own model. Can be repeated."),
]
RunArgument = Annotated[Path, typer.Argument(help="A run directory, or a model.safetensors file.", show_default=False)]
RunDirectoriesArgument = Annotated[
    list[Path], typer.Argument(help="Run directories, or their parent directories.", show_default=False)
]


def register_config_models(config_paths: list[Path] | None, data_root: Path | None = None) -> None:
    """Register the models of `ConfigsOption`. Only BasicTS 0.5 configs read `data_root`."""
    if config_paths:
        from basicts_ext.config.loader import register_configs

        register_configs(*config_paths, data_root=data_root)


def split_names(text: str, flag: str) -> list[str]:
    if names := [name.strip() for name in text.split(",") if name.strip()]:
        return names
    raise UserError(f"{flag} needs at least one name.")
