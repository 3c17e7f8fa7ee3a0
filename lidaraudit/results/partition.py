"""What SPT's preprocessing would make of a raw tile, or how it would fail on it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lidaraudit.results.scan import Footprint
from lidaraudit.wording import commonest

if TYPE_CHECKING:
    import numpy as np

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


RECOMMENDED_RATIOS = ((30.0, 50.0), (3.0, 10.0))
"""The shrink ratios that SPT's author aims at: from level 0 to 1, and at each level after that."""


def recommended_ratio(level: int) -> tuple[float, float]:
    return RECOMMENDED_RATIOS[level > 1]


def is_recommended(level: int, ratio: float) -> bool:
    low, high = recommended_ratio(level)
    return low <= ratio <= high


@dataclass(frozen=True)
class PartitionFigures:
    """The totals of some sub-tiles, windows or stored clouds. Those that fail are counted, and otherwise left out."""

    count: int
    failed: int
    nodes: tuple[int, ...]
    """From level 0. The rest start at level 1."""
    edges: tuple[int, ...]
    ratios: tuple[float | None, ...]
    """None where no cloud has both levels."""
    oracle: tuple[Oracle, ...]

    @staticmethod
    def of(parts: Iterable[SubtilePartition]) -> "PartitionFigures":
        parts = list(parts)
        whole = [part for part in parts if part.is_complete]
        nodes, edges = (
            tuple(map(sum, zip_longest(*rows, fillvalue=0)))
            for rows in ([part.nodes for part in whole], [part.edges for part in whole])
        )
        ratios, oracle = [], []
        for level in range(1, len(nodes)):
            reached = [part for part in whole if level < len(part.nodes)]
            pairs = [part.nodes[level - 1 : level + 1] for part in reached if part.nodes[level - 1]]
            above = sum(pair[1] for pair in pairs)
            ratios.append(sum(pair[0] for pair in pairs) / above if above else None)
            if scored := [part.oracle[level - 1] for part in reached if level <= len(part.oracle)]:
                classes = commonest(len(each.labelled) for each in scored)[0]  # a stray cloud may have others
                oracle.append(Oracle.pooled(each for each in scored if len(each.labelled) == classes))
        failed = sum(part.failure is not None for part in parts)
        return PartitionFigures(len(parts), failed, nodes, edges, tuple(ratios), tuple(oracle))

    @property
    def is_recommended(self) -> bool:
        return bool(self.ratios) and all(is_recommended(n, ratio or 0) for n, ratio in enumerate(self.ratios, 1))


def parts_of(tiles: Iterable[TilePartition]) -> list[SubtilePartition]:
    return [part for tile in tiles for part in tile.subtiles]


@dataclass(frozen=True, eq=False)
class SuperpointView:
    """A sample of one cloud's lowest nodes, lowest first, for a picture from above."""

    id: str
    xy: "np.ndarray"
    superpoints: "dict[int, np.ndarray]"
    """By level, the superpoint that each belongs to."""


@dataclass(frozen=True)
class PartitionResult:
    """What the `partition` command measured."""

    tiles: tuple[TilePartition, ...]
    """The raw tiles that it got to, in the dataset's order."""
    clouds: tuple[TilePartition, ...]
    """The stored clouds, each as a tile of one part. A level that a cloud does not store has 0 nodes."""
    files_planned: int
    class_names: tuple[str, ...] = ()
    view: SuperpointView | None = None
    seconds: float = 0.0
    tune_command: tuple[str, ...] = ()


@dataclass(frozen=True)
class TunedSetting:
    """One setting that tuning changes."""

    name: str
    """Its key in SPT's stock datamodule."""
    current: Any
    proposed: Any


@dataclass(frozen=True)
class TuningResult:
    """The settings that `partition --tune` proposes, and how they compare with the current ones."""

    changes: tuple[TunedSetting, ...]
    """Empty when the search found nothing better."""
    current: PartitionFigures
    proposed: PartitionFigures
    every_tile: bool
    """Both are of the whole dataset. Otherwise they are of its smallest and sparsest sub-tiles, and of windows that the
    search did not see, and the ratios are estimates for the whole."""
    searched_share: float
    """Of the dataset's voxels."""
    notes: tuple[str, ...] = ()
    """Sentences that say why another setting changes, or why the ratios are not the recommended ones."""
    overrides: tuple[str, ...] = ()
    next_command: tuple[str, ...] = ()
