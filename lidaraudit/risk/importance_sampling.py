"""Run the engine's own draws on keys that are bent towards failure, and weigh each batch to undo the bend."""

import math
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from lidaraudit.results.replay import Failure
from lidaraudit.risk.conditional_dropout import ALIVE, DEAD, FREE, marks_for, uniform
from lidaraudit.risk.edge_survival import all_of, edge_survival
from lidaraudit.risk.fixed_centres import WEIGHT_UNIT, extra_units
from lidaraudit.risk.thinning import IndependentDraw, Thinning
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.actions import Action
from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.draws import NODES
from lidaraudit.skeleton.ragged import arange, find, paired, pick, run_sums

_LEVEL, _MARK = range(11, 13)  # purposes, after those of `marks`


class LikelihoodRatios:
    """What the steered steps learn of each batch. The engine may run one twice, and then they write the same."""

    def __init__(self, streams: Tensor, thinning: Thinning) -> None:
        self.streams, self._cost = streams, thinning.independence
        self.level, self.nodes = torch.zeros_like(streams), torch.zeros_like(streams)
        self.weights = torch.ones(1 + len(thinning.draws), len(streams), dtype=torch.float64, device=streams.device)

    def rows(self, batches: Batches) -> Tensor:
        return find(self.streams, batches.streams)[1]

    def most(self) -> np.ndarray:
        """What each batch could have weighed, given its crops."""
        return torch.where(self.level > 0, self.weights[0] * self._cost, 1).cpu().numpy()

    def weigh(self, trial: int, failure: Failure) -> float:
        """A batch that was bent towards one level stands only for the failures that are named for that level."""
        level = int(self.level[trial])
        return math.prod(self.weights[:, trial].tolist()) if level in (0, failure.level) else 0.0


@dataclass(frozen=True)
class _Marked(Batches):
    marks: tuple[dict[int, Tensor], dict[int, Tensor]] | None = None
    """By level: the codes of the rows as cropped, and their marks."""
    bent: Tensor | None = None
    """The keys for the draw in hand."""

    def keys(self, level: int, purpose: int) -> Tensor:
        return self.bent if self.bent is not None and purpose == NODES else super().keys(level, purpose)


@dataclass(frozen=True)
class TargetLevel(Action):
    """Choose a level whose witnesses must die, in each batch that would otherwise seldom fail."""

    thinning: Thinning
    ledger: LikelihoodRatios

    def __call__(self, batches: Batches) -> Batches:
        # The crop's step has keys that no draw of nodes shares. With no crop, so has step -1.
        batches = replace(batches.with_rows(), step=self.thinning.shape.crop_step)
        thinning, found = self.thinning, edge_survival(batches, self.thinning.keeps)
        chances = [all_of(found.best(level)[0], batches.parts.batch, len(batches)) for level in batches.levels]
        ends = torch.stack(chances).cumsum(0)
        drawn = draws.keys(batches.stream(_LEVEL), torch.zeros_like(batches.streams)).double() / draws.KEYS
        only_edgeless = batches.links.whole & (batches.counts(batches.traits.top) >= thinning.top_nodes)
        bent = only_edgeless & (ends[-1] * thinning.independence < 1)
        level = torch.where(bent, (ends[:-1] <= drawn * ends[-1]).sum(0) + 1, 0)
        rows, ledger = self.ledger.rows(batches), self.ledger
        ledger.level[rows], ledger.nodes[rows] = level, batches.counts(1)
        ledger.weights[0, rows] = torch.where(bent, ends[-1], 1)
        codes = {at: each.codes for at, each in batches.rows.items()}
        marks = codes, marks_for(batches, thinning.keeps, found, level)
        return _Marked(**{field.name: getattr(batches, field.name) for field in fields(batches)}, marks=marks)


@dataclass(frozen=True)
class _BentDraw(Action):
    draw: IndependentDraw
    owed: float
    """The chance that this draw marks a row which it or a later one at its level must."""
    number: int
    ledger: LikelihoodRatios

    def __call__(self, batches: Batches) -> Batches:
        assert isinstance(batches, _Marked) and batches.marks is not None
        (codes, marks), level, kept = batches.marks, self.draw.action.level, self.draw.kept
        cropped = find(codes[level], batches.rows[level].codes)[1]
        mark, key = pick(marks[level], cropped), batches.keys(level, NODES)
        high = (mark == DEAD) & (uniform(batches, level, _MARK) < self.owed)
        low = (mark == ALIVE) | ((mark == DEAD) & ~high)
        scaled = torch.where(high, kept * draws.KEYS + (1 - kept) * key.double(), kept * key.double()).long()
        key = torch.where(high | low, scaled.clamp_(max=draws.KEYS - 1), key)
        rows = self.ledger.rows(batches)
        weight = torch.where(pick(self.ledger.level, rows) > 0, self._weight(batches, key), 1)
        self.ledger.weights[self.number, rows] = weight
        marks = marks | {level: marks[level].index_fill(0, cropped[high], FREE)}
        after = self.draw.action(replace(batches, marks=(codes, marks), bent=key))
        assert isinstance(after, _Marked)
        return replace(after, bent=None)

    def _weight(self, batches: Batches, key: Tensor) -> Tensor:
        """Zero unless the race ran slowly enough that only marked rows are dropped, and then one over that chance."""
        action, level = self.draw.action, self.draw.action.level
        nodes, batch, starts = batches.counts(level), batches.batch_of(level), batches.row_bounds(level)
        weights, dropped = action.weights, action.dropped(nodes)
        weight = weights.of(batches, level)
        time, order = torch.sort(paired(batch, draws.race(key, weight)), stable=True)
        place, time = arange(len(batch), batch) - pick(starts, batch), time & 0xFFFFFFFF
        gap = torch.where(place > 0, time - time.roll(1), time)
        # Each gap is shortened to what it would be if all the extra weight were still in the race.
        extra = extra_units(pick(weight, order))
        spent = torch.cat([extra.new_zeros(1), extra.cumsum(0)])
        left = pick(nodes, batch) - place
        pace = (left + (pick(pick(spent, starts[1:]), batch) - spent[:-1]).double() / WEIGHT_UNIT) / (
            left + weights.kinds
        )
        lasted = run_sums((gap * pace * 256).long() * (left >= pick(dropped, batch)), starts)
        edge = key.new_tensor([min(int(self.draw.kept * draws.KEYS), draws.KEYS - 1)])
        slow = lasted >= draws.race(edge, weight.new_ones(1)) * 256
        n, d = nodes.cpu().numpy(), dropped.clamp(min=1).cpu().numpy()
        chance = weight.new_tensor(betainc(d + weights.kinds, np.maximum(n - d + 1, 1), 1 - self.draw.kept))
        return torch.where(dropped > 0, torch.where(slow, 1 / chance, 0), 1)


def steered(chain: Chain, thinning: Thinning, ledger: LikelihoodRatios) -> Chain:
    bent: dict[tuple[int, Action], Action] = {}
    for number, draw in enumerate(thinning.draws):
        rest = math.prod(each.kept for each in thinning.draws[number:] if each.action.level == draw.action.level)
        bent[draw.step, draw.action] = _BentDraw(draw, (1 - draw.kept) / max(1 - rest, 1e-300), number + 1, ledger)
    steps = []
    for at, step in enumerate(chain.steps):
        actions = tuple(bent.get((at, action), action) for action in step.actions)
        first = (TargetLevel(thinning, ledger),) if at == thinning.shape.crop_step + 1 else ()
        steps.append(replace(step, actions=(*first, *actions)))
    return replace(chain, steps=tuple(steps))
