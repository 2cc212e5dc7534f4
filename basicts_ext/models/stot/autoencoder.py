"""The masked autoencoder (Eq. 1-3, 10-11, 13). It processes each sensor's series independently."""

import torch
from torch import Tensor, nn

from basicts_ext.errors import UserError
from basicts_ext.models.layers import compute_attention, encode_positions, masked_mean, normalise_layer
from basicts_ext.models.stot.config import EncoderConfig

_ACTIVATIONS_PER_CHUNK = 400_000  # a chunk of this size fits in the CPU cache


def gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` (series, k) from `tokens` (series, patch, feature): (series, k, feature)."""
    return tokens[torch.arange(len(tokens), device=tokens.device).unsqueeze(1), indices]


class TransformerLayer(nn.Module):
    def __init__(self, width: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.query, self.mix = nn.Linear(width, width), nn.Linear(width, width)  # `mix` is the output projection
        self.key, self.value = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, query_indices: Tensor | None = None) -> Tensor:
        """Transform (series, patch, width). With `query_indices` (series, k), compute only those patches' outputs."""
        context = query_tokens = normalise_layer(tokens)
        if query_indices is not None:
            tokens, query_tokens = gather_tokens(tokens, query_indices), gather_tokens(context, query_indices)
        query, key, value = (
            projected.unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for projected in (self.query(query_tokens), self.key(context), self.value(context))
        )
        tokens = tokens + self.dropout(self.mix(compute_attention(query, key, value).transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.down(self.up(normalise_layer(tokens)).relu_()))


class Transformer(nn.ModuleList):
    def forward(self, tokens: Tensor, query_indices: Tensor | None = None) -> Tensor:
        *inner_layers, last_layer = self
        for layer in inner_layers:
            tokens = layer(tokens)
        return normalise_layer(last_layer(tokens, query_indices))


class MaskedAutoencoder(nn.Module):
    temporal_encoding: Tensor
    spatial_encoding: Tensor
    state_patch_indices: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, head_count = config.encoder_width, config.encoder_heads
        patch_count, remainder = divmod(config.input_len, config.patch_len)
        if remainder or patch_count < 2:
            raise UserError(
                f"input_len ({config.input_len}) must be a multiple of patch_len ({config.patch_len}), "
                "and at least twice as large."
            )
        if width % 4 or width % head_count:
            raise UserError(f"encoder_width ({width}) must be a multiple of 4 and of encoder_heads ({head_count}).")
        if config.low_similarity > config.high_similarity:
            raise UserError(
                f"low_similarity ({config.low_similarity}) must not exceed high_similarity ({config.high_similarity})."
            )
        self.config = config
        patch_features = config.patch_len * config.num_channels
        self.project = nn.Linear(patch_features, width // 2)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width // 2))
        self.encoder, self.decoder = (
            Transformer(TransformerLayer(width, head_count, config.encoder_dropout) for _ in range(layer_count))
            for layer_count in (config.encoder_layers, config.decoder_layers)
        )
        self.output = nn.Linear(width, patch_features)
        state_patch_indices = [patch_count - 1] if config.states == "last" else [0, patch_count - 1]
        self.state_width = len(state_patch_indices) * width
        self.series_per_chunk = 1 + _ACTIVATIONS_PER_CHUNK // (patch_count * width)
        self.register_buffer("state_patch_indices", torch.tensor(state_patch_indices), persistent=False)
        self.register_buffer(
            "temporal_encoding", encode_positions(torch.arange(patch_count), width // 4), persistent=False
        )
        self.register_buffer(
            "spatial_encoding", encode_positions(torch.arange(config.num_features), width // 4), persistent=False
        )

    def patchify(self, values: Tensor) -> Tensor:
        """Eq. 1: (batch, time, node, channel) -> (batch x node, patch, step x channel)."""
        return values.transpose(1, 2).reshape(-1, len(self.temporal_encoding), self.project.in_features)

    def embed(self, patches: Tensor, input_mask: Tensor, sensor_indices: Tensor) -> Tensor:
        """Eq. 3 and 10: (series, patch, feature) -> (series, patch, width). A patch with no input is the mask token."""
        input_fraction = input_mask.to(patches.dtype).mean(-1, keepdim=True)
        # Fill a gap with its patch's mean, which perturbs the state far less than a zero does.
        patches = patches.where(input_mask, patches.mean(-1, keepdim=True) / input_fraction.clamp(min=1e-3))
        content = self.project(patches)
        content = content.where(input_fraction > 0, self.mask_token.to(content.dtype))
        temporal = self.temporal_encoding.to(content.dtype).expand(len(content), -1, -1)
        spatial = self.spatial_encoding[sensor_indices].to(content.dtype).unsqueeze(1).expand_as(temporal)
        return torch.cat([content, temporal, spatial], -1)

    def compute_states(self, values: Tensor, observed_mask: Tensor) -> Tensor:
        """Eq. 11 with no mask: (batch, time, node, channel) -> (batch, node, state_width)."""
        batch_size, _, node_count, _ = values.shape
        recent = slice(-self.config.input_len, None)
        sensor_indices = torch.arange(node_count, device=values.device).repeat(batch_size)
        tensors = self.patchify(values[:, recent]), self.patchify(observed_mask[:, recent]), sensor_indices
        chunk_size = len(sensor_indices) if values.is_cuda else self.series_per_chunk
        states = [
            self.encoder(self.embed(*chunk), self.state_patch_indices.expand(len(chunk[0]), -1))
            for chunk in zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True)
        ]
        return torch.cat(states).view(batch_size, node_count, -1)

    def reconstruct(
        self, patches: Tensor, input_mask: Tensor, sensor_indices: Tensor, query_indices: Tensor | None = None
    ) -> Tensor:
        """Reconstruct (series, patch, feature) from the values in `input_mask`: all patches, or `query_indices`."""
        states = self.encoder(self.embed(patches * input_mask, input_mask, sensor_indices))
        return self.output(self.decoder(states, query_indices))

    def forward(
        self,
        values: Tensor,
        observed_mask: Tensor,
        sensor_indices: Tensor,
        drop_mask: Tensor,
        max_masked_patches: int | None = None,
    ) -> Tensor:
        """Eq. 13: return the mean squared error on the values that are both dropped and observed.

        `values` and `observed_mask` are (batch, time, node, channel), `sensor_indices` is (batch, node), and
        `drop_mask` is (batch, patch, step). `max_masked_patches` bounds the count of masked patches in a window.
        """
        patches, patch_observed_mask = self.patchify(values), self.patchify(observed_mask)
        drop_mask = drop_mask.to(values.device, non_blocking=True)
        patch_drop_mask = self.patchify(drop_mask.flatten(1)[:, :, None, None].expand_as(values))
        # Only masked patches are scored, so only they are decoded.
        query_indices = patch_drop_mask.any(-1).float().topk(max_masked_patches or drop_mask.shape[1]).indices
        input_mask = patch_observed_mask & ~patch_drop_mask
        reconstruction = self.reconstruct(patches, input_mask, sensor_indices.flatten(), query_indices)
        error = reconstruction - gather_tokens(patches, query_indices)
        return masked_mean(error.square(), gather_tokens(patch_observed_mask & patch_drop_mask, query_indices))
