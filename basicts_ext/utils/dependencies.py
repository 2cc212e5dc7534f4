"""Error messages for packages that an installation may lack."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from subprocess import list2cmdline

BASICTS_REQUIREMENT = "basicts==1.1.0"


class MissingBasicTSError(ModuleNotFoundError):
    """BasicTS is installed by a command of its own, which the user has not run."""


def format_install_command(arguments: str) -> str:
    """Return the command that installs into this interpreter's environment. One that uv created has no pip."""
    python = list2cmdline([sys.executable]) if sys.platform == "win32" else shlex.quote(sys.executable)
    return f"{python} -m pip install {arguments}" if find_spec("pip") else f"uv pip install -p {python} {arguments}"


@contextmanager
def translate_missing_basicts() -> Iterator[None]:
    """Replace a failed import of BasicTS by an error with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "basicts" or find_spec("basicts"):
            raise
        command = format_install_command(f"--no-deps {BASICTS_REQUIREMENT}")
        raise MissingBasicTSError(f"BasicTS is not installed. Run: {command}", name="basicts") from None
