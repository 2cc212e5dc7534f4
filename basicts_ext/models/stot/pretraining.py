"""STOT's pre-training task, and the base class of the forecasters that read its encoder."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from basicts_ext.data.windows import ScaledSeries
from basicts_ext.models.base import Window
from basicts_ext.models.stot.autoencoder import MaskedAutoencoder
from basicts_ext.models.stot.config import ENCODER_SHAPE, EncoderConfig
from basicts_ext.models.stot.mask import make_mask
from basicts_ext.models.stot.score import SEGMENT_LEN, compute_patch_scores, compute_step_scores
from basicts_ext.models.two_phase import TwoPhaseArchitecture


class MaskedReconstruction:
    """Reconstruct the patches that the transport plan masks (Eq. 4-13), on the training split."""

    def __init__(self, autoencoder: MaskedAutoencoder, source: ScaledSeries, sensor_count: int | None) -> None:
        self.autoencoder, self.config = autoencoder, autoencoder.config
        self.source, self.sensor_count = source, sensor_count
        train_end = source.series.bounds[0]
        # `train_end` is the last origin whose look-back lies entirely in the training split.
        self.origins = torch.arange(min(self.config.input_len, max(SEGMENT_LEN, train_end // 2)), train_end + 1)

    @cached_property
    def step_scores(self) -> Tensor:
        config = self.config
        score_parameters = config.low_similarity, config.high_similarity, config.past_weight
        return compute_step_scores(*self.source.get_training_split(), *score_parameters).cpu()

    def draw_cpu_inputs(self, origins: Tensor) -> tuple[Tensor, int]:
        """Return the drop mask (batch, patch, step), and the largest count of masked patches in a window.

        The mask has a few hundred elements, so a CPU computes it faster than a GPU launches its kernels.
        """
        scores = compute_patch_scores(self.step_scores, origins, self.config.input_len, self.config.patch_len)
        drop_mask = make_mask(scores, self.config)
        return drop_mask, int(drop_mask.any(-1).sum(1).max())

    def compute_loss(self, origins: Tensor, *cpu_inputs: Any) -> Tensor:
        source = self.source
        drop_mask, max_masked_patches = cpu_inputs or self.draw_cpu_inputs(origins)
        # Sensors are encoded independently, so a sample of each window's sensors estimates the loss.
        permutations = torch.rand(len(origins), self.config.num_features, device=source.values.device).argsort(1)
        sensor_indices = permutations[:, : self.sensor_count]
        time_indices = origins.unsqueeze(1) + torch.arange(-self.config.input_len, 0, device=origins.device)
        indices = source.get_indices(time_indices).unsqueeze(2), sensor_indices.unsqueeze(1)
        return self.autoencoder(
            source.values[indices], source.observed_mask[indices], sensor_indices, drop_mask, max_masked_patches
        )


class MaskedEncoderModel(TwoPhaseArchitecture):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.autoencoder: Any = None if config.ablation == "no_mask" else MaskedAutoencoder(config)
        self.state_width = 0
        if self.autoencoder is not None:
            self.state_width = self.autoencoder.state_width
            self.encoder_batch_series = min(self.encoder_batch_series, self.autoencoder.series_per_chunk)

    @property
    def encoder(self) -> MaskedAutoencoder | None:
        return self.autoencoder

    def get_encoder_shape(self) -> dict[str, Any]:
        return {key: self.config[key] for key in ENCODER_SHAPE}

    def build_pretraining_task(self, source: ScaledSeries, sensor_count: int | None) -> MaskedReconstruction:
        return MaskedReconstruction(self.autoencoder, source, sensor_count)

    def encode(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        return self.autoencoder.compute_states(values, observed_mask)

    def get_states(self, window: Window) -> Tensor | None:
        """Return the cached or fresh states (batch, node, state_width), or None for a model with no encoder."""
        if self.autoencoder is None or window.states is not None:
            return window.states
        return self.encode(window.values, window.observed)
