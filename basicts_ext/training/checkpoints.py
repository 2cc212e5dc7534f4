"""Checkpoints: written atomically, verified by digest, and kept in pairs so that one survives damage."""

import hashlib
import io
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from basicts_ext.errors import check_version
from basicts_ext.utils.io import write_atomically
from basicts_ext.utils.progress import ProgressReporter

FORMAT_VERSION = 1
_DIGEST_BYTES = 32


class CheckpointStore:
    """The latest two states in a directory, each a SHA-256 digest and then a `torch.save` file."""

    def __init__(self, directory: Path, reporter: ProgressReporter) -> None:
        self.directory, self.reporter = directory, reporter

    def _list_paths(self) -> list[Path]:
        return sorted(self.directory.glob("*.state"), reverse=True)

    def save(self, state: dict[str, Any], step: int) -> None:
        torch.save({"format_version": FORMAT_VERSION, **state}, buffer := io.BytesIO())
        content = buffer.getvalue()
        write_atomically(self.directory / f"{step:012d}.state", hashlib.sha256(content).digest() + content)
        for path in self._list_paths()[2:]:
            path.unlink()

    def load_latest(self) -> dict[str, Any] | None:
        """Load the newest intact checkpoint. Only tensors and plain values are unpickled, so no code runs."""
        paths = self._list_paths()
        for path in paths:
            content = path.read_bytes()
            digest, content = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            try:
                if hashlib.sha256(content).digest() != digest:
                    raise pickle.UnpicklingError
                state = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            except pickle.UnpicklingError:
                remedy = "Training starts again" if path == paths[-1] else "Falling back to the one before"
                self.reporter.log(f"The checkpoint {path} is damaged. {remedy}.")
                path.replace(path.with_suffix(".damaged"))
                continue
            check_version(path, state["format_version"], FORMAT_VERSION)
            return state
        return None


@contextmanager
def defer_signals(enabled: bool) -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM in the yielded list instead of exiting. A second SIGINT interrupts immediately."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    can_handle = enabled and threading.current_thread() is threading.main_thread()
    old_handlers = {
        number: signal.signal(number, record_signal) for number in (signal.SIGINT, signal.SIGTERM) if can_handle
    }
    try:
        yield received
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
    if received:  # the signal arrived after the loop's last check
        signal.raise_signal(received[0])
