"""Process-wide memory settings. The CLI applies them; the library must not change its caller's process."""

import gc

_DEFAULT_GC_THRESHOLDS = gc.get_threshold()


def raise_gc_threshold() -> None:
    """Call before importing torch: garbage collection of its million objects takes a quarter of the import time."""
    gc.set_threshold(200_000)


def configure_process_memory() -> None:
    """Make the allocator retain freed memory, and freeze the imported objects. Call after importing the library."""
    from basicts_ext.runners.hardware import keep_freed_memory

    keep_freed_memory()
    gc.freeze()
    gc.set_threshold(*_DEFAULT_GC_THRESHOLDS)
