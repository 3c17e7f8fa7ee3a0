"""The interface through which raw tiles are read, whatever their format, and the table of readers.

A scan that only reads its cache imports this module, so it must not import numpy or a reader as it loads.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lidaraudit.errors import UnreadableError

if TYPE_CHECKING:
    import numpy as np

READERS = {".las": "lidaraudit.formats.las:open_las", ".laz": "lidaraudit.formats.las:open_las"}
"""For each suffix, the function that takes a path and gives a context manager for a `TileReader`."""
CHUNK_POINTS = 50_000  # the best size for a chunk: it stays in the processor's cache


@dataclass(frozen=True)
class Unit:
    """The unit of a coordinate."""

    name: str
    metres: float | None
    """None for an angle."""


@dataclass(frozen=True)
class Crs:
    """A coordinate reference system. A field is None when the file does not state it."""

    name: str | None = None
    """Its EPSG code where it has one, so that two spellings of one system are equal."""
    horizontal: Unit | None = None
    vertical: Unit | None = None


@dataclass(frozen=True)
class TileChunk:
    """One or more points of a tile. All but `xyz` may be views of a buffer that the next chunk overwrites."""

    xyz: np.ndarray
    """Positions, as a new (3, n) array of `int32`. The caller keeps it, and may reorder it."""
    classes: np.ndarray
    """Class codes, from 0 up."""
    intensity: np.ndarray | None = None
    rgb: Sequence[np.ndarray] = ()
    """One array for each channel."""


class TileReader(ABC):
    """An open raw tile. A subclass sets the attributes and yields the points. Damage raises `UnreadableError`."""

    count: int
    scale: np.ndarray
    offset: np.ndarray
    """World coordinates are `xyz * scale + offset`."""
    crs: Crs = Crs()
    dimensions: frozenset[str] = frozenset()
    """Which of "intensity" and "rgb" its chunks have."""
    format_name: str = "The tile"
    """The subject of a sentence such as "Point format 6 has no colour"."""
    decoder_fault: str = ""
    """A sentence, when SPT's usual reader could not decode this tile."""

    @abstractmethod
    def chunks(self) -> Iterator[TileChunk]:
        """Every point, in the file's order."""

    def header_faults(self, bounds: Sequence[Sequence[float]]) -> Iterable[str]:
        """A clause for each thing that the header gets wrong. It is asked after the last chunk.

        `bounds` are the points' least and greatest world coordinates, or empty when there is no point.
        """
        return ()


def open_tile(path: Path) -> AbstractContextManager[TileReader]:
    """Open a tile with the reader for its suffix."""
    for suffix, function in READERS.items():
        if path.name.lower().endswith(suffix):
            return pkgutil.resolve_name(function)(path)
    raise UnreadableError(f"its suffix is none of {', '.join(READERS)}")


def count_codes(codes: np.ndarray, totals: Counter[int]) -> None:
    """Add how often each code occurs to `totals`."""
    import numpy as np

    codes = np.ascontiguousarray(codes)  # numpy is slow on strided data
    # Comparing with the few codes seen so far is several times faster than `bincount`.
    counts = {code: int(np.count_nonzero(codes == code)) for code in totals} if len(totals) <= 32 else {}
    if sum(counts.values()) != len(codes):
        counts = {code: count for code, count in enumerate(np.bincount(codes).tolist()) if count}
    totals.update(counts)
