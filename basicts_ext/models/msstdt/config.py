"""The settings of MS-STDT."""

from dataclasses import dataclass
from typing import Literal

from basicts_ext.errors import UserError
from basicts_ext.models.seasonal import SeasonalConfig
from basicts_ext.utils.fields import setting

Ablation = Literal["none", "no_gdpm", "no_msfo", "no_mss", "no_spatial_attention", "joint_attention"]

MAX_SAMPLE_VALUES = 100_000_000  # samples x horizon x sensors x channels, for one window
MAX_DDPM_NOISE_VALUES = 1_000_000_000  # the same product x diffusion_steps


@dataclass
class MSSTDTConfig(SeasonalConfig):
    input_len: int = setting(24, 1)
    patch_len: int = setting(6, 1)
    width: int = setting(64, 4)
    layers: int = setting(1, 1)
    context_width: int = setting(128, 4)
    context_layers: int = setting(2, 0)
    dropout: float = setting(0.2, 0, 0.9)
    identities: bool = True  # learned sensor and calendar embeddings
    mask_ratio: float = setting(0.15, 0, 0.5)
    mask_share: float = setting(0.15, 0, 1)  # the fraction of training windows that are masked

    # One entry for each scale, finest first.
    share_ratios: tuple[float, ...] = (1.0, 0.8, 0.6)
    scale_weights: tuple[float, ...] = (0.8, 0.1, 0.1)
    anchor_search: bool = False
    diffusion_steps: int = setting(100, 10, 1000)
    denoiser_width: int = setting(16, 1)
    diffusion_series: int | None = setting(384, 1)  # how many (window, sensor) pairs of a batch train the denoiser
    diffusion_target: Literal["residuals", "values"] = setting("residuals", previous="residuals")
    correlated_noise: bool = setting(True, previous=False)  # fitted on validation data, after training

    samples: int = setting(32, 2, 1000)
    sampler: Literal["fast", "ddpm"] = "fast"
    sampling_steps: int = setting(6, 1, 1000)
    ablation: Ablation = "none"

    @property
    def scale_count(self) -> int:
        return 1 if self.ablation == "no_mss" else len(self.share_ratios)

    @property
    def noise_draw_count(self) -> int:
        return self.diffusion_steps if self.sampler == "ddpm" else 1

    @property
    def diffuses_values(self) -> bool:
        return self.diffusion_target == "values"


def validate_config(config: MSSTDTConfig) -> None:
    ratios, weights = list(config.share_ratios), config.scale_weights
    if config.input_len % config.patch_len:
        raise UserError(f"input_len ({config.input_len}) must be a multiple of patch_len ({config.patch_len}).")
    if config.width % 4:
        raise UserError(f"width ({config.width}) must be a multiple of 4, the number of attention heads.")
    if ratios[:1] != [1] or ratios != sorted(set(ratios), reverse=True) or ratios[-1] <= 0 or len(ratios) > 8:
        raise UserError(
            f"share_ratios ({ratios}) must be at most 8 positive values that decrease strictly from 1, "
            "such as 1,0.8,0.6."
        )
    if len(weights) != len(ratios) or min(weights) <= 0:
        raise UserError(
            f"scale_weights ({list(weights)}) must have a positive weight for each of the {len(ratios)} share_ratios."
        )
    value_count = config.samples * config.output_len * config.num_features * config.num_channels
    if value_count > MAX_SAMPLE_VALUES:
        raise UserError(
            f"samples x horizon x sensors x channels is {value_count:,}, above the limit of {MAX_SAMPLE_VALUES:,}. "
            "Lower samples or the horizon."
        )
    if (
        config.sampler == "ddpm" or config.anchor_search
    ) and value_count * config.diffusion_steps > MAX_DDPM_NOISE_VALUES:
        raise UserError(
            f"DDPM would draw {value_count * config.diffusion_steps:,} values per window, above the limit of "
            f"{MAX_DDPM_NOISE_VALUES:,}. Lower samples, or use sampler=fast without anchor_search."
        )
