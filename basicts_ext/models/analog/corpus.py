"""The pre-training corpus: variants of each data set, and random batches drawn from them on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.data.timeline import Timeline
from basicts_ext.errors import UserError
from basicts_ext.models.analog.bank import Selection, SeriesBank
from basicts_ext.models.analog.config import BLOCK_LEN
from basicts_ext.models.analog.neighbours import NEIGHBOUR_COUNTS, NeighbourAverager, compute_correlations

GROUP_SIZE = 64  # series in one row of a batch
_MAX_SERIES = 400  # of one variant: a larger data set is split
_SIZE_EXPONENT = 0.35
# A coarser step in minutes -> its weight. Hourly counts are the most common export.
_COARSER_STEPS = {10: 0.2, 15: 0.4, 30: 0.4, 60: 1.5, 180: 0.15, 1440: 0.15}
_MAX_LEAD_BLOCKS = 420  # a week of minutes


def _with_values(series: Series, values: np.ndarray, timeline: Timeline | None = None) -> Series:
    """Return a plain series of `values` (time, series), with the holidays of `series`."""
    sensors, values = tuple(map(str, range(values.shape[1]))), values[..., None].astype(np.float32)
    return Series(values, timeline or series.timeline, sensors, ("value",), (0, 0), options=series.options)


def _change_step(timeline: Timeline, factor: float) -> Timeline:
    shifts = tuple((round(row / factor), seconds) for row, seconds in timeline.shifts)
    return replace(timeline, step=timeline.step * factor, shifts=shifts)


def _copy_weeks(values: np.ndarray, steps_per_day: float, generator: np.random.Generator) -> np.ndarray:
    """Overwrite runs of days in a few series with the week before, as agencies do to fill gaps."""
    values, week_steps = values.copy(), round(7 * steps_per_day)
    for column in np.flatnonzero(generator.random(values.shape[1]) < 0.08) if len(values) > 2 * week_steps else ():
        start = int(generator.integers(week_steps, len(values)))
        end = min(len(values), start + round(steps_per_day * generator.uniform(1, 30)))
        for row in range(start, end, week_steps):
            values[row : min(end, row + week_steps), column] = values[
                row - week_steps : min(end - week_steps, row), column
            ]
    return values


def make_variants(series: Series, generator: np.random.Generator) -> Iterator[tuple[Series, float]]:
    """Yield the training split and series derived from it, each with a relative weight."""
    values, timeline = series.values[: series.bounds[0]].reshape(series.bounds[0], -1), series.timeline
    values = values[:, (np.abs(values) > 0).mean(axis=0) > 0.02]
    if not values.size:
        raise UserError(f"The training split of {series.name} has no series with readings other than 0. Leave it out.")
    minutes, series_count = timeline.step / pd.Timedelta(minutes=1), values.shape[1]
    own_values = _copy_weeks(values, timeline.steps_per_day, generator) if minutes < 60 else values
    yield _with_values(series, own_values), 1.5
    layers = [(values, 1.0)]
    if series_count >= 8:  # sums of similar series are smoother and larger
        partners = compute_correlations(values, timeline.steps_per_day)
        nearest = partners[1][partners[0].topk(5).indices].numpy()[
            generator.permutation(series_count)[: series_count // 2]
        ]
        layers.append((values[:, nearest].sum(axis=2), 0.35))
        yield _with_values(series, layers[-1][0]), 0.4
    for step, weight in _COARSER_STEPS.items():
        factor = step / minutes
        if (
            factor > 1
            and factor.is_integer()
            and (row_count := len(values) // int(factor)) >= max(42, 10 * 1440 / step)
        ):
            for layer, layer_weight in layers:
                coarse = layer[: row_count * int(factor)].reshape(row_count, int(factor), -1).mean(axis=1)
                yield _with_values(series, coarse, _change_step(timeline, factor)), weight * layer_weight
    counts = np.nan_to_num(values)
    if (counts >= 0).all() and (counts == counts.round()).all() and np.nanmean(values) >= 20:
        rates = np.exp(generator.uniform(np.log(0.02), np.log(0.5), series_count))
        yield _with_values(series, generator.binomial(counts.astype(int), rates) + 0 * values), 0.2
        if minutes == 5:
            fine = generator.multinomial(counts.astype(int), [0.2] * 5).transpose(0, 2, 1) + 0 * values[:, None]
            yield _with_values(series, fine.reshape(-1, series_count), _change_step(timeline, 0.2)), 0.3


class Corpus:
    """Each batch row holds `GROUP_SIZE` series of one variant: neighbours at one origin, or a small set at several."""

    def __init__(self, datasets: Sequence[Series], device: torch.device) -> None:
        generator, variants, weights = np.random.default_rng(0), [], []
        for series in datasets:
            parts = [
                (_with_values(variant, variant.values[:, columns, 0]), weight * len(columns) / len(variant.sensors))
                for variant, weight in make_variants(series, generator)
                for columns in np.array_split(np.arange(len(variant.sensors)), -(-len(variant.sensors) // _MAX_SERIES))
                if np.isfinite(variant.values[BLOCK_LEN:, columns]).any()
            ]
            # A data set counts by its size in hours, so that a fine step alone earns no more weight.
            size = (
                np.isfinite(parts[0][0].values).sum()
                * len(parts[0][0].sensors) ** -0.2
                / series.timeline.steps_per_day**0.5
            )
            total = sum(weight for _, weight in parts)
            variants += [part for part, _ in parts]
            weights += [size**_SIZE_EXPONENT * weight / total for _, weight in parts]
        self.bank = SeriesBank(variants, BLOCK_LEN * (_MAX_LEAD_BLOCKS + 1), device)
        self.cumulative_weights = torch.tensor(np.cumsum(weights) / sum(weights), dtype=torch.float32, device=device)
        width = max(GROUP_SIZE, *(len(variant.sensors) for variant in variants))
        self.correlations = torch.zeros(len(variants), width, width, device=device)
        origins, stds = [], []
        for index, variant in enumerate(variants):
            values, count = variant.values[..., 0], len(variant.sensors)
            self.correlations[index, :count, :count] = compute_correlations(values, variant.timeline.steps_per_day)[0]
            observed_counts = np.isfinite(values).sum(axis=1)
            observed_counts[: min(BLOCK_LEN, round(variant.timeline.steps_per_day) + 6)] = 0
            origins.append(np.flatnonzero(observed_counts > 0.25 * observed_counts.max()))
            stds.append(
                max(
                    float(
                        np.nanmean(np.abs(values - np.nansum(values, 0) / np.maximum(1, np.isfinite(values).sum(0))))
                    ),
                    1e-12,
                )
            )
        counts = np.array(list(map(len, origins)))
        self.origins, self.origin_counts, self.origin_offsets, self.deviations = (
            torch.tensor(each, device=device)
            for each in (np.concatenate(origins), counts, np.cumsum(counts) - counts, stds)
        )

    def draw_batch(self, batch_size: int) -> tuple[Selection, NeighbourAverager, Tensor]:
        """Return the windows, their neighbours, and their data sets' mean absolute deviations (batch, 1, 1)."""
        device = self.origins.device

        def draw_uniform(count: int = 1) -> Tensor:
            return torch.rand(batch_size, count, device=device)

        variants = torch.searchsorted(self.cumulative_weights, draw_uniform()).clamp(max=len(self.deviations) - 1)
        series_counts, slots = self.bank.series_counts[variants], torch.arange(GROUP_SIZE, device=device)
        # Some rows take only a few series, as many exports have no more.
        member_counts = series_counts.minimum((1 + 4 * draw_uniform()).long().where(draw_uniform() < 0.15, GROUP_SIZE))
        seeds = (draw_uniform() * series_counts).long()
        columns = torch.arange(self.correlations.shape[1], device=device)
        scores = self.correlations[variants, seeds][:, 0].sqrt() + draw_uniform() * draw_uniform(len(columns))
        series = (
            scores.masked_fill(columns >= series_counts, -1).topk(GROUP_SIZE).indices.gather(1, slots % member_counts)
        )
        window_indices = slots // member_counts
        positions = (draw_uniform(GROUP_SIZE).gather(1, window_indices) * self.origin_counts[variants]).long()
        origins = self.origins[self.origin_offsets[variants] + positions.minimum(self.origin_counts[variants] - 1)]
        max_blocks = (7 * self.bank.steps_per_day[variants] / BLOCK_LEN).clamp(2, _MAX_LEAD_BLOCKS)
        leads = BLOCK_LEN * (max_blocks ** draw_uniform()).long() * (draw_uniform() < 0.15)

        same_window = window_indices.unsqueeze(2) == window_indices.unsqueeze(1)
        correlations = self.correlations[variants.unsqueeze(2), series.unsqueeze(2), series.unsqueeze(1)] * same_window
        averager = NeighbourAverager.from_neighbours(*correlations.topk(NEIGHBOUR_COUNTS[-1]), same_window)
        selection = self.bank.select(variants, series, origins, leads.expand_as(origins))
        return selection, averager, self.deviations[variants].unsqueeze(-1)
