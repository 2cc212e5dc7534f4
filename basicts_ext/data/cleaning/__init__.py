"""Finds readings that cannot be real, so that they count as missing."""
