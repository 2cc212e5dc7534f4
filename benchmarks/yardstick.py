"""Y, the unit of the speed benchmarks: one forward and backward pass of torch's Transformer layer on this machine."""

import timeit

import torch


def measure_y_seconds() -> float:
    """Call this before `keep_freed_memory`, so that the unit does not depend on our allocator settings."""
    layer = torch.nn.TransformerEncoderLayer(d_model=96, nhead=4, dim_feedforward=384, batch_first=True)
    batch = torch.randn(1360, 24, 96)
    return min(timeit.repeat(lambda: layer(batch).pow(2).mean().backward(), layer.zero_grad, number=1, repeat=7))


if __name__ == "__main__":
    print(f"Y = {measure_y_seconds():.3f} s")
