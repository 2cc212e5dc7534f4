"""STOT's backbones."""
