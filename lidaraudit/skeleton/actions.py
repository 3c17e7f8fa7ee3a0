"""The actions that a transform takes on a skeleton, one level at a time. Crops are in `crops.py`.

An action also states what the shortcut, the forecast and the batch limit may assume about it. The defaults assume
nothing, so a new action is run exactly and is never skipped.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from lidaraudit.skeleton import draws
from lidaraudit.skeleton.batches import Batches, Quota, SamplingRules, VoxelCounts
from lidaraudit.skeleton.draws import EDGES, NODES, VOXELS
from lidaraudit.skeleton.links import needing_parents
from lidaraudit.skeleton.ragged import arange, bounds, paired, pick, run_sums, smallest, where
from lidaraudit.skeleton.sampling import Weights
from lidaraudit.skeleton.selection import by_source, edge_counts, edges_of, select, settle_each, thin, with_edges

HIERARCHY_KEYS = frozenset({"edge_index", "super_index", "sub"})


@dataclass(frozen=True)
class NodeBounds:
    """Upper bounds on the nodes that some batches have at each level, with one entry for each batch."""

    most: Mapping[int, Tensor]
    voxels_per_node: float = math.inf
    """The most voxels under one node of level 1."""

    def capped(self, level: int, limit: Tensor | int) -> "NodeBounds":
        """With a limit on one level, which also holds for the levels above it."""
        return replace(self, most={at: n.clamp(max=limit) if at >= level else n for at, n in self.most.items()})

    def times(self, copies: int) -> "NodeBounds":
        return replace(self, most={at: nodes * copies for at, nodes in self.most.items()})


class Action:
    """One change to many batches at once."""

    selects_nodes: ClassVar[bool] = True
    """It may remove, repeat or reorder nodes, or raise."""
    only_edges: ClassVar[bool] = False
    """It changes edges and nothing else."""
    keeps_superpoints: ClassVar[bool] = False
    """It leaves every node from level 1 up, and every edge, as it was."""
    follows_edges: ClassVar[bool] = False
    """The nodes that it keeps depend on the edges."""
    is_random: ClassVar[bool] = True
    """Its draws can decide whether a batch fails."""
    is_countable: ClassVar[bool] = False
    """`recount` gives its whole effect on the counts of nodes and edges."""

    def __call__(self, batches: Batches) -> Batches:
        raise NotImplementedError

    def reads(self, rules: SamplingRules) -> Set[str]:
        """The keys that it takes as stored, so that no earlier step may change them."""
        return set()

    def bounded(self, before: NodeBounds) -> NodeBounds:
        """The bounds after this action. One that can add nodes must override it."""
        return before

    def recount(self, nodes: list[Tensor], edges: list[Tensor]) -> None:
        """Update the batches' counts in place. Both lists are indexed by level."""


@dataclass(frozen=True)
class Raise(Action):
    """Makes every batch fail, for parameters that SPT accepts when it builds the step and then fails on."""

    exception: str
    is_random: ClassVar[bool] = False

    def __call__(self, batches: Batches) -> Batches:
        return batches.raising(torch.ones_like(batches.streams, dtype=torch.bool), self.exception)


@dataclass(frozen=True)
class RecordSizes(Action):
    """Notes each node's present size, as `NodeSize` does."""

    low: int
    selects_nodes: ClassVar[bool] = False
    keeps_superpoints: ClassVar[bool] = True
    is_random: ClassVar[bool] = False
    is_countable: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        batches = needing_parents(batches, self.low + 1, batches.traits.top, "dim")
        return replace(batches, node_size=batches.node_size or batches.sizes) if self.low == 0 else batches


@dataclass(frozen=True)
class ShrinkSuperpoints(Action):
    """Cuts each level-1 node down to its quota of voxels, which is at least one. Only the counts are followed."""

    quota: Quota
    keeps_superpoints: ClassVar[bool] = True
    is_random: ClassVar[bool] = False

    def __call__(self, batches: Batches) -> Batches:
        batches = needing_parents(batches, 0, 1, "device")
        shrunk = replace(batches, sizes=replace(batches.sizes, quotas=(*batches.sizes.quotas, self.quota)))
        return settle_each(batches, shrunk, 0, happens=True, disturbs=True)

    def bounded(self, before: NodeBounds) -> NodeBounds:
        return replace(before, voxels_per_node=min(before.voxels_per_node, self.quota.n_max or math.inf))


