"""What a replay found, and one failed batch in detail."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lidaraudit.results.findings import Finding, Unknown

Outcome = Literal["ok", "edgeless", "broken"]
Point = tuple[float, float, float]


@dataclass(frozen=True)
class Failure:
    """How a batch failed."""

    outcome: Outcome
    level: int | None
    step: str
    """The transform that did the damage. Empty when the stored clouds were already so."""
    exception: str
    """What SPT would raise. Empty when training would go on silently."""
    raised_in: str
    """The transform that would raise it, or "the model"."""
    key: str = ""
    """The tensor at fault, when the batch was run in full."""

    @property
    def silent(self) -> bool:
        return self.outcome == "edgeless" and not self.exception


@dataclass(frozen=True)
class StepCounts:
    """The batch after one step. Both tuples are indexed by level, from 0."""

    step: str
    nodes: tuple[int, ...]
    edges: tuple[int | None, ...]
    """None where the level has no edge list at all."""


@dataclass(frozen=True)
class Centre:
    """The centre of one crop in a batch."""

    cloud: int
    """Its cloud's place in the batch."""
    world: Point


@dataclass(frozen=True)
class Case:
    """One failed batch."""

    folder: Path | None
    """Where it was saved, with `map.png` inside. None when it was not."""
    split: str
    seed: int
    epoch: int
    batch: int
    failure: Failure
    clouds: tuple[Path, ...]
    blamed: Path
    centres: tuple[Centre, ...]
    radius: float | None
    steps: tuple[StepCounts, ...]


@dataclass(frozen=True)
class Cause:
    """The batches of one split that failed in the same way, with a crop in the same cloud."""

    split: str
    failure: Failure
    cloud: Path
    count: int
    """A batch that was cropped in several clouds counts for each of them."""
    first_epoch: int
    first_batch: int
    place: Point | None
    """The first such crop's centre, in world coordinates."""
    case: Path | None


@dataclass(frozen=True)
class CloudTally:
    """How often the training batches that held one cloud failed."""

    path: Path
    batches: int
    """The training batches that it was in."""
    failures: int
    crashes: int


@dataclass(frozen=True)
class Tally:
    """Counts over the batches of one split."""

    clouds: int
    batches: int
    outcomes: dict[Outcome, int]
    silent: int
    levels: dict[int, int]
    """Failed batches by the level at fault."""

    @property
    def failures(self) -> int:
        return self.batches - self.outcomes["ok"]

    @property
    def crashes(self) -> int:
        return self.failures - self.silent


@dataclass(frozen=True)
class Spread:
    """How one size varies over batches."""

    median: float
    p99: float
    largest: int


@dataclass(frozen=True)
class BatchSizes:
    """What the model would be given, over a sample of one split's batches. Indexed by level; level 0 is points."""

    batches: int
    nodes: tuple[Spread, ...]
    edges: tuple[Spread, ...]
    largest_clouds: tuple[Path, ...]


@dataclass(frozen=True)
class ReplayResult:
    """What a replay ran, and how often its batches failed."""

    seed: int
    device: str
    generation: int
    batching: str
    batch_size: int
    processes: int
    last_batch: int
    """Clouds in each process's last batch of an epoch."""
    epochs_planned: int
    epochs: int
    """Epochs begun: fewer than planned when the run was stopped."""
    stopped: Literal["", "fail-fast", "interrupted"]
    train: Tally
    evaluation: dict[str, Tally]
    """The `val` and `test` chains, each run once."""
    crashed_epochs: int
    """Epochs with at least one training batch that would raise."""
    clouds: tuple[CloudTally, ...]
    """Those with failures, worst first."""
    causes: tuple[Cause, ...]
    """Crashes before silent ones, then the commonest first."""
    cases: tuple[Case, ...]
    findings: tuple[Finding, ...]
    """Damaged clouds, and batches over the budget."""
    not_checked: tuple[str, ...]
    """Sentences that say what this run left out."""
    seconds: float = 0.0
    full_batches: int = 0
    """Batches that also ran on the real tensors."""
    undercounted: tuple[str, ...] = ()
    """The splits in which one of the few full batches failed on its values, so that many more may."""
    sizes: dict[str, BatchSizes] = field(default_factory=dict)
    peak_device_bytes: int | None = None
    unknowns: tuple[Unknown, ...] = ()
    partitioned: int = 0
    """The clouds that lidaraudit made from raw tiles."""

    @property
    def tallies(self) -> dict[str, Tally]:
        return {"train": self.train, **self.evaluation}

    @property
    def failures(self) -> int:
        return sum(tally.failures for tally in self.tallies.values())


@dataclass(frozen=True)
class Reproduction:
    """A saved case, run again."""

    case: Case
    failure: Failure | None
    """None when the batch no longer fails."""
    steps: tuple[StepCounts, ...]
    not_checked: tuple[str, ...] = ()
    in_full: bool = True
    """Whether it ran on the real tensors, and not on the skeleton alone."""
    partitioned: bool = False
    """Some of its clouds were made from raw tiles, so it has no real tensors."""

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        if self.in_full or self.partitioned or self.failure:
            return ()
        reason = "The batch could not be run on the real tensors, so it may still fail there."
        return (Unknown(reason, "Settle what is listed as not checked, and run the case again"),)
