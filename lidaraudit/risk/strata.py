"""The ways in which an epoch's batches are tried. Together the strata hold each possible batch exactly once."""

import math
from dataclasses import dataclass

import numpy as np

from lidaraudit.results.replay import Failure
from lidaraudit.risk.cells import CentreCells
from lidaraudit.risk.costs import Costs
from lidaraudit.risk.distributions import BatchDistribution
from lidaraudit.risk.fixed_centres import FixedCentres, centred, failures_of, new_trials, run_batches, weighted_ratios
from lidaraudit.risk.importance_sampling import LikelihoodRatios, steered
from lidaraudit.risk.joined import Ranking
from lidaraudit.risk.thinning import Thinning
from lidaraudit.skeleton.engine import Engine, FailedSpec


@dataclass(frozen=True)
class WeightedFailure:
    failure: Failure
    weight: float
    """What it adds to the failures per epoch, before dividing by the tries."""
    clouds: tuple[int, ...]
    """The cloud of each crop or, with no crop, of each slot."""

    @staticmethod
    def of(failed: FailedSpec, weight: float, clouds: np.ndarray) -> "WeightedFailure":
        batch = clouds[failed.spec]
        blamed = batch[[centre.cloud for centre in failed.centres]] if failed.centres else batch[batch >= 0]
        return WeightedFailure(failed.failure, float(weight), tuple(blamed.tolist()))


@dataclass(frozen=True)
class TrialResult:
    """Of some tries. Those that gave no batch count as not failing."""

    batches: int
    work: int
    hits: list[WeightedFailure]
    heaviest: float
    """The most that a failure could have weighed."""


@dataclass(frozen=True)
class Stratum:
    """Batches drawn as in training."""

    distribution: BatchDistribution
    bound: float
    """On its failures per epoch, by calculation."""

    def attempt(self, engine: Engine, costs: Costs, random: np.random.Generator, count: int) -> TrialResult:
        clouds = self.distribution.draw(random, count, np.zeros(len(self.distribution.schedule.sizes)), 0)
        hits = [
            WeightedFailure.of(each, self.distribution.per_epoch, clouds)
            for each in run_batches(engine, random, clouds, None)
        ]
        return TrialResult(len(clouds), costs.of(clouds), hits, self.distribution.per_epoch)


