"""The occupied cells of a grid. Only they are kept, so one far point costs nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lidaraudit.checks.geometry.points import Points

MAX_CELLS = 3_000_000  # bounds the memory that scattered points can take
_SORTED_AT_ONCE = 1_000_000


class TooScatteredError(Exception):
    """The points fill more than `MAX_CELLS` cells, or span more than can be numbered."""


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    changes = np.empty(len(values), bool)
    changes[:1] = True
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return np.flatnonzero(changes)


@dataclass(frozen=True)
class Grid:
    """Equal cells over the box of some points."""

    points: Points
    size: tuple[int, ...]
    """In the points' integers."""
    shape: tuple[int, ...]

    @classmethod
    def over(cls, points: Points, metres: Sequence[float]) -> "Grid":
        """With cells of at most `metres` a side, which divide the box evenly."""
        spans = (points.high - points.low + 1).tolist()
        largest = [max(1, int(min(side / step, 2**32 - 1))) for side, step in zip(metres, points.step, strict=True)]
        size = tuple(math.ceil(span / math.ceil(span / most)) for span, most in zip(spans, largest, strict=True))
        shape = tuple(math.ceil(span / side) for span, side in zip(spans, size, strict=True))
        if math.prod(length + 2 for length in shape) >= 2**63:
            raise TooScatteredError
        return cls(points, size, shape)

    @property
    def metres(self) -> np.ndarray:
        return self.points.step * self.size

    def keys(self, xyz: np.ndarray) -> np.ndarray:
        """The number of each point's cell. Those of one column are consecutive, from the bottom up."""
        x, y, z = rows = self.points.relative(xyz)
        for row, side in zip(rows, self.size, strict=True):
            row //= np.uint32(side)
        keys = x if math.prod(self.shape) < 2**32 else x.astype(np.int64)
        keys *= keys.dtype.type(self.shape[1])
        keys += y
        keys *= keys.dtype.type(self.shape[2])
        keys += z
        return keys


@dataclass(frozen=True)
class Cells:
    grid: Grid
    keys: np.ndarray
    """Sorted."""
    counts: np.ndarray

    @classmethod
    def of(cls, points: Points, metres: Sequence[float]) -> "Cells":
        grid = Grid.over(points, metres)
        keys = counts = np.empty(0, np.int64)
        waiting, filled = [], 0
        for number, xyz in enumerate(points, 1):
            waiting.append(grid.keys(xyz))
            filled += xyz.shape[1]
            if filled >= _SORTED_AT_ONCE or number == len(points.blocks):
                keys, counts = _merged(keys, counts, np.concatenate(waiting))
                waiting, filled = [], 0
        return cls(grid, keys, counts)

    @cached_property
    def index(self) -> np.ndarray:
        """(3, n) positions in the grid."""
        return np.stack(np.unravel_index(self.keys, self.grid.shape))

    def stacked(self, layers: int) -> "Cells":
        """The same points, with each `layers` cells of a column made one."""
        (dx, dy, dz), (nx, ny, nz) = self.grid.size, self.grid.shape
        layers = min(layers, nz)
        grid = Grid(self.grid.points, (dx, dy, min(dz * layers, 2**32 - 1)), (nx, ny, math.ceil(nz / layers)))
        column = self.keys // nz
        keys = column * grid.shape[2] + (self.keys - column * nz) // layers
        starts = run_starts(keys)
        return Cells(grid, keys[starts], np.add.reduceat(self.counts, starts))


def _merged(keys: np.ndarray, counts: np.ndarray, more: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    more.sort()
    starts = run_starts(more)
    new_keys, new_counts = more[starts].astype(np.int64), np.diff(starts, append=len(more))
    if len(keys):
        keys = np.concatenate([keys, new_keys])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        starts = run_starts(keys)
        new_keys, new_counts = keys[starts], np.add.reduceat(np.concatenate([counts, new_counts])[order], starts)
    if len(new_keys) > MAX_CELLS:
        raise TooScatteredError
    return new_keys, new_counts
