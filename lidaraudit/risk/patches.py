"""The patch of a cell: nodes that are in the crop of every one of its centres, so that one bound serves them all."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lidaraudit.chain.batches import Batches, Centres
from lidaraudit.chain.centres import CentreDraw
from lidaraudit.chain.crops import MAX_RADIUS, Crop, Found, HopCrop, RadiusCrop, Searches, Walk
from lidaraudit.chain.ragged import bounds, paired, pick, unpaired
from lidaraudit.chain.skeletons import Ball, Skeletons
from lidaraudit.chain.weights import Weights
from lidaraudit.formats.skeleton import BLOCK

MARGIN = 1e-3
"""Of the radius, against rounding in float32."""

_FIRST_TOP_NODES = 16  # aimed at in a cell's first patch
_LEAST_RADIUS = 0.1
_SEARCHED_PER_CENTRE = 64  # nodes, before a cell's centres are taken to be too far apart to share a patch
_WHOLE_CLOUD = RadiusCrop(CentreDraw(1, 1, Weights(), per_cloud=True), True, MAX_RADIUS, nearest=None, cylindrical=True)


def link_level(level: int, top: int) -> int:
    """SPT 3 gets its links back when a crop at `level` leaves out a node of this level."""
    return max(top - 1, level)


@dataclass(frozen=True)
class Patches:
    """One for each cell."""

    inside: Batches
    cramped: Tensor
    """A wider patch would hold more nodes."""
    covers: Tensor
    """A crop of the cell may keep every node of the `link_level`."""
    work: Tensor
    """Spent on finding all that."""


@dataclass(frozen=True)
class RadiusPatcher:
    crop: RadiusCrop

    def first_widths(self, skeletons: Skeletons) -> np.ndarray:
        """For each cloud, the radius to look at first."""
        areas = [_FIRST_TOP_NODES * summary.area / (np.pi * summary.nodes[-1]) for summary in skeletons.summaries]
        return np.sqrt(areas).clip(_LEAST_RADIUS)

    def patches(self, batches: Batches, first: Centres, count: Tensor, width: Tensor, covers: Tensor) -> Patches:
        """Each cell has a batch of its own, and `count` centres from `first` on. `covers` is what was known so far."""
        radius, exact = self.crop.radius, self.crop.ball(batches, first, Searches.own(first))
        middle, spread = enclosing(batches, first.level, first.node, count, exact.axes)
        spread = torch.where(count > 1, spread + radius * MARGIN, 0)
        shared = radius - spread  # what lies this near the middle is in every crop of the cell
        inner = self._within_nearest(batches, replace(exact, centre=middle), width.minimum(shared), spread)
        inside = self._rows(batches, first, Ball(middle, _squared(inner).minimum(exact.squared_radius), exact.axes))
        work = count // 8
        if covers.any():
            outer = torch.where(count > 1, _squared(radius + spread), exact.squared_radius)
            covers, cost = self._may_cover(batches, first, Ball(middle, outer, exact.axes), covers, count > 1)
            work += cost
        cramped = (width < shared) & (inner > 0) & (inside.counts(1) < batches.counts(1))
        return Patches(inside, cramped, covers, work)

    def _within_nearest(self, batches: Batches, ball: Ball, radius: Tensor, spread: Tensor) -> Tensor:
        """`radius`, or -1 where some centre of the cell may have more than `k_max` nodes that are nearer."""
        level, nearest = batches.skeletons.levels[self.crop.draw.level], self.crop.nearest
        if nearest is None:
            return radius
        doubtful = (pick(level.count, batches.parts.cloud) > nearest) & (spread > 0) & (radius > 0)
        reach = replace(ball, squared_radius=_squared(torch.where(doubtful, radius + 2 * spread, -1)))
        cell, _ = level.blocks_near(reach, batches.parts.cloud, batches.workspace)
        return torch.where(bounds(cell, len(radius)).diff() * BLOCK > nearest, -1, radius)

    def _rows(self, batches: Batches, centres: Centres, ball: Ball, *, nearest: bool = True) -> Batches:
        crop = self.crop if nearest else replace(self.crop, nearest=None)
        return crop.regrown(batches, centres, crop.find(batches, centres, Searches.own(centres), ball))

    def _may_cover(
        self, batches: Batches, centres: Centres, outer: Ball, doubtful: Tensor, several: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Whether a crop may cover its cloud, and the work that it took to tell."""
        if centres.level == 1:  # the core is made of that level's positions
            xy, core = outer.centre[:, :2].double(), pick(batches.skeletons.core, centres.cloud)
            reach = outer.squared_radius.double().sqrt()[:, None] * (1 + MARGIN)
            doubtful = doubtful & ((xy - core[:, :2] <= reach) & (core[:, 2:] - xy <= reach)).all(1)
        covers, work = torch.zeros_like(doubtful), torch.zeros_like(centres.node)
        for asked, nearest in ((doubtful & several, False), (doubtful & ~several, True)):
            ball = replace(outer, squared_radius=torch.where(asked, outer.squared_radius, -1))
            crops = self._rows(batches, centres, ball, nearest=nearest)
            covers |= _covering(crops, batches, centres.level)
            work += crops.counts(1) // 4
        return covers, work


