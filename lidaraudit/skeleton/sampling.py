"""Draws nodes as SPT does: the weights of a draw, and the centres of crops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lidaraudit.skeleton import draws
from lidaraudit.skeleton.batches import Batches, Centres, SamplingRules
from lidaraudit.skeleton.draws import CENTRES, TURNS
from lidaraudit.skeleton.links import needing_parents
from lidaraudit.skeleton.ragged import arange, bounds, paired, pick, run_sums, smallest, where

_TOO_MANY = "RuntimeError: cannot sample n_sample > prob_dist.size(-1) samples without replacement"


@dataclass(frozen=True)
class Weights:
    """The weights by which SPT draws crop centres, and the segments to keep.

    Each node weighs 1, and each kind of weight that is on shares out 1 more among a batch's nodes.
    """

    by_size: bool = False
    by_class: bool = False

    @property
    def kinds(self) -> int:
        return self.by_size + self.by_class

    def reads(self, rules: SamplingRules) -> set[str]:
        """The keys that the weights are made from."""
        sizes = {"size", "node_size"} if rules.weighs_by_node_size else {"size"}
        return ({"y"} if self.by_class else set()) | (sizes if self.by_size else set())

    def checked(self, batches: Batches, level: int) -> Batches:
        return needing_parents(batches, 1, level, "dim") if self.by_size else batches

    def order(self, batches: Batches, level: int, key: Tensor) -> Tensor:
        """From each row's uniform key, one that sorts the rows as SPT would draw them."""
        return draws.race(key, self.of(batches, level)) if self.kinds else key

    def of(self, batches: Batches, level: int) -> Tensor:
        starts, batch = batches.row_bounds(level), batches.batch_of(level)
        weight = torch.ones_like(batch, dtype=torch.float64)
        for wanted, scores in ((self.by_size, _size_scores), (self.by_class, _class_scores)):
            if wanted:
                score = scores(batches, level)
                weight += score.double().div_(pick(run_sums(score, starts).clamp_(min=1).double(), batch))
        return weight


def size_score(size: Tensor) -> Tensor:
    # Rounding to an integer absorbs the last bits of pow, in which devices differ.
    return size.double().pow_(0.333).mul_(256).round_().long()


def _size_scores(batches: Batches, level: int) -> Tensor:
    size = batches.voxels(batches.node_size if batches.traits.rules.weighs_by_node_size else None)
    for below in range(1, level):
        size = size.new_zeros(len(batches.rows[below + 1])).index_add_(0, batches.parent_rows(below), size)
    return size_score(size)


def _class_scores(batches: Batches, level: int) -> Tensor:
    rows = batches.rows[level]
    batches.workspace.claim(len(rows) * batches.skeletons.summaries[0].classes // 4)
    labels = batches.skeletons.levels[level].labels(pick(batches.parts.cloud, rows.part), rows.node)
    rarity = run_sums(labels, batches.row_bounds(level)).double().sqrt_().add_(1).reciprocal_().mul_(1 << 32).long()
    return (pick(rarity, batches.batch_of(level)) * (labels > 0)).amax(1)


@dataclass(frozen=True)
class Pools:
    """The sets of nodes that centres come from. Each tensor has a row per batch and a column per pool."""

    size: Tensor
    turn: Tensor
    owed: Tensor
    """The centres that it must give."""


@dataclass(frozen=True)
class CentreDraw:
    """Draws `k` crop centres for each batch, without replacement: from each cloud in turn, or from the whole batch."""

    level: int
    k: int
    weights: Weights
    per_cloud: bool

    def pools(self, batches: Batches) -> Pools:
        parts = batches.parts
        width = int(parts.group.max()) + 1 if self.per_cloud and len(parts.group) else 1
        size = batches.streams.new_zeros(len(batches) * width)
        size = size.index_add_(0, self._pool_of_part(batches, width), batches.part_counts(self.level)).view(-1, width)
        column = arange(width, size).expand_as(size)
        if batches.traits.rules.shuffles_clouds:
            key = torch.where(size > 0, draws.keys(batches.stream(TURNS)[:, None], column), draws.KEYS)
            turn, visited = torch.argsort(torch.argsort(key, dim=1, stable=True), dim=1), (size > 0).sum(1, True)
        else:
            turn, visited = column, ((column + 1) * (size > 0)).amax(1, True)
        k = torch.where(size.sum(1, True) > self.k, self.k, 1)
        each = (k // visited.clamp(min=1)).clamp(min=1)
        left = (k - turn * each).clamp(min=0)
        return Pools(size, turn, torch.where(turn == visited - 1, left, left.minimum(each)) * (turn < visited))

    def _pool_of_part(self, batches: Batches, width: int) -> Tensor:
        return batches.parts.batch * width + batches.parts.group * self.per_cloud

    def __call__(self, batches: Batches) -> tuple[Batches, Centres]:
        batches = self.weights.checked(batches, self.level)
        pools = self.pools(batches)
        short = pools.owed > pools.size
        batches = batches.raising(short.any(1), _TOO_MANY, self.level)
        # A batch that raised goes on with one centre in each cloud that fell short, which puts the blame there.
        owed = torch.where(short.any(1, True), short & (pools.size > 0), pools.owed).view(-1)
        width = pools.size.shape[1]
        pool, place = self._by_weight(batches, owed, width) if self.weights.kinds else _evenly(batches, pools, owed)
        order = torch.argsort(paired(pool // width, pick(pools.turn.reshape(-1), pool)), stable=True)
        return batches, self.at(batches, pick(place, order))

    def _by_weight(self, batches: Batches, owed: Tensor, width: int) -> tuple[Tensor, Tensor]:
        batches = batches.with_rows()
        key = self.weights.order(batches, self.level, batches.keys(self.level, CENTRES))
        pool = pick(self._pool_of_part(batches, width), batches.rows[self.level].part)
        place = where(smallest(key, pool, owed))
        place = pick(place, torch.argsort(paired(pick(pool, place), pick(key, place)), stable=True))
        return pick(pool, place), place

    def at(self, batches: Batches, place: Tensor) -> Centres:
        """The centres at the given places, which count the present nodes of all the batches in order."""
        parts, counts = batches.parts, batches.part_counts(self.level)
        ends = counts.cumsum(0)
        part = torch.searchsorted(ends, place, right=True)
        batch, cloud = pick(parts.batch, part), pick(parts.cloud, part)
        if batches.rows:
            node = pick(batches.rows[self.level].node, place)
        else:
            node = pick(batches.skeletons.levels[self.level].start, cloud) + place - pick(ends - counts, part)
        turn = arange(len(batch), batch) - pick(bounds(batch, len(batches)), batch)
        return Centres(self.level, batch, turn, part, pick(parts.slot, part), cloud, node)


def _evenly(batches: Batches, pools: Pools, owed: Tensor) -> tuple[Tensor, Tensor]:
    size, width = pools.size.view(-1), pools.size.shape[1]
    pool, counter = batches.workspace.expand(torch.zeros_like(owed), owed)
    stream = draws.branch(pick(batches.stream(CENTRES), pool // width), pool % width)
    return pool, draws.distinct(stream, counter, pool, pick(size, pool)) + pick(size.cumsum(0) - size, pool)
