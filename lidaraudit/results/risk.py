"""The forecast for a training run: how likely a crash is, where it comes from, and what would prevent it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lidaraudit.results.findings import Finding, Unknown, unconfirmed_list
from lidaraudit.results.replay import Failure, Point
from lidaraudit.settings.values import MAX_EFFORT

RiskVerdict = Literal["below", "above", "undecided"]
RemedyKind = Literal["override", "source", "data"]


@dataclass(frozen=True)
class Chance:
    """An estimate with its 95% interval."""

    estimate: float = 0.0
    """0 when no trial failed, which does not mean that none can."""
    low: float = 0.0
    high: float = 0.0

    @property
    def seen(self) -> bool:
        return self.estimate > 0

    @property
    def value(self) -> float:
        """The figure to quote: the estimate or, when no trial failed, the bound."""
        return self.estimate if self.seen else self.high

    def repeated(self, times: float) -> "Chance":
        """The chance of happening at least once in that many independent tries."""
        return Chance(*(-math.expm1(times * math.log1p(-p)) if p < 1 else 1.0 for p in self._figures))

    def either(self, other: "Chance") -> "Chance":
        """The chance of this or an independent event."""
        return Chance(*(min(p + q * (1 - p), 1.0) for p, q in zip(self._figures, other._figures, strict=True)))

    def against(self, limit: float) -> RiskVerdict:
        return "below" if self.high <= limit else "above" if self.low > limit else "undecided"

    @property
    def _figures(self) -> tuple[float, float, float]:
        return self.estimate, self.low, self.high


@dataclass(frozen=True)
class DangerousCentre:
    """A node at which a crop can start and then fail."""

    level: int
    node: int
    """Its row at that level, as stored in the file."""
    world: Point
    chance: float
    """The chance that a batch made of its crop alone would fail, silently or not."""


@dataclass(frozen=True)
class CloudRisk:
    """One cloud's part in the risk."""

    path: Path
    split: str
    share: float
    """Its share of the crashes that the run is expected to meet."""
    centres: tuple[DangerousCentre, ...] = ()
    """The most dangerous first."""
    outline: tuple[tuple[float, float], ...] = ()
    """World XY of some of its superpoints, to draw the centres against."""


@dataclass(frozen=True)
class CauseRisk:
    """The share of the risk that comes from one kind of failure."""

    split: str
    failure: Failure
    share: float


@dataclass(frozen=True)
class Remedy:
    """A change that lowers the risk, and the risk that was measured after it."""

    name: str
    kind: RemedyKind
    summary: str
    change: str
    """Exactly what to pass, edit or run."""
    per_epoch: Chance
    per_run: Chance


@dataclass(frozen=True)
class LastBatchRisk:
    """The run's risk if its last batch held another number of clouds."""

    size: int
    per_run: Chance
    cloud: Path | None
    """The cloud with the largest share of that batch's crashes. None when no trial crashed."""


@dataclass(frozen=True)
class RiskResult:
    """The forecast for one training run."""

    epochs: int
    max_risk: float
    per_epoch: Chance
    """The chance of at least one crash, in training or in validation."""
    per_run: Chance
    """Over all the epochs and the test that follows them."""
    silent: Chance = Chance()
    """Training batches per epoch that lose a level's edges and raise nothing. A rate, so it may pass 1."""
    calculated: float | None = None
    """The bound on a training epoch that calculation gives with no trial, where the chain allows one."""
    trials: int = 0
    clouds: tuple[CloudRisk, ...] = ()
    """Largest share first."""
    causes: tuple[CauseRisk, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    """Cheapest first."""
    training_clouds: int = 0
    batch_size: int = 0
    last_batch: int = 0
    other_last_batch: LastBatchRisk | None = None
    """Of the other sizes that were asked about, the first with which the run is not shown to be below the limit."""
    seed: int = 0
    crs: str | None = None
    """The CRS of the centres' world coordinates, when raw tiles give it."""
    interrupted: bool = False
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    seconds: float = 0.0
    effort: float = 1.0
    unrun_chains: tuple[Unknown, ...] = ()
    """The validation and test chains that are not in the forecast."""
    partitioned: int = 0
    """The clouds that lidaraudit made from raw tiles. With any, the risk is for an equivalent partition."""

    @property
    def verdict(self) -> RiskVerdict:
        return self.per_run.against(self.max_risk)

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        limit = f"the limit of {100 * self.max_risk:g}%"
        if self.verdict == "undecided":
            reason = f"The forecast could not decide whether the risk is above {limit}."
            if self.effort >= MAX_EFFORT:
                return (*self.unrun_chains, Unknown(reason, "Apply one of the remedies, and run this again"))
            more = ("--effort", f"{min(max(10 * self.effort, 1), MAX_EFFORT):g}")
            return (*self.unrun_chains, Unknown(reason, "Spend more work on the forecast", more))
        if other := self.other_last_batch:
            above = other.per_run.against(self.max_risk) == "above"
            harm = f"the risk {'would' if above else 'might'} be above {limit}"
            return (*self.unrun_chains, unconfirmed_list(self.training_clouds, other.size, harm, other.cloud))
        return self.unrun_chains

    @property
    def median_epoch(self) -> int | None:
        """The epoch by which half of all runs have crashed, counted from 1. A lower bound when no trial failed."""
        chance = self.per_epoch.value
        if chance >= 1:
            return 1
        return max(math.ceil(math.log(0.5) / math.log1p(-chance)), 1) if chance else None
