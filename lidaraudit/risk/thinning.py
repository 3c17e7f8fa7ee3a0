"""The crop bound: an upper bound on the chance that SPT's draws of nodes leave one crop's level without an edge.

SPT drops a fixed share of a level's nodes, without replacement, so every node's fate depends on all the others. That is
hard to calculate with, and the bound takes two steps.

1. `Thinning` replaces each such draw with *independent thinning*, in which every node is dropped on its own, with the
   same chance. SPT's draw is at most a constant factor likelier to empty a level. Crops are then independent too.
2. `edge_loss` picks a *matching* in the crop: edges that share no node. Under thinning they survive independently, so
   the chance of losing them all is a product. Losing every edge is no likelier than losing those.

A crop's bound is the largest such chance over its levels. Here a *row* is one node of one batch, and a *part* is one
crop or, with no crop, one cloud.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.skeleton.actions import NodeBounds, NodeDraw
from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.links import can_restore_earlier_losses, top_nodes_needed
from lidaraudit.skeleton.ragged import arange, pick, where
from lidaraudit.skeleton.selection import edges_of
from lidaraudit.skeleton.shortcut import ChainShape

LEAST = 1e-24
"""No chance is taken as smaller, so that logarithms and weights stay finite."""

LOG_UNIT = 1 << 20
_EXACT_DROPS = 4096
_MATCHING_ROUNDS = 3
_EDGE_BITS = 34


@dataclass(frozen=True)
class IndependentDraw:
    """One of the chain's draws of nodes, and the thinning that stands for it."""

    step: int
    action: NodeDraw
    kept: float
    """The least share of its level that the draw keeps, and so each node's chance of passing the thinning."""


@dataclass(frozen=True)
class Thinning:
    """A chain with its draws made independent. A batch fails with at most `factor` times its crop bounds' product."""

    shape: ChainShape
    draws: tuple[IndependentDraw, ...]
    """Those that can drop a node."""
    keeps: dict[int, float]
    """By level, a node's chance of passing every thinning of that level."""
    dependence_factor: float
    """SPT's draws are at most this much likelier to empty a level than the thinnings are."""
    top_nodes_needed: int
    """With fewer top-level nodes in a batch's crops, a draw may drop none, and SPT 3 then loses a link."""

    @property
    def factor(self) -> float:
        """A lost link is a second way to fail, where it can happen."""
        return self._edge_loss_factor * (2 if self.top_nodes_needed > 1 else 1)

    @property
    def centre_factor(self) -> float:
        """SPT's weights make a choice of centres at most this much likelier.

        Each weight is 1 plus an extra. The extras sum to at most `kinds`, which counts `by_size` and `by_class`.
        """
        crop = self.shape.crop
        return math.exp(crop.draw.weights.kinds) if crop and crop.is_local else 1.0

    @property
    def _edge_loss_factor(self) -> float:
        """Any of the levels may be the one that loses its edges."""
        return len(self.keeps) * self.dependence_factor

    def crop_bounds(self, crops: Batches) -> Tensor:
        """The crop bound for each batch, which holds one crop or a patch of one.

        A crop with few top-level nodes gets a higher bound, so that any batch with too few has a bound of 1 or more.
        See "Add SPT 3's lost links" in docs/risk.md.
        """
        loss, top_nodes = edge_loss(crops, self.keeps), crops.counts(crops.traits.top).double()
        bounds = torch.stack([loss.best(level)[0] for level in crops.levels]).amax(0).clamp(min=LEAST)
        needed = self.top_nodes_needed
        per_top_node = self._edge_loss_factor ** (-1 / (needed - 1)) if needed > 1 else 0.0
        return bounds.maximum(per_top_node**top_nodes * (top_nodes < needed))


@dataclass(frozen=True)
class EdgeMatching:
    """Edges of one level that survive independently.

    An edge also needs its ends' ancestors. So no two of these edges share an ancestor up to the level `fork`, and above
    the fork both ends of an edge have the same one. A higher fork uses longer edges, between different parents.
    """

    level: int
    fork: int
    ends: Tensor
    lost_under: dict[int, Tensor]
    """For each row of each level above the fork, the chance that all the matched edges under it are lost."""
    lost: Tensor
    """The same for each part."""


