"""Importance sampling: strata that draw likely failures more often, and weight each by its likelihood ratio.

A trial's weight is the product of up to three ratios:

1. for its clouds and centres, which a *proposal* draws in proportion to their crop bounds, not evenly;
2. for the nodes that it drops, from `conditional_dropout`;
3. for SPT's own weights on centres (`by_size`, `by_class`), which the first leaves out.

A proposal draws centres with replacement, and rejects a trial that repeats one. `no_repeat_factor` corrects for that.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lidaraudit.risk.cells import CellRanking, CentreCells
from lidaraudit.risk.conditional_dropout import WEIGHT_UNIT, DropoutRatios, conditioned, extra_units
from lidaraudit.risk.strata import Stratum, TrialResults, WeightedFailure
from lidaraudit.risk.thinning import Thinning
from lidaraudit.risk.trials import FixedCentres, TrialCosts, new_specs, places, run_batches, run_chain, with_centres
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.skeleton.engine import Engine, FailedSpec
from lidaraudit.skeleton.ragged import Workspace, arange, bounds, pick, run_sums
from lidaraudit.skeleton.sampling import CentreDraw
from lidaraudit.skeleton.shortcut import ChainShape


@dataclass(frozen=True)
class Proposal:
    """The clouds and centres of some trials, drawn with other chances than in training."""

    clouds: np.ndarray
    centres: FixedCentres | None
    weights: np.ndarray
    """For each trial, the batches in an epoch times the likelihood ratio of its clouds and centres."""


@dataclass(frozen=True)
class _ImportanceStratum(Stratum):
    """A stratum that draws its batches from a proposal."""

    cells: CentreCells
    slots: np.ndarray
    """For each crop, its cloud's place in the batch. All 0 when the centres come from the whole batch."""
    thinning: Thinning

    def _weighted(
        self, engine: Engine, proposal: Proposal, failures: list[tuple[FailedSpec, float]], work: int, max_weight: float
    ) -> TrialResults:
        """Multiply the three ratios. Each failure comes with the second, and only failures need the third."""
        failed = np.array([each.spec for each, _ in failures], np.int64)
        weights = proposal.weights[failed] * [ratio for _, ratio in failures]
        if proposal.centres and self.thinning.centre_factor > 1 and failures:
            clouds, centres = proposal.clouds[failed], proposal.centres[failed]
            ratios, nodes = centre_weight_ratios(engine, self.thinning.shape, clouds, centres)
            weights, work = weights * ratios, work + nodes
        weighted = [
            WeightedFailure.of(each, weight, proposal.clouds)
            for (each, _), weight in zip(failures, weights, strict=True)
        ]
        return TrialResults(len(proposal.clouds), work, weighted, float(max_weight))

    @property
    def _unseen_weight(self) -> float:
        """Failures on crops that no trial has met would weigh no more than this on average: about the bound."""
        return self.bound * no_repeat_factor(self.cells.sizes.min(), self.slots).item()


@dataclass(frozen=True)
class WholeCloudStratum(_ImportanceStratum):
    """For a chain with no local crop. Draws clouds in proportion to their crop bounds, then drops nodes on condition.

    Its subclasses, for chains with crops, differ only in their proposals.
    """

    crop_bounds: np.ndarray
    """For each cell. Here a cloud is one cell."""

    def run_trials(self, engine: Engine, costs: TrialCosts, random: np.random.Generator, count: int) -> TrialResults:
        proposal = self._propose(random, count)
        specs = new_specs(random, proposal.clouds)
        ratios = DropoutRatios(specs.streams.to(engine.skeletons.device), self.thinning)
        chain = with_centres(engine, specs, proposal.centres) if proposal.centres else engine.chain
        failed = run_chain(conditioned(chain, self.thinning, ratios), engine, specs)
        failures = [(each, ratio) for each in failed if (ratio := ratios.of(each))]
        largest = proposal.weights * ratios.largest() * self.thinning.centre_factor
        work = costs.of_conditioned(proposal.clouds, ratios.nodes.cpu().numpy())
        return self._weighted(engine, proposal, failures, work, largest.max(initial=self._unseen_weight))

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        score, width = np.log(self.crop_bounds), self.distribution.width
        clouds = self.distribution.draw(random, count, score, width)
        return Proposal(clouds, None, np.exp(self._log_total(score, width) - score[clouds].sum(1)))

    def _log_total(self, score: np.ndarray, scored: int) -> float:
        """The logarithm of the weight for drawing a batch's clouds is this, minus the batch's score."""
        return math.log(self.distribution.per_epoch) + self.distribution.log_mean(score, scored)


