"""The input and output of the report's plot generators."""

from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.figure import Figure
from torch import Tensor

from basicts_ext.data.windows import ScaledSeries
from basicts_ext.inference.trained_model import TrainedModel


class Plot(NamedTuple):
    heading: str
    caption: str
    figure: Figure


@dataclass
class PlotContext:
    """A model and the data to plot for it."""

    model: TrainedModel
    scaled_series: ScaledSeries
    test_origins: Tensor  # evenly spaced over the test split
    example_origin: int  # for plots of a single window
    sensor_indices: list[int]  # for plots with one panel per sensor
