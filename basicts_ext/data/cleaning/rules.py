"""The rules that find markers, spikes and outage zeros. Each series is judged alone, by its earlier readings.

Arrays are (series, time). A cheap test on all readings selects candidates, and only those are compared with the same
time on earlier days. Thresholds are multiples of the series' own range and resolution, so they do not depend on units.
"""

from enum import IntEnum

import numpy as np

from basicts_ext.data.cleaning.reference import UsualRange, compute_usual_range, select_quantile

_NINES = [10**digits - 1 for digits in range(3, 10)]
_POSITIVE_MARKERS = np.array([255, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1, *_NINES], dtype=np.float32)
_NEGATIVE_MARKERS = -np.array([1, 2, 9, 99, 2**15, 2**31, *_NINES], dtype=np.float32)
_MARKERS = np.concatenate([_POSITIVE_MARKERS, _NEGATIVE_MARKERS])
_EXTREME_SPREADS = 30  # this far outside the usual range, a reading is invalid even if it lasts
_SPIKE_MULTIPLIER = 3  # a spike exceeds the expected level by this many times that level, or the usual spread
_COUNT_NOISE = 20  # in units of the resolution: small counts vary by this much
_HISTORY_DAYS = np.array([*range(1, 15), 21, 28])
_SAME_WEEKDAY = np.flatnonzero(_HISTORY_DAYS % 7 == 0)

type Cells = tuple[np.ndarray, np.ndarray]  # series indices and rows


class Reason(IntEnum):
    MARKER = 1
    SPIKE = 2
    OUTAGE = 3
    PARTIAL = 4
    # The first two readings of a level that lasts are valid, but look like spikes until the third one is known.
    SHIFT_FIRST = 5
    SHIFT_SECOND = 6


