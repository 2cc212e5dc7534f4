"""Distinguishes event records, such as trips, from readings. A period without an event is 0, not missing."""

import numpy as np
import pandas as pd

from basicts_ext.data.read_options import ReadOptions
from basicts_ext.data.readers.tabular.dates import MINUTE_US
from basicts_ext.data.readers.tabular.parsed_table import ParsedTable

_SAMPLED_SENSORS = 20
_MIN_INTERVALS = 3


def are_events(tables: list[ParsedTable], options: ReadOptions) -> bool:
    """Return whether a sensor's rows are irregular in time, or vary in number from one time to the next."""
    table = max(tables, key=lambda each: len(each.values))
    if table.is_counted:
        return True
    is_sampled = table.row_sensor_codes < _SAMPLED_SENSORS
    sensors, times = table.row_sensor_codes[is_sampled], table.timestamps.utc_times[table.time_codes[is_sampled]]
    values = pd.Series(table.values[is_sampled, 0, 0])
    cells = values.groupby([sensors, times]).agg(["size", "nunique"])
    # Unnamed lanes repeat every time equally often, and repeated rows repeat their values.
    has_varying_size = (cells["size"] != cells["size"].groupby(level=0).transform("median")).mean() > 0.2
    has_own_values = values.nunique() == 1 or (cells["nunique"] > 1).sum() > 0.3 * (cells["size"] > 1).sum()
    if has_varying_size and has_own_values and not options.duplicates:
        return True
    cell_sensors, cell_times = (cells.index.get_level_values(level).to_numpy() for level in (0, 1))
    intervals = np.diff(cell_times)[np.diff(cell_sensors) == 0]
    return are_irregular(intervals, has_repeats=bool((cells["nunique"] > 1).any()))


def are_irregular(intervals: np.ndarray, has_repeats: bool = False) -> bool:
    """Return whether most of the positive `intervals` differ from their median."""
    if len(intervals) < _MIN_INTERVALS or (np.gcd.reduce(intervals) >= 5 * MINUTE_US and not has_repeats):
        return False  # readings with many gaps still fall on a coarse step
    return np.isclose(intervals, np.quantile(intervals, 0.5, method="lower"), rtol=0.2).mean() < 0.5


def fill_empty_periods(values: np.ndarray) -> None:
    """Replace NaN with 0 in place, up to the last event. Later rows only hold future covariates."""
    event_rows = np.flatnonzero(~np.isnan(values).all(axis=(1, 2)))
    observed = values[: event_rows.max(initial=-1) + 1]
    observed[np.isnan(observed)] = 0
