"""A fan chart: recent readings, the forecast, and its intervals."""

import pandas as pd
from matplotlib.axes import Axes

from basicts_ext.plotting.style import BLUE, DARK_GREY, format_time_axis, style_axes

INTERVAL_LEVELS = ((0.05, 0.95), (0.25, 0.75))


def draw_fan_chart(
    axes: Axes, title: str, readings: pd.Series, point: pd.Series, quantiles: dict[float, pd.Series]
) -> None:
    """`quantiles` maps every level in `INTERVAL_LEVELS` to its forecast."""
    for (low, high), alpha in zip(INTERVAL_LEVELS, (0.15, 0.3), strict=True):
        label = f"{high - low:.0%} interval"
        axes.fill_between(point.index, quantiles[low], quantiles[high], color=BLUE, alpha=alpha, lw=0, label=label)
    axes.plot(point.index, point, color=BLUE, marker=".", label="forecast")
    axes.plot(readings.index, readings, color=DARK_GREY, lw=1, marker=".", ms=3, label="readings")
    format_time_axis(axes, getattr(point.index, "tz", None))
    style_axes(axes, title)
