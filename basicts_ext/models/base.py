"""The base class of every architecture: the task's shape, the model's capabilities, and BasicTS's call convention."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from basicts.configs import BasicTSModelConfig
from torch import Tensor, nn

from basicts_ext.data.series import Series
from basicts_ext.data.windows import PROTOCOL_INPUT_LEN, ScaledSeries, Windows
from basicts_ext.utils.fields import setting

SHAPE_FIELDS = ("num_features", "num_channels", "steps_per_day")
DATA_FIELDS = (*SHAPE_FIELDS, "covariates")  # config fields that come from the data, and so are not settings


@dataclass
class ModelConfig(BasicTSModelConfig):
    """`basicts run` fills in `SHAPE_FIELDS` from the data. `num_features` is BasicTS's name for the sensor count."""

    input_len: int = setting(12, 1)
    output_len: int = setting(12, 1)
    num_features: int = 1
    num_channels: int = 1
    steps_per_day: float = 288

    @property
    def slots_per_day(self) -> int:
        return math.ceil(self.steps_per_day)


class CovariateSpec(NamedTuple):
    """A covariate's encoding. Configs and model files hold it as a list."""

    name: str
    is_future: bool
    mean: float = 0.0
    std: float = 1.0
    categories: list[str] | None = None


def get_covariate_specs(config: dict[str, Any]) -> list[CovariateSpec]:
    return [CovariateSpec(*values) for values in config.get("covariates") or []]


@dataclass
class Window:
    """A batch of scaled look-backs. A calendar is the local time of day as a fraction, and the day of week / 7."""

    values: Tensor  # (batch, lag, node, channel), 0 where missing
    observed: Tensor  # (batch, lag, node, channel), bool
    calendar: Tensor  # (batch, 2), at the last input
    states: Tensor | None = None  # (batch, node, width): a frozen encoder's cached output
    sample: bool = False
    targets: Tensor | None = None  # (batch, horizon, node, channel); in training only
    target_mask: Tensor | None = None
    step: int = 0  # the training step, from 1; 0 outside training
    epoch: int | None = None

    def get_input_calendar(self, step_count: int, steps_per_day: float) -> Tensor:
        """Return the calendar (batch, step_count, 2) of the last `step_count` inputs."""
        offsets = torch.arange(1 - step_count, 1, device=self.calendar.device) / steps_per_day
        days = self.calendar[:, :1] + offsets + 1e-4  # the margin keeps midnight from rounding to the day before
        weekday = ((7 * self.calendar[:, 1:]).round() + days.floor()) % 7
        return torch.stack([days % 1, weekday / 7], -1)

    def get_calendar_through_horizon(self, step_count: int, config: ModelConfig) -> Tensor:
        """Return the calendar (batch, step_count, 2) of the steps that end with the last target."""
        time_of_day, weekday = self.calendar.unbind(-1)
        last_target = torch.stack([time_of_day + config.output_len / config.steps_per_day, weekday], -1)
        return replace(self, calendar=last_target).get_input_calendar(step_count, config.steps_per_day)


