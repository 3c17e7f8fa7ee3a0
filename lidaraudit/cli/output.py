"""Writes reports, errors and progress to the two streams, whatever is at their other end."""

import os
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from lidaraudit.errors import AuditError, is_out_of_memory
from lidaraudit.progress import Progress
from lidaraudit.report.words import inert, printable
from lidaraudit.results.audit import Audit

if TYPE_CHECKING:
    from lidaraudit.report.text import Terminal

MAX_WIDTH = 120

LOG_SECONDS = 15.0


def write(text: str, stream: TextIO | None) -> None:
    """A reader that has gone, as `head` does, changes nothing: the exit status is still the verdict's."""
    if stream is None:
        return
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError as error:
        # Python flushes again as it exits, and would replace our status with its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise AuditError(f"Cannot write the report: {error.strerror}.") from None


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def terminal() -> "Terminal":
    from lidaraudit.report.text import Terminal

    live = is_terminal(sys.stdout)
    colour = not os.environ.get("NO_COLOR") and (live or os.environ.get("FORCE_COLOR", "") not in ("", "0"))
    return Terminal(colour, min(shutil.get_terminal_size().columns, MAX_WIDTH) if live else None)


def complain(error: BaseException, command: str = "") -> Audit:
    """Say in one line on standard error why the job was not done."""
    if isinstance(error, AuditError):
        message = str(error)
    elif is_out_of_memory(error):
        message = "Out of memory. Try fewer --workers, a smaller --memory, or a higher `ulimit -v`."
    else:
        message = f"Internal error, a bug in lidaraudit: {error!r}. Set LIDARAUDIT_DEBUG=1 for the traceback."
    if os.environ.get("LIDARAUDIT_DEBUG"):
        with suppress(OSError):
            traceback.print_exception(error)
    write(inert(f"lidaraudit: {printable(message)}\n"), sys.stderr)
    return Audit(command, error=message)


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
