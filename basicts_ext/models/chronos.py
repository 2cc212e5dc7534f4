"""Chronos-2 (Ansari et al., 2025) as a baseline. It is not trained, and its weights stay in the Hugging Face cache."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basicts_ext.data.covariates import Covariate
from basicts_ext.data.holidays import get_holiday_mask
from basicts_ext.data.series import Series
from basicts_ext.data.windows import ScaledSeries, Windows
from basicts_ext.errors import UserError
from basicts_ext.models.base import Architecture, CovariateSpec, ModelConfig, get_covariate_specs
from basicts_ext.utils.dependencies import format_install_command
from basicts_ext.utils.fields import setting

REPOSITORY = "amazon/chronos-2"
REVISION = "915ec4364a8c2ad819c5cbfaf17fb092943969b0"
MAX_INPUT_LEN = 8192
DEFAULTS = {"adapt_intervals": False}  # it would forecast from up to 28 earlier origins too

_AUTOMATIC_INPUT_LEN = -1
_LEVELS = [index / 20 for index in range(1, 20)]
# Chronos-2 attends across its batch and then masks that, so the cost per series grows with the batch size.
_BATCH_SIZES = {"cpu": 4, "cuda": 128}
_HOLIDAY_COVARIATE = "<holiday>"


@dataclass
class Chronos2Config(ModelConfig):
    input_len: int = _AUTOMATIC_INPUT_LEN  # the context length
    covariates: list[list[Any]] | None = None  # `CovariateSpec`s; `basicts run` fills them in from the data
    repository: str = REPOSITORY
    revision: str = REVISION
    validation_forecasts: int = setting(64, 1)  # windows x series in validation; it takes at least one window


def derive_input_len(shape: ModelConfig) -> dict[str, Any]:
    """The default context is two weeks of 5-minute steps, and 2,048 of any longer step."""
    if shape.input_len == _AUTOMATIC_INPUT_LEN:
        return {"input_len": 4032 if shape.steps_per_day >= 288 else 2048}
    if shape.input_len > MAX_INPUT_LEN:
        raise UserError(f"Chronos2 takes an input_len of at most {MAX_INPUT_LEN}, not {shape.input_len}.")
    return {}


def download_weights() -> Path:
    """Return the directory of the pinned revision. Once it is cached, this makes no request."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(REPOSITORY, name, revision=REVISION) for name in ("config.json", "model.safetensors")]
    except Exception as error:  # the classes depend on the HTTP library of the installed huggingface_hub
        raise UserError(
            f"The weights of {REPOSITORY} (478 MB) cannot be downloaded. On a machine without network access, set "
            f"HF_HOME to a copy of a Hugging Face cache that has revision {REVISION}. {type(error).__name__}: {error}"
        ) from error
    return Path(paths[0]).parent


@cache
def load_pipeline(device: torch.device) -> Any:
    if not find_spec("chronos"):
        command = format_install_command('"chronos-forecasting>=3.0"')
        raise UserError(f"Chronos2 needs the `chronos` extra, which is not installed. Run: {command}")
    from chronos import Chronos2Model, Chronos2Pipeline
    from transformers.utils import logging as transformers_logging

    shows_progress = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]):
            model = Chronos2Model.from_pretrained(download_weights(), use_safetensors=True)
    finally:
        if shows_progress:
            transformers_logging.enable_progress_bar()
    return Chronos2Pipeline(model.to(device).eval())


