"""Runs tasks on a Dask cluster. Whatever goes wrong with the cluster ends as one line, never as a hang.

Dask is imported only once a scheduler is named.
"""

from __future__ import annotations

import asyncio
import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.parallel import remote
from lidaraudit.parallel.executor import Executor
from lidaraudit.parallel.remote import FileView, Unseen, WorkerState
from lidaraudit.parallel.workers import DEFAULT_TIMEOUT, Item, Result

_LOOK_EVERY = 1.0  # seconds between counts of the workers
_REPLACEMENT = 10  # times as long as for the first worker: a queue is slow to replace those that it ended
_FAREWELL = 3.0  # seconds, so that a frozen worker cannot hold the report back

_PER_THREAD = 3  # tasks in flight, so that a worker has its next file while a result travels

_PER_WORKER = 4  # tasks in flight, so that the others go on while the oldest is waited for


@contextmanager
def connect(address: str, workers: int | None = None, device: str = "auto") -> Iterator[Cluster]:
    if not isinstance(address, str) or not address.strip():
        raise AuditError(f"The scheduler is {address!r}; it must be an address, such as tcp://10.0.0.1:8786.")
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise AuditError("--scheduler needs Dask Distributed. Install lidaraudit with its extra [cluster].") from None
    patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    try:
        client = Client(address.strip(), timeout=patience, set_as_default=False, name="lidaraudit")
    except Exception as error:
        raise AuditError(f"Cannot reach a Dask scheduler at {address}: {_line(error)}.") from error
    cluster = Cluster(client, address, patience, workers, device)
    try:
        cluster.check()
        yield cluster
    finally:
        cluster.close()


