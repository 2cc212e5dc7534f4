"""Renders plots and tables as one self-contained HTML page."""

import base64
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from basicts_ext.plotting.style import render_png
from basicts_ext.report.types import Plot
from basicts_ext.utils.io import write_atomically


def build_part(title: str, table: list[list[str]], sections: Iterable[tuple[str, Iterable[Plot]]]) -> dict[str, Any]:
    """Return the template variables of one part of the page. The table's first row is its header."""
    encoded = [
        (name, [(plot.heading, plot.caption, base64.b64encode(render_png(plot.figure)).decode()) for plot in plots])
        for name, plots in sections
    ]
    return {"title": title, "table": table, "sections": encoded}


def write_page(parts: list[dict[str, Any]], legend: str, output_path: Path) -> None:
    template = files("basicts_ext.report").joinpath("page.html").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True).render(comparisons=parts, legend=legend)
    write_atomically(output_path, html.encode())
