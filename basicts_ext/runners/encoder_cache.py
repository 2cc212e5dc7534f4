"""A file-backed cache of a frozen encoder's states."""

from collections.abc import Callable
from typing import IO

import torch
from torch import Tensor

MAX_CACHE_BYTES = 10 * 10**9
_MAX_BLOCK_SIZE = 32


class EncoderStateCache:
    """The states are in a file, so they count against the disk, and the page cache holds them if memory allows.

    They are computed on first use, in fixed blocks of consecutive origins: their rounding depends on the batch, and a
    resumed run must get the same values.
    """

    def __init__(
        self,
        file: IO[bytes],
        state_shape: tuple[int, int],
        dtype: torch.dtype,
        encode: Callable[[Tensor], Tensor],
        max_series_count: int,
    ) -> None:
        """`encode` maps origins to states (batch, *state_shape), where `state_shape` is (node, width)."""
        self.file, self.state_shape, self.dtype, self.encode = file, state_shape, dtype, encode
        # A block larger than one efficient encoder call would compute states that a short run never reads.
        self.block_size = min(_MAX_BLOCK_SIZE, max(1, max_series_count // state_shape[0]))
        self.offsets: dict[int, int] = {}

    def get_states(self, origins: Tensor) -> Tensor:
        """Return (batch, node, width)."""
        states = torch.empty(len(origins), *self.state_shape, dtype=self.dtype)
        for origin, buffer in zip(origins.tolist(), states.view(torch.uint8).numpy(), strict=True):
            block, row = divmod(origin, self.block_size)
            if block not in self.offsets:
                block_states = self.encode(block * self.block_size + torch.arange(self.block_size)).to(self.dtype)
                self.offsets[block] = self.file.seek(0, 2)
                self.file.write(block_states.view(torch.uint8).numpy().data)
            self.file.seek(self.offsets[block] + row * buffer.nbytes)
            self.file.readinto(buffer.data)  # type: ignore[attr-defined]
        return states
