"""Get the facts of every file, from the cache or from a worker."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lidaraudit.checks.cache import FactsCache
from lidaraudit.checks.context import CheckContext, MeasureSettings
from lidaraudit.checks.facts import Facts, Unreadable
from lidaraudit.errors import UnreadableError, blaming_the_file
from lidaraudit.results.scan import Kind
from lidaraudit.storage import Stamp, changed, stamp

PATIENCE = 60.0  # seconds for any file
SLOWEST_READ = 1e6  # bytes a second, on top of that


class CloudHook(NamedTuple):
    """More work on each cloud that the scan reads, so that no cloud is read twice."""

    function: Callable[[Any], Any]
    """Runs in the worker on the `Cloud`. It and its result must pickle."""
    sink: Callable[[Path, Any], None]
    """Gets that result in the parent, or an `UnreadableError` when the cloud or `function` failed."""


@dataclass(frozen=True)
class ReadTask:
    path: Path
    kind: Kind


@dataclass(frozen=True)
class Reading:
    facts: Facts
    stamp: Stamp = ()
    extra: Any = None
    """What the hook's function gave."""
    cached: bool = False


def read_all(
    tasks: Sequence[ReadTask], context: CheckContext, also: CloudHook | None
) -> Generator[tuple[ReadTask, Reading], None, None]:
    """In any order. A failure is never cached, as it may be the machine's and not the file's."""
    cache = FactsCache(context.probe) if context.settings.cache else None
    sizes = {}
    for task in tasks:
        now = stamp(task.path)
        if cache and not (also and task.kind == "cloud") and (facts := cache.load(task.path, now)):
            yield task, Reading(facts, cached=True)
        else:
            sizes[task] = now[0] if now else 0
    results = context.executor.map_files(
        partial(read, context.probe, also.function if also else None),
        sorted(sizes, key=lambda task: -sizes[task]),  # so that no worker is left with a large file at the end
        lambda task: task.path,
        timeout=lambda task: PATIENCE + sizes[task] / SLOWEST_READ,
    )
    with closing(results):
        for task, result in results:
            if isinstance(result, UnreadableError):
                result = Reading(Unreadable(str(result)), extra=result)
            elif cache and not isinstance(result.facts, Unreadable):
                cache.save(task.path, result.stamp, result.facts)
            yield task, result


def read(probe: MeasureSettings, hook: Callable[[Any], Any] | None, task: ReadTask) -> Reading:
    """Runs in a worker, which imports only the libraries that its kind of file needs."""
    before, extra = stamp(task.path), None
    facts: Facts
    if task.kind == "tile":
        from lidaraudit.checks.measure_tile import measure_tile

        with blaming_the_file():
            facts = measure_tile(task.path, probe)
    else:
        from lidaraudit.checks.measure_cloud import measure_cloud
        from lidaraudit.formats.hdf5 import read_cloud

        with blaming_the_file():
            cloud = read_cloud(task.path)
            facts = measure_cloud(cloud, probe)
        try:
            with blaming_the_file():
                extra = hook(cloud) if hook else None
        except UnreadableError as error:
            extra = error
    if changed(stamp(task.path), before):
        raise UnreadableError("it changed while it was being read")
    return Reading(facts, before, extra)
