"""The kinds of batch that an epoch has, and how their clouds are dealt.

A cloud has a logarithmic score, and a batch scores the sum over its first few slots. `log_mean` is at least the
logarithm of the mean of exp(score). `draw` tries `count` times, and gives each batch its chance in training times
exp(score - log_mean): a try may give none.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from lidaraudit.replay.epochs import Schedule


@dataclass(frozen=True)
class BatchDistribution:
    schedule: Schedule
    width: int
    per_epoch: int
    any_order: bool
    """The slots take their turns in random order, so `draw` gives them in that order."""

    @property
    def work(self) -> int:
        """Of one try, in the units of a crop's nodes."""
        return self.width

    def log_mean(self, score: np.ndarray, slots: int) -> float:
        raise NotImplementedError

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, slots: int) -> np.ndarray:
        raise NotImplementedError

    def _dealt(self, schedule: Schedule, epochs: int) -> np.ndarray:
        clouds = schedule.specs(0, epochs).clouds.numpy()
        return clouds[(clouds >= 0).sum(1) == self.width, : self.width]

    def _accepted(
        self, random: np.random.Generator, clouds: np.ndarray, score: np.ndarray, slots: int, most: np.ndarray | float
    ) -> np.ndarray:
        clouds = random.permuted(clouds, axis=1) if self.any_order else clouds
        return clouds[random.random(len(clouds)) < np.exp(score[clouds[:, :slots]].sum(1) - most)]


class Shuffled(BatchDistribution):
    """Every ordered choice of different clouds is as likely as any other."""

    def log_mean(self, score: np.ndarray, slots: int) -> float:
        return float(_subset_sums(score, slots)[slots, -1]) - math.log(math.comb(len(score), slots))

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, slots: int) -> np.ndarray:
        sums, end = _subset_sums(score, slots), np.full(count, len(score))
        clouds = np.empty((count, self.width), np.int64)
        for left in range(slots, 0, -1):  # the highest number first, and then the highest of those below it
            end = np.searchsorted(sums[left], sums[left, end] + np.log1p(-random.random(count))) - 1
            clouds[:, left - 1] = end
        clouds[:, :slots] = random.permuted(clouds[:, :slots], axis=1)
        for slot in range(slots, self.width):
            cloud = random.integers(len(score) - slot, size=count)
            for taken in np.sort(clouds[:, :slot]).T:
                cloud += cloud >= taken
            clouds[:, slot] = cloud
        return clouds


def _subset_sums(score: np.ndarray, slots: int) -> np.ndarray:
    """At [size, end]: the logarithm of the sum of exp(score) over the sets of that size among clouds below `end`."""
    sums = np.full((slots + 1, len(score) + 1), -np.inf)
    sums[0] = 0
    for size in range(1, slots + 1):
        sums[size, 1:] = np.logaddexp.accumulate(score + sums[size - 1, :-1])
    return sums


class Fixed(BatchDistribution):
    """Every epoch has the same batches."""

    def log_mean(self, score: np.ndarray, slots: int) -> float:
        return float(logsumexp(self._best(score, slots)[1])) - math.log(self.per_epoch)

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, slots: int) -> np.ndarray:
        clouds, best = self._best(score, slots)
        batch = random.choice(len(best), count, p=np.exp(best - logsumexp(best)))
        return self._accepted(random, clouds[batch], score, slots, best[batch])

    def _best(self, score: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
        clouds = self._dealt(self.schedule, 1)
        scores = -np.sort(-score[clouds]) if self.any_order else score[clouds]
        return clouds, scores[:, :slots].sum(1)


class Bucketed(BatchDistribution):
    """Its batches are known only by dealing epochs, so the bound is for the worst that there could be."""

    @property
    def work(self) -> int:
        return self.width + len(self.schedule.sizes) // self.per_epoch

    def log_mean(self, score: np.ndarray, slots: int) -> float:
        return float(np.sort(score)[len(score) - slots :].sum())

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, slots: int) -> np.ndarray:
        clouds = self._dealt(replace(self.schedule, seed=int(random.integers(2**62))), -(-count // self.per_epoch))
        return self._accepted(random, random.permutation(clouds)[:count], score, slots, self.log_mean(score, slots))


def distributions_of(schedule: Schedule, *, any_order: bool) -> list[BatchDistribution]:
    """The short last batches, where there are any, and the full ones."""
    kind = {"shuffle": Shuffled, "sequential": Fixed, "bucket": Bucketed}[schedule.batching]
    widths, counts = np.unique((schedule.specs(0, 1).clouds.numpy() >= 0).sum(1), return_counts=True)
    return [kind(schedule, int(width), int(count), any_order) for width, count in zip(widths, counts, strict=True)]
