"""The definitions of all experiments, keyed by name."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from basicts_ext.experiments import comparisons, indistinguishability
from basicts_ext.experiments.comparisons import compare_accuracy
from basicts_ext.experiments.types import Experiment, Variants


def make_setting_variants(model: str, setting: str, values: Iterable[Any]) -> Variants:
    """Return one variant per value of `setting`. The first is the reference."""
    return {f"{setting}={value}": (model, {setting: value}) for value in values}


def make_model_variants(*models: str) -> Variants:
    return {model: (model, {}) for model in models}


_STOT_ABLATIONS = "none", "no_random_walk", "no_transport", "no_consistency", "no_guidance", "no_mask"
_MSSTDT_ABLATIONS = "none", "no_gdpm", "no_msfo", "no_mss", "no_spatial_attention", "joint_attention"
_PLAIN_FUSION = {"identities": False, "hubs": 0, "day_summary": False, "weekly_profile": False}
_BACKBONE_VARIANTS: Variants = {
    f"{backbone} {name}": ("STOT", _PLAIN_FUSION | {"backbone": backbone, "ablation": ablation})
    for backbone in ("GWNet", "LSTM", "ASTGCN")
    for name, ablation in (("alone", "no_mask"), ("with STOT", "none"))
}
# `muon_lr` is scaled with `lr`, at the ratio of their defaults.
_LEARNING_RATE_VARIANTS: Variants = {
    f"lr={lr}": ("STOT", {"lr": lr, "muon_lr": round(lr * 7 / 3, 4)}) for lr in (3e-3, 1e-3, 5e-3, 1e-2)
}
_MSSTDT_ABLATION = Experiment(
    "The five ablations",
    partial(compare_accuracy, extra_metrics=comparisons.SUM_METRICS),
    make_setting_variants("MSSTDT", "ablation", _MSSTDT_ABLATIONS),
    horizon=24,
)
_ANCHOR_VARIANTS: Variants = {"default": ("MSSTDT", {}), "searched": ("MSSTDT", {"anchor_search": True})}

EXPERIMENTS = {
    "stot-mask": Experiment(
        "The five mask ablations", compare_accuracy, make_setting_variants("STOT", "ablation", _STOT_ABLATIONS)
    ),
    "stot-backbones": Experiment(
        "Three backbones, alone and with STOT", partial(compare_accuracy, group_size=2), _BACKBONE_VARIANTS
    ),
    "stot-walk": Experiment(
        "The random walk's three variants",
        compare_accuracy,
        make_setting_variants("STOT", "random_walk", ("patch", "step", "per_sample", "before_transport")),
    ),
    "stot-subset": Experiment(
        "Accuracy on the sensors of above-average indistinguishability",
        compare_accuracy,
        make_model_variants("STOT", "GWNet", "STID"),
        select_subset=indistinguishability.select_high_score_sensors,
    ),
    "stot-score": Experiment(
        "Error by score, for several thresholds",
        indistinguishability.compute_error_by_score,
        make_model_variants("GWNet"),
        accepts_existing_runs=True,
    ),
    "stot-lambda": Experiment("The masks as lambda grows", indistinguishability.sweep_consistency_weight),
    "stot-lr": Experiment("The learning rate", compare_accuracy, _LEARNING_RATE_VARIANTS),
    "stot-width": Experiment(
        "The encoder's width", compare_accuracy, make_setting_variants("STOT", "encoder_width", (96, 32, 48, 128))
    ),
    "stot-depth": Experiment(
        "The encoder's depth", compare_accuracy, make_setting_variants("STOT", "encoder_layers", (2, 1, 3, 4))
    ),
    "stot-mask-cost": Experiment("The mask's cost by sensor count", indistinguishability.measure_mask_time),
    "msstdt-ablation": _MSSTDT_ABLATION,
    "msstdt-paper-ablation": replace(
        _MSSTDT_ABLATION, summary="The five ablations of the paper's form", preset="paper"
    ),
    "msstdt-steps": Experiment(
        "The number of diffusion steps",
        compare_accuracy,
        make_setting_variants("MSSTDT", "diffusion_steps", (100, 20, 40, 60, 80)),
        horizon=24,
    ),
    "msstdt-mask-ratio": Experiment(
        "The mask ratio",
        compare_accuracy,
        make_setting_variants("MSSTDT", "mask_ratio", (0.15, 0.05, 0.1, 0.2, 0.25)),
        horizon=24,
    ),
    "msstdt-anchors": Experiment(
        "The search for the anchors", comparisons.summarise_anchor_search, _ANCHOR_VARIANTS, horizon=24
    ),
    "msstdt-missing": Experiment(
        "0-30% of the inputs missing",
        comparisons.evaluate_missing_inputs,
        make_model_variants("MSSTDT", "STOTPlus", "STID", "LastValue"),
        horizon=24,
        accepts_existing_runs=True,
    ),
    "msstdt-cost": Experiment(
        "Time and memory",
        comparisons.compare_resource_usage,
        make_model_variants("MSSTDT", "STOT", "STOTPlus", "STID"),
        horizon=24,
        accepts_existing_runs=True,
    ),
}
