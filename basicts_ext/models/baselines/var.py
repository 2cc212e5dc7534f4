"""Vector autoregression, fitted by ridge regression. Its order is `input_len`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from basicts_ext.errors import UserError
from basicts_ext.models.base import Architecture, ModelConfig, Window
from basicts_ext.models.layers import forward_fill
from basicts_ext.utils.fields import setting

MAX_REGRESSORS = 8000  # the Gram matrix then takes 0.5 GB
_ROWS_PER_CHUNK = 2048
_MIN_RIDGE = 1e-9  # a constant or duplicated sensor makes the Gram matrix singular

PRESETS = {"paper": {"ridge": 0.0}}


@dataclass
class VARConfig(ModelConfig):
    input_len: int = setting(3, 1)
    ridge: float = setting(0.01, 0)  # the penalty on the squared coefficients, relative to the mean squared error


class VAR(Architecture):
    """x(t) = c + A_p x(t - p) + ... + A_1 x(t - 1), iterated over the horizon. Gaps repeat the previous reading."""

    coefficients: Tensor  # (lag x series + 1, series): the oldest lag first, and the intercept last

    def __init__(self, config: VARConfig) -> None:
        super().__init__(config)
        series_count = config.num_features * config.num_channels
        regressor_count = config.input_len * series_count
        if regressor_count > MAX_REGRESSORS:
            max_order = MAX_REGRESSORS // series_count
            remedy = f"Lower input_len to {max_order}" if max_order else "Use fewer sensors, or another model"
            raise UserError(
                f"VAR would have {regressor_count:,} regressors (input_len x sensors x channels), above the limit of "
                f"{MAX_REGRESSORS:,}. {remedy}."
            )
        self.register_buffer("coefficients", torch.zeros(regressor_count + 1, series_count))

    def prepare(
        self, values: Tensor, observed_mask: Tensor, stats: dict[str, Tensor], grid: tuple[int, int] | None
    ) -> None:
        """Solve the normal equations, which are accumulated in chunks of rows."""
        order = self.config.input_len
        filled = forward_fill(values.unsqueeze(0), observed_mask.unsqueeze(0))[0].flatten(1)
        target_rows = observed_mask[order:].flatten(1).any(1).nonzero()[:, 0] + order
        if not len(target_rows):
            raise UserError(f"The training split has no reading after its first {order} steps. Lower input_len.")
        moments = torch.zeros_like(self.coefficients, dtype=torch.float64)
        gram = moments.new_zeros(len(moments), len(moments))
        for rows in target_rows.split(_ROWS_PER_CHUNK):
            regressors = F.pad(filled[rows.unsqueeze(1) + self.lags].flatten(1), (0, 1), value=1.0).double()
            gram.addmm_(regressors.T, regressors)
            moments.addmm_(regressors.T, filled[rows].double())
        gram.diagonal()[:-1] += max(self.config.ridge, _MIN_RIDGE) * len(target_rows)
        self.coefficients.copy_(torch.linalg.solve(gram, moments))

    def forecast(self, window: Window) -> dict[str, Tensor]:
        steps = list(forward_fill(window.values, window.observed).flatten(2).unbind(1))
        order = len(steps)
        for _ in range(self.config.output_len):
            steps.append(torch.addmm(self.coefficients[-1], torch.cat(steps[-order:], 1), self.coefficients[:-1]))
        return {"prediction": torch.stack(steps[order:], 1).unflatten(2, window.values.shape[2:])}
