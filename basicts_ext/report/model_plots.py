"""The list of model-specific plot generators."""

from collections.abc import Callable, Iterator

from basicts_ext.report import msstdt, stot
from basicts_ext.report.types import Plot, PlotContext

# Every generator is called for every model, and yields nothing for a model that it does not support.
MODEL_PLOT_GENERATORS: list[Callable[[PlotContext], Iterator[Plot]]] = [stot.generate_plots, msstdt.generate_plots]
