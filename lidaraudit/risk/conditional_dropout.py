"""Drops a batch's nodes on condition that it loses the edges behind its bound, and gives the likelihood ratio of that.

Even weak crops seldom lose every edge of a level by chance. So `conditioned` changes a chain in two places.

1. After the crop, `_ChooseFates` picks a *target level*, in proportion to the bound on losing it. It then samples the
   independent thinning (see `thinning`), given that all that level's matched edges are lost. This gives each node a
   *fate*: dropped, kept, or still free.
2. Each draw of nodes then runs the engine's own code, on random keys that agree with the fates. SPT's draw drops a
   fixed number of nodes, so it may drop one that the thinning keeps. Such a trial gets a weight of 0, and the others
   are weighted up to make good for it.

The likelihood ratio is the sum of the levels' bounds, times the weights of the second step. A failure counts only when
the engine names the target level for it, so that no failure is counted once for each level.
"""

import math
from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from lidaraudit.risk.thinning import (
    LOG_UNIT,
    EdgeLossBound,
    EdgeMatching,
    IndependentDraw,
    Thinning,
    edge_loss,
    integer_logs,
    parents_of,
    products,
)
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.actions import Action
from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.draws import NODES
from lidaraudit.skeleton.engine import FailedSpec
from lidaraudit.skeleton.ragged import arange, bounds, find, paired, pick, run_sums, where

WEIGHT_UNIT = 1 << 30

_FREE, _DROPPED, _KEPT = range(3)  # the fates
# What a random number is for. These follow the purposes in `skeleton.draws`, so that no two uses share one.
_OWN_FATE, _FIRST_LOST, _FIRST_SURVIVOR, _TARGET, _WHICH_DRAW = range(8, 13)
_TIME_STEPS = 256  # in each unit of a race, since scaled gaps are summed as integers


class DropoutRatios:
    """Where a conditioned chain writes each trial's likelihood ratio. A trial that is run twice writes the same."""

    def __init__(self, streams: Tensor, thinning: Thinning) -> None:
        self._streams, self._dependence_factor = streams, thinning.dependence_factor
        self.target = torch.zeros_like(streams)
        """Each trial's target level. 0 when its nodes are dropped as in training, with a ratio of 1."""
        self.nodes = torch.zeros_like(streams)
        """In its crops, to count the work."""
        self.factors = torch.ones(1 + len(thinning.draws), len(streams), dtype=torch.float64, device=streams.device)
        """A row for the fates, and then one for each draw."""

    def trials(self, batches: Batches) -> Tensor:
        return find(self._streams, batches.streams)[1]

    def of(self, failed: FailedSpec) -> float:
        target = int(self.target[failed.spec])
        return math.prod(self.factors[:, failed.spec].tolist()) if target in (0, failed.failure.level) else 0.0

    def largest(self) -> np.ndarray:
        """The largest ratio that each trial could have had, given its crops."""
        return torch.where(self.target > 0, self.factors[0] * self._dependence_factor, 1).cpu().numpy()


def conditioned(chain: Chain, thinning: Thinning, ratios: DropoutRatios) -> Chain:
    """The chain with conditional dropout. It can run only the trials that `ratios` was made for."""
    replacements: dict[tuple[int, Action], Action] = {}
    for number, draw in enumerate(thinning.draws):
        rest = math.prod(each.kept for each in thinning.draws[number:] if each.action.level == draw.action.level)
        share = (1 - draw.kept) / max(1 - rest, 1e-300)
        replacements[draw.step, draw.action] = _ConditionedDraw(draw, share, number + 1, ratios)
    steps = []
    for at, step in enumerate(chain.steps):
        actions = tuple(replacements.get((at, action), action) for action in step.actions)
        first = (_ChooseFates(thinning, ratios),) if at == thinning.shape.crop_step + 1 else ()
        steps.append(replace(step, actions=(*first, *actions)))
    return replace(chain, steps=tuple(steps))


@dataclass(frozen=True)
class _FatedBatches(Batches):
    """Batches that carry their nodes' fates along the chain."""

    cropped: dict[int, Tensor] = field(default_factory=dict)
    """By level, the codes of the rows as they were after the crop."""
    fates: dict[int, Tensor] = field(default_factory=dict)
    """For those rows."""
    node_keys: Tensor | None = None
    """They replace the random keys, during one draw."""

    def keys(self, level: int, purpose: int) -> Tensor:
        return self.node_keys if self.node_keys is not None and purpose == NODES else super().keys(level, purpose)


