"""MS-STDT: multi-scale guided diffusion on a masked spatial-temporal encoder."""
