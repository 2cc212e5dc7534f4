"""Pre-trains a model's encoder, freezes it, and trains the forecaster on its states."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from basicts_ext.errors import UserError
from basicts_ext.inference.trained_model import TrainedModel
from basicts_ext.models.two_phase import PretrainingTask
from basicts_ext.runners.base import Runner
from basicts_ext.runners.encoder_cache import MAX_CACHE_BYTES, EncoderStateCache
from basicts_ext.training.budget import Budget
from basicts_ext.training.phase import Phase, count_batches_per_epoch
from basicts_ext.utils import devices

_MAX_PRETRAINING_FRACTION = 0.15  # of a time budget


class TwoPhaseRunner(Runner):
    """Trains a `TwoPhaseArchitecture`."""

    supports_pretraining = True
    cache: EncoderStateCache | None = None
    has_loaded_encoder = False

    def load_encoder(self, source_model: TrainedModel) -> None:
        """Use the encoder of `source_model` instead of pre-training one."""
        source: Any = source_model.network
        if getattr(source, "encoder", None) is None or not hasattr(source, "get_encoder_shape"):
            raise UserError(f"The {source_model.name} in encoder_from has no encoder. Leave encoder_from out.")
        if self.model.encoder is None:
            raise UserError("With these settings the model has no encoder. Leave encoder_from out.")
        stored = source.get_encoder_shape() | {"norm_each_channel": source_model.scaler.norm_each_channel}
        required = self.model.get_encoder_shape() | {"norm_each_channel": self.scaler.norm_each_channel}
        if keys := [key for key in required if stored.get(key) != required[key]]:
            differences = "; ".join(f"{key} is {stored.get(key)} there and {required[key]} here" for key in keys)
            raise UserError(f"The encoder does not fit: {differences}. Match it, or leave encoder_from out.")
        if source_model.metadata.overlaps_held_out(self.source.series):
            raise UserError("The encoder was trained on this run's validation or test period. Leave encoder_from out.")
        self.model.encoder.load_state_dict(source.encoder.state_dict())
        self.has_loaded_encoder = True

    @property
    def needs_pretraining(self) -> bool:
        return self.model.encoder is not None and not (self.has_loaded_encoder or self.is_fine_tuning)

    @cached_property
    def pretraining_task(self) -> PretrainingTask:
        return self.model.build_pretraining_task(self.source, self.cfg.pretrain_sensors)

    def check_memory(self) -> None:
        if self.model.encoder is None:
            return super().check_memory()
        with self.freeze_encoder():
            super().check_memory()
        if self.needs_pretraining:
            task = self.pretraining_task
            batch_size = min(self.cfg.pretrain_batch_size, len(task.origins))
            self.check_batch_memory(
                lambda n: task.compute_loss(task.origins[-1:].repeat(n)), "pretrain_batch_size", batch_size
            )

    def run_phases(self) -> None:
        if self.needs_pretraining:
            self.fit(self.build_pretraining_phase())
        with self.prepare_forecast_training():
            self.train_forecaster()

    @contextmanager
    def prepare_forecast_training(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.model.encoder is not None:
                stack.enter_context(self.freeze_encoder())
                stack.enter_context(self.cache_states())
            yield

    def train_forecaster(self) -> None:
        super().run_phases()

    def build_pretraining_phase(self) -> Phase:
        cfg, task = self.cfg, self.pretraining_task
        batch_count = count_batches_per_epoch(len(task.origins), cfg.pretrain_batch_size, self.group)
        max_steps = min(cfg.pretrain_steps or math.inf, (cfg.pretrain_epochs or math.inf) * batch_count)
        budget = Budget(self.clock, max_steps, _MAX_PRETRAINING_FRACTION * self.remaining_seconds)
        arguments = self.model.encoder, task.origins, cfg.pretrain_batch_size, budget, task.compute_loss
        return Phase("pretrain", *arguments, is_forecasting=False, draw_cpu_inputs=task.draw_cpu_inputs)

    @contextmanager
    def freeze_encoder(self) -> Iterator[None]:
        self.model.encoder.requires_grad_(False).eval()
        yield
        # torch selects kernels by this flag, and the model must forecast exactly as it does after loading.
        self.model.encoder.requires_grad_(True)

    @contextmanager
    def cache_states(self) -> Iterator[None]:
        """Cache the frozen encoder's states while the context is open."""
        state_shape = self.cfg.shape.num_features, self.model.state_width
        required_bytes = 2 * math.prod(state_shape) * self.source.row_count
        max_bytes = min(MAX_CACHE_BYTES, shutil.disk_usage(self.directory).free / (2 * self.group.local_size))
        with tempfile.TemporaryFile(dir=self.directory) as file:
            # A GPU recomputes the states faster than it could copy them from the host.
            if self.cfg.cache_states and self.device.type == "cpu" and required_bytes < max_bytes:
                dtype = torch.float16 if self.dtype == torch.float32 else self.dtype
                self.cache = EncoderStateCache(
                    file, state_shape, dtype, self._encode_origins, self.model.encoder_batch_series
                )
            yield
        self.cache = None

    def _encode_origins(self, origins: Tensor) -> Tensor:
        recent, anchors = slice(-self.model.config.input_len, None), self.train_windows.lag_anchors
        return self._encode(
            *self.source.gather_inputs(origins, self.model.lags[recent], None if anchors is None else anchors[recent])
        )

    def _encode(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        with torch.no_grad(), devices.autocast(self.device, self.dtype):
            return self.model.encode(values, observed_mask)

    def get_training_batch(self, origins: Tensor, masked_window_count: int) -> dict[str, Any]:
        return self._add_states(super().get_training_batch(origins, masked_window_count), origins, masked_window_count)

    def get_validation_batch(self, origins: Tensor) -> dict[str, Tensor]:
        return self._add_states(super().get_validation_batch(origins), origins, 0)

    def _add_states(self, batch: dict[str, Tensor], origins: Tensor, masked_count: int) -> dict[str, Tensor]:
        """Cached states come from unmasked inputs, so the first `masked_count` windows are encoded again."""
        if self.cache is None or "window_loc" in batch:
            return batch
        states = self.cache.get_states(origins[masked_count:])
        if masked_count:
            fresh_states = self._encode(batch["inputs"][:masked_count], batch["inputs_mask"][:masked_count])
            states = torch.cat([fresh_states, states])
        return batch | {"states": states}
