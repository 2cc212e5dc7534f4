"""The training defaults of STOT and its backbones, and the settings of its paper."""

from basicts_ext.models.presets import PLAIN_TRAINING

DEFAULTS = {"num_steps": 6000, "relative_weight": 0.1}
# With the additions, validation error stops falling much sooner.
STOT_DEFAULTS = DEFAULTS | {"num_steps": 2200, "pretrain_steps": 400}
PAPER_BACKBONE = PLAIN_TRAINING | {
    "identities": False,
    "backbone_dropout": 0.3,
    "shortcut": False,
    "fusion_width": 512,
    "fusion_layers": 0,
    "loss": "MSE",
    "lr": 0.001,
    "batch_size": 8,
    "num_epochs": 300,
    "patience": 30,
}
PAPER = PAPER_BACKBONE | {
    "hubs": 0,
    "day_summary": False,
    "weekly_profile": False,
    "states": "last",
    "encoder_dropout": 0.1,
    "pretrain_epochs": 100,
    "pretrain_steps": None,
    "pretrain_sensors": None,
}
