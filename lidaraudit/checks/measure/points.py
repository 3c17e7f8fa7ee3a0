"""A tile's positions in bounded memory, and the cells of a grid that they occupy.

Positions are kept as the file's integers, so the file is decoded once however often they are visited.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO

import numpy as np

from lidaraudit.errors import AuditError
from lidaraudit.results.replay import Point

POINTS_IN_MEMORY = 16_000_000  # 12 bytes each; the rest go to a temporary file
MAX_CELLS = 3_000_000  # bounds the memory that scattered points can take
_SORTED_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class PointBlock:
    """Some points, with their bounding box."""

    load: Callable[[], np.ndarray]
    """Gives a writable (3, n) array of `int32`."""
    count: int
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, xyz: np.ndarray, load: Callable[[], np.ndarray] | None = None) -> "PointBlock":
        return cls(load or (lambda: xyz), xyz.shape[1], xyz.min(axis=1), xyz.max(axis=1))

    def section(self, xyz: np.ndarray, start: int, stop: int) -> "PointBlock":
        """A part of this block. `xyz` is the whole block, already loaded."""
        return PointBlock.of(xyz[:, start:stop], lambda: self.load()[:, start:stop])


class PointStore(ExitStack):
    """Collects blocks, first in memory and then in a temporary file. They stay valid until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[PointBlock] = []
        self._count = 0
        self._file: IO[bytes] | None = None

    def add(self, xyz: np.ndarray) -> None:
        self._count += xyz.shape[1]
        self.blocks.append(PointBlock.of(xyz, self._spill(xyz) if self._count > POINTS_IN_MEMORY else None))

    def _spill(self, xyz: np.ndarray) -> Callable[[], np.ndarray]:
        try:
            file = self._file = self._file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            offset, shape = file.seek(0, 2), xyz.shape
            file.write(np.ascontiguousarray(xyz).data)
            file.flush()
        except OSError as error:
            cause = f"{error.strerror or error}. Set TMPDIR to a folder with room for 12 bytes a point"
            raise AuditError(f"Cannot write a temporary file for a large tile: {cause}.") from error
        # Mapped afresh for each visit, so that its pages never add up in this process.
        return lambda: np.asarray(np.memmap(file, np.int32, "r+", offset, shape))


@dataclass(frozen=True)
class Points:
    """The positions of a tile, or of a part of one. Iterating gives them one block at a time."""

    blocks: Sequence[PointBlock]
    scale: np.ndarray
    offset: np.ndarray
    """World coordinates are `integers * scale + offset`."""
    step: np.ndarray
    """Metres per integer."""

    @classmethod
    def from_metres(cls, pos: np.ndarray, offset: np.ndarray) -> "Points":
        """From finite (n, 3) positions, to the millimetre where their extent allows."""
        columns = np.ascontiguousarray(pos.T, np.float64)
        low = columns.min(axis=1)
        scale = np.maximum(1e-3, (columns.max(axis=1) - low) / 2**30)
        xyz = np.rint((columns - low[:, None]) / scale[:, None]).astype(np.int32)
        return cls([PointBlock.of(xyz)], scale, offset + low, scale)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (block.load() for block in self.blocks)

    @cached_property
    def count(self) -> int:
        return sum(block.count for block in self.blocks)

    @cached_property
    def low(self) -> np.ndarray:
        return np.min([block.low for block in self.blocks], axis=0).astype(np.int64)

    @cached_property
    def high(self) -> np.ndarray:
        return np.max([block.high for block in self.blocks], axis=0).astype(np.int64)

    def relative(self, xyz: np.ndarray) -> np.ndarray:
        """Integers from the lowest corner. Unsigned, so that they cannot overflow."""
        return xyz.view(np.uint32) - self.low[: len(xyz), None].astype(np.uint32)

    def world(self, integers: np.ndarray) -> Point:
        x, y, z = (integers * self.scale + self.offset).tolist()
        return x, y, z

    @property
    def bounds(self) -> tuple[Point, Point]:
        """The least and greatest world coordinates."""
        return self.world(self.low), self.world(self.high)

    def split(self, label: Callable[[np.ndarray], np.ndarray], parts: int) -> list["Points"]:
        """Group the points by label. The label `parts` drops a point. This reorders the points within their blocks."""
        found: list[list[PointBlock]] = [[] for _ in range(parts + 1)]
        for block in self.blocks:
            xyz = block.load()
            labels = label(xyz).astype(np.uint8 if parts < 255 else np.uint16, copy=False)
            if labels.min() == labels.max():
                found[labels[0]].append(block)
                continue
            order = np.argsort(labels, kind="stable")
            for row in xyz:
                row[:] = row.take(order)
            labels = labels.take(order)
            starts = run_starts(labels).tolist()
            for start, stop in zip(starts, [*starts[1:], block.count], strict=True):
                found[labels[start]].append(block.section(xyz, start, stop))
        return [replace(self, blocks=blocks) for blocks in found[:parts]]


class TooScatteredError(Exception):
    """The points fill more than `MAX_CELLS` cells, or span more than can be numbered."""


@dataclass(frozen=True)
class Grid:
    """Equal cells over the bounding box of some points."""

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
    """The occupied cells of a grid, with the points in each. Empty cells are left out, so a far point is cheap."""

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
        """The same points in taller cells, each made from `layers` cells of a column."""
        (dx, dy, dz), (nx, ny, nz) = self.grid.size, self.grid.shape
        layers = min(layers, nz)
        grid = Grid(self.grid.points, (dx, dy, min(dz * layers, 2**32 - 1)), (nx, ny, math.ceil(nz / layers)))
        column = self.keys // nz
        keys = column * grid.shape[2] + (self.keys - column * nz) // layers
        starts = run_starts(keys)
        return Cells(grid, keys[starts], np.add.reduceat(self.counts, starts))

    def columns(self) -> "Cells":
        return self.stacked(self.grid.shape[2])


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


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    changes = np.empty(len(values), bool)
    changes[:1] = True
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return np.flatnonzero(changes)
