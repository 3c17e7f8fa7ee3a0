"""What the transforms do to a skeleton, one level at a time. Crops are in `crops.py`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from lidaraudit.chain import draws
from lidaraudit.chain.batches import Batches
from lidaraudit.chain.edges import by_source, edge_counts, edges_of, with_edges
from lidaraudit.chain.ragged import arange, bounds, paired, pick, run_sums, smallest, where
from lidaraudit.chain.selection import needing_parents, select, settle_each, thin
from lidaraudit.chain.sizes import Quota, Sizes
from lidaraudit.chain.weights import Weights

# What a step's random numbers are for, so that no two uses share them.
NODES, EDGES, VOXELS, CENTRES, TURNS = range(5)


class Action:
    only_edges: ClassVar[bool] = False
    """It changes no node and cannot raise."""

    def __call__(self, batches: Batches) -> Batches:
        raise NotImplementedError


@dataclass(frozen=True)
class Raise(Action):
    """Parameters that SPT accepts, and then fails on at every batch."""

    exception: str

    def __call__(self, batches: Batches) -> Batches:
        return batches.raising(torch.ones_like(batches.streams, dtype=torch.bool), self.exception)


@dataclass(frozen=True)
class RecordSizes(Action):
    low: int

    def __call__(self, batches: Batches) -> Batches:
        batches = needing_parents(batches, self.low + 1, batches.setting.top, "dim")
        return replace(batches, node_size=batches.node_size or batches.sizes) if self.low == 0 else batches


@dataclass(frozen=True)
class ShrinkSuperpoints(Action):
    """Each level-1 node keeps its quota of voxels, which is at least one. Which ones does not matter here."""

    quota: Quota

    def __call__(self, batches: Batches) -> Batches:
        batches = needing_parents(batches, 0, 1, "device")
        shrunk = replace(batches, sizes=replace(batches.sizes, quotas=(*batches.sizes.quotas, self.quota)))
        return settle_each(batches, shrunk, 0, happens=True, disturbs=True)


@dataclass(frozen=True)
class SampleDescendants(Action):
    """Each node of level `high` keeps its quota of descendants at level `low`."""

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
    return select(replace(batches, sizes=Sizes(left)), 0, left > 0, happens, disturbs=True)


@dataclass(frozen=True)
class DropNodes(Action):
    level: int
    ratio: float
    weights: Weights

    def dropped(self, nodes: Tensor) -> Tensor:
        return (nodes.double() * self.ratio).long()

    def __call__(self, batches: Batches) -> Batches:
        batches = self.weights.checked(batches, self.level)
        return thin(batches, self.level, self.dropped(batches.counts(self.level)), self._choose)

    def _choose(self, batches: Batches) -> tuple[Tensor, Tensor | bool]:
        nodes, batch, key = batches.counts(self.level), batches.batch_of(self.level), batches.keys(self.level, NODES)
        dropped, order = self.dropped(nodes), self.weights.order(batches, self.level, key)
        keep = smallest(order, batch, nodes - dropped)
        keep |= key < pick(draws.safe_below_ratio(nodes, self.ratio), batch)  # see shortcut.py
        return keep, batches.setting.rules.skips_unchanged_levels and self._reorders(batches, order, dropped == 0)

    def _reorders(self, batches: Batches, order: Tensor, keeps_all: Tensor) -> Tensor:
        """Whether a draw that keeps every node gives them in any order but the stored one."""
        rows, starts = batches.rows[self.level], batches.row_bounds(self.level)
        batch, row = batches.workspace.expand(starts[:-1], starts.diff() * keeps_all)
        stored = pick(batches.skeletons.levels[self.level]["stored"], pick(rows.node, row)).long()
        drawn = paired(batch, pick(order, pick(row, torch.argsort(paired(pick(rows.part, row), stored)))))
        return torch.zeros_like(keeps_all).index_fill_(0, pick(batch, where(drawn[1:] < drawn[:-1])), True)


@dataclass(frozen=True)
class CapNodes(Action):
    level: int
    cap: int

    def __call__(self, batches: Batches) -> Batches:
        nodes = batches.counts(self.level)
        over = nodes > self.cap
        if not over.any():
            return batches
        if self.level:
            return thin(batches, self.level, (nodes - self.cap).clamp(min=0), self._choose, happens=over)
        batches = batches.with_rows()
        return _select_voxels(batches, batches.batch_of(1), nodes.clamp(max=self.cap), happens=over)

    def _choose(self, batches: Batches) -> tuple[Tensor, bool]:
        nodes, batch, key = batches.counts(self.level), batches.batch_of(self.level), batches.keys(self.level, NODES)
        keep = smallest(key, batch, nodes.clamp(max=self.cap))
        return keep | (key < pick(draws.safe_below_cap(nodes, self.cap), batch)), False


def _keep_edges(batches: Batches, level: int, edges: Tensor, group: Tensor, quota: Tensor) -> Batches:
    key = batches.keys(level, EDGES)
    keep = smallest(draws.keys(draws.branch(pick(key, edges[0]), 0), pick(key, edges[1])), group, quota)
    return with_edges(batches, level, edges[:, where(keep)])


@dataclass(frozen=True)
class SampleOutgoing(Action):
    level: int
    quota: Quota
    only_edges: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        degree = bounds(edges[0], len(batches.rows[self.level])).diff()
        return _keep_edges(batches, self.level, edges, edges[0], self.quota.of(degree))


@dataclass(frozen=True)
class CapEdges(Action):
    level: int
    cap: int
    only_edges: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        counts = edge_counts(batches, self.level)
        if not (counts > self.cap).any():
            return batches
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        batch = pick(batches.batch_of(self.level), edges[0])
        return _keep_edges(batches, self.level, edges, batch, counts.clamp(max=self.cap))


@dataclass(frozen=True)
class MirrorEdges(Action):
    level: int
    only_edges: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        batches.workspace.claim(edges.numel())
        return with_edges(batches, self.level, by_source(torch.cat([edges, edges.flip(0)], 1)))


@dataclass(frozen=True)
class AddLoops(Action):
    """One per node, in batches that have an edge at that level."""

    level: int
    only_edges: ClassVar[bool] = True

    def __call__(self, batches: Batches) -> Batches:
        batches = batches.with_rows()
        edges = edges_of(batches, self.level)
        connected = edge_counts(with_edges(batches, self.level, edges), self.level) > 0
        loops = arange(len(batches.rows[self.level]), edges)[pick(connected, batches.batch_of(self.level))]
        return with_edges(batches, self.level, by_source(torch.cat([edges, loops.expand(2, -1)], 1)))