class _Centres:
    """Draws centres in proportion to their cell's score."""

    def __init__(self, cells: CentreCells, score: np.ndarray) -> None:
        self.cells, self.means, self.sizes = cells, cells.means(score), cells.sizes
        self._ends = np.cumsum(score * cells["count"] / (self.means * self.sizes)[cells["cloud"]])
        self._first = np.searchsorted(cells["cloud"], np.arange(len(self.sizes) + 1))

    def draw(self, random: np.random.Generator, cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the node."""
        cell = np.searchsorted(self._ends, cloud + random.random(cloud.shape))
        cell = cell.clip(self._first[cloud], self._first[cloud + 1] - 1)
        return cell, self.cells["first"][cell] + random.integers(self.cells["count"][cell])


def redraw_factor(sizes: np.ndarray, pools: np.ndarray) -> np.ndarray:
    """How much likelier some different centres are in SPT's draw than in one that may repeat a centre."""
    return (sizes / (sizes - (np.arange(len(pools)) - np.searchsorted(pools, pools)))).prod(-1)


def _all_differ(chosen: FixedCentres) -> np.ndarray:
    return (np.diff(np.sort(chosen.slots << 32 | chosen.nodes)) != 0).all(1)


def pooled_shares(sizes: np.ndarray, width: int) -> np.ndarray:
    """The most that each cloud can have of the nodes of a batch."""
    return sizes / (sizes + np.sort(sizes)[: width - 1].sum())


@dataclass(frozen=True)
class Proposal:
    """Batches that were drawn with other chances than in training."""

    clouds: np.ndarray
    chosen: FixedCentres | None
    weights: np.ndarray
    """The batches per epoch that each stands for, before dividing by the tries, if centres have no weights."""


@dataclass(frozen=True)
class _Proposed(Stratum):
    """A stratum that chooses its own batches, and weights them by their likelihood ratios."""

    cells: CentreCells
    slots: np.ndarray
    """For each turn, the pool that gives its centre: a cloud of the batch, or 0 when they are pooled."""
    thinning: Thinning

    def _outcome(
        self, engine: Engine, proposal: Proposal, failures: list[tuple[FailedSpec, float]], work: int, heaviest: float
    ) -> TrialResult:
        """Each failure comes with the likelihood ratio of its draws of nodes."""
        failed = np.array([each.spec for each, _ in failures], np.int64)
        weights = proposal.weights[failed] * [ratio for _, ratio in failures]
        if proposal.chosen and self.thinning.centre_factor > 1 and failures:  # the other batches' ratios count for 0
            ratios, nodes = weighted_ratios(
                engine, self.thinning.shape, proposal.clouds[failed], proposal.chosen[failed]
            )
            weights, work = weights * ratios, work + nodes
        hits = [
            WeightedFailure.of(each, weight, proposal.clouds)
            for (each, _), weight in zip(failures, weights, strict=True)
        ]
        return TrialResult(len(proposal.clouds), work, hits, float(heaviest))

    @property
    def _mean_heaviest(self) -> float:
        """Whatever crops no try has met, their tries would weigh no more than this on average."""
        return self.bound * redraw_factor(self.cells.sizes.min(), self.slots).item()


@dataclass(frozen=True)
class Steered(_Proposed):
    """Whole clouds drawn in proportion to their danger, and then draws of nodes that are bent towards failure."""

    danger: np.ndarray

    def attempt(self, engine: Engine, costs: Costs, random: np.random.Generator, count: int) -> TrialResult:
        proposal = self._propose(random, count)
        trials = new_trials(random, proposal.clouds)
        ledger = LikelihoodRatios(trials.streams.to(engine.skeletons.device), self.thinning)
        chain = centred(engine, trials, proposal.chosen) if proposal.chosen else engine.chain
        failures = [
            (each, bend)
            for each in failures_of(steered(chain, self.thinning, ledger), engine, trials)
            if (bend := ledger.weigh(each.spec, each.failure))
        ]
        heaviest = (proposal.weights * ledger.most() * self.thinning.centre_factor).max(initial=self._mean_heaviest)
        work = costs.of_steered(proposal.clouds, ledger.nodes.cpu().numpy())
        return self._outcome(engine, proposal, failures, work, heaviest)

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        score, width = np.log(self.danger), self.distribution.width
        clouds = self.distribution.draw(random, count, score, width)
        return Proposal(clouds, None, np.exp(self._log_total(score, width) - score[clouds].sum(1)))

    def _log_total(self, score: np.ndarray, slots: int) -> float:
        return math.log(self.distribution.per_epoch) + self.distribution.log_mean(score, slots)


@dataclass(frozen=True)
class Sparse(Steered):
    """As `Steered`, with crops: each cloud's centres are drawn in proportion to their danger too."""

    elsewhere: np.ndarray
    """The cells whose batches belong to `Covering`."""

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        centres, owed = _Centres(self.cells, self.danger), np.bincount(self.slots)
        score = np.log(centres.means) * owed[0]
        clouds = self.distribution.draw(random, count, score, len(owed))
        cell, nodes = centres.draw(random, clouds[:, self.slots])
        kept = _all_differ(chosen := FixedCentres(self.slots, nodes)) & ~self.elsewhere[cell].any(1)
        clouds, cell, cloud = clouds[kept], cell[kept], clouds[kept][:, self.slots]
        ratio = np.log(centres.means[cloud] / self.danger[cell]).sum(1) - score[clouds[:, : len(owed)]].sum(1)
        ratio += self._log_total(score, len(owed))
        return Proposal(clouds, chosen[kept], np.exp(ratio) * redraw_factor(centres.sizes[cloud], self.slots))


@dataclass(frozen=True)
class Joined(Steered):
    """As `Sparse`, for joined crops: a cloud's centres are drawn evenly from those above a random danger."""

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        owed = np.bincount(self.slots)
        ranking = Ranking(self.cells, self.danger, owed[0])
        thresholds = _Centres(self.cells, ranking.thresholds)
        score = np.log(thresholds.means)
        clouds = self.distribution.draw(random, count, score, len(owed))
        cloud, steered_turns = clouds[:, self.slots], len(owed) * owed[0]
        reach = ranking.reach[thresholds.draw(random, clouds)[0]][:, self.slots]
        reach[:, steered_turns:] = thresholds.sizes[cloud[:, steered_turns:]]  # the last cloud's extra crops
        cell, nodes = ranking.at(cloud, random.integers(reach))
        least = self.danger[cell[:, :steered_turns]].reshape(len(clouds), len(owed), owed[0]).min(2)
        ratio = self._log_total(score, len(owed)) - np.log(least).sum(1)
        kept = _all_differ(chosen := FixedCentres(self.slots, nodes))
        weights = np.exp(ratio) * redraw_factor(thresholds.sizes[cloud], self.slots)
        return Proposal(clouds[kept], chosen[kept], weights[kept])


@dataclass(frozen=True)
class Pooled(Steered):
    """As `Sparse`, for centres from the whole batch. One cloud is drawn by its danger, and the rest evenly."""

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        centres, crops, width = _Centres(self.cells, self.danger), len(self.slots), self.distribution.width
        score = np.log(centres.means) * crops + np.log(pooled_shares(centres.sizes, width))
        clouds = random.permuted(self.distribution.draw(random, count, score, 1), axis=1)
        ends, size = np.cumsum((centres.means * centres.sizes)[clouds], 1), centres.sizes[clouds].sum(1, keepdims=True)
        slots = (ends[:, None, :-1] <= random.random((len(clouds), crops, 1)) * ends[:, None, -1:]).sum(2)
        cell, nodes = centres.draw(random, np.take_along_axis(clouds, slots, 1))
        kept = _all_differ(chosen := FixedCentres(slots, nodes))
        # Any cloud of the batch may have been the one that was drawn by its danger.
        ratio = self._log_total(score, 1) + math.log(width) - np.logaddexp.reduce(score[clouds], 1)
        ratio += np.log(ends[:, -1:] / size / self.danger[cell]).sum(1)
        return Proposal(clouds[kept], chosen[kept], (np.exp(ratio) * redraw_factor(size, self.slots))[kept])


@dataclass(frozen=True)
class Covering(_Proposed):
    """Batches of one cloud, with at least one crop that may cover it."""

    def attempt(self, engine: Engine, costs: Costs, random: np.random.Generator, count: int) -> TrialResult:
        covers, crops = self.cells["covers"], len(self.slots)
        among, anywhere = _Centres(self.cells, cover_scores(self.cells)), _Centres(self.cells, np.ones(len(covers)))
        clouds = self.distribution.draw(random, count, np.log(among.means), 1)
        cell, nodes = anywhere.draw(random, clouds[:, self.slots])
        forced = np.arange(len(clouds)), random.integers(crops, size=len(clouds))
        cell[forced], nodes[forced] = among.draw(random, clouds[:, 0])
        kept = _all_differ(chosen := FixedCentres(self.slots, nodes)) & covers[cell].any(1)
        clouds, total = clouds[kept], self.bound / self.thinning.centre_factor
        weights = total * redraw_factor(among.sizes[clouds], self.slots) / covers[cell[kept]].sum(1)
        proposal = Proposal(clouds, chosen[kept], weights)
        failures = [(each, 1.0) for each in run_batches(engine, random, clouds, proposal.chosen)]
        return self._outcome(engine, proposal, failures, costs.of(clouds), self._mean_heaviest)


def cover_scores(cells: CentreCells) -> np.ndarray:
    return np.maximum(cells["covers"], 1e-30)
