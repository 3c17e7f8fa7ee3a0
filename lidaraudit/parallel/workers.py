"""Run one task per file in worker processes, so that a file that hangs or kills its reader costs only itself.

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
from typing import IO, Any, TypeVar, cast

from lidaraudit.errors import AuditError, UnreadableError

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_TIMEOUT = 600.0
MAX_DEFAULT_WORKERS = 16  # more than this wait for the disk, and each may hold a gigabyte
_START = "import sys; sys.path[:] = sys.argv[1:]; from lidaraudit.parallel.workers import serve; serve()"
_TUNING = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "RAYON_NUM_THREADS": "4",  # the LAZ decoder's, which keep the cores busy when few files are left
    # glibc would hand each file's arrays back to the kernel, and faulting them in again costs as much as reading them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",  # each decoder thread's own would take 64 MB of a `ulimit -v`
}
_LIMITS = "Check the limits on memory and processes (`ulimit -a`), or use fewer --workers."


def run_tasks(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    timeout: float | Callable[[Item], float] = DEFAULT_TIMEOUT,
) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
    """Yield each item with `function(item)`, in any order. Closing the generator stops the workers.

    `function` is a module-level function or a `partial` of one; it, the items and the results must pickle. A task
    that raises `UnreadableError`, runs out of memory, takes more than `timeout` seconds or kills its worker gives an
    `UnreadableError`. Any other exception is raised here. A task whose worker died is tried once more, as the fault
    may not be its own, so tasks must be safe to repeat.
    """
    if workers is not None and workers < 1:
        raise AuditError(f"The number of workers must be 1 or more, not {workers}.")
    pool = [Worker() for _ in range(workers or min(usable_cores(), MAX_DEFAULT_WORKERS))]
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in pool:
        idle.put(worker)

    def run(item: Item) -> tuple[Item, Result | UnreadableError]:
        worker = idle.get()
        try:
            return item, worker.run(pickle.dumps((function, item)), timeout(item) if callable(timeout) else timeout)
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
            worker.retire()
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            worker.reap()


class Worker:
    """One process, started on first use and again after it dies."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.retired = False
        self.stopped = False  # whether we ended it, rather than it dying
        self.starting = threading.Lock()

    def run(self, task: bytes, seconds: float) -> Any:
        for _ in range(2):
            alarm = threading.Timer(seconds, self.kill)
            alarm.daemon = True
            try:
                requests, replies = self.pipes()
                with _starting_threads():
                    alarm.start()
                pickle.dump(task, requests)
                requests.flush()
                failed, value = pickle.load(replies)
            except (OSError, EOFError, pickle.UnpicklingError):
                if self.stopped:
                    self.reap()
                    return UnreadableError(f"reading it hung, and was stopped after {seconds:,.0f} s")
                status = self.reap()
                continue
            finally:
                alarm.cancel()
            if failed:
                raise value
            return value
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return UnreadableError(f"the process that read it died twice ({ending}): a decoder crash, or too little memory")

    def pipes(self) -> tuple[IO[bytes], IO[bytes]]:
        with self.starting:
            if self.retired:
                raise AuditError("The run was stopped.")
            self.stopped = False
            self.process = self.process or _start()
            return cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)

    def kill(self) -> None:
        self.stopped = True
        if process := self.process:
            process.kill()

    def retire(self) -> None:
        with self.starting:
            self.retired = True
            self.kill()

    def reap(self) -> int:
        """End the process and give its exit status."""
        process, self.process = self.process, None
        if process is None:
            return 0
        process.kill()
        with suppress(OSError), process:
            pass
        return process.wait()


@contextmanager
def _starting_threads() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise AuditError(f"Cannot start a thread. {_LIMITS}") from error


def _start() -> subprocess.Popen[bytes]:
    try:
        # In its own session a worker does not see Ctrl-C, which is the parent's to handle.
        return subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _TUNING,
            start_new_session=True,
        )
    except OSError as error:
        raise AuditError(f"Cannot start a worker process: {error.strerror or error}. {_LIMITS}") from error


def serve() -> None:
    """A worker's life: answer tasks until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    # Decoders print their panics, which would corrupt the replies or the parent's report.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with suppress(EOFError, BrokenPipeError):
        while True:
            replies.write(answer(pickle.load(sys.stdin.buffer)))
            replies.flush()


def answer(task: bytes) -> bytes:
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
        return pickle.dumps((True, AuditError(f"A worker cannot load a library: {cause}. {_LIMITS}")))
    except Exception:
        return pickle.dumps((True, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))


def usable_cores() -> int:
    """The cores that this process may use, which under Slurm or taskset are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
