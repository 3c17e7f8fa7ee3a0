"""What the checks are given: one measured file, or all of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from lidaraudit.checks.facts import CloudFacts, TileFacts
from lidaraudit.results.findings import Finding
from lidaraudit.spt.dataset.files import Dataset

FactsT = TypeVar("FactsT", covariant=True)


@dataclass(frozen=True)
class Scanned(Generic[FactsT]):
    path: Path
    split: str
    id: str
    facts: FactsT
    linked: bool = False
    """It is another split's cloud, seen through a link or the user's list. Its own faults are reported there."""


ScannedTile = Scanned[TileFacts]
ScannedCloud = Scanned[CloudFacts]


@dataclass(frozen=True)
class ScannedDataset:
    dataset: Dataset
    tiles: list[ScannedTile]
    clouds: list[ScannedCloud]
    """Like `tiles`, those that could be read."""
    findings: list[Finding]
    """Those made so far, so that one fault need not be reported twice."""
