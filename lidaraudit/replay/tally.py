"""Counts one split's batches, and groups the failed ones by cause. Memory does not grow with the epochs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lidaraudit.results.replay import Cause, Centre, CloudTally, Failure, Outcome, Tally


@dataclass(frozen=True)
class FailedBatch:
    """One batch of a run that failed."""

    split: str
    epoch: int
    batch: int
    clouds: tuple[int, ...]
    failure: Failure
    centres: tuple[Centre, ...] = ()
    culprits: tuple[int, ...] = ()
    """Places in the batch, when the fault is known to lie in those clouds."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What its runner needs to save it as a case."""

    @property
    def suspects(self) -> list[int]:
        """Its culprits, or else the clouds that it was cropped in or, with no crop, all of them."""
        slots = self.culprits or [centre.cloud for centre in self.centres]
        return list(dict.fromkeys([self.clouds[slot] for slot in slots] or self.clouds))


class BatchCounter:
    """Counts one split's batches, which must come in order. Clouds are numbered as in `paths`."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        self.paths, self._sizes = paths, sizes
        self.batches = self.crashed_epochs = 0
        self._last_crashed_epoch = -1
        self._seen = np.zeros(len(paths), np.int64)
        self._failures: Counter[Failure] = Counter()
        self._blamed: Counter[tuple[Failure, int]] = Counter()
        self._first: dict[tuple[Failure, int], FailedBatch] = {}

    def add_batches(self, clouds: np.ndarray) -> None:
        """Batches that were run, failed or not: a row of clouds each, which ends in -1 when short."""
        self.batches += len(clouds)
        self._seen += np.bincount(clouds[clouds >= 0], minlength=len(self.paths))

    def add_failure(self, failed: FailedBatch) -> None:
        self._failures[failed.failure] += 1
        for cloud in failed.suspects:
            self._blamed[failed.failure, cloud] += 1
            self._first.setdefault((failed.failure, cloud), failed)
        if not failed.failure.silent and failed.epoch != self._last_crashed_epoch:
            self.crashed_epochs += 1
            self._last_crashed_epoch = failed.epoch

    def tally(self) -> Tally:
        outcomes: dict[Outcome, int] = {"ok": self.batches - self._failures.total(), "edgeless": 0, "broken": 0}
        levels: Counter[int] = Counter()
        for failure, count in self._failures.items():
            outcomes[failure.outcome] += count
            if failure.level is not None:
                levels[failure.level] += count
        silent = sum(count for failure, count in self._failures.items() if failure.silent)
        return Tally(len(self.paths), self.batches, outcomes, silent, dict(sorted(levels.items())))

    def clouds(self) -> list[CloudTally]:
        """Those with failures, worst first. Between equals the smaller cloud is the likelier culprit."""
        failures: Counter[int] = Counter()
        crashes: Counter[int] = Counter()
        for (failure, cloud), count in self._blamed.items():
            failures[cloud] += count
            crashes[cloud] += 0 if failure.silent else count
        worst = sorted(failures, key=lambda cloud: (-crashes[cloud], -failures[cloud], self._sizes[cloud], cloud))
        return [CloudTally(self.paths[at], int(self._seen[at]), failures[at], crashes[at]) for at in worst]

    def causes(self) -> list[tuple[Cause, FailedBatch]]:
        """Each with the first batch that showed it: crashes first, then the commonest."""
        rank = {tally.path: place for place, tally in enumerate(self.clouds())}
        causes = []
        for (failure, cloud), count in self._blamed.items():
            first = self._first[failure, cloud]
            place = next((centre.world for centre in first.centres if first.clouds[centre.cloud] == cloud), None)
            cause = Cause(first.split, failure, self.paths[cloud], count, first.epoch, first.batch, place, None)
            causes.append((cause, first))
        return sorted(causes, key=lambda pair: (pair[0].failure.silent, -pair[0].count, rank[pair[0].cloud]))
