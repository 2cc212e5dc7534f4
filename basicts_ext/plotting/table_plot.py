"""Plots an experiment's result table."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from basicts_ext.plotting.style import BLUE, add_legend, make_panels, style_axes
from basicts_ext.plotting.units import convert_to_display_units, format_column_label


def plot_table(
    table: pd.DataFrame, x_column: str, y_columns: Sequence[str], group_column: str | None, title: str
) -> Figure:
    """Plot one panel per entry of `y_columns`, with one line per value of `group_column`.

    Error bars come from `<y_column>_std`, if `table` has that column.
    """
    figure, panels = make_panels(len(y_columns), 2 if len(y_columns) == 4 else 3, 3.6)
    table = convert_to_display_units(table)
    is_dot_plot = group_column is None and not pd.api.types.is_numeric_dtype(table[x_column])
    for axes, y_column in zip(panels, y_columns, strict=True):
        for label, rows in table.groupby(group_column, sort=False) if group_column else [("", table)]:
            std = rows[f"{y_column}_std"].fillna(0) if f"{y_column}_std" in rows else None
            if is_dot_plot:
                axes.errorbar(rows[y_column], range(len(rows)), xerr=std, fmt="o", color=BLUE, capsize=3)
                axes.set_yticks(range(len(rows)), rows[x_column], parse_math=False)
                axes.set_ylim(len(rows) - 0.5, -0.5)
                axes.locator_params("x", nbins=3)  # a narrow range needs long tick labels, which would overlap
            else:
                marker = "o" if len(rows) < 20 else None
                axes.errorbar(rows[x_column], rows[y_column], std, marker=marker, capsize=3, label=label)
        style_axes(axes, format_column_label(y_column), "" if is_dot_plot else x_column)
    figure.suptitle(title, fontsize=10, parse_math=False, wrap=True)
    if group_column:
        add_legend(figure)
    return figure
