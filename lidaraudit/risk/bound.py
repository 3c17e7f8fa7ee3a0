"""Bound each kind of batch by calculation, looking closer only where that lowers the total."""

import math
from dataclasses import dataclass

import numpy as np

from lidaraudit.progress import Progress
from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.risk.cells import CellRefiner, CentreCells
from lidaraudit.risk.distributions import distributions_of
from lidaraudit.risk.kinds import kind_of
from lidaraudit.risk.patches import coverable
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
class CalculatedBound:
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
    most: int = 0,
) -> CalculatedBound:
    """`needed` is the bound on the failures per epoch that would satisfy the caller.

    An `earlier` survey is of the same chain and clouds, in batches at least as large. The work goes on from its cells,
    and then stops as soon as the bound is what is needed. `most` replaces the usual limit on the work.
    """
    thinning, rules = earlier.thinning if earlier else thinning_of(prepared), prepared.engine.chain.traits.rules
    crop = thinning.shape.crop if thinning else None
    distributions = distributions_of(
        prepared.schedule, any_order=rules.shuffles_clouds or bool(crop and not crop.draw.per_cloud)
    )
    found = [(distribution, thinning and kind_of(distribution, thinning, prepared)) for distribution in distributions]
    plain, kinds = (
        [Stratum(distribution, math.inf) for distribution, kind in found if not kind],
        [kind for _, kind in found if kind],
    )
    cells = earlier.cells if earlier else None
    if not thinning or not kinds:
        return CalculatedBound(plain, thinning, cells)
    surveyor = CellRefiner(prepared.engine, thinning)
    cells = cells or surveyor.first_cells()
    if crop and crop.is_local and not cells.minds_cover and any(kind.cover != "none" for kind in kinds):
        # A first look at a cell of radius crops tells this at no extra cost.
        ask = earlier or crop.follows_edges
        cells = cells.minding_cover(coverable(prepared.engine, crop, 1) if ask else np.ones(len(prepared.paths), bool))
    # K-hop crops take far more work to bound, which is wasted when a few plain trials find a crash.
    usual = _FREE_WORK if crop and crop.follows_edges else 4 * _FREE_WORK + _WORK_PER_CLOUD * len(prepared.paths)
    most = most or int(effort * usual)
    while True:
        terms = [term for kind in kinds for term in kind.terms(cells)]
        bound, part = sum(bound for bound, _ in terms), sum(part for _, part in terms) * cells.open
        left = (most if bound > needed else 0 if earlier else effort * _FREE_WORK) - surveyor.work
        settled = part.sum() <= _SETTLED_SHARE * bound
        if bound <= min(needed, NEGLIGIBLE) or left <= 0 or settled:
            strata = [*plain, *(stratum for kind in kinds for stratum in kind.strata(cells))]
            return CalculatedBound(
                strata, thinning, cells, surveyor.work, cut_short=bool(bound > needed and not settled)
            )
        cells = surveyor.refined(cells, _most_pressing(part, 4 * cells["work"], left))
        progress("Bounding the risk", min(surveyor.work, most), most)


def _most_pressing(part: np.ndarray, cost: np.ndarray, work: float) -> np.ndarray:
    order = np.argsort(-part, kind="stable")
    wanted = np.searchsorted(np.cumsum(part[order]), _REFINED_SHARE * part.sum())
    chosen = np.zeros(len(part), bool)
    chosen[order[: min(wanted, np.searchsorted(np.cumsum(cost[order]), work)) + 1]] = True
    return chosen
