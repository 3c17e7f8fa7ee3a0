"""What a Dask worker does with any task of ours. The scheduler imports this too, so it stays light."""

import pickle
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from lidaraudit import __version__
from lidaraudit.errors import AuditError
from lidaraudit.storage import source_checksum
from lidaraudit.workers import Worker

if TYPE_CHECKING:
    from lidaraudit.replay.engine import Engine

_ABANDONED_AFTER = 3600  # seconds without a task; a client that was killed never says that its run is over


@dataclass
class Kept:
    """What one run keeps on a worker between its tasks."""

    readers: dict[int, Worker] = field(default_factory=dict)
    """By thread."""
    engines: dict[tuple[Path, str], "Engine"] = field(default_factory=dict)
    """By the skeletons' folder and the split."""
    gpu_fault: str = ""
    """Why the rest of the run is on this worker's CPU."""
    used: float = field(default_factory=time.monotonic)


_RUNS: dict[str, Kept] = {}
_ENDED: set[str] = set()  # a task that was withdrawn may still begin, and must leave nothing behind


@cache
def build() -> str:
    """Tasks are pickled, and results must agree, so every machine needs this to be the same."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"lidaraudit {__version__} (source {source_checksum('.')[:8]}) on Python {python}"


def require_same(who: str, theirs: str, clients: str) -> None:
    if theirs != clients:
        raise AuditError(f"{who} has {theirs}, but the client has {clients}. Install the same, and restart it.")


def call(clients_build: str, run: str, task: bytes) -> bytes:
    """The task and its result travel as bytes, so that Dask neither looks into them nor opens them too early."""
    from distributed import get_worker

    name = f"The Dask worker {get_worker().address}"
    require_same(name, build(), clients_build)  # it may have joined after the run began
    if run in _ENDED:
        return b""
    kept = _RUNS.setdefault(run, Kept())
    kept.used = time.monotonic()
    for other, theirs in list(_RUNS.items()):
        if kept.used - theirs.used > _ABANDONED_AFTER:
            _release(other)
    function, arguments = pickle.loads(task)
    try:
        return pickle.dumps(function(kept, *arguments))
    except AuditError as error:
        raise AuditError(f"{name}: {error}") from None


def end(run: str) -> None:
    _ENDED.add(run)
    _release(run)


def _release(run: str) -> None:
    """End the run's readers, even in the middle of a file, and give back its memory."""
    kept = _RUNS.pop(run, Kept())
    for reader in list(kept.readers.values()):
        reader.retire()
        reader.reap()
    if kept.engines:
        import torch

        kept.engines.clear()
        with suppress(RuntimeError):  # a GPU that has failed, which its own run has reported
            torch.cuda.empty_cache()
