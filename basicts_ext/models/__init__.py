"""Architectures as plain torch modules, with no file I/O and no training code."""
