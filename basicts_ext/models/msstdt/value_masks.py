"""Drop masks for training. Each is (batch, time, node), and is true for about `ratio` of the inputs."""

import torch
from torch import Tensor


def make_random_mask(batch_size: int, step_count: int, distance: Tensor, ratio: float) -> Tensor:
    return torch.rand(batch_size, step_count, len(distance), device=distance.device) < ratio


def make_tube_mask(batch_size: int, step_count: int, distance: Tensor, ratio: float) -> Tensor:
    """Drop random sensors at every step."""
    return make_random_mask(batch_size, 1, distance, ratio).expand(-1, step_count, -1)


def make_block_mask(batch_size: int, step_count: int, distance: Tensor, ratio: float) -> Tensor:
    """Drop the sensors nearest to a random one, over a contiguous half of the steps."""
    node_count, device = len(distance), distance.device
    centres = torch.randint(node_count, (batch_size,), device=device)
    jittered_distance = distance[centres] + torch.rand(batch_size, node_count, device=device)
    node_mask = jittered_distance.argsort(1).argsort(1) < 2 * ratio * node_count
    starts = torch.randint(step_count - step_count // 2 + 1, (batch_size, 1), device=device)
    offsets = torch.arange(step_count, device=device) - starts
    return ((offsets >= 0) & (offsets < step_count // 2)).unsqueeze(2) & node_mask.unsqueeze(1)


def make_future_mask(batch_size: int, step_count: int, distance: Tensor, ratio: float) -> Tensor:
    """Drop the latest steps of every sensor."""
    step_mask = torch.arange(step_count, device=distance.device) >= step_count - round(ratio * step_count)
    return step_mask[:, None].expand(batch_size, -1, len(distance))


MASK_FACTORIES = (make_random_mask, make_tube_mask, make_block_mask, make_future_mask)


def draw_drop_mask(batch_size: int, step_count: int, distance: Tensor, ratio: float, window_fraction: float) -> Tensor:
    """Mask about `window_fraction` of the windows, each with a random one of `MASK_FACTORIES`."""
    device = distance.device
    masks = torch.stack([make_mask(batch_size, step_count, distance, ratio) for make_mask in MASK_FACTORIES])
    factory_indices = torch.randint(len(MASK_FACTORIES), (batch_size,), device=device)
    drop_mask = masks[factory_indices, torch.arange(batch_size, device=device)]
    return drop_mask & (torch.rand(batch_size, 1, 1, device=device) < window_fraction)