@dataclass(frozen=True)
class DisjointCropStratum(WholeCloudStratum):
    """For crops that share no node, as in the stock chain. Each centre is drawn in proportion to its crop bound."""

    excluded: np.ndarray
    """The cells whose batches belong to `CoveringCropStratum`."""

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        sampler, crops = _CentreSampler(self.cells, self.crop_bounds), np.bincount(self.slots)
        score = np.log(sampler.means) * crops[0]
        clouds = self.distribution.draw(random, count, score, len(crops))
        cell, nodes = sampler.draw(random, clouds[:, self.slots])
        centres = FixedCentres(self.slots, nodes)
        kept = centres.all_differ() & ~self.excluded[cell].any(1)
        clouds, cell, cloud = clouds[kept], cell[kept], clouds[kept][:, self.slots]
        log_weight = np.log(sampler.means[cloud] / self.crop_bounds[cell]).sum(1)
        log_weight -= score[clouds[:, : len(crops)]].sum(1)
        log_weight += self._log_total(score, len(crops))
        return Proposal(clouds, centres[kept], np.exp(log_weight) * no_repeat_factor(sampler.sizes[cloud], self.slots))


@dataclass(frozen=True)
class JoinedCropStratum(WholeCloudStratum):
    """For several crops of one cloud that may overlap. A set of centres is drawn in proportion to its least crop bound.

    To do so, each cloud draws a threshold, and then its centres evenly from those whose crop bound is above that.
    """

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        crops = np.bincount(self.slots)
        ranking = CellRanking(self.cells, self.crop_bounds, crops[0])
        thresholds = _CentreSampler(self.cells, ranking.threshold_weights)
        score = np.log(thresholds.means)
        clouds = self.distribution.draw(random, count, score, len(crops))
        cloud, regular = clouds[:, self.slots], len(crops) * crops[0]
        choices = ranking.centres_down_to[thresholds.draw(random, clouds)[0]][:, self.slots]
        choices[:, regular:] = thresholds.sizes[cloud[:, regular:]]  # the last cloud's extra crops may be anywhere
        cell, nodes = ranking.at(cloud, random.integers(choices))
        least = self.crop_bounds[cell[:, :regular]].reshape(len(clouds), len(crops), crops[0]).min(2)
        log_weight = self._log_total(score, len(crops)) - np.log(least).sum(1)
        weights = np.exp(log_weight) * no_repeat_factor(thresholds.sizes[cloud], self.slots)
        centres = FixedCentres(self.slots, nodes)
        kept = centres.all_differ()
        return Proposal(clouds[kept], centres[kept], weights[kept])


@dataclass(frozen=True)
class BatchWideCropStratum(WholeCloudStratum):
    """For centres that come from the whole batch (`use_batch: false`).

    One cloud is drawn by its crop bounds and the rest evenly. Each centre is then drawn from all of them by its bound.
    """

    def _propose(self, random: np.random.Generator, count: int) -> Proposal:
        sampler, crops, width = _CentreSampler(self.cells, self.crop_bounds), len(self.slots), self.distribution.width
        score = np.log(sampler.means) * crops + np.log(largest_shares(sampler.sizes, width))
        clouds = random.permuted(self.distribution.draw(random, count, score, 1), axis=1)
        ends, size = np.cumsum((sampler.means * sampler.sizes)[clouds], 1), sampler.sizes[clouds].sum(1, keepdims=True)
        slots = (ends[:, None, :-1] <= random.random((len(clouds), crops, 1)) * ends[:, None, -1:]).sum(2)
        cell, nodes = sampler.draw(random, np.take_along_axis(clouds, slots, 1))
        # Any cloud of the batch may have been the one that was drawn by its crop bounds.
        log_weight = self._log_total(score, 1) + math.log(width) - np.logaddexp.reduce(score[clouds], 1)
        log_weight += np.log(ends[:, -1:] / size / self.crop_bounds[cell]).sum(1)
        centres = FixedCentres(slots, nodes)
        kept = centres.all_differ()
        return Proposal(clouds[kept], centres[kept], (np.exp(log_weight) * no_repeat_factor(size, self.slots))[kept])


