"""What the tries of each stratum found, and the 95% interval that follows from them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv

from lidaraudit.results.risk import Chance
from lidaraudit.risk.costs import Costs
from lidaraudit.risk.strata import Stratum, WeightedFailure
from lidaraudit.skeleton.engine import Engine

_TAIL = 0.025
UNSEEN = -math.log(_TAIL)  # the failures that tries which saw none must still allow for
_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Moments:
    """One stratum's part of a rate."""

    mean: float = 0.0
    variance: float = 0.0
    allowance: float = 0.0
    """The calculated bound, where that says more than the tries do."""
    step: float = 0.0
    """The most that one more failure could have added."""

    @property
    def doubt(self) -> float:
        return 2 * math.sqrt(self.variance) + self.allowance + UNSEEN * self.step


class StratumSample:
    def __init__(self, stratum: Stratum, seed: Sequence[int]) -> None:
        self.stratum, self.tries, self.batches, self.work = stratum, 0, 0, 0
        self.hits: list[WeightedFailure] = []
        self._heaviest = 0.0
        self._random = np.random.default_rng(seed)

    def extend(self, engine: Engine, costs: Costs, most: int) -> None:
        """Make some more tries. Ctrl-C while they run leaves the sample as it was."""
        count = min(most, _AT_ONCE)
        outcome = self.stratum.attempt(engine, costs, self._random, count)
        self._heaviest = max(self._heaviest, outcome.heaviest)
        self.tries, self.batches = self.tries + count, self.batches + outcome.batches
        self.hits += outcome.hits
        self.work += count * self.stratum.distribution.work + outcome.work

    def moments(self, *, silent: bool = False) -> Moments:
        bound = min(self.stratum.bound, self.stratum.distribution.per_epoch)
        weights = np.array([hit.weight for hit in self.hits if hit.failure.silent == silent])
        if not len(weights) and bound * self.tries <= UNSEEN * self._heaviest:
            return Moments(allowance=bound)
        total = weights.sum()
        variance = (weights**2).sum() - total**2 / (self.tries + 4)  # the 4 keeps some doubt when every try fails
        return Moments(total / self.tries, variance / self.tries**2, step=self._heaviest / self.tries)


def interval(parts: Sequence[Moments]) -> Chance:
    """Fay and Feuer's gamma interval for a weighted sum of rare counts."""
    mean, variance = sum(part.mean for part in parts), sum(part.variance for part in parts)
    step, allowance = max(part.step for part in parts), sum(part.allowance for part in parts)
    high = _gamma(mean + step, variance + step**2, 1 - _TAIL) + allowance
    return Chance(float(mean), _gamma(mean, variance, _TAIL), float(high))


def _gamma(mean: float, variance: float, share: float) -> float:
    return float(gammaincinv(mean**2 / variance, share) * variance / mean) if variance > 0 else float(mean)
