"""Layers that several architectures share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_ATTENTION_BATCH = 2**15  # CUDA's fused attention kernels fail at a batch size of 2^16


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the autocast dtype, or else `tensor`'s. Activations kept in it need no conversion at each layer."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def flatten_time(values: Tensor) -> Tensor:
    """(batch, time, node, channel) -> (batch, node, time x channel)."""
    return values.transpose(1, 2).flatten(2)


def unflatten_time(values: Tensor, channel_count: int) -> Tensor:
    """(batch, node, time x channel) -> (batch, time, node, channel)."""
    return values.unflatten(2, (-1, channel_count)).transpose(1, 2)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 for an empty mask. A selected NaN propagates."""
    return values.where(mask, 0.0).sum() / mask.sum().clamp(min=1)


def forward_fill(values: Tensor, observed_mask: Tensor) -> Tensor:
    """Replace each missing value of (batch, time, ...) by the last observed one, or else by the first step's."""
    steps = torch.arange(values.shape[1], device=values.device).view(-1, *[1] * (values.dim() - 2))
    return values.gather(1, (observed_mask * steps).cummax(1).values)


def fill_gaps(values: Tensor, observed_mask: Tensor) -> Tensor:
    """Fill the gaps of (..., time, node, channel) with an exponentially weighted mean over time, or else with 0.

    `values` must be 0 in the gaps. `observed_mask` has the same dtype, and is 0 in the gaps and 1 elsewhere.
    """
    steps = torch.arange(values.shape[-3], device=values.device)
    # The distance is clamped because denormal weights are very slow.
    kernel = (-0.7 * (steps - steps.unsqueeze(1)).abs().clamp(max=40)).exp().to(values.dtype)
    weighted_sum, weight_sum = (kernel @ tensor.flatten(-2) for tensor in (values, observed_mask))
    return torch.addcmul(values, 1 - observed_mask, (weighted_sum / weight_sum.clamp(min=1e-15)).view_as(values))


def compute_patch_means(values: Tensor, observed_mask: Tensor, patch_count: int, patch_len: int) -> Tensor:
    """Average the last patches of (batch, time, node, channel), which is 0 where missing. An empty patch gives 0."""
    sums, counts = (
        tensor[:, -patch_count * patch_len :].unflatten(1, (patch_count, -1)).sum(2, dtype=torch.float32)
        for tensor in (values, observed_mask.view(torch.uint8))
    )
    return sums / counts.clamp(min=1)


