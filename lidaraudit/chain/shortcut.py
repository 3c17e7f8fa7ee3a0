"""Prove that a batch is ok from a small patch of its crop, without running the rest.

Which nodes a draw keeps depends on the keys of all the others. But a node whose key is below the draw's *safe* share
is kept whatever they are: `DropNodes` and `CapNodes` see to that, and have to step in about once in 1e12 draws. The
share can be worked out from a bound on the node count. So the nodes of a patch that pass every safe share are a subset
of the real batch, and if they have an edge at every level, so has it. A batch that is not proved is run as usual.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch import Tensor

from lidaraudit.chain import draws
from lidaraudit.chain.actions import (
    NODES,
    Action,
    CapEdges,
    CapNodes,
    DropNodes,
    RecordSizes,
    SampleOutgoing,
    ShrinkSuperpoints,
)
from lidaraudit.chain.batches import Batches, Centres
from lidaraudit.chain.crops import Copies, Crop, Found, HopCrop, RadiusCrop, Searches
from lidaraudit.chain.edges import has_edges
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.ragged import arange, bounds, pick, run_sums, where
from lidaraudit.chain.skeletons import Skeletons
from lidaraudit.formats.skeleton import BLOCK


@dataclass(frozen=True)
class Outline:
    """A chain that samples voxels, crops at most once, and then draws nodes or edges."""

    before: tuple[tuple[int, Action], ...]
    crop_step: int
    crop: Crop | None
    thinnings: tuple[tuple[int, DropNodes | CapNodes], ...]
    edge_draws: tuple[tuple[int, SampleOutgoing | CapEdges], ...]
    """Each with the number of `thinnings` that come before it."""

    @staticmethod
    def of(chain: Chain) -> "Outline | None":
        """None for a chain of any other shape."""
        actions = list(chain.without_late_edge_work().actions())
        before = tuple(takewhile(lambda each: isinstance(each[1], RecordSizes | ShrinkSuperpoints), actions))
        after = [(step, action) for step, action in actions[len(before) :] if not isinstance(action, RecordSizes)]
        crop_step, crop = -1, None
        if after and isinstance(first := after[0][1], Crop):
            crop_step, crop = after.pop(0)[0], first
        thinnings: list[tuple[int, DropNodes | CapNodes]] = []
        edge_draws = []
        for step, action in after:
            if isinstance(action, DropNodes | CapNodes) and action.level > 0:
                thinnings.append((step, action))
            elif isinstance(action, SampleOutgoing | CapEdges):
                edge_draws.append((len(thinnings), action))
            else:
                return None
        return Outline(before, crop_step, crop, tuple(thinnings), tuple(edge_draws))

    def up_to_crop(self, batches: Batches) -> Batches:
        """The batches as the crop finds them."""
        for step, action in self.before:
            batches = action(replace(batches, step=step))
        return replace(batches, step=self.crop_step)


def outline_of(chain: Chain) -> Outline | None:
    """The outline of a chain that `Shortcut` can follow: no draw of edges, and any crop is by radius at level 1."""
    outline = Outline.of(chain)
    if outline is None or outline.edge_draws:
        return None
    return None if outline.crop and (isinstance(outline.crop, HopCrop) or outline.crop.draw.level > 1) else outline


@dataclass(frozen=True)
class Patch:
    """How much of a batch an attempt looks at."""

    crops: float
    """Or clouds, when there is no crop."""
    top_nodes: int | None
    """Aimed at in each of those. None takes them whole, which still saves weighing and ranking their nodes."""
    least_yield: float = 0
    """The share of batches that it must prove to repay its cost."""


_NARROW, _WIDE = 64, 192
PATCHES = (Patch(1, _NARROW), Patch(1, _WIDE), Patch(math.inf, _WIDE), Patch(math.inf, None, least_yield=0.5))
"""Tried in turn. Below about 50 top-level nodes, the safe share is too small to leave an edge."""

_FAIR_TRIAL = 256  # batches


class Shortcut:
    def __init__(self, outline: Outline, skeletons: Skeletons, patch: Patch) -> None:
        self.outline, self.patch, crop = outline, patch, outline.crop
        # These only choose where the attempt is worth making, and its size. No verdict depends on them.
        self._tried = self._proved = 0
        top_nodes = skeletons.levels[skeletons.top].count.double()
        self._share = (patch.top_nodes or top_nodes) / top_nodes
        self.promising = self._share <= 0.5
        if not patch.top_nodes:
            self.promising = ((top_nodes < 2 * _WIDE) | isinstance(crop, RadiusCrop)) & bool(outline.thinnings)
        elif isinstance(crop, RadiusCrop):
            cropped = min(patch.crops, crop.draw.k) * math.pi * crop.radius**2
            self.promising &= self._share * skeletons.area <= cropped

    def unproved(self, batches: Batches) -> Tensor:
        """The numbers of the batches that it leaves in doubt."""
        if self._tried >= _FAIR_TRIAL and self._proved < self.patch.least_yield * self._tried:
            return arange(len(batches), batches.streams)
        left = where(~self.proves(batches))
        self._tried += len(batches)
        self._proved += len(batches) - len(left)
        return left

    def proves(self, batches: Batches) -> Tensor:
        """A mask of batches that are certain to be ok."""
        patch, most, linked = self._cropped(self.outline.up_to_crop(batches))
        with_children = torch.full_like(most[1], batches.setting.top)  # the levels that surely still have theirs
        for step, thinning in self.outline.thinnings:
            level, patch = thinning.level, replace(patch, step=step)
            nodes = most[level].minimum(most[1])
            if isinstance(thinning, DropNodes):
                least = patch.counts(level)
                safe = draws.safe_below_ratio(least, thinning.ratio)
                linked = linked & (thinning.dropped(least) > 0) & (with_children >= level)
                with_children = torch.full_like(nodes, level + 1)
                most[level] = nodes - thinning.dropped(nodes)
            elif (over := nodes > thinning.cap).any():
                safe = draws.safe_below_cap(nodes, thinning.cap)
                linked = linked & (~over | (with_children >= level))
                with_children = torch.where(over, with_children.clamp(max=level + 1), with_children)
                most[level] = nodes.clamp(max=thinning.cap)
            else:
                continue
            patch = patch.narrowed(level, patch.keys(level, NODES) < pick(safe, patch.batch_of(level)))
        proved = (patch.errors.kind < 0) & (linked | (not batches.setting.rules.skips_unchanged_levels))
        for level in patch.levels:
            proved &= has_edges(patch, level)
        return proved

    def _cropped(self, batches: Batches) -> tuple[Batches, dict[int, Tensor], Tensor]:
        """After the crop: the patch, a bound on each level's nodes, and whether every link is surely there."""
        crop = self.outline.crop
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
            return patch, self._most_nodes(crop, batches, centres), _restores_links(crop, batches, centres)
        copies = crop.draw.k if isinstance(crop, Copies) else 1
        most = {level: batches.counts(level) * copies for level in batches.levels}
        if isinstance(crop, Copies):
            patch = crop.regrown(batches, tried, Found(own, *self._first_nodes(batches, tried.cloud)))
            return patch, most, batches.links.whole
        part = where((batches.parts.slot < self.patch.crops) & pick(self.promising, batches.parts.cloud))
        owner, node = self._first_nodes(batches, pick(batches.parts.cloud, part))
        return replace(batches, rows=batches.family(1, pick(part, owner), node)), most, batches.links.whole

    def _first_nodes(self, batches: Batches, cloud: Tensor) -> tuple[Tensor, Tensor]:
        level = batches.skeletons.levels[1]
        return batches.workspace.expand(pick(level.start, cloud), pick(level.count * self._share, cloud))

    def _most_nodes(self, crop: RadiusCrop, batches: Batches, centres: Centres) -> dict[int, Tensor]:
        level, searches = batches.skeletons.levels[1], crop.searches(batches, centres)
        cloud = pick(batches.parts.cloud, searches.part)
        starts = bounds(pick(centres.batch, searches.centre), len(batches))
        each = pick(level.count, cloud).clamp(max=crop.nearest or draws.KEYS)
        caps = [thinning.cap for _, thinning in self.outline.thinnings if isinstance(thinning, CapNodes)]
        if caps and (run_sums(each, starts) > min(caps)).any():
            search, _ = level.groups_near(crop.ball(batches, centres, searches), cloud, batches.workspace)
            each = each.minimum(bounds(search, len(cloud)).diff() * BLOCK**2)
        levels = batches.skeletons.levels
        return {at: run_sums(each.minimum(pick(levels[at].count, cloud)), starts) for at in levels}


def _restores_links(crop: RadiusCrop, batches: Batches, centres: Centres) -> Tensor:
    """Whether each of a batch's selections surely leaves out a top-level node, which gives SPT 3 all its links back."""
    xy = batches.skeletons.levels[1].positions(centres.node)[:, :2].double()
    core, reach = pick(batches.skeletons.core, centres.cloud), crop.radius * 1.001
    covers = ((xy - core[:, :2] <= reach) & (core[:, 2:] - xy <= reach)).all(1)
    starts, clouds = bounds(centres.batch, len(batches)), batches.part_bounds.diff()
    covering, crops = run_sums(covers, starts), starts.diff()
    if crop.disjoint:
        return (clouds > 1) | (covering == 0)
    return (crops < clouds) | ((crops == clouds) & (covering < crops) & crop.draw.per_cloud)
