"""Make Ctrl-C, SIGTERM and SIGHUP raise KeyboardInterrupt, which libraries cannot turn into something else."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY = 0.05  # seconds


@contextmanager
def clean_interrupts() -> Iterator[None]:
    """Let the block clean up when a signal stops it.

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
        if not any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in walk_stack(frame)):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, _RETRY)  # torch aborts the process when interrupted while it loads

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
