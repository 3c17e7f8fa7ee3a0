"""What a scan found, and what it learned about the dataset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lidaraudit.results.findings import Finding, Unknown

Kind = Literal["tile", "cloud"]
Footprint = tuple[float, float, float, float]
"""World coordinates: least X, least Y, greatest X, greatest Y."""


@dataclass(frozen=True)
class FileSummary:
    """What one tile or cloud holds."""

    path: Path
    split: str
    kind: Kind
    points: int | None = None
    """A tile's points, or a cloud's nodes at its lowest level. None when the file is unreadable."""
    footprint: Footprint | None = None
    """None when the file is unreadable or empty, or is a cloud that does not store its world offset."""
    density: float | None = None
    """Points per square metre of the ground that holds any. None when that cannot be known."""
    classes: dict[int, int] = field(default_factory=dict)
    """Points by class: a tile's LAS codes, or a cloud's training ids, of which the highest possible is void."""
    nodes: dict[int, int] = field(default_factory=dict)
    """A cloud's nodes by level."""
    units: str | None = None
    """A tile's horizontal unit as its CRS names it, such as "metre", "foot", "US survey foot" or "degree"."""
    crs: str | None = None
    layout: str | None = None
    """The SPT version whose layout a cloud has."""


@dataclass(frozen=True)
class SplitSummary:
    """The tiles, or the clouds, of one split."""

    split: str
    kind: Kind
    files: int
    unreadable: int
    points: int
    density: float | None
    """The median over its files."""
    classes: dict[int, int]
    nodes: dict[int, int]

    @property
    def class_shares(self) -> dict[int, float]:
        total = sum(self.classes.values())
        return {label: count / total for label, count in self.classes.items()}


@dataclass(frozen=True)
class Skipped:
    """A check that did not run, or did not run in full."""

    check: str
    reason: str
    """A clause that reads on from "skipped: ", such as "it needs --config"."""


@dataclass(frozen=True)
class PartitionCounts:
    """How much of SPT's preprocessing a scan ran, among the sub-tiles that lack a cloud."""

    partitioned: int
    not_partitioned: int
    windows: int
    """Of sub-tiles that looked ordinary."""
    close_calls: tuple[str, ...] = ()
    """The ids of the sub-tiles that succeeded with so few candidates for an edge that SPT may have none."""


@dataclass(frozen=True)
class PreprocessingTrials:
    """What a scan learned by running SPT's preprocessing."""

    findings: tuple[Finding, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    counts: PartitionCounts | None = None
    interrupted: bool = False
    points: int = 0
    voxels: int = 0
    """That those points made, in the sub-tiles and windows that were tried."""


@dataclass(frozen=True)
class ScanResult:
    """The findings of a scan, and a summary of the files that it read."""

    findings: tuple[Finding, ...]
    """Errors first, then by check and path."""
    files: tuple[FileSummary, ...]
    """Those that were read, in the dataset's order."""
    splits: tuple[SplitSummary, ...]
    skipped: tuple[Skipped, ...]
    not_checked: tuple[str, ...]
    """Sentences that say what else this run left out."""
    files_planned: int
    """More than `len(files)` when the run was stopped."""
    cached: int
    """Files whose result came from the cache."""
    stopped: Literal["", "interrupted"]
    seconds: float
    unknowns: tuple[Unknown, ...] = ()
    class_names: dict[Kind, dict[int, str]] = field(default_factory=dict)
    """The user's name for each class code of the tiles, and for each training id of the clouds. Void is marked."""
    unmapped: tuple[Path, ...] = ()
    """The tiles whose labels were not checked, for want of a label map."""
    partition: PartitionCounts | None = None
    """None when no tile lacks a cloud, or the partition could not be run."""

    def class_title(self, kind: Kind, label: int) -> str:
        """A class as a table shows it: its number, and its name where it has one."""
        return f"{label} {self.class_names.get(kind, {}).get(label, '')}".rstrip()
