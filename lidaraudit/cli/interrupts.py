"""Ctrl-C that libraries cannot turn into something else."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY = 0.05  # seconds


@contextmanager
def clean_interrupts() -> Iterator[None]:
    """A process that was told to ignore Ctrl-C, as a background job is, still does."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler or not hasattr(signal, "SIGALRM"):
        yield
        return
    pressed = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal pressed
        pressed = True
        if not any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in walk_stack(frame)):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, _RETRY)  # torch aborts the process when interrupted while it loads

    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGALRM)}
    try:
        yield
    except Exception as error:
        if pressed:  # OmegaConf fails while it unwinds, which would read as a bad config
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