@dataclass(frozen=True)
class HopPatcher:
    crop: HopCrop

    def first_widths(self, skeletons: Skeletons) -> np.ndarray:
        """For each cloud. A patch grows until it has the square of its width in nodes."""
        level = self.crop.draw.level
        return np.sqrt([_FIRST_TOP_NODES * each.nodes[level] / each.nodes[-1] for each in skeletons.summaries])

    def patches(self, batches: Batches, first: Centres, count: Tensor, width: Tensor, covers: Tensor) -> Patches:
        """As for a radius, with hops for distance. A cell's middle is its centre with the most neighbours."""
        cell, node = batches.workspace.expand(first.node, count)
        starts = batches.skeletons.levels[first.level]["neighbour_start"]
        ranked = paired((pick(starts[1:], node) - pick(starts, node)).long(), node)
        middle = unpaired(torch.zeros_like(count).scatter_reduce_(0, cell, ranked, "amax"))[1]
        shared, work = self._shared_hops(batches, first, count, middle)
        exact = covers & (count == 1)  # only a centre's whole crop tells whether it covers its cloud
        walk, cramped = Walk.over_whole_clouds(batches, first.level, first.batch, middle), torch.zeros_like(exact)
        for done in range(self.crop.hops):
            going = (shared > done) & (_per_search(walk.frontier, len(count)) > 0)
            cramped |= going & ~exact & (_per_search(walk.seen, len(count)) >= width**2)
            if not walk.hop(going & ~cramped):
                break
        inside = self.crop.regrown(batches, first, Found(Searches.own(first), *unpaired(walk.seen)))
        return Patches(inside, cramped, torch.where(exact, _covering(inside, batches, first.level), covers), work)

    def _shared_hops(self, batches: Batches, first: Centres, count: Tensor, middle: Tensor) -> tuple[Tensor, Tensor]:
        """How many hops from the middle are in every crop of the cell, and the work that it took to tell.

        It is also 0 when the crops may share nothing: the middle alone has no edge, so it proves nothing.
        """
        walk, hops = Walk.over_whole_clouds(batches, first.level, first.batch, middle), self.crop.hops
        low, high = paired(first.batch, first.node), paired(first.batch, first.node + count)
        shared, going = torch.where(count == 1, hops, 0), count > 1
        for done in range(1, hops):
            if not walk.hop(going):
                break
            reached = going & (torch.searchsorted(walk.seen, high) - torch.searchsorted(walk.seen, low) == count)
            shared = torch.where(reached, hops - done, shared)
            going &= ~reached & (_per_search(walk.seen, len(count)) < _SEARCHED_PER_CENTRE * count)
        return shared, count // 8 + _per_search(walk.seen, len(count)) // 2


def patcher_for(crop: Crop | None) -> RadiusPatcher | HopPatcher:
    """Without a crop that has a shape, a patch may be any part of its cloud."""
    if isinstance(crop, HopCrop):
        return HopPatcher(replace(crop, disjoint=True))
    return RadiusPatcher(replace(crop, disjoint=True) if isinstance(crop, RadiusCrop) else _WHOLE_CLOUD)


def _covering(crops: Batches, whole: Batches, level: int) -> Tensor:
    at = link_level(level, whole.setting.top)
    return crops.counts(at) == whole.counts(at)


def _per_search(pairs: Tensor, searches: int) -> Tensor:
    return bounds(unpaired(pairs)[0], searches).diff()


def _squared(radius: Tensor) -> Tensor:
    """Negative for a negative radius, so that its ball is empty."""
    return (radius * radius.abs()).float()


def enclosing(batches: Batches, level: int, first: Tensor, count: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """The middle of each run of a level's nodes, and how far from it they lie at most."""
    cell, node = batches.workspace.expand(first, count)
    position = batches.skeletons.levels[level].positions(node)
    low, high = (torch.segment_reduce(position, end, lengths=count) for end in ("min", "max"))
    middle = torch.where(low == high, low, (low + high) / 2)
    distance = (position - pick(middle, cell))[:, :axes].double().square_().sum(1)
    return middle, torch.segment_reduce(distance, "max", lengths=count).sqrt_()
