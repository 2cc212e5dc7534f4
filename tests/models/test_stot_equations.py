import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from basicts_ext.models.layers import compute_attention, encode_positions
from basicts_ext.models.stot import mask as masks
from basicts_ext.models.stot.autoencoder import MaskedAutoencoder
from basicts_ext.models.stot.config import EncoderConfig
from basicts_ext.models.stot.score import compute_step_scores


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_reference_score(segment):
    """Return Eq. 4-5 for `segment` (step, node), averaged over the nodes."""
    total = 0
    for i in range(segment.shape[1]):
        others = [j for j in range(segment.shape[1]) if j != i]
        cosines = [
            segment[:, i] @ segment[:, j] / np.linalg.norm(segment[:, i]) / np.linalg.norm(segment[:, j])
            for j in others
        ]
        total += sum(cosine < 0.5 for cosine in cosines) / (sum(cosine > 0.9 for cosine in cosines) + 1)
    return total / segment.shape[1]


def test_score_matches_reference_loops():
    rng = np.random.default_rng(0)
    raw = 200 + 50 * np.sin(np.arange(60)[:, None] / 5 + rng.normal(0, 0.6, 7)) + rng.normal(0, 5, (60, 7))
    standardised = (raw - raw.mean(0)) / raw.std(0)
    expected = [
        0.3 * compute_reference_score(standardised[t - 12 : t])
        + 0.7 * compute_reference_score(standardised[t : t + 12])
        for t in range(12, 49)
    ]
    values = torch.tensor(raw).unsqueeze(-1)
    scores = compute_step_scores(values, torch.ones_like(values, dtype=torch.bool), 0.5, 0.9, 0.3)
    assert len(set(expected)) > 10
    np.testing.assert_allclose(scores[12:49], expected, atol=1e-9)


def test_transport_cost_matches_equation_7():
    scores = torch.tensor([[0.0, np.e - 1], [np.e**2 - 1, np.e - 1]])
    torch.testing.assert_close(
        masks.compute_transport_cost(scores, 0.7), torch.tensor([[0.7, -1.0], [-1.3, -1.0]]).to(scores)
    )


@pytest.mark.parametrize("iterations", [1, 3, 200])
def test_sinkhorn_matches_pot(iterations):
    ot = pytest.importorskip("ot")  # it has no build for Python 3.15
    cost = torch.randn(8, 24, dtype=torch.float64)
    # POT scales columns first and we scale rows first, so it solves the transposed problem.
    expected = ot.sinkhorn(ot.unif(24), ot.unif(8), cost.T.numpy(), 0.8, numItermax=iterations, stopThr=0, warn=False)
    np.testing.assert_allclose(masks.solve_sinkhorn(cost, 0.8, iterations), expected.T, rtol=1e-9)


def test_sinkhorn_is_stable_at_low_temperature():
    torch.testing.assert_close(masks.solve_sinkhorn(10 * torch.randn(8, 24), 1e-3, 3).sum(0), torch.full((24,), 1 / 24))


@given(
    st.sampled_from(["none", "no_random_walk", "no_transport", "no_consistency", "no_guidance"]),
    st.sampled_from(["patch", "step", "per_sample", "before_transport"]),
    st.integers(1, 9),
    st.floats(0.05, 0.95),
    st.floats(0, 1),
)
def test_every_row_masks_the_same_step_count(ablation, walk_mode, batch_size, mask_ratio, walk_ratio):
    config = EncoderConfig(ablation=ablation, random_walk=walk_mode, mask_ratio=mask_ratio, walk_ratio=walk_ratio)
    drop_mask = masks.make_mask(10 * torch.rand(batch_size, 24), config)
    assert drop_mask.sum((1, 2)).tolist() == [12 * int(24 * mask_ratio)] * batch_size


def test_every_ablation_and_walk_mode_changes_the_mask():
    scores = 10 * torch.rand(8, 24)
    variants = [
        {"ablation": name} for name in ("none", "no_random_walk", "no_transport", "no_consistency", "no_guidance")
    ]
    variants += [{"random_walk": name} for name in ("step", "per_sample", "before_transport")]
    distinct_masks = set()
    for settings in variants:
        torch.manual_seed(1)
        distinct_masks.add(masks.make_mask(scores, EncoderConfig(**settings)).numpy().tobytes())
    assert len(distinct_masks) == len(variants)


def test_mask_prefers_high_scores_unless_guidance_is_disabled():
    scores = 10 * torch.rand(64, 24)

    def compute_score_ratio(ablation):
        return scores[masks.make_mask(scores, EncoderConfig(ablation=ablation))[..., 0]].mean() / scores.mean()

    assert compute_score_ratio("none") > 1.3
    assert compute_score_ratio("no_guidance") == pytest.approx(1, abs=0.1)


def test_random_walk_matches_equation_9_for_identical_rows():
    drop_mask = (torch.arange(24) < 6).expand(4, -1)
    permuted_mask = drop_mask[:, masks.draw_walk_permutation(drop_mask, 2)]
    assert (permuted_mask == permuted_mask[0]).all()
    assert (permuted_mask[0, :6].sum(), permuted_mask[0, 6:].sum()) == (4, 2)


def test_position_encoding_matches_equation_2():
    expected = [np.sin(5), np.cos(5), np.sin(5 / 100), np.cos(5 / 100)]
    np.testing.assert_allclose(encode_positions(torch.tensor(5), 4), expected, rtol=1e-5)


def test_attention_in_bfloat16_matches_torch():
    query, key, value = torch.randn(3, 2, 4, 10, 8).bfloat16()
    bias = torch.randn(2, 1, 10, 10).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), bias.float())
    torch.testing.assert_close(compute_attention(query, key, value, bias).float(), expected, atol=0.05, rtol=0)


@pytest.fixture
def autoencoder():
    return MaskedAutoencoder(EncoderConfig(input_len=48, num_features=3, encoder_width=16))


def test_states_match_full_encoder_output(autoencoder):
    values = torch.randn(2, 48, 3, 1)
    patches = autoencoder.patchify(values)
    torch.testing.assert_close(patches[4, 1], values[1, 12:24, 1, 0])
    all_states = autoencoder.encoder(autoencoder.embed(patches, patches.isfinite(), torch.arange(3).repeat(2)))
    torch.testing.assert_close(
        autoencoder.compute_states(values, values.isfinite()), all_states[:, [0, -1]].view(2, 3, -1)
    )


def test_loss_is_the_squared_error_on_masked_observed_values(autoencoder):
    values, observed_mask = torch.randn(2, 48, 3, 1), torch.rand(2, 48, 3, 1) > 0.2
    sensor_indices, drop_mask = torch.arange(3).expand(2, -1), torch.zeros(2, 4, 12, dtype=torch.bool)
    drop_mask[0, 1] = drop_mask[1, 3] = drop_mask[1, 0, :5] = True
    expanded_drop_mask = drop_mask.view(2, 48, 1, 1).expand_as(values)
    input_mask = autoencoder.patchify(observed_mask & ~expanded_drop_mask)
    tokens = autoencoder.embed(autoencoder.patchify(values) * input_mask, input_mask, sensor_indices.flatten())
    reconstruction = autoencoder.output(autoencoder.decoder(autoencoder.encoder(tokens)))
    target_mask = autoencoder.patchify(observed_mask & expanded_drop_mask)
    expected = (reconstruction - autoencoder.patchify(values))[target_mask].square().mean()
    torch.testing.assert_close(autoencoder(values, observed_mask, sensor_indices, drop_mask), expected)
