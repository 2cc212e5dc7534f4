"""Settings that the papers' presets share."""

from typing import Any

PLAIN_TRAINING: dict[str, Any] = {
    "norm_each_channel": False,
    "optimizer": "Adam",
    "weight_decay": 0.0,
    "weight_average": 0.0,
    "hide_share": 0.0,
    "schedule": "constant",
    "num_steps": None,
    "validations": None,
}
