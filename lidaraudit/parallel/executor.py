"""Spreads work over processes. `Executor` is both the interface and the form for one machine."""

from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from lidaraudit.errors import UnreadableError
from lidaraudit.parallel.remote import WorkerState
from lidaraudit.parallel.workers import DEFAULT_TIMEOUT, Item, Result, run_tasks


class Executor:
    """Runs tasks on this machine. `Cluster` runs the same tasks on Dask."""

    is_remote: ClassVar[bool] = False

    def __init__(self, workers: int | None = None, device: str = "auto") -> None:
        self.workers = workers
        """Local processes that read files. None means one for each core."""
        self.device = device
        """What remote workers replay on. This machine's own device may differ."""
        self.notes: set[str] = set()
        """Sentences for the report, such as that a worker's CPU took over from its GPU."""

    def map_files(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        path_of: Callable[[Item], Path],
        timeout: Callable[[Item], float] = lambda item: DEFAULT_TIMEOUT,
    ) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
        """Run `function` on items that each read one file, and yield in any order. `run_tasks` has the rules."""
        return run_tasks(function, items, workers=self.workers, timeout=timeout)

    def map_in_order(
        self, here: Callable[[Item], Result], remotely: Callable[[WorkerState, Item], Result], items: Iterator[Item]
    ) -> Generator[tuple[Item, Result], None, None]:
        """Yield each item with its result, in order, for tasks that need some state, such as an engine.

        `here` runs in this process, which has the state. `remotely` does the same on a Dask worker, which builds it.
        """
        return ((item, here(item)) for item in items)