@dataclass(frozen=True)
class _ChooseFates(Action):
    """Gives a target level and fates to each batch that would otherwise seldom fail."""

    thinning: Thinning
    ratios: DropoutRatios

    def __call__(self, batches: Batches) -> Batches:
        thinning, ratios = self.thinning, self.ratios
        # The crop's step has keys that no draw of nodes shares. With no crop, so has step -1.
        batches = replace(batches.with_rows(), step=thinning.shape.crop_step)
        loss = edge_loss(batches, thinning.keeps)
        by_level = [products(loss.best(level)[0], batches.parts.batch, len(batches)) for level in batches.levels]
        sums = torch.stack(by_level).cumsum(0)
        drawn = draws.keys(batches.stream(_TARGET), torch.zeros_like(batches.streams)).double() / draws.KEYS
        # A batch that may lose a link can fail with its edges intact, so it is left as it is.
        keeps_links = batches.links.whole & (batches.counts(batches.traits.top) >= thinning.top_nodes_needed)
        targeted = keeps_links & (sums[-1] * thinning.dependence_factor < 1)
        target = torch.where(targeted, (sums[:-1] <= drawn * sums[-1]).sum(0) + 1, 0)
        trials = ratios.trials(batches)
        ratios.target[trials], ratios.nodes[trials] = target, batches.counts(1)
        ratios.factors[0, trials] = torch.where(targeted, sums[-1], 1)
        return _FatedBatches(
            **{each.name: getattr(batches, each.name) for each in fields(batches)},
            cropped={level: rows.codes for level, rows in batches.rows.items()},
            fates=_FateSampler(batches, thinning.keeps, loss).sample(target),
        )


class _FateSampler:
    """Samples the thinning of some crops, given that every edge of a matching is lost.

    It goes down the tree as `edge_loss` went up. Where one of several things must happen, it draws which is the first:
    those before it did not happen, and those after it stay free.
    """

    def __init__(self, crops: Batches, keeps: dict[int, float], loss: EdgeLossBound) -> None:
        self._crops, self._keeps, self._loss = crops, keeps, loss
        self._fates = {level: torch.full_like(rows.node, _FREE) for level, rows in crops.rows.items()}

    def sample(self, target: Tensor) -> dict[int, Tensor]:
        """Each row's fate, by level. `target` has a level for each batch, or 0."""
        for level, matchings in self._loss.matchings.items():
            best = torch.where(pick(target, self._crops.parts.batch) == level, self._loss.best(level)[1], -1)
            for number, matching in enumerate(matchings):
                if (parts := best == number).any():
                    ends = self._above_the_fork(matching, parts)
                    self._below_the_ends(level, self._break_edges(matching, ends))
        return self._fates

    def _above_the_fork(self, matching: EdgeMatching, parts: Tensor) -> Tensor:
        """Drop or keep the ancestors above the fork. Returns the ends of the matched edges that this leaves."""
        crops, fork, kept = self._crops, matching.fork, parts
        for level in reversed(crops.levels[fork:]):
            kept = pick(kept, parents_of(crops, level)[0])
            dropped = _uniform(crops, level, _OWN_FATE) * matching.lost_under[level] < 1 - self._keeps[level]
            self._fates[level] = torch.where(kept, torch.where(dropped, _DROPPED, _KEPT), self._fates[level])
            kept = kept & ~dropped
        at_fork = pick(crops.ancestors(matching.level, fork), matching.ends[0])
        return matching.ends.index_select(1, where(pick(kept, pick(parents_of(crops, fork)[0], at_fork))))

    def _break_edges(self, matching: EdgeMatching, ends: Tensor) -> Tensor:
        """An edge needs its two ends, and their ancestors up to the fork. Draw which of those is the first to be lost.

        The ancestors get their fates here. An end is also lost when all its children are, so its outcome is returned.
        """
        crops, level = self._crops, matching.level
        survives, outcomes = self._loss.survives[level], torch.full_like(self._fates[level], _FREE)
        needs = [(outcomes, end, pick(survives, end)) for end in ends]
        for at in range(level + 1, matching.fork + 1):
            chance = survives.new_full((ends.shape[1],), self._keeps[at])
            needs += [(self._fates[at], pick(crops.ancestors(level, at), end), chance) for end in ends]
        holding = torch.stack([chance for _, _, chance in needs]).cumprod(0)
        first = (holding >= 1 - pick(_uniform(crops, level, _FIRST_LOST), ends[0]) * (1 - holding[-1])).sum(0)
        for number, (table, rows, _) in enumerate(needs):
            table[rows] = torch.where(first > number, _KEPT, torch.where(first == number, _DROPPED, _FREE))
        return outcomes

    def _below_the_ends(self, top: int, outcomes: Tensor) -> None:
        """A row that is lost is dropped itself, or loses all its children. One that survives has a first such child."""
        crops, survives = self._crops, self._loss.survives
        for level in range(top, 0, -1):
            by_itself = _uniform(crops, level, _OWN_FATE) * (1 - survives[level]) < 1 - self._keeps[level]
            dropped = (outcomes == _DROPPED) & by_itself
            own = torch.where(dropped, _DROPPED, _KEPT)
            self._fates[level] = torch.where(outcomes == _FREE, self._fates[level], own)
            if level == 1:
                return
            # The first survivor is where the running chance that all so far are lost falls below a random cut.
            parent, logs = crops.parent_rows(level - 1), integer_logs(1 - survives[level - 1])
            running = torch.cat([logs.new_zeros(1), logs.cumsum(0)])
            start = pick(running, bounds(parent, len(outcomes)))
            all_lost = (start.diff().double() / LOG_UNIT).exp_()
            cut = pick((1 - _uniform(crops, level, _FIRST_SURVIVOR) * (1 - all_lost)).log_() * LOG_UNIT, parent)
            before, after = running[:-1] - pick(start, parent), running[1:] - pick(start, parent)
            of_survivor = torch.where(after > cut, _DROPPED, torch.where(before > cut, _KEPT, _FREE))
            inherited = pick(torch.where(dropped, _FREE, outcomes), parent)
            outcomes = torch.where(inherited == _KEPT, of_survivor, inherited)


