"""The calculated bound: proves an upper limit on the failures per epoch, and chooses the strata that sample them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lidaraudit.progress import Progress
from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.risk.cells import CellRanking, CellRefiner, CentreCells
from lidaraudit.risk.distributions import BatchDistribution, distributions_of
from lidaraudit.risk.importance_sampling import (
    BatchWideCropStratum,
    CoveringCropStratum,
    DisjointCropStratum,
    JoinedCropStratum,
    WholeCloudStratum,
    largest_shares,
    no_repeat_factor,
)
from lidaraudit.risk.patches import patcher_for
from lidaraudit.risk.strata import Stratum
from lidaraudit.risk.thinning import LEAST, Thinning, thinning_of
from lidaraudit.skeleton.links import leaves_out_a_cloud

NEGLIGIBLE = 1e-10
"""Failures per epoch that are not worth any more work."""

_FREE_WORK = 2_000_000
_WORK_PER_CLOUD = 400_000  # spent only while the bound is above what the caller needs
_REFINED_SHARE = 0.97  # of the part of the bound that can still fall, in each round
_SETTLED_SHARE = 0.05  # when no more of the bound than this can fall, refining stops
_MOST_BATCH_BOUND = 4  # with a higher bound on a batch, plain trials tell more than importance sampling
_MOST_NO_REPEAT_FACTOR = 8  # past this, importance sampling would reject too many trials for repeating a centre


@dataclass(frozen=True)
class CalculatedBound:
    """A split's strata, each with its bound, and what is needed to tighten those later."""

    strata: list[Stratum]
    thinning: Thinning | None = None
    cells: CentreCells | None = None
    work: int = 0
    cut_short: bool = False
    """The work ran out while the bound was too high and could still fall."""

    @property
    def bound(self) -> float:
        return sum(stratum.bound for stratum in self.strata)


def calculate_bound(
    prepared: PreparedSplit,
    needed: float,
    effort: float,
    progress: Progress,
    earlier: CalculatedBound | None = None,
    most_work: int = 0,
) -> CalculatedBound:
    """Start with a crop bound of 1 everywhere, and refine the cells that add most to the total, round by round.

    `needed` is the bound that would satisfy the caller. `most_work` replaces the usual limit on the work. An `earlier`
    bound is for the same chain and clouds, in batches at least as large. The work then goes on from its cells, and
    stops as soon as the bound is what is needed.
    """
    engine, thinning = prepared.engine, earlier.thinning if earlier else thinning_of(prepared)
    crop, cells = thinning.shape.crop if thinning else None, earlier.cells if earlier else None
    any_order = engine.chain.traits.rules.shuffles_clouds or bool(crop and not crop.draw.per_cloud)
    unbounded, formulas = [], []
    for distribution in distributions_of(prepared.schedule, any_order=any_order):
        if thinning and (formula := _formula_for(distribution, thinning, prepared)):
            formulas.append(formula)
        else:
            unbounded.append(Stratum(distribution, math.inf))
    if not thinning or not formulas:
        return CalculatedBound(unbounded, thinning, cells)

    refiner = CellRefiner(engine, thinning)
    cells = cells or refiner.first_cells()
    if crop and crop.is_local and not cells.tracks_cover and any(each.cover != "none" for each in formulas):
        if earlier or crop.follows_edges:
            cells = cells.tracking_cover(patcher_for(crop).coverable(engine, 1))
        else:  # the first refinement of a cell of radius crops tells this at no extra cost
            cells = cells.tracking_cover(np.ones(len(prepared.paths), bool))
    # K-hop crops take far more work to bound, which is wasted when a few plain trials find a crash.
    usual = _FREE_WORK if crop and crop.follows_edges else 4 * _FREE_WORK + _WORK_PER_CLOUD * len(prepared.paths)
    most_work, most_once_satisfied = most_work or int(effort * usual), 0 if earlier else effort * _FREE_WORK
    while True:
        terms = [term for formula in formulas for term in formula.terms(cells)]
        bound = sum(bound for bound, _ in terms)
        can_fall = sum(by_cell for _, by_cell in terms) * cells.refinable
        work_left = (most_work if bound > needed else most_once_satisfied) - refiner.work
        settled = can_fall.sum() <= _SETTLED_SHARE * bound
        if bound <= min(needed, NEGLIGIBLE) or work_left <= 0 or settled:
            break
        cells = refiner.refined(cells, _largest_parts(can_fall, 4 * cells["work"], work_left))
        progress("Bounding the risk", min(refiner.work, most_work), most_work)
    strata = [*unbounded, *(stratum for formula in formulas for stratum in formula.strata(cells))]
    return CalculatedBound(strata, thinning, cells, refiner.work, cut_short=bool(bound > needed and not settled))


