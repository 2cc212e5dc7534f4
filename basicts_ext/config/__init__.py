"""Run settings, and the files that define them."""
