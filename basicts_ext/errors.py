"""The error that bad input raises."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

IRREGULAR_FLAGS = {"covariates": "--covariate", "past_covariates": "--past-covariate"}
_OPTION_REGEX = re.compile(
    r"^.*basicts data .*$"  # a command to run keeps its flags
    r"|(?<![^\s(])(?P<flag>--(?:(?:time|sensor|value)-column|(?:past-)?covariate|holidays|no-clean|start|freq|aggregate"
    r"|null|split|date-order|decimal|encoding|timezone|duplicates|missing-value|key|sensor-ids|graph(?:-values)?))(?![\w-])"
    r"(?: (?:'(?P<quoted>[^']*)'|(?P<word>[.,](?= )|(?:-?\d(?:[\w:.-]*\w)?|cp\d+|inf|sum|mean|count|first|last|zero|nan"
    r"|dmy|mdy|ymd|distance|weight)\b)))?",
    re.MULTILINE,
)
_is_command_line = False


class UserError(ValueError):
    """Bad input. The message names the cause and the way out; the command prints it and exits with status 2.

    Write reading options as flags. In Python, the message shows them as keywords.
    """

    def __str__(self) -> str:
        return spell_options(super().__str__())


class UnknownNameError(UserError):
    """A name is not among the known ones."""


@contextmanager
def use_command_line_spelling() -> Iterator[None]:
    """Make messages name flags instead of keywords."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = previous


def spell_options(message: str) -> str:
    """Rewrite reading flags as keywords, such as `--freq 1h` as `freq='1h'`, unless a command is running."""
    return message if _is_command_line else _OPTION_REGEX.sub(_format_keyword, message)


def _format_keyword(match: re.Match[str]) -> str:
    flag, value = match["flag"], match["word"] or match["quoted"]
    if flag is None:
        return match[0]
    if flag == "--no-clean":
        return match[0].replace(flag, "clean=False")
    keyword = next((name for name, each in IRREGULAR_FLAGS.items() if each == flag), flag[2:].replace("-", "_"))
    return f"{keyword}=" if value is None else f"{keyword}={value!r}"


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Build the error for a `name` that is not in `known`. It suggests the closest match, or else lists all."""
    by_case = {option.lower(): option for option in sorted(known)}
    if nearest := get_close_matches(name.lower(), by_case, n=1):
        return UnknownNameError(f"Unknown {kind} '{name}'. Did you mean '{by_case[nearest[0]]}'?")
    return UnknownNameError(f"Unknown {kind} '{name}'. Choose from: {', '.join(by_case.values()) or '(none)'}.")


def check_version(source: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise UserError(
            f"{source} has format version {version}, which is newer: this basicts-ext reads up to {max_version}. "
            "Upgrade basicts-ext."
        )
