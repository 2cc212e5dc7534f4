"""The definition of an experiment, and the inputs and result of its analysis."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from basicts_ext.benchmark.leaderboard import Run
from basicts_ext.data.series import Series
from basicts_ext.utils.progress import ProgressReporter

type Variants = dict[str, tuple[str, dict[str, Any]]]  # variant name -> (model name, settings)


@dataclass
class ExperimentInputs:
    series: Series
    data_root: Path  # contains the data set of `series`
    runs_by_variant: dict[str, list[Run]]  # one run per seed
    user_settings: dict[str, Any]
    reporter: ProgressReporter


@dataclass
class ExperimentResult:
    """A result table, and the columns that `plot_table` plots."""

    table: pd.DataFrame
    x_column: str
    y_columns: tuple[str, ...]
    group_column: str | None = None
    note: str = ""
    windows_label: str = ""  # describes the scored windows, if they differ from the runs' test windows


@dataclass(frozen=True)
class Experiment:
    summary: str
    analyse: Callable[[ExperimentInputs], ExperimentResult]
    variants: Variants = field(default_factory=dict)  # the first is the reference
    horizon: int = 12
    preset: str | None = None  # of every variant
    accepts_existing_runs: bool = False  # whether --run can replace training the variants
    select_subset: Callable[[Series], Series] | None = None
