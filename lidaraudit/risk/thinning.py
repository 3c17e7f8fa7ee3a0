"""A chain's draws of nodes, replaced by ones that drop each node independently, and what that costs a bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from lidaraudit.chain.actions import CapNodes, DropNodes, SampleOutgoing, ShrinkSuperpoints
from lidaraudit.chain.crops import Copies, HopCrop, RadiusCrop, ShapedCrop
from lidaraudit.chain.shortcut import Outline
from lidaraudit.replay.stage import Stage
from lidaraudit.risk.nodes import positions_of

_CELLS_PER_RADIUS = 4
_EXACT_DROPS = 4096


@dataclass(frozen=True)
class Draw:
    step: int
    action: DropNodes | CapNodes
    kept: float
    """The least share of its level that it keeps."""


@dataclass(frozen=True)
class Thinning:
    """A batch fails with a chance of at most `factor` times the product of its crops' dangers."""

    outline: Outline
    draws: tuple[Draw, ...]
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
        crop = self.outline.crop
        return math.exp(crop.draw.weights.kinds) if isinstance(crop, ShapedCrop) else 1.0

    @property
    def per_top_node(self) -> float:
        """A crop with too few top-level nodes has a danger of at least this to the power of their number."""
        return self._edgeless_factor ** (-1 / (self.top_nodes - 1)) if self.top_nodes > 1 else 0.0


def thinning_of(stage: Stage) -> Thinning | None:
    """None when nothing can be proved about the chain."""
    outline, setting = Outline.of(stage.engine.chain), stage.engine.chain.setting
    if outline is None:
        return None
    shrinks = any(isinstance(action, ShrinkSuperpoints) for _, action in outline.before)
    shaped, level = isinstance(outline.crop, ShapedCrop), outline.crop.draw.level if outline.crop else 1
    if setting.rules.skips_unchanged_levels and shrinks and not (shaped and level == 1):
        return None  # nothing gives SPT 3 its links back
    draws = tuple(_possible_draws(outline, stage))
    if (level > 1 and not shaped) or not _edge_draws_are_safe(outline, draws):
        return None
    keeps, independence = dict.fromkeys(range(1, setting.top + 1), 1.0), 1.0
    for draw in draws:
        keeps[draw.action.level] *= draw.kept
        kinds = draw.action.weights.kinds if isinstance(draw.action, DropNodes) else 0
        independence *= _cost_of_independence(1 - draw.kept, kinds)
    actions = [draw.action for draw in draws]
    needed = _top_nodes_needed(actions, setting.top) if setting.rules.skips_unchanged_levels else 1
    return None if needed is None else Thinning(outline, draws, keeps, independence, needed)


def _edge_draws_are_safe(outline: Outline, draws: tuple[Draw, ...]) -> bool:
    """Whether they change no verdict: each leaves an edge where it found one, and no node is dropped afterwards."""
    node_draws = outline.thinnings.index((draws[-1].step, draws[-1].action)) + 1 if draws else 0
    return all(
        earlier >= node_draws and (not isinstance(action, SampleOutgoing) or action.quota.n_min > 0)
        for earlier, action in outline.edge_draws
    )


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


def _most_nodes(outline: Outline, stage: Stage) -> dict[int, int]:
    """At each level of any batch, after its crop."""
    crop, skeletons = outline.crop, stage.engine.skeletons
    width = min(stage.schedule.batch_size, stage.schedule.dealt)
    each = {at: int(level.count.max()) for at, level in skeletons.levels.items()}
    if isinstance(crop, HopCrop):
        return {at: count * (crop.draw.k if crop.disjoint else min(crop.draw.k, width)) for at, count in each.items()}
    if not isinstance(crop, RadiusCrop):
        return {at: count * width * (crop.draw.k if isinstance(crop, Copies) else 1) for at, count in each.items()}
    parts = crop.draw.k * (width if stage.engine.chain.setting.rules.crops_across_clouds else 1)
    level = crop.draw.level
    each = _at_most(each, crop.nearest or each[level], level)
    if any(isinstance(draw, CapNodes) and draw.cap < parts * each[draw.level] for _, draw in outline.thinnings):
        clouds = (positions_of(skeletons, level, cloud) for cloud in range(len(stage.paths)))
        each = _at_most(each, max(_most_within(positions, crop.radius) for positions in clouds), level)
    return {at: parts * count for at, count in each.items()}


def _at_most(counts: dict[int, int], most: int, level: int) -> dict[int, int]:
    """A limit on one level's nodes also holds for the levels above it."""
    return {at: min(count, most) if at >= level else count for at, count in counts.items()}


def _possible_draws(outline: Outline, stage: Stage) -> Iterator[Draw]:
    most = _most_nodes(outline, stage)
    for step, draw in outline.thinnings:
        nodes = most[draw.level]
        left = nodes - int(nodes * draw.ratio) if isinstance(draw, DropNodes) else min(nodes, draw.cap)
        if isinstance(draw, DropNodes) or left < nodes:
            yield Draw(step, draw, 1 - draw.ratio if isinstance(draw, DropNodes) else left / nodes)
        most = _at_most(most, left, draw.level)


def _most_within(positions: np.ndarray, radius: float) -> int:
    """No upright cylinder of that radius holds more nodes, wherever it stands."""
    reach = _CELLS_PER_RADIUS + 1
    # Cells that wrap round share a count, which can only raise it.
    x, y = (np.floor(positions[:, :2].astype(np.float64) * (_CELLS_PER_RADIUS / radius)) % 2**30).astype(np.int64).T
    cells, counts = np.unique(x << 32 | y, return_counts=True)
    steps = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    dx, dy = steps[:, np.hypot(*np.maximum(abs(steps) - 1, 0)) <= _CELLS_PER_RADIUS]
    around = ((cells[:, None] >> 32) + dx) % 2**30 << 32 | ((cells[:, None] & 0xFFFFFFFF) + dy) % 2**30
    return int(np.bincount(np.unique(around.ravel(), return_inverse=True)[1], np.repeat(counts, len(dx))).max())


def _top_nodes_needed(draws: list[DropNodes | CapNodes], top: int) -> int | None:
    """With this many in its crops, every draw drops a node and SPT 3 keeps its links. None when no count is enough."""
    with_children = lowest = top
    for draw in draws:
        if draw.level > (lowest if isinstance(draw, DropNodes) else with_children):
            return None
        with_children, lowest = min(with_children, draw.level + 1), min(lowest, draw.level)
    needed = 1
    for draw in reversed(draws):
        if isinstance(draw, DropNodes):
            # Both err upwards, since SPT rounds `nodes * ratio` in floating point.
            needed = max(math.floor(1 / draw.ratio) + 1, math.floor((needed - 1) / (1 - draw.ratio) + 1e-9) + 1)
        elif draw.cap < needed:
            return None
    return needed
