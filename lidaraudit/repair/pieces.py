"""Cut one raw tile into files, in a worker. It is read twice: once to plan the cuts, and once to deal the points."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lidaraudit.checks.geometry.cells import TooScatteredError
from lidaraudit.checks.geometry.points import PointStore
from lidaraudit.checks.measure_tile import in_degrees, points_of
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.las import LasReader, open_tile
from lidaraudit.formats.las_writer import PieceWriter, Template
from lidaraudit.repair.cuts import CutPlan, Fork, Limits, route
from lidaraudit.results.repair import Rejection
from lidaraudit.storage import changed, stamp

MAX_PIECES = 100_000  # of one tile
_BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class CutTask:
    source: Path
    folder: Path
    """Its own. The pieces are written there as 0, 1, 2..."""


@dataclass(frozen=True)
class Pieces:
    counts: tuple[int, ...]
    rejections: tuple[Rejection, ...]
    uncounted: int
    """Points that the file holds beyond its header's count, which no reader sees."""
    unsearched: str
    """Why its islands could not be looked for."""


def cut_tile(limits: Limits, out: Path, task: CutTask) -> Pieces:
    """`out` is only named in errors. A tile that needs no cut is copied as it is."""
    before = stamp(task.source)
    with open_tile(task.source) as tile:
        if limits.tiles(tile.count) > MAX_PIECES:
            raise AuditError(f"{task.source} would be cut into more than {MAX_PIECES:,} tiles. Raise --max-points.")
        try:
            plan, tree, unsearched = _plan(tile, limits)
        except TooScatteredError:
            plan, tree, _ = _plan(tile, replace(limits, island_radius=None))
            unsearched = "its points are too scattered for that radius"
    try:
        shutil.rmtree(task.folder, ignore_errors=True)  # a task whose worker died is run again
        task.folder.mkdir()
        if isinstance(tree, Fork):
            _deal(task, plan, tree)
        else:
            with open_tile(task.source) as whole:
                for _ in whole.chunks():  # the other fields of a LAZ file may be damaged too
                    pass
            shutil.copyfile(task.source, task.folder / "0")
    except OSError as error:
        raise AuditError(f"Cannot write {out}: {error.strerror or error}.") from error
    if changed(stamp(task.source), before):
        raise UnreadableError("it changed while it was being read")
    return Pieces(tuple(plan.counts), tuple(plan.rejections), max(tile.least_held - tile.count, 0), unsearched)


def _plan(tile: LasReader, limits: Limits) -> tuple[CutPlan, Fork | int, str]:
    with PointStore() as store:
        for _, xyz in _batches(tile):
            store.add(xyz)
        points, unsearched = points_of(tile, store), ""
        if limits.island_radius is not None and tile.count and in_degrees(tile.crs, points):
            limits, unsearched = replace(limits, island_radius=None), "its coordinates are in degrees"
        plan = CutPlan(limits)
        return plan, plan.grow(points), unsearched


def _deal(task: CutTask, plan: CutPlan, tree: Fork) -> None:
    with open_tile(task.source) as tile:
        template = Template.of(task.source, tile.header)
        writers = [PieceWriter(template, task.folder / str(leaf)) for leaf in range(len(plan.counts))]
        for records, xyz in _batches(tile):
            for leaf, theirs, rows in route(tree, xyz, np.arange(len(records))):
                writers[leaf].append(_opaque(records).take(rows).view(records.dtype), theirs)
                if writers[leaf].count == plan.counts[leaf]:
                    writers[leaf].finish()
    if [writer.count for writer in writers] != plan.counts:
        raise UnreadableError("it changed while it was being read")


def _batches(tile: LasReader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Records and their (3, n) positions, in runs long enough to be worth a write to each piece."""
    dtype, waiting, read = tile.header.point_format.dtype(), [], 0
    for chunk in tile.chunks():
        waiting.append(_opaque(chunk).copy())
        read += len(chunk)
        if read == tile.count or sum(each.nbytes for each in waiting) >= _BATCH_BYTES:
            records, waiting = np.concatenate(waiting).view(dtype), []
            yield records, np.stack([records["X"], records["Y"], records["Z"]])


def _opaque(records: np.ndarray) -> np.ndarray:
    """numpy copies records field by field, but plain bytes at once."""
    return records.view(f"V{records.itemsize}")
