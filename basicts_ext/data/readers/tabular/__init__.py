"""Converts a table of cells to a series with a regular step."""