class Architecture(nn.Module):
    """A forecaster. Subclasses implement `forecast`, and set `lags` if they skip rows of their look-back."""

    # If true, the constructor is called as `cls(config, graph)`, with the (node, node) weights as a `csr_array`.
    supports_graph: ClassVar[bool] = False
    # If true, `forecast` adds `samples` (batch, horizon, node, channel, sample) when `window.sample` is set.
    supports_samples: ClassVar[bool] = False
    # If true, `forecast` adds `quantiles` (batch, horizon, node, channel, level) at 0.05, 0.10, ..., 0.95.
    supports_quantiles: ClassVar[bool] = False
    # If true, the model reads holidays and covariates, and its config gets `covariates` from `describe_covariates`.
    supports_covariates: ClassVar[bool] = False
    # If true, the model forecasts sensors that it was not trained on. It needs `scales_windows` too.
    supports_unseen_sensors: ClassVar[bool] = False
    # If true, the weights do not depend on `output_len`.
    supports_any_horizon: ClassVar[bool] = False
    # If true, the model scales each window itself, so its inputs and outputs are in original units.
    scales_windows: ClassVar[bool] = False
    # The memory that `build_windows` needs for each reading, for the check before a run.
    bytes_per_value: ClassVar[int] = ScaledSeries.BYTES_PER_VALUE
    # Config fields on which pre-trained weights must agree with the model.
    shape_settings: ClassVar[tuple[str, ...]] = ()
    # Training settings that do not apply to the model, and are refused.
    unused_settings: ClassVar[tuple[str, ...]] = ()
    # Config fields that the weights do not depend on, so that `eval` and `predict` may override them.
    inference_settings: ClassVar[tuple[str, ...]] = ()
    # If true, `forecast` returns `loss` in training, so the `loss` setting does not apply.
    has_own_loss: ClassVar[bool] = False

    lags: Tensor
    # For a model with seasonal lags: the step, relative to the first target, whose local time of day each lag shares.
    lag_anchors: Tensor | None = None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config: Any = config
        # The rows that the model reads, relative to the first target: -1 is the latest reading.
        self.register_buffer("lags", torch.arange(-config.input_len, 0), persistent=False)

    @property
    def lookback(self) -> int:
        return -int(self.lags.min())

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    @property
    def min_history_steps(self) -> int:
        """The steps that a forecast needs. Older ones help, but many training windows lack them too."""
        return min(self.lookback, max(PROTOCOL_INPUT_LEN, round(7 * self.config.steps_per_day)))

    def build_windows(self, source: ScaledSeries, origins: Tensor, mode: str, sensor_indices: Tensor) -> Windows:
        """`sensor_indices` (node,) gives each sensor's position in training, or -1 for an unseen sensor."""
        return Windows(source, origins, self.lags, self.config.output_len, mode, self.lag_anchors)

    def get_pretrained_path(self) -> Path | None:
        """Return the model file whose network `load_pretrained` gets before training, if any."""
        return None

    def load_pretrained(self, source: "Architecture") -> None:
        self.load_state_dict(source.state_dict())

    def load_fitted(self, source: "Architecture") -> None:
        """Take the weights of the same model, to train on. With `supports_unseen_sensors`, sensors may be appended."""
        self.load_state_dict(source.state_dict())

    def prepare_from_series(self, series: Series) -> None:
        """Like `prepare`, for a model that `scales_windows`. It must read only the training split."""

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        """Fit stored buffers to the scaled training split (time, node, channel), once, before training.

        `stats` are the scaler's `mean`, `std` and `unit`, each (node, channel).
        """

    def forecast(self, window: Window) -> dict[str, Tensor]:
        """Return the scaled `prediction` (batch, horizon, node, channel), and `loss` if the model has its own."""
        raise NotImplementedError

    def forward(
        self,
        inputs: Tensor,
        inputs_timestamps: Tensor,
        inputs_mask: Tensor | None = None,
        targets: Tensor | None = None,
        targets_mask: Tensor | None = None,
        gathered: bool = False,
        states: Tensor | None = None,
        sample: bool = False,
        step: int = 0,
        epoch: int | None = None,
        **_: Any,
    ) -> dict[str, Tensor]:
        """Forecast from `inputs` (batch, time, node[, channel]) and `inputs_timestamps` (batch, time, 2).

        The inputs are consecutive steps, as BasicTS cuts them, or with `gathered` only the rows in `lags`.
        """
        has_channel_axis = inputs.dim() == 4
        if not has_channel_axis:
            inputs, inputs_mask, targets, targets_mask = (  # type: ignore[assignment]
                None if tensor is None else tensor.unsqueeze(-1)
                for tensor in (inputs, inputs_mask, targets, targets_mask)
            )
        observed_mask = torch.ones_like(inputs, dtype=torch.bool) if inputs_mask is None else inputs_mask
        if not gathered:
            rows = inputs.shape[1] + self.lags
            observed_mask = observed_mask[:, rows.clamp(min=0)] & (rows >= 0)[:, None, None]
            inputs = inputs[:, rows.clamp(min=0)].where(observed_mask, 0.0)
        window = Window(inputs, observed_mask, inputs_timestamps[:, -1].float(), states, sample)
        if self.training:  # otherwise BasicTS passes uninitialised memory as the targets
            window.targets, window.target_mask, window.step, window.epoch = targets, targets_mask, step, epoch
        output = self.forecast(window)
        if not has_channel_axis:
            output |= {key: output[key].squeeze(3) for key in output.keys() & {"prediction", "samples"}}
        return output
