"""Ctrl-C that waits for an import to end: torch aborts the process when it is interrupted while loading."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY = 0.05  # seconds


def _interrupt(number: int, frame: FrameType | None) -> None:
    if not any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in walk_stack(frame)):
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_REAL, _RETRY)


@contextmanager
def sparing_imports() -> Iterator[None]:
    """A process that was told to ignore Ctrl-C, as a background job is, still does."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler or not hasattr(signal, "SIGALRM"):
        yield
        return
    before = {number: signal.signal(number, _interrupt) for number in (signal.SIGINT, signal.SIGALRM)}
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
