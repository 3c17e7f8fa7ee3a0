"""Proves that a batch is ok from a small patch of its crop, without running the rest.

Which nodes a draw keeps depends on the keys of all the others. But a node whose key is below the draw's *safe* share
is kept whatever they are: each `NodeDraw` sees to that, and has to step in about once in 1e12 draws. The
share can be worked out from a bound on the node count. So the nodes of a patch that pass every safe share are a subset
of the real batch, and if they have an edge at every level, so has it. A batch that is not proved is run as usual.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

from torch import Tensor

from lidaraudit.skeleton.actions import (
    Action,
    EdgeDraw,
    NodeBounds,
    NodeDraw,
)
from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.crops import Copies, Crop, FoundNodes, HopCrop, RadiusCrop, Searches
from lidaraudit.skeleton.draws import NODES
from lidaraudit.skeleton.links import crops_restore_links, links_survive
from lidaraudit.skeleton.ragged import arange, pick, where
from lidaraudit.skeleton.selection import has_edges
from lidaraudit.skeleton.skeletons import Skeletons

# The proofs rest on what each of these does. Any other kind of crop, even a subclass, gets no proof.
_KNOWN_CROPS = (Crop, Copies, RadiusCrop, HopCrop)


@dataclass(frozen=True)
class ChainShape:
    """The parts of a chain that has the usual order: it samples voxels, crops at most once, and then draws."""

    before: tuple[tuple[int, Action], ...]
    crop_step: int
    crop: Crop | None
    node_draws: tuple[tuple[int, NodeDraw], ...]
    edge_draws: tuple[tuple[int, EdgeDraw], ...]
    """Each with the number of `node_draws` that come before it."""

    @staticmethod
    def of(chain: Chain) -> "ChainShape | None":
        """None for a chain of any other shape."""
        actions = list(chain.without_late_edge_work().actions())
        before = tuple(takewhile(lambda each: each[1].keeps_superpoints, actions))
        after = [(step, action) for step, action in actions[len(before) :] if action.selects_nodes or action.only_edges]
        crop_step, crop = -1, None
        if after and isinstance(first := after[0][1], Crop) and type(first) in _KNOWN_CROPS:
            crop_step, crop = after.pop(0)[0], first
        node_draws: list[tuple[int, NodeDraw]] = []
        edge_draws = []
        for step, action in after:
            if isinstance(action, NodeDraw) and action.level > 0:
                node_draws.append((step, action))
            elif isinstance(action, EdgeDraw):
                edge_draws.append((len(node_draws), action))
            else:
                return None
        return ChainShape(before, crop_step, crop, tuple(node_draws), tuple(edge_draws))

    @property
    def has_local_crop(self) -> bool:
        return self.crop is not None and self.crop.is_local

    def up_to_crop(self, batches: Batches) -> Batches:
        """The batches as the crop finds them."""
        for step, action in self.before:
            batches = action(replace(batches, step=step))
        return replace(batches, step=self.crop_step)


def shortcut_shape(chain: Chain) -> ChainShape | None:
    """The shape of a chain that `Shortcut` can follow: no draw of edges, and any crop is by radius at level 1."""
    shape = ChainShape.of(chain)
    if shape is None or shape.edge_draws:
        return None
    return None if shape.crop and (shape.crop.follows_edges or shape.crop.draw.level > 1) else shape


@dataclass(frozen=True)
class Patch:
    """How much of a batch one shortcut looks at."""

    crops: float
    """Or clouds, when there is no crop."""
    top_nodes: int | None
    """Aimed at in each of those. None takes them whole, which still saves weighing and ranking their nodes."""
    least_yield: float = 0
    """The share of batches that it must prove to repay its cost."""


_NARROW, _WIDE = 64, 192
PATCHES = (Patch(1, _NARROW), Patch(1, _WIDE), Patch(math.inf, _WIDE), Patch(math.inf, None, least_yield=0.5))
"""Tried in turn. Below about 50 top-level nodes, the safe share is too small to leave an edge."""

_FAIR_SAMPLE = 256  # batches


class Shortcut:
    """Proves batches ok from patches of one size."""

    def __init__(self, shape: ChainShape, skeletons: Skeletons, patch: Patch) -> None:
        self.shape, self.patch, crop = shape, patch, shape.crop
        # These only choose where the attempt is worth making, and its size. No verdict depends on them.
        self._tried = self._proved = 0
        top_nodes = skeletons.levels[skeletons.top].count.double().clamp(min=1)
        self._share = (patch.top_nodes or top_nodes) / top_nodes
        self.promising = self._share <= 0.5
        if not patch.top_nodes:
            self.promising = ((top_nodes < 2 * _WIDE) | isinstance(crop, RadiusCrop)) & bool(shape.node_draws)
        elif isinstance(crop, RadiusCrop):
            cropped = min(patch.crops, crop.draw.k) * math.pi * crop.radius**2
            self.promising &= self._share * skeletons.area <= cropped

    def unproved(self, batches: Batches) -> Tensor:
        """The numbers of the batches that it leaves in doubt."""
        if self._tried >= _FAIR_SAMPLE and self._proved < self.patch.least_yield * self._tried:
            return arange(len(batches), batches.streams)
        left = where(~self.proves(batches))
        self._tried += len(batches)
        self._proved += len(batches) - len(left)
        return left

    def proves(self, batches: Batches) -> Tensor:
        """A mask of batches that are certain to be ok."""
        patch, limits, linked = self._cropped(self.shape.up_to_crop(batches))
        made = []
        for step, draw in self.shape.node_draws:
            if draw.may_select(limits):
                level, patch = draw.level, replace(patch, step=step)
                counts = patch.counts(level), limits.most[level]
                safe = pick(draw.safe_key(*counts), patch.batch_of(level))
                patch, limits = patch.narrowed(level, patch.keys(level, NODES) < safe), draw.bounded(limits)
                made.append((draw, *counts))
        proved = patch.errors.kind < 0
        if batches.traits.rules.loses_links:
            proved &= linked & links_survive(made, batches.traits.top)
        for level in patch.levels:
            proved &= has_edges(patch, level)
        return proved

    def _cropped(self, batches: Batches) -> tuple[Batches, NodeBounds, Tensor]:
        """After the crop: the patch, a bound on each level's nodes, and whether every link is surely there."""
        crop = self.shape.crop
        if crop:
            batches, centres = crop.draw(batches)
            tried = centres.take(where((centres.turn < self.patch.crops) & pick(self.promising, centres.cloud)))
            own = Searches.own(tried)
        if isinstance(crop, RadiusCrop):
            ball = crop.ball(batches, tried, own)
            if self.patch.top_nodes:
                wanted = (self._share * batches.skeletons.area / math.pi).float()
                ball = replace(ball, squared_radius=ball.squared_radius.minimum(pick(wanted, tried.cloud)))
            patch = crop.regrown(batches, tried, crop.find(batches, tried, own, ball))
            linked = crops_restore_links(
                batches, centres, crop.radius, disjoint=crop.disjoint, per_cloud=crop.draw.per_cloud
            )
            return patch, crop.bounded_around(batches, centres, [draw for _, draw in self.shape.node_draws]), linked
        most = NodeBounds({level: batches.counts(level) for level in batches.levels})
        if isinstance(crop, Copies):
            patch = crop.regrown(batches, tried, FoundNodes(own, *self._first_nodes(batches, tried.cloud)))
            return patch, crop.bounded(most), batches.links.whole
        part = where((batches.parts.slot < self.patch.crops) & pick(self.promising, batches.parts.cloud))
        owner, node = self._first_nodes(batches, pick(batches.parts.cloud, part))
        return replace(batches, rows=batches.family(1, pick(part, owner), node)), most, batches.links.whole

    def _first_nodes(self, batches: Batches, cloud: Tensor) -> tuple[Tensor, Tensor]:
        level = batches.skeletons.levels[1]
        return batches.workspace.expand(pick(level.start, cloud), pick(level.count * self._share, cloud))