def _largest_parts(parts: np.ndarray, costs: np.ndarray, work: float) -> np.ndarray:
    """A mask of the cells that make up nearly all of `parts`, the largest first, as far as the work reaches."""
    order = np.argsort(-parts, kind="stable")
    wanted = np.searchsorted(np.cumsum(parts[order]), _REFINED_SHARE * parts.sum())
    mask = np.zeros(len(parts), bool)
    mask[order[: min(wanted, np.searchsorted(np.cumsum(costs[order]), work)) + 1]] = True
    return mask


@dataclass(frozen=True)
class _BoundFormula:
    """Turns crop bounds into a bound on the failures per epoch, for the batches of one width.

    Given its centres, a batch fails with a chance of at most a constant times the product of its crop bounds. This
    averages that product, first over each cloud's centres and then over the clouds that may share a batch.
    """

    distribution: BatchDistribution
    thinning: Thinning
    slots: np.ndarray
    """For each crop, its cloud's place in the batch. All 0 when `batch_wide`. With no crop, a cloud counts as one."""
    power: float
    """The exponent of each crop bound: 1 / k when all k crops may overlap, or else the copies of a cloud."""
    batch_wide: bool = False
    """The centres come from the whole batch (`use_batch: false`), not from one cloud after another."""
    joined: bool = False
    """They are not batch-wide, and some cloud has several crops that may overlap (`disjoint: false`)."""
    cover: str = "none"
    """Whether SPT 3's links are at risk when "any" crop covers its cloud, or "all" do, or "none"."""
    coverable: np.ndarray | None = None
    """The clouds that several joined crops may cover between them. The links are at risk in a batch of only those."""

    def terms(self, cells: CentreCells) -> list[tuple[float, np.ndarray]]:
        """The bound on losing edges, then any on covering a cloud, each with roughly how it divides among the cells."""
        crops, crop_bounds = np.bincount(self.slots), self._crop_bounds(cells)  # `crops` are counted by slot
        factor = self.thinning.factor * self.thinning.centre_factor
        # When k is not a multiple of the batch size, the last cloud gets the remainder as extra crops.
        if self.joined:  # the extra crops only add edges
            return [self._term(cells, CellRanking(cells, crop_bounds, crops[0]).integral, 1, len(crops), factor)]
        factor *= cells.means(crop_bounds).max() ** (crops[-1] - crops[0])  # for the extra crops
        factor *= self.distribution.width if self.batch_wide else 1
        terms = [self._term(cells, crop_bounds, crops[0], len(crops), factor)]
        if self.cover == "any":
            terms.append(self._term(cells, cells.cover_scores, 1, 1, crops[0] * self.thinning.centre_factor))
        return terms

    def strata(self, cells: CentreCells) -> list[Stratum]:
        """A stratum for each term, with importance sampling. Where that would not help, one plain stratum for all."""
        bound, *covering = (bound for bound, _ in self.terms(cells))
        many_repeats = no_repeat_factor(cells.sizes.min(), self.slots) > _MOST_NO_REPEAT_FACTOR
        if many_repeats or bound + sum(covering) >= _MOST_BATCH_BOUND * self.distribution.per_epoch:
            return [Stratum(self.distribution, bound + sum(covering))]
        common = self.distribution, bound, cells, self.slots, self.thinning, self._crop_bounds(cells)
        if not self.thinning.shape.has_local_crop:
            return [WholeCloudStratum(*common)]
        if self.joined:
            return [JoinedCropStratum(*common)]
        if self.batch_wide:
            return [BatchWideCropStratum(*common)]
        return [
            DisjointCropStratum(*common, excluded=cells["covers"] & (self.cover == "any")),
            *(CoveringCropStratum(self.distribution, each, cells, self.slots, self.thinning) for each in covering),
        ]

    def _crop_bounds(self, cells: CentreCells) -> np.ndarray:
        """For each cell, as it counts in these batches. With "any" cover, a covering crop has a term of its own."""
        bounds = np.where(self._always_1(cells), 1, (cells["crop_bound"] ** self.power).clip(LEAST))
        if self.cover == "none":
            return bounds
        return np.where(cells["covers"], 1 if self.cover == "all" else LEAST, bounds)

    def _always_1(self, cells: CentreCells) -> np.ndarray:
        """The cells whose crop bound is 1, however far they are refined."""
        return np.zeros_like(cells["covers"]) if self.coverable is None else self.coverable[cells["cloud"]]

    def _term(
        self, cells: CentreCells, values: np.ndarray, crops: int, clouds: int, factor: float
    ) -> tuple[float, np.ndarray]:
        """`factor` times an epoch's sum of the product of `values`, over `crops` centres in each of `clouds` clouds."""
        means = cells.means(values)
        score = np.log(means) * crops
        if self.batch_wide:
            score += np.log(largest_shares(cells.sizes, self.distribution.width))
        bound = self.distribution.per_epoch * factor * math.exp(self.distribution.log_mean(score, clouds))
        # The split among cells only guides the refinement. A cloud's share is about its chance to be in a failure.
        others = np.logaddexp.reduce(np.sort(score)[: len(score) - clouds + 1])
        by_cloud = np.exp(np.minimum(score - others, 0)) / (means * cells.sizes)
        return bound, bound * by_cloud[cells["cloud"]] * values * cells["count"] * ~self._always_1(cells)


