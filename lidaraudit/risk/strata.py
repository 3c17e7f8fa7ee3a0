"""The ways in which an epoch's batches are tried. Together the strata hold each possible batch exactly once."""

import math
from dataclasses import dataclass

import numpy as np

from lidaraudit.risk.cells import Cells
from lidaraudit.risk.deals import Deal
from lidaraudit.risk.given import Chosen


@dataclass(frozen=True)
class Tries:
    """The tries that gave a batch. The others count as not failing."""

    clouds: np.ndarray
    weight: np.ndarray
    """What its failure would add to the failures per epoch, before dividing by the tries."""
    ceiling: np.ndarray
    """Its calculated chance of failing is at most this."""
    chosen: Chosen | None = None


@dataclass(frozen=True)
class Stratum:
    """Batches drawn as in training."""

    deal: Deal
    bound: float
    """On its failures per epoch, by calculation."""

    def draw(self, random: np.random.Generator, count: int) -> Tries:
        clouds = self.deal.draw(random, count, np.zeros(len(self.deal.schedule.sizes)), 0)
        return Tries(clouds, np.full(len(clouds), float(self.deal.per_epoch)), np.ones(len(clouds)))

    def heaviest(self, cut: np.ndarray) -> np.ndarray:
        """The most that any try can add, if one that weighs more than `cut` counts as its ceiling."""
        return np.full(len(cut), float(self.deal.per_epoch))


class _Centres:
    """Draws centres in proportion to their cell's score."""

    def __init__(self, cells: Cells, score: np.ndarray) -> None:
        self.cells, self.means = cells, cells.means(score)
        self.sizes = np.bincount(cells["cloud"], cells["count"]).astype(np.int64)
        self._ends = np.cumsum(score * cells["count"] / (self.means * self.sizes)[cells["cloud"]])
        self._first = np.searchsorted(cells["cloud"], np.arange(len(self.sizes) + 1))

    def draw(self, random: np.random.Generator, cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the node."""
        cell = np.searchsorted(self._ends, cloud + random.random(cloud.shape))
        cell = cell.clip(self._first[cloud], self._first[cloud + 1] - 1)
        return cell, self.cells["first"][cell] + random.integers(self.cells["count"][cell])


def redraw_factor(sizes: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """How much likelier some different centres are in SPT's draw than in one that may repeat a centre."""
    earlier = np.arange(len(slots)) - np.searchsorted(slots, slots)
    return (sizes / (sizes - earlier)).prod(-1)


def _all_differ(slots: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return np.count_nonzero(np.diff(np.sort(slots << 32 | nodes)), axis=1) == len(slots) - 1


@dataclass(frozen=True)
class Sparse(Stratum):
    """Clouds and centres drawn in proportion to the root of their danger, which gives the least variance."""

    cells: Cells
    danger: np.ndarray
    elsewhere: np.ndarray
    """The cells whose batches belong to `Covering`."""
    slots: np.ndarray
    factor: float

    def _plan(self) -> tuple[_Centres, np.ndarray, int, float]:
        centres, owed = _Centres(self.cells, np.sqrt(self.danger)), np.bincount(self.slots)
        score = np.log(centres.means) * owed[0]
        return centres, score, len(owed), math.log(self.deal.per_epoch) + self.deal.log_mean(score, len(owed))

    def draw(self, random: np.random.Generator, count: int) -> Tries:
        centres, score, steered, scale = self._plan()
        clouds = self.deal.draw(random, count, score, steered)
        cell, nodes = centres.draw(random, clouds[:, self.slots])
        kept = _all_differ(self.slots, nodes) & ~self.elsewhere[cell].any(1)
        clouds, nodes, danger = clouds[kept], nodes[kept], np.log(self.danger[cell[kept]]).sum(1)
        cloud = clouds[:, self.slots]
        ratio = np.log(centres.means[cloud]).sum(1) - score[clouds[:, :steered]].sum(1) - danger / 2
        weight = np.exp(scale + ratio) * redraw_factor(centres.sizes[cloud], self.slots)
        return Tries(clouds, weight, np.minimum(self.factor * np.exp(danger), 1), Chosen(self.slots, nodes))

    def heaviest(self, cut: np.ndarray) -> np.ndarray:
        centres, _, steered, scale = self._plan()
        extra = len(self.slots) - steered * np.bincount(self.slots)[0]
        # A weight is at most `most` over the root of the batch's danger, so heavy tries have low ceilings.
        most = math.exp(scale) * centres.means.max() ** extra * redraw_factor(centres.sizes.min(), self.slots)
        return np.maximum(cut, self.factor * most * (most / cut))


@dataclass(frozen=True)
class Covering(Stratum):
    """Batches of one cloud, with at least one crop that may cover it."""

    cells: Cells
    slots: np.ndarray

    def draw(self, random: np.random.Generator, count: int) -> Tries:
        covers, crops = self.cells["covers"], len(self.slots)
        among, anywhere = _Centres(self.cells, cover_scores(self.cells)), _Centres(self.cells, np.ones(len(covers)))
        clouds = self.deal.draw(random, count, np.log(among.means), 1)
        cell, nodes = anywhere.draw(random, clouds[:, self.slots])
        forced = np.arange(len(clouds)), random.integers(crops, size=len(clouds))
        cell[forced], nodes[forced] = among.draw(random, clouds[:, 0])
        kept = _all_differ(self.slots, nodes) & covers[cell].any(1)
        clouds = clouds[kept]
        weight = self.bound * redraw_factor(among.sizes[clouds], self.slots) / covers[cell[kept]].sum(1)
        return Tries(clouds, weight, np.ones(len(clouds)), Chosen(self.slots, nodes[kept]))

    def heaviest(self, cut: np.ndarray) -> np.ndarray:
        fewest = np.bincount(self.cells["cloud"], self.cells["count"]).min()
        return np.full(len(cut), self.bound * redraw_factor(fewest, self.slots))


def cover_scores(cells: Cells) -> np.ndarray:
    return np.maximum(cells["covers"], 1e-30)
