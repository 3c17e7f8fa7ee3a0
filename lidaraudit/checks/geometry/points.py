"""A tile's positions, kept as the file's integers so that the file is decoded once however often they are visited."""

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
BLOCK = 50_000  # points worked on at once: few enough for the processor's cache


@dataclass(frozen=True)
class PointBlock:
    """Some points, with the box round them."""

    load: Callable[[], np.ndarray]
    """A writable (3, n) array of `int32`."""
    count: int
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, xyz: np.ndarray, load: Callable[[], np.ndarray] | None = None) -> "PointBlock":
        return cls(load or (lambda: xyz), xyz.shape[1], xyz.min(axis=1), xyz.max(axis=1))

    def section(self, xyz: np.ndarray, start: int, stop: int) -> "PointBlock":
        """Part of this block, whose points `xyz` are."""
        return PointBlock.of(xyz[:, start:stop], lambda: self.load()[:, start:stop])


class PointStore(ExitStack):
    """Collects blocks, which stay valid until it is closed."""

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
            file.write(xyz.data)
            file.flush()
        except OSError as error:
            cause = f"{error.strerror or error}. Set TMPDIR to a folder with room for 12 bytes a point"
            raise AuditError(f"Cannot write a temporary file for a large tile: {cause}.") from error
        # Mapped afresh for each visit, so that its pages never add up in this process.
        return lambda: np.asarray(np.memmap(file, np.int32, "r+", offset, shape))


@dataclass(frozen=True)
class Points:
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

    def split(self, label: Callable[[np.ndarray], np.ndarray], parts: int) -> list["Points"]:
        """The points of each label below `parts`. This reorders the points within their blocks."""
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
            starts = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()]
            for start, stop in zip(starts, [*starts[1:], block.count], strict=True):
                found[labels[start]].append(block.section(xyz, start, stop))
        return [replace(self, blocks=blocks) for blocks in found[:parts]]
