"""Partitions many tiles in worker processes, within a memory budget, and reuses what earlier runs made."""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from lidaraudit.errors import AuditError, UnreadableError, blaming_the_file
from lidaraudit.formats.tiles import open_tile
from lidaraudit.parallel.executor import Executor
from lidaraudit.parallel.workers import MAX_DEFAULT_WORKERS, Item, Result, usable_cores
from lidaraudit.progress import Progress, quiet
from lidaraudit.results.partition import TilePartition
from lidaraudit.spt.preprocess.cache import PartitionCache
from lidaraudit.spt.preprocess.crashes import crashed_step
from lidaraudit.spt.preprocess.memory import BYTES_PER_POINT, PEAK_BYTES_PER_POINT, WORKER_BYTES, partition_bytes
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.task import PartitionOrder, TileTask
from lidaraudit.storage import Stamp, cache_folder, stamp

STAGE = "Partitioning"
POINTS_PER_SECOND = 30_000  # on one core, with the DALES settings
READ_PER_SECOND = 2_000_000  # points of a LAZ file
_PATIENCE, _SLOWEST = 300.0, 50  # seconds for any tile, and the factor on its estimate
_SHARE_OF_FREE_MEMORY = 0.8


@dataclass(frozen=True)
class _SizedTask:
    """A task that the cache cannot answer."""

    task: TileTask
    stamp: Stamp
    points: int
    """To partition."""
    seconds: float
    memory: int
    reading: int
    """The bytes that it takes only to read and cut the tile."""
    logs: Path = Path()


