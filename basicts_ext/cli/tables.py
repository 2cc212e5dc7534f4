"""Prints results as tables on standard output."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from basicts_ext.inference.backtest import Backtest

_METRIC_FORMATS = {
    "MAE": "{:.5g}",
    "RMSE": "{:.5g}",
    "MAPE": "{:.2%}",
    "bias": "{:.4g}",
    "MAE_nonrepeated": "{:.5g}",
    "CRPS": "{:.4f}",
    "coverage_50": "{:.1%}",
    "coverage_90": "{:.1%}",
    "MAE_busy": "{:.5g}",
    "RMSE_busy": "{:.5g}",
    "MAPE_busy": "{:.2%}",
}
_SUM_LABELS = {"horizon_sum": "the horizon", "network_sum": "the sensors", "total_sum": "both"}


def print_table(
    title: str, header: Iterable[str], rows: Iterable[Iterable[str | Text]], justify: Any = "right"
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify=justify if index else "left", no_wrap=justify == "right")
    for row in rows:
        table.add_row(*map(Text.assemble, row))
    # Only left-aligned text tables use the terminal's width, because rich would truncate numbers to fit it.
    console = Console(width=None if justify == "left" and Console().is_terminal else 400)
    console.print(Text(title), soft_wrap=True)
    console.print(table)


def print_metrics(title: str, first_header: str, rows: dict[str, dict[str, float | None]]) -> None:
    names = [name for name in _METRIC_FORMATS if all(name in metrics for metrics in rows.values())]
    cells = (
        [label, *("-" if metrics[name] is None else _METRIC_FORMATS[name].format(metrics[name]) for name in names)]
        for label, metrics in rows.items()
    )
    print_table(title, [first_header, *names], cells)


def print_result(result: dict[str, Any]) -> None:
    from basicts_ext.inference.baselines import format_skill
    from basicts_ext.runs.directory import format_dataset_label, format_window_count

    dataset_label = format_dataset_label(result["dataset"], result["is_benchmark"], result["synthetic"])
    title = f"{result['model']} on {dataset_label}"
    if "metrics" not in result:
        print_metrics(f"{title}: validation windows only", "Steps", {"average": result["validation"]})
        return
    title += f": {format_window_count(result)}, look-back {result['lookback']}"
    if "samples" in result:
        title += f", {result['samples']} samples"
    if missing := result.get("missing"):
        title += f", {missing['rate']:.0%} of inputs masked ({missing['pattern']} pattern)"
    _print_steps(title, result)
    if "skill" in result:
        print(format_skill(result))
    if name := result.get("fallback"):
        print(f"It lost to {name} on validation data, so predict and backtest use {name}.")


def print_backtest(backtest: "Backtest", by: str) -> None:
    from basicts_ext.inference.baselines import format_skill

    if by == "step":
        _print_steps(backtest.title, backtest.summary)
    else:
        print_metrics(backtest.title, by.capitalize(), backtest.to_json()[f"by_{by}"])
    print(format_skill(backtest.summary))


def _print_steps(title: str, result: dict[str, Any]) -> None:
    from basicts_ext.evaluation.metrics import SUM_METRIC_NAMES

    steps = sorted({step for step in (3, 6, 12, result["horizon"]) if step <= result["horizon"]})
    metrics = result["metrics"]
    rows = {"average": metrics["overall"]} | {f"step {step}": metrics[f"horizon_{step}"] for step in steps}
    print_metrics(title, "Steps", rows)
    if "CRPS_sum" in (overall := metrics["overall"]):
        sum_rows = {
            _SUM_LABELS[name]: {"CRPS": overall[crps_name], "coverage_90": overall[coverage_name]}
            for name, (crps_name, coverage_name) in SUM_METRIC_NAMES.items()
        }
        print_metrics("Sums of the samples", "Summed over", sum_rows)
