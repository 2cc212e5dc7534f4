"""Inputs other than the readings, such as the weather."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Covariate:
    """A variable with the same rows as `Series.values`."""

    name: str
    values: np.ndarray = field(repr=False)  # float32 (T, 1) if shared by all sensors, else (T, N); NaN is missing
    is_future: bool  # True if it is also known after the last reading
    categories: tuple[str, ...] | None = None  # if categorical, `values` holds indices into these