class PartitionRunner:
    """Runs one recipe on tiles.

    `clouds` keeps each hierarchy as an HDF5 file, and `remedies` searches for them after each failure. `memory` is
    the budget in bytes that the local workers share, or that of each task on Dask. `folder` holds the cache: give a
    temporary one to reuse and keep nothing.
    """

    def __init__(
        self,
        recipe: Recipe,
        executor: Executor,
        *,
        clouds: bool = False,
        remedies: bool = False,
        memory: int | None = None,
        folder: Path | None = None,
    ) -> None:
        cache = PartitionCache.of(recipe, folder or cache_folder() / "partitions")
        self._order, self._executor = PartitionOrder(recipe, cache, clouds, remedies), executor
        self._workers = executor.workers or min(usable_cores(), MAX_DEFAULT_WORKERS)
        self._memory = memory or int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY)
        self._remote_memory = memory

    def cached(self, task: TileTask) -> TilePartition | None:
        """The result, if every part is in the cache and the file is as it was then. It reads no tile."""
        content = self._order.cache.known_content(task.path, stamp(task.path))
        found = [self._order.cached(task, content, part) if content else None for part in self._order.parts(task)]
        return TilePartition(task.path, tuple(filter(None, found)), cached=True) if all(found) else None

    def estimate_seconds(self, tasks: Iterable[TileTask]) -> float:
        """About how long `run` would take on this machine. It reads the header of each tile that is not cached."""
        groups = self._groups(self._sized(task) for task in tasks if not self.cached(task))
        times = {workers: [each.seconds for each in group] for workers, group in groups.items()}
        return sum(max(sum(seconds) / workers, *seconds) for workers, seconds in times.items())

    def run(self, tasks: Iterable[TileTask], progress: Progress = quiet) -> Generator[TilePartition, None, None]:
        """Yield one result for each task, as it ends. Closing the generator stops the workers.

        Cached tiles come first. The rest start in the order given, except that those which are too large to run
        side by side come last. Progress is counted in points.
        """
        waiting = []
        for task in tasks:
            if found := self.cached(task):
                yield found
            else:
                waiting.append(self._sized(task))
        if not waiting:
            return
        self._order.cache.prune()
        done, total = 0, sum(each.points for each in waiting)
        progress(STAGE, done, total)
        with tempfile.TemporaryDirectory(prefix="lidaraudit-") as logs:
            groups = self._groups(replace(each, logs=Path(logs, str(at))) for at, each in enumerate(waiting))
            with closing(self._run_groups(groups)) as results:
                for each, result in results:
                    done += each.points
                    progress(STAGE, done, total)
                    yield result

    def map_reading(
        self,
        function: Callable[[int | None, Item], Result],
        items: Sequence[Item],
        tasks: Callable[[Item], list[TileTask]],
    ) -> Generator[tuple[Item, Result | UnreadableError], None, None]:
        """Run other work on tiles within the same budget. `tasks` gives what an item reads, one tile after another.

        `function` takes a worker's bytes and an item.
        """
        sized = {id(item): [self._sized(task) for task in tasks(item)] for item in items}
        most = max((each.reading for group in sized.values() for each in group), default=1)
        executor, memory = self._sharing(min(max(self._memory // most, 1), self._workers))
        return executor.map_files(
            partial(function, memory),
            items,
            lambda item: tasks(item)[0].path,
            lambda item: sum(map(_timeout, sized[id(item)])),
        )

    def _sharing(self, workers: int) -> tuple[Executor, int | None]:
        """An executor with this many local workers, and the bytes of each."""
        if self._executor.is_remote:
            return self._executor, self._remote_memory
        executor = copy.copy(self._executor)
        executor.workers = workers
        return executor, self._memory // workers

    def _run_groups(
        self, groups: dict[int, list[_SizedTask]]
    ) -> Generator[tuple[_SizedTask, TilePartition], None, None]:
        crashes: Counter[Path] = Counter()
        while groups:
            workers = max(groups)
            for each, result in self._run_group(groups.pop(workers), workers):
                known, crashes[each.logs] = crashes[each.logs], sum(map(bool, map(crashed_step, each.logs.glob("*"))))
                if result.unchecked and crashes[each.logs] > known:  # the next worker goes on from the crash
                    groups.setdefault(workers, []).append(each)
                elif result.unchecked and workers > 1 and not self._executor.is_remote:  # it may need more memory
                    groups.setdefault(1, []).append(each)
                else:
                    yield each, result

    def _run_group(self, group: list[_SizedTask], workers: int) -> Iterator[tuple[_SizedTask, TilePartition]]:
        executor, memory = self._sharing(workers)
        work = partial(_work, self._order, memory)
        replies = executor.map_files(work, group, lambda each: each.task.path, _timeout)
        with closing(replies):
            for each, reply in replies:
                if isinstance(reply, UnreadableError):
                    yield each, TilePartition(each.task.path, (), str(reply))
                else:
                    yield each, self._received(each, *reply)

    def _received(self, each: _SizedTask, content: str, result: TilePartition) -> TilePartition:
        cache = self._order.cache
        if stamp(each.task.path) == each.stamp:
            cache.note_content(each.task.path, each.stamp, content)
        for subtile in result.subtiles if self._executor.is_remote else ():
            if subtile.cloud and not subtile.cloud.exists():
                raise AuditError(
                    f"The Dask workers do not share the cache in {cache.folder}, where they write the clouds. "
                    "Set LIDARAUDIT_CACHE_DIR to a folder that every machine has."
                )
            if not self._order.cached(each.task, content, subtile.part):
                cache.save(content, subtile)
        return result

    def _groups(self, tasks: Iterable[_SizedTask]) -> dict[int, list[_SizedTask]]:
        """The tasks by how many of their size may run at once."""
        groups: dict[int, list[_SizedTask]] = {}
        for each in tasks:
            fit = max(self._memory // each.memory, 1)
            # Each group ends with idle workers, so there are only a few.
            workers = self._workers if fit >= self._workers or self._executor.is_remote else 2 ** int(math.log2(fit))
            groups.setdefault(workers, []).append(each)
        return groups

    def _sized(self, task: TileTask) -> _SizedTask:
        then, count = stamp(task.path), 0
        with suppress(UnreadableError), blaming_the_file(), open_tile(task.path) as tile:  # the worker reports it
            count = tile.count
        parts, subtiles = self._order.parts(task), len(self._order.parts(TileTask(task.path)))
        points = min(count * len(parts) // subtiles, count) if task.points is None else task.points
        held = count if any(isinstance(part, int) for part in parts) else points
        largest = min(2 * points // max(len(parts), 1), points)  # parts are uneven
        reading = held * PEAK_BYTES_PER_POINT
        memory = max(reading, held * BYTES_PER_POINT + partition_bytes(largest))
        seconds = points / POINTS_PER_SECOND + count / READ_PER_SECOND
        return _SizedTask(task, then, max(points, 1), seconds, WORKER_BYTES + memory, WORKER_BYTES + reading)


def _timeout(each: _SizedTask) -> float:
    return _PATIENCE + _SLOWEST * each.seconds


def _work(order: PartitionOrder, memory: int | None, each: _SizedTask) -> tuple[str, TilePartition]:
    from lidaraudit.spt.preprocess.work import partition_tile  # only workers load the native libraries

    return partition_tile(order, each.task, each.logs, memory)
