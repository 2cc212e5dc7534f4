"""Property-based tests of windows and masks."""

from dataclasses import replace
from typing import get_args

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from basicts_ext.data.masking import PATTERNS, make_drop_mask
from basicts_ext.data.scaler import MaskedScaler
from basicts_ext.data.synthetic import simulate_traffic
from basicts_ext.data.windows import ScaledSeries, Windows, get_split_origins
from basicts_ext.models.stot.config import Ablation, EncoderConfig, RandomWalk
from basicts_ext.models.stot.mask import make_mask


@given(
    st.integers(150, 300),
    st.integers(1, 15),
    st.sets(st.integers(-400, -1), min_size=1, max_size=9),
    st.sampled_from(["train", "val", "test"]),
    st.sampled_from(PATTERNS),
    st.floats(0, 1),
)
def test_windows_match_reference_loop(step_count, horizon, lags, mode, pattern, rate):
    series = simulate_traffic(3, step_count, seed=step_count)
    series = replace(series, values=np.where(series.values % 7 == 0, np.nan, series.values).astype("f4"))
    (scaler := MaskedScaler()).fit(series.values[: series.bounds[0]])
    drop_mask, lags = make_drop_mask(step_count, 3, rate, pattern), sorted(lags)
    origins = get_split_origins(series, mode, horizon)
    source = ScaledSeries(series, scaler, torch.device("cpu"), drop_mask)
    batch = Windows(source, origins, torch.tensor(lags), horizon).get_batch(origins)

    split_bounds = np.c_[[0, *series.bounds], [*series.bounds, step_count]]
    split_start, split_end = split_bounds[("train", "val", "test").index(mode)]
    assert (origins[0] - 12, origins[-1] + horizon) == (split_start, split_end)
    masked_values, missing_row = np.where(drop_mask[..., None], np.nan, series.values), np.full((3, 1), np.nan)
    expected = {
        "inputs": [
            [masked_values[origin + lag] if origin + lag >= 0 else missing_row for lag in lags]
            for origin in origins.tolist()
        ],
        "targets": [series.values[origin : origin + horizon] for origin in origins.tolist()],
    }
    for key, rows in expected.items():
        values = scaler.inverse_transform(batch[key]).where(batch[f"{key}_mask"], torch.nan)
        np.testing.assert_allclose(values.numpy(), np.array(rows), atol=1e-2)
        assert not batch[key][~batch[f"{key}_mask"]].any()


@given(
    st.integers(1, 9),
    st.integers(2, 30),
    st.floats(0.01, 0.99),
    st.floats(0, 1),
    st.sampled_from(get_args(Ablation)),
    st.sampled_from(get_args(RandomWalk)),
    st.sampled_from([0.0, 1.0, 1e4]),
)
def test_masked_step_count_is_independent_of_scores(
    batch_size, patch_count, mask_ratio, walk_ratio, ablation, walk_mode, score_scale
):
    torch.manual_seed(batch_size * patch_count)
    config = EncoderConfig(
        patch_len=3, mask_ratio=mask_ratio, walk_ratio=walk_ratio, ablation=ablation, random_walk=walk_mode
    )
    drop_mask = make_mask(score_scale * torch.rand(batch_size, patch_count), config)
    assert drop_mask.sum((1, 2)).tolist() == [3 * max(1, int(patch_count * mask_ratio))] * batch_size
    assert walk_mode == "step" or torch.equal(drop_mask.any(-1), drop_mask.all(-1))
