"""Draw the nodes that independent draws would drop, given that they kill every witness."""

import torch
from torch import Tensor

from lidaraudit.risk.edge_survival import LOG_UNIT, EdgeSurvivalBound, Witnesses, above, whole_logs
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.ragged import bounds, pick, where

FREE, DEAD, ALIVE = range(3)
"""A row's fate is left to chance, or it must be dropped, or it must not be."""

_OWN, _FIRST_TO_DIE, _FIRST_TO_LIVE = range(8, 11)  # beside the purposes of `chain.actions`


def uniform(batches: Batches, level: int, purpose: int) -> Tensor:
    return (batches.keys(level, purpose).double() + 0.5) / draws.KEYS


def marks_for(
    crops: Batches, keeps: dict[int, float], edge_survival: EdgeSurvivalBound, doomed: Tensor
) -> dict[int, Tensor]:
    """A mark for each row. `doomed` is the level whose witnesses must die in each batch, or 0."""
    marks = {level: torch.full_like(rows.node, FREE) for level, rows in crops.rows.items()}
    for level, sets in edge_survival.witnesses.items():
        best = torch.where(pick(doomed, crops.parts.batch) == level, edge_survival.best(level)[1], -1)
        for number, witnesses in enumerate(sets):
            if (parts := best == number).any():
                ends = _spared_above(crops, keeps, witnesses, parts, marks)
                fates = _break_each(crops, keeps, edge_survival.alive[level], witnesses, ends, marks)
                _pass_down(crops, keeps, edge_survival.alive, level, fates, marks)
    return marks


def _spared_above(
    crops: Batches, keeps: dict[int, float], witnesses: Witnesses, parts: Tensor, marks: dict[int, Tensor]
) -> Tensor:
    """Mark the levels above the fork, and give the witnesses that this leaves alive."""
    owing = parts
    for level in reversed(crops.levels[witnesses.fork :]):
        owing = pick(owing, above(crops, level)[0])
        dropped = uniform(crops, level, _OWN) * witnesses.dead[level] < 1 - keeps[level]
        marks[level] = torch.where(owing, torch.where(dropped, DEAD, ALIVE), marks[level])
        owing = owing & ~dropped
    at_fork = pick(crops.ancestors(witnesses.level, witnesses.fork), witnesses.ends[0])
    return witnesses.ends.index_select(1, where(pick(owing, pick(above(crops, witnesses.fork)[0], at_fork))))


def _break_each(
    crops: Batches, keeps: dict[int, float], alive: Tensor, witnesses: Witnesses, ends: Tensor, marks: dict[int, Tensor]
) -> Tensor:
    """A witness is a series of links: its ends, and their ancestors up to the fork. One is the first to break.

    The ancestors are marked here. The ends' fates also bind their descendants, and are returned.
    """
    level, fates = witnesses.level, torch.full_like(marks[witnesses.level], FREE)
    links = [(fates, end, pick(alive, end)) for end in ends]
    for at in range(level + 1, witnesses.fork + 1):
        chance = alive.new_full((ends.shape[1],), keeps[at])
        links += [(marks[at], pick(crops.ancestors(level, at), end), chance) for end in ends]
    holding = torch.stack([chance for _, _, chance in links]).cumprod(0)
    first = (holding >= 1 - pick(uniform(crops, level, _FIRST_TO_DIE), ends[0]) * (1 - holding[-1])).sum(0)
    for number, (table, rows, _) in enumerate(links):
        table[rows] = torch.where(first > number, ALIVE, torch.where(first == number, DEAD, FREE))
    return fates


def _pass_down(
    crops: Batches, keeps: dict[int, float], alive: dict[int, Tensor], top: int, fates: Tensor, marks: dict[int, Tensor]
) -> None:
    """A dead row is dropped itself or has only dead children. A live one has a first live child."""
    for level in range(top, 0, -1):
        dropped = (fates == DEAD) & (uniform(crops, level, _OWN) * (1 - alive[level]) < 1 - keeps[level])
        marks[level] = torch.where(fates == FREE, marks[level], torch.where(dropped, DEAD, ALIVE))
        if level == 1:
            return
        parent, logs = crops.parent_rows(level - 1), whole_logs(1 - alive[level - 1])
        running = torch.cat([logs.new_zeros(1), logs.cumsum(0)])
        start = pick(running, bounds(parent, len(fates)))
        none = (start.diff().double() / LOG_UNIT).exp_()
        cut = pick((1 - uniform(crops, level, _FIRST_TO_LIVE) * (1 - none)).log_() * LOG_UNIT, parent)
        before, after = running[:-1] - pick(start, parent), running[1:] - pick(start, parent)
        of_living = torch.where(after > cut, DEAD, torch.where(before > cut, ALIVE, FREE))
        inherited = pick(torch.where(dropped, FREE, fates), parent)
        fates = torch.where(inherited == ALIVE, of_living, inherited)
