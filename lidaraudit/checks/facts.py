"""What is measured in each file. Workers send it back, the cache keeps it, and the checks judge it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.tiles import Crs
from lidaraudit.results.findings import Fault
from lidaraudit.results.replay import Point
from lidaraudit.results.scan import Footprint
from lidaraudit.spt.collate import KeyLayout

FEWEST_POINTS = 3  # a plane needs three
COVER = 16  # cells along each side of a cover
ALL_CELLS = 2 ** (COVER * COVER) - 1
WINDOW_VOXELS = 80_000  # twice what makes a sub-tile small, so that a window seldom fails for its size alone


@dataclass(frozen=True)
class Cover:
    """The ground that a file has points on, as a coarse grid over its bounding box."""

    footprint: Footprint
    cells: int = ALL_CELLS
    """Bit `x * COVER + y` is set where that cell of the footprint has any."""

    @classmethod
    def of(cls, footprint: Footprint, table: Iterable[Iterable[bool]]) -> "Cover":
        return cls(footprint, sum(1 << bit for bit, filled in enumerate(chain.from_iterable(table)) if filled))

    @property
    def area(self) -> float:
        x0, y0, x1, y1 = self.footprint
        return (x1 - x0) * (y1 - y0) * self.cells.bit_count() / COVER**2

    def holds(self, x: float, y: float) -> bool:
        """Whether it has points in the cell of a place. The place must be inside its footprint."""
        x0, y0, x1, y1 = self.footprint
        return bool(self.cells >> int((x - x0) / (x1 - x0) * COVER) * COVER + int((y - y0) / (y1 - y0) * COVER) & 1)


@dataclass(frozen=True)
class Island:
    """A group of points that lies far from the rest, and its most central point."""

    size: int
    place: Point


@dataclass(frozen=True)
class Islands:
    """How many islands there are, how many points they have in all, and the largest few."""

    groups: int
    size: int
    largest: tuple[Island, ...]


@dataclass(frozen=True)
class FailedFit:
    """A ground fit that has too few candidates."""

    candidates: int
    lowest: Point


@dataclass(frozen=True)
class Structure:
    """What a sub-tile offers the partition, as far as a coarse grid shows."""

    voxels: int
    """An estimate."""
    tall_share: float
    """The share of them in columns that hold more than bare ground."""
    detached: float
    """The share of the positions' variance that lies between the two sides of an empty band."""
    window: Footprint
    """About `WINDOW_VOXELS` of its middle."""


@dataclass(frozen=True)
class SubTile:
    """A sub-tile, or the whole tile when it is not cut. Lengths are in metres."""

    name: str
    """SPT's suffix for it, such as "TILE_1-2_OF_3-3". Empty for a whole tile."""
    points: int
    area: float = 0.0
    """The area of the grid columns that hold points. Zero when its shape was not measured."""
    local_density: float = 0.0
    """The density at its median point."""
    islands: Islands | None = None
    failed_fit: FailedFit | None = None
    relief: tuple[float, Point] | None = None
    """How far the terrain rises and falls about its best plane, and a place that is far from that plane."""
    structure: Structure | None = None
    """Measured only for a config that has a `pre_transform`."""


@dataclass(frozen=True)
class ArrayFacts:
    """One array that the user's reader gave."""

    type: str
    rows: int
    non_finite: int
    """The rows that hold NaN or infinity."""


class ReaderError(UnreadableError):
    """The user's own reader failed on a tile."""


@dataclass(frozen=True)
class TileFacts:
    """What is measured in a raw tile. `TileReader` explains the fields that it has too."""

    points: int
    crs: Crs
    format_name: str
    header_faults: tuple[str, ...]
    dimensions: frozenset[str]
    classes: dict[int, int] = field(default_factory=dict)
    """The number of points with each class code, which may be negative. Empty when it has no labels."""
    greatest: dict[str, float] = field(default_factory=dict)
    """The greatest value of each dimension that the config uses."""
    constant: frozenset[str] = frozenset()
    """Those of the same dimensions that have one value at every point."""
    saturated: int = 0
    """The number of points with an intensity far above the config's `max_intensity`."""
    non_finite: dict[str, int] = field(default_factory=dict)
    """The number of points with NaN or infinity, in the labels and in the dimensions that the config uses."""
    rounding: tuple[str, float] | None = None
    """As for a cloud. It is looked for only where the file keeps world coordinates as floats."""
    decoder_fault: str = ""
    duplicates: int | None = None
    """None when there are plainly too few to matter."""
    cover: Cover | None = None
    fingerprint: tuple[float, ...] = ()
    """Equal for two files with the same points, in any order or encoding."""
    looks_like_degrees: bool = False
    parts: tuple[SubTile, ...] = ()
    """Empty when the tile has too few points, or is in degrees."""
    unmeasured: str = ""
    """Why some checks of its shape could not run."""
    reader: dict[str, ArrayFacts] | None = None
    """The arrays that the user's own reader gave. The points are then its points, and `classes` are training ids."""

    @property
    def density(self) -> float | None:
        area = sum(part.area for part in self.parts)
        return sum(part.points for part in self.parts if part.area) / area if area else None


@dataclass(frozen=True)
class CloudFacts:
    """What is measured in a preprocessed cloud."""

    key_layout: KeyLayout
    nodes: dict[int, int]
    edges: dict[int, int | None]
    """From level 1 up. None where there is no edge list."""
    hierarchy_faults: tuple[Fault, ...]
    edge_faults: tuple[Fault, ...]
    non_finite: tuple[Fault, ...]
    label_widths: dict[int, int]
    classes: dict[int, int]
    fingerprint: tuple[float, ...]
    loader_faults: tuple[Fault, ...] = ()
    """What SPT's loader raises on. A fault of the whole file has no key."""
    needs_newer_torch: tuple[Fault, ...] = ()
    constant_colours: tuple[Fault, ...] = ()
    cover: Cover | None = None
    """None when the cloud does not store where it is."""
    density: float | None = None
    islands: Islands | None = None
    rounding: tuple[str, float] | None = None
    """The axis along which positions are most coarsely rounded, and the step."""
    unmeasured: str = ""

    @property
    def void(self) -> int:
        """The id of void in `classes`, which is the last column of the labels."""
        return self.label_widths[max(self.label_widths)] - 1

    @property
    def generation(self) -> int:
        return int(self.key_layout.layout[0])


Facts = TileFacts | CloudFacts | UnreadableError
