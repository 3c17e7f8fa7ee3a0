"""Says which clouds share a batch in training, and draws batches with more of the risky clouds in them.

The caller gives each cloud a *score*, such as the logarithm of its mean crop bound. A batch's score is the sum over its
first `scored` clouds, which are those that get a crop. Drawing in proportion to exp(score) is exponential tilting.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from lidaraudit.replay.epochs import Schedule


@dataclass(frozen=True)
class BatchDistribution:
    """The batches of an epoch that hold `width` clouds: its full ones, or its short last ones."""

    schedule: Schedule
    width: int
    per_epoch: int
    any_order: bool
    """The clouds of a batch get their crops in random order, so `draw` gives them in that order."""

    @property
    def work(self) -> int:
        """Of drawing one batch."""
        return self.width

    def log_mean(self, score: np.ndarray, scored: int) -> float:
        """At least the logarithm of the mean of exp(score), over the batches of training."""
        raise NotImplementedError

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, scored: int) -> np.ndarray:
        """A row of clouds for each of `count` trials, except those that are rejected.

        A trial gives each batch with its chance in training, times exp(score - log_mean).
        """
        raise NotImplementedError

    def _batches_in(self, schedule: Schedule, epochs: int) -> np.ndarray:
        clouds = schedule.specs(0, epochs).clouds.numpy()
        return clouds[(clouds >= 0).sum(1) == self.width, : self.width]

    def _accepted(
        self, random: np.random.Generator, clouds: np.ndarray, score: np.ndarray, scored: int, most: np.ndarray | float
    ) -> np.ndarray:
        """Rejection sampling. `most` is the highest score that each batch could have."""
        clouds = random.permuted(clouds, axis=1) if self.any_order else clouds
        return clouds[random.random(len(clouds)) < np.exp(score[clouds[:, :scored]].sum(1) - most)]


class _ShuffledBatches(BatchDistribution):
    """Every ordered choice of different clouds is as likely as any other."""

    def log_mean(self, score: np.ndarray, scored: int) -> float:
        return float(_subset_sums(score, scored)[scored, -1]) - math.log(math.comb(len(score), scored))

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, scored: int) -> np.ndarray:
        sums, end = _subset_sums(score, scored), np.full(count, len(score))
        clouds = np.empty((count, self.width), np.int64)
        for left in range(scored, 0, -1):  # the highest number first, and then the highest of those below it
            end = np.searchsorted(sums[left], sums[left, end] + np.log1p(-random.random(count))) - 1
            clouds[:, left - 1] = end
        clouds[:, :scored] = random.permuted(clouds[:, :scored], axis=1)
        for slot in range(scored, self.width):  # the rest evenly, from the clouds not yet taken
            cloud = random.integers(len(score) - slot, size=count)
            for taken in np.sort(clouds[:, :slot]).T:
                cloud += cloud >= taken
            clouds[:, slot] = cloud
        return clouds


def _subset_sums(score: np.ndarray, scored: int) -> np.ndarray:
    """At [size, end]: the logarithm of the sum of exp(score) over the sets of that size among clouds below `end`."""
    sums = np.full((scored + 1, len(score) + 1), -np.inf)
    sums[0] = 0
    for size in range(1, scored + 1):
        sums[size, 1:] = np.logaddexp.accumulate(score + sums[size - 1, :-1])
    return sums


class _SequentialBatches(BatchDistribution):
    """Every epoch has the same batches."""

    def log_mean(self, score: np.ndarray, scored: int) -> float:
        return float(logsumexp(self._best(score, scored)[1])) - math.log(self.per_epoch)

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, scored: int) -> np.ndarray:
        clouds, best = self._best(score, scored)
        batch = random.choice(len(best), count, p=np.exp(best - logsumexp(best)))
        return self._accepted(random, clouds[batch], score, scored, best[batch])

    def _best(self, score: np.ndarray, scored: int) -> tuple[np.ndarray, np.ndarray]:
        """The batches, and the highest score that each can have in any order."""
        clouds = self._batches_in(self.schedule, 1)
        scores = -np.sort(-score[clouds]) if self.any_order else score[clouds]
        return clouds, scores[:, :scored].sum(1)


class _BucketedBatches(BatchDistribution):
    """Its batches are known only by making whole epochs, so `log_mean` is that of the worst possible batch."""

    @property
    def work(self) -> int:
        return self.width + len(self.schedule.sizes) // self.per_epoch

    def log_mean(self, score: np.ndarray, scored: int) -> float:
        return float(np.sort(score)[len(score) - scored :].sum())

    def draw(self, random: np.random.Generator, count: int, score: np.ndarray, scored: int) -> np.ndarray:
        clouds = self._batches_in(replace(self.schedule, seed=int(random.integers(2**62))), -(-count // self.per_epoch))
        return self._accepted(random, random.permutation(clouds)[:count], score, scored, self.log_mean(score, scored))


def distributions_of(schedule: Schedule, *, any_order: bool) -> list[BatchDistribution]:
    """The short last batches, where there are any, and the full ones."""
    kind = {"shuffle": _ShuffledBatches, "sequential": _SequentialBatches, "bucket": _BucketedBatches}[
        schedule.batching
    ]
    widths, counts = np.unique((schedule.specs(0, 1).clouds.numpy() >= 0).sum(1), return_counts=True)
    return [kind(schedule, int(width), int(count), any_order) for width, count in zip(widths, counts, strict=True)]
