"""The calculated bound on each kind of batch, from the dangers of its crops, and the strata that try it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.risk.cells import CentreCells
from lidaraudit.risk.distributions import BatchDistribution
from lidaraudit.risk.edge_survival import LEAST
from lidaraudit.risk.joined import Ranking
from lidaraudit.risk.patches import coverable
from lidaraudit.risk.strata import (
    Covering,
    Joined,
    Pooled,
    Sparse,
    Steered,
    Stratum,
    cover_scores,
    pooled_shares,
    redraw_factor,
)
from lidaraudit.risk.thinning import Thinning

_MOST_STEERED = 4  # with a higher bound on a batch, plain tries tell more
_MOST_REDRAW_FACTOR = 8  # past this, too many steered tries would repeat a centre


@dataclass(frozen=True)
class BatchBound:
    """What is known about the crops of one kind of batch."""

    distribution: BatchDistribution
    thinning: Thinning
    slots: np.ndarray
    power: float
    """Pooled crops that are joined may all overlap, so together they count as one. Copies of a cloud each count."""
    pooled: bool = False
    """The centres come from the whole batch, not from one cloud after another."""
    joined: bool = False
    """They are not pooled, and some cloud has several crops that are joined."""
    cover: str = "none"
    """Whether SPT 3's links are at risk when "any" crop covers its cloud, or "all" do, or "none"."""
    coverable: np.ndarray | None = None
    """The clouds that several joined crops may cover between them. The links are at risk in a batch of only those."""

    def danger(self, cells: CentreCells) -> np.ndarray:
        danger = np.where(self._settled(cells), 1, (cells["danger"] ** self.power).clip(LEAST))
        return (
            danger if self.cover == "none" else np.where(cells["covers"], 1 if self.cover == "all" else LEAST, danger)
        )

    def _settled(self, cells: CentreCells) -> np.ndarray:
        """The cells whose danger is 1, however closely they are looked at."""
        return np.zeros_like(cells["covers"]) if self.coverable is None else self.coverable[cells["cloud"]]

    def terms(self, cells: CentreCells) -> list[tuple[float, np.ndarray]]:
        """The bound on sparse crops, then any on covering ones, each with roughly how it divides among the cells."""
        owed, danger = np.bincount(self.slots), self.danger(cells)
        factor = self.thinning.factor * self.thinning.centre_factor
        if self.joined:  # the last cloud's extra crops only add edges
            return [self._term(cells, Ranking(cells, danger, owed[0]).parts, 1, len(owed), factor)]
        factor *= cells.means(danger).max() ** (owed[-1] - owed[0])
        terms = [
            self._term(cells, danger, owed[0], len(owed), factor * (self.distribution.width if self.pooled else 1))
        ]
        if self.cover == "any":
            terms.append(self._term(cells, cover_scores(cells), 1, 1, owed[0] * self.thinning.centre_factor))
        return terms

    def _term(
        self, cells: CentreCells, values: np.ndarray, each: int, slots: int, factor: float
    ) -> tuple[float, np.ndarray]:
        means = cells.means(values)
        score = np.log(means) * each + (
            np.log(pooled_shares(cells.sizes, self.distribution.width)) if self.pooled else 0
        )
        bound = self.distribution.per_epoch * factor * math.exp(self.distribution.log_mean(score, slots))
        others = np.logaddexp.reduce(np.sort(score)[: len(score) - slots + 1])
        cloud = np.exp(np.minimum(score - others, 0)) / (means * cells.sizes)
        return bound, bound * cloud[cells["cloud"]] * values * cells["count"] * ~self._settled(cells)

    def strata(self, cells: CentreCells) -> list[Stratum]:
        sparse, *covering = (bound for bound, _ in self.terms(cells))
        repeats = redraw_factor(cells.sizes.min(), self.slots) > _MOST_REDRAW_FACTOR
        if repeats or sparse + sum(covering) >= _MOST_STEERED * self.distribution.per_epoch:
            return [Stratum(self.distribution, sparse + sum(covering))]
        common = self.distribution, sparse, cells, self.slots, self.thinning, self.danger(cells)
        if not self.thinning.shape.has_local_crop:
            return [Steered(*common)]
        if self.joined:
            return [Joined(*common)]
        return [
            Pooled(*common) if self.pooled else Sparse(*common, cells["covers"] & (self.cover == "any")),
            *(Covering(self.distribution, bound, cells, self.slots, self.thinning) for bound in covering),
        ]


def kind_of(distribution: BatchDistribution, thinning: Thinning, prepared: PreparedSplit) -> BatchBound | None:
    """None when the draw of centres may itself go wrong."""
    crop, width = thinning.shape.crop, distribution.width
    if crop is None:
        return BatchBound(distribution, thinning, np.arange(width), 1)
    k = crop.draw.k
    sizes = np.sort([summary.nodes[crop.draw.level] for summary in prepared.engine.skeletons.summaries])
    one_centre = k > 1 and sizes[:width].sum() <= k  # SPT draws no more from so few nodes
    if not crop.is_local:
        copies = 1 if one_centre else crop.copies
        return BatchBound(distribution, thinning, np.arange(width), copies) if sizes[0] >= k else None
    pooled = not crop.draw.per_cloud and width > 1
    slots = np.zeros(k, np.int64) if pooled else np.minimum(np.arange(k) // max(k // width, 1), width - 1)
    most = int(np.bincount(slots).max())
    if one_centre or sizes[0] < most:
        return None
    overlap = not crop.disjoint and most > 1
    kind = BatchBound(
        distribution, thinning, slots, 1 / k if overlap and pooled else 1, pooled, joined=overlap and not pooled
    )
    if not prepared.engine.chain.traits.rules.loses_links:
        return kind
    if width == 1 and (crop.disjoint or k == 1):
        return replace(kind, cover="any")
    if crop.disjoint or k < width:  # every selection leaves out a whole cloud
        return kind
    if k == width:
        return replace(kind, cover="all")
    return replace(kind, coverable=coverable(prepared.engine, crop, k - width + 1 if pooled else most))