def encode_positions(positions: Tensor, width: int) -> Tensor:
    """Sinusoidal encoding (STOT Eq. 2), with sines on even features and cosines on odd ones: (...) -> (..., width)."""
    feature_indices = torch.arange(width, device=positions.device)
    angles = positions.unsqueeze(-1) / 10000 ** (2 * (feature_indices // 2) / width)
    return torch.where(feature_indices % 2 == 0, angles.sin(), angles.cos())


def normalise_layer(hidden: Tensor) -> Tensor:
    """Layer normalisation with no gain or bias, which the next linear layer would absorb."""
    with torch.autocast(hidden.device.type, enabled=False):  # CUDA autocast would convert to float32 and back
        return F.layer_norm(hidden, hidden.shape[-1:])


def drop_rows(hidden: Tensor, rate: float, training: bool) -> Tensor:
    """Apply dropout to whole feature vectors, which needs far fewer random numbers than element-wise dropout."""
    if not training or rate == 0:
        return hidden
    return hidden * F.dropout(hidden.new_ones(*hidden.shape[:-1], 1), rate)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention on (batch, head, token, feature). `bias` must not broadcast over the batch."""
    if query.is_cuda and len(query) > _MAX_ATTENTION_BATCH:
        chunks = [slice(start, start + _MAX_ATTENTION_BATCH) for start in range(0, len(query), _MAX_ATTENTION_BATCH)]
        return torch.cat(
            [
                compute_attention(query[rows], key[rows], value[rows], None if bias is None else bias[rows])
                for rows in chunks
            ]
        )
    if query.is_cuda or query.dtype == torch.float32:
        return F.scaled_dot_product_attention(query, key, value, bias)
    # On a CPU the fused bfloat16 kernel is slower than the separate operations.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    return (scores if bias is None else scores.add_(bias)).float().softmax(-1).to(value.dtype) @ value


def make_small_init_linear(in_features: int, out_features: int) -> nn.Linear:
    """Return an output layer with near-zero weights, so that the initial forecast is close to its residual base."""
    layer = nn.Linear(in_features, out_features)
    with torch.no_grad():
        layer.weight.mul_(0.1)
        layer.bias.zero_()
    return layer


def compute_calendar_indices(calendar: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
    """Convert a calendar (..., 2) to the index among the day's `slot_count` slots and the weekday, each (...)."""
    return (calendar[..., 0] * slot_count + 0.01).long() % slot_count, (calendar[..., 1] * 7).round().long() % 7


def compute_noise_seeds(calendar: Tensor) -> list[int]:
    """Return each window's time of week in seconds. A sampler that is seeded by it does not depend on the batch."""
    return [round(86400 * (time_of_day + round(7 * day))) for time_of_day, day in calendar.tolist()]


class GatedMLP(nn.Module):
    """A residual gated feed-forward block on the last axis."""

    def __init__(self, width: int, inner_width: int, dropout: float = 0.0) -> None:
        super().__init__()
        # `gate` and `up` are separate layers: the halves of a fused output are strided, and slow to multiply.
        self.gate, self.up, self.down = (
            nn.Linear(width, inner_width),
            nn.Linear(width, inner_width),
            nn.Linear(inner_width, width),
        )
        self.dropout = dropout

    def forward(self, hidden: Tensor) -> Tensor:
        normalised = normalise_layer(hidden)
        return hidden + drop_rows(
            self.down(F.silu(self.gate(normalised)) * self.up(normalised)), self.dropout, self.training
        )


class SensorMixer(nn.Module):
    """Pools the sensors into a few learned hubs and unpools them, instead of an N x N product."""

    def __init__(self, node_count: int, hub_count: int, width: int, dropout: float) -> None:
        super().__init__()
        # `write` and `read` are the pooling and unpooling logits, each (node, hub).
        self.write, self.read = (nn.Parameter(0.1 * torch.randn(node_count, hub_count)) for _ in range(2))
        self.value = nn.Linear(width, width)
        self.dropout = dropout

    def forward(self, hidden: Tensor) -> Tensor:
        """(batch, node, width) -> (batch, node, width)."""
        pool_weights, unpool_weights = (4 * self.write).softmax(0).T, (4 * self.read).softmax(1)
        hub_states = self.value(torch.bmm(pool_weights.expand(len(hidden), -1, -1), normalise_layer(hidden)))
        return hidden + drop_rows(
            torch.bmm(unpool_weights.expand(len(hidden), -1, -1), hub_states), self.dropout, self.training
        )


class CalendarEmbedding(nn.Module):
    """Learned time-of-day and day-of-week vectors, summed: (..., 2) -> (..., width)."""

    def __init__(self, steps_per_day: float, width: int) -> None:
        super().__init__()
        self.time_of_day = nn.Parameter(0.02 * torch.randn(math.ceil(steps_per_day), width))
        # Zero-initialised, so that a weekday that is absent from the training data contributes nothing.
        self.day_of_week = nn.Parameter(torch.zeros(7, width))

    def forward(self, calendar: Tensor) -> Tensor:
        slot_indices, day_indices = compute_calendar_indices(calendar, len(self.time_of_day))
        return F.embedding(slot_indices, self.time_of_day) + F.embedding(day_indices, self.day_of_week)


class SensorTimeEmbedding(nn.Module):
    """Learned sensor and calendar vectors, summed: (batch, 2) -> (batch, node, width)."""

    def __init__(self, node_count: int, steps_per_day: float, width: int) -> None:
        super().__init__()
        self.sensor = nn.Parameter(0.02 * torch.randn(node_count, width))
        self.calendar = CalendarEmbedding(steps_per_day, width)

    def forward(self, calendar: Tensor) -> Tensor:
        dtype = get_compute_dtype(self.sensor)
        return self.sensor.to(dtype) + self.calendar(calendar).to(dtype).unsqueeze(1)
