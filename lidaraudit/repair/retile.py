"""Cut a dataset's raw tiles to size, and name the pieces."""

import itertools
import os
import shutil
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lidaraudit.errors import UnreadableError
from lidaraudit.parallel.workers import DEFAULT_TIMEOUT, run_tasks
from lidaraudit.progress import Progress
from lidaraudit.repair.cuts import Limits
from lidaraudit.repair.output import common_folder
from lidaraudit.repair.pieces import CutTask, Pieces, cut_tile
from lidaraudit.results.findings import Finding
from lidaraudit.results.repair import Piece, Rejection
from lidaraudit.spt.dataset.files import Dataset
from lidaraudit.spt.dataset.layout import absolute, tile_place
from lidaraudit.storage import stamp

REJECTED = Path("rejected")
_SIDECARS = (".prj", ".wdp")  # a CRS and waveforms, which readers find by the tile's name
_SLOWEST = 1e5  # bytes a second


@dataclass
class Retiling:
    """Fills `draft`, which becomes `out`."""

    draft: Path
    out: Path
    limits: Limits
    pieces: list[Piece] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    _taken: set[str] = field(default_factory=set)

    def run(self, dataset: Dataset, paths: Sequence[Path], workers: int | None, progress: Progress) -> None:
        work = self.draft / ".work"
        work.mkdir()
        tasks = [CutTask(tile.path, work / str(number)) for number, tile in enumerate(dataset.tiles)]
        results = self._cut(tasks, workers, progress)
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
        self, tasks: list[CutTask], workers: int | None, progress: Progress
    ) -> dict[CutTask, Pieces | UnreadableError]:
        sizes = {task: sum(stamp(task.source)[:1]) for task in tasks}
        running = run_tasks(
            partial(cut_tile, self.limits, self.out),
            sorted(tasks, key=lambda task: -sizes[task]),
            workers=workers,
            timeout=lambda task: DEFAULT_TIMEOUT + sizes[task] / _SLOWEST,
        )
        results = {}
        progress("Cutting tiles", 0, len(tasks))
        with closing(running):
            for task, result in running:
                results[task] = result
                progress("Cutting tiles", len(results), len(tasks))
        return results

    def _place(self, task: CutTask, folder: Path, result: Pieces) -> None:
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
        name = self._claim(stem)
        path = Path(name + source.suffix)
        (self.draft / path).parent.mkdir(parents=True, exist_ok=True)
        written.rename(self.draft / path)
        for suffix in (*_SIDECARS, *map(str.upper, _SIDECARS)):
            if (sidecar := source.with_suffix(suffix)).is_file():
                shutil.copyfile(sidecar, self.draft / (name + suffix))
        self.pieces.append(Piece(source, path, points, rejection))

    def _claim(self, stem: Path) -> str:
        """A name that no other file has, whatever its suffix and on a disk that ignores letter case."""
        names = (f"{stem}-{number}" if number > 1 else str(stem) for number in itertools.count(1))
        name = next(name for name in names if _folded(name) not in self._taken)
        self._taken.add(_folded(name))
        return name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_cut(result: Pieces | UnreadableError) -> bool:
    return isinstance(result, Pieces) and _tiles_among(result.rejections) > 1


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