@dataclass(frozen=True)
class EdgeLossBound:
    """Bounds the chance that thinning leaves a level of a part without an edge."""

    survives: dict[int, Tensor]
    """For each row, the chance that it passes its level's thinning and, above level 1, has a child that survives."""
    matchings: dict[int, list[EdgeMatching]]
    """By level, one for each fork."""

    def best(self, level: int) -> tuple[Tensor, Tensor]:
        """For each part, the lowest bound on losing every edge of that level, and which matching gives it."""
        chances = torch.stack([each.lost for each in self.matchings[level]])
        return chances.amin(0), chances.argmin(0)


def thinning_of(prepared: PreparedSplit) -> Thinning | None:
    """None when nothing can be proved about the chain."""
    shape, traits = ChainShape.of(prepared.engine.chain), prepared.engine.chain.traits
    if shape is None or prepared.engine.skeletons.may_fail_selection:
        return None
    selects_before_crop = any(action.selects_nodes for _, action in shape.before)
    is_local, level = shape.has_local_crop, shape.crop.draw.level if shape.crop else 1
    if traits.rules.loses_links and selects_before_crop and not can_restore_earlier_losses(level, is_local=is_local):
        return None
    draws = tuple(_possible_draws(shape, prepared))
    if (level > 1 and not is_local) or not _edge_draws_are_safe(shape, draws):
        return None
    keeps, dependence = dict.fromkeys(range(1, traits.top + 1), 1.0), 1.0
    for draw in draws:
        keeps[draw.action.level] *= draw.kept
        dependence *= _dependence_factor(1 - draw.kept, draw.action.weights.kinds)
    needed = top_nodes_needed([draw.action for draw in draws], traits.top) if traits.rules.loses_links else 1
    return None if needed is None else Thinning(shape, draws, keeps, dependence, needed)


def _possible_draws(shape: ChainShape, prepared: PreparedSplit) -> Iterator[IndependentDraw]:
    """A cap on nodes is left out when no batch can reach it."""
    limits = _most_nodes(shape, prepared)
    for step, draw in shape.node_draws:
        if draw.may_select(limits):
            yield IndependentDraw(step, draw, draw.kept_share(int(limits.most[draw.level])))
        limits = draw.bounded(limits)


def _most_nodes(shape: ChainShape, prepared: PreparedSplit) -> NodeBounds:
    """At each level of any batch, after its crop."""
    crop, skeletons = shape.crop, prepared.engine.skeletons
    width = min(prepared.schedule.batch_size, prepared.schedule.dealt)
    largest = NodeBounds({at: level.count.max().cpu() for at, level in skeletons.levels.items()})
    if crop is None:
        return largest.times(width)
    parts = crop.most_parts(width, prepared.engine.chain.traits.rules)
    loose = crop.part_bounds(largest).times(parts)
    capped = any(draw.may_select(loose) for _, draw in shape.node_draws if not draw.always_selects)
    return crop.part_bounds(largest, skeletons).times(parts) if capped else loose


def _edge_draws_are_safe(shape: ChainShape, draws: tuple[IndependentDraw, ...]) -> bool:
    """Whether they change no verdict: each leaves an edge where it found one, and no node is dropped afterwards."""
    node_draws = shape.node_draws.index((draws[-1].step, draws[-1].action)) + 1 if draws else 0
    return all(earlier >= node_draws and action.leaves_an_edge for earlier, action in shape.edge_draws)


def _dependence_factor(ratio: float, kinds: int) -> float:
    """How many times likelier one of SPT's draws is to empty a level than its thinning is, at most.

    The draw drops that ratio of any n nodes, with that many kinds of weight. It can be coupled with its thinning, so
    that it drops only nodes that the thinning drops too. That succeeds with at least the chance c that
    Binomial(n + kinds, ratio) reaches floor(n * ratio) + kinds. Dropping more never restores an edge, so the factor is
    1 / c, for the n with the least c.
    """
    if not kinds:
        return 2  # a binomial's median is at least the floor of its mean
    dropped = np.arange(1, _EXACT_DROPS + 1)
    fewest = np.floor(dropped / max(ratio, 1e-12)).astype(np.int64)  # the least n for each count has the least c
    # Beyond those, the chance is a half less at most `kinds` values of the binomial, each below its peak.
    peak = 1 / math.sqrt(_EXACT_DROPS * (1 - ratio))
    least = min(betainc(dropped + kinds, fewest - dropped + 1, max(ratio, 1e-12)).min(), 0.5 - kinds * peak)
    # As the ratio nears 1, that estimate by the peak is too low to use, so a floor on c takes over.
    return 1 / max(float(least), math.exp(-kinds) / 2)


