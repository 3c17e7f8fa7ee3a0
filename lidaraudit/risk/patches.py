"""Finds the *patch* of a cell: nodes that are in the crop of every one of its centres.

More nodes can only add edges, so the patch's crop bound holds for all those crops. A patch starts small, since a few
dozen edges already give a very low bound. This module also tells whether a crop may *cover* its cloud, which means that
it keeps every node of the `link_level`. SPT 3 then does not restore its links.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from lidaraudit.skeleton.batches import Batches, BatchSpecs, Centres, Rows
from lidaraudit.skeleton.build import BLOCK
from lidaraudit.skeleton.crops import MAX_RADIUS, BreadthFirstSearch, Crop, FoundNodes, HopCrop, RadiusCrop, Searches
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.links import MARGIN, link_level, may_cover
from lidaraudit.skeleton.ragged import Workspace, arange, bounds, paired, pick, unpaired
from lidaraudit.skeleton.sampling import CentreDraw, Weights
from lidaraudit.skeleton.skeletons import Ball, Skeletons

_FIRST_TOP_NODES = 16  # aimed at in a cell's first patch
_LEAST_RADIUS = 0.1
_SEARCHED_PER_CENTRE = 64  # nodes, before a cell's centres are taken to be too far apart to share a patch
_SPARE_ANCHORS = 4  # some turn out to be too large or too near another
_MOST_ANCHORS = 64
_WHOLE_CLOUD = RadiusCrop(CentreDraw(1, 1, Weights(), per_cloud=True), True, MAX_RADIUS, nearest=None, cylindrical=True)


@dataclass(frozen=True)
class CellPatches:
    """The patches of some cells. Each cell has one batch, and one entry in each tensor."""

    inside: Batches
    can_widen: Tensor
    """A wider patch would hold more nodes."""
    covers: Tensor
    """A crop of the cell may cover its cloud."""
    work: Tensor


@dataclass(frozen=True)
class Patcher:
    """All that the bound needs to know about the shape of a crop. `patcher_for` chooses the subclass."""

    crop: Crop

    @property
    def reach(self) -> float:
        """How far a crop goes from its centre: its radius, or its hops."""
        raise NotImplementedError

    def first_sizes(self, skeletons: Skeletons) -> np.ndarray:
        """For each cloud, the size of patch to start with."""
        raise NotImplementedError

    def patches(self, batches: Batches, first: Centres, count: Tensor, size: Tensor, covers: Tensor) -> CellPatches:
        """Each cell has a batch of its own, and `count` centres from `first` on. `covers` is what was known so far."""
        raise NotImplementedError

    def coverable(self, engine: Engine, crops: int) -> np.ndarray:
        """For each cloud, False when that many crops surely cannot cover it between them.

        The proof is a set of *anchors*, one more than there are crops: nodes so far apart that no crop reaches two.
        """
        doubtful = self._not_ruled_out(engine.skeletons, crops)
        for cloud in np.flatnonzero(doubtful).tolist() if crops < _MOST_ANCHORS else ():
            doubtful[cloud] = self._count_anchors(engine, cloud, crops + 1 + _SPARE_ANCHORS) <= crops
        return doubtful

    def _not_ruled_out(self, skeletons: Skeletons, crops: int) -> np.ndarray:
        """As `coverable`, from the clouds' summaries alone."""
        return np.ones(len(skeletons.summaries), bool)

    def _count_anchors(self, engine: Engine, cloud: int, tried: int) -> int:
        skeletons, level = engine.skeletons, link_level(self.crop.draw.level, engine.skeletons.top)
        spread = torch.tensor(_farthest_points(skeletons.positions_of(level, cloud)[:, :2], tried)).to(skeletons.device)
        batches = engine.start(BatchSpecs(spread.new_full((1, 1), cloud), spread.new_zeros(1)), Workspace())
        nodes = spread + skeletons.levels[level].start[cloud]
        near = self._near(batches, batches.family(level, arange(tried, nodes), nodes)[self.crop.draw.level], tried)
        anchors: list[int] = []
        for candidate in range(tried):
            if not near[candidate, anchors].any():
                anchors.append(candidate)
        return len(anchors)

    def _near(self, batches: Batches, rows: Rows, anchors: int) -> np.ndarray:
        """For each pair of anchors, whether a crop may reach both. `rows` are their descendants at the crop's level."""
        raise NotImplementedError


