"""The rows of one table, parsed but not yet aligned to a regular step."""

from dataclasses import dataclass

import numpy as np

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.readers.tabular.dates import Timestamps


@dataclass(frozen=True)
class ParsedTable:
    """R rows in any order. A wide table has K sensors in each row and one channel; a long one has K = 1."""

    timestamps: Timestamps  # the distinct times
    time_codes: np.ndarray  # (R,) indices into `timestamps`
    sensors: tuple[str, ...]
    sensor_codes: np.ndarray  # (1, K) or (R, 1) indices into `sensors`
    values: np.ndarray  # (R, K, C) float32; empty if the table has only covariates
    channels: tuple[str, ...] | None = None  # None for a wide table
    has_ids: bool = True
    covariates: tuple[Covariate, ...] = ()  # with values of shape (R,)
    is_counted: bool = False  # each row is an event, and `values` holds ones
    duplicates_advice: str | None = None  # replaces the general advice if readings conflict

    @property
    def row_sensor_codes(self) -> np.ndarray:
        """The (R,) index of each row's first sensor."""
        return np.broadcast_to(self.sensor_codes[:, 0] if self.sensors else 0, self.time_codes.shape)


def make_wide_table(
    timestamps: Timestamps, time_codes: np.ndarray, sensors: list[str], values: np.ndarray
) -> ParsedTable:
    return ParsedTable(timestamps, time_codes, tuple(sensors), np.arange(len(sensors))[None], values[..., None])