@dataclass(frozen=True)
class _ConditionedDraw(Action):
    """One of the chain's draws of nodes, on keys that agree with the fates.

    The thinning drops the nodes whose uniform key is above `draw.kept`. So a dropped node gets a key above that, and a
    kept node one below.
    """

    draw: IndependentDraw
    share: float
    """The chance that a node which must be dropped is dropped by this draw, and not by a later one at its level."""
    number: int
    ratios: DropoutRatios

    def __call__(self, batches: Batches) -> Batches:
        assert isinstance(batches, _FatedBatches)
        level, kept = self.draw.action.level, self.draw.kept
        rows = find(batches.cropped[level], batches.rows[level].codes)[1]
        fate, key = pick(batches.fates[level], rows), batches.keys(level, NODES)
        high = (fate == _DROPPED) & (_uniform(batches, level, _WHICH_DRAW) < self.share)
        scaled = torch.where(high, kept * draws.KEYS + (1 - kept) * key.double(), kept * key.double()).long()
        key = torch.where(fate != _FREE, scaled.clamp_(max=draws.KEYS - 1), key)
        trials = self.ratios.trials(batches)
        targeted = pick(self.ratios.target, trials) > 0
        self.ratios.factors[self.number, trials] = torch.where(targeted, self._coupling_weight(batches, key), 1)
        fates = batches.fates | {level: batches.fates[level].index_fill(0, rows[high], _FREE)}
        after = self.draw.action(replace(batches, fates=fates, node_keys=key))
        assert isinstance(after, _FatedBatches)
        return replace(after, node_keys=None)

    def _coupling_weight(self, batches: Batches, key: Tensor) -> Tensor:
        """For each batch, 0 unless the draw surely drops only nodes that the thinning drops. Else one over that chance.

        A draw by weight is an exponential race, and the last nodes to finish are dropped. The thinning drops those too
        if the race is slow enough. With r nodes left, the next gap is exponential, and its rate is their total weight.
        Scaled by that weight over r + kinds, it has the same distribution in every order of finishing. So the sum of
        the scaled gaps says nothing about which nodes are dropped, and leaving out the fast races adds no bias.
        """
        action, level = self.draw.action, self.draw.action.level
        nodes, batch, starts = batches.counts(level), batches.batch_of(level), batches.row_bounds(level)
        kinds, dropped, weight = action.weights.kinds, action.dropped(nodes), action.weights.of(batches, level)
        time, order = torch.sort(paired(batch, draws.race(key, weight)), stable=True)
        place, time = arange(len(batch), batch) - pick(starts, batch), time & 0xFFFFFFFF
        gap = torch.where(place > 0, time - time.roll(1), time)
        # Each gap is shortened to what it would be if all the extra weight were still in the race.
        extra = extra_units(pick(weight, order))
        finished = torch.cat([extra.new_zeros(1), extra.cumsum(0)])
        left, extra_left = pick(nodes, batch) - place, pick(pick(finished, starts[1:]), batch) - finished[:-1]
        pace = (left + extra_left.double() / WEIGHT_UNIT) / (left + kinds)
        lasted = run_sums((gap * pace * _TIME_STEPS).long() * (left >= pick(dropped, batch)), starts)
        threshold = key.new_tensor([min(int(self.draw.kept * draws.KEYS), draws.KEYS - 1)])
        slow = lasted >= draws.race(threshold, weight.new_ones(1)) * _TIME_STEPS
        n, d = nodes.cpu().numpy(), dropped.clamp(min=1).cpu().numpy()
        chance = weight.new_tensor(betainc(d + kinds, np.maximum(n - d + 1, 1), 1 - self.draw.kept))
        return torch.where(dropped > 0, torch.where(slow, 1 / chance, 0), 1)


def extra_units(weight: Tensor) -> Tensor:
    """What each weight has above 1, in units of `1 / WEIGHT_UNIT`. Integers, so that no order of addition shows."""
    return ((weight - 1) * WEIGHT_UNIT).long()


def _uniform(batches: Batches, level: int, purpose: int) -> Tensor:
    return (batches.keys(level, purpose).double() + 0.5) / draws.KEYS
