import numpy as np
import pytest
import torch
from scipy import sparse
from torch.nn import functional as F

from basicts_ext import registry  # noqa: F401  (it registers the backbones)
from basicts_ext.models.backbones.astgcn import compute_chebyshev_polynomials
from basicts_ext.models.backbones.base import BACKBONES, BackboneSpec
from basicts_ext.models.backbones.gwnet import DILATIONS, GraphWaveNet
from basicts_ext.models.base import ModelConfig

ADJACENCY = np.array([[0, 1, 3, 0], [0, 0, 2, 0], [1, 0, 0, 0], [0, 0, 0, 0]], dtype=np.float32)
SPEC = BackboneSpec(ModelConfig(12, 12, 4, 1), sparse.csr_array(ADJACENCY), width=8)


def run_reference_graph_wavenet(backbone, values):
    """Run the paper's formulation: dilated convolutions on (batch, feature, node, time), and dense supports."""
    transitions = [F.normalize(torch.tensor(weights), p=1, dim=1) for weights in (ADJACENCY, ADJACENCY.T)]
    transitions.append(F.relu(backbone.sources @ backbone.sinks.T).softmax(1))
    supports = [power for transition in transitions for power in (transition, transition @ transition)]

    def convolve(layer, hidden, dilation=0):
        kernel = torch.stack(layer.weight.chunk(2 if dilation else 1, 1), -1).unsqueeze(2)
        return F.conv2d(hidden, kernel, layer.bias, dilation=max(dilation, 1))

    hidden, skips = convolve(backbone.start, F.pad(values.permute(0, 3, 2, 1), (1, 0))), []
    for layer_index, dilation in enumerate(DILATIONS):
        gate = convolve(backbone.gates[layer_index], hidden, dilation).sigmoid()
        gated = (convolve(backbone.filters[layer_index], hidden, dilation) / 2).tanh() * gate
        skips.append(gated[..., -1])
        if layer_index < 7:
            mixed = convolve(backbone.convolutions[layer_index].own, gated) + hidden[..., dilation:]
            for support, hop in zip(supports, backbone.convolutions[layer_index].hops, strict=True):
                mixed = mixed + convolve(hop, torch.einsum("mn,bfnt->bfmt", support, gated))
            hidden = F.batch_norm(
                mixed, None, None, backbone.norms[layer_index].weight, backbone.norms[layer_index].bias, training=True
            )
    return backbone.skip(torch.cat(skips, 1).mT).relu()


def test_graph_wavenet_matches_reference_implementation():
    torch.manual_seed(0)
    backbone, values = GraphWaveNet(SPEC), torch.randn(6, 12, 4, 1)
    calendar = torch.rand(6, 12, 2)
    expected = run_reference_graph_wavenet(
        backbone, torch.cat([values, calendar[:, :, None, :1].expand(-1, -1, 4, -1)], -1)
    )
    torch.testing.assert_close(backbone(values, None, calendar), expected, atol=1e-4, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):  # dense supports
        torch.testing.assert_close(backbone(values, None, calendar).float(), expected, atol=0.03, rtol=0)


def test_chebyshev_polynomials_match_spectral_definition():
    _, scaled, second_order = compute_chebyshev_polynomials(sparse.csr_array(ADJACENCY)).double().numpy()
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    np.testing.assert_allclose(eigenvalues[[0, -1]], [-1, 1], atol=1e-6)
    np.testing.assert_allclose(
        second_order, eigenvectors * np.cos(2 * np.arccos(eigenvalues.clip(-1, 1))) @ eigenvectors.T, atol=1e-5
    )


@pytest.mark.parametrize("name", ["GWNet", "LSTM", "ASTGCN"])
def test_only_graph_backbones_mix_sensors(name):
    torch.manual_seed(0)
    backbone, values = BACKBONES[name](SPEC).eval(), torch.randn(2, 12, 4, 1, requires_grad=True)
    backbone(values, None, torch.rand(2, 12, 2))[0, 0].square().sum().backward()
    assert values.grad[0, :, 1].any() == (name != "LSTM")
    assert not values.grad[1].any()
