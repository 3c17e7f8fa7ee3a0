"""The patch of a cell: nodes that are in the crop of every one of its centres, so that one bound serves them all."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from lidaraudit.skeleton.batches import Batches, BatchSpecs, Centres, Rows
from lidaraudit.skeleton.build import BLOCK
from lidaraudit.skeleton.crops import (
    MAX_RADIUS,
    BreadthFirstSearch,
    Crop,
    FoundNodes,
    HopCrop,
    RadiusCrop,
    Searches,
)
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.links import MARGIN, link_level, may_cover
from lidaraudit.skeleton.ragged import Workspace, arange, bounds, paired, pick, unpaired
from lidaraudit.skeleton.sampling import CentreDraw, Weights
from lidaraudit.skeleton.skeletons import Ball, Skeletons

_FIRST_TOP_NODES = 16  # aimed at in a cell's first patch
_LEAST_RADIUS = 0.1
_SEARCHED_PER_CENTRE = 64  # nodes, before a cell's centres are taken to be too far apart to share a patch
_WHOLE_CLOUD = RadiusCrop(CentreDraw(1, 1, Weights(), per_cloud=True), True, MAX_RADIUS, nearest=None, cylindrical=True)

_SPARE_ANCHORS = 4  # some turn out to be too large or too near another
_MOST_ANCHORS = 64


@dataclass(frozen=True)
class CellPatches:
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

    def patches(self, batches: Batches, first: Centres, count: Tensor, width: Tensor, covers: Tensor) -> CellPatches:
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
        return CellPatches(inside, cramped, covers, work)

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
            doubtful = doubtful & may_cover(core, xy, outer.squared_radius.double().sqrt()[:, None])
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

    def patches(self, batches: Batches, first: Centres, count: Tensor, width: Tensor, covers: Tensor) -> CellPatches:
        """As for a radius, with hops for distance. A cell's middle is its centre with the most neighbours."""
        cell, node = batches.workspace.expand(first.node, count)
        starts = batches.skeletons.levels[first.level]["neighbour_start"]
        ranked = paired((pick(starts[1:], node) - pick(starts, node)).long(), node)
        middle = unpaired(torch.zeros_like(count).scatter_reduce_(0, cell, ranked, "amax"))[1]
        shared, work = self._shared_hops(batches, first, count, middle)
        exact = covers & (count == 1)  # only a centre's whole crop tells whether it covers its cloud
        walk, cramped = (
            BreadthFirstSearch.over_whole_clouds(batches, first.level, first.batch, middle),
            torch.zeros_like(exact),
        )
        for done in range(self.crop.hops):
            going = (shared > done) & (_per_search(walk.frontier, len(count)) > 0)
            cramped |= going & ~exact & (_per_search(walk.seen, len(count)) >= width**2)
            if not walk.hop(going & ~cramped):
                break
        inside = self.crop.regrown(batches, first, FoundNodes(Searches.own(first), *unpaired(walk.seen)))
        return CellPatches(inside, cramped, torch.where(exact, _covering(inside, batches, first.level), covers), work)

    def _shared_hops(self, batches: Batches, first: Centres, count: Tensor, middle: Tensor) -> tuple[Tensor, Tensor]:
        """How many hops from the middle are in every crop of the cell, and the work that it took to tell.

        It is also 0 when the crops may share nothing: the middle alone has no edge, so it proves nothing.
        """
        walk, hops = BreadthFirstSearch.over_whole_clouds(batches, first.level, first.batch, middle), self.crop.hops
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
    at = link_level(level, whole.traits.top)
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


def coverable(engine: Engine, crop: Crop, crops: int) -> np.ndarray:
    """For each cloud, False when that many crops surely leave out one of its anchors."""
    skeletons = engine.skeletons
    doubtful = np.ones(len(skeletons.summaries), bool)
    if crops == 1 and isinstance(crop, RadiusCrop) and crop.draw.level == 1:  # the summaries often tell
        core = skeletons.core  # no place is nearer to all four of its sides than its middle is
        doubtful = may_cover(core, (core[:, :2] + core[:, 2:]) / 2, crop.radius).cpu().numpy()
    for cloud in np.flatnonzero(doubtful).tolist() if crops < _MOST_ANCHORS else ():
        doubtful[cloud] = _anchors_apart(engine, crop, cloud, crops + 1 + _SPARE_ANCHORS) <= crops
    return doubtful


def _anchors_apart(engine: Engine, crop: Crop, cloud: int, tried: int) -> int:
    """How many anchors were found of which no crop reaches two."""
    skeletons, level = engine.skeletons, link_level(crop.draw.level, engine.skeletons.top)
    spread = torch.tensor(_farthest_points(skeletons.positions_of(level, cloud)[:, :2], tried)).to(skeletons.device)
    batches = engine.start(BatchSpecs(spread.new_full((1, 1), cloud), spread.new_zeros(1)), Workspace())
    anchors = spread + skeletons.levels[level].start[cloud]
    near = _near(crop, batches, batches.family(level, arange(tried, anchors), anchors)[crop.draw.level], tried)
    apart: list[int] = []
    for anchor in range(tried):
        if not near[anchor, apart].any():
            apart.append(anchor)
    return len(apart)


def _farthest_points(xy: np.ndarray, count: int) -> list[int]:
    """Each as far as can be from those before it. They repeat when there are too few."""
    x, y = np.ascontiguousarray(xy.T, np.float64)
    chosen, squared = [int(((x - x.mean()) ** 2 + (y - y.mean()) ** 2).argmax())], np.full(len(x), np.inf)
    while len(chosen) < count:
        squared = np.minimum(squared, (x - x[chosen[-1]]) ** 2 + (y - y[chosen[-1]]) ** 2)
        chosen.append(int(squared.argmax()))
    return chosen


def _near(crop: Crop, batches: Batches, rows: Rows, anchors: int) -> np.ndarray:
    """For each pair of anchors, whether one crop may reach both. `rows` are their descendants at the crop's level."""
    if isinstance(crop, RadiusCrop):
        starts = bounds(rows.part, anchors)
        ball = enclosing(batches, crop.draw.level, pick(rows.node, starts[:-1]).long(), starts.diff(), 2)
        middle, spread = (_array(each.double()) for each in ball)
        distance = np.linalg.norm(middle[:, None, :2] - middle[:, :2], axis=2)
        return distance <= (2 * crop.radius + spread[:, None] + spread) * (1 + MARGIN)
    assert isinstance(crop, HopCrop)
    anchor, centre = map(
        _array, BreadthFirstSearch.over_whole_clouds(batches, crop.draw.level, rows.part, rows.node).after(crop.hops)
    )
    reaching = csr_array((np.ones(len(anchor)), (anchor, centre - centre.min())))
    return (reaching @ reaching.T).toarray() > 0


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
