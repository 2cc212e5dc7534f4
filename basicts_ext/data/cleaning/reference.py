"""Each series' usual range, from the days before each reading. Arrays here are (series, time) or (series, block)."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WINDOW_BLOCKS = 14
_MIN_BLOCKS = 3
_WARM_UP_BLOCKS = 7


@dataclass(frozen=True)
class UsualRange:
    """Statistics for each block of about a day, NaN where there is no history. They tolerate 10% of outliers."""

    block_size: int
    low: np.ndarray
    high: np.ndarray
    resolution: np.ndarray  # the smallest difference between two readings: 1 for counts

    @property
    def spread(self) -> np.ndarray:
        return np.fmax(self.high - self.low, 0.25 * np.abs(self.high))


def select_quantile(sorted_values: np.ndarray, level: float) -> np.ndarray:
    """Return the order statistic at or below `level` along the last axis, which is sorted with NaN last."""
    result = sorted_values[..., int(level * (sorted_values.shape[-1] - 1) + 1e-6)].copy()
    has_gaps = np.isnan(sorted_values[..., -1]) & ~np.isnan(sorted_values[..., 0])
    rows = sorted_values[has_gaps]
    indices = (level * (np.isnan(rows).argmax(axis=1) - 1) + 1e-6).astype(np.intp)
    result[has_gaps] = rows[np.arange(len(rows)), indices]
    return result


def _find_smallest_gaps(ordered: np.ndarray) -> np.ndarray:
    """Return the smallest positive difference along the sorted last axis, or NaN if there is none."""
    gaps = np.diff(ordered, append=ordered[..., -1:])
    # Positive floats sort as their bit patterns do. Subtracting 1 wraps 0 past NaN, and integer minima are faster.
    bits = np.abs(gaps, out=gaps).view(np.uint32)
    bits -= np.uint32(1)
    smallest = (bits.min(axis=-1) + np.uint32(1)).view(np.float32)
    return np.where(smallest > 0, smallest, np.nan)


def compute_usual_range(blocks: np.ndarray, first_origin: int) -> UsualRange:
    """Summarise the 14 blocks before each of `blocks` (series, block, row).

    A block with too little history also uses the following week, as far as that precedes `first_origin`.
    """
    _, block_count, block_size = blocks.shape
    ordered = np.sort(blocks)
    low, high = select_quantile(ordered, 0.1), select_quantile(ordered, 0.9)
    resolution = _find_smallest_gaps(ordered)
    # A block of zeros says nothing about the range: the sensor may be off.
    is_valid = ~np.isnan(high) & ~(np.isnan(resolution) & (high == 0))
    low, high = np.where(is_valid, low, np.nan), np.where(is_valid, high, np.nan)

    def sort_windows(values: np.ndarray) -> np.ndarray:
        padded = np.pad(values, ((0, 0), (_WINDOW_BLOCKS, 0)), constant_values=np.nan)
        return np.sort(sliding_window_view(padded, _WINDOW_BLOCKS, axis=1))

    # Index b holds the statistics of the blocks before b. After two days at a new level, that level is usual.
    recent_high = np.pad(np.minimum(high[:, 1:], high[:, :-1]), ((0, 0), (2, 0)), constant_values=np.nan)
    statistics = [
        select_quantile(sort_windows(low), 0.25),
        np.fmax(select_quantile(sort_windows(high), 0.75), recent_high),
        sort_windows(resolution)[..., 0],
    ]
    indices = np.arange(block_count)
    valid_counts = np.pad(np.cumsum(is_valid, axis=1), ((0, 0), (1, 0)))
    history_count = valid_counts[:, indices] - valid_counts[:, np.maximum(indices - _WINDOW_BLOCKS, 0)]
    warm_up_indices = np.maximum(indices, np.minimum(indices + _WARM_UP_BLOCKS, first_origin // block_size))
    indices = np.where(history_count < _MIN_BLOCKS, warm_up_indices, indices)
    return UsualRange(block_size, *(np.take_along_axis(values, indices, 1) for values in statistics))