@dataclass(frozen=True)
class SampleDescendants(Action):
    """Keeps a quota of descendants at level `low` under each node of level `high`."""

    low: int
    high: int
    quota: Quota

    def __call__(self, batches: Batches) -> Batches:
        batches = needing_parents(batches, self.low, self.high, "device").with_rows()
        group = batches.ancestors(max(self.low, 1), self.high)
        starts = bounds(group, len(batches.rows[self.high]))
        if self.low == 0:
            return _select_voxels(batches, group, self.quota.of(run_sums(batches.voxels(), starts)), happens=True)
        keep = smallest(batches.keys(self.low, NODES), group, self.quota.of(starts.diff()))
        return select(batches, self.low, keep, happens=True, disturbs=True)


def _select_voxels(batches: Batches, group: Tensor, quota: Tensor, happens: Tensor | bool) -> Batches:
    """Keep `quota` voxels in each group of level-1 rows. A node that keeps none is lost."""
    size = batches.voxels()
    row, voxel = batches.workspace.expand(torch.zeros_like(size), size)
    key = draws.keys(pick(draws.branch(batches.keys(1, VOXELS), 0), row), voxel)
    left = run_sums(smallest(key, pick(group, row), quota), bounds(row, len(size)))
    return select(replace(batches, sizes=VoxelCounts(left)), 0, left > 0, happens, disturbs=True)


@dataclass(frozen=True)
class NodeDraw(Action):
    """Drops a number of a level's nodes at random. The number depends only on how many there are."""

    level: int
    weights: Weights = field(default=Weights(), kw_only=True)
    always_selects: ClassVar[bool] = False
    """SPT calls `NAG.select` even when no node is dropped."""

    def dropped(self, nodes: Tensor) -> Tensor:
        raise NotImplementedError

    def safe_key(self, least: Tensor, most: Tensor) -> Tensor:
        """A node whose key is below this is kept, in any batch that has from `least` to `most` nodes."""
        raise NotImplementedError

    def kept_share(self, most: int) -> float:
        """The least share that it keeps, of up to `most` nodes."""
        raise NotImplementedError

    def nodes_needed(self, left: int) -> int | None:
        """With this many nodes it leaves at least `left`, and any selection drops one. None when no count does."""
        raise NotImplementedError

    def may_select(self, before: NodeBounds) -> bool:
        return self.always_selects or bool(self.dropped(before.most[self.level]).any())

    def bounded(self, before: NodeBounds) -> NodeBounds:
        nodes = before.most[self.level]
        return before.capped(self.level, nodes - self.dropped(nodes))


@dataclass(frozen=True)
class DropNodes(NodeDraw):
    """Drops a share of a level's nodes, as `SampleSegments` does."""

    ratio: float
    always_selects: ClassVar[bool] = True

    def dropped(self, nodes: Tensor) -> Tensor:
        return (nodes.double() * self.ratio).long()

    def safe_key(self, least: Tensor, most: Tensor) -> Tensor:
        """By Hoeffding's inequality."""
        slack = (torch.full_like(least, draws.SURPRISE / 2, dtype=torch.float64) / least.clamp(min=1)).sqrt_()
        return ((1 - self.ratio - slack) * draws.KEYS).long()

    def kept_share(self, most: int) -> float:
        return 1 - self.ratio

    def nodes_needed(self, left: int) -> int:
        # Both err upwards, since SPT rounds `nodes * ratio` in floating point.
        return max(math.floor(1 / self.ratio) + 1, math.floor((left - 1) / (1 - self.ratio) + 1e-9) + 1)

    def reads(self, rules: SamplingRules) -> Set[str]:
        return HIERARCHY_KEYS | self.weights.reads(rules)

    def __call__(self, batches: Batches) -> Batches:
        batches = self.weights.checked(batches, self.level)
        return thin(batches, self.level, self.dropped(batches.counts(self.level)), self._choose)

    def _choose(self, batches: Batches) -> tuple[Tensor, Tensor | bool]:
        nodes, batch, key = batches.counts(self.level), batches.batch_of(self.level), batches.keys(self.level, NODES)
        dropped, order = self.dropped(nodes), self.weights.order(batches, self.level, key)
        keep = smallest(order, batch, nodes - dropped)
        keep |= key < pick(self.safe_key(nodes, nodes), batch)  # see shortcut.py
        return keep, batches.traits.rules.loses_links and self._reorders(batches, order, dropped == 0)

    def _reorders(self, batches: Batches, order: Tensor, keeps_all: Tensor) -> Tensor:
        """Whether a draw that keeps every node gives them in any order but the stored one."""
        rows, starts = batches.rows[self.level], batches.row_bounds(self.level)
        batch, row = batches.workspace.expand(starts[:-1], starts.diff() * keeps_all)
        stored = pick(batches.skeletons.levels[self.level]["stored"], pick(rows.node, row)).long()
        drawn = paired(batch, pick(order, pick(row, torch.argsort(paired(pick(rows.part, row), stored)))))
        return torch.zeros_like(keeps_all).index_fill_(0, pick(batch, where(drawn[1:] < drawn[:-1])), True)


