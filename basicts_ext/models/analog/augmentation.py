"""Random changes to the gathered inputs in training: gaps, short histories and level shifts."""

import torch
from torch import Tensor

from basicts_ext.models.analog.bank import AnalogInputs
from basicts_ext.models.analog.config import BLOCK_LEN, RECENT_LEN

_OUTAGE_FRACTION = 0.03
_SHORT_HISTORY_FRACTION = 0.12
_LEVEL_SHIFT_FRACTION = 0.04


def _draw_uniform(inputs: AnalogInputs, by_series: bool = False) -> Tensor:
    batch_size, series_count, _ = inputs.recent.shape
    return torch.rand(batch_size, series_count if by_series else 1, 1, device=inputs.recent.device)


def drop_readings(inputs: AnalogInputs, window_fraction: float) -> None:
    """In place: `window_fraction` of the batch loses up to half of its readings, and some series their latest."""
    if not window_fraction:
        return
    count = max(1, round(window_fraction * len(inputs.recent)))
    is_chosen = _draw_uniform(inputs)[:count] < window_fraction * len(inputs.recent) / count
    rates = 0.5 * _draw_uniform(inputs)[:count] * is_chosen
    for values, rate in ((inputs.recent[:count], rates), (inputs.analogs[:count], rates.unsqueeze(-1))):
        values.masked_fill_(torch.rand_like(values) < rate, torch.nan)
    lengths = RECENT_LEN ** _draw_uniform(inputs, True) * (_draw_uniform(inputs, True) < _OUTAGE_FRACTION)
    recent_ages, analog_ages = _get_ages(inputs)
    inputs.recent.masked_fill_(recent_ages <= lengths, torch.nan)
    inputs.analogs[:, :, :2].masked_fill_(analog_ages[:, :, :2] <= lengths.unsqueeze(-1), torch.nan)
    inputs.trailing_means[:, :, 0].masked_fill_(lengths > BLOCK_LEN, torch.nan)


def change_history(inputs: AnalogInputs) -> None:
    """In place: some windows lose their older history, and in others it is at another level."""
    day_steps = inputs.selection.steps_per_day.clamp(min=1).unsqueeze(-1)
    recent_ages, analog_ages = _get_ages(inputs)
    mean_ages = (inputs.selection.origins.unsqueeze(-1) - inputs.starts[..., 0] - BLOCK_LEN // 2).unsqueeze(-1)
    is_cut = _draw_uniform(inputs) < _SHORT_HISTORY_FRACTION
    is_shifted = (_draw_uniform(inputs) < 2 * _LEVEL_SHIFT_FRACTION) & (_draw_uniform(inputs, True) < 0.5)
    cut_age, shift_age = (
        (day_steps * 60 ** _draw_uniform(inputs)).clamp(min=7),
        day_steps * 0.2 * 150 ** _draw_uniform(inputs),
    )
    factor = (2 * _draw_uniform(inputs) - 1).exp().where(is_shifted, 1.0).where(~is_cut, torch.nan)
    max_age = cut_age.where(is_cut, shift_age)
    inputs.recent *= factor.where(recent_ages > max_age, 1.0)
    for values, ages in ((inputs.analogs, analog_ages), (inputs.trailing_means, mean_ages)):
        values *= factor.unsqueeze(-1).where(ages > max_age.unsqueeze(-1), 1.0)


def _get_ages(inputs: AnalogInputs) -> tuple[Tensor, Tensor]:
    """Return how many rows before the origin each of `recent` and `analogs` lies."""
    steps = torch.arange(RECENT_LEN, device=inputs.recent.device)
    distances = (inputs.selection.origins[..., None, None] - inputs.starts[:, :, 1:]).float()
    return RECENT_LEN - steps, (distances.unsqueeze(-1) - steps[:BLOCK_LEN]).flatten(3)
