"""The actions that crop: they draw centres, find the nodes around each, and select them."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lidaraudit.skeleton import draws
from lidaraudit.skeleton.actions import HIERARCHY_KEYS, Action, NodeBounds, NodeDraw
from lidaraudit.skeleton.batches import Batches, Centres, Parts, Rows, SamplingRules
from lidaraudit.skeleton.build import BLOCK
from lidaraudit.skeleton.links import Selections
from lidaraudit.skeleton.ragged import (
    Workspace,
    arange,
    bounds,
    find,
    paired,
    pick,
    run_sums,
    smallest,
    unpaired,
    where,
)
from lidaraudit.skeleton.sampling import CentreDraw
from lidaraudit.skeleton.selection import by_source, edges_of, has_edges, settle, settle_each
from lidaraudit.skeleton.skeletons import Ball, Skeletons

MAX_RADIUS = 1e18
"""It covers any cloud, and its square still fits float32."""

_NO_EDGES = "AssertionError: Expected Data object to have edges for k-hop subgraph sampling"

_CELLS_PER_RADIUS = 4  # of the grid that bounds a crop's nodes
_NODES_PER_SQUARED_HOP = 20


@dataclass(frozen=True)
class Searches:
    """The parts in which each centre looks for nodes, sorted by centre and then by part."""

    centre: Tensor
    part: Tensor

    @staticmethod
    def own(centres: Centres) -> "Searches":
        return Searches(arange(len(centres.part), centres.part), centres.part)

    @staticmethod
    def across(batches: Batches, centres: Centres, *, whole_batch: bool) -> "Searches":
        parts = batches.parts
        scope = parts.batch if whole_batch else paired(parts.batch, parts.group)
        own = pick(scope, centres.part)
        first = torch.searchsorted(scope, own)
        return Searches(*batches.workspace.expand(first, torch.searchsorted(scope, own, right=True) - first))


@dataclass(frozen=True)
class FoundNodes:
    """The nodes that some searches found, sorted by search and then by node."""

    searches: Searches
    search: Tensor
    node: Tensor


@dataclass(frozen=True)
class Crop(Action):
    """The base of all crops. On its own it draws its centres, which may raise, and leaves the batch as it is."""

    draw: CentreDraw
    disjoint: bool
    """Each crop becomes a graph of its own. Otherwise the crops of a batch are joined."""
    is_local: ClassVar[bool] = False
    """It keeps only what is near its centres."""

    def __call__(self, batches: Batches) -> Batches:
        return self.around(*self.draw(batches))

    def around(self, batches: Batches, centres: Centres) -> Batches:
        return batches

    @property
    def copies(self) -> int:
        """The most times that it can put one node into a batch."""
        return self.draw.k if self.disjoint and self.is_local else 1

    def spans_clouds(self, rules: SamplingRules) -> bool:
        """Whether a crop can take nodes from clouds other than its centre's."""
        return False

    def reads(self, rules: SamplingRules) -> Set[str]:
        return HIERARCHY_KEYS | self.draw.weights.reads(rules)

    def bounded(self, before: NodeBounds) -> NodeBounds:
        return before.times(self.copies)

    def most_parts(self, clouds: int, rules: SamplingRules) -> int:
        """The most pieces that it takes from a batch of so many whole clouds."""
        return clouds * self.copies

    def part_bounds(self, cloud: NodeBounds, measured_on: Skeletons | None = None) -> NodeBounds:
        """The bounds on one such piece, from those on its cloud. Skeletons make them tighter, at a cost in time."""
        return cloud

    def typical_nodes(self, nodes: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """Roughly how many level-1 nodes a local crop takes from each cloud."""
        return 0 * nodes

    def regrown(self, batches: Batches, centres: Centres, found: FoundNodes) -> Batches:
        """The batches with the found nodes alone. Flags are left as they were."""
        old, searches = batches.parts, found.searches
        if self.disjoint:
            source, turn = searches.part, pick(centres.turn, searches.centre)
            batch, cloud, slot = (pick(column, source) for column in (old.batch, old.cloud, old.slot))
            parts = Parts(batch, cloud, slot, turn, draws.branch(pick(old.label, source), turn))
            part, node = found.search, found.node
        else:
            source, parts = arange(len(old.batch), old.batch), old
            part, node = unpaired(torch.unique(paired(pick(searches.part, found.search), found.node)))
        grown = replace(batches, parts=parts, rows=batches.family(centres.level, part, node), centres=centres)
        return _inheriting(grown, batches, source) if batches.rows else grown

    def select(self, batches: Batches, centres: Centres, found: FoundNodes) -> Batches:
        # A crop can restore every link, so it takes the blame for any that it leaves missing.
        after = replace(self.regrown(batches, centres, found), unlinked_at=torch.full_like(batches.unlinked_at, -1))
        if not self.disjoint:
            return settle_each(batches, after, centres.level, happens=True, disturbs=False)
        starts = bounds(found.searches.centre, len(centres.batch))
        kept = {level: run_sums(after.part_counts(level), starts) for level in after.levels}
        return settle(batches, after, Selections(centres.level, centres.batch, kept))


def _inheriting(grown: Batches, old: Batches, source: Tensor) -> Batches:
    """Rows that were grown from the skeleton, without the nodes, voxels and edges that earlier steps removed."""

    def old_rows(batches: Batches, level: int) -> tuple[Tensor, Tensor]:
        rows = batches.rows[level]
        return find(old.rows[level].codes, paired(pick(source, rows.part), rows.node))

    present, row = old_rows(grown, 1)
    grown = grown.with_level_1_from(row, grown.rows).narrowed(1, present)
    rows = dict(grown.rows)
    for level, before in old.rows.items():
        if before.edges is not None:
            new = rows[level]
            owner, edge = old.workspace.follow(bounds(before.edges[0], len(before)), old_rows(grown, level)[1])
            alive, target = find(
                new.codes, paired(pick(new.part, owner), pick(before.node, pick(before.edges[1], edge)))
            )
            rows[level] = Rows(new.part, new.node, new.parent, torch.stack([owner, target])[:, where(alive)])
    return replace(grown, rows=rows)


@dataclass(frozen=True)
class Copies(Crop):
    """Makes one copy of the whole batch for each centre, as SPT 2 does for disjoint crops with no radius."""

    def around(self, batches: Batches, centres: Centres) -> Batches:
        batches, searches = batches.with_rows(), Searches.across(batches, centres, whole_batch=True)
        rows = batches.rows[centres.level]
        search, row = batches.workspace.follow(bounds(rows.part, len(batches.parts.batch)), searches.part)
        return replace(self.regrown(batches, centres, FoundNodes(searches, search, pick(rows.node, row))), centres=None)

    @property
    def copies(self) -> int:
        return self.draw.k


@dataclass(frozen=True)
class RadiusCrop(Crop):
    """Keeps the nodes within a sphere, or an upright cylinder, round each centre."""

    radius: float
    nearest: int | None
    """SPT 3's `k_max`."""
    cylindrical: bool
    is_local: ClassVar[bool] = True

    def around(self, batches: Batches, centres: Centres) -> Batches:
        return self.select(batches, centres, self.find(batches, centres, self.searches(batches, centres)))

    def searches(self, batches: Batches, centres: Centres) -> Searches:
        return Searches.across(batches, centres, whole_batch=self.spans_clouds(batches.traits.rules))

    def ball(self, batches: Batches, centres: Centres, searches: Searches) -> Ball:
        squared = np.float32(self.radius) ** 2
        if not batches.traits.rules.includes_radius:
            squared = np.nextafter(squared, np.float32(0))
        centre = batches.skeletons.levels[centres.level].positions(pick(centres.node, searches.centre))
        return Ball(centre, torch.full_like(centre[:, 0], float(squared)), 2 if self.cylindrical else 3)

    def find(self, batches: Batches, centres: Centres, searches: Searches, ball: Ball | None = None) -> FoundNodes:
        """A smaller `ball` than the crop's own finds a subset of its nodes."""
        level, ball = centres.level, ball or self.ball(batches, centres, searches)
        cloud = pick(batches.parts.cloud, searches.part)
        search, node, squared = batches.skeletons.levels[level].within(ball, cloud, batches.workspace)
        if batches.rows:
            present = where(find(batches.rows[level].codes, paired(pick(searches.part, search), node))[0])
            search, node, squared = pick(search, present), pick(node, present), pick(squared, present)
        if self.nearest is not None:
            counts = torch.searchsorted(search, bounds(searches.centre, len(centres.node))).diff()
            if (counts > self.nearest).any():
                key = squared.view(torch.int32).long() << 1  # positive floats sort as their bits do
                near = where(smallest(key, pick(searches.centre, search), counts.clamp(max=self.nearest)))
                search, node = pick(search, near), pick(node, near)
        return FoundNodes(searches, search, node)

    def spans_clouds(self, rules: SamplingRules) -> bool:
        return rules.crops_across_clouds

    def reads(self, rules: SamplingRules) -> Set[str]:
        return super().reads(rules) | {"pos"}

    def bounded(self, before: NodeBounds) -> NodeBounds:
        after = super().bounded(before)
        return after.capped(self.draw.level, self.nearest * self.draw.k) if self.nearest else after

    def most_parts(self, clouds: int, rules: SamplingRules) -> int:
        return self.draw.k * (clouds if self.spans_clouds(rules) else 1)

    def part_bounds(self, cloud: NodeBounds, measured_on: Skeletons | None = None) -> NodeBounds:
        level = self.draw.level
        if measured_on:
            clouds = (measured_on.positions_of(level, number) for number in range(len(measured_on.summaries)))
            cloud = cloud.capped(level, max(_most_within(positions, self.radius) for positions in clouds))
        return cloud.capped(level, self.nearest) if self.nearest else cloud

    def bounded_around(self, batches: Batches, centres: Centres, draws_after: Sequence[NodeDraw]) -> NodeBounds:
        """The bounds on level-1 crops at these centres. They are made tighter where a cap on nodes may apply."""
        levels, searches = batches.skeletons.levels, self.searches(batches, centres)
        cloud = pick(batches.parts.cloud, searches.part)
        starts = bounds(pick(centres.batch, searches.centre), len(batches))
        each = self.part_bounds(NodeBounds({at: pick(level.count, cloud) for at, level in levels.items()}))
        caps = [draw for draw in draws_after if not draw.always_selects]
        if caps and torch.stack([draw.dropped(run_sums(each.most[1], starts)) for draw in caps]).any():
            search, _ = levels[1].groups_near(self.ball(batches, centres, searches), cloud, batches.workspace)
            each = each.capped(1, bounds(search, len(cloud)).diff() * BLOCK**2)
        return NodeBounds({at: run_sums(nodes, starts) for at, nodes in each.most.items()})

    def typical_nodes(self, nodes: np.ndarray, areas: np.ndarray) -> np.ndarray:
        return (nodes * np.minimum(np.pi * self.radius**2 / areas.clip(1e-9), 1)).clip(0, self.nearest)


def _most_within(positions: np.ndarray, radius: float) -> int:
    """No upright cylinder of that radius holds more nodes, wherever it stands."""
    reach = _CELLS_PER_RADIUS + 1
    # Cells that wrap round share a count, which can only raise it.
    x, y = (np.floor(positions[:, :2].astype(np.float64) * (_CELLS_PER_RADIUS / radius)) % 2**30).astype(np.int64).T
    cells, counts = np.unique(x << 32 | y, return_counts=True)
    steps = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    dx, dy = steps[:, np.hypot(*np.maximum(abs(steps) - 1, 0)) <= _CELLS_PER_RADIUS]
    around = ((cells[:, None] >> 32) + dx) % 2**30 << 32 | ((cells[:, None] & 0xFFFFFFFF) + dy) % 2**30
    return int(np.bincount(np.unique(around.ravel(), return_inverse=True)[1], np.repeat(counts, len(dx))).max())


@dataclass(frozen=True)
class HopCrop(Crop):
    """Keeps the nodes within some edges of each centre."""

    hops: int
    is_local: ClassVar[bool] = True
    follows_edges: ClassVar[bool] = True

    def around(self, batches: Batches, centres: Centres) -> Batches:
        level, searches = centres.level, Searches.own(centres)
        batches = batches.raising(~has_edges(batches, level), _NO_EDGES, level)
        if not batches.rows:
            walk = BreadthFirstSearch.over_whole_clouds(batches, level, searches.centre, centres.node)
            return self.select(batches, centres, FoundNodes(searches, *walk.after(self.hops)))
        rows, edges = batches.rows[level], edges_of(batches, level)
        source, target = by_source(torch.cat([edges, edges.flip(0)], 1))
        first = paired(searches.centre, find(rows.codes, paired(centres.part, centres.node))[1])
        search, row = BreadthFirstSearch(batches.workspace, bounds(source, len(rows)), target, first).after(self.hops)
        return self.select(batches, centres, FoundNodes(searches, search, pick(rows.node, row)))

    def most_parts(self, clouds: int, rules: SamplingRules) -> int:
        return self.draw.k if self.disjoint else min(self.draw.k, clouds)

    def typical_nodes(self, nodes: np.ndarray, areas: np.ndarray) -> np.ndarray:
        return np.minimum(nodes, _NODES_PER_SQUARED_HOP * self.hops**2)


class BreadthFirstSearch:
    """Many breadth-first searches of one graph. `seen` and `frontier` are sorted pairs of a search and a node."""

    def __init__(self, workspace: Workspace, starts: Tensor, targets: Tensor, first: Tensor) -> None:
        self._workspace, self._starts, self._targets = workspace, starts, targets
        self.seen = self.frontier = first

    @staticmethod
    def over_whole_clouds(batches: Batches, level: int, search: Tensor, node: Tensor) -> "BreadthFirstSearch":
        skeleton = batches.skeletons.levels[level]
        return BreadthFirstSearch(
            batches.workspace, skeleton["neighbour_start"], skeleton["neighbour_target"], paired(search, node)
        )

    def hop(self, going: Tensor | None = None) -> bool:
        """Follow every edge from the frontier, and say whether that found a node. Searches not `going` end here."""
        frontier = self.frontier if going is None else self.frontier[pick(going, unpaired(self.frontier)[0])]
        search, node = unpaired(frontier)
        owner, entry = self._workspace.follow(self._starts, node)
        reached = torch.unique(paired(pick(search, owner), pick(self._targets, entry).long()))
        self.frontier = reached[~find(self.seen, reached)[0]]
        if not len(self.frontier):
            return False
        self._workspace.claim(len(self.seen) + len(self.frontier))
        self.seen = torch.cat([self.seen, self.frontier]).sort().values
        return True

    def after(self, hops: int) -> tuple[Tensor, Tensor]:
        """The search and the node, for all that is seen after that many more hops."""
        for _ in range(hops):
            if not self.hop():
                break
        return unpaired(self.seen)
