"""The effect of covariates: a learned log-factor at each step, compared with its mean over the pooled analogs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.data.series import Series
from basicts_ext.errors import UserError
from basicts_ext.models.analog.bank import PADDING, TIME_OF_DAY, AnalogInputs, SeriesBank
from basicts_ext.models.analog.config import BLOCK_LEN
from basicts_ext.models.base import CovariateSpec

EFFECT_COUNT = 4
_MAX_CATEGORIES = 16  # rarer ones share the encoding of an unknown category
_MAX_COLUMNS = 256
_WIDTH = 31  # too narrow for Muon, so AdamW trains it
_GAIN = 4  # the weights are this much smaller, so they learn faster than the pre-trained ones at the same rate
_DROPOUT = 0.08  # of the training windows, which lose a covariate's future values


def describe_covariates(series: Series) -> list[CovariateSpec]:
    """Return each covariate's encoding, fitted to the training split."""
    specs = []
    for covariate in series.covariates:
        values = covariate.values[: series.bounds[0]]
        if not len(values := values[~np.isnan(values)]):
            raise UserError(f"The covariate '{covariate.name}' has no value in the training split. Leave it out.")
        spec = CovariateSpec(covariate.name, covariate.is_future)
        if covariate.categories is None:
            spec = spec._replace(
                mean=float(values.mean(dtype=np.float64)), std=float(values.std(dtype=np.float64)) or 1.0
            )
        else:
            codes, counts = np.unique(values.astype(int), return_counts=True)
            frequent_codes = codes[np.argsort(-counts)][:_MAX_CATEGORIES]
            spec = spec._replace(categories=[covariate.categories[code] for code in frequent_codes])
        specs.append(spec)
    if (count := count_columns(specs)) > _MAX_COLUMNS:
        raise UserError(f"The covariates make {count} columns, past the limit of {_MAX_COLUMNS}. Use fewer.")
    return specs


def count_columns(specs: list[CovariateSpec]) -> int:
    return sum(len(spec.categories or [0]) for spec in specs)


def _encode(spec: CovariateSpec, series: Series) -> np.ndarray:
    """Return (time, 1 or node, column): standardised, or one-hot, and NaN where missing."""
    covariate = next((each for each in series.covariates if each.name == spec.name), None)
    if covariate is None:
        return np.full((len(series.values), 1, count_columns([spec])), np.nan, np.float32)
    values = covariate.values[..., None]
    if (covariate.categories is None) != (spec.categories is None) and not np.isnan(values).all():
        expected = "categories" if spec.categories else "numbers"
        raise UserError(f"The covariate '{spec.name}' had {expected} in training, and here it does not.")
    if spec.categories is None:
        return np.arcsinh((values - spec.mean) / spec.std)  # tames heavy tails, such as rainfall's
    names = covariate.categories or ()
    codes = np.array([names.index(name) if name in names else -1 for name in spec.categories])
    return (values == codes) + 0 * values


class CovariateBank:
    """The encoded covariates, laid out as `SeriesBank` lays out its values."""

    def __init__(self, specs: list[CovariateSpec], series: Series, device: torch.device) -> None:
        parts = [_encode(spec, series) for spec in specs]
        node_count = max(part.shape[1] for part in parts)
        columns = np.concatenate([np.broadcast_to(part, (len(part), node_count, part.shape[2])) for part in parts], -1)
        rows = F.pad(torch.tensor(columns, dtype=torch.float32).permute(1, 2, 0), (PADDING, 0), value=torch.nan)
        self.values = F.pad(rows.flatten(), (0, PADDING), value=torch.nan).to(device)
        offsets = (torch.arange(rows.shape[0] * rows.shape[1]) * rows.shape[2] + PADDING).view(1, -1)
        self.offsets, self.node_count, self.channel_count = offsets.to(device), node_count, series.values.shape[2]
        owners = torch.repeat_interleave(torch.tensor([part.shape[2] for part in parts]))
        self.owners, self.is_future = (
            owners.to(device),
            torch.tensor([spec.is_future for spec in specs])[owners].to(device),
        )

    def gather(self, bank: SeriesBank, inputs: AnalogInputs) -> Tensor:
        """Return (batch, 1 or node, 1 + analog, span, column). A past covariate is NaN from the origin on."""
        selection = inputs.selection._replace(series_offsets=self.offsets)
        values = bank.gather_runs(self.values, selection, inputs.starts, BLOCK_LEN).flatten(3)
        values = values.unflatten(1, (self.node_count, -1)).movedim(2, -1)
        rows = (inputs.starts.unsqueeze(-1) + bank.steps[:BLOCK_LEN]).flatten(3)
        is_known = (rows < inputs.selection.origins[..., None, None]).unsqueeze(-1) | self.is_future
        return values.where(is_known, torch.nan)


