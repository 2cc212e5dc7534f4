"""Runners: each takes one kind of model through its training phases."""