def classify_readings(readings: np.ndarray, steps_per_day: float, first_origin: int) -> np.ndarray:
    """Return each reading's `Reason`, or 0. From `first_origin` on, a later row can only turn SPIKE into SHIFT."""
    series_count, row_count = readings.shape
    block_size = int(np.clip(round(steps_per_day), 16, 1440))
    padded_count = -(-row_count // block_size) * block_size
    values = np.empty((series_count, padded_count), np.float32)
    values[:, :row_count], values[:, row_count:] = readings, np.nan
    blocks, reasons = values.reshape(series_count, -1, block_size), np.zeros(values.shape, np.uint8)
    first_origin = padded_count if first_origin >= row_count else first_origin

    # Marker codes are left out of the range, so that a long run of them cannot become usual.
    codes = _find_codes(values)
    code_values, values[codes] = values[codes], np.nan
    usual = compute_usual_range(blocks, first_origin)
    is_marker = _is_marker(code_values, codes, values, usual)
    reasons[codes], values[codes] = is_marker * Reason.MARKER, np.where(is_marker, np.nan, code_values)

    def flag(cells: Cells, reason: Reason) -> None:
        reasons[cells], values[cells] = reason, np.nan

    margin = _EXTREME_SPREADS * np.fmax(usual.spread, _COUNT_NOISE * usual.resolution)
    flag(_find_abrupt_runs(values, (blocks > (usual.high + margin)[..., None]).reshape(values.shape)), Reason.SPIKE)
    lower_limit = np.where(usual.low >= 0, 0, usual.low - margin)
    flag(_find_cells((blocks < lower_limit[..., None]).reshape(values.shape)), Reason.MARKER)
    day_steps = max(1.0, steps_per_day)
    flag(_find_outage_zeros(values, usual, day_steps, first_origin), Reason.OUTAGE)
    spikes, (series, rows) = _find_spikes(values, usual, day_steps, first_origin)
    reasons[spikes] = Reason.SPIKE
    reasons[series, rows + 1] = np.where(reasons[series, rows + 1] == Reason.SPIKE, Reason.SHIFT_SECOND, 0)
    reasons[series, rows] = Reason.SHIFT_FIRST
    return reasons[:, :row_count]


def _find_cells(mask: np.ndarray) -> Cells:
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _find_codes(values: np.ndarray) -> Cells:
    """Find the readings that equal a marker code. Only the few in the codes' range are looked up."""
    cells = _find_cells((values == 255) | (values >= 999) | (values < 0))
    return _select(cells, np.isin(values[cells], _MARKERS))


def _select(cells: Cells, mask: np.ndarray) -> Cells:
    return cells[0][mask], cells[1][mask]


def _concatenate(first: Cells, second: Cells) -> Cells:
    return np.r_[first[0], second[0]], np.r_[first[1], second[1]]


def _get_block_values(statistic: np.ndarray, cells: Cells, usual: UsualRange) -> np.ndarray:
    return statistic[cells[0], cells[1] // usual.block_size]


def _gather_history(values: np.ndarray, cells: Cells, lags: np.ndarray, first_origin: int = 0) -> np.ndarray:
    """Return the readings `lags` rows before each cell, (cell, *lags.shape).

    Before the series' start, it takes those as many rows after the cell, if they precede `first_origin`.
    """
    series, rows = (index.reshape(-1, *[1] * lags.ndim) for index in cells)
    earlier = rows - lags
    rows = np.where(earlier >= 0, earlier, rows + lags)
    is_known = ((earlier >= 0) & (lags > 0)) | ((earlier < 0) & (rows < first_origin))
    return np.where(is_known, values[series, rows * is_known], np.nan)


def _get_daily_lags(day_steps: float) -> np.ndarray:
    """Return (day, 3): the same time on each of `_HISTORY_DAYS`, and half an hour or one step to either side."""
    offset = max(1, round(day_steps / 48)) if day_steps >= 12 else 0
    return np.round(_HISTORY_DAYS * day_steps).astype(np.intp)[:, None] + [0, -offset, offset]


def _is_marker(code_values: np.ndarray, cells: Cells, values: np.ndarray, usual: UsualRange) -> np.ndarray:
    """A code is a marker if it lies outside the usual range, and the latest readings do not lead up to it."""
    low, high, spread = (_get_block_values(each, cells, usual) for each in (usual.low, usual.high, usual.spread))
    recent = _gather_history(values, cells, np.arange(1, 4))
    high, low = np.fmax(high, np.fmax.reduce(recent, axis=1)), np.fmin(low, np.fmin.reduce(recent, axis=1))
    is_outside = (code_values > high + spread) | (code_values < np.where(low >= 0, 0, low - spread))
    return np.where(np.isnan(high), (code_values < 0) | (code_values >= 9999), is_outside)


def _find_abrupt_runs(values: np.ndarray, is_extreme: np.ndarray) -> Cells:
    """Find the runs of extreme readings that start with a jump. A season can also leave the usual range, gradually."""
    cells = _find_cells(is_extreme)
    if not len(cells[0]):
        return cells
    recent = np.fmax.reduce(_gather_history(values, cells, np.arange(1, 4)), axis=1)
    starts = _select(cells, ~(values[cells] < (2 + _SPIKE_MULTIPLIER) * recent))
    return _select(cells := _extend_runs(starts, ~is_extreme & (values == values)), is_extreme[cells])


def _find_spikes(values: np.ndarray, usual: UsualRange, day_steps: float, first_origin: int) -> tuple[Cells, Cells]:
    """Find jumps far above both the previous reading and the same time on earlier days.

    Return the jumps with the readings that follow at that level or repeat it exactly, and the start of each level that
    lasts for three distinct readings.
    """
    spread, is_signed = usual.spread, usual.low < 0
    slack = np.fmax(_COUNT_NOISE * usual.resolution, 0.25 * spread) + _SPIKE_MULTIPLIER * spread * is_signed

    def compute_limit(level: np.ndarray, cells: Cells) -> np.ndarray:
        low, usual_spread = (_get_block_values(each, cells, usual) for each in (usual.low, spread))
        margin = _SPIKE_MULTIPLIER * np.clip(level, 0, np.maximum(usual_spread, level - low))
        return level + margin + _get_block_values(slack, cells, usual)

    def get_usual_level(cells: Cells) -> np.ndarray:
        history = _gather_history(values, cells, _get_daily_lags(day_steps), first_origin)
        same_weekday = np.sort(history[:, _SAME_WEEKDAY, 0])
        level = np.fmax(
            select_quantile(np.sort(history.reshape(-1, 3 * len(_HISTORY_DAYS))), 0.95),
            select_quantile(same_weekday, 0.7),
        )
        return np.where(np.isnan(level), _get_block_values(usual.high, cells, usual), level)

    previous = np.empty_like(values)
    previous[:, 0], previous[:, 1:] = np.nan, values[:, :-1]
    shape = len(values), -1, usual.block_size
    is_steady = (values - previous).reshape(shape) <= slack[..., None]
    cells = _find_cells(~is_steady.reshape(values.shape) & (values == values))
    level = np.where(np.isnan(previous[cells]), _get_block_values(usual.high, cells, usual), previous[cells])
    cells = _select(cells, values[cells] > compute_limit(level, cells))
    cells = _select(cells, values[cells] > compute_limit(get_usual_level(cells), cells))

    series, rows = _select(cells, cells[1] + 1 < values.shape[1])
    following = series, rows + 1
    following = _select(following, values[following] > compute_limit(get_usual_level(following), following))
    spikes = _extend_runs(_concatenate(cells, following), values != previous) if len(cells[0]) else cells

    shifts = _select(cells, cells[1] + 2 < values.shape[1])
    for offset in (1, 2):  # an event may already be fading, so less is asked of its later readings
        later = shifts[0], shifts[1] + offset
        level = get_usual_level(later)
        shifts = _select(shifts, values[later] > level + (compute_limit(level, later) - level) / 3)
    series, rows = shifts
    readings = values[series[:, None], rows[:, None] + np.arange(3)]
    return spikes, _select(shifts, (np.diff(readings) != 0).all(axis=1))


def _find_outage_zeros(values: np.ndarray, usual: UsualRange, day_steps: float, first_origin: int) -> Cells:
    """Find zeros at times when the series is never near zero, and the rest of each such run of zeros."""
    is_zero = values == 0
    if not is_zero.any():
        return _find_cells(is_zero)
    min_level = np.where(usual.low >= 0, np.fmax(_COUNT_NOISE * usual.resolution, 0.1 * usual.high), np.nan)
    is_busy = (usual.high >= min_level)[..., None]
    cells = _find_cells((is_zero.reshape(len(values), -1, usual.block_size) & is_busy).reshape(values.shape))
    lags = _get_daily_lags(day_steps)[:, 0]
    screen = np.fmax.reduce(_gather_history(values, cells, lags[[0, 2, 6]], first_origin), axis=1)
    cells = _select(cells, screen >= _get_block_values(min_level, cells, usual))

    history = _gather_history(values, cells, lags, first_origin)
    level = _get_block_values(min_level, cells, usual)
    # Earlier zeros may be outages too, so the level comes from the other readings, and zeros need only be a minority.
    is_outage = select_quantile(np.sort(np.where(history == 0, np.nan, history)), 0.1) >= level
    is_outage &= (select_quantile(np.sort(history), 0.5) > 0) & (np.count_nonzero(history > 0, axis=1) >= 2)
    # A zero can be usual on one weekday only. Without evidence for that weekday, only an abrupt drop counts.
    same_weekday = select_quantile(np.sort(history[:, _SAME_WEEKDAY]), 0.5)
    is_abrupt = _gather_history(values, cells, np.array([1]))[:, 0] >= level
    weekday_high = np.fmax.reduce(history[:, _SAME_WEEKDAY], axis=1)
    is_outage &= np.where(is_abrupt, ~(weekday_high == 0), same_weekday >= level)
    cells, is_nonzero = _select(cells, is_outage), np.abs(values) > 0
    if len(cells[0]):
        # In a storm or a closure, traffic fades before it reaches zero. An outage starts from a usual level.
        nonzero_indices = np.flatnonzero(is_nonzero)
        positions = np.searchsorted(nonzero_indices, np.ravel_multi_index(cells, values.shape)) - 1
        last_reading = np.divmod(nonzero_indices[positions], values.shape[1])
        usual_level = select_quantile(np.sort(_gather_history(values, last_reading, lags)), 0.5)
        min_reading = np.fmin(0.2 * usual_level, _get_block_values(min_level, cells, usual))
        has_faded = (
            (last_reading[0] == cells[0]) & (positions >= 0) & (values[last_reading] < min_reading) & (usual_level > 0)
        )
        cells = _select(cells, ~has_faded)
    cells = _concatenate(cells, _find_leading_zeros(is_nonzero, usual.block_size, first_origin))
    return _select(cells := _extend_runs(cells, is_nonzero), is_zero[cells])


def _find_leading_zeros(is_nonzero: np.ndarray, block_size: int, first_origin: int) -> Cells:
    """Return the first cell of each series that starts with three days or more of zeros, and has few afterwards."""
    starts = is_nonzero.argmax(axis=1)
    series = [
        index
        for index in np.flatnonzero(starts >= 3 * block_size)
        if is_nonzero[index, starts[index] : first_origin][:block_size].sum() >= block_size / 2
    ]
    return np.array(series, np.intp), np.zeros(len(series), np.intp)


def _extend_runs(cells: Cells, ends_run: np.ndarray) -> Cells:
    """Return `cells`, and the cells after each, up to the next one where `ends_run` holds."""
    if not len(cells[0]):
        return cells
    row_count = ends_run.shape[1]
    starts = np.unique(np.ravel_multi_index(cells, ends_run.shape))
    boundaries = np.append(np.flatnonzero(ends_run), ends_run.size)
    ends = np.minimum(boundaries[np.searchsorted(boundaries, starts, "right")], (starts // row_count + 1) * row_count)
    lengths = np.minimum(ends, np.append(starts[1:], ends_run.size)) - starts
    return np.divmod(np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum()), row_count)