@dataclass(frozen=True)
class CoveringCropStratum(_ImportanceStratum):
    """For SPT 3's batches of one cloud in which some crop may cover it, and so lose a link.

    One centre is drawn from the cells that may cover, and the others evenly. Nodes are dropped as in training.
    """

    def run_trials(self, engine: Engine, costs: TrialCosts, random: np.random.Generator, count: int) -> TrialResults:
        covers = self.cells["covers"]
        covering = _CentreSampler(self.cells, self.cells.cover_scores)
        clouds = self.distribution.draw(random, count, np.log(covering.means), 1)
        cell, nodes = _CentreSampler(self.cells, np.ones(len(covers))).draw(random, clouds[:, self.slots])
        forced = np.arange(len(clouds)), random.integers(len(self.slots), size=len(clouds))
        cell[forced], nodes[forced] = covering.draw(random, clouds[:, 0])
        centres = FixedCentres(self.slots, nodes)
        kept = centres.all_differ() & covers[cell].any(1)
        clouds, total = clouds[kept], self.bound / self.thinning.centre_factor
        # Any covering centre of the batch may have been the forced one.
        weights = total * no_repeat_factor(covering.sizes[clouds], self.slots) / covers[cell[kept]].sum(1)
        proposal = Proposal(clouds, centres[kept], weights)
        failures = [(each, 1.0) for each in run_batches(engine, random, clouds, proposal.centres)]
        return self._weighted(engine, proposal, failures, costs.of_plain(clouds), self._unseen_weight)


class _CentreSampler:
    """Draws a centre of a given cloud, in proportion to its cell's value."""

    def __init__(self, cells: CentreCells, values: np.ndarray) -> None:
        self._cells, self.means, self.sizes = cells, cells.means(values), cells.sizes
        # Each cloud's chances sum to 1, so cloud `c` has the running sums from `c` to `c + 1`.
        self._ends = np.cumsum(values * cells["count"] / (self.means * self.sizes)[cells["cloud"]])
        self._first = np.searchsorted(cells["cloud"], np.arange(len(self.sizes) + 1))

    def draw(self, random: np.random.Generator, cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the node."""
        cell = np.searchsorted(self._ends, cloud + random.random(cloud.shape))
        cell = cell.clip(self._first[cloud], self._first[cloud + 1] - 1)
        return cell, self._cells["first"][cell] + random.integers(self._cells["count"][cell])


def no_repeat_factor(sizes: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """How much likelier some different centres are without replacement than with. Each comes from `sizes` nodes."""
    return (sizes / (sizes - (np.arange(len(slots)) - np.searchsorted(slots, slots)))).prod(-1)


def largest_shares(sizes: np.ndarray, width: int) -> np.ndarray:
    """The largest share of a batch's nodes that each cloud can have."""
    return sizes / (sizes + np.sort(sizes)[: width - 1].sum())


def centre_weight_ratios(
    engine: Engine, shape: ChainShape, clouds: np.ndarray, centres: FixedCentres
) -> tuple[np.ndarray, int]:
    """How much likelier each batch's centres are with SPT's weights than in an even draw, and the work that took."""
    assert shape.crop is not None
    pieces = _extra_weights(engine, shape, shape.crop.draw, clouds, centres)
    centre_extra, cloud_extra, cloud_size = (np.concatenate(each) for each in zip(*pieces, strict=True))
    slots, weight = centres.slots_by_batch, 1 + centre_extra / WEIGHT_UNIT
    # By batch and slot: the nodes that are still to be drawn from, and their weight.
    nodes, total = cloud_size.copy(), cloud_size + cloud_extra / WEIGHT_UNIT
    if not shape.crop.draw.per_cloud:
        slots, nodes, total = 0 * slots, nodes.sum(1, keepdims=True), total.sum(1, keepdims=True)
    ratios = np.ones(len(clouds))
    for crop in range(slots.shape[1]):
        pool = np.arange(len(clouds)), slots[:, crop]
        ratios *= weight[:, crop] / total[pool] * nodes[pool]
        nodes[pool] -= 1
        total[pool] -= weight[:, crop]
    return ratios, int(cloud_size.sum())


def _extra_weights(
    engine: Engine, shape: ChainShape, draw: CentreDraw, clouds: np.ndarray, centres: FixedCentres
) -> list[list[np.ndarray]]:
    """For each piece of the batches: the `extra_units` of each centre and of each cloud, and each cloud's nodes."""
    level, (slots, nodes) = draw.level, centres.tensors(engine.skeletons.device)

    def weigh(piece: BatchSpecs, workspace: Workspace) -> list[np.ndarray]:
        batches = shape.up_to_crop(engine.start(piece, workspace)).with_rows()
        extra = extra_units(draw.weights.of(batches, level))
        starts = bounds(batches.rows[level].part, piece.clouds.numel())
        rows = places(batches, level, pick(slots, piece.streams), pick(nodes, piece.streams))
        columns = pick(extra, rows), run_sums(extra, starts), starts.diff()
        return [each.view(len(piece), -1).cpu().numpy() for each in columns]

    numbered = BatchSpecs(torch.tensor(clouds).to(slots.device), arange(len(clouds), slots))
    return [tables for _, tables in engine.pacer().map(weigh, numbered)]
