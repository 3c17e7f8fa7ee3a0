"""What SPT's preprocessing would make of a raw tile, or how it would fail on it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lidaraudit.results.scan import Footprint

PreprocessingCause = Literal[
    "no-points",
    "missing-feature",
    "few-ground-points",
    "no-ground-plane",
    "no-adjacency",
    "two-edges",
    "few-neighbours",
    "segmentation-fault",
    "one-node",
    "single-thread",
    "no-candidates",
]
"""docs/partition.md explains each."""


@dataclass(frozen=True)
class PreprocessingFailure:
    """Where and why SPT would stop."""

    step: str
    raises: str
    """SPT's exception with its type, or "Segmentation fault"."""
    cause: PreprocessingCause
    level: int | None = None
    """The level whose nodes or edges are at fault."""
    count: int | None = None
    """That level's nodes or, for the ground fit, its candidates."""


@dataclass(frozen=True)
class Oracle:
    """The score of a level if each superpoint took its commonest class. The tuples count points, by class."""

    labelled: tuple[int, ...]
    predicted: tuple[int, ...]
    correct: tuple[int, ...]

    @property
    def iou(self) -> tuple[float | None, ...]:
        """None for a class that has no point."""
        counts = zip(self.labelled, self.predicted, self.correct, strict=True)
        return tuple(both / (true + given - both) if true else None for true, given, both in counts)

    @property
    def miou(self) -> float | None:
        """The mean over the classes that are present. None when every point is void."""
        present = [iou for iou in self.iou if iou is not None]
        return sum(present) / len(present) if present else None

    @staticmethod
    def pooled(oracles: Iterable["Oracle"]) -> "Oracle":
        """The oracle of one or more clouds together."""
        columns = zip(*((each.labelled, each.predicted, each.correct) for each in oracles), strict=True)
        return Oracle(*(tuple(map(sum, zip(*column, strict=True))) for column in columns))


@dataclass(frozen=True)
class PartitionRemedy:
    """A change with which a failed sub-tile was preprocessed to the end."""

    settings: tuple[tuple[str, Any], ...]
    """Keys of SPT's stock datamodule with their values, and two names that are not keys.

    "squared_distances" is the square-root patch, and "pcp_threads" means that cut-pursuit needs two or more threads.
    """
    nodes: tuple[int, ...]
    edges: tuple[int, ...]


@dataclass(frozen=True)
class SubtilePartition:
    """The result for one sub-tile, or for one window of a tile."""

    id: str
    """SPT's id of the cloud. A window has the id of its tile."""
    part: int | Footprint
    """The sub-tile's number in SPT's order, from 0, or the window."""
    points: int
    footprint: Footprint | None
    """Where its points lie, in the tile's own coordinates. None when it has none."""
    failure: PreprocessingFailure | None = None
    nodes: tuple[int, ...] = ()
    """From level 0. After a failure, this and the next three hold the levels that were reached."""
    edges: tuple[int, ...] = ()
    """From level 1."""
    oracle: tuple[Oracle, ...] = ()
    """From level 1. Empty without labels."""
    candidates: tuple[int, ...] = ()
    """From level 1: the pairs that were tested for an edge. With only a few, SPT may have none on another machine."""
    seconds: float = 0.0
    """The processor time that it took when it was made."""
    remedies: tuple[PartitionRemedy, ...] | None = None
    """None when none was searched for."""
    cloud: Path | None = None
    """The HDF5 file of its hierarchy, when that was asked for."""

    @property
    def is_complete(self) -> bool:
        """Whether it has a hierarchy. With the cause "single-thread", it has the one that two threads make."""
        return self.failure is None or self.failure.cause == "single-thread"

    @property
    def ratios(self) -> tuple[float, ...]:
        """How many times fewer nodes each level has than the one below, from level 1."""
        return tuple(below / nodes for below, nodes in zip(self.nodes, self.nodes[1:], strict=False))


@dataclass(frozen=True)
class TilePartition:
    """The results for the parts of one tile that were asked for."""

    path: Path
    subtiles: tuple[SubtilePartition, ...]
    unchecked: str = ""
    """Why some or all of them are missing, as a clause: the tile is damaged, or there is too little memory."""
    cached: bool = False
