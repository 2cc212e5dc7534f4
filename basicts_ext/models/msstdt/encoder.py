"""From the look-back to a context for each scale: MSS, the contextual embedding and the STPM (sections 3.1-3.2)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from basicts_ext.models.layers import (
    CalendarEmbedding,
    GatedMLP,
    compute_attention,
    drop_rows,
    encode_positions,
    normalise_layer,
)
from basicts_ext.models.msstdt.config import MSSTDTConfig
from basicts_ext.models.msstdt.structure import EIGENVECTOR_COUNT

# The biases are finite, so a query whose allowed keys are all missing attends to those keys instead of giving NaN.
_MISSING_KEY_BIAS = -1e4
_DISALLOWED_KEY_BIAS = -3e4


def concatenate_pairs(tokens: Tensor) -> Tensor:
    """(batch, time, node, feature) -> (batch, time / 2, node, 2 x feature); an odd length is padded at its start."""
    tokens = F.pad(tokens, (0, 0, 0, 0, tokens.shape[1] % 2, 0))
    return torch.cat([tokens[:, 0::2], tokens[:, 1::2]], -1)


class MaskedAttention(nn.Module):
    """Four heads: temporal, causal temporal, over nearby sensors, and over sensors with a similar daily profile."""

    def __init__(self, config: MSSTDTConfig) -> None:
        super().__init__()
        self.ablation = config.ablation
        # `mix` is the output projection.
        self.query, self.key, self.value, self.mix = (nn.Linear(config.width, config.width) for _ in range(4))
        self.feed_forward = GatedMLP(config.width, config.width, config.dropout)
        self.dropout = config.dropout

    def forward(self, tokens: Tensor, input_mask: Tensor, graph_masks: Tensor) -> Tensor:
        """`tokens` is (batch, time, node, width), `input_mask` (batch, time, node), `graph_masks` (2, node, node)."""
        normalised = normalise_layer(tokens)
        qkv = [layer(normalised).unflatten(-1, (4, -1)) for layer in (self.query, self.key, self.value)]
        key_bias = (~input_mask).to(tokens.dtype) * _MISSING_KEY_BIAS
        if self.ablation == "joint_attention":
            flat_qkv = [projection.flatten(1, 2).unsqueeze(1) for projection in qkv]
            attended = self._attend(flat_qkv, key_bias.flatten(1).unsqueeze(1), None).reshape_as(qkv[0])
        elif self.ablation == "no_spatial_attention":
            attended = self._attend_over_time(qkv, key_bias)
        else:
            temporal, spatial = map(list, zip(*(projection.chunk(2, 3) for projection in qkv), strict=True))
            attended = torch.cat(
                [self._attend_over_time(temporal, key_bias), self._attend(spatial, key_bias, graph_masks)], 3
            )
        return self.feed_forward(tokens + drop_rows(self.mix(attended.flatten(3)), self.dropout, self.training))

    def _attend_over_time(self, qkv: list[Tensor], key_bias: Tensor) -> Tensor:
        _, step_count, _, head_count, _ = qkv[0].shape
        if step_count == 1:
            return qkv[2]
        attention_mask = torch.ones(head_count, step_count, step_count, dtype=torch.bool, device=key_bias.device)
        attention_mask[1::2].tril_()
        return self._attend([projection.transpose(1, 2) for projection in qkv], key_bias.mT, attention_mask).transpose(
            1, 2
        )

    @staticmethod
    def _attend(qkv: list[Tensor], key_bias: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Attend over the tokens of (batch, group, token, head, feature). `attention_mask` is (head, token, token)."""
        query, key, value = (projection.transpose(2, 3).flatten(0, 1) for projection in qkv)
        bias = key_bias.flatten(0, 1)[:, None, None]
        if attention_mask is not None:
            bias = bias + (~attention_mask).to(bias.dtype) * _DISALLOWED_KEY_BIAS
        return compute_attention(query, key, value, bias).unflatten(0, qkv[0].shape[:2]).transpose(2, 3)


