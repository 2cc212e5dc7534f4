"""The plots and the page of a backtest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from basicts_ext.inference.backtest import Backtest
from basicts_ext.inference.baselines import format_skill
from basicts_ext.plotting.style import BLUE, DARK_GREY, format_time_axis, make_panels, style_axes
from basicts_ext.report.html import build_part, write_page
from basicts_ext.report.types import Plot

_MAX_SENSOR_ROWS = 50
_COLUMN_FORMATS = {"MAE": ".5g", "RMSE": ".5g", "CRPS": ".4f", "coverage_90": ".1%"}


def generate_backtest_plots(backtest: Backtest, groupings: tuple[str, ...]) -> Iterator[Plot]:
    for name in groupings:
        table = backtest.tables[name]
        if name == "step":
            table = table.drop("overall").set_axis(range(1, len(table)))
        figure, (error_axes, coverage_axes) = make_panels(2)
        style: dict[str, Any] = {"color": BLUE, "marker": "." if len(table) < 100 else None, "linewidth": 1}
        error_axes.plot(table.index, table["MAE"], **style)
        coverage_axes.plot(table.index, table["coverage_90"], **style)
        coverage_axes.axhline(0.9, color=DARK_GREY, linestyle="--", linewidth=1)
        for axes, title in ((error_axes, "MAE"), (coverage_axes, "Coverage of the 90% interval")):
            style_axes(axes, title, name.capitalize())
            if name == "date":
                format_time_axis(axes)
        yield Plot(f"Backtest by {name}", f"{backtest.summary['windows']} rolling origins.", figure)


def write_backtest_report(backtest: Backtest, output_path: Path) -> None:
    sensors = backtest.tables["sensor"].sort_values("MAE", ascending=False)
    overall = backtest.tables["step"].loc[["overall"]].rename({"overall": "All sensors"})
    rows = [
        [
            str(label),
            *("-" if pd.isna(row[name]) else format(row[name], spec) for name, spec in _COLUMN_FORMATS.items()),
        ]
        for label, row in pd.concat([overall, sensors.head(_MAX_SENSOR_ROWS)]).iterrows()
    ]
    notes = [format_skill(backtest.summary), *backtest.summary["notes"]]
    if len(sensors) > _MAX_SENSOR_ROWS:
        notes.append(f"The table has the {_MAX_SENSOR_ROWS} of {len(sensors)} sensors with the largest MAE.")
    plots = generate_backtest_plots(backtest, ("date", "hour", "step"))
    part = build_part(backtest.title, [["Sensor", *_COLUMN_FORMATS], *rows], [("Errors", plots)])
    write_page([part], " ".join(notes), output_path)
