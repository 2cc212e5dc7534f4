"""Formats leaderboards and experiment tables as Markdown, CSV, LaTeX or rows of text cells."""

import re
from collections.abc import Iterable, Sequence

import pandas as pd

from basicts_ext.benchmark.convergence import MIN_IMPROVEMENT
from basicts_ext.benchmark.leaderboard import REPORTED_STEPS, Leaderboard
from basicts_ext.plotting.units import convert_to_display_units, format_column_label
from basicts_ext.utils.io import escape_spreadsheet_formulas

DEVIATION_LEGEND = "± is the deviation over seeds."
UNDERTRAINED_LEGEND = (
    f"marks runs whose validation MAE still fell by over {MIN_IMPROVEMENT:.0%} in the last fifth of training."
)
PRETRAINED_LEGEND = "[pre-trained] marks runs that started from weights trained on other data, outside the time budget."
_MARKS_LEGEND = f"[undertrained] {UNDERTRAINED_LEGEND} {PRETRAINED_LEGEND}"
LEGEND = (
    f"Averages over the horizon; MAE@n is step n's. {DEVIATION_LEGEND} "
    "MAE_nonrepeated leaves out windows whose targets copy the week before. "
    f"Lead: whether MAE is below the next row's at p < 0.05, by a paired test on blocks of windows. {_MARKS_LEGEND}"
)
_VALIDATION_LEGEND = (
    f"Averages over the horizon, on evenly spaced validation windows. {DEVIATION_LEGEND} {_MARKS_LEGEND}"
)
COLUMN_HEADERS = {
    "model": "Model",
    "seeds": "Seeds",
    "MAE": "MAE",
    "RMSE": "RMSE",
    "MAPE": "MAPE %",
    "MAE_nonrepeated": "MAE_nonrepeated",
    **{f"MAE@{step}": f"MAE@{step}" for step in REPORTED_STEPS},
    "CRPS": "CRPS",
    "lookback": "Look-back",
    "parameters": "Parameters",
    "train_seconds": "Training s",
    "lead": "Lead",
}
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\~{}",
    "^": r"\^{}",
    "±": r"$\pm$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "†": r"$^\dagger$",
    # At the start of a row, these would be read as an argument of the preceding command.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def format_legend(leaderboards: Sequence[Leaderboard]) -> str:
    legend = LEGEND if leaderboards[0].split == "test" else _VALIDATION_LEGEND
    return " ".join([legend, *(note for leaderboard in leaderboards for note in leaderboard.notes)])


def format_leaderboard_rows(leaderboard: Leaderboard) -> list[list[str]]:
    """Return the header row, followed by the data rows."""
    table, decimals = leaderboard.table, choose_decimals(leaderboard)
    columns = [column for column in COLUMN_HEADERS if column in table]
    rows = ([format_leaderboard_cell(row, column, decimals) for column in columns] for _, row in table.iterrows())
    return [[COLUMN_HEADERS[column] for column in columns], *rows]


def choose_decimals(leaderboard: Leaderboard) -> int:
    best_mae = leaderboard.table["MAE"].iloc[0]
    return 2 if best_mae >= 10 else 3 if best_mae >= 0.1 else 6


def is_marked_undertrained(row: pd.Series) -> bool:
    return row.get("undertrained") in (True,)  # published rows hold NaN


def format_leaderboard_cell(row: pd.Series, column: str, decimals: int) -> str:
    value = row[column]
    if column == "model":
        return value + " [undertrained]" * is_marked_undertrained(row)
    if pd.isna(value) or isinstance(value, str):
        return value if isinstance(value, str) else ""
    if f"{column}_std" not in row:
        return f"{value:,.0f}"
    if isinstance(row.get("source"), str):  # as published: two or three decimals
        return f"{value * (100 if column == 'MAPE' else 1):.3f}".removesuffix("0")
    factor, decimals = {"MAPE": (100, 2), "CRPS": (1, 4)}.get(column, (1, decimals))
    return " ± ".join(f"{factor * number:.{decimals}f}" for number in (value, row[f"{column}_std"]) if pd.notna(number))


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    return join_markdown_rows([[escape_markdown(cell) for cell in row] for row in rows])


def join_markdown_rows(escaped_rows: Sequence[Sequence[str]]) -> str:
    header, *body = escaped_rows
    separator = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *body))


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def format_markdown(leaderboards: Sequence[Leaderboard]) -> str:
    tables = (
        f"**{escape_markdown(leaderboard.title)}**\n\n{format_markdown_table(format_leaderboard_rows(leaderboard))}"
        for leaderboard in leaderboards
    )
    return "\n\n".join([*tables, format_legend(leaderboards)])


def format_csv(leaderboards: Sequence[Leaderboard]) -> str:
    """Values are not rounded, and MAPE is a fraction."""
    tables = [leaderboard.table.assign(board=leaderboard.title) for leaderboard in leaderboards]
    table = pd.concat(tables, ignore_index=True)
    for column in ("model", "board"):
        table[column] = escape_spreadsheet_formulas(table[column])
    return table.set_index("board").to_csv(lineterminator="\n").rstrip()


def escape_latex(text: str) -> str:
    text = " ".join(text.split())
    return re.sub(r"[\\~^±†<>|&%$#_{}\[\]*]", lambda match: _LATEX_ESCAPES.get(match[0], "\\" + match[0]), text)


def join_latex_cells(escaped_cells: Iterable[str]) -> str:
    return " & ".join(escaped_cells) + r" \\"


def format_latex_table(caption: str, value_column_count: int, header_lines: list[str], body_lines: list[str]) -> str:
    lines = [
        r"\begin{table}",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * value_column_count}}}",
        r"\toprule",
        *header_lines,
        r"\midrule",
        *body_lines,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def format_latex(leaderboards: Sequence[Leaderboard]) -> str:
    """The output requires the booktabs package."""
    tables = []
    for leaderboard in leaderboards:
        rows = format_leaderboard_rows(leaderboard)
        header, *body = (join_latex_cells(map(escape_latex, row)) for row in rows)
        caption = f"{leaderboard.title}. {format_legend([leaderboard])}"
        tables.append(format_latex_table(caption, len(rows[0]) - 1, [header], body))
    return "\n\n".join(tables)


FORMATTERS = {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}


def format_table_rows(table: pd.DataFrame) -> list[list[str]]:
    """Return the header row and the data rows of any table, with each `<column>_std` merged into its column."""
    columns = [column for column in table if not column.endswith("_std")]

    def format_cell(row: pd.Series, column: str) -> str:
        if isinstance(row[column], str) or pd.isna(row[column]):
            return row[column] if isinstance(row[column], str) else ""
        mean, std = row[column], row.get(f"{column}_std", 0)
        return f"{mean:,.0f}" if abs(mean) >= 1000 else f"{mean:.4g}" + (f" ± {std:.2g}" if std > 0 else "")

    rows = ([format_cell(row, column) for column in columns] for _, row in convert_to_display_units(table).iterrows())
    return [[format_column_label(column) for column in columns], *rows]
