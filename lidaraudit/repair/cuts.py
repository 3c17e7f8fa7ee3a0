"""Plan how one tile is cut: a k-d tree, in which each cut goes across the longer side of what is left."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from lidaraudit.checks.measure.islands import island_cells
from lidaraudit.checks.measure.points import Cells, PointBlock, Points
from lidaraudit.results.repair import Rejection
from lidaraudit.settings.thresholds import Thresholds
from lidaraudit.spt.transforms.sampling import CropShape

_SAMPLE = 50_000  # positions that a cut is chosen from; it is then checked against them all
_OUTLIERS = 0.02  # the share of points at each end that does not count towards a side's length
_NARROWEST = 0.3  # of a side, for either half: equal counts alone would cut dense spots into strips
_JOINED = 4_000_000  # points that are worth holding in one block
_LOWEST = -(2**31)

PointTest = Callable[[np.ndarray], np.ndarray]
"""Marks some of (3, n) positions. It must see the points in the file's order."""


@dataclass(frozen=True)
class Limits:
    """The least and the most points that a tile may have, and what counts as an island."""

    least: int
    most: int
    island_radius: float | None = None
    """In metres. None leaves islands where they are."""
    island_share: float = Thresholds.island_share

    def tiles(self, points: int) -> int:
        return math.ceil(points / self.most)

    def fit(self, points: int) -> bool:
        """Whether so many points can be divided into tiles that are all within the limits."""
        return points > 0 and self.tiles(points) * self.least <= points


@dataclass(frozen=True)
class Cut:
    """A cut that marks the points beyond `at`. Those on it go by the other axis, and then by their order."""

    axis: int
    at: int
    along: int = _LOWEST
    ties: int = 0
    """How many of the points at exactly (`at`, `along`) stay unmarked."""

    def test(self) -> PointTest:
        ties_left = self.ties

        def beyond(xyz: np.ndarray) -> np.ndarray:
            nonlocal ties_left
            marked = xyz[self.axis] > self.at
            line = np.flatnonzero(xyz[self.axis] == self.at)
            along = xyz[1 - self.axis, line]
            marked[line] = along >= self.along
            staying = line[along == self.along][:ties_left]
            marked[staying] = False
            ties_left -= len(staying)
            return marked

        return beyond


@dataclass(frozen=True)
class Fork:
    """An inner node of the tree. A leaf is the number of a piece."""

    test: PointTest
    unmarked: "Fork | int"
    marked: "Fork | int"


@dataclass
class CutPlan:
    """The pieces of one tile. A leaf of its tree is an index into `counts` and `rejections`. Islands share a leaf."""

    limits: Limits
    counts: list[int] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    unsearched: str = ""
    """Why the tile's islands could not be looked for."""
    uncounted: int = 0
    """Points that the file holds beyond its header's count. No reader sees them, so they are in no piece."""

    def build(self, points: Points) -> Fork | int:
        if points.count <= self.limits.most:
            return self._divide(points)
        # A group that is cut off but as large as a healthy tile is left to become one.
        share = min(self.limits.island_share, max(self.limits.least, Thresholds.min_points) / points.count)
        return self._drop_islands(points, share, self._divide)

    def _divide(self, points: Points) -> Fork | int:
        if points.count <= self.limits.most:
            # A cut can leave a group with no neighbour in its own tile, so each tile is looked at again.
            return self._drop_islands(points, self.limits.island_share, self._tile)
        if points.count <= _JOINED and len(points.blocks) > 1:
            # Copied one by one, since each block may hold a large part of the temporary file mapped.
            points = replace(points, blocks=[PointBlock.of(np.concatenate([xyz.copy() for xyz in points], axis=1))])
        cut = _choose_cut(points, self.limits)
        near, far = points.split(cut.test(), 2)
        return Fork(cut.test(), self._divide(near), self._divide(far))

    def _drop_islands(self, points: Points, share: float, then: Callable[[Points], Fork | int]) -> Fork | int:
        if self.limits.island_radius is None or not points.count:
            return then(points)
        cells = island_cells(points, CropShape(self.limits.island_radius), share)
        if not len(cells.keys):
            return then(points)
        test = _in_cells(cells)
        body, islands = points.split(test, 2)
        return Fork(test, then(body), self._leaf(islands.count, "islands"))

    def _tile(self, points: Points) -> int:
        return self._leaf(points.count, "" if points.count >= max(self.limits.least, 1) else "too-small")

    def _leaf(self, count: int, rejection: Rejection) -> int:
        if rejection == "islands" and rejection in self.rejections:
            self.counts[self.rejections.index(rejection)] += count
            return self.rejections.index(rejection)
        self.counts.append(count)
        self.rejections.append(rejection)
        return len(self.counts) - 1