class ScaleEncoder(nn.Module):
    """The STPM of one scale, and the projection of its tokens to the context C^g."""

    def __init__(self, config: MSSTDTConfig, token_count: int, context_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MaskedAttention(config) for _ in range(config.layers))
        self.project = nn.Linear(token_count * config.width, config.context_width)
        width = config.context_width
        self.blocks = nn.Sequential(*(GatedMLP(width, 3 * width // 2, config.dropout) for _ in range(context_layers)))

    def forward(self, tokens: Tensor, input_mask: Tensor, graph_masks: Tensor, static_context: Tensor) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, input_mask, graph_masks)
        return self.blocks(self.project(tokens.transpose(1, 2).flatten(2)) + static_context)


class MultiScaleEncoder(nn.Module):
    eigenvectors: Tensor
    graph_masks: Tensor

    def __init__(self, config: MSSTDTConfig) -> None:
        super().__init__()
        self.config = config
        width, node_count, token_count = config.width, config.num_features, config.input_len // config.patch_len
        # The weights of the missing-value flags act as the mask token, for both dropped and unobserved values.
        self.project = nn.Linear(2 * config.patch_len * config.num_channels, width)
        self.downsample = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(config.scale_count - 1))
        self.place = nn.Linear(EIGENVECTOR_COUNT, width, bias=False)  # projects the Laplacian eigenvectors
        nn.init.normal_(self.place.weight, std=0.02)
        self.calendar = CalendarEmbedding(config.steps_per_day, width)
        self.narrow = nn.Linear(config.context_width, width, bias=False)  # projects the static context
        self.scales = nn.ModuleList(
            ScaleEncoder(config, -(-token_count // 2**scale), -(-config.context_layers // 2**scale))
            for scale in range(config.scale_count)
        )
        self.register_buffer("eigenvectors", torch.zeros(node_count, EIGENVECTOR_COUNT))
        self.register_buffer("graph_masks", torch.ones(2, node_count, node_count, dtype=torch.bool))

    def forward(self, values: Tensor, input_mask: Tensor, calendar: Tensor, static_context: Tensor) -> list[Tensor]:
        """Return a context (batch, node, context_width) for each scale.

        `values` and `input_mask` are (batch, time, node, channel). `static_context` has the shape of a context, and
        sums the projected seasonal look-back and the sensor and calendar embeddings.
        """
        patches = torch.cat([values, 1 - input_mask], -1).unflatten(1, (-1, self.config.patch_len))
        tokens = self.project(patches.transpose(2, 3).flatten(3))
        token_mask = input_mask.unflatten(1, (-1, self.config.patch_len)).amax((2, 4)) > 0
        sensor_embeddings = (self.place(self.eigenvectors) + self.narrow(static_context)).unsqueeze(1)
        contexts = []
        for scale, encoder in enumerate(self.scales):
            if scale:
                tokens = self.downsample[scale - 1](concatenate_pairs(tokens))
                token_mask = concatenate_pairs(token_mask.unsqueeze(-1)).any(-1)
            time_embeddings = self._embed_time(calendar, tokens.shape[1], self.config.patch_len * 2**scale).to(
                tokens.dtype
            )
            embedded = tokens + sensor_embeddings + time_embeddings.unsqueeze(2)
            contexts.append(encoder(embedded, token_mask, self.graph_masks, static_context))
        return contexts

    def _embed_time(self, calendar: Tensor, token_count: int, stride: int) -> Tensor:
        """Embed the calendar and position of each token's last step: (batch, 2) -> (batch, token, width)."""
        positions = torch.arange(token_count, device=calendar.device)
        days = calendar[:, :1] + (positions + 1 - token_count) * stride / self.config.steps_per_day + 1e-6
        token_calendar = torch.stack([days % 1, calendar[:, 1:] + days.floor() / 7], -1)
        return self.calendar(token_calendar) + 0.1 * encode_positions(positions, self.config.width)
