"""Column labels and units, shared by printed tables and their plots."""

import pandas as pd


def format_column_label(column: str) -> str:
    return "MAPE %" if column == "MAPE" else column


def convert_to_display_units(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `table` with MAPE converted from a fraction to a percentage."""
    return table.assign(**{name: 100 * table[name].astype(float) for name in ("MAPE", "MAPE_std") if name in table})