def route(tree: Fork | int, xyz: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each leaf that gets some of the points, with their positions and their rows."""
    if isinstance(tree, int):
        yield tree, xyz, rows
        return
    marked = tree.test(xyz)
    for side, chosen in ((tree.unmarked, ~marked), (tree.marked, marked)):
        if chosen.all():
            yield from route(side, xyz, rows)
        elif len(some := np.flatnonzero(chosen)):
            yield from route(side, xyz.take(some, axis=1), rows.take(some))


def _in_cells(cells: Cells) -> PointTest:
    """It keeps only the bounding box of the grid's points, so that the plan does not hold every position."""
    points, keys = cells.grid.points, cells.keys
    corners = np.stack([points.low, points.high], axis=1)
    grid = replace(cells.grid, points=replace(points, blocks=[PointBlock.of(corners)]))
    return lambda xyz: np.isin(grid.keys(xyz), keys)


def _choose_cut(points: Points, limits: Limits) -> Cut:
    total, tiles = points.count, limits.tiles(points.count)
    # Where no division is within the limits, all tiles but one are full.
    even = total * (tiles // 2) // tiles if limits.fit(total) else limits.most * (tiles // 2)
    stride = math.ceil(total / _SAMPLE)
    sample = np.concatenate([xyz[:2, ::stride].copy() for xyz in points], axis=1)
    low, even_at, high = np.quantile(sample, [_OUTLIERS, even / total, 1 - _OUTLIERS], axis=1, method="lower").astype(
        float
    )
    axis = int(((high - low) * points.step[:2]).argmax())
    margin = _NARROWEST * (high[axis] - low[axis])
    at = math.ceil(np.clip(even_at[axis], low[axis] + margin, high[axis] - margin))
    below = sum(int(np.count_nonzero(xyz[axis] < at)) for xyz in points)
    adds_a_tile = limits.tiles(below) + limits.tiles(total - below) > tiles
    if limits.fit(below) and limits.fit(total - below) and (at != even_at[axis] or not adds_a_tile):
        return Cut(axis, at)
    at, rank = _ranked(lambda: (xyz[axis] for xyz in points), even)
    return Cut(axis, at, *_ranked(lambda: (xyz[1 - axis][xyz[axis] == at] for xyz in points), rank))


def _ranked(columns: Callable[[], Iterator[np.ndarray]], rank: int) -> tuple[int, int]:
    """The `int32` that has this rank, and its rank among its equals. Radix select, 16 bits at a time."""

    def bin_of(digits: Iterator[np.ndarray], rank: int) -> tuple[int, int]:
        counts = np.zeros(1 << 16, np.int64)
        for some in digits:
            counts += np.bincount(some, minlength=len(counts))
        digit = int(np.searchsorted(counts.cumsum(), rank, side="right"))
        return digit, rank - int(counts[:digit].sum())

    upper, rank = bin_of(((values >> 16) + (1 << 15) for values in columns()), rank)
    upper -= 1 << 15
    lower, rank = bin_of((values[values >> 16 == upper] & 0xFFFF for values in columns()), rank)
    return (upper << 16) + lower, rank