def edge_loss(crops: Batches, keeps: dict[int, float]) -> EdgeLossBound:
    """Find matchings at every level of every part. `keeps` is `Thinning.keeps`."""
    survives = {1: torch.full_like(crops.rows[1].node, keeps[1], dtype=torch.float64)}
    for level in crops.levels[1:]:
        survives[level] = keeps[level] * (1 - products(1 - survives[level - 1], *parents_of(crops, level - 1)))
    loss, worst = EdgeLossBound(survives, {}), torch.full_like(crops.parts.batch, LEAST, dtype=torch.float64)
    for level in reversed(crops.levels):
        loss.matchings[level] = _matchings(crops, level, survives[level], keeps, worst)
        worst = worst.maximum(loss.best(level)[0])
    return loss


def _matchings(
    crops: Batches, level: int, survives: Tensor, keeps: dict[int, float], enough: Tensor
) -> list[EdgeMatching]:
    """One for each fork, from `level` up. A part whose bound is already `enough` is left out of the higher forks."""
    edges, matchings = edges_of(crops, level), []
    # The edges that are left, and the ancestors of their two ends at the fork.
    edge, (one, other) = arange(edges.shape[1], edges), edges
    wanted = torch.ones_like(enough, dtype=torch.bool)
    for fork in crops.levels[level - 1 :]:
        parent, parents = parents_of(crops, fork)
        one_up, other_up = pick(parent, one), pick(parent, other)
        matched = _greedy_matching(crops, fork, one, other, where((one_up == other_up) & (one != other)))
        ends = edges.index_select(1, pick(edge, matched))
        edge_survives = pick(survives, ends[0]) * pick(survives, ends[1])
        for at in range(level + 1, fork + 1):
            edge_survives *= keeps[at] ** 2
        lost, lost_under = products(1 - edge_survives, pick(one_up, matched), parents), {}
        for at in crops.levels[fork:]:
            lost_under[at] = 1 - keeps[at] + keeps[at] * lost
            lost = products(lost_under[at], *parents_of(crops, at))
        matchings.append(EdgeMatching(level, fork, ends, lost_under, lost))
        wanted &= lost > enough
        rest = where((one_up != other_up) & pick(pick(wanted, crops.rows[fork].part), one))
        one, other, edge = pick(one_up, rest), pick(other_up, rest), pick(edge, rest)
    return matchings


def _greedy_matching(crops: Batches, level: int, one: Tensor, other: Tensor, edges: Tensor) -> Tensor:
    """Some of `edges`, no two of which share a row. In each round, an edge wins if it has the lowest key at both ends.

    Edges whose ends have few others get low keys, which makes the matching larger.
    """
    one, other = pick(one, edges), pick(other, edges)
    rows = len(crops.rows[level])
    degree = (torch.bincount(one, minlength=rows) + torch.bincount(other, minlength=rows)).clamp_(max=63)
    rank = degree << 20 | crops.keys(level, 0) >> 13
    key, matched = (pick(rank, one) + pick(rank, other)) << _EDGE_BITS | edges, []
    for _ in range(_MATCHING_ROUNDS):
        lowest = torch.full_like(rank, 1 << 62).scatter_reduce_(0, one, key, "amin")
        lowest.scatter_reduce_(0, other, key, "amin")
        wins = where((pick(lowest, one) == key) & (pick(lowest, other) == key))
        matched.append(pick(key, wins) & (1 << _EDGE_BITS) - 1)
        free = torch.ones_like(rank, dtype=torch.bool)
        free.index_fill_(0, torch.cat([pick(one, wins), pick(other, wins)]), False)
        left = where(pick(free, one) & pick(free, other))
        one, other, key = pick(one, left), pick(other, left), pick(key, left)
    return torch.cat(matched)


def parents_of(crops: Batches, level: int) -> tuple[Tensor, int]:
    """Each row's parent, and how many parents there are. The top level's parents are the parts."""
    if level == crops.traits.top:
        return crops.rows[level].part, len(crops.parts.batch)
    return crops.parent_rows(level), len(crops.rows[level + 1])


def integer_logs(chance: Tensor) -> Tensor:
    """In units of `1 / LOG_UNIT`, rounded up. Integers, so that no device's order of addition shows."""
    return chance.clamp(min=LEAST).log_().mul_(LOG_UNIT).ceil_().long()


def products(chance: Tensor, group: Tensor, groups: int) -> Tensor:
    """The product of the chances in each group, rounded up."""
    logs = integer_logs(chance)
    return logs.new_zeros(groups).index_add_(0, group, logs).double().div_(LOG_UNIT).exp_()
