"""The process's contact with its console: the signals that stop it, and text for its two streams."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TextIO

from lidaraudit.errors import AuditError, UserCodeError, is_out_of_memory
from lidaraudit.wording import printable, safe_in_log

_RETRY_SECONDS = 0.05


def write(text: str, stream: TextIO | None) -> None:
    """Write and flush. A closed pipe, as after `head`, is no error: the exit status is still the verdict's."""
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


def complain(error: BaseException) -> str:
    """Say on standard error why the job was not done, and return that reason."""
    if isinstance(error, AuditError):
        message = str(error)
    elif is_out_of_memory(error):
        message = "Out of memory. Try fewer --workers, a smaller --memory, or a higher `ulimit -v`."
    else:
        message = f"Internal error, a bug in lidaraudit: {error!r}. Set LIDARAUDIT_DEBUG=1 for the traceback."
    if os.environ.get("LIDARAUDIT_DEBUG"):
        with suppress(OSError):
            traceback.print_exception(error)
    lines = [message]
    if isinstance(error, UserCodeError) and error.trace:
        lines += ["Your code's traceback, most recent call last:", *(f"  {frame}" for frame in error.trace)]
    write(safe_in_log("lidaraudit: " + "".join(f"{printable(line)}\n" for line in lines)), sys.stderr)
    return "\n".join(lines)


@contextmanager
def clean_interrupts() -> Iterator[None]:
    """Make Ctrl-C, SIGTERM and SIGHUP raise KeyboardInterrupt, so that the block cleans up. No library can hide it.

    A signal that the process was told to ignore, as under `nohup` or in a background job, is still ignored.
    """
    if not hasattr(signal, "SIGALRM"):
        yield
        return
    endings, interrupted = _not_ignored(signal.SIGTERM, signal.SIGHUP), False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        if number in endings:  # `timeout` and systemd send a second one, which would stop the cleanup and the report
            for ending in endings:
                signal.signal(ending, lambda *_: None)
        if not any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)  # torch aborts the process when interrupted while it loads

    numbers = (signal.SIGALRM, *_not_ignored(signal.SIGINT), *endings)
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except Exception as error:
        if interrupted:  # OmegaConf fails while it unwinds, which would read as a bad config
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            if signal.getsignal(number) is interrupt:
                signal.signal(number, handler)


def _not_ignored(*numbers: signal.Signals) -> list[signal.Signals]:
    return [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
