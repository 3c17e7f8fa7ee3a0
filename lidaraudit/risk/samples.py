"""What the tries of each stratum found, and the 95% interval that follows from them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv

from lidaraudit.replay.engine import Engine
from lidaraudit.results.replay import Failure
from lidaraudit.results.risk import Chance
from lidaraudit.risk.costs import Costs
from lidaraudit.risk.given import run_batches
from lidaraudit.risk.strata import Stratum

_TAIL = 0.025
_UNSEEN = -math.log(_TAIL)  # the failures that tries which saw none must still allow for
_AT_ONCE = 1 << 12
_LOG_CUTS = np.arange(-400, 64) * math.log(2)


@dataclass(frozen=True)
class Hit:
    failure: Failure
    weight: float
    clouds: tuple[int, ...]
    """The cloud of each crop or, with no crop, of each slot."""


@dataclass(frozen=True)
class Moments:
    """One stratum's part of a rate."""

    mean: float = 0.0
    variance: float = 0.0
    allowance: float = 0.0
    """Calculated, for the batches that tries seldom reach."""
    step: float = 0.0
    """The most that one more failure could have added."""

    @property
    def doubt(self) -> float:
        return 2 * math.sqrt(self.variance) + self.allowance + _UNSEEN * self.step


class Sample:
    def __init__(self, stratum: Stratum, seed: Sequence[int]) -> None:
        self.stratum, self.tries, self.batches, self.work = stratum, 0, 0, 0
        self.hits: list[Hit] = []
        self._random = np.random.default_rng(seed)
        self._ceilings = np.zeros(len(_LOG_CUTS) + 1)  # weighted, and summed by the first cut that is not lighter

    def extend(self, engine: Engine, costs: Costs, most: int) -> None:
        """Make some more tries. Ctrl-C leaves the sample as it was."""
        count = min(most, _AT_ONCE)
        tries = self.stratum.draw(self._random, count)
        hits = []
        for failed in run_batches(engine, self._random, tries.clouds, tries.chosen):
            clouds = tries.clouds[failed.trial]
            blamed = clouds[[centre.cloud for centre in failed.centres]] if failed.centres else clouds
            hits.append(Hit(failed.failure, float(tries.weight[failed.trial]), tuple(blamed.tolist())))
        cut = np.searchsorted(np.exp(_LOG_CUTS), tries.weight)
        ceilings = self._ceilings + np.bincount(cut, tries.weight * tries.ceiling, len(self._ceilings))
        self.tries, self.batches = self.tries + count, self.batches + len(cut)
        self.work += count * self.stratum.deal.work + costs.of(tries.clouds)
        self.hits, self._ceilings = self.hits + hits, ceilings

    def moments(self, *, silent: bool = False) -> Moments:
        bound = min(self.stratum.bound, self.stratum.deal.per_epoch)
        if not self.tries:
            return Moments(allowance=bound)
        weights = np.array([hit.weight for hit in self.hits if hit.failure.silent == silent])
        total, cuts = weights.sum(), np.exp(_LOG_CUTS)
        beyond, heaviest = np.cumsum(self._ceilings[::-1])[::-1][1:], self.stratum.heaviest(cuts)
        # Tries lighter than the cut speak for themselves. For the heavier ones, their ceilings do.
        cut = np.where(cuts >= weights.max(initial=0), beyond + _UNSEEN * heaviest, np.inf).argmin()
        if not total and bound * self.tries <= beyond[cut] + _UNSEEN * heaviest[cut]:
            return Moments(allowance=bound)
        variance = (weights**2).sum() - total**2 / (self.tries + 4)  # the 4 keeps some doubt when every try fails
        return Moments(total / self.tries, variance / self.tries**2, *(x[cut] / self.tries for x in (beyond, heaviest)))


def interval(parts: Sequence[Moments]) -> Chance:
    """Fay and Feuer's gamma interval for a weighted sum of rare counts."""
    mean, variance = sum(part.mean for part in parts), sum(part.variance for part in parts)
    step, allowance = max(part.step for part in parts), sum(part.allowance for part in parts)
    high = _gamma(mean + step, variance + step**2, 1 - _TAIL) + allowance
    return Chance(float(mean), _gamma(mean, variance, _TAIL), float(high))


def _gamma(mean: float, variance: float, share: float) -> float:
    return float(gammaincinv(mean**2 / variance, share) * variance / mean) if variance > 0 else float(mean)
