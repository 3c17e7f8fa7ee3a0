"""The code that runs on a Dask worker around each of our tasks. The scheduler imports it too, so it stays light."""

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
from lidaraudit.parallel.workers import WorkerProcess
from lidaraudit.storage import source_checksum

_ABANDONED_AFTER = 3600  # seconds without a task; a client that was killed never says that its run is over
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)
_RUNS: dict[str, "WorkerState"] = {}
_ENDED: set[str] = set()  # a task that was cancelled may still begin, and must leave nothing behind


@dataclass
class WorkerState:
    """What one run keeps on a Dask worker between its tasks."""

    readers: dict[int, WorkerProcess] = field(default_factory=dict)
    """The process that reads files, for each thread."""
    engines: dict[tuple[Path, str], Any] = field(default_factory=dict)
    """By the skeletons' folder and the split."""
    gpu_fault: str = ""
    """Why the rest of the run is on this worker's CPU."""
    used_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class FileStatus:
    """Tells whether two machines see the same file. Inode numbers are left out, as they differ between mounts."""

    size: int = 0
    modified: int = 0
    error: str = ""

    @staticmethod
    def of(path: Path) -> "FileStatus":
        try:
            # Opening it makes a network file system look again, and tries the permissions. A pipe must not block.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as file:
                status = os.fstat(file.fileno())
        except OSError as error:
            return FileStatus(error=error.strerror or repr(error))
        return FileStatus(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class WrongFile:
    """A worker's answer when it does not see the file that the client sees."""

    cause: str
    worker: str = ""


@cache
def code_version() -> str:
    """Every machine must have the same, since tasks are pickled and results must agree."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"lidaraudit {__version__} (source {source_checksum('.')[:8]}) on Python {python}"


def require_same_code(machine: str, theirs: str, clients: str) -> None:
    if theirs != clients:
        raise AuditError(f"{machine} has {theirs}, but the client has {clients}. Install the same, and restart it.")


def run_task(clients_version: str, run_id: str, task: bytes) -> bytes:
    """Run one task with its run's state. Both it and its result are bytes, so that Dask never unpickles them."""
    from distributed import get_worker

    name = f"The Dask worker {get_worker().address}"
    require_same_code(name, code_version(), clients_version)  # it may have joined after the run began
    if run_id in _ENDED:
        return b""
    state = _RUNS.setdefault(run_id, WorkerState())
    state.used_at = time.monotonic()
    for other_id, other in list(_RUNS.items()):
        if state.used_at - other.used_at > _ABANDONED_AFTER:
            _release(other_id)
    function, arguments = pickle.loads(task)
    try:
        return pickle.dumps(function(state, *arguments))
    except AuditError as error:
        raise AuditError(f"{name}: {error}") from None


def run_in_subprocess(state: WorkerState, task: bytes, seconds: float) -> Any:
    """Run a file's task in a process of its own, so that a file that hangs or crashes it spares the Dask worker."""
    from distributed import get_worker

    result = state.readers.setdefault(threading.get_ident(), WorkerProcess()).run(task, seconds)
    return WrongFile(result.cause, get_worker().address) if isinstance(result, WrongFile) else result


def read_if_same(function: Callable, folder: Path | None, path: Path, expected: FileStatus, item: Any) -> Any:
    """Run `function(item)` if `path` is the client's file. A relative path needs the client's working `folder`."""
    try:
        if folder:
            os.chdir(folder)  # safe, since this process runs one task at a time
    except OSError as error:
        return WrongFile(f"{folder}: {error.strerror}")
    status = FileStatus.of(path)
    if status.error or status != expected:
        return WrongFile(status.error or "the file that it finds there has another size or date")
    return function(item)


def end_run(run_id: str) -> None:
    _ENDED.add(run_id)
    _release(run_id)


def _release(run_id: str) -> None:
    """End the run's readers, even in the middle of a file, and give back its memory."""
    state = _RUNS.pop(run_id, WorkerState())
    for reader in list(state.readers.values()):
        reader.stop()
        reader.reap()
    if state.engines:
        import torch

        state.engines.clear()
        with suppress(RuntimeError):  # a GPU that has failed, which its own run has reported
            torch.cuda.empty_cache()