class ChronosWindows(Windows):
    """Windows as Chronos-2 takes them: each sensor and channel alone, in original units."""

    def __init__(self, config: Chronos2Config, source: ScaledSeries, origins: Tensor, mode: str) -> None:
        super().__init__(source, origins, torch.tensor([-1]), config.output_len, mode)
        self.config, series = config, source.series
        names = {spec.name for spec in get_covariate_specs(config)}
        self.covariates = [covariate for covariate in series.covariates if covariate.name in names]
        if series.options.holidays:
            times = series.timeline.get_local_times(np.arange(int(origins.max()) + self.horizon))
            holiday_mask = get_holiday_mask(series.options.holidays, times)
            self.covariates.append(Covariate(_HOLIDAY_COVARIATE, holiday_mask[:, None].astype(np.float32), True))

    def with_origins(self, origins: Tensor) -> "ChronosWindows":
        return ChronosWindows(self.config, self.source, origins, "inference")

    def get_batch(self, origins: Tensor) -> dict[str, Any]:
        """The model calls `get_inputs` itself, so that memory holds the contexts of only one origin."""
        return {"windows": self, "origins": origins}

    def get_inputs(self, origin: int) -> list[dict[str, Any]]:
        """Return the input of each sensor and channel at `origin`. A missing value is NaN."""
        context_len, device = min(self.config.input_len, origin), self.source.device
        lags = torch.arange(-context_len, 0, device=device)
        values, observed_mask = self.source.gather_inputs(torch.tensor([origin], device=device), lags)
        contexts = values.where(observed_mask, torch.nan)[0].permute(1, 2, 0).cpu().numpy()
        past, future = np.arange(origin - context_len, origin), np.arange(origin, origin + self.horizon)
        inputs = []
        for node, channels in enumerate(contexts):
            covariates = {
                "past_covariates": {each.name: _gather(each, past, node) for each in self.covariates},
                "future_covariates": {
                    each.name: _gather(each, future, node) for each in self.covariates if each.is_future
                },
            }
            inputs += [{"target": context} | covariates for context in channels]
        return inputs


def _gather(covariate: Covariate, rows: np.ndarray, node: int) -> np.ndarray:
    """Return numbers, or category names, which Chronos-2 encodes itself. Rows after the series are missing."""
    column = covariate.values[:, node % covariate.values.shape[1]]
    values = np.where(rows < len(column), column.take(rows, mode="clip"), np.nan)
    if covariate.categories is None:
        return values
    return np.array([*covariate.categories, None], dtype=object)[np.nan_to_num(values, nan=-1).astype(int)]


class Chronos2(Architecture):
    supports_quantiles = supports_covariates = supports_unseen_sensors = supports_any_horizon = True
    scales_windows = True
    unused_settings = ("hide_share", "norm_each_channel", "loss", "relative_weight")

    def __init__(self, config: Chronos2Config) -> None:
        super().__init__(config)
        # A model file records its weights' source, but must not choose it: any user can add a commit to a repository.
        if (config.repository, config.revision) != (REPOSITORY, REVISION):
            raise UserError(
                f"Chronos2 loads only repository={REPOSITORY} at revision={REVISION}, "
                f"not {config.repository} at {config.revision}."
            )

    @property
    def pipeline(self) -> Any:
        """The network is not a submodule, so it is absent from `state_dict`, and so from the model file."""
        return load_pipeline(self.lags.device)

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.pipeline.model.parameters())

    @property
    def min_history_steps(self) -> int:
        return min(self.lookback, max(3, round(self.config.steps_per_day)))

    @staticmethod
    def describe_covariates(series: Series) -> list[list[Any]]:
        return [list(CovariateSpec(covariate.name, covariate.is_future)) for covariate in series.covariates]

    def build_windows(self, source: ScaledSeries, origins: Tensor, mode: str, sensor_indices: Tensor) -> ChronosWindows:
        return ChronosWindows(self.config, source, origins, mode)

    def forward(self, windows: ChronosWindows, origins: Tensor, **_: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Return the median as `prediction` (batch, horizon, node, channel), and `quantiles`, in original units."""
        pipeline, batch_size, forecasts = self.pipeline, _BATCH_SIZES[self.lags.device.type], []
        with torch.random.fork_rng([]):  # the pipeline's DataLoader draws a seed
            for origin in origins.tolist():
                forecasts += pipeline.predict_quantiles(
                    windows.get_inputs(origin), windows.horizon, _LEVELS, batch_size=batch_size
                )[0]
        # (batch x node x channel, horizon, level) -> (batch, horizon, node, channel, level)
        quantiles = torch.cat(forecasts).unflatten(0, (-1, *windows.source.series.values.shape[1:])).movedim(3, 1)
        return {"prediction": quantiles[..., len(_LEVELS) // 2], "quantiles": quantiles}
