import numpy as np
import pandas as pd
import pytest

from basicts_ext.data.synthetic import simulate_traffic


def test_seed_determines_the_output():
    first, repeated, other = (simulate_traffic(4, 300, seed).fingerprint for seed in (1, 1, 2))
    assert first == repeated != other


def test_output_has_seasonality_outages_and_upstream_congestion():
    series = simulate_traffic(steps=288 * 42)
    flow = pd.DataFrame(series.values[..., 0], series.timeline.get_times(np.arange(288 * 42)))
    assert 0.003 < flow.isna().to_numpy().mean() < 0.03 and flow.min().min() > 0
    hourly_mean = flow.groupby([flow.index.day_of_week, flow.index.hour]).mean().mean(axis=1)
    assert hourly_mean[1, 8] > 3 * hourly_mean[1, 3] and hourly_mean[1, 8] > 1.5 * hourly_mean[6, 8]
    change = np.log(flow / flow.groupby([flow.index.day_of_week, flow.index.time]).transform("median")).diff(4)
    edges = list(zip(*series.graph.nonzero(), strict=True))
    upstream_correlation = np.mean([change[source].corr(change[target].shift(4)) for source, target in edges])
    downstream_correlation = np.mean([change[target].corr(change[source].shift(4)) for source, target in edges])
    assert upstream_correlation > downstream_correlation + 0.03


@pytest.mark.parametrize(("sensor_count", "step_count", "step"), [(1, 1, "5min"), (9, 60, "1D"), (2, 60, "30s")])
def test_small_sizes_and_extreme_steps_give_valid_values(sensor_count, step_count, step):
    series = simulate_traffic(sensor_count, step_count, step=step)
    assert series.values.shape == (step_count, sensor_count, 1) and np.nanmin(series.values) >= 1
