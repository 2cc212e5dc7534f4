"""Loads pickles of arrays and built-in types without running code from the file."""

import codecs
import io
import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from basicts_ext.errors import UserError

# The modules of these functions differ between NumPy versions, so take them from `__reduce__`.
_ALLOWED_NUMPY_GLOBALS: dict[str, Any] = {
    "ndarray": np.ndarray,
    "matrix": np.ndarray,
    "dtype": np.dtype,
    "_reconstruct": np.zeros(1).__reduce__()[0],
    "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "scalar": np.float64(0).__reduce__()[0],
}
_ALLOWED_STDLIB_GLOBALS: dict[tuple[str, str], Any] = {
    ("_codecs", "encode"): codecs.encode,
    ("collections", "OrderedDict"): OrderedDict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = (
            _ALLOWED_NUMPY_GLOBALS.get(name)
            if module.partition(".")[0] == "numpy"
            else _ALLOWED_STDLIB_GLOBALS.get((module, name))
        )
        if allowed is None:
            raise UserError(
                f"The pickle references {module}.{name}, but only arrays and built-in types are allowed. "
                "Save the graph as CSV, .npy or .npz."
            )
        return allowed


def load_restricted_pickle(file: IO[bytes]) -> Any:
    data = file.read()
    try:
        return _RestrictedUnpickler(io.BytesIO(data), encoding="latin1").load()  # the published graphs are Python 2's
    except Exception as error:  # a damaged pickle can raise anything
        if data.count(b"\n") == data.count(b"\r\n") > 0:
            raise UserError(
                "The pickle has Windows line endings (CRLF), which Git's autocrlf or a text-mode copy adds. "
                "Download it again as a binary file, or convert the line endings to LF with dos2unix."
            ) from error
        if isinstance(error, UserError):
            raise
        raise UserError(f"The pickle is damaged ({error}).") from error
