"""The smallest settings of the baselines, for tests that train every model."""

_DIFFUSION_SETTINGS = {"diffusion_steps": 2, "samples": 8, "blocks": 1}
TINY_BASELINE_SETTINGS = {
    "STAEformer": {"embedding_width": 2, "adaptive_width": 2, "inner_width": 8, "heads": 1, "layers": 1},
    "STDMAE": {"input_len": 24, "encoder_width": 8, "encoder_layers": 1, "backbone_width": 2, "pretrain_steps": 2},
    "DCRNN": {"input_len": 4, "width": 4, "layers": 1},
    "STGCN": {"input_len": 6, "width": 8, "graph_width": 4, "blocks": 1},
    "AGCRN": {"input_len": 4, "width": 4, "layers": 1},
    "STNorm": {"input_len": 4, "width": 8, "blocks": 1},
    "DiffSTG": _DIFFUSION_SETTINGS | {"input_len": 4, "width": 4},
    "TimeGrad": _DIFFUSION_SETTINGS | {"input_len": 4, "width": 8, "denoiser_width": 4},
}
