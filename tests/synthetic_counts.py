"""A builder of synthetic counts that several test modules share."""

import numpy as np
import pandas as pd


def make_counts(days=42, levels=(400, 150, 60, 900), seed=0, freq="1h", start="2024-04-01", tz=None):
    """Poisson counts with two daily peaks, near-empty nights and quiet weekends."""
    times = pd.date_range(start, tz=tz, periods=days * (pd.Timedelta("1D") // pd.Timedelta(freq)), freq=freq)
    hours = (times.hour + times.minute / 60).to_numpy()
    shape = 0.004 + np.exp(-((hours - 8) ** 2) / 4) + np.exp(-((hours - 17) ** 2) / 6) + 0.3 * (abs(hours - 13) < 6)
    rates = (shape * np.where(times.day_of_week < 5, 1, 0.5))[:, None] * levels
    return pd.DataFrame(np.random.default_rng(seed).poisson(rates), times, list("abcdefgh"[: len(levels)]), dtype=float)
