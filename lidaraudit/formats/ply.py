"""Read PLY tiles in chunks, with their coordinates turned into integers such as LAS has."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.ply_fields import colour_fields, intensity_field, label_field, position_fields
from lidaraudit.formats.ply_rows import PlyRows
from lidaraudit.formats.tiles import (
    MAX_COORDINATE,
    RescaledError,
    TileChunk,
    TileReader,
    decoding,
    open_regular,
    require_countable,
)
from lidaraudit.wording import counted, joined

# Coordinates are rounded to a number of decimals, so points that came from LAS keep their exact places.
_DECIMALS = 4
_DECIMALS_OF_DEGREES = 9  # for X and Y of a tile that is less than one unit across
_REACH = 2e9  # integers each side of the offset


@contextmanager
def open_ply(path: Path) -> Iterator["PlyReader"]:
    """Open a PLY file. Opening and reading raise `UnreadableError`."""
    with open_regular(path) as file:
        with decoding():
            tile = PlyReader(file)
        yield tile


class PlyReader(TileReader):
    """An open PLY file. Its header has no bounds, so the scale is a guess until every point has been seen."""

    def __init__(self, file: BinaryIO) -> None:
        self._rows = rows = PlyRows(file)
        self.count, names = rows.points.count, rows.dtype.names
        require_countable(self.count)
        self._axes, self._labels = position_fields(names), label_field(names)
        self._intensity, self._rgb = intensity_field(names), colour_fields(names)
        found = {"labels": self._labels, "intensity": self._intensity, "rgb": self._rgb}
        self.dimensions = frozenset(dimension for dimension, fields in found.items() if fields)
        self.format_name = f"The PLY file, with the fields {joined(names, 12)},"
        self.float_type = "float32" if all(rows.dtype[axis].char == "f" for axis in self._axes) else "float64"
        self._use(np.full(3, _DECIMALS), np.zeros(3))
        self._placed = False
        for number, line in enumerate(rows.header.splitlines(), 1):
            if not line.isascii():
                self.decoder_fault = f"Line {number} of the header is not ASCII, so plyfile raises UnicodeDecodeError."
                break

    def chunks(self) -> Iterator[TileChunk]:
        low, high, fits = np.full(3, np.inf), np.full(3, -np.inf), True
        for rows, world, least, greatest in self._finite_rows():
            low, high = np.minimum(low, least), np.maximum(high, greatest)
            if not self._placed:
                self.offset, self._placed = np.rint(low), True
            if fits := fits and (np.maximum(high - self.offset, self.offset - low) < _REACH * self.scale).all():
                world -= self.offset[:, None]
                world *= 10.0 ** self._decimals[:, None]
                yield TileChunk(
                    np.rint(world, out=world).astype(np.int32),
                    _native(rows[self._labels]) if self._labels else None,
                    _native(rows[self._intensity]) if self._intensity else None,
                    [rows[name] for name in self._rgb],
                )
        if self.count and not np.array_equal(decimals := _decimals_for(high - low), self._decimals):
            self._use(decimals, low)
            raise RescaledError

    def header_faults(self, bounds: Sequence[Sequence[float]]) -> Iterator[str]:
        if self._rows.surplus:
            yield f"the header counts {counted(self.count, 'point')}, but the file holds {self._rows.surplus} more"

    def _use(self, decimals: np.ndarray, corner: np.ndarray) -> None:
        self._decimals, self.scale = decimals, np.array([float(f"1e{-each}") for each in decimals])
        whole = np.maximum(self.scale, 1)
        self.offset = np.rint(corner / whole) * whole

    def _finite_rows(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Each chunk's rows, their (3, n) world coordinates, and the least and the greatest of those."""
        done, bad, example, buffer = 0, 0, "", np.empty((3, 0))
        batches = iter(self._rows)
        while True:
            with decoding():
                rows = next(batches, None)
            if rows is None:
                break
            buffer = buffer if buffer.shape[1] == len(rows) else np.empty((3, len(rows)))
            with np.errstate(invalid="ignore"):  # damage may leave a signalling NaN
                for values, axis in zip(buffer, self._axes, strict=True):
                    values[:] = rows[axis]
                least, greatest = buffer.min(axis=1), buffer.max(axis=1)
            if not np.abs([least, greatest]).max() < MAX_COORDINATE:
                found = np.flatnonzero(~(np.abs(buffer) < MAX_COORDINATE).all(axis=0))
                place = ", ".join(f"{value:.10g}" for value in buffer[:, found[0]])
                bad, example = bad + len(found), example or f"point {done + found[0] + 1:,} is at {place}"
            elif not bad:
                yield rows, buffer, least, greatest
            done += len(rows)
        if bad:
            raise UnreadableError(
                f"the coordinates of {counted(bad, 'point')} are NaN, infinite or out of all range: {example}"
            )


def _decimals_for(extent: np.ndarray) -> np.ndarray:
    """How many decimals each axis keeps. Only the extent decides, so copies in any order get the same integers."""
    decimals = np.minimum(_DECIMALS, np.floor(np.log10(0.99 * _REACH / (extent + 1)))).astype(int)
    if extent[:2].max() < 1:
        decimals[:2] = _DECIMALS_OF_DEGREES
    return decimals


def _native(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("="), copy=False)
