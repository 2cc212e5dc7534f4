"""The base runner: it builds the model and its windows, and runs one forecasting phase."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from basicts.runners.callback import AddAuxiliaryLoss
from basicts.utils import RunnerStatus
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from basicts_ext.data.cleaning.cleaner import find_end_of_readings
from basicts_ext.data.correlation_graph import build_correlation_graph
from basicts_ext.data.coverage import compute_coverage
from basicts_ext.data.masking import mask_inputs
from basicts_ext.data.metadata import TrainingDataMetadata
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.series import Series
from basicts_ext.data.windows import ScaledSeries, get_split_origins, subsample_evenly
from basicts_ext.errors import UserError
from basicts_ext.evaluation.metrics import Metrics, NonFiniteForecastError
from basicts_ext.inference.baselines import build_baseline, compute_baseline_errors, describe_skill
from basicts_ext.inference.trained_model import OnProgress, TrainedModel
from basicts_ext.models.weekly_table import WeeklyTable
from basicts_ext.training import memory
from basicts_ext.training.budget import Budget
from basicts_ext.training.config import TrainingConfig
from basicts_ext.training.loop import DivergenceError, RunContext, TrainingLoop
from basicts_ext.training.losses import get_effective_relative_weight, make_forecast_loss
from basicts_ext.training.phase import Phase, count_batches_per_epoch
from basicts_ext.utils import devices

_REFIT_FRACTION = 0.2  # of the best step's number, and at most of a time budget
_REFIT_LR_FACTOR = 0.3
_VALIDATION_SERIES_COUNT = 50_000  # windows x sensors in one validation


class Runner(TrainingLoop):
    """Trains one model on one series. Build it inside `preserve_global_state`, from a resolved config.

    With `initial_model`, it fine-tunes that model's weights, and keeps its scaler and graph.
    """

    supports_pretraining: ClassVar[bool] = False

    def __init__(
        self, cfg: TrainingConfig, series: Series, context: RunContext, initial_model: TrainedModel | None = None
    ) -> None:
        origins = {mode: get_split_origins(series, mode, cfg.output_len) for mode in ("train", "val")}
        super().__init__(cfg, context)
        free_bytes = memory.get_available_bytes(self.device, self.group.local_size)
        series_bytes = getattr(cfg.model, "bytes_per_value", ScaledSeries.BYTES_PER_VALUE) * series.values.size
        advice = "Use fewer sensors, a shorter period or a longer step"
        memory.require_memory(series_bytes, free_bytes, series.name or "The data", advice)

        self.is_fine_tuning = self.validates_initial_weights = initial_model is not None
        scales_windows = getattr(cfg.model, "scales_windows", False)
        if initial_model is not None and not scales_windows:
            self.scaler.stats = initial_model.scaler.stats
        training_values = series.values[: series.bounds[0]]
        self.scaler.fit(
            training_values, min_count=min(round(series.timeline.steps_per_day), len(training_values) // 10)
        )
        self.source = ScaledSeries(series, MaskedScaler.make_identity() if scales_windows else self.scaler, self.device)
        # The scaler still gives such a model's loss its unit, and keeps an outsized sensor from dominating it.
        self.error_weights = (self.scaler.stats["unit"] / self.scaler.stats["std"]).to(self.device, torch.float32)
        self.fitted_mask = ~self.scaler.unfitted_mask.to(self.device)
        self.trained = self._build_model(initial_model, free_bytes - series_bytes)
        self.trained.coverage = compute_coverage(series, series.bounds[1])
        self.model = self.trained.network
        self.train_windows, self.val_windows = (self.trained.build_windows(self.source, origins[m], m) for m in origins)
        self.loss = cfg.loss
        if isinstance(cfg.loss, str):
            relative_weight = get_effective_relative_weight(cfg.relative_weight, training_values)
            self.loss = make_forecast_loss(cfg.loss, relative_weight, self.scaler, self.device)

    def _build_model(self, initial_model: TrainedModel | None, free_bytes: int) -> TrainedModel:
        cfg, series = self.cfg, self.source.series
        graph = (initial_model or series).graph
        if graph is None and cfg.entry.supports_graph:
            graph = build_correlation_graph(*self.source.get_training_split())
        with memory.WeightLimit(free_bytes):
            network = cfg.entry.build(cfg.model_config, cfg.shape, graph).to(self.device)
        if initial_model is not None:
            network.load_fitted(initial_model.network)
        if network.scales_windows:
            network.prepare_from_series(series)
        elif initial_model is None:
            network.prepare(*self.source.get_training_split(), self.scaler.stats, series.grid)
        self._fit_weekly_tables(network, series.bounds[0])
        self.group.broadcast_state(network)
        metadata, dtype = TrainingDataMetadata.from_series(series), devices.get_inference_dtype(cfg.precision)
        return TrainedModel(
            cfg.model_name,
            network,
            cfg.model_config,
            self.source.scaler,
            metadata,
            graph,
            {},
            self.device,
            dtype,
            self.group,
        )

    def _fit_weekly_tables(self, network: nn.Module, end: int) -> None:
        """Fit them to the rows before `end`, without the sensors that each window scales differently."""
        for table in network.modules():
            if isinstance(table, WeeklyTable):
                calendar = torch.tensor(self.source.series.timeline.get_calendar(np.arange(end)), device=self.device)
                table.fit(self.source.values[:end], self.source.observed_mask[:end] & self.fitted_mask, calendar)

    def load_pretrained(self, source: TrainedModel) -> None:
        self.model.load_pretrained(source.network)
        names = [
            *(source.metadata.pretrained_on or []),
            *[source.metadata.name or "other data"] * source.metadata.is_fitted,
        ]
        if source.metadata.is_fitted and source.metadata.overlaps_held_out(self.source.series):
            raise UserError("The pre-trained model was fitted on this run's validation or test period. Choose another.")
        self.trained.metadata = replace(self.trained.metadata, pretrained_on=names)
        self.validates_initial_weights = True

    def train(self) -> None:
        """Run every phase, then calibrate the intervals. Only the refit, which is not scored, reads the test split."""
        with SummaryWriter(self.directory / "tensorboard") as self.tensorboard_writer:
            self._train_and_calibrate()

    def _train_and_calibrate(self) -> None:
        self.callback_handler.trigger("on_train_start", self)
        is_trainable = self.should_backward and any(weight.requires_grad for weight in self.model.parameters())
        if is_trainable:
            import_module("torch._dynamo")  # the first optimiser would import it, at a second of the budget
            self.check_memory()
        self.start_clock()
        if is_trainable:
            self.run_phases()
        self.callback_handler.trigger("on_train_end", self)
        self.seconds["train"] = self.sync_clock()
        with self.reporter.track_progress("Calibrating") as on_progress:
            self.validation = self.calibrate(on_progress)
        self.seconds["calibrate"] = self.sync_clock() - self.seconds["train"]
        if is_trainable and not self.divergence:
            self._compare_with_baselines()
            if self.cfg.refit and self.trained.fallback is None:
                self._refit()
        self.status = RunnerStatus.FINISHED

    def calibrate(self, on_progress: OnProgress) -> dict[str, Any]:
        """Fit the intervals, and return the validation metrics."""
        return self.trained.calibrate(self.val_windows, on_progress)["overall"]

    def _compare_with_baselines(self) -> None:
        """Record the validation skill, and keep the best baseline as the model's `fallback` if it is better."""
        model, end = self.trained, self.source.series.bounds[0]
        errors = compute_baseline_errors(
            model, self.val_windows, model.select_calibration_origins(self.val_windows), end
        )
        comparison = describe_skill(self.validation["MAE"], errors)
        name, self.validation["skill"] = comparison["best_baseline"], comparison["skill"]
        if self.validates_initial_weights and not any(best_step for _, best_step, _ in self.finished_phases.values()):
            self.extra_results["kept_initial_weights"] = True
            self.reporter.log(
                "Training did not beat the weights that it started from on validation data, so they are kept."
            )
        if self.cfg.fallback and (errors[name] or 0) < (self.validation["MAE"] or 0):
            self.reporter.log(
                f"{model.name} loses to {name} on validation data (MAE {self.validation['MAE']:.5g} against "
                f"{errors[name]:.5g}), so predict and backtest will use {name}."
            )
            scaler = MaskedScaler()
            scaler.fit(self.source.series.values[:end])
            model.fallback, self.extra_results["fallback"] = build_baseline(name, model, scaler), name
            source = model.fallback.scale_series(self.source.series)
            model.fallback.calibrate(model.fallback.build_windows(source, self.val_windows.origins, "val"))

    def _refit(self) -> None:
        """Train a copy briefly on all rows, half of them from after the training split, and keep it as `latest`.

        It saves no checkpoints, so a resumed or longer run continues from the weights that were scored.
        """
        series, best_step = self.source.series, list(self.finished_phases.values())[-1][1]
        if not best_step:
            return
        new_origins = torch.arange(
            int(self.train_windows.origins[-1]) + 1, len(series.values) - self.cfg.output_len + 1
        )
        origins = torch.cat(
            [subsample_evenly(self.train_windows.get_origins_with_targets(), len(new_origins)), new_origins]
        )
        scored_weights, step_count = deepcopy(self.model.state_dict()), self.global_steps
        self.context = replace(self.context, resumable=False)
        self._fit_weekly_tables(self.model, len(series.values))
        self.train_windows = self.train_windows.with_origins(origins)
        self.sync_clock()
        budget = Budget(
            self.clock, math.ceil(_REFIT_FRACTION * best_step), _REFIT_FRACTION * 60 * (self.cfg.minutes or math.inf)
        )
        phase = replace(
            self.build_forecast_phase("refit", self.model, budget), is_forecasting=False, lr_factor=_REFIT_LR_FACTOR
        )
        with self.prepare_forecast_training(), suppress(DivergenceError):
            self.fit(phase)
        if not self.divergence:
            last_row = find_end_of_readings(series.values) - 1
            end_time = series.timeline.get_local_times(np.array([last_row]))[0].isoformat()
            metadata = self.trained.metadata
            metadata = replace(metadata, fitted_until=end_time, training_period=[metadata.training_period[0], end_time])
            network = deepcopy(self.model, {id(self.model.config): self.model.config}).eval()  # shares its config
            self.trained.latest = replace(self.trained, network=network, metadata=metadata)
            self.extra_results["refit"] = {"steps": budget.step_count, "until": end_time}
        self.model.load_state_dict(scored_weights)
        self.divergence, self.global_steps = None, step_count
        self.history = [record for record in self.history if record["phase"] != phase.name]

    def prepare_forecast_training(self) -> AbstractContextManager:
        """Return the context in which a forecasting phase runs."""
        return nullcontext()

    def eval(self, ckpt_path: str | None = None) -> Metrics:
        """BasicTS's entry point for testing: return the current weights' metrics on the test split."""
        if ckpt_path is not None:
            raise UserError(f"Runner.eval loads no checkpoint. Score {ckpt_path} with `basicts eval`.")
        origins = get_split_origins(self.source.series, "test", self.cfg.output_len)[:: self.cfg.test_stride]
        return self.trained.score(self.trained.build_windows(self.source, origins, "test"))[0]

    def inference(self, inputs: Tensor | dict[str, Tensor]) -> Tensor:
        """BasicTS's entry point for forecasts, in original units.

        `inputs` holds consecutive `inputs` (batch, time, node[, channel]), NaN where missing, and
        `inputs_timestamps` (batch, time, 2). The forecast has the same axes as the inputs.
        """
        if self.model.scales_windows:
            raise UserError(f"{self.cfg.model_name} needs dated readings. Forecast with Forecaster.predict.")
        if isinstance(inputs, Tensor) or "inputs_timestamps" not in inputs:
            raise UserError('Runner.inference needs the calendar: pass {"inputs": ..., "inputs_timestamps": ...}.')
        values = inputs["inputs"].cpu()
        rows = values.shape[1] + self.model.lags.cpu()
        scaled = self.scaler.transform(values.unsqueeze(-1) if values.dim() == 3 else values)[:, rows.clamp(min=0)]
        observed_mask = ~scaled.isnan() & (rows >= 0)[:, None, None]
        batch = {"inputs": scaled.where(observed_mask, 0.0), "inputs_mask": observed_mask}
        batch["inputs_timestamps"] = inputs["inputs_timestamps"].cpu()[:, rows.clamp(min=0)]
        batch |= {key: inputs[key] for key in inputs.keys() & {"targets_timestamps"}}
        prediction = self.trained.predict({key: tensor.to(self.device) for key, tensor in batch.items()}, sample=False)
        point = self.trained.unscale(prediction.point)
        return point.squeeze(-1) if values.dim() == 3 else point

    def check_memory(self) -> None:
        def forward(window_count: int) -> object:
            origins = self.train_windows.origins[:1].repeat(window_count)
            return self.model(**self.train_windows.get_batch(origins), gathered=True, step=1, epoch=1)

        self.check_batch_memory(forward, "batch_size", min(self.cfg.batch_size, len(self.train_windows)))

    def check_batch_memory(self, forward: Callable[[int], object], setting: str, batch_size: int) -> None:
        """Refuse a batch that cannot fit. The model's buffers and the random generators are restored."""
        weight_bytes = sum(weight.nbytes for weight in self.model.parameters())
        free_bytes = memory.get_available_bytes(self.device, self.group.local_size)
        free_bytes -= (memory.WEIGHT_COPY_COUNT - 1) * weight_bytes
        saved_state = deepcopy(self.model.state_dict())
        self.model.train()
        with devices.fork_rng(self.device), devices.autocast(self.device, self.dtype):
            self.group.all_gather(lambda: memory.check_batch_size(forward, setting, batch_size, free_bytes))
        self.model.load_state_dict(saved_state)

    def run_phases(self) -> None:
        self.fit(self.build_forecast_phase("train", self.model, self.build_budget()))

    @property
    def remaining_seconds(self) -> float:
        seconds = 60 * (self.cfg.minutes or math.inf) * (1 - _REFIT_FRACTION if self.cfg.refit else 1)
        return seconds - self.clock.seconds

    def count_scheduled_steps(self) -> float:
        """Return `num_steps`, or the steps of `num_epochs` if those are fewer."""
        window_count = len(self.train_windows.get_origins_with_targets())
        batch_count = count_batches_per_epoch(window_count, self.cfg.batch_size, self.group)
        return min(self.cfg.num_steps or math.inf, (self.cfg.num_epochs or math.inf) * batch_count)

    def build_budget(self) -> Budget:
        return Budget(
            self.clock, math.inf if self.cfg.minutes else self.count_scheduled_steps(), self.remaining_seconds
        )

    def build_forecast_phase(self, name: str, module: nn.Module, budget: Budget) -> Phase:
        origins = self.train_windows.get_origins_with_targets()
        return Phase(name, module, origins, self.cfg.batch_size, budget, self.compute_loss, True, self.draw_cpu_inputs)

    def draw_cpu_inputs(self, origins: Tensor) -> tuple:
        """Return the number of windows whose inputs this step masks.

        The remainder of `hide_share` x `batch_size` carries over to later steps, so that the mean is exact.
        """
        mean_count = self.cfg.hide_share * min(self.cfg.batch_size, len(self.train_windows))
        count = math.floor(self.global_steps * mean_count) - math.floor((self.global_steps - 1) * mean_count)
        return (min(count, len(origins)),)

    def get_training_batch(self, origins: Tensor, masked_window_count: int) -> dict[str, Any]:
        batch = self.train_windows.get_batch(origins)
        if "window_loc" in batch:  # in a refit: the targets of sensors that are scaled by window have no fixed scale
            batch["targets_mask"] &= self.fitted_mask
        mask_inputs(batch, masked_window_count)
        return batch | {"error_weights": self.error_weights} if self.model.scales_windows else batch

    def get_validation_batch(self, origins: Tensor) -> dict[str, Tensor]:
        return self.val_windows.get_batch(origins)

    def compute_loss(self, origins: Tensor, masked_window_count: int = 0) -> Tensor:
        batch = self.get_training_batch(origins, masked_window_count)
        position = {"epoch": self.epoch, "step": self.global_steps}
        output = batch | self.model(**batch, **position, gathered=True)
        self.callback_handler.trigger("on_compute_loss", self, **position, data=batch, forward_return=output)
        loss = output["loss"] if "loss" in output else self._metric_forward(self.loss, output)
        # BasicTS's callback names these terms, but discards their sum.
        callbacks = self.callback_handler.callbacks
        names = [name for callback in callbacks if isinstance(callback, AddAuxiliaryLoss) for name in callback.losses]
        return sum((output[name] for name in names if name in output), loss)

    def _metric_forward(self, metric_fn: Callable, forward_return: dict[str, Any]) -> Tensor:
        names = inspect.signature(getattr(metric_fn, "forward", metric_fn)).parameters
        if "prediction" in names:
            return metric_fn(**{name: forward_return[name] for name in names if name in forward_return})
        target_mask = forward_return["targets_mask"]  # torch's own losses take no mask
        return metric_fn(forward_return["prediction"][target_mask], forward_return["targets"][target_mask])

    def validate(self, train_step: int | None = None, train_epoch: int | None = None) -> float:
        """Return the MAE in original units on evenly spaced validation windows; infinity if the model diverged."""
        self.status = RunnerStatus.VALIDATING
        window_count = min(600, max(24, _VALIDATION_SERIES_COUNT // self.cfg.shape.num_features))
        origins = subsample_evenly(self.val_windows.get_origins_with_targets(), window_count)
        model, weights = replace(self.trained, dtype=self.dtype), self.scaler.get_error_weights()

        def predict_batch(batch_origins: Tensor) -> tuple[Tensor, Tensor]:
            point = model.predict(self.get_validation_batch(batch_origins), sample=False).point
            return weights * model.unscale(point), weights * self.val_windows.get_targets(batch_origins)

        try:
            error = model.accumulate_metrics(predict_batch, origins).compute_metrics()["overall"]["MAE"]
        except NonFiniteForecastError:
            return math.inf
        return math.inf if error is None else error
