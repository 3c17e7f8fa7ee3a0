"""Progress on standard error: a bar in a terminal, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lidaraudit.cli.output import is_terminal, write
from lidaraudit.progress import Progress

LOG_SECONDS = 15.0


class LogProgress:
    def __init__(self) -> None:
        self._stages: set[str] = set()
        self._shown = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage not in self._stages or now - self._shown >= LOG_SECONDS:
            self._stages.add(stage)
            self._shown = now
            write(f"{stage}: {done:,} of {total:,}\n", sys.stderr)


@contextmanager
def show_progress() -> Iterator[Progress]:
    if not is_terminal(sys.stderr):
        yield LogProgress()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.completed:,} of {task.total:,}"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        tasks: dict[str, progress.TaskID] = {}

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total)
            bar.update(tasks[stage], completed=done, total=total)

        yield advance
