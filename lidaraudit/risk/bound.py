"""Bound each kind of batch by calculation, looking closer only where that lowers the total."""

import math
from dataclasses import dataclass

import numpy as np

from lidaraudit.chain.crops import HopCrop, ShapedCrop
from lidaraudit.progress import Progress
from lidaraudit.replay.stage import Stage
from lidaraudit.risk.cells import Cells, Surveyor
from lidaraudit.risk.covers import coverable
from lidaraudit.risk.deals import deals_of
from lidaraudit.risk.kinds import kind_of
from lidaraudit.risk.strata import Stratum
from lidaraudit.risk.thinning import Thinning, thinning_of

NEGLIGIBLE = 1e-10
"""Failures per epoch that are not worth any more work."""

# Work is counted in nodes looked at, never in seconds, so that a result depends on the seed alone.
_FREE_WORK = 2_000_000
_WORK_PER_CLOUD = 400_000  # spent only while the bound is above what the caller needs
_REFINED_SHARE = 0.97  # of the part of the bound that can still fall, in each round
_SETTLED_SHARE = 0.05


@dataclass(frozen=True)
class Survey:
    strata: list[Stratum]
    thinning: Thinning | None = None
    cells: Cells | None = None
    work: int = 0
    cut_short: bool = False
    """The work ran out while the bound was too high and could still fall."""

    @property
    def bound(self) -> float:
        return sum(stratum.bound for stratum in self.strata)


def survey(
    stage: Stage, needed: float, effort: float, progress: Progress, earlier: Survey | None = None, most: int = 0
) -> Survey:
    """`needed` is the bound on the failures per epoch that would satisfy the caller.

    An `earlier` survey is of the same chain and clouds, in batches at least as large. The work goes on from its cells,
    and then stops as soon as the bound is what is needed. `most` replaces the usual limit on the work.
    """
    thinning, rules = earlier.thinning if earlier else thinning_of(stage), stage.engine.chain.setting.rules
    crop = thinning.outline.crop if thinning else None
    deals = deals_of(stage.schedule, any_order=rules.shuffles_clouds or bool(crop and not crop.draw.per_cloud))
    found = [(deal, thinning and kind_of(deal, thinning, stage)) for deal in deals]
    plain, kinds = [Stratum(deal, math.inf) for deal, kind in found if not kind], [kind for _, kind in found if kind]
    cells = earlier.cells if earlier else None
    if not thinning or not kinds:
        return Survey(plain, thinning, cells)
    surveyor = Surveyor(stage.engine, thinning)
    cells = cells or surveyor.first_cells()
    if isinstance(crop, ShapedCrop) and not cells.minds_cover and any(kind.cover != "none" for kind in kinds):
        # A first look at a cell of radius crops tells this at no extra cost.
        ask = earlier or isinstance(crop, HopCrop)
        cells = cells.minding_cover(coverable(stage.engine, crop, 1) if ask else np.ones(len(stage.paths), bool))
    # K-hop crops take far more work to bound, which is wasted when a few plain trials find a crash.
    usual = _FREE_WORK if isinstance(crop, HopCrop) else 4 * _FREE_WORK + _WORK_PER_CLOUD * len(stage.paths)
    most = most or int(effort * usual)
    while True:
        terms = [term for kind in kinds for term in kind.terms(cells)]
        bound, part = sum(bound for bound, _ in terms), sum(part for _, part in terms) * cells.open
        left = (most if bound > needed else 0 if earlier else effort * _FREE_WORK) - surveyor.work
        settled = part.sum() <= _SETTLED_SHARE * bound
        if bound <= min(needed, NEGLIGIBLE) or left <= 0 or settled:
            strata = [*plain, *(stratum for kind in kinds for stratum in kind.strata(cells))]
            return Survey(strata, thinning, cells, surveyor.work, cut_short=bool(bound > needed and not settled))
        cells = surveyor.refined(cells, _most_pressing(part, 4 * cells["work"], left))
        progress("Bounding the risk", min(surveyor.work, most), most)


def _most_pressing(part: np.ndarray, cost: np.ndarray, work: float) -> np.ndarray:
    order = np.argsort(-part, kind="stable")
    wanted = np.searchsorted(np.cumsum(part[order]), _REFINED_SHARE * part.sum())
    chosen = np.zeros(len(part), bool)
    chosen[order[: min(wanted, np.searchsorted(np.cumsum(cost[order]), work)) + 1]] = True
    return chosen
