"""Bound the chance that independent draws leave some level of a patch without an edge.

A witness is an edge with the ancestors and descendants that it needs. Witnesses that share none of them live or die
independently, so their chances multiply.
"""

import torch
from torch import Tensor

from lidaraudit.chain import draws
from lidaraudit.chain.batches import Batches
from lidaraudit.chain.edges import edges_of
from lidaraudit.chain.ragged import pick, where

LEAST = 1e-24
"""No chance is taken as smaller, so that logarithms and weights stay finite."""

_LOG_UNIT = 1 << 16  # logarithms are summed as integers, rounded up, so that no order of addition shows
_MATCHING_ROUNDS = 3


def edgeless_chance(patch: Batches, keeps: dict[int, float]) -> Tensor:
    """For each batch, a bound that holds for every one of its levels."""
    alive = {1: torch.full_like(patch.rows[1].node, keeps[1], dtype=torch.float64)}
    for level in patch.levels[1:]:
        alive[level] = keeps[level] * (1 - _all_of(1 - alive[level - 1], *_above(patch, level - 1)))
    worst = torch.full_like(patch.streams, LEAST, dtype=torch.float64)
    for level in reversed(patch.levels):
        worst = worst.maximum(_level_chance(patch, level, alive[level], keeps, worst))
    return worst


def _level_chance(patch: Batches, level: int, alive: Tensor, keeps: dict[int, float], enough: Tensor) -> Tensor:
    """The best of one bound per level at which witnesses branch apart. It stops improving one that is `enough`."""
    best = torch.ones_like(enough)
    one, other = edges_of(patch, level)
    chance = pick(alive, one) * pick(alive, other)
    for fork in patch.levels[level - 1 :]:
        above, count = _above(patch, fork)
        one_up, other_up = pick(above, one), pick(above, other)
        chosen = _matching(patch, fork, one, other, where((one_up == other_up) & (one != other)))
        dead = _all_of(1 - pick(chance, chosen), pick(one_up, chosen), count)
        for at in patch.levels[fork:]:
            dead = _all_of(1 - keeps[at] * (1 - dead), *_above(patch, at))
        best = best.minimum(dead)
        if fork < patch.setting.top:
            rest = where((one_up != other_up) & pick(pick(best > enough, patch.batch_of(fork)), one))
            one, other, chance = pick(one_up, rest), pick(other_up, rest), pick(chance, rest) * keeps[fork + 1] ** 2
    return best


def _above(patch: Batches, level: int) -> tuple[Tensor, int]:
    """Each row's parent, and how many there are. The top level's parents are the batches."""
    if level == patch.setting.top:
        return patch.batch_of(level), len(patch)
    return patch.parent_rows(level), len(patch.rows[level + 1])


def _all_of(chance: Tensor, group: Tensor, groups: int) -> Tensor:
    logs = chance.clamp(min=LEAST).log_().mul_(_LOG_UNIT).ceil_().long()
    return logs.new_zeros(groups).index_add_(0, group, logs).double().div_(_LOG_UNIT).exp_()


def _matching(patch: Batches, level: int, one: Tensor, other: Tensor, edges: Tensor) -> Tensor:
    """Some of `edges`, no two of which share a row. Those whose ends have few others go first."""
    rows = len(patch.rows[level])
    ends = torch.stack([pick(one, edges), pick(other, edges)])
    degree = torch.bincount(ends.view(-1), minlength=rows).clamp_(max=63)
    rank = degree << 20 | patch.keys(level, 0) >> 13
    key = (pick(rank, ends[0]) + pick(rank, ends[1])) << 34 | edges
    chosen = []
    for _ in range(_MATCHING_ROUNDS):
        first = torch.full_like(rank, draws.KEYS << 30).scatter_reduce_(0, ends.view(-1), key.repeat(2), "amin")
        wins = where((pick(first, ends[0]) == key) & (pick(first, ends[1]) == key))
        chosen.append(pick(key, wins) & (1 << 34) - 1)
        free = torch.ones_like(rank, dtype=torch.bool).index_fill_(0, ends.index_select(1, wins).view(-1), False)
        left = where(pick(free, ends[0]) & pick(free, ends[1]))
        ends, key = torch.stack([pick(end, left) for end in ends]), pick(key, left)
    return torch.cat(chosen)
