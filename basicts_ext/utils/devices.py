"""Selection of the device and the precision, and the hardware description that results record."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch


def choose_device(name: str = "auto") -> torch.device:
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def get_inference_dtype(precision: str) -> torch.dtype:
    """`auto` is float32: in bfloat16 a forecast changes in its third digit with its batch and its machine."""
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def get_training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware supports it natively: it is far faster there, and far slower elsewhere."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def fork_rng(device: torch.device) -> AbstractContextManager:
    """Restores torch's random generators afterwards."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def get_peak_memory_mb() -> float | None:
    """Return the peak resident memory of this process."""
    if sys.platform == "win32":
        return None
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), 1)


def describe_hardware(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else torch.cpu.get_capabilities().get("cpu_name", "CPU"),
        "threads": torch.get_num_threads(),
        "precision": str(dtype).removeprefix("torch."),
    }
