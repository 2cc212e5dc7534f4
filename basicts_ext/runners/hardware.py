"""Allocator tuning for processes that train or evaluate on a CPU."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, only to fault its pages in again on the next step.

    It affects the whole process, so the library never calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(mmap_threshold, 64 << 20):
            mallopt(mmap_threshold, 32 << 20)  # the maximum up to glibc 2.34
        mallopt(trim_threshold, 1 << 30)
