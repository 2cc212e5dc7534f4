"""Progress on standard error: bars on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 30


class ProgressReporter:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)

    def log(self, text: str) -> None:
        self.console.print(text)

    @contextmanager
    def track_progress(self, name: str) -> Iterator[Callable[[float], None]]:
        """Yield a function that takes the completed fraction."""
        if not self.console.is_terminal or self.console.quiet:
            yield self._make_line_logger(name)
            return
        columns = TextColumn(name), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, console=self.console, transient=True, refresh_per_second=2) as progress:
            task = progress.add_task(name, total=1)
            yield lambda fraction: progress.update(task, completed=fraction)

    def _make_line_logger(self, name: str) -> Callable[[float], None]:
        start_time = last_log_time = time.perf_counter()

        def update(fraction: float) -> None:
            nonlocal last_log_time
            now = time.perf_counter()
            if now - last_log_time > _SECONDS_BETWEEN_LINES and 0 < fraction < 1:
                last_log_time = now
                self.log(
                    f"{name}: {fraction:.0%}, {timedelta(seconds=round((now - start_time) * (1 / fraction - 1)))} left"
                )

        return update
