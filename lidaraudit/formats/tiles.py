"""The interface through which raw tiles are read, whatever their format, and the table of readers.

A scan that only reads its cache imports this module, so it must not import numpy or a reader as it loads.
"""

from __future__ import annotations

import pkgutil
import stat
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from lidaraudit.errors import UnreadableError

if TYPE_CHECKING:
    import numpy as np

READERS = {
    ".las": "lidaraudit.formats.las:open_las",
    ".laz": "lidaraudit.formats.las:open_las",
    ".ply": "lidaraudit.formats.ply:open_ply",
}
"""For each suffix, the function that takes a path and gives a context manager for a `TileReader`."""
CHUNK_POINTS = 50_000  # the best size for a chunk: it stays in the processor's cache
MAX_POINTS = 2**31 - 1  # SPT cannot index more
MAX_COORDINATE = 1e15  # beyond this, a coordinate, a scale or an offset is damage
MAX_CODES = 4096  # distinct labels in one tile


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
    classes: np.ndarray | None = None
    """Class codes. Like the fields below, they may be negative or floats, NaN included."""
    intensity: np.ndarray | None = None
    rgb: Sequence[np.ndarray] = ()
    """One array for each channel."""


class RescaledError(Exception):
    """A reader found that its points need another scale, and has taken it. Its chunks must be read again."""


class TileReader(ABC):
    """An open raw tile. A subclass sets the attributes and yields the points. Damage raises `UnreadableError`."""

    count: int
    scale: np.ndarray
    offset: np.ndarray
    """World coordinates are `xyz * scale + offset`."""
    crs: Crs = Crs()
    dimensions: frozenset[str] = frozenset()
    """Which of "labels", "intensity" and "rgb" its chunks have."""
    format_name: str = "The tile"
    """The subject of a sentence such as "Point format 6 has no colour"."""
    float_type: str | None = None
    """The dtype that the file keeps world coordinates in, if they are not scaled integers."""
    decoder_fault: str = ""
    """A sentence, when SPT's usual reader could not decode this tile."""

    @abstractmethod
    def chunks(self) -> Iterator[TileChunk]:
        """Every point, in the file's order. The first pass may end in `RescaledError`."""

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


def is_ply(path: Path) -> bool:
    return path.name.lower().endswith(".ply")


def open_regular(path: Path) -> BinaryIO:
    """Open a tile's file, unless it is a pipe or a device, which may never answer."""
    with decoding():
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableError("it is not a regular file")
        return path.open("rb")


def require_countable(count: int) -> None:
    if count > MAX_POINTS:
        raise UnreadableError(f"its header claims {count:,} points, and the limit is {MAX_POINTS:,}")


@contextmanager
def decoding() -> Iterator[None]:
    """Turn what a reader's library raises into `UnreadableError`. A Rust panic is not even an `Exception`."""
    try:
        yield
    except (UnreadableError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except FileNotFoundError as error:
        raise UnreadableError("the file is missing, or is a link to nothing") from error
    except PermissionError as error:
        raise UnreadableError("there is no permission to read it") from error
    except OSError as error:
        raise UnreadableError(f"reading it failed: {error.strerror or error}") from error
    except BaseException as error:
        raise UnreadableError(f"it is damaged or cut short ({type(error).__name__}: {error})") from error


def count_codes(codes: np.ndarray, totals: Counter[int]) -> None:
    """Add how often each code occurs to `totals`. Floats must be finite, and lose their fraction as they do in SPT."""
    import numpy as np

    codes = np.ascontiguousarray(codes)  # numpy is slow on strided data
    if codes.dtype.kind == "f":
        codes = np.trunc(codes).clip(-(2.0**62), 2.0**62)
    # Comparing with the few codes seen so far is several times faster than `bincount`.
    counts = {code: int(np.count_nonzero(codes == code)) for code in totals} if len(totals) <= 32 else {}
    if sum(counts.values()) != len(codes):
        if codes.dtype == np.uint8:
            counts = {code: count for code, count in enumerate(np.bincount(codes).tolist()) if count}
        else:
            values, times = np.unique(codes, return_counts=True)
            counts = dict(zip(map(int, values), times.tolist(), strict=True))
    totals.update(counts)
    if len(totals) > MAX_CODES:
        raise UnreadableError(f"its labels have more than {MAX_CODES:,} distinct values, which is the limit")
