"""The paper layout: one table with a row for each model, and a group of columns for each leaderboard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
from rich.text import Text

from basicts_ext.benchmark import tables
from basicts_ext.benchmark.leaderboard import Leaderboard
from basicts_ext.utils.io import escape_spreadsheet_formulas


@dataclass(frozen=True)
class Cell:
    text: str = ""
    is_best: bool = False


@dataclass
class PaperTable:
    """`values` and `cells` have a row for each model, and the columns (data set, metric)."""

    metrics: list[str]
    values: pd.DataFrame  # unrounded, with `<metric>_std`, `<metric>_best`, `seeds` and `undertrained`
    cells: pd.DataFrame
    measured_count: int  # the published rows follow these
    caption: str

    def get_flat_header(self) -> list[str]:
        return ["Model", *(f"{label} {tables.COLUMN_HEADERS[metric]}" for label, metric in self.cells.columns)]

    def format_rows(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        return [
            [escape(str(name)), *((bold_template if cell.is_best else "{}").format(escape(cell.text)) for cell in row)]
            for name, row in self.cells.iterrows()
        ]


def build_paper_table(leaderboards: Sequence[Leaderboard]) -> PaperTable:
    """Only measured rows compete for the best value, because published ones have other test windows."""
    metrics = ["MAE", "RMSE", "MAPE", *["CRPS"] * any(board.is_probabilistic for board in leaderboards)]
    values, cells, ranks, published_names = {}, {}, [], []
    for label, board in zip(_label_boards(leaderboards), leaderboards, strict=True):
        table = board.table.set_index("model")
        table = table[table.reindex(columns=metrics).notna().any(axis=1)]
        is_measured, decimals = table["seeds"].notna(), tables.choose_decimals(board)
        ranks.append(table["MAE"][is_measured].rank(pct=True))
        published_names += list(table.index[~is_measured])
        for column in ("seeds", "undertrained"):
            values[label, column] = table[column]
        for metric in metrics:
            is_best = is_measured & (table[metric] == table[metric][is_measured].min())
            values[label, metric], values[label, f"{metric}_std"] = table[metric], table[f"{metric}_std"]
            values[label, f"{metric}_best"] = is_best
            cells[label, metric] = {
                name: Cell(
                    tables.format_leaderboard_cell(row, metric, decimals)
                    + "†" * (metric == "MAE" and tables.is_marked_undertrained(row)),
                    is_best[name],
                )
                for name, row in table.iterrows()
            }
    measured_names = list(pd.concat(ranks, axis=1).mean(axis=1).sort_values(kind="stable").index)
    names = [*measured_names, *dict.fromkeys(published_names)]
    cell_table = pd.DataFrame(
        {key: [column.get(name, Cell()) for name in names] for key, column in cells.items()}, names
    )
    value_table = pd.DataFrame(values).reindex(names)
    return PaperTable(metrics, value_table, cell_table, len(measured_names), _build_caption(leaderboards))


def _label_boards(leaderboards: Sequence[Leaderboard]) -> list[str]:
    """Return the data sets' labels, extended until they are distinct."""
    labels = [board.dataset_label for board in leaderboards]
    if len({board.horizon for board in leaderboards}) > 1:
        labels = [f"{board.dataset_label}, horizon {board.horizon}" for board in leaderboards]
    return [
        board.title if labels.count(label) > 1 else label for label, board in zip(labels, leaderboards, strict=True)
    ]


def _build_caption(leaderboards: Sequence[Leaderboard]) -> str:
    table = pd.concat([board.table for board in leaderboards])
    sentences = [
        "Averages over the horizon, with the best measured value in bold.",
        *[tables.DEVIATION_LEGEND] * bool((table["seeds"] > 1).any()),
        *[f"† {tables.UNDERTRAINED_LEGEND}"] * bool(table["undertrained"].any()),
        *[tables.PRETRAINED_LEGEND] * bool(table["model"].str.endswith("[pre-trained]").any()),
        *(f"{board.title}." for board in leaderboards),
        *dict.fromkeys(note for board in leaderboards for note in board.notes),
    ]
    return " ".join(sentences)


def format_terminal_rows(table: PaperTable) -> list[list[Text]]:
    """The best values also get an asterisk, because a pipe drops the style."""
    return [
        [Text(str(name)), *(Text(f"*{cell.text}", "bold") if cell.is_best else Text(cell.text) for cell in row)]
        for name, row in table.cells.iterrows()
    ]


def format_markdown(table: PaperTable) -> str:
    rows = [list(map(tables.escape_markdown, table.get_flat_header()))]
    rows += table.format_rows(tables.escape_markdown, "**{}**")
    return f"{tables.join_markdown_rows(rows)}\n\n{tables.escape_markdown(table.caption)}"


def format_csv(table: PaperTable) -> str:
    """Values are not rounded, and MAPE is a fraction. `<metric>_best` takes the place of bold type."""
    values = table.values.copy()
    values.columns = escape_spreadsheet_formulas(pd.Series([" ".join(column) for column in values.columns]))
    values.index = pd.Index(escape_spreadsheet_formulas(pd.Series(values.index)), name="model")
    return values.to_csv(lineterminator="\n").rstrip()


def format_latex(table: PaperTable) -> str:
    """The output requires the booktabs package."""
    width, labels = len(table.metrics), table.cells.columns.unique(0)
    groups = [rf"\multicolumn{{{width}}}{{c}}{{{tables.escape_latex(label)}}}" for label in labels]
    header = [tables.escape_latex(tables.COLUMN_HEADERS[metric]) for _, metric in table.cells.columns]
    body = [tables.join_latex_cells(row) for row in table.format_rows(tables.escape_latex, r"\textbf{{{}}}")]
    if len(body) > table.measured_count:
        body.insert(table.measured_count, r"\midrule")
    header_lines = [
        tables.join_latex_cells(["", *groups]),
        " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in range(2, len(header) + 2, width)),
        tables.join_latex_cells(["Model", *header]),
    ]
    return tables.format_latex_table(table.caption, len(header), header_lines, body)


FORMATTERS = {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}
