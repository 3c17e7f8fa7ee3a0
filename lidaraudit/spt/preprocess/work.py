"""The work of one worker on one tile: read it once, then partition each part that the cache lacks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lidaraudit.errors import UnreadableError, blaming_the_file
from lidaraudit.formats.hdf5 import write_cloud
from lidaraudit.formats.tiles import open_tile
from lidaraudit.results.partition import PreprocessingFailure, SubtilePartition, TilePartition
from lidaraudit.spt.preprocess.cache import TilePart, content_of, part_name
from lidaraudit.spt.preprocess.crashes import crashed_step, logging_crashes
from lidaraudit.spt.preprocess.failure import SEGMENTATION_FAULT
from lidaraudit.spt.preprocess.memory import BYTES_PER_POINT, PEAK_BYTES_PER_POINT, WORKER_BYTES
from lidaraudit.spt.preprocess.points import RawPoints, read_points, subtile_numbers
from lidaraudit.spt.preprocess.preprocessor import Preprocessor
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.remedies import find_remedies
from lidaraudit.spt.preprocess.task import PartitionOrder, TileTask
from lidaraudit.storage import changed, draft_beside, stamp


def read_parts(path: Path, recipe: Recipe, parts: Sequence[TilePart], memory: int | None = None) -> Iterator[RawPoints]:
    """The points of each sub-tile or window, from one reading of the tile. Raises `UnreadableError`."""
    return _cut(_read(path, recipe, parts, memory), recipe, parts)


def partition_tile(order: PartitionOrder, task: TileTask, logs: Path, memory: int | None) -> tuple[str, TilePartition]:
    """The tile's content and its results. Each is saved as it is made, so a task that is run again resumes."""
    before, parts = stamp(task.path), order.parts(task)
    content = content_of(task.path)
    results = {part: found for part in parts if (found := order.cached(task, content, part))}
    missing, unchecked = [part for part in parts if part not in results], ""
    if missing:
        whole = _read(task.path, order.recipe, missing, memory)
        if changed(stamp(task.path), before):
            raise UnreadableError("it changed while it was being read")
        spare = memory and max(memory - WORKER_BYTES - len(whole) * BYTES_PER_POINT, 1)
        for part, points in zip(missing, _cut(whole, order.recipe, missing), strict=True):
            blank = SubtilePartition(order.cloud_id(task, part), part, len(points), points.footprint)
            try:
                with blaming_the_file():
                    results[part] = _partition(order, content, blank, points, logs, spare)
                order.cache.save(content, results[part])
            except UnreadableError as error:
                unchecked = unchecked or str(error)
    done = tuple(results[part] for part in parts if part in results)
    return content, TilePartition(task.path, done, unchecked, cached=not missing)


def _read(path: Path, recipe: Recipe, parts: Sequence[TilePart], memory: int | None) -> RawPoints:
    windows = [part for part in parts if not isinstance(part, int)]
    with blaming_the_file(), open_tile(path) as tile:
        if len(windows) == len(parts):
            return read_points(tile, recipe, windows)
        if memory and (needed := WORKER_BYTES + tile.count * PEAK_BYTES_PER_POINT) > memory:
            sizes = f"about {needed / 1e6:,.0f} MB, and the memory budget is {memory / 1e6:,.0f} MB"
            raise UnreadableError(f"its {tile.count:,} points need {sizes}")
        return read_points(tile, recipe)


def _cut(whole: RawPoints, recipe: Recipe, parts: Sequence[TilePart]) -> Iterator[RawPoints]:
    tiled = (recipe.tiling.xy or recipe.tiling.pc) and any(isinstance(part, int) for part in parts)
    numbers = subtile_numbers(whole, recipe.tiling) if tiled else None
    for part in parts:
        if isinstance(part, int):
            yield whole if numbers is None else whole.take(numbers == part)
        else:
            yield whole.window(part)


def _partition(
    order: PartitionOrder, content: str, blank: SubtilePartition, points: RawPoints, logs: Path, memory: int | None
) -> SubtilePartition:
    log, start = logs / part_name(blank.part), time.process_time()
    preprocessor = Preprocessor(points, memory)
    if step := crashed_step(log):
        result = replace(blank, failure=PreprocessingFailure(step, SEGMENTATION_FAULT, "segmentation-fault"))
    else:
        with logging_crashes(log) as preprocessor.on_step:
            made = preprocessor.run(order.recipe)
        result = replace(blank, failure=made.failure, nodes=made.nodes, edges=made.edges, oracle=made.oracle)
        result = replace(result, candidates=tuple(made.candidates))
        if order.clouds and made.is_complete:
            file = order.cache.cloud_path(content, blank.part)
            with draft_beside(file) as draft:
                write_cloud(made.cloud(), draft)
                draft.replace(file)
            result = replace(result, cloud=file)
    result = replace(result, seconds=time.process_time() - start)
    if not (result.failure and order.remedies):
        return result
    if crashed_step(log := log.with_suffix(".remedies")):
        return replace(result, remedies=())
    with logging_crashes(log) as preprocessor.on_step:
        return replace(result, remedies=find_remedies(preprocessor, order.recipe, result.failure))
