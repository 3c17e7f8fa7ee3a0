"""Measures every sub-tile, and chooses the parts of the dataset on which settings are tried and checked."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import median

import numpy as np

from lidaraudit.errors import blaming_the_file
from lidaraudit.spt.dataset.files import subtile_ids
from lidaraudit.spt.preprocess.cache import TilePart
from lidaraudit.spt.preprocess.points import RawPoints
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.task import TileTask
from lidaraudit.spt.preprocess.voxels import voxel_index
from lidaraudit.spt.preprocess.work import read_parts

# All in voxels. Cut-pursuit does about 40,000 in a second, and the search runs it about ten times.
WINDOW = 20_000  # enough for dozens of superpoints at level 3
SEARCHED, CHECKED = 100_000, 600_000
RISKY_SEARCHED, RISKY_CHECKED = 100_000, 400_000
_MOST_SEARCHED, _MOST_CHECKED = 12, 200  # parts, however small they are
_VOXELS_PER_CELL = 16  # of the grid on which a sub-tile's area is counted


@dataclass(frozen=True)
class TuningSample:
    """A sub-tile or a window, with its size."""

    path: Path
    id: str
    subtile: int
    part: TilePart
    """That number again, or a window in it."""
    points: int
    voxels: int
    area: float

    @property
    def density(self) -> float:
        return self.voxels / self.area if self.area else math.inf


@dataclass(frozen=True)
class TileSurvey:
    """The two ways to cut one tile."""

    subtiles: tuple[TuningSample, ...]
    windows: tuple[TuningSample, ...]
    """They do not overlap. A sub-tile that is no larger than a window stands for itself."""


@dataclass(frozen=True)
class SamplePlan:
    """Where settings are tried, and where they are checked."""

    searched: tuple[TuningSample, ...]
    guarded: tuple[TuningSample, ...]
    """Small and sparse parts, which the search must not let fail."""
    whole: tuple[TuningSample, ...]
    """The sub-tiles that are checked: all of a small dataset, and otherwise the smallest and the sparsest."""
    windows: tuple[TuningSample, ...] = ()
    """These check the other sub-tiles. The search does not see them."""
    other_voxels: int = 0
    """In the sub-tiles that they stand for."""

    @property
    def voxels(self) -> int:
        """In the whole dataset."""
        return self.other_voxels + sum(each.voxels for each in self.whole)


def survey_tile(recipe: Recipe, memory: int | None, task: TileTask) -> TileSurvey:
    """Runs in a worker."""
    subtiles, windows = [], []
    parts = range(len(subtile_ids("", recipe.tiling)))
    with blaming_the_file():
        for number, points in enumerate(read_parts(task.path, recipe, parts, memory)):
            xy = _one_point_per_voxel(points, recipe.voxels.size)
            subtiles.append(whole := TuningSample(task.path, task.id, number, number, len(points), len(xy), _area(xy)))
            if len(xy) < 1.5 * WINDOW:
                windows += [whole] * bool(len(xy))
                continue
            for cell in _cells(xy, round(len(xy) / WINDOW)):
                corners = np.array([cell.min(axis=0), cell.max(axis=0)]) / points.scale[:2] + points.origin[:2]
                x0, y0, x1, y1 = corners.ravel().tolist()
                sizes = len(points) * len(cell) // len(xy), len(cell), _area(cell)
                windows.append(TuningSample(task.path, task.id, number, (x0, y0, x1, y1), *sizes))
    return TileSurvey(tuple(subtiles), tuple(windows))


def plan_samples(surveys: Sequence[TileSurvey]) -> SamplePlan:
    subtiles = [each for survey in surveys for each in survey.subtiles]
    windows = [each for survey in surveys for each in survey.windows]
    typical = typical_voxels(windows)
    searched = _spread([each for each in windows if each.voxels >= typical / 4], SEARCHED, _MOST_SEARCHED)
    riskiest = _riskiest_first(subtiles)
    # The sparsest sub-tile may be too large to try often, so the sparsest windows stand in for it.
    sparsest = sorted(windows, key=lambda each: each.density)[:2]
    guards = dict.fromkeys([*_within(riskiest[:_MOST_SEARCHED], RISKY_SEARCHED), *sparsest])
    guarded = tuple(each for each in guards if each not in searched)
    first = [each for each in riskiest[:2] if each.voxels <= RISKY_CHECKED]
    whole = [*first, *_within(riskiest[2:_MOST_CHECKED], RISKY_CHECKED - sum(each.voxels for each in first))]
    done = {(each.path, each.subtile) for each in whole}
    rest = [each for each in windows if (each.path, each.subtile) not in done]
    checked = _spread([each for each in rest if each not in searched], CHECKED, _MOST_CHECKED)
    if not checked or sum(each.voxels for each in subtiles) <= CHECKED + SEARCHED:
        return SamplePlan(tuple(searched), guarded, tuple(subtiles))
    return SamplePlan(tuple(searched), guarded, tuple(whole), tuple(checked), sum(each.voxels for each in rest))


def typical_voxels(samples: Iterable[TuningSample]) -> float:
    """The size of the sample that the median voxel lies in, so that many crumbs do not count as the dataset."""
    sizes = np.sort([each.voxels for each in samples])
    return float(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)]) if len(sizes) else 0.0


def tasks_for(samples: Iterable[TuningSample]) -> list[TileTask]:
    """One task for each tile."""
    tasks: dict[Path, TileTask] = {}
    for each in samples:
        task = tasks.get(each.path) or TileTask(each.path, each.id, (), 0)
        tasks[each.path] = replace(
            task, parts=(*(task.parts or ()), each.part), points=(task.points or 0) + each.points
        )
    return list(tasks.values())


def _one_point_per_voxel(points: RawPoints, size: float) -> np.ndarray:
    if not len(points):
        return np.zeros((0, 2), np.float32)
    index, count = voxel_index(points.pos, size)
    xy = np.empty((count, 2), np.float32)
    xy[index] = points.pos[:, :2]
    return xy


def _area(xy: np.ndarray) -> float:
    """Of the ground that holds points, so that a tile on a coast does not seem sparse."""
    if not len(xy) or not (extent := np.ptp(xy, axis=0)).all():
        return 0.0
    cells = max(math.isqrt(len(xy) // _VOXELS_PER_CELL), 1)
    return float(np.count_nonzero(np.histogram2d(xy[:, 0], xy[:, 1], bins=cells)[0]) * extent.prod() / cells**2)


def _cells(xy: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Rectangles with equal numbers of points, made by cutting across the longer side."""
    if count == 1:
        yield xy
        return
    lower = count // 2
    cut = len(xy) * lower // count
    order = np.argpartition(xy[:, np.ptp(xy, axis=0).argmax()], cut)
    yield from _cells(xy[order[:cut]], lower)
    yield from _cells(xy[order[cut:]], count - lower)


def _spread(samples: Sequence[TuningSample], voxels: int, most: int) -> list[TuningSample]:
    """About that many voxels, at even steps from the sparsest to the densest."""
    if not samples:
        return []
    ordered = sorted(samples, key=lambda each: each.density)
    count = min(math.ceil(voxels / median(each.voxels for each in ordered)), most, len(ordered))
    return [ordered[int((step + 0.5) * len(ordered) / count)] for step in range(count)]


def _riskiest_first(subtiles: Sequence[TuningSample]) -> list[TuningSample]:
    """The smallest and the sparsest, in turn."""
    orders = sorted(subtiles, key=lambda each: each.voxels), sorted(subtiles, key=lambda each: each.density)
    return list(dict.fromkeys(chain.from_iterable(zip(*orders, strict=True))))


def _within(samples: Iterable[TuningSample], voxels: int) -> list[TuningSample]:
    kept = []
    for each in samples:
        if each.voxels <= voxels:
            kept.append(each)
            voxels -= each.voxels
    return kept
