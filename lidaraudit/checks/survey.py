"""What the checks are given: one measured file, or all of them."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from lidaraudit.checks.facts import CloudFacts, TileFacts
from lidaraudit.dataset.files import Dataset
from lidaraudit.findings import Finding

FactsT = TypeVar("FactsT", covariant=True)
Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class Scanned(Generic[FactsT]):
    path: Path
    split: str
    id: str
    facts: FactsT
    linked: bool = False
    """It is another split's cloud, seen through a link or the user's list. Its own faults are reported there."""


Tile = Scanned[TileFacts]
Cloud = Scanned[CloudFacts]


@dataclass(frozen=True)
class Survey:
    dataset: Dataset
    tiles: list[Tile]
    clouds: list[Cloud]
    """Like `tiles`, those that could be read."""
    findings: list[Finding]
    """Those made so far, so that one fault need not be reported twice."""


def commonest(values: Iterable[Value]) -> tuple[Value, int]:
    """The majority's value and its count. In a tie, the one that comes first."""
    return Counter(values).most_common(1)[0]
