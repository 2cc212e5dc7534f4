"""The post-normalisation Transformer layer (Vaswani et al., 2017) of STAEformer and STD-MAE."""

from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.baselines.layers import apply_dropout
from basicts_ext.models.layers import compute_attention

_MAX_UNFUSED_TOKENS = 32  # up to this length, separate operations are faster on a CPU than the fused kernel


def attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """Scaled dot-product attention on (sequence, head, token, feature), with `dropout` on its weights."""
    if query.is_cpu and (dropout or key.shape[2] <= _MAX_UNFUSED_TOKENS):
        # Keys are on the second-last axis, where a CPU's softmax is vectorised even for a short sequence.
        weights = (key @ (query * query.shape[-1] ** -0.5).mT).softmax(-2)
        return apply_dropout(weights, dropout, True).mT @ value
    if dropout:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    return compute_attention(query, key, value)


class PostNormLayer(nn.Module):
    """`dropout` applies to both residual branches, and `inner_dropout` to the attention weights and hidden units."""

    def __init__(self, width: int, inner_width: int, head_count: int, dropout: float, inner_dropout: float) -> None:
        super().__init__()
        self.head_count, self.dropout, self.inner_dropout = head_count, dropout, inner_dropout
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, inner_width), nn.Linear(inner_width, width)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        """Transform (sequence, token, width). With `query_count`, compute only that many last tokens' outputs."""
        queried = tokens if query_count is None else tokens[:, -query_count:]
        hidden = queried.flatten(0, 1)
        query, key, value = (
            projected.view(len(tokens), -1, self.head_count, hidden.shape[1] // self.head_count).transpose(1, 2)
            for projected in (self.query(hidden), self.key(tokens), self.value(tokens))
        )
        attended = attend(query, key, value, self.inner_dropout * self.training).transpose(1, 2).reshape_as(hidden)
        hidden = self.attention_norm(hidden + apply_dropout(self.mix(attended), self.dropout, self.training))
        inner = apply_dropout(self.up(hidden).relu_(), self.inner_dropout, self.training)
        hidden = self.feed_forward_norm(hidden + apply_dropout(self.down(inner), self.dropout, self.training))
        return hidden.view(queried.shape)