class CovariateEffects(nn.Module):
    smoothing: Tensor

    def __init__(self, specs: list[CovariateSpec], width: int) -> None:
        super().__init__()
        self.covariate_count = len(specs)
        self.hidden = nn.Linear(3 * count_columns(specs) + 3, _WIDTH)
        self.output = nn.Linear(_WIDTH, EFFECT_COUNT, bias=False)
        self.state_output = nn.Linear(EFFECT_COUNT * 2 * BLOCK_LEN, width, bias=False)
        self.persistence = nn.Parameter(torch.zeros(BLOCK_LEN))
        for weight in (*self.hidden.parameters(), self.output.weight):
            weight.data /= _GAIN
        nn.init.zeros_(self.state_output.weight)
        nn.init.zeros_(self.output.weight[:1])  # the first effect acts directly, so the model starts unchanged
        steps = torch.arange(2 * BLOCK_LEN)
        ages = (steps[:, None] - steps).float()
        smoothing = F.normalize((-ages / 3).exp() * (ages > 0), p=1, dim=1)
        self.register_buffer("smoothing", smoothing, persistent=False)

    def forward(self, covariates: CovariateBank, bank: SeriesBank, inputs: AnalogInputs, weights: Tensor) -> Tensor:
        """Return (batch, series, span, effect): the window's effects minus the analogs', pooled by `weights`."""
        values = covariates.gather(bank, inputs)
        is_known = values[:, :, :1] == values[:, :, :1]
        if self.training:
            draws = torch.rand(len(values), 1, 1, 1, self.covariate_count + 1, device=values.device)
            is_dropped = (draws[..., covariates.owners] < _DROPOUT / self.covariate_count) | (
                draws[..., -1:] < _DROPOUT
            )
            is_known[..., BLOCK_LEN:, :] &= ~is_dropped
        # The analogs hide what the window lacks, so that a missing covariate has no effect.
        observed_mask = is_known & (values == values)
        values = values.where(observed_mask, 0)
        selection = inputs.selection
        starts = torch.stack([-BLOCK_LEN - selection.leads, 0 * selection.leads], -1)
        days = (starts.unsqueeze(-1) + bank.steps[:BLOCK_LEN]).flatten(2) / selection.steps_per_day.unsqueeze(-1)
        angles = 2 * torch.pi * (inputs.calendar[..., TIME_OF_DAY, None] + days)
        calendar = torch.stack([angles.sin(), angles.cos(), (inputs.day_types[:, :, 0] >= 5).float()], -1)
        features = [
            values,
            self.smoothing @ values,
            observed_mask.float(),
            calendar.unsqueeze(2).expand(*values.shape[:-1], -1),
        ]
        hidden = F.linear(torch.cat(features, -1), _GAIN * self.hidden.weight, _GAIN * self.hidden.bias)
        effects = 3 * _GAIN * self.output(F.silu(hidden))
        has_values = observed_mask[:, :, 1:].any(-1, keepdim=True)
        differences = ((effects[:, :, :1] - effects[:, :, 1:]) * has_values).flatten(3)
        weights = weights.unflatten(1, (covariates.node_count, -1))
        return (weights @ differences).flatten(1, 2).unflatten(-1, (-1, EFFECT_COUNT))

    def compute_log_factors(self, effects: Tensor, leads: Tensor, gains: Tensor | float) -> Tensor:
        """Return (batch, series, BLOCK_LEN). The latest readings already show the context's effect, so it is undone."""
        direct = effects[..., 0] * gains
        decay = (4 * self.persistence - torch.arange(BLOCK_LEN, device=effects.device) / 6).sigmoid() * (
            leads == 0
        ).unsqueeze(-1)
        return (
            direct[..., BLOCK_LEN:] - 1.5 * decay * direct[..., BLOCK_LEN - 3 : BLOCK_LEN].mean(-1, keepdim=True)
        ).clamp(-3, 1.5)
