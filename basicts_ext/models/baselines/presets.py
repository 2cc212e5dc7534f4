"""The published training schedules, in the units of our loss."""

from typing import Any

from torch.optim.lr_scheduler import MultiStepLR

from basicts_ext.models.presets import PLAIN_TRAINING

# Published code computes its loss in original units, and ours in standard deviations. Adam's `weight_decay` and `eps`
# are relative to the gradient, so they are divided by the standard deviation of PEMS04's and PEMS08's flow.
PUBLISHED_LOSS_SCALE = 150

# The authors' models share one scale among all sensors.
DEFAULTS: dict[str, Any] = {"norm_each_channel": False}


def make_paper_schedule(
    lr: float,
    batch_size: int,
    weight_decay: float = 0.0,
    milestones: tuple[int, ...] = (),
    gamma: float = 0.5,
    **settings: Any,
) -> dict[str, Any]:
    """Return Adam for 100 epochs, with the published `weight_decay`, and `lr` x `gamma` at each of the `milestones`."""
    schedule: dict[str, Any] = {"lr": lr, "batch_size": batch_size, "num_epochs": 100, "patience": None}
    if milestones:
        schedule |= {"lr_scheduler": MultiStepLR, "lr_scheduler_params": {"milestones": [*milestones], "gamma": gamma}}
    return PLAIN_TRAINING | schedule | {"weight_decay": weight_decay / PUBLISHED_LOSS_SCALE} | settings


def make_presets(architecture: dict[str, Any], schedule: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return `paper`, and `paper_size`: the published `architecture` on the default schedule."""
    return {"paper": architecture | schedule, "paper_size": architecture}


# The Graph WaveNet of BasicTS 0.5.8, as settings of the `GWNet` model.
GWNET_PRESETS = {
    "basicts": make_paper_schedule(0.002, 16, 1e-4, (1, 50), relative_weight=0.0)
    | {
        "backbone_params": {"adjacency": "binary", "adaptive_norm": "columns"},
        "backbone_dropout": 0.3,
        "shortcut": False,
        "fusion_width": 512,
        "fusion_layers": 0,
    }
}
