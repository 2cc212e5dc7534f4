"""Series, timelines, windows, scaling and graphs."""
