"""Tasks that each read one file, on a cluster when there is one."""

import os
import pickle
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lidaraudit.cluster.remote import Kept
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.workers import DEFAULT_TIMEOUT, Item, Result, Worker, run_tasks

if TYPE_CHECKING:
    from lidaraudit.cluster.connection import Cluster

_PER_THREAD = 3  # tasks in flight, so that a worker has its next file while a result travels
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)


@dataclass(frozen=True)
class View:
    """A file as one machine sees it. Inode numbers are left out, as they differ between mounts."""

    size: int = 0
    modified: int = 0
    obstacle: str = ""

    @staticmethod
    def of(path: Path) -> "View":
        try:
            # Opening it makes a network file system look again, and tries the permissions. A pipe must not block.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as file:
                status = os.fstat(file.fileno())
        except OSError as error:
            return View(obstacle=error.strerror or repr(error))
        return View(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Unseen:
    """A worker's answer when its file is not the one that the client sees."""

    cause: str
    worker: str = ""


def run_file_tasks(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    path_of: Callable[[Item], Path],
    cluster: "Cluster | None",
    *,
    workers: int | None = None,
    timeout: Callable[[Item], float] = lambda item: DEFAULT_TIMEOUT,
) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
    """As `run_tasks`. Only this machine calls a file unreadable: on another, the fault may be that machine's."""
    if cluster:
        items = yield from _on_cluster(function, items, path_of, cluster, timeout)
    yield from run_tasks(function, items, workers=workers, timeout=timeout)


def _on_cluster(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    path_of: Callable[[Item], Path],
    cluster: "Cluster",
    timeout: Callable[[Item], float],
) -> Generator[tuple[Item, Result], None, list[Item]]:
    """Yields what the workers could read, and returns the other items."""
    waiting = iter(items)
    unread: list[Item] = []
    running: dict[Future[bytes], tuple[Item, View]] = {}
    try:
        while True:
            for item in islice(waiting, max(_PER_THREAD * cluster.threads - len(running), 0)):
                path = path_of(item)
                view, folder = View.of(path), None if path.is_absolute() else Path.cwd()
                errand = pickle.dumps((_read_if_same, (function, item, folder, path, view)))
                running[cluster.submit(_read_apart, errand, timeout(item))] = item, view
            if not running:
                return unread
            for future in cluster.wait(running):
                (item, view), result = running.pop(future), cluster.result(future)
                if isinstance(result, Unseen) and not view.obstacle and View.of(path_of(item)) == view:
                    raise AuditError(
                        f"The Dask worker {result.worker} cannot read {path_of(item).absolute()}: {result.cause}. "
                        "Every worker needs the data at the same path as the client."
                    )
                if result is None or isinstance(result, Unseen | UnreadableError):
                    unread.append(item)
                else:
                    yield item, result
    finally:
        for future in running:
            future.cancel()


def _read_apart(kept: Kept, errand: bytes, seconds: float) -> Any:
    """On a Dask worker, which a file that hangs or kills its reader must not take with it."""
    from distributed import get_worker

    result = kept.readers.setdefault(threading.get_ident(), Worker()).run(errand, seconds)
    return Unseen(result.cause, get_worker().address) if isinstance(result, Unseen) else result


def _read_if_same(errand: tuple[Callable[[Any], Any], Any, Path | None, Path, View]) -> Any:
    """In the reader's own process, which is free to move to the client's working folder."""
    function, item, folder, path, expected = errand
    try:
        if folder:
            os.chdir(folder)
    except OSError as error:
        return Unseen(f"{folder}: {error.strerror}")
    view = View.of(path)
    if view.obstacle or view != expected:
        return Unseen(view.obstacle or "the file that it finds there has another size or date")
    return function(item)
