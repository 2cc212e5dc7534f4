"""Report plots of MS-STDT's per-scale forecasts and fusion weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from basicts_ext.data.windows import ScaledSeries, subsample_evenly
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.base import Window
from basicts_ext.models.msstdt.model import MSSTDT
from basicts_ext.plotting.style import DARK_GREY, add_legend, make_panels, style_axes
from basicts_ext.report.common_plots import format_sensor_title
from basicts_ext.report.types import Plot, PlotContext
from basicts_ext.runners.diffusion import make_window

_FUSION_WINDOW_COUNT = 16


def generate_plots(context: PlotContext) -> Iterator[Plot]:
    """Yield nothing unless the model is MS-STDT."""
    model, scaled_series = context.model, context.scaled_series
    if not isinstance(model.network, MSSTDT):
        return
    figure = plot_scale_forecasts(model, scaled_series, context.example_origin, context.sensor_indices)
    yield Plot("The scales' forecasts", "The same window as in the fan charts, before fusion.", figure)
    origins = subsample_evenly(context.test_origins, _FUSION_WINDOW_COUNT)
    caption = f"The mean over {len(origins)} test windows and all sensors, with the 10th to the 90th percentile."
    yield Plot("Fusion weights", caption, plot_fusion_weights(model, scaled_series, origins))


def _build_window(model: TrainedModel, scaled_series: ScaledSeries, origins: Tensor) -> Window:
    return make_window(model.build_windows(scaled_series, origins).get_batch(origins))


@torch.no_grad()
def plot_scale_forecasts(
    model: TrainedModel, scaled_series: ScaledSeries, origin: int, sensor_indices: list[int]
) -> Figure:
    network: Any = model.network
    forecasts = network.compute_scale_forecasts(_build_window(model, scaled_series, torch.tensor([origin])))
    series, steps = scaled_series.series, np.arange(1, model.horizon + 1)
    figure, panels = make_panels(len(sensor_indices))
    for axes, sensor_index in zip(panels, sensor_indices, strict=True):
        targets = series.values[origin - 1 + steps, sensor_index, 0]
        axes.plot(steps, targets, color=DARK_GREY, lw=0.8, marker=".", label="readings")
        for scale, (resolution, means) in enumerate(zip(network.resolutions, forecasts, strict=True)):
            forecast = model.unscale(resolution.repeat(means).permute(2, 0, 1)[None].cpu())[0, :, sensor_index, 0]
            axes.step(steps, forecast, where="mid", label=f"blocks of {2**scale}")
        axes.locator_params(axis="x", integer=True)
        style_axes(axes, format_sensor_title(series, sensor_index), "Steps ahead")
    add_legend(figure)
    return figure


@torch.no_grad()
def plot_fusion_weights(model: TrainedModel, scaled_series: ScaledSeries, origins: Tensor) -> Figure:
    """Plot each scale's mean weight over windows and sensors, with a band from the 10th to the 90th percentile."""
    network: Any = model.network
    encodings = network.encode(_build_window(model, scaled_series, origins))
    weights = encodings.weights[:, :, 0].expand(-1, -1, model.horizon).cpu().numpy()
    figure, (axes,) = make_panels(1)
    steps = np.arange(1, model.horizon + 1)
    for scale, scale_weights in enumerate(weights):
        axes.plot(steps, scale_weights.mean(0), marker=".", label=f"blocks of {2**scale}")
        axes.fill_between(steps, *np.quantile(scale_weights, [0.1, 0.9], axis=0), alpha=0.15, lw=0)
    axes.set_ylim(0, 1.02)
    axes.locator_params(axis="x", integer=True)
    style_axes(axes, "Weight of each scale", "Steps ahead")
    add_legend(figure)
    return figure
