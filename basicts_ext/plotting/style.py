"""Colours, layout and axis formatting shared by all plots."""

import io
from datetime import tzinfo

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

BLUE, ORANGE, DARK_GREY = "#1f6fb2", "#e08a1e", "#222222"


def make_panels(panel_count: int, max_columns: int = 3, row_height: float = 3.0) -> tuple[Figure, list[Axes]]:
    column_count = min(panel_count, max_columns)
    row_count = -(-panel_count // column_count)
    figure = Figure(figsize=(max(7, min(11.5, 4.6 * column_count)), row_height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def style_axes(axes: Axes, title: str = "", x_label: str = "", y_label: str = "", show_grid: bool = True) -> None:
    """Mathtext parsing is disabled, because labels can contain user-supplied names."""
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if show_grid:
        axes.grid(alpha=0.2)


def add_legend(figure: Figure) -> None:
    """Add a legend below the panels, using the first panel's labels."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=min(5, len(labels)), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


def format_time_axis(axes: Axes, timezone: tzinfo | None = None) -> None:
    locator = AutoDateLocator(timezone, minticks=3, maxticks=7)
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator, timezone))
