"""Stratified sampling: plain trials of a stratum, the sample that they make, and the 95% interval from all samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaincinv

from lidaraudit.results.replay import Failure
from lidaraudit.results.risk import Chance
from lidaraudit.risk.distributions import BatchDistribution
from lidaraudit.risk.trials import TrialCosts, run_batches
from lidaraudit.skeleton.engine import Engine, FailedSpec

TAIL = 0.025
"""The chance that is left out on each side of an interval."""

UNSEEN = -math.log(TAIL)
"""3.7, the upper limit on the mean of a Poisson count of 0: the failures that a sample with none must allow for."""

_MOST_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class WeightedFailure:
    """A trial that failed. A stratum's weights, summed and divided by its trials, estimate its failures per epoch."""

    failure: Failure
    weight: float
    """The batches in an epoch, times the trial's likelihood ratio."""
    clouds: tuple[int, ...]
    """Those to blame: the cloud of each crop or, with no crop, every cloud of the batch."""

    @staticmethod
    def of(failed: FailedSpec, weight: float, clouds: np.ndarray) -> "WeightedFailure":
        batch = clouds[failed.spec]
        blamed = batch[[centre.cloud for centre in failed.centres]] if failed.centres else batch[batch >= 0]
        return WeightedFailure(failed.failure, float(weight), tuple(blamed.tolist()))


@dataclass(frozen=True)
class TrialResults:
    """What some trials found. A trial whose draw was rejected runs no batch, and counts as not failing."""

    batches: int
    work: int
    failures: list[WeightedFailure]
    max_weight: float
    """The most that a failure could have weighed."""


@dataclass(frozen=True)
class Stratum:
    """A set of possible batches that is sampled on its own. Each possible batch is in exactly one stratum.

    This class runs plain trials, whose likelihood ratio is 1. Its subclasses are in `importance_sampling`.
    """

    distribution: BatchDistribution
    bound: float
    """The calculated bound on its failures per epoch. Infinite when there is none."""

    def run_trials(self, engine: Engine, costs: TrialCosts, random: np.random.Generator, count: int) -> TrialResults:
        clouds = self.distribution.draw(random, count, np.zeros(len(self.distribution.schedule.sizes)), scored=0)
        weight = self.distribution.per_epoch
        failures = [WeightedFailure.of(each, weight, clouds) for each in run_batches(engine, random, clouds)]
        return TrialResults(len(clouds), costs.of_plain(clouds), failures, weight)


@dataclass(frozen=True)
class Moments:
    """One stratum's part of a rate: an estimate from its trials or, where that says more, its calculated bound."""

    mean: float = 0.0
    variance: float = 0.0
    one_more: float = 0.0
    """The most that one more failure could have added to the mean."""
    bound: float = 0.0
    """0 when the trials are used."""

    @property
    def uncertainty(self) -> float:
        """Roughly how far it raises the interval's upper end above the estimate."""
        return 2 * math.sqrt(self.variance) + self.bound + UNSEEN * self.one_more


class StratumSample:
    """The trials of one stratum so far."""

    def __init__(self, stratum: Stratum, seed: Sequence[int]) -> None:
        self.stratum, self.trials, self.work = stratum, 0, 0
        self.failures: list[WeightedFailure] = []
        self._max_weight = 0.0
        self._random = np.random.default_rng(seed)

    def extend(self, engine: Engine, costs: TrialCosts, most: int) -> TrialResults:
        """Run up to `most` more trials. Ctrl-C while they run leaves the sample as it was."""
        count = min(most, _MOST_AT_ONCE)
        results = self.stratum.run_trials(engine, costs, self._random, count)
        results = replace(results, work=results.work + count * self.stratum.distribution.work)
        self._max_weight = max(self._max_weight, results.max_weight)
        self.trials += count
        self.failures += results.failures
        self.work += results.work
        return results

    def moments(self, *, silent: bool = False) -> Moments:
        """Of its crashes, or else of its silent failures."""
        bound = min(self.stratum.bound, self.stratum.distribution.per_epoch)
        weights = np.array([each.weight for each in self.failures if each.failure.silent == silent])
        if not len(weights) and bound * self.trials <= UNSEEN * self._max_weight:
            return Moments(bound=bound)
        total = weights.sum()
        variance = (weights**2).sum() - total**2 / (self.trials + 4)  # the 4 keeps it above 0 when every trial fails
        return Moments(total / self.trials, variance / self.trials**2, one_more=self._max_weight / self.trials)


def rate_of(samples: Sequence[StratumSample], *, silent: bool = False) -> Chance:
    """The sum of the strata's rates, with Fay and Feuer's gamma interval for a weighted sum of rare counts.

    Each end is a quantile of the gamma distribution that has the sum's mean and variance. For the upper end, the sum
    first gets one more failure of the largest weight. The bounds of the strata that rely on theirs are added to it.
    """
    parts = [sample.moments(silent=silent) for sample in samples]
    mean, variance = sum(part.mean for part in parts), sum(part.variance for part in parts)
    one_more, bounds = max(part.one_more for part in parts), sum(part.bound for part in parts)
    high = _gamma_quantile(mean + one_more, variance + one_more**2, 1 - TAIL) + bounds
    return Chance(float(mean), _gamma_quantile(mean, variance, TAIL), float(high))


def _gamma_quantile(mean: float, variance: float, share: float) -> float:
    return float(gammaincinv(mean**2 / variance, share) * variance / mean) if variance > 0 else float(mean)
