"""Report plots of STOT's pre-training: reconstructions, transport costs and masks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.data.windows import ScaledSeries
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.stot.autoencoder import MaskedAutoencoder
from basicts_ext.models.stot.mask import compute_transport_cost, make_mask, solve_sinkhorn
from basicts_ext.models.stot.score import SEGMENT_LEN, compute_patch_scores, compute_step_scores
from basicts_ext.plotting.style import BLUE, DARK_GREY, add_legend, make_panels, style_axes
from basicts_ext.report.common_plots import format_sensor_title
from basicts_ext.report.types import Plot, PlotContext

_BATCH_SIZE = 8


def generate_plots(context: PlotContext) -> Iterator[Plot]:
    """Yield nothing unless the model has STOT's autoencoder, which `ablation=no_mask` removes."""
    if not isinstance(getattr(context.model.network, "autoencoder", None), MaskedAutoencoder):
        return
    batch = sample_masked_batch(context.model, context.scaled_series)
    figure = plot_reconstructions(batch, context.sensor_indices)
    yield Plot("Reconstructions", "The autoencoder's output for the masked steps of a validation window.", figure)
    caption = "A shuffled batch of validation windows. Low cost marks patches where sensors are hard to distinguish."
    yield Plot("Transport and masks", caption, plot_transport(batch))


@dataclass
class MaskedBatch:
    """Windows with their pre-training masks.

    `values` and `observed_mask` have shape (batch, time, node, channel), `patch_scores` (batch, patch), and
    `drop_mask` (batch, patch, step).
    """

    model: TrainedModel
    series: Series
    values: Tensor
    observed_mask: Tensor
    patch_scores: Tensor
    drop_mask: Tensor


def sample_masked_batch(model: TrainedModel, scaled_series: ScaledSeries) -> MaskedBatch:
    """Sample windows from the validation split, which the encoder was not trained on, and mask them."""
    config, series = model.network.config, scaled_series.series
    validation_start, validation_end = series.bounds
    score_parameters = config.low_similarity, config.high_similarity, config.past_weight
    values, observed_mask = scaled_series.values[:validation_end], scaled_series.observed_mask[:validation_end]
    step_scores = compute_step_scores(values, observed_mask, *score_parameters).cpu()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        origins = torch.randint(validation_start + SEGMENT_LEN, validation_end + 1, (_BATCH_SIZE,))
        patch_scores = compute_patch_scores(step_scores, origins, config.input_len, config.patch_len)
        drop_mask = make_mask(patch_scores, config)
    time_indices = origins.unsqueeze(1) + torch.arange(-config.input_len, 0)
    return MaskedBatch(model, series, *scaled_series.gather(time_indices), patch_scores, drop_mask)


@torch.no_grad()
def plot_reconstructions(batch: MaskedBatch, sensor_indices: list[int]) -> Figure:
    model, drop_mask = batch.model, batch.drop_mask[0].flatten()
    autoencoder: Any = model.network.autoencoder
    values, observed_mask = batch.values[:1], batch.observed_mask[:1]
    input_mask = autoencoder.patchify(observed_mask & ~drop_mask.to(model.device)[:, None, None])
    node_indices = torch.arange(values.shape[2], device=model.device)
    outputs = autoencoder.reconstruct(autoencoder.patchify(values), input_mask, node_indices)
    outputs = outputs.view(1, len(node_indices), len(drop_mask), -1).transpose(1, 2)
    reconstructions = model.unscale(outputs.cpu())[0, :, :, 0]
    readings = model.unscale(values.cpu()).where(observed_mask.cpu(), torch.nan)[0, :, :, 0]
    figure, panels = make_panels(len(sensor_indices))
    steps = np.arange(-len(drop_mask), 0)
    for axes, sensor_index in zip(panels, sensor_indices, strict=True):
        style: dict[str, Any] = {"color": "grey", "alpha": 0.15, "lw": 0, "transform": axes.get_xaxis_transform()}
        axes.fill_between(steps, 0, 1, where=drop_mask.tolist(), label="masked", **style)
        axes.plot(steps, readings[:, sensor_index], color=DARK_GREY, lw=0.8, label="readings")
        reconstruction = reconstructions[:, sensor_index].where(drop_mask, torch.nan)
        axes.plot(steps, reconstruction, color=BLUE, lw=1.6, label="reconstruction")
        style_axes(axes, format_sensor_title(batch.series, sensor_index), "Steps before the origin")
    add_legend(figure)
    return figure


def _draw_heatmap(axes: Axes, title: str, values: Tensor, x_label: str = "Patch", **style: Any) -> None:
    axes.figure.colorbar(axes.imshow(values.numpy(), aspect="auto", interpolation="nearest", **style))
    axes.locator_params(integer=True)
    style_axes(axes, title, x_label, "Window", show_grid=False)


def plot_transport(batch: MaskedBatch) -> Figure:
    config = batch.model.network.config
    consistency_weight = 0.0 if config.ablation == "no_consistency" else config.consistency
    costs = torch.stack([compute_transport_cost(batch.patch_scores, weight) for weight in (0.0, consistency_weight)])
    transport_plan = solve_sinkhorn(costs[1], config.temperature, config.sinkhorn_iterations)
    correlation = batch.drop_mask.flatten(1).float().corrcoef()
    figure, panels = make_panels(5, row_height=2.8)
    _draw_heatmap(panels[0], "Cost before batch consistency", costs[0], vmin=costs.min(), vmax=costs.max())
    _draw_heatmap(panels[1], "Cost after batch consistency", costs[1], vmin=costs.min(), vmax=costs.max())
    _draw_heatmap(panels[2], "Transport plan", transport_plan, cmap="magma")
    _draw_heatmap(panels[3], "Mask (dark is masked)", batch.drop_mask.float().mean(-1), cmap="Greys", vmin=0, vmax=1)
    _draw_heatmap(panels[4], "Correlation of the windows' masks", correlation, "Window", cmap="RdBu_r", vmin=-1, vmax=1)
    return figure
