"""Helpers that know nothing of traffic data or models."""