@dataclass(frozen=True)
class CapNodes(NodeDraw):
    """Keeps at most `cap` of a level's nodes, as `NAGRestrictSize` does."""

    cap: int

    def dropped(self, nodes: Tensor) -> Tensor:
        return (nodes - self.cap).clamp(min=0)

    def safe_key(self, least: Tensor, most: Tensor) -> Tensor:
        """By Chernoff's bound."""
        safe = max(int((self.cap - math.sqrt(2 * draws.SURPRISE * self.cap)) * draws.KEYS), 0)
        return torch.where(most > self.cap, torch.full_like(most, min(safe, 2**62)) // most.clamp(min=1), draws.KEYS)

    def kept_share(self, most: int) -> float:
        return min(self.cap / most, 1)

    def nodes_needed(self, left: int) -> int | None:
        return left if left <= self.cap else None

    def __call__(self, batches: Batches) -> Batches:
        nodes = batches.counts(self.level)
        over = nodes > self.cap
        if not over.any():
            return batches
        if self.level:
            return thin(batches, self.level, self.dropped(nodes), self._choose, happens=over)
        batches = batches.with_rows()
        return _select_voxels(batches, batches.batch_of(1), nodes.clamp(max=self.cap), happens=over)

    def _choose(self, batches: Batches) -> tuple[Tensor, bool]:
        nodes, batch, key = batches.counts(self.level), batches.batch_of(self.level), batches.keys(self.level, NODES)
        keep = smallest(key, batch, nodes.clamp(max=self.cap))
        return keep | (key < pick(self.safe_key(nodes, nodes), batch)), False


@dataclass(frozen=True)
class EdgeAction(Action):
    """Changes the edges of one level."""

    level: int
    selects_nodes: ClassVar[bool] = False
    only_edges: ClassVar[bool] = True


class EdgeDraw(EdgeAction):
    """Drops some of a level's edges at random."""

    @property
    def leaves_an_edge(self) -> bool:
        """Whether a batch that has an edge always keeps one."""
        return True

    def _keep(self, batches: Batches, edges: Tensor, group: Tensor, quota: Tensor) -> Batches:
        key = batches.keys(self.level, EDGES)
        keep = smallest(draws.keys(draws.branch(pick(key, edges[0]), 0), pick(key, edges[1])), group, quota)
        return with_edges(batches, self.level, edges[:, where(keep)])


@dataclass(frozen=True)
class SampleOutgoing(EdgeDraw):
    """Keeps a quota of each node's outgoing edges, as `SampleEdges` does."""

    quota: Quota

    @property
    def leaves_an_edge(self) -> bool:
        return self.quota.n_min > 0

    def __call__(self, batches: Batches) -> Batches:
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        degree = bounds(edges[0], len(batches.rows[self.level])).diff()
        return self._keep(batches, edges, edges[0], self.quota.of(degree))


@dataclass(frozen=True)
class CapEdges(EdgeDraw):
    """Keeps at most `cap` of a level's edges, as `NAGRestrictSize` does."""

    cap: int
    is_countable: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        counts = edge_counts(batches, self.level)
        if not (counts > self.cap).any():
            return batches
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        batch = pick(batches.batch_of(self.level), edges[0])
        return self._keep(batches, edges, batch, counts.clamp(max=self.cap))

    def recount(self, nodes: list[Tensor], edges: list[Tensor]) -> None:
        edges[self.level] = edges[self.level].clamp(max=self.cap)


@dataclass(frozen=True)
class MirrorEdges(EdgeAction):
    """Adds the reverse of each edge, as the edge features do."""

    is_random: ClassVar[bool] = False
    is_countable: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        batches.workspace.claim(edges.numel())
        return with_edges(batches, self.level, by_source(torch.cat([edges, edges.flip(0)], 1)))

    def reads(self, rules: SamplingRules) -> Set[str]:
        return {"edge_index"}

    def recount(self, nodes: list[Tensor], edges: list[Tensor]) -> None:
        edges[self.level] = 2 * edges[self.level]


@dataclass(frozen=True)
class AddLoops(EdgeAction):
    """Gives each node an edge to itself, in the batches that have an edge at that level."""

    is_random: ClassVar[bool] = False
    is_countable: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        connected = edge_counts(with_edges(batches, self.level, edges), self.level) > 0
        loops = arange(len(batches.rows[self.level]), edges)[pick(connected, batches.batch_of(self.level))]
        return with_edges(batches, self.level, by_source(torch.cat([edges, loops.expand(2, -1)], 1)))

    def recount(self, nodes: list[Tensor], edges: list[Tensor]) -> None:
        edges[self.level] = edges[self.level] + nodes[self.level] * (edges[self.level] > 0)
