"""Cut a dataset's raw tiles to size, and name the pieces.

A worker reads each tile twice: once to plan the cuts, and once to copy its LAS records into the pieces.
"""

import itertools
import os
import shutil
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from lidaraudit.checks.measure.points import PointStore, TooScatteredError
from lidaraudit.checks.measure.tile import in_degrees, points_of
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.las import LasReader, open_las, positions
from lidaraudit.formats.las_writer import PieceTemplate, PieceWriter
from lidaraudit.formats.tiles import is_ply
from lidaraudit.parallel.executor import Executor
from lidaraudit.parallel.workers import DEFAULT_TIMEOUT
from lidaraudit.progress import Progress
from lidaraudit.repair.cuts import CutPlan, Fork, Limits, route
from lidaraudit.repair.output import common_folder
from lidaraudit.results.findings import Finding
from lidaraudit.results.repair import Piece, Rejection
from lidaraudit.spt.dataset.files import Dataset
from lidaraudit.spt.dataset.layout import absolute, tile_place
from lidaraudit.storage import changed, stamp
from lidaraudit.wording import joined

REJECTED = Path("rejected")
MAX_PIECES = 100_000  # of one tile

_SIDECARS = (".prj", ".wdp")  # a CRS and waveforms, which readers find by the tile's name
_CONVERT = "Convert PLY to LAS or LAZ, and run retile again."
_SLOWEST = 1e5  # bytes a second, for a worker's time limit
_BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class CutTask:
    """One tile to cut."""

    source: Path
    folder: Path
    """No other task uses it. The pieces are written there as 0, 1, 2..."""


@dataclass
class Retiling:
    """Cuts the tiles into the folder `draft`, which the caller renames to `out`, and records what it wrote."""

    draft: Path
    out: Path
    limits: Limits
    pieces: list[Piece] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    _taken: set[str] = field(default_factory=set)

    def run(self, dataset: Dataset, paths: Sequence[Path], executor: Executor, progress: Progress) -> None:
        work = self.draft / ".work"
        work.mkdir()
        tasks = []
        for number, tile in enumerate(dataset.tiles):
            if is_ply(tile.path):
                message = "It is not in the output: retile cannot cut or write PLY tiles."
                self.findings.append(Finding("unreadable-file", "error", tile.path, message, advice=_CONVERT))
            else:
                tasks.append(CutTask(tile.path, work / str(number)))
        if not tasks:
            names = joined((tile.path for tile in dataset.tiles), 3)
            raise AuditError(f"retile cannot cut or write PLY tiles, and found no others: {names}. {_CONVERT}")
        results = self._cut(tasks, executor, progress)
        base = common_folder(paths)
        # Tiles that stay whole have the first claim on their names.
        for task in sorted(tasks, key=lambda task: _is_cut(results[task])):
            folder, result = _folder_for(task.source, base), results[task]
            if isinstance(result, UnreadableError):
                self._set_aside(task, folder, result)
            else:
                self._place(task, folder, result)
        shutil.rmtree(work)
        self.pieces.sort(key=lambda piece: (piece.source, piece.path))

    def _cut(
        self, tasks: list[CutTask], executor: Executor, progress: Progress
    ) -> dict[CutTask, CutPlan | UnreadableError]:
        sizes = {task: sum(stamp(task.source)[:1]) for task in tasks}
        running = executor.map_files(
            partial(cut_tile, self.limits, self.out),
            sorted(tasks, key=lambda task: -sizes[task]),
            lambda task: task.source,
            timeout=lambda task: DEFAULT_TIMEOUT + sizes[task] / _SLOWEST,
        )
        results = {}
        progress("Cutting tiles", 0, len(tasks))
        with closing(running):
            for task, result in running:
                results[task] = result
                progress("Cutting tiles", len(results), len(tasks))
        return results

    def _place(self, task: CutTask, folder: Path, result: CutPlan) -> None:
        source = task.source
        for leaf, stem in enumerate(_stems(source.stem, result.rejections)):
            self._add(source, task.folder / str(leaf), folder / stem, result.counts[leaf], result.rejections[leaf])
        if result.unsearched:
            self.not_checked.append(f"Islands were not looked for in {source}: {result.unsearched}.")
        if result.uncounted:
            message = f"It holds at least {result.uncounted:,} points more than its header counts. They were not read."
            advice = "Repair the header, then run retile again."
            self.findings.append(Finding("header-mismatch", "error", source, message, advice=advice))

    def _set_aside(self, task: CutTask, folder: Path, error: UnreadableError) -> None:
        source, advice = task.source, "It is not in the output. Fetch it again."
        if source.is_file() and os.access(source, os.R_OK):
            copy = shutil.copyfile(source, task.folder.with_suffix(".damaged"))
            self._add(source, copy, folder / source.stem, None, "unreadable")
            advice = f"It was copied to {REJECTED}/ as it is. Fetch it again."
        self.findings.append(Finding("unreadable-file", "error", source, f"It cannot be read: {error}.", advice=advice))

    def _add(self, source: Path, written: Path, stem: Path, points: int | None, rejection: Rejection) -> None:
        if rejection:
            stem = REJECTED.joinpath(*stem.parts[stem.parts[0] == "raw" :])
        name = self._unique_name(stem)
        path = Path(name + source.suffix)
        (self.draft / path).parent.mkdir(parents=True, exist_ok=True)
        written.rename(self.draft / path)
        for suffix in (*_SIDECARS, *map(str.upper, _SIDECARS)):
            if (sidecar := source.with_suffix(suffix)).is_file():
                shutil.copyfile(sidecar, self.draft / (name + suffix))
        self.pieces.append(Piece(source, path, points, rejection))

    def _unique_name(self, stem: Path) -> str:
        """A name that no other file has, whatever its suffix and on a disk that ignores letter case."""
        names = (f"{stem}-{number}" if number > 1 else str(stem) for number in itertools.count(1))
        name = next(name for name in names if _folded(name) not in self._taken)
        self._taken.add(_folded(name))
        return name


