"""The training defaults of MS-STDT, and the settings of its paper."""

from basicts_ext.models.presets import PLAIN_TRAINING

DEFAULTS = {"hide_share": 0.25}
PAPER = PLAIN_TRAINING | {
    "identities": False,
    "days": 0,
    "weeks": 0,
    "patch_len": 1,
    "context_layers": 0,
    "dropout": 0.0,
    "mask_share": 1.0,
    "denoiser_width": 64,
    "diffusion_series": None,
    "diffusion_target": "values",
    "correlated_noise": False,
    "sampler": "ddpm",
    "lr": 1e-5,
    "batch_size": 32,
    "num_epochs": 100,
    "patience": None,
}
