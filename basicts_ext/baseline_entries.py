"""The registry entries of the baselines, as keyword arguments of `ModelEntry`."""

from typing import Any

from basicts_ext.models.base import ModelConfig
from basicts_ext.models.baselines import agcrn, dcrnn, diffstg, staeformer, stdmae, stgcn, stnorm, timegrad, var
from basicts_ext.models.baselines.historical_average import HistoricalAverage
from basicts_ext.models.baselines.presets import DEFAULTS, GWNET_PRESETS
from basicts_ext.runners.sampling import SamplingRunner
from basicts_ext.runners.two_phase import TwoPhaseRunner

BACKBONE_PRESETS = {"GWNet": GWNET_PRESETS}


def _describe(architecture: type, config: type, presets: dict, summary: str, **fields: Any) -> dict[str, Any]:
    classes = {"name": architecture.__name__, "architecture": architecture, "config": config}
    return classes | {"summary": summary, "presets": presets, "defaults": DEFAULTS, "replayable": True} | fields


_CLOSED_FORM: dict[str, Any] = {"defaults": {}, "replayable": False}
_DIFFUSION: dict[str, Any] = {"runner": SamplingRunner, "defaults": {"validations": 3, "weight_decay": 0.01}}

BASELINE_ENTRY_FIELDS = [
    _describe(
        staeformer.STAEformer,
        staeformer.STAEformerConfig,
        staeformer.PRESETS,
        "Baseline: an adaptive embedding, and attention over time and sensors",
    ),
    _describe(
        stdmae.STDMAE,
        stdmae.STDMAEConfig,
        stdmae.PRESETS,
        "Baseline: temporal and spatial masked autoencoders, fused with Graph WaveNet",
        runner=TwoPhaseRunner,
    ),
    _describe(dcrnn.DCRNN, dcrnn.DCRNNConfig, dcrnn.PRESETS, "Baseline: GRUs with diffusion convolutions"),
    _describe(stgcn.STGCN, stgcn.STGCNConfig, stgcn.PRESETS, "Baseline: temporal and Chebyshev graph convolutions"),
    _describe(agcrn.AGCRN, agcrn.AGCRNConfig, agcrn.PRESETS, "Baseline: a GRU with a learned graph and sensor weights"),
    _describe(stnorm.STNorm, stnorm.STNormConfig, stnorm.PRESETS, "Baseline: WaveNet with two normalisations"),
    _describe(
        diffstg.DiffSTG,
        diffstg.DiffSTGConfig,
        diffstg.PRESETS,
        "Baseline: diffusion with a graph U-Net; draws samples",
        **_DIFFUSION,
    ),
    _describe(
        timegrad.TimeGrad,
        timegrad.TimeGradConfig,
        timegrad.PRESETS,
        "Baseline: autoregressive diffusion; draws samples",
        **_DIFFUSION,
    ),
    _describe(var.VAR, var.VARConfig, var.PRESETS, "Baseline: vector autoregression", **_CLOSED_FORM),
    _describe(
        HistoricalAverage,
        ModelConfig,
        {"paper": {}},
        "Baseline: the training mean at the same time of week",
        **_CLOSED_FORM,
    ),
]
