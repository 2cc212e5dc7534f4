"""Plotting code shared by forecasts, reports and experiments."""
