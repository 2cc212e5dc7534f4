"""Metrics, and the calibration of intervals."""
