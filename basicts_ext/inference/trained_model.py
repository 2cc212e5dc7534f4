"""A model with its scaler, calibration and metadata. Validation, testing and live forecasts all go through it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from basicts_ext.data.metadata import TrainingDataMetadata
from basicts_ext.data.repeats import find_repeated_windows
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.series import Series
from basicts_ext.data.windows import PROTOCOL_INPUT_LEN, ScaledSeries, Windows, subsample_evenly
from basicts_ext.evaluation.calibration import QuantileCalibrator, ResidualCalibrator, SampleCalibrator
from basicts_ext.evaluation.metrics import LEVELS, MetricAccumulator, Metrics, compute_sample_quantiles, require_finite
from basicts_ext.inference.export import OnBatch
from basicts_ext.inference.recent_errors import RecentErrors
from basicts_ext.models.base import Architecture
from basicts_ext.utils import devices
from basicts_ext.utils.distributed import SINGLE_PROCESS, DistributedContext

_SERIES_PER_BATCH = 2800  # windows x sensors, on a CPU
_VALUES_PER_BATCH = 20_000_000  # series x horizon x samples or quantiles
_MIN_CALIBRATION_WINDOWS = 300
_MAX_CALIBRATION_TARGETS = 10_000_000
_INTERVAL_LEVELS = torch.tensor([0.05, 0.95])
_MAX_WINDOW_Z_SCORE = 50  # a sensor's first readings can give a tiny deviation

type OnProgress = Callable[[float], None] | None


@dataclass
class Prediction:
    """Scaled tensors on the CPU."""

    point: Tensor  # (batch, horizon, node, channel)
    samples: Tensor | None  # (batch, horizon, node, channel, sample)
    all_inputs_missing: Tensor | None  # (batch, 1, node, channel), over the last `PROTOCOL_INPUT_LEN` inputs
    # (batch, 1, node, channel), if some sensors are scaled by window: the network's output x scale + loc is `point`.
    window_loc: Tensor | None = None
    window_scale: Tensor | None = None
    interval_factors: Tensor | None = None  # like `point`: they stretch the samples and quantiles about it
    quantiles: Tensor | None = None  # (batch, horizon, node, channel, level), from a model that outputs them

    def adapt(self, values: Tensor) -> Tensor:
        """Apply `interval_factors` to samples or quantiles."""
        if self.interval_factors is None:
            return values
        return torch.lerp(self.point.unsqueeze(-1), values, self.interval_factors.unsqueeze(-1))

    def to_network_units(self, values: Tensor) -> Tensor:
        """Undo the window scaling of (batch, horizon, node, channel). A scale of 0 gives 0."""
        if self.window_loc is None or self.window_scale is None:
            return values
        rescaled = ((values - self.window_loc) / self.window_scale).clamp(-_MAX_WINDOW_Z_SCORE, _MAX_WINDOW_Z_SCORE)
        is_rescaled = (self.window_loc != 0) | (self.window_scale != 1)
        return rescaled.where(self.window_scale > 0, 0 * values).where(is_rescaled, values)

    def from_network_units(self, values: Tensor) -> Tensor:
        """Apply the window scaling to (batch, horizon, node, channel[, sample or level])."""
        if self.window_loc is None or self.window_scale is None:
            return values
        shape = self.window_loc.shape + (1,) * (values.dim() - 4)
        return torch.addcmul(self.window_loc.view(shape), values, self.window_scale.view(shape))


@dataclass
class TrainedModel:
    name: str
    network: Architecture
    model_config: dict[str, Any]
    scaler: MaskedScaler
    metadata: TrainingDataMetadata
    graph: sparse.csr_array | None
    settings: dict[str, Any]
    device: torch.device
    dtype: torch.dtype
    group: DistributedContext = SINGLE_PROCESS  # the ranks among which batches are sharded
    calibration: ResidualCalibrator | SampleCalibrator | QuantileCalibrator | None = None
    coverage: np.ndarray | None = None  # `compute_coverage` of the fitted period; None in format version 1
    # Each of `metadata.sensors`' position in training, or -1; None if they are the sensors of training.
    sensor_indices: Tensor | None = None
    latest: "TrainedModel | None" = None  # this model, trained on up to the end of its data set
    fallback: "TrainedModel | None" = None  # a baseline that beat it on validation data

    @property
    def horizon(self) -> int:
        return self.network.config.output_len

    @property
    def min_history_steps(self) -> int:
        return min(self.network.min_history_steps, self.metadata.training_steps or self.network.min_history_steps)

    def list_variants(self) -> list["TrainedModel"]:
        return [model for model in (self, self.latest, self.fallback) if model is not None]

    def restrict_sign(self, series: Series, end: int | None = None) -> Self:
        """Return the model, with forecasts clamped at 0 only if the rows before `end` are never negative either."""
        if (
            self.metadata.never_negative
            and self.network.scales_windows
            and np.fmin.reduce(series.values[:end], axis=None) < 0
        ):
            return replace(self, metadata=replace(self.metadata, never_negative=False))
        return self

    def scale_series(self, series: Series, drop_mask: np.ndarray | None = None) -> ScaledSeries:
        return ScaledSeries(series, self.scaler, self.device, drop_mask, self.metadata.clock is not None)

    def build_windows(self, source: ScaledSeries, origins: Tensor, mode: str = "inference") -> Windows:
        indices = torch.arange(len(self.metadata.sensors)) if self.sensor_indices is None else self.sensor_indices
        return self.network.build_windows(source, origins, mode, indices)

    def iterate_batches(self, origins: Tensor, on_progress: OnProgress = None) -> Iterator[Tensor]:
        """Yield this rank's batches. The batches, and so the forecasts, do not depend on the number of ranks."""
        output_count = max(len(LEVELS), self.model_config.get("samples", 0))
        values_per_series = self.horizon * len(self.metadata.channels) * output_count
        max_series_count = _SERIES_PER_BATCH * (16 if self.device.type == "cuda" else 1)
        series_count = min(max_series_count, _VALUES_PER_BATCH // values_per_series)
        batches = self.group.shard(origins.split(min(256, max(1, series_count // len(self.metadata.sensors)))))
        for count, batch_origins in enumerate(batches, 1):
            yield batch_origins
            if on_progress:
                on_progress(count / len(batches))

    def map_batches[T](
        self, function: Callable[[Tensor], T], origins: Tensor, on_progress: OnProgress = None
    ) -> list[T]:
        """Apply `function` to each batch of origins, and return the results of all ranks in order."""
        shards = self.group.all_gather(lambda: list(map(function, self.iterate_batches(origins, on_progress))))
        return [result for shard in shards for result in shard]

    def accumulate_metrics(
        self,
        predict_batch: Callable[[Tensor], tuple[Tensor, ...]],
        origins: Tensor,
        threshold: float | None = None,
        on_progress: OnProgress = None,
    ) -> MetricAccumulator:
        """`predict_batch` maps a batch of origins to the arguments of `MetricAccumulator.add`."""

        def accumulate_shard() -> MetricAccumulator:
            accumulator = MetricAccumulator(threshold)
            for batch_origins in self.iterate_batches(origins, on_progress):
                accumulator.add(*predict_batch(batch_origins))
            return accumulator

        total = MetricAccumulator(threshold)
        for shard in self.group.all_gather(accumulate_shard):
            total += shard
        return total

    @torch.no_grad()
    def predict(self, batch: dict[str, Any], sample: bool = True) -> Prediction:
        """Forecast a batch. Its targets never reach the network. Samples are calibrated if there is a calibration."""
        if self.network.training:
            self.network.eval()
        arguments = {key: value for key, value in batch.items() if key not in ("targets", "targets_mask")}
        window_stats = [arguments.pop(key).cpu() for key in ("window_loc", "window_scale") if key in batch]
        sample &= self.network.supports_samples
        with devices.autocast(self.device, self.dtype):
            output = self.network(**arguments, gathered=True, sample=sample)
        point = output["prediction"].detach().float().cpu()
        samples = output["samples"].float().cpu() if sample else None
        require_finite(point, samples)  # before the clamp at 0 can hide an infinity
        if samples is not None and isinstance(self.calibration, SampleCalibrator):
            samples = self.calibration.apply(point, samples)
        if self.network.supports_quantiles:
            quantiles = output["quantiles"].float().cpu()
            if isinstance(self.calibration, QuantileCalibrator):
                quantiles = self.calibration.apply(point, quantiles)
            return Prediction(point, None, None, quantiles=quantiles)
        all_inputs_missing = ~batch["inputs_mask"][:, -PROTOCOL_INPUT_LEN:].any(1, keepdim=True).cpu()
        prediction = Prediction(point, samples, all_inputs_missing, *window_stats)
        prediction.point = prediction.from_network_units(point)
        prediction.samples = None if samples is None else prediction.from_network_units(samples)
        return prediction

    def unscale(self, values: Tensor) -> Tensor:
        """Convert (batch, horizon, node, channel[, sample or level]) to original units, clamped if never negative."""
        values = self.scaler.inverse_transform(values)
        return values.clamp_(min=0) if self.metadata.never_negative else values

    def compute_quantiles(self, prediction: Prediction, levels: Tensor) -> Tensor:
        """Return (batch, horizon, node, channel, level) in original units."""
        # The k-th of 19 quantiles has the level k / 20, as the k-th of 19 samples does.
        if (samples := prediction.quantiles if prediction.samples is None else prediction.samples) is not None:
            return self.unscale(prediction.adapt(compute_sample_quantiles(samples, levels)))
        assert isinstance(self.calibration, ResidualCalibrator)
        point = prediction.to_network_units(prediction.point)
        quantiles = self.calibration.compute_quantiles(point, levels, prediction.all_inputs_missing)
        return self.unscale(prediction.adapt(prediction.from_network_units(quantiles)))

    def select_calibration_origins(self, windows: Windows) -> Tensor:
        max_targets = _MAX_CALIBRATION_TARGETS // (10 if self.network.supports_quantiles else 1)
        max_count = max(1, max_targets // (self.horizon * windows.source.series.values[0].size))
        count = min(max_count, max(_MIN_CALIBRATION_WINDOWS, len(windows) // 10))
        return subsample_evenly(windows.get_origins_with_targets(), count)

    def calibrate(self, windows: Windows, on_progress: OnProgress = None) -> Metrics:
        """Fit the intervals on evenly spaced validation `windows`, and return the point forecast's metrics there."""
        origins = self.select_calibration_origins(windows)
        self.calibration = None

        def summarise_batch(batch_origins: Tensor) -> tuple[Tensor, ...]:
            prediction, targets = self.predict(windows.get_batch(batch_origins)), windows.get_targets(batch_origins)
            outputs = prediction.point, self.scaler.transform(targets)
            if prediction.quantiles is not None:
                return *outputs, prediction.quantiles
            if prediction.samples is not None:
                return *outputs, SampleCalibrator.summarise_samples(prediction.point, prediction.samples)
            point, targets = map(prediction.to_network_units, outputs)
            if prediction.window_scale is not None and (prediction.window_scale > 0).any():
                # A series with only zeros so far has no error to learn from.
                targets = targets.where(prediction.window_scale > 0, torch.nan)
            return *outputs, point, targets

        batches = self.map_batches(summarise_batch, origins, on_progress)
        point, targets, *summary = map(torch.cat, zip(*batches, strict=True))
        if self.network.supports_quantiles:
            self.calibration = QuantileCalibrator.fit(point, targets, *summary)
        elif self.network.supports_samples:  # its samples already widen for a sensor without inputs
            self.calibration = SampleCalibrator.fit(point, targets, *summary)
        else:
            self.calibration = ResidualCalibrator.fit(*summary)
            masked_origins = subsample_evenly(origins, len(origins) // 4 + 1)
            self.calibration.fit_missing_input_scale(*self._predict_with_masked_sensors(windows, masked_origins))
        accumulator = MetricAccumulator()
        accumulator.add(self.unscale(point), windows.get_targets(origins))
        return accumulator.compute_metrics()

    def _predict_with_masked_sensors(self, windows: Windows, origins: Tensor) -> list[Tensor]:
        """Return forecasts with a rotating quarter of the sensors masked, and their targets, in network units."""
        drop_mask = (torch.arange(len(origins))[:, None] + torch.arange(len(self.metadata.sensors))) % 4 == 0
        drop_mask = drop_mask[:, None, :, None]

        def predict_batch(indices: Tensor) -> tuple[Tensor, Tensor]:
            batch, keep_mask = windows.get_batch(origins[indices]), ~drop_mask[indices].to(self.device)
            batch["inputs"], batch["inputs_mask"] = batch["inputs"] * keep_mask, batch["inputs_mask"] & keep_mask
            prediction = self.predict(batch)
            targets = self.scaler.transform(windows.get_targets(origins[indices])).where(drop_mask[indices], torch.nan)
            return prediction.to_network_units(prediction.point), prediction.to_network_units(targets)

        return [
            torch.cat(parts) for parts in zip(*self.map_batches(predict_batch, torch.arange(len(origins))), strict=True)
        ]

    def predict_points(self, windows: Windows) -> Tensor:
        """Return the point forecasts (window, horizon, node, channel) in original units."""
        points = self.map_batches(lambda o: self.predict(windows.get_batch(o), sample=False).point, windows.origins)
        return self.unscale(torch.cat(points))

    def compute_errors(self, series: Series, origins: Tensor) -> Tensor:
        """Return the absolute errors (window, horizon, node, channel), NaN where the target is missing."""
        windows = self.build_windows(self.scale_series(series), origins)
        return (self.predict_points(windows) - windows.get_targets(origins)).abs()

    def score(
        self,
        windows: Windows,
        threshold: float | None = None,
        on_progress: OnProgress = None,
        on_batch: OnBatch | None = None,
    ) -> tuple[Metrics, np.ndarray]:
        """Return the metrics in original units, and each window's summed absolute error."""

        accumulator = self.accumulate_scores(windows, threshold, on_progress, on_batch)
        return accumulator.compute_metrics(), np.array(accumulator.window_errors)

    def accumulate_scores(
        self,
        windows: Windows,
        threshold: float | None = None,
        on_progress: OnProgress = None,
        on_batch: OnBatch | None = None,
    ) -> MetricAccumulator:
        predictor = AdaptivePredictor(self, windows)

        def predict_batch(origins: Tensor) -> tuple[Tensor, ...]:
            prediction = predictor.predict(origins)
            point, targets = self.unscale(prediction.point), windows.get_targets(origins)
            quantiles = self.compute_quantiles(prediction, LEVELS)
            if on_batch:
                on_batch(origins, point, targets, quantiles)
            is_repeated = find_repeated_windows(windows.source.series, origins.numpy(), self.horizon)
            samples = [] if prediction.samples is None else [self.unscale(prediction.adapt(prediction.samples))]
            return point, targets, quantiles, torch.from_numpy(is_repeated), *samples

        return self.accumulate_metrics(predict_batch, windows.origins, threshold, on_progress)


class AdaptivePredictor:
    """Forecasts `windows` in ascending order, with intervals that adapt to the errors before each origin."""

    def __init__(self, model: TrainedModel, windows: Windows) -> None:
        self.model, self.windows = model, windows
        self.errors = RecentErrors(windows.source, model.horizon, model.min_history_steps)

    def predict(self, origins: Tensor) -> Prediction:
        prediction = self.model.predict(self.windows.get_batch(origins))
        if self.model.settings.get("adapt_intervals"):
            self._record(self.windows, origins, prediction)
            factors = self.errors.compute_factors(self.get_recent_scores(origins))
            prediction.interval_factors = factors.view_as(prediction.point)
        return prediction

    def get_recent_scores(self, origins: Tensor) -> Tensor:
        """Return `RecentErrors.gather`, after forecasting from the earlier origins that it needs."""
        if len(missing := self.errors.get_missing_origins(origins)):
            for batch in replace(self.model, group=SINGLE_PROCESS).iterate_batches(missing):
                self._record(self._earlier_windows, batch, self.model.predict(self._earlier_windows.get_batch(batch)))
        return self.errors.gather(origins)

    @cached_property
    def _earlier_windows(self) -> Windows:
        return self.windows.with_origins(self.errors.get_earlier_origins(self.windows.origins))

    def _record(self, windows: Windows, origins: Tensor, prediction: Prediction) -> None:
        lower, upper = self.model.compute_quantiles(prediction, _INTERVAL_LEVELS).unbind(-1)
        self.errors.add(origins, self.model.unscale(prediction.point), lower, upper, windows.get_targets(origins))