class Cluster(Executor):
    """Runs tasks on the workers of one Dask scheduler."""

    is_remote = True

    def __init__(self, client: Any, address: str, patience: float, workers: int | None, device: str) -> None:
        super().__init__(workers, device)
        self._client, self._address, self._patience = client, address, patience
        self._run = uuid.uuid4().hex
        self._threads: dict[str, int] = {}  # of each worker that is taking tasks
        self._looked = self._last_staffed = time.monotonic()

    def map_files(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        path_of: Callable[[Item], Path],
        timeout: Callable[[Item], float] = lambda item: DEFAULT_TIMEOUT,
    ) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
        """Only this machine calls a file unreadable: on another, the fault may be that machine's."""
        unread = yield from self._map_remotely(function, items, path_of, timeout)
        yield from super().map_files(function, unread, path_of, timeout)

    def _map_remotely(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        path_of: Callable[[Item], Path],
        timeout: Callable[[Item], float],
    ) -> Generator[tuple[Item, Result], None, list[Item]]:
        """Yields what the workers could read, and returns the other items."""
        waiting = iter(items)
        unread: list[Item] = []
        running: dict[Future[bytes], tuple[Item, FileView]] = {}
        try:
            while True:
                for item in islice(waiting, max(_PER_THREAD * max(sum(self._threads.values()), 1) - len(running), 0)):
                    path = path_of(item)
                    view, folder = FileView.of(path), None if path.is_absolute() else Path.cwd()
                    errand = pickle.dumps((remote.read_if_same, (function, item, folder, path, view)))
                    running[self.submit(remote.read_apart, errand, timeout(item))] = item, view
                if not running:
                    return unread
                for future in self.wait(running):
                    (item, view), result = running.pop(future), self.result(future)
                    if isinstance(result, Unseen) and not view.obstacle and FileView.of(path_of(item)) == view:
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

    def map_in_order(
        self, here: Callable[[Item], Result], remotely: Callable[[WorkerState, Item], Result], items: Iterator[Item]
    ) -> Generator[tuple[Item, Result], None, None]:
        """A task that Dask gives up runs here. Closing the generator withdraws the tasks in flight."""
        running: deque[tuple[Item, Future[bytes]]] = deque()
        try:
            while True:
                wanted = max(_PER_WORKER * max(len(self._threads), 1) - len(running), 0)
                running.extend((item, self.submit(remotely, item)) for item in islice(items, wanted))
                if not running:
                    return
                result = self.result(running[0][1])
                item, _ = running.popleft()
                yield item, here(item) if result is None else result
        finally:
            for _, future in running:
                future.cancel()

    def check(self) -> None:
        """Before any work: there is a worker, and every machine has our code."""
        ours = remote.build()
        with self._talking():
            theirs = self._client.run_on_scheduler(remote.build)
        remote.require_same(f"The Dask scheduler at {self._address}", theirs, ours)
        while not self._count_workers(self._patience):
            time.sleep(_LOOK_EVERY / 10)
        builds = {}
        with self._talking(), suppress(asyncio.TimeoutError):  # a worker that is slow to say is checked by its tasks
            builds = self._client.run(remote.build, on_error="return", callback_timeout=self._patience)
        for worker, theirs in sorted(builds.items()):
            if isinstance(theirs, ImportError):
                raise AuditError(f"The Dask worker {worker} cannot import lidaraudit: {_line(theirs)}.")
            if isinstance(theirs, str):  # any other failure is a worker on its way out
                remote.require_same(f"The Dask worker {worker}", theirs, ours)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[bytes]:
        """Run `function(state, *arguments)` on a worker. Cancelling the future withdraws the task."""
        task = pickle.dumps((function, arguments))
        with self._talking():
            key = f"lidaraudit-{uuid.uuid4().hex}"
            future = self._client.submit(remote.call, remote.build(), self._run, task, key=key)
            return asyncio.run_coroutine_threadsafe(_fetch(future), self._client.loop.asyncio_loop)

    def wait(self, futures: Collection[Future[bytes]]) -> set[Future[bytes]]:
        """Those that are done, once any is."""
        self._last_staffed = time.monotonic()
        while True:
            done = wait(futures, _LOOK_EVERY, FIRST_COMPLETED).done
            if time.monotonic() - self._looked >= _LOOK_EVERY:
                self._count_workers(self._patience * _REPLACEMENT)
            if done:
                return done

    def result(self, future: Future[bytes]) -> Any:
        """None when Dask gave the task up, as it does once several workers have died with it."""
        from distributed import KilledWorker

        self.wait([future])
        try:
            return pickle.loads(future.result())
        except KilledWorker:
            return None
        except (CancelledError, OSError, ImportError) as error:
            raise self._failure(error) from error

    def close(self) -> None:
        with suppress(Exception, KeyboardInterrupt):
            if self._client.status == "running":
                self._client.run(remote.end, self._run, on_error="ignore", callback_timeout=_FAREWELL)
        log = logging.getLogger("distributed.client")
        disabled, log.disabled = log.disabled, True  # closing a lost connection logs a traceback
        with suppress(Exception, KeyboardInterrupt):
            self._client.close(timeout=_FAREWELL)
        log.disabled = disabled

    def _count_workers(self, patience: float) -> int:
        with self._talking():
            if self._client.status != "running":
                raise ConnectionError("the connection was lost")
            self._threads = self._client.sync(self._client.scheduler.ncores_running, callback_timeout=patience)
        self._looked = time.monotonic()
        if self._threads:
            self._last_staffed = self._looked
        elif self._looked - self._last_staffed > patience:
            raise AuditError(
                f"The Dask scheduler at {self._address} has had no worker for {patience:g} s, or only ones that "
                "are paused at their memory limit. Start one with `dask worker`."
            )
        return len(self._threads)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Dask's exceptions have no common base."""
        try:
            yield
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: BaseException) -> AuditError:
        advice = " The scheduler and every worker need lidaraudit installed." if isinstance(error, ImportError) else ""
        return AuditError(f"The Dask cluster at {self._address} failed: {_line(error)}.{advice}")


async def _fetch(future: Any) -> bytes:
    """Results come home as they are made, so that a worker's death loses only the tasks that it is running."""
    try:
        return await future
    finally:
        future.release()


def _line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