def patcher_for(crop: Crop | None) -> Patcher:
    """With no local crop, a batch holds whole clouds, so a patch may be any part of its cloud."""
    if isinstance(crop, HopCrop):
        return _HopPatcher(replace(crop, disjoint=True))
    return _RadiusPatcher(replace(crop, disjoint=True) if isinstance(crop, RadiusCrop) else _WHOLE_CLOUD)


@dataclass(frozen=True)
class _RadiusPatcher(Patcher):
    """If a cell's centres are within `spread` of its middle, their crops all hold what is within `radius - spread`."""

    crop: RadiusCrop

    @property
    def reach(self) -> float:
        return self.crop.radius

    def first_sizes(self, skeletons: Skeletons) -> np.ndarray:
        areas = [_FIRST_TOP_NODES * summary.area / (np.pi * summary.nodes[-1]) for summary in skeletons.summaries]
        return np.sqrt(areas).clip(_LEAST_RADIUS)

    def patches(self, batches: Batches, first: Centres, count: Tensor, size: Tensor, covers: Tensor) -> CellPatches:
        radius, exact = self.crop.radius, self.crop.ball(batches, first, Searches.own(first))
        middle, spread = _enclosing_balls(batches, first.level, first.node, count, exact.axes)
        spread = torch.where(count > 1, spread + radius * MARGIN, 0)
        shared = radius - spread
        inner = self._within_nearest(batches, replace(exact, centre=middle), size.minimum(shared), spread)
        inside = self._cropped(batches, first, Ball(middle, _squared(inner).minimum(exact.squared_radius), exact.axes))
        work = count // 8
        if covers.any():
            outer = torch.where(count > 1, _squared(radius + spread), exact.squared_radius)
            covers, cost = self._may_cover(batches, first, Ball(middle, outer, exact.axes), covers, count > 1)
            work += cost
        can_widen = (size < shared) & (inner > 0) & (inside.counts(1) < batches.counts(1))
        return CellPatches(inside, can_widen, covers, work)

    def _within_nearest(self, batches: Batches, ball: Ball, radius: Tensor, spread: Tensor) -> Tensor:
        """`radius`, or -1 where some centre of the cell may have more than `k_max` nodes that are nearer."""
        level, nearest = batches.skeletons.levels[self.crop.draw.level], self.crop.nearest
        if nearest is None:
            return radius
        doubtful = (pick(level.count, batches.parts.cloud) > nearest) & (spread > 0) & (radius > 0)
        outer = replace(ball, squared_radius=_squared(torch.where(doubtful, radius + 2 * spread, -1)))
        cell, _ = level.blocks_near(outer, batches.parts.cloud, batches.workspace)
        return torch.where(bounds(cell, len(radius)).diff() * BLOCK > nearest, -1, radius)

    def _cropped(self, batches: Batches, centres: Centres, ball: Ball, *, nearest: bool = True) -> Batches:
        crop = self.crop if nearest else replace(self.crop, nearest=None)
        return crop.regrown(batches, centres, crop.find(batches, centres, Searches.own(centres), ball))

    def _may_cover(
        self, batches: Batches, centres: Centres, outer: Ball, doubtful: Tensor, several: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Whether `outer`, which holds every crop of its cell, covers its cloud, and the work that it took to tell."""
        if centres.level == 1:  # the core is made of that level's positions
            xy, core = outer.centre[:, :2].double(), pick(batches.skeletons.core, centres.cloud)
            doubtful = doubtful & may_cover(core, xy, outer.squared_radius.double().sqrt()[:, None])
        covers, work = torch.zeros_like(doubtful), torch.zeros_like(centres.node)
        for asked, nearest in ((doubtful & several, False), (doubtful & ~several, True)):
            ball = replace(outer, squared_radius=torch.where(asked, outer.squared_radius, -1))
            crops = self._cropped(batches, centres, ball, nearest=nearest)
            covers |= _covering(crops, batches, centres.level)
            work += crops.counts(1) // 4
        return covers, work

    def _not_ruled_out(self, skeletons: Skeletons, crops: int) -> np.ndarray:
        if crops != 1 or self.crop.draw.level != 1:
            return super()._not_ruled_out(skeletons, crops)
        core = skeletons.core  # no place is nearer to all four of its sides than its middle is
        return may_cover(core, (core[:, :2] + core[:, 2:]) / 2, self.crop.radius).cpu().numpy()

    def _near(self, batches: Batches, rows: Rows, anchors: int) -> np.ndarray:
        starts = bounds(rows.part, anchors)
        balls = _enclosing_balls(batches, self.crop.draw.level, pick(rows.node, starts[:-1]).long(), starts.diff(), 2)
        middle, spread = (each.double().cpu().numpy() for each in balls)
        distance = np.linalg.norm(middle[:, None, :2] - middle[:, :2], axis=2)
        return distance <= (2 * self.crop.radius + spread[:, None] + spread) * (1 + MARGIN)


@dataclass(frozen=True)
class _HopPatcher(Patcher):
    """As for a radius, with hops for distance. A patch grows until it has the square of its size in nodes."""

    crop: HopCrop

    @property
    def reach(self) -> float:
        return self.crop.hops

    def first_sizes(self, skeletons: Skeletons) -> np.ndarray:
        level = self.crop.draw.level
        return np.sqrt([_FIRST_TOP_NODES * each.nodes[level] / each.nodes[-1] for each in skeletons.summaries])

    def patches(self, batches: Batches, first: Centres, count: Tensor, size: Tensor, covers: Tensor) -> CellPatches:
        # A cell's middle is its centre with the most neighbours.
        cell, node = batches.workspace.expand(first.node, count)
        starts = batches.skeletons.levels[first.level]["neighbour_start"]
        ranked = paired((pick(starts[1:], node) - pick(starts, node)).long(), node)
        middle = unpaired(torch.zeros_like(count).scatter_reduce_(0, cell, ranked, "amax"))[1]
        shared, work = self._shared_hops(batches, first, count, middle)
        exact = covers & (count == 1)  # only a centre's whole crop tells whether it covers its cloud
        walk = BreadthFirstSearch.over_whole_clouds(batches, first.level, first.batch, middle)
        can_widen = torch.zeros_like(exact)
        for done in range(self.crop.hops):
            going = (shared > done) & (_per_search(walk.frontier, len(count)) > 0)
            can_widen |= going & ~exact & (_per_search(walk.seen, len(count)) >= size**2)
            if not walk.hop(going & ~can_widen):
                break
        inside = self.crop.regrown(batches, first, FoundNodes(Searches.own(first), *unpaired(walk.seen)))
        return CellPatches(inside, can_widen, torch.where(exact, _covering(inside, batches, first.level), covers), work)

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

    def _near(self, batches: Batches, rows: Rows, anchors: int) -> np.ndarray:
        walk = BreadthFirstSearch.over_whole_clouds(batches, self.crop.draw.level, rows.part, rows.node)
        anchor, centre = (each.cpu().numpy() for each in walk.after(self.crop.hops))
        reaching = csr_array((np.ones(len(anchor)), (anchor, centre - centre.min())))
        return (reaching @ reaching.T).toarray() > 0


def _covering(crops: Batches, whole: Batches, level: int) -> Tensor:
    at = link_level(level, whole.traits.top)
    return crops.counts(at) == whole.counts(at)


def _per_search(pairs: Tensor, searches: int) -> Tensor:
    return bounds(unpaired(pairs)[0], searches).diff()


def _squared(radius: Tensor) -> Tensor:
    """Negative for a negative radius, so that its ball is empty."""
    return (radius * radius.abs()).float()


def _enclosing_balls(batches: Batches, level: int, first: Tensor, count: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """The middle of each run of a level's nodes, and how far from it they lie at most."""
    cell, node = batches.workspace.expand(first, count)
    position = batches.skeletons.levels[level].positions(node)
    low, high = (torch.segment_reduce(position, end, lengths=count) for end in ("min", "max"))
    middle = torch.where(low == high, low, (low + high) / 2)
    distance = (position - pick(middle, cell))[:, :axes].double().square_().sum(1)
    return middle, torch.segment_reduce(distance, "max", lengths=count).sqrt_()


def _farthest_points(xy: np.ndarray, count: int) -> list[int]:
    """Farthest point sampling. The points repeat when there are too few."""
    x, y = np.ascontiguousarray(xy.T, np.float64)
    points, squared = [int(((x - x.mean()) ** 2 + (y - y.mean()) ** 2).argmax())], np.full(len(x), np.inf)
    while len(points) < count:
        squared = np.minimum(squared, (x - x[points[-1]]) ** 2 + (y - y[points[-1]]) ** 2)
        points.append(int(squared.argmax()))
    return points
