"""Bound the chance that independent draws leave a level of a crop without an edge.

A witness is an edge with the ancestors and descendants that it needs. Witnesses that share none of them below some
level, their fork, live or die independently under their parent there, so the chance that all die is a product.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.ragged import arange, pick, where
from lidaraudit.skeleton.selection import edges_of

LEAST = 1e-24
"""No chance is taken as smaller, so that logarithms and weights stay finite."""

LOG_UNIT = 1 << 20
_MATCHING_ROUNDS = 3
_EDGE_BITS = 34


@dataclass(frozen=True)
class Witnesses:
    """Edges of one level, whose ends have different ancestors up to `fork` and the same above it."""

    level: int
    fork: int
    ends: Tensor
    dead: dict[int, Tensor]
    """For each row of each level above the fork, the chance that none under it survives."""
    chance: Tensor
    """The same for each part."""


@dataclass(frozen=True)
class EdgeSurvivalBound:
    alive: dict[int, Tensor]
    """For each row, the chance that it and one line of its descendants pass the draws at their own levels."""
    witnesses: dict[int, list[Witnesses]]
    """By level, one set for each fork."""

    def best(self, level: int) -> tuple[Tensor, Tensor]:
        """For each part, the bound on losing every edge of that level, and which set gives it."""
        chances = torch.stack([each.chance for each in self.witnesses[level]])
        return chances.amin(0), chances.argmin(0)


def edge_survival(crops: Batches, keeps: dict[int, float]) -> EdgeSurvivalBound:
    alive = {1: torch.full_like(crops.rows[1].node, keeps[1], dtype=torch.float64)}
    for level in crops.levels[1:]:
        alive[level] = keeps[level] * (1 - all_of(1 - alive[level - 1], *above(crops, level - 1)))
    found, worst = EdgeSurvivalBound(alive, {}), torch.full_like(crops.parts.batch, LEAST, dtype=torch.float64)
    for level in reversed(crops.levels):
        found.witnesses[level] = _witnesses(crops, level, alive[level], keeps, worst)
        worst = worst.maximum(found.best(level)[0])
    return found


def _witnesses(crops: Batches, level: int, alive: Tensor, keeps: dict[int, float], enough: Tensor) -> list[Witnesses]:
    """A part whose bound is already `enough` is left out of the higher forks."""
    edges, sets = edges_of(crops, level), []
    (one, other), edge, wanted = edges, arange(edges.shape[1], edges), torch.ones_like(enough, dtype=torch.bool)
    for fork in crops.levels[level - 1 :]:
        parent, parents = above(crops, fork)
        one_up, other_up = pick(parent, one), pick(parent, other)
        chosen = _matching(crops, fork, one, other, where((one_up == other_up) & (one != other)))
        ends = edges.index_select(1, pick(edge, chosen))
        survives = pick(alive, ends[0]) * pick(alive, ends[1])
        for at in range(level + 1, fork + 1):
            survives *= keeps[at] ** 2
        chance, dead = all_of(1 - survives, pick(one_up, chosen), parents), {}
        for at in crops.levels[fork:]:
            dead[at] = 1 - keeps[at] + keeps[at] * chance
            chance = all_of(dead[at], *above(crops, at))
        sets.append(Witnesses(level, fork, ends, dead, chance))
        wanted &= chance > enough
        rest = where((one_up != other_up) & pick(pick(wanted, crops.rows[fork].part), one))
        one, other, edge = pick(one_up, rest), pick(other_up, rest), pick(edge, rest)
    return sets


def above(crops: Batches, level: int) -> tuple[Tensor, int]:
    """Each row's parent, and how many there are. The top level's parents are the parts."""
    if level == crops.traits.top:
        return crops.rows[level].part, len(crops.parts.batch)
    return crops.parent_rows(level), len(crops.rows[level + 1])


def whole_logs(chance: Tensor) -> Tensor:
    """In units of `1 / LOG_UNIT`, rounded up. Integers, so that no device's order of addition shows."""
    return chance.clamp(min=LEAST).log_().mul_(LOG_UNIT).ceil_().long()


def all_of(chance: Tensor, group: Tensor, groups: int) -> Tensor:
    logs = whole_logs(chance)
    return logs.new_zeros(groups).index_add_(0, group, logs).double().div_(LOG_UNIT).exp_()


def _matching(crops: Batches, level: int, one: Tensor, other: Tensor, edges: Tensor) -> Tensor:
    """Some of `edges`, no two of which share a row. Those whose ends have few others go first."""
    one, other = pick(one, edges), pick(other, edges)
    rows = len(crops.rows[level])
    degree = (torch.bincount(one, minlength=rows) + torch.bincount(other, minlength=rows)).clamp_(max=63)
    rank = degree << 20 | crops.keys(level, 0) >> 13
    key, chosen = (pick(rank, one) + pick(rank, other)) << _EDGE_BITS | edges, []
    for _ in range(_MATCHING_ROUNDS):
        first = torch.full_like(rank, 1 << 62).scatter_reduce_(0, one, key, "amin")
        first.scatter_reduce_(0, other, key, "amin")
        wins = where((pick(first, one) == key) & (pick(first, other) == key))
        chosen.append(pick(key, wins) & (1 << _EDGE_BITS) - 1)
        free = torch.ones_like(rank, dtype=torch.bool)
        free.index_fill_(0, torch.cat([pick(one, wins), pick(other, wins)]), False)
        left = where(pick(free, one) & pick(free, other))
        one, other, key = pick(one, left), pick(other, left), pick(key, left)
    return torch.cat(chosen)
