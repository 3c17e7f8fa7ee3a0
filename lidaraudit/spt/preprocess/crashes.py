"""Tells the next worker where the last one died of a segmentation fault.

Python's fault handler writes the signal into a log that already names the step. A worker that was killed, for its
memory or its time, leaves no such line, and so is not taken for a crash of SPT.
"""

import faulthandler
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FAULT = "Fatal Python error: Segmentation fault"


def crashed_step(log: Path) -> str | None:
    """The step that was running when a process that wrote `log` had a segmentation fault."""
    with suppress(OSError):
        steps, fault, _ = log.read_text(errors="replace").partition(_FAULT)
        if fault and steps.split():
            return steps.split()[-1]
    return None


@contextmanager
def logging_crashes(log: Path) -> Iterator[Callable[[str], None]]:
    """Gives the function that notes each step. The log is removed unless the process dies."""
    log.parent.mkdir(parents=True, exist_ok=True)
    was_enabled = faulthandler.is_enabled()
    with log.open("w") as file:
        faulthandler.enable(file, all_threads=False)
        try:
            yield lambda step: print(step, file=file, flush=True)
        finally:
            faulthandler.enable(2) if was_enabled else faulthandler.disable()
            log.unlink(missing_ok=True)