def cut_tile(limits: Limits, out: Path, task: CutTask) -> CutPlan:
    """Runs in a worker. `out` is only named in errors. A tile that needs no cut is copied as it is."""
    before = stamp(task.source)
    with open_las(task.source) as tile:
        if limits.tiles(tile.count) > MAX_PIECES:
            raise AuditError(f"{task.source} would be cut into more than {MAX_PIECES:,} tiles. Raise --max-points.")
        try:
            plan, tree = _plan(tile, limits)
        except TooScatteredError:
            plan, tree = _plan(tile, replace(limits, island_radius=None))
            plan.unsearched = "its points are too scattered for that radius"
    try:
        shutil.rmtree(task.folder, ignore_errors=True)  # a task whose worker died is run again
        task.folder.mkdir()
        if isinstance(tree, Fork):
            _write_pieces(task, plan, tree)
        else:
            with open_las(task.source) as whole:
                for _ in whole.records():  # the other fields of a LAZ file may be damaged too
                    pass
            shutil.copyfile(task.source, task.folder / "0")
    except OSError as error:
        raise AuditError(f"Cannot write {out}: {error.strerror or error}.") from error
    if changed(stamp(task.source), before):
        raise UnreadableError("it changed while it was being read")
    return plan


def _plan(tile: LasReader, limits: Limits) -> tuple[CutPlan, Fork | int]:
    with PointStore() as store:
        for _, xyz in _batches(tile):
            store.add(xyz)
        points, unsearched = points_of(tile, store), ""
        if limits.island_radius is not None and tile.count and in_degrees(tile.crs, points):
            limits, unsearched = replace(limits, island_radius=None), "its coordinates are in degrees"
        plan = CutPlan(limits, unsearched=unsearched, uncounted=max(tile.least_held - tile.count, 0))
        return plan, plan.build(points)


def _write_pieces(task: CutTask, plan: CutPlan, tree: Fork) -> None:
    with open_las(task.source) as tile:
        template = PieceTemplate(task.source, tile)
        writers = [PieceWriter(template, task.folder / str(leaf)) for leaf in range(len(plan.counts))]
        for records, xyz in _batches(tile):
            for leaf, theirs, rows in route(tree, xyz, np.arange(len(records))):
                writers[leaf].append(_as_bytes(records).take(rows).view(records.dtype), theirs)
                if writers[leaf].count == plan.counts[leaf]:
                    writers[leaf].finish()
    if [writer.count for writer in writers] != plan.counts:
        raise UnreadableError("it changed while it was being read")


def _batches(tile: LasReader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Records and their (3, n) positions, in batches large enough to be worth a write to each piece."""
    dtype, waiting, read = tile.header.point_format.dtype(), [], 0
    for chunk in tile.records():
        waiting.append(_as_bytes(chunk).copy())
        read += len(chunk)
        if read == tile.count or sum(each.nbytes for each in waiting) >= _BATCH_BYTES:
            records, waiting = np.concatenate(waiting).view(dtype), []
            yield records, positions(records)


def _as_bytes(records: np.ndarray) -> np.ndarray:
    """numpy copies records field by field, but plain bytes at once."""
    return records.view(f"V{records.itemsize}")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_cut(result: CutPlan | UnreadableError) -> bool:
    return isinstance(result, CutPlan) and _tiles_among(result.rejections) > 1


def _tiles_among(rejections: Sequence[Rejection]) -> int:
    return len(rejections) - rejections.count("islands")


def _folder_for(source: Path, base: Path) -> Path:
    """Below the output folder: raw/<split>/... for a dataset tree, and otherwise as below the paths given."""
    folder = absolute(source.parent)
    if place := tile_place(folder):
        return Path("raw", *folder.relative_to(place.root).parts[1:])
    return folder.relative_to(base)


def _stems(stem: str, rejections: Sequence[Rejection]) -> Iterator[str]:
    if len(rejections) > 1 and stem.lower().endswith(".copc"):  # what is written anew is plain LAZ
        stem = stem[: -len(".copc")] or stem
    tiles, numbers = _tiles_among(rejections), itertools.count(1)
    for rejection in rejections:
        if rejection == "islands":
            yield f"{stem}_islands"
        else:
            yield stem if tiles == 1 else f"{stem}_{next(numbers):0{len(str(tiles))}}"
