"""Get the facts of every file, from the cache or from a worker that measures it."""

import hashlib
import io
import os
import pickle
import zlib
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lidaraudit import __version__
from lidaraudit.checks import facts
from lidaraudit.checks.context import CheckContext, MeasureSettings
from lidaraudit.checks.facts import CloudFacts, Facts, TileFacts
from lidaraudit.errors import AuditError, UnreadableError, blaming_the_file
from lidaraudit.formats.tiles import Crs, Unit, open_tile
from lidaraudit.parallel.executor import Executor
from lidaraudit.results.scan import Kind
from lidaraudit.spt.dataset.files import DataFile
from lidaraudit.storage import Stamp, cache_folder, changed, draft_beside, source_checksum, stamp

PATIENCE = 60.0  # seconds for any file
SLOWEST_READ = 1e6  # bytes a second, on top of that
_WITH_HEADERS = (".las", ".laz")  # laspy reads one that is cut short without a word, so the reader alone cannot tell

# The only classes that a cache entry may hold.
_ALLOWED = {
    (kind.__module__, kind.__name__): kind
    for kind in (*vars(facts).values(), Crs, Unit)
    if isinstance(kind, type) and is_dataclass(kind)
}


class CloudHook(NamedTuple):
    """More work on each cloud that the scan reads, so that no cloud is read twice."""

    function: Callable[[Any], Any]
    """Runs in the worker on the `Cloud`. It and its result must pickle."""
    sink: Callable[[Path, Any], None]
    """Gets that result in the parent, or an `UnreadableError` when the cloud or `function` failed."""


@dataclass(frozen=True)
class ReadTask:
    """One file to measure."""

    file: DataFile
    kind: Kind

    def stamp(self) -> Stamp:
        return self.file.source.stamp() if self.kind == "cloud" else stamp(self.file.path)


@dataclass(frozen=True)
class Reading:
    """The result of a `ReadTask`."""

    facts: Facts
    stamp: Stamp = ()
    extra: Any = None
    """What the hook's function gave."""
    cached: bool = False


class _FactsOnly(pickle.Unpickler):
    """Unpickles facts and nothing else. CI restores caches from other branches, so an entry must not run code."""

    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED[module, name]


class FactsCache:
    """Keeps the facts of files that were measured before. Each file has its own entry, so runs can share it."""

    def __init__(self, settings: MeasureSettings) -> None:
        source = source_checksum("checks", "formats", "spt")
        self._folder = cache_folder() / "scan" / _digest(f"{__version__} {source} {settings}".encode())

    def load(self, path: Path, now: Stamp) -> TileFacts | CloudFacts | None:
        """None when the entry is absent, out of date or damaged."""
        with suppress(Exception):
            then, found = _FactsOnly(io.BytesIO(zlib.decompress(self._entry(path).read_bytes()))).load()
            if then == now and isinstance(found, TileFacts | CloudFacts):
                return found
        return None

    def save(self, path: Path, then: Stamp, found: Facts) -> None:
        """A cache that cannot be written only makes the next scan slower."""
        entry = self._entry(path)
        with suppress(AuditError, OSError), draft_beside(entry) as draft:
            draft.write_bytes(zlib.compress(pickle.dumps((then, found), protocol=5)))  # zlib adds a checksum
            draft.replace(entry)

    def _entry(self, path: Path) -> Path:
        return self._folder / _digest(os.fsencode(path.absolute()))


def read_all(
    tasks: Collection[ReadTask], context: CheckContext, executor: Executor, hook: CloudHook | None
) -> Generator[tuple[ReadTask, Reading], None, None]:
    """In any order. With the user's own reader, tiles come last, and only their headers are taken from the files."""
    if not context.reader:
        yield from _read_files(tasks, context, executor, hook)
        return
    from lidaraudit.checks.measure.reader import measure_through_reader

    stored: dict[ReadTask, Facts | None] = {task: None for task in tasks if task.kind == "tile"}
    own = [task for task in tasks if task.kind == "cloud" or task.file.path.suffix.lower() in _WITH_HEADERS]
    with closing(_read_files(own, context, executor, hook)) as readings:
        for task, reading in readings:
            if task.kind == "cloud" or isinstance(reading.facts, UnreadableError):
                stored.pop(task, None)
                yield task, reading
            else:
                stored[task] = reading.facts
    for task, header in stored.items():
        yield task, Reading(measure_through_reader(context.reader, task.file, header, context.measuring))


def _read_files(
    tasks: Iterable[ReadTask], context: CheckContext, executor: Executor, hook: CloudHook | None
) -> Generator[tuple[ReadTask, Reading], None, None]:
    """A failure is never cached, since the machine may be at fault and not the file."""
    cache = FactsCache(context.measuring) if context.settings.cache else None
    sizes = {}
    for task in tasks:
        now = task.stamp()
        if cache and not (hook and task.kind == "cloud") and (cached := cache.load(task.file.path, now)):
            yield task, Reading(cached, cached=True)
        else:
            sizes[task] = now[0] if now else 0
    results = executor.map_files(
        partial(read, context.measuring, hook.function if hook else None),
        sorted(sizes, key=lambda task: -sizes[task]),  # so that no worker is left with a large file at the end
        lambda task: task.file.path,
        timeout=lambda task: PATIENCE + sizes[task] / SLOWEST_READ,
    )
    with closing(results):
        for task, result in results:
            if isinstance(result, UnreadableError):
                result = Reading(result, extra=result)
            elif cache:
                cache.save(task.file.path, result.stamp, result.facts)
            yield task, result


def read(settings: MeasureSettings, hook: Callable[[Any], Any] | None, task: ReadTask) -> Reading:
    """Runs in a worker, which imports only the libraries that its kind of file needs."""
    before, extra = task.stamp(), None
    found: Facts
    if task.kind == "tile":
        from lidaraudit.checks.measure.tile import measure_tile

        opening = open_tile(task.file.path)  # this imports the reader, and a failure there is not the file's fault
        with blaming_the_file(), opening as tile:
            found = measure_tile(tile, settings)
    else:
        from lidaraudit.checks.measure.cloud import measure_cloud
        from lidaraudit.formats.cloud import every_key

        with blaming_the_file():
            cloud = task.file.source.read(every_key)
            found = measure_cloud(cloud, settings)
        try:
            with blaming_the_file():
                extra = hook(cloud) if hook else None
        except UnreadableError as error:
            extra = error
    if changed(task.stamp(), before):
        raise UnreadableError("it changed while it was being read")
    return Reading(found, before, extra)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
