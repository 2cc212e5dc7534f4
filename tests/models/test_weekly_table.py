import numpy as np
import pandas as pd
import pytest
import torch

from basicts_ext.models.base import ModelConfig
from basicts_ext.models.weekly_table import WeeklyTable

TIMES = pd.date_range("2024-01-01", periods=4 * 28, freq="6h")
CALENDAR = torch.tensor(np.c_[TIMES.hour / 24, TIMES.day_of_week / 7], dtype=torch.float32)


@pytest.fixture
def values():
    return torch.randn(len(TIMES), 2, 1, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def table(values):
    table = WeeklyTable(ModelConfig(num_features=2, steps_per_day=4))
    table.fit(values, values > -1, CALENDAR)
    return table


def test_means_leave_out_the_own_reading(table, values):
    own_totals = torch.stack([values * (values > -1), (values > -1).float()])[:, None]
    readings = pd.Series(values[:, 0, 0].numpy()).where(lambda each: each > -1)
    keys = TIMES.day_of_week, TIMES.day_of_week >= 5
    for means, key in zip(table(CALENDAR[None], own_totals), keys, strict=True):
        for row in range(len(TIMES)):
            expected = readings[(key == key[row]) & (TIMES.hour == TIMES.hour[row])].drop(row).mean()
            assert np.isnan(expected) or means[0, row, 0, 0] == pytest.approx(expected, abs=1e-5)


def test_shorter_data_does_not_replace_the_table(table, values):
    expected = table(CALENDAR[None])
    table.fit(5 + values[:20], values[:20] > -9, CALENDAR[:20])
    torch.testing.assert_close(table(CALENDAR[None], torch.ones(2, 1, *values.shape)), expected)
