"""Pre-trains AnalogNet on many data sets at once."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from basicts.utils import RunnerStatus
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from basicts_ext.data.metadata import TrainingDataMetadata
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.series import Series
from basicts_ext.data.windows import ScaledSeries, get_split_origins, subsample_evenly
from basicts_ext.evaluation.calibration import QuantileCalibrator
from basicts_ext.evaluation.metrics import LEVELS
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.analog.augmentation import change_history, drop_readings
from basicts_ext.models.analog.corpus import Corpus
from basicts_ext.models.analog.network import compute_loss
from basicts_ext.training.budget import Budget
from basicts_ext.training.config import TrainingConfig
from basicts_ext.training.loop import RunContext, TrainingLoop
from basicts_ext.training.phase import Phase

_STEPS_PER_EPOCH = 1000  # batches are drawn at random, so an epoch is only a count of steps
_VALIDATION_SERIES_COUNT = 2000  # windows x series of each data set
_HOLIDAY_DROPOUT = 0.25  # many users give no calendar


class PretrainingRunner(TrainingLoop):
    """Trains on the training splits, and validates on the validation splits. The test splits are never read."""

    def __init__(self, cfg: TrainingConfig, datasets: Sequence[Series], context: RunContext) -> None:
        super().__init__(cfg, context)
        origins = [get_split_origins(series, "val", cfg.output_len) for series in datasets]
        self.model = cfg.entry.build(cfg.model_config, cfg.shape, None).to(self.device)
        self.corpus, scaler = Corpus(datasets, self.device), MaskedScaler.make_identity()
        self.val_windows = []
        for series, series_origins in zip(datasets, origins, strict=True):
            window_count = max(2, _VALIDATION_SERIES_COUNT // series.values[0].size)
            source, indices = ScaledSeries(series, scaler, self.device), torch.full((len(series.sensors),), -1)
            windows = self.model.build_windows(source, series_origins, "val", indices)
            windows.origins = subsample_evenly(windows.get_origins_with_targets(), min(200, window_count))
            self.val_windows.append(windows)
        names, is_synthetic = [series.name for series in datasets], all(series.synthetic for series in datasets)
        metadata, calibration = (
            TrainingDataMetadata.for_pretraining(names, is_synthetic),
            QuantileCalibrator(torch.ones(len(LEVELS))),
        )
        self.trained = TrainedModel(
            cfg.model_name,
            self.model,
            cfg.model_config,
            scaler,
            metadata,
            None,
            {},
            self.device,
            torch.float32,
            calibration=calibration,
        )

    def train(self) -> None:
        import_module("torch._dynamo")  # the first optimiser would import it, at a second of the budget
        cfg = self.cfg
        with SummaryWriter(self.directory / "tensorboard") as self.tensorboard_writer:
            self.callback_handler.trigger("on_train_start", self)
            self.start_clock()
            max_steps = min(cfg.num_steps or math.inf, (cfg.num_epochs or math.inf) * _STEPS_PER_EPOCH)
            budget = Budget(self.clock, math.inf, 60 * cfg.minutes) if cfg.minutes else Budget(self.clock, max_steps)
            placeholders = torch.arange(_STEPS_PER_EPOCH * self.group.size)
            self.fit(Phase("pretrain", self.model, placeholders, 1, budget, self.compute_loss))
            self.callback_handler.trigger("on_train_end", self)
        self.seconds["train"] = self.sync_clock()

    def compute_loss(self, _: Tensor) -> Tensor:
        selection, averager, deviations = self.corpus.draw_batch(self.cfg.batch_size)
        bank, network = self.corpus.bank, self.model.network
        inputs = bank.gather_inputs(selection, torch.rand_like(deviations[..., 0]) > _HOLIDAY_DROPOUT)
        change_history(inputs)
        drop_readings(inputs, self.cfg.model_config.masked_fraction)
        window = network.pool(inputs)
        median, offsets = network(inputs, window, averager)
        # Errors count in units of the geometric mean of the window's and the data set's deviation.
        with torch.autocast(self.device.type, enabled=False):
            return compute_loss(
                median, offsets, window, bank.gather_targets(selection), (window.scale / deviations).sqrt()
            )

    @torch.no_grad()
    def validate(self, train_step: int | None = None, train_epoch: int | None = None) -> float:
        """Return the geometric mean of the data sets' MAE."""
        self.status = RunnerStatus.VALIDATING
        self.model.eval()
        errors: dict[str, Any] = {}
        for windows in self.val_windows:
            point = self.model(**windows.get_batch(windows.origins))["prediction"].cpu()
            if not point.isfinite().all():
                return math.inf
            errors[windows.source.series.name] = float((point - windows.get_targets(windows.origins)).abs().nanmean())
        self.extra_results["last_validation_MAE"] = errors
        return float(np.exp(np.log(np.maximum(list(errors.values()), 1e-12)).mean()))
