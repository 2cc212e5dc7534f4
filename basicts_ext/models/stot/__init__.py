"""STOT: masked pre-training guided by optimal transport, then a forecaster on the frozen encoder."""
