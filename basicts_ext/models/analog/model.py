"""AnalogNet, assembled: the pre-trained network, with the sensor weights and covariate effects that fitting adds."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from basicts_ext.data.series import Series
from basicts_ext.data.windows import ScaledSeries
from basicts_ext.errors import UserError
from basicts_ext.models.analog.adapter import SensorAdapter
from basicts_ext.models.analog.augmentation import drop_readings
from basicts_ext.models.analog.bank import FIXED_DAYS, TIME_OF_DAY, Selection
from basicts_ext.models.analog.config import BLOCK_LEN, RECENT_LEN, AnalogNetConfig
from basicts_ext.models.analog.covariates import CovariateEffects, describe_covariates
from basicts_ext.models.analog.neighbours import find_neighbours
from basicts_ext.models.analog.network import AnalogNetwork, compute_loss
from basicts_ext.models.analog.pooling import PooledWindow
from basicts_ext.models.analog.windows import AnalogWindows
from basicts_ext.models.base import Architecture, get_covariate_specs

SHIPPED_WEIGHTS = Path(__file__).with_name("pretrained.safetensors")
_SERIES_PER_PASS = 700  # on a CPU, the analogs of this many series stay in the cache
_MIN_HORIZON_LIMIT = 48


class AnalogNet(Architecture):
    supports_quantiles = supports_covariates = supports_unseen_sensors = supports_any_horizon = True
    scales_windows = has_own_loss = True
    bytes_per_value = 14  # the bank's values and two trailing means, and two masks
    shape_settings = ("width", "inner_width", "layers", "heads")
    unused_settings = ("hide_share", "norm_each_channel")

    def __init__(self, config: AnalogNetConfig) -> None:
        super().__init__(config)
        self.network = AnalogNetwork(config)
        self.adapter = SensorAdapter(config) if config.sensor_embeddings and config.fine_tune else None
        self.covariate_effects = (
            CovariateEffects(get_covariate_specs(config), config.width) if config.covariates else None
        )
        if not config.fine_tune:
            if config.covariates or not config.pretrained:
                reason = "covariates" if config.covariates else "pretrained=false"
                raise UserError(f"With {reason}, AnalogNet must be fitted. Leave fine_tune=false out.")
            self.requires_grad_(False)

    @property
    def lookback(self) -> int:
        return max(RECENT_LEN, round(max(FIXED_DAYS) * max(1, self.config.steps_per_day)) + BLOCK_LEN)

    @property
    def min_history_steps(self) -> int:
        return max(3, min(RECENT_LEN, round(self.config.steps_per_day)))

    @staticmethod
    def describe_covariates(series: Series) -> list[list[Any]]:
        return [list(spec) for spec in describe_covariates(series)]

    def get_pretrained_path(self) -> Path | None:
        pretrained = self.config.pretrained
        return SHIPPED_WEIGHTS if pretrained is True else Path(pretrained) if pretrained else None

    def load_pretrained(self, source: Architecture) -> None:
        if not isinstance(source, AnalogNet):
            raise UserError(f"pretrained={self.config.pretrained} is not an AnalogNet.")
        for key in self.shape_settings:
            if source.config[key] != self.config[key]:
                raise UserError(
                    f"The pre-trained weights have {key}={source.config[key]}, not {self.config[key]}. "
                    f"Leave {key} out, or set pretrained=false."
                )
        self.network.load_state_dict(source.network.state_dict())

    def load_fitted(self, source: Architecture) -> None:
        state, source_state = self.state_dict(), source.state_dict()
        for name, tensor in source_state.items():
            if name in state and tensor.shape == state[name].shape:
                state[name].copy_(tensor)
            elif name in ("adapter.series", "adapter.covariate_gains", "adapter.hub_logits") and tensor.numel():
                state[name][..., : tensor.shape[-2] - 1, :] = tensor[..., :-1, :]

    def prepare_from_series(self, series: Series) -> None:
        if self.adapter is not None:
            values = series.values[: series.bounds[0]].reshape(series.bounds[0], -1)
            weights, indices = find_neighbours(values, series.timeline.steps_per_day)
            self.adapter.neighbour_weights.copy_(weights)
            self.adapter.neighbour_indices.copy_(indices)

    def build_windows(self, source: ScaledSeries, origins: Tensor, mode: str, sensor_indices: Tensor) -> AnalogWindows:
        limit = max(_MIN_HORIZON_LIMIT, round(7 * source.series.timeline.steps_per_day))
        if self.config.output_len > limit:
            raise UserError(f"AnalogNet forecasts up to {limit} steps of this length, not {self.config.output_len}.")
        return AnalogWindows(self, source, origins, mode, sensor_indices)

    def forward(  # type: ignore[override]
        self, windows: AnalogWindows, origins: Tensor, error_weights: Tensor | float = 1.0, **_: Any
    ) -> dict[str, Tensor]:
        """Return `prediction` (batch, horizon, node, channel) and its `quantiles` in original units, or `loss`."""
        horizon, block_count = self.config.output_len, -(-self.config.output_len // BLOCK_LEN)
        step_count = min(horizon, BLOCK_LEN)
        if self.training:  # each window trains on one of its blocks
            selection = windows.select(origins, BLOCK_LEN * torch.randint_like(origins, block_count))
            window, median, offsets = self._forecast_block(windows, selection, step_count)
            is_target = selection.leads.unsqueeze(-1) + windows.bank.steps[:step_count] < horizon
            targets = windows.bank.gather_targets(selection)[..., :step_count].where(is_target, torch.nan)
            weights = window.scale * (error_weights.view(-1, 1) if isinstance(error_weights, Tensor) else error_weights)
            return {"loss": compute_loss(median, offsets, window, targets, weights)}

        leads = BLOCK_LEN * torch.arange(block_count, device=origins.device).repeat(len(origins))
        size = max(1, _SERIES_PER_PASS * (64 if origins.is_cuda else 1) // len(windows.series_indices))
        blocks = []
        for chunk in zip(origins.repeat_interleave(block_count).split(size), leads.split(size), strict=True):
            window, median, offsets = self._forecast_block(windows, windows.select(*chunk), step_count)
            blocks.append(
                torch.addcmul(window.loc.unsqueeze(-1), offsets.add_(median.unsqueeze(-1)), window.scale.unsqueeze(-1))
            )
        # (batch x block, series, step, level) -> (batch, horizon, node, channel, level)
        quantiles = torch.cat(blocks).transpose(1, 2).unflatten(0, (len(origins), -1)).flatten(1, 2)[:, :horizon]
        quantiles = quantiles.unflatten(2, windows.source.series.values.shape[1:])
        return {"prediction": quantiles[..., quantiles.shape[-1] // 2], "quantiles": quantiles}

    def _forecast_block(
        self, windows: AnalogWindows, selection: Selection, step_count: int
    ) -> tuple[PooledWindow, Tensor, Tensor]:
        inputs, adapter, indices = windows.bank.gather_inputs(selection), self.adapter, windows.series_indices
        if self.training:
            drop_readings(inputs, self.config.masked_fraction)
        window, effects = self.network.pool(inputs), None
        if self.covariate_effects is not None:
            with torch.autocast(indices.device.type, enabled=False):
                effects = self.covariate_effects(
                    windows.covariates, windows.bank, inputs, window.weights.detach().mean(2)
                )

        def adapt(index: int, hidden: Tensor) -> Tensor:
            if not index and effects is not None and self.covariate_effects is not None:
                hidden = hidden + self.covariate_effects.state_output(effects.flatten(2))
            if adapter is None:
                return hidden
            if not index:
                return hidden + adapter.embed(indices, inputs.calendar[..., TIME_OF_DAY])
            return adapter.mix(index, hidden, indices, window.is_active)

        median, offsets = self.network(inputs, window, windows.averager, step_count, adapt)
        if effects is not None and self.covariate_effects is not None:
            gains = 1.0 if adapter is None else (4 * adapter.covariate_gains[indices]).exp()
            factors = self.covariate_effects.compute_log_factors(effects, selection.leads, gains)[
                ..., :step_count
            ].exp()
            median = median + (median - window.zero_level).clamp(0, 6) * (factors - 1)
            offsets = offsets * factors.sqrt().unsqueeze(-1)
        return window, median, offsets
