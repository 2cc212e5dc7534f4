"""Atomic file writes, and escaping of text for spreadsheets."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pandas as pd

from basicts_ext.errors import UserError

TEMP_FILE_GLOB = ".*.partial"  # left behind by a process that is killed during a write


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success. On failure, `path` is unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}. What was saved before is kept.") from error
    finally:
        temp_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def check_suffix(path: Path, suffixes: Sequence[str]) -> str:
    """Return the lower-case suffix of `path`, which must be one of `suffixes`."""
    if path.suffix.lower() not in suffixes:
        raise UserError(f"Cannot tell the format of {path}. End its name in one of: {', '.join(suffixes)}.")
    return path.suffix.lower()


def escape_spreadsheet_formulas(names: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each name that a spreadsheet would evaluate. Negative numbers stay as they are."""
    is_formula = names.str.match(r"\s*[=+\-@]") & ~names.str.fullmatch(r"-[\d.]+")
    return names.mask(is_formula, "'" + names)
