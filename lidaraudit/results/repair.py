"""What `fix` and `retile` wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lidaraudit.results.risk import Chance

Rejection = Literal["", "too-small", "islands", "unreadable"]


@dataclass(frozen=True)
class Pruned:
    """What one training cloud lost."""

    path: Path
    """The original file."""
    superpoints: int
    voxels: int
    points: int
    """Points of the raw tile, or voxels when the cloud has neither labels nor links to its points."""
    points_before: int
    by_class: Mapping[str, int]
    """Points by training id, or "void"."""
    nodes: tuple[int, ...]
    """The superpoints, as rows of the original's level 1."""


@dataclass(frozen=True)
class Exclusion:
    """A cloud that pruning cannot save."""

    path: Path
    id: str
    split: str
    share: float
    """Its share of the risk that is left."""
    reason: str


@dataclass(frozen=True)
class FixResult:
    """What `fix` changed, and the risk before and after."""

    out: Path | None
    """None for a dry run."""
    dataset: Path | None
    """The copy, at or below `out`."""
    data_dir: Path | None
    """The `data_dir` to give SPT. None when the clouds were not in a dataset tree."""
    pruned: tuple[Pruned, ...]
    kept_share: float
    """The share of the training clouds' voxels that was kept."""
    dropped_level: int | None
    excluded: tuple[Exclusion, ...]
    risk_before: Chance
    """The chance of a crash over the whole run."""
    risk_after: Chance


@dataclass(frozen=True)
class Piece:
    """One file that `retile` wrote."""

    source: Path
    path: Path
    """Below the output folder."""
    points: int | None
    """None for a damaged file."""
    rejected: Rejection = ""


@dataclass(frozen=True)
class RetileResult:
    """The files that `retile` wrote, kept and rejected."""

    out: Path
    min_points: int
    max_points: int
    pieces: tuple[Piece, ...]

    @property
    def kept(self) -> tuple[Piece, ...]:
        return tuple(piece for piece in self.pieces if not piece.rejected)
