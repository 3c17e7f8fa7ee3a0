"""Bound each kind of batch by calculation, looking closer only where that lowers the total."""

import math
from dataclasses import dataclass

import numpy as np

from lidaraudit.chain.crops import RadiusCrop
from lidaraudit.progress import Progress
from lidaraudit.replay.stage import Stage
from lidaraudit.risk.cells import Cells, Surveyor
from lidaraudit.risk.deals import Deal, deals_of
from lidaraudit.risk.strata import Covering, Sparse, Stratum, cover_scores, redraw_factor
from lidaraudit.risk.thinning import Thinning, thinning_of
from lidaraudit.risk.witnesses import LEAST

NEGLIGIBLE = 1e-10
"""Failures per epoch that are not worth any more work."""

# Work is counted in nodes looked at, never in seconds, so that a result depends on the seed alone.
_FREE_WORK = 2_000_000
_WORK_PER_CLOUD = 400_000  # spent only while the bound is above what the caller needs
_REFINED_SHARE = 0.97  # of the part of the bound that can still fall, in each round
_SETTLED_SHARE = 0.05
_MOST_STEERED = 4  # with a higher bound on a batch, plain tries tell more
_MOST_REDRAW_FACTOR = 8  # past this, too many steered tries would repeat a centre


@dataclass(frozen=True)
class _Kind:
    """What is known about the crops of one kind of batch."""

    deal: Deal
    thinning: Thinning
    slots: np.ndarray
    factor: float
    power: float
    """Joined crops in one cloud may overlap, so together they count as one."""
    cover: str
    """Whether SPT 3's links are at risk when "any" crop covers its cloud, or "all" do, or "none"."""
    steerable: bool

    def danger(self, cells: Cells) -> np.ndarray:
        danger = cells["danger"] ** self.power
        return (
            danger if self.cover == "none" else np.where(cells["covers"], 1 if self.cover == "all" else LEAST, danger)
        )

    def terms(self, cells: Cells) -> list[tuple[float, np.ndarray]]:
        """The bound on sparse crops, then any on covering ones, each with roughly how it divides among the cells."""
        owed, danger = np.bincount(self.slots), self.danger(cells)
        extra = cells.means(danger).max() ** (owed[-1] - owed[0])
        terms = [self._term(cells, danger, owed[0], len(owed), self.factor * extra)]
        if self.cover == "any":
            terms.append(self._term(cells, cover_scores(cells), 1, 1, owed[0] * (1 if self.steerable else math.e**2)))
        return terms

    def _term(self, cells: Cells, values: np.ndarray, each: int, slots: int, factor: float) -> tuple[float, np.ndarray]:
        means = cells.means(values)
        score = np.log(means) * each
        bound = self.deal.per_epoch * factor * math.exp(self.deal.log_mean(score, slots))
        others = np.logaddexp.reduce(np.sort(score)[: len(score) - slots + 1])
        cloud = np.exp(np.minimum(score - others, 0)) / (means * np.bincount(cells["cloud"], cells["count"]))
        return bound, bound * cloud[cells["cloud"]] * values * cells["count"]

    def strata(self, cells: Cells) -> list[Stratum]:
        sparse, *covering = (bound for bound, _ in self.terms(cells))
        if not self.steerable or sparse + sum(covering) >= _MOST_STEERED * self.deal.per_epoch:
            return [Stratum(self.deal, sparse + sum(covering))]
        elsewhere = cells["covers"] & (self.cover == "any")
        return [
            Sparse(self.deal, sparse, cells, self.danger(cells), elsewhere, self.slots, self.thinning),
            *(Covering(self.deal, bound, cells, self.slots) for bound in covering),
        ]


def _kind_of(deal: Deal, thinning: Thinning, stage: Stage) -> _Kind | None:
    """None when the draw of centres may itself go wrong, or nothing says that SPT 3 gets its links back."""
    crop, width = thinning.crop, deal.width
    sizes = np.sort([summary.nodes[1] for summary in stage.engine.skeletons.summaries])
    if not isinstance(crop, RadiusCrop):
        whole = _Kind(deal, thinning, np.arange(width), thinning.factor, 1, "none", steerable=False)
        return whole if crop is None or sizes[0] >= crop.draw.k else None
    k = crop.draw.k
    pooled = not crop.draw.per_cloud and width > 1  # no worse than all k from the batch's worst cloud
    slots = np.zeros(k, np.int64) if pooled else np.minimum(np.arange(k) // max(k // width, 1), width - 1)
    most = np.bincount(slots).max()
    if (k > 1 and sizes[:width].sum() <= k) or sizes[0] < most:
        return None
    cover = "none"
    if stage.engine.chain.setting.rules.skips_unchanged_levels:
        if width == 1 and (crop.disjoint or k == 1):
            cover = "any"
        elif not crop.disjoint and k >= width:
            if k > width or pooled:
                return None
            cover = "all"
    steerable = not pooled and not crop.draw.weights.kinds and redraw_factor(sizes[0], slots) <= _MOST_REDRAW_FACTOR
    factor = thinning.factor * math.exp(crop.draw.weights.kinds) * (width if pooled else 1)
    return _Kind(deal, thinning, slots, factor, 1 if crop.disjoint else 1 / most, cover, bool(steerable))


@dataclass(frozen=True)
class Survey:
    strata: list[Stratum]
    cells: Cells | None = None

    @property
    def bound(self) -> float:
        return sum(stratum.bound for stratum in self.strata)


def survey(stage: Stage, needed: float, effort: float, progress: Progress) -> Survey:
    """`needed` is the bound on the failures per epoch that would satisfy the caller."""
    thinning, rules = thinning_of(stage), stage.engine.chain.setting.rules
    pooled = thinning and thinning.crop and not thinning.crop.draw.per_cloud
    deals = deals_of(stage.schedule, any_order=bool(rules.shuffles_clouds or pooled))
    found = [(deal, thinning and _kind_of(deal, thinning, stage)) for deal in deals]
    plain, kinds = [Stratum(deal, math.inf) for deal, kind in found if not kind], [kind for _, kind in found if kind]
    if not thinning or not kinds:
        return Survey(plain)
    surveyor = Surveyor(stage.engine, thinning, minds_cover=any(kind.cover != "none" for kind in kinds))
    cells = surveyor.first_cells()
    most = int(effort * (4 * _FREE_WORK + _WORK_PER_CLOUD * len(stage.paths)))
    while True:
        terms = [term for kind in kinds for term in kind.terms(cells)]
        bound, part = sum(bound for bound, _ in terms), sum(part for _, part in terms) * cells.open
        left = (most if bound > needed else effort * _FREE_WORK) - surveyor.work
        if bound <= min(needed, NEGLIGIBLE) or left <= 0 or part.sum() <= _SETTLED_SHARE * bound:
            return Survey([*plain, *(stratum for kind in kinds for stratum in kind.strata(cells))], cells)
        cells = surveyor.refined(cells, _most_pressing(part, 4 * cells["work"], left))
        progress("Bounding the risk", min(surveyor.work, most), most)


def _most_pressing(part: np.ndarray, cost: np.ndarray, work: float) -> np.ndarray:
    order = np.argsort(-part, kind="stable")
    wanted = np.searchsorted(np.cumsum(part[order]), _REFINED_SHARE * part.sum())
    chosen = np.zeros(len(part), bool)
    chosen[order[: min(wanted, np.searchsorted(np.cumsum(cost[order]), work)) + 1]] = True
    return chosen
