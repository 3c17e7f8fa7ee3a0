"""What a Dask worker does with any task of ours. The scheduler imports this too, so it stays light."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from lidaraudit import __version__
from lidaraudit.errors import AuditError
from lidaraudit.parallel.workers import Worker
from lidaraudit.storage import source_checksum

_ABANDONED_AFTER = 3600  # seconds without a task; a client that was killed never says that its run is over


_NO_WAIT = getattr(os, "O_NONBLOCK", 0)


@dataclass(frozen=True)
class FileView:
    """A file as one machine sees it. Inode numbers are left out, as they differ between mounts."""

    size: int = 0
    modified: int = 0
    obstacle: str = ""

    @staticmethod
    def of(path: Path) -> "FileView":
        try:
            # Opening it makes a network file system look again, and tries the permissions. A pipe must not block.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as file:
                status = os.fstat(file.fileno())
        except OSError as error:
            return FileView(obstacle=error.strerror or repr(error))
        return FileView(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Unseen:
    """A worker's answer when its file is not the one that the client sees."""

    cause: str
    worker: str = ""


@dataclass
class WorkerState:
    """What one run keeps on a worker between its tasks."""

    readers: dict[int, Worker] = field(default_factory=dict)
    """By thread."""
    engines: dict[tuple[Path, str], Any] = field(default_factory=dict)
    """By the skeletons' folder and the split."""
    gpu_fault: str = ""
    """Why the rest of the run is on this worker's CPU."""
    used: float = field(default_factory=time.monotonic)


_RUNS: dict[str, WorkerState] = {}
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
    state = _RUNS.setdefault(run, WorkerState())
    state.used = time.monotonic()
    for other, theirs in list(_RUNS.items()):
        if state.used - theirs.used > _ABANDONED_AFTER:
            _release(other)
    function, arguments = pickle.loads(task)
    try:
        return pickle.dumps(function(state, *arguments))
    except AuditError as error:
        raise AuditError(f"{name}: {error}") from None


def end(run: str) -> None:
    _ENDED.add(run)
    _release(run)


def _release(run: str) -> None:
    """End the run's readers, even in the middle of a file, and give back its memory."""
    state = _RUNS.pop(run, WorkerState())
    for reader in list(state.readers.values()):
        reader.retire()
        reader.reap()
    if state.engines:
        import torch

        state.engines.clear()
        with suppress(RuntimeError):  # a GPU that has failed, which its own run has reported
            torch.cuda.empty_cache()


def read_apart(state: WorkerState, errand: bytes, seconds: float) -> Any:
    """On a Dask worker, which a file that hangs or kills its reader must not take with it."""
    from distributed import get_worker

    result = state.readers.setdefault(threading.get_ident(), Worker()).run(errand, seconds)
    return Unseen(result.cause, get_worker().address) if isinstance(result, Unseen) else result


def read_if_same(errand: tuple[Callable[[Any], Any], Any, Path | None, Path, FileView]) -> Any:
    """In the reader's own process, which is free to move to the client's working folder."""
    function, item, folder, path, expected = errand
    try:
        if folder:
            os.chdir(folder)
    except OSError as error:
        return Unseen(f"{folder}: {error.strerror}")
    view = FileView.of(path)
    if view.obstacle or view != expected:
        return Unseen(view.obstacle or "the file that it finds there has another size or date")
    return function(item)
