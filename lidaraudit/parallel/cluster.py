"""Runs tasks on a Dask cluster. Any fault of the cluster ends as an error of one line, never as a hang.

This is the client's side, and `remote.py` is the workers'. Dask is imported only once a scheduler is named.
"""

import asyncio
import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.parallel import remote
from lidaraudit.parallel.executor import Executor
from lidaraudit.parallel.remote import FileStatus, WorkerState, WrongFile
from lidaraudit.parallel.workers import DEFAULT_TIMEOUT, Item, Result

_POLL_SECONDS = 1.0  # between counts of the workers
_CLOSE_SECONDS = 3.0  # so that a frozen worker cannot hold the report back
_REPLACEMENT_FACTOR = 10  # on the connection's timeout, since a job queue is slow to replace a worker that it ended
_FILES_PER_THREAD = 3  # in flight, so that a worker has its next file while a result travels
_TASKS_PER_WORKER = 4  # in flight, so that the others go on while the oldest is waited for


class Cluster(Executor):
    """Runs tasks on the workers of one Dask scheduler. `connect` makes one."""

    is_remote = True

    def __init__(self, client: Any, address: str, timeout: float, workers: int | None, device: str) -> None:
        super().__init__(workers, device)
        self._client, self._address, self._timeout = client, address, timeout
        self._run_id = uuid.uuid4().hex
        self._threads: dict[str, int] = {}  # of each worker that is taking tasks
        self._counted_at = self._had_workers_at = time.monotonic()

    def map_files(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        path_of: Callable[[Item], Path],
        timeout: Callable[[Item], float] = lambda item: DEFAULT_TIMEOUT,
    ) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
        """A file that a worker cannot read is tried again on the client, since the fault may be the worker's."""
        waiting = iter(items)
        unread: list[Item] = []
        running: dict[Future[bytes], tuple[Item, FileStatus]] = {}
        try:
            while True:
                room = _FILES_PER_THREAD * max(sum(self._threads.values()), 1) - len(running)
                for item in islice(waiting, max(room, 0)):
                    path = path_of(item)
                    status, folder = FileStatus.of(path), None if path.is_absolute() else Path.cwd()
                    task = pickle.dumps((partial(remote.read_if_same, function, folder, path, status), item))
                    running[self.submit(remote.run_in_subprocess, task, timeout(item))] = item, status
                if not running:
                    break
                for future in self._wait_for_any(running):
                    (item, status), result = running.pop(future), self.result(future)
                    if isinstance(result, WrongFile):
                        _refuse_unshared_file(path_of(item), status, result)
                    if result is None or isinstance(result, WrongFile | UnreadableError):
                        unread.append(item)
                    else:
                        yield item, result
        finally:
            for future in running:
                future.cancel()
        yield from super().map_files(function, unread, path_of, timeout)

    def map_in_order(
        self, here: Callable[[Item], Result], remotely: Callable[[WorkerState, Item], Result], items: Iterator[Item]
    ) -> Generator[tuple[Item, Result], None, None]:
        """A task that Dask gives up runs on the client. Closing the generator cancels the tasks in flight."""
        running: deque[tuple[Item, Future[bytes]]] = deque()
        try:
            while True:
                room = _TASKS_PER_WORKER * max(len(self._threads), 1) - len(running)
                running.extend((item, self.submit(remotely, item)) for item in islice(items, max(room, 0)))
                if not running:
                    return
                result = self.result(running[0][1])
                item, _ = running.popleft()
                yield item, here(item) if result is None else result
        finally:
            for _, future in running:
                future.cancel()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[bytes]:
        """Run `function(state, *arguments)` on a worker. Cancelling the future cancels the task."""
        task = pickle.dumps((function, arguments))
        with self._dask_errors():
            key = f"lidaraudit-{uuid.uuid4().hex}"
            future = self._client.submit(remote.run_task, remote.code_version(), self._run_id, task, key=key)
            return asyncio.run_coroutine_threadsafe(_fetch(future), self._client.loop.asyncio_loop)

    def result(self, future: Future[bytes]) -> Any:
        """Wait for a task's result. None when Dask gave it up, as it does once several workers have died with it."""
        from distributed import KilledWorker

        self._wait_for_any([future])
        try:
            return pickle.loads(future.result())
        except KilledWorker:
            return None
        except (CancelledError, OSError, ImportError) as error:
            raise self._failure(error) from error

    def check(self) -> None:
        """Make sure, before any work, that there is a worker and that every machine has the client's code."""
        ours = remote.code_version()
        with self._dask_errors():
            theirs = self._client.run_on_scheduler(remote.code_version)
        remote.require_same_code(f"The Dask scheduler at {self._address}", theirs, ours)
        while not self._count_workers(self._timeout):
            time.sleep(_POLL_SECONDS / 10)
        versions = {}
        with self._dask_errors(), suppress(asyncio.TimeoutError):  # a slow worker is checked by its tasks instead
            versions = self._client.run(remote.code_version, on_error="return", callback_timeout=self._timeout)
        for worker, theirs in sorted(versions.items()):
            if isinstance(theirs, ImportError):
                raise AuditError(f"The Dask worker {worker} cannot import lidaraudit: {_one_line(theirs)}.")
            if isinstance(theirs, str):  # any other failure comes from a worker that is shutting down
                remote.require_same_code(f"The Dask worker {worker}", theirs, ours)

    def close(self) -> None:
        """Have the workers free what this run holds, and disconnect. Never raises."""
        with suppress(Exception, KeyboardInterrupt):
            if self._client.status == "running":
                self._client.run(remote.end_run, self._run_id, on_error="ignore", callback_timeout=_CLOSE_SECONDS)
        log = logging.getLogger("distributed.client")
        disabled, log.disabled = log.disabled, True  # closing a lost connection logs a traceback
        with suppress(Exception, KeyboardInterrupt):
            self._client.close(timeout=_CLOSE_SECONDS)
        log.disabled = disabled

    def _wait_for_any(self, futures: Collection[Future[bytes]]) -> set[Future[bytes]]:
        """The futures that are done. It counts the workers meanwhile, since Dask would wait for ever without any."""
        self._had_workers_at = time.monotonic()
        while True:
            done = wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done
            if time.monotonic() - self._counted_at >= _POLL_SECONDS:
                self._count_workers(self._timeout * _REPLACEMENT_FACTOR)
            if done:
                return done

    def _count_workers(self, timeout: float) -> int:
        """Raises once there has been no worker for `timeout` seconds."""
        with self._dask_errors():
            if self._client.status != "running":
                raise ConnectionError("the connection was lost")
            self._threads = self._client.sync(self._client.scheduler.ncores_running, callback_timeout=timeout)
        self._counted_at = time.monotonic()
        if self._threads:
            self._had_workers_at = self._counted_at
        elif self._counted_at - self._had_workers_at > timeout:
            raise AuditError(
                f"The Dask scheduler at {self._address} has had no worker for {timeout:g} s, or only ones that "
                "are paused at their memory limit. Start one with `dask worker`."
            )
        return len(self._threads)

    @contextmanager
    def _dask_errors(self) -> Iterator[None]:
        """Turn any exception into an `AuditError`, since Dask's have no common base."""
        try:
            yield
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: BaseException) -> AuditError:
        advice = " The scheduler and every worker need lidaraudit installed." if isinstance(error, ImportError) else ""
        return AuditError(f"The Dask cluster at {self._address} failed: {_one_line(error)}.{advice}")


