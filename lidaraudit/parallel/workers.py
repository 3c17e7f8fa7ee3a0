"""Runs one task per file in worker processes, so that a file that hangs or crashes its reader does not end the run.

Workers are fresh interpreters. A fork is unsafe once torch or a decoder has started threads, and multiprocessing's
spawn runs the user's script again.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, TypeVar

from lidaraudit.errors import AuditError, UnreadableError

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_TIMEOUT = 600.0
MAX_DEFAULT_WORKERS = 16  # more than this wait for the disk, and each may hold a gigabyte
_START = "import sys; sys.path[:] = sys.argv[1:]; from lidaraudit.parallel.workers import serve; serve()"
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "RAYON_NUM_THREADS": "4",  # for the LAZ decoder, to keep the cores busy when few files are left
    # glibc would hand each file's arrays back to the kernel, and faulting them in again costs as much as reading them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",  # an arena for each decoder thread would take 64 MB of a `ulimit -v`
}
_LIMITS_ADVICE = "Check the limits on memory and processes (`ulimit -a`), or use fewer --workers."


class WorkerProcess:
    """One process that runs tasks. It is started on first use, and again after it dies."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False  # it must not be started again
        self._killed = False  # we ended it, so it did not crash
        self._starting = threading.Lock()

    def run(self, task: bytes, seconds: float) -> Any:
        """Run a pickled pair of a function and its item, by the rules of `run_tasks`."""
        for _ in range(2):
            alarm = threading.Timer(seconds, self._kill)
            alarm.daemon = True
            try:
                process = self._started()
                assert process.stdin and process.stdout
                with _starting_threads():
                    alarm.start()
                pickle.dump(task, process.stdin)
                process.stdin.flush()
                failed, value = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                hung, status = self._killed, self.reap()
                if hung:
                    return UnreadableError(f"reading it hung, and was stopped after {seconds:,.0f} s")
                continue
            finally:
                alarm.cancel()
            if failed:
                raise value
            return value
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return UnreadableError(f"the process that read it died twice ({ending}): a decoder crash, or too little memory")

    def stop(self) -> None:
        """Kill the process for good. Any thread may call this."""
        with self._starting:
            self._stopped = True
            self._kill()

    def reap(self) -> int:
        """End the process, close its pipes, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        with suppress(OSError), process:
            pass
        return process.wait()

    def _started(self) -> "subprocess.Popen[bytes]":
        with self._starting:
            if self._stopped:
                raise AuditError("The run was stopped.")
            self._killed = False
            self._process = self._process or _start()
            return self._process

    def _kill(self) -> None:
        self._killed = True
        if process := self._process:
            process.kill()


def run_tasks(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    timeout: Callable[[Item], float] = lambda item: DEFAULT_TIMEOUT,
) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
    """Yield each item with `function(item)`, in any order. Closing the generator stops the workers.

    `function` is a module-level function or a `partial` of one; it, the items and the results must pickle. A task
    that raises `UnreadableError`, runs out of memory, takes over `timeout(item)` seconds or kills its worker gives an
    `UnreadableError`. Any other exception is raised here. A task whose worker died is tried once more, as the fault
    may not be its own, so tasks must be safe to repeat.
    """
    if workers is not None and workers < 1:
        raise AuditError(f"The number of workers must be 1 or more, not {workers}.")
    pool = [WorkerProcess() for _ in range(workers or min(usable_cores(), MAX_DEFAULT_WORKERS))]
    idle: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()
    for worker in pool:
        idle.put(worker)

    def run(item: Item) -> tuple[Item, Result | UnreadableError]:
        worker = idle.get()
        try:
            return item, worker.run(pickle.dumps((function, item)), timeout(item))
        finally:
            idle.put(worker)

    def submit(item: Item) -> Future[tuple[Item, Result | UnreadableError]]:
        with _starting_threads():
            return threads.submit(run, item)

    waiting, threads = iter(items), ThreadPoolExecutor(len(pool))
    try:
        running = set(map(submit, islice(waiting, 2 * len(pool))))
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            running |= set(map(submit, islice(waiting, len(done))))
            while done:
                yield done.pop().result()
    finally:
        for worker in pool:
            worker.stop()
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            worker.reap()


def serve() -> None:
    """The main loop of a worker process: answer tasks until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    # Decoders print their panics, which would corrupt the replies or the parent's report.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with suppress(EOFError, BrokenPipeError):
        while True:
            replies.write(answer(pickle.load(sys.stdin.buffer)))
            replies.flush()


def answer(task: bytes) -> bytes:
    """Run a pickled task. The reply holds whether the parent must raise the value, and the value."""
    try:
        function, item = pickle.loads(task)
        return pickle.dumps((False, function(item)))
    except UnreadableError as error:
        return pickle.dumps((False, error))
    except MemoryError:
        return pickle.dumps((False, UnreadableError("there is not enough memory to read it")))
    except AuditError as error:
        return pickle.dumps((True, AuditError(str(error))))
    except ImportError as error:
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2]
        return pickle.dumps((True, AuditError(f"A worker cannot load a library: {cause}. {_LIMITS_ADVICE}")))
    except Exception:
        return pickle.dumps((True, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))


def usable_cores() -> int:
    """The cores that this process may use, which under Slurm or taskset are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _starting_threads() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise AuditError(f"Cannot start a thread. {_LIMITS_ADVICE}") from error


def _start() -> subprocess.Popen[bytes]:
    try:
        # In its own session a worker does not see Ctrl-C, which is the parent's to handle.
        return subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )
    except OSError as error:
        raise AuditError(f"Cannot start a worker process: {error.strerror or error}. {_LIMITS_ADVICE}") from error