def _formula_for(distribution: BatchDistribution, thinning: Thinning, prepared: PreparedSplit) -> _BoundFormula | None:
    """None when a cloud may have too few nodes for its centres, so that their draw may itself go wrong."""
    crop, width = thinning.shape.crop, distribution.width
    if crop is None:
        return _BoundFormula(distribution, thinning, np.arange(width), 1)
    k = crop.draw.k
    sizes = np.sort([summary.nodes[crop.draw.level] for summary in prepared.engine.skeletons.summaries])
    one_centre = k > 1 and sizes[:width].sum() <= k  # SPT draws no more from so few nodes
    if not crop.is_local:
        copies = 1 if one_centre else crop.copies
        return _BoundFormula(distribution, thinning, np.arange(width), copies) if sizes[0] >= k else None
    batch_wide = not crop.draw.per_cloud and width > 1
    slots = np.zeros(k, np.int64) if batch_wide else np.minimum(np.arange(k) // max(k // width, 1), width - 1)
    most_in_a_cloud = int(np.bincount(slots).max())
    if one_centre or sizes[0] < most_in_a_cloud:
        return None
    overlap = not crop.disjoint and most_in_a_cloud > 1
    power = 1 / k if overlap and batch_wide else 1
    formula = _BoundFormula(distribution, thinning, slots, power, batch_wide, joined=overlap and not batch_wide)
    if not prepared.engine.chain.traits.rules.loses_links or leaves_out_a_cloud(k, width, disjoint=crop.disjoint):
        return formula
    # SPT 3 loses links when one selection covers the whole batch.
    if width == 1 and (crop.disjoint or k == 1):
        return replace(formula, cover="any")
    if k == width:
        return replace(formula, cover="all")
    crops = k - width + 1 if batch_wide else most_in_a_cloud
    return replace(formula, coverable=patcher_for(crop).coverable(prepared.engine, crops))
