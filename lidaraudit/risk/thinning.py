"""A chain's draws of nodes, replaced by ones that drop each node independently, and what that costs a bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.skeleton.actions import NodeBounds, NodeDraw
from lidaraudit.skeleton.links import top_nodes_needed
from lidaraudit.skeleton.shortcut import ChainShape

_EXACT_DROPS = 4096


@dataclass(frozen=True)
class IndependentDraw:
    step: int
    action: NodeDraw
    kept: float
    """The least share of its level that it keeps."""


@dataclass(frozen=True)
class Thinning:
    """A batch fails with a chance of at most `factor` times the product of its crops' dangers."""

    shape: ChainShape
    draws: tuple[IndependentDraw, ...]
    """Those that can drop a node."""
    keeps: dict[int, float]
    """By level, a node's chance of passing every independent draw."""
    independence: float
    """SPT's draws are at most this much likelier to empty a level than the independent ones."""
    top_nodes: int
    """With fewer in its crops, SPT 3 may lose a link."""

    @property
    def _edgeless_factor(self) -> float:
        return len(self.keeps) * self.independence

    @property
    def factor(self) -> float:
        return self._edgeless_factor * (2 if self.top_nodes > 1 else 1)

    @property
    def centre_factor(self) -> float:
        """Weights make a choice of centres at most this much likelier. Their parts above 1 sum to `kinds`."""
        crop = self.shape.crop
        return math.exp(crop.draw.weights.kinds) if crop and crop.is_local else 1.0

    @property
    def per_top_node(self) -> float:
        """A crop with too few top-level nodes has a danger of at least this to the power of their number."""
        return self._edgeless_factor ** (-1 / (self.top_nodes - 1)) if self.top_nodes > 1 else 0.0


def thinning_of(prepared: PreparedSplit) -> Thinning | None:
    """None when nothing can be proved about the chain."""
    shape, traits = ChainShape.of(prepared.engine.chain), prepared.engine.chain.traits
    if shape is None:
        return None
    shrinks = any(action.selects_nodes for _, action in shape.before)
    shaped, level = (shape.crop.is_local, shape.crop.draw.level) if shape.crop else (False, 1)
    if traits.rules.loses_links and shrinks and not (shaped and level == 1):
        return None  # nothing gives SPT 3 its links back
    draws = tuple(_possible_draws(shape, prepared))
    if (level > 1 and not shaped) or not _edge_draws_are_safe(shape, draws):
        return None
    keeps, independence = dict.fromkeys(range(1, traits.top + 1), 1.0), 1.0
    for draw in draws:
        keeps[draw.action.level] *= draw.kept
        independence *= _cost_of_independence(1 - draw.kept, draw.action.weights.kinds)
    actions = [draw.action for draw in draws]
    needed = top_nodes_needed(actions, traits.top) if traits.rules.loses_links else 1
    return None if needed is None else Thinning(shape, draws, keeps, independence, needed)


def _edge_draws_are_safe(shape: ChainShape, draws: tuple[IndependentDraw, ...]) -> bool:
    """Whether they change no verdict: each leaves an edge where it found one, and no node is dropped afterwards."""
    node_draws = shape.node_draws.index((draws[-1].step, draws[-1].action)) + 1 if draws else 0
    return all(earlier >= node_draws and action.leaves_an_edge for earlier, action in shape.edge_draws)


def _cost_of_independence(ratio: float, kinds: int) -> float:
    """One over the least chance, for any n, that Binomial(n + kinds, ratio) reaches floor(n * ratio) + kinds."""
    if not kinds:
        return 2  # a binomial's median is at least the floor of its mean
    dropped = np.arange(1, _EXACT_DROPS + 1)
    fewest = np.floor(dropped / max(ratio, 1e-12)).astype(np.int64)  # the worst n for each count
    # Beyond those, the chance is a half less at most `kinds` values of the binomial, each below its peak.
    peak = 1 / math.sqrt(_EXACT_DROPS * (1 - ratio))
    least = min(betainc(dropped + kinds, fewest - dropped + 1, max(ratio, 1e-12)).min(), 0.5 - kinds * peak)
    return 1 / max(float(least), math.exp(-kinds) / 2)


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


def _possible_draws(shape: ChainShape, prepared: PreparedSplit) -> Iterator[IndependentDraw]:
    limits = _most_nodes(shape, prepared)
    for step, draw in shape.node_draws:
        if draw.may_select(limits):
            yield IndependentDraw(step, draw, draw.kept_share(int(limits.most[draw.level])))
        limits = draw.bounded(limits)