@contextmanager
def connect(address: str, workers: int | None = None, device: str = "auto") -> Iterator[Cluster]:
    """The cluster of the scheduler at `address`, checked and ready for tasks."""
    if not isinstance(address, str) or not address.strip():
        raise AuditError(f"The scheduler is {address!r}; it must be an address, such as tcp://10.0.0.1:8786.")
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise AuditError("--scheduler needs Dask Distributed. Install lidaraudit with its extra [cluster].") from None
    timeout = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    try:
        client = Client(address.strip(), timeout=timeout, set_as_default=False, name="lidaraudit")
    except Exception as error:
        raise AuditError(f"Cannot reach a Dask scheduler at {address}: {_one_line(error)}.") from error
    with closing(Cluster(client, address, timeout, workers, device)) as cluster:
        cluster.check()
        yield cluster


def _refuse_unshared_file(path: Path, sent: FileStatus, answer: WrongFile) -> None:
    """If the client can read the file and it has not changed since, then the worker does not share its disk."""
    if not sent.error and FileStatus.of(path) == sent:
        raise AuditError(
            f"The Dask worker {answer.worker} cannot read {path.absolute()}: {answer.cause}. "
            "Every worker needs the data at the same path as the client."
        )


async def _fetch(future: Any) -> bytes:
    """Fetch a result as soon as it is made, so that a worker's death loses only the tasks that it is running."""
    try:
        return await future
    finally:
        future.release()


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
