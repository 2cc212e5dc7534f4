"""The settings of STOT's pre-training."""

from dataclasses import dataclass
from typing import Literal

from basicts_ext.models.base import ModelConfig
from basicts_ext.utils.fields import setting

Ablation = Literal["none", "no_random_walk", "no_transport", "no_consistency", "no_guidance", "no_mask"]
RandomWalk = Literal["patch", "step", "per_sample", "before_transport"]


@dataclass
class EncoderConfig(ModelConfig):
    input_len: int = setting(288, 1)
    patch_len: int = setting(12, 1)
    encoder_width: int = setting(96, 4)
    encoder_layers: int = setting(2, 1)
    encoder_heads: int = setting(4, 1)
    encoder_dropout: float = setting(0.0, 0, 0.9)
    decoder_layers: int = setting(1, 1)
    # The patches whose states the forecaster reads. In a one-day look-back, the first is the horizon a day earlier.
    states: Literal["last", "first_and_last"] = "first_and_last"

    low_similarity: float = setting(0.5, -1, 1)
    high_similarity: float = setting(0.9, -1, 1)
    past_weight: float = setting(0.5, 0, 1)  # alpha, Eq. 6
    consistency: float = setting(0.7, 0)  # lambda, Eq. 7
    temperature: float = setting(0.8, 1e-3)  # epsilon, Algorithm 1
    sinkhorn_iterations: int = setting(3, 1)
    mask_ratio: float = setting(0.25, 0.01, 0.99)
    walk_ratio: float = setting(0.35, 0, 1)
    random_walk: RandomWalk = "patch"
    ablation: Ablation = "none"


# The settings that an encoder's weights depend on. A stored encoder loads only if all of them match.
ENCODER_SHAPE = (
    "input_len",
    "patch_len",
    "encoder_width",
    "encoder_layers",
    "encoder_heads",
    "decoder_layers",
    "num_features",
    "num_channels",
    "steps_per_day",
)
