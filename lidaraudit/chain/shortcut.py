"""Prove that a batch is ok from a small patch of its crop, without running the rest.

Which nodes a draw keeps depends on the keys of all the others. But a node whose key is below the draw's *safe* share
is kept whatever they are: `DropNodes` and `CapNodes` see to that, and have to step in about once in 1e12 draws. The
share can be worked out from a bound on the node count. So the nodes of a patch that pass every safe share are a subset
of the real batch, and if they have an edge at every level, so has it. A batch that is not proved is run as usual.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lidaraudit.chain import draws
from lidaraudit.chain.actions import NODES, Action, CapNodes, DropNodes, RecordSizes, ShrinkSuperpoints
from lidaraudit.chain.batches import Batches, Centres
from lidaraudit.chain.crops import RadiusCrop, Searches
from lidaraudit.chain.edges import has_edges
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.ragged import bounds, pick, run_sums, where
from lidaraudit.chain.skeletons import Skeletons
from lidaraudit.formats.skeleton import BLOCK


@dataclass(frozen=True)
class Outline:
    """A chain of the stock shape: voxels sampled, one radius crop at level 1, and then draws of nodes."""

    before: tuple[tuple[int, Action], ...]
    crop_step: int
    crop: RadiusCrop
    thinnings: tuple[tuple[int, DropNodes | CapNodes], ...]


def outline_of(chain: Chain) -> Outline | None:
    actions = list(chain.without_late_edge_work().actions())
    at = next(
        (at for at, (_, action) in enumerate(actions) if not isinstance(action, RecordSizes | ShrinkSuperpoints)), 0
    )
    step, crop = actions[at] if actions else (0, None)
    if not isinstance(crop, RadiusCrop) or crop.draw.level != 1:
        return None
    after = [(step, action) for step, action in actions[at + 1 :] if not isinstance(action, RecordSizes)]
    thinnings = [(step, each) for step, each in after if isinstance(each, DropNodes | CapNodes) and each.level > 0]
    return Outline(tuple(actions[:at]), step, crop, tuple(thinnings)) if len(thinnings) == len(after) else None


@dataclass(frozen=True)
class Patch:
    """How much of a batch an attempt looks at."""

    crops: float
    top_nodes: int
    """Aimed at in each of those crops."""


PATCHES = (Patch(crops=1, top_nodes=64), Patch(crops=1, top_nodes=192), Patch(crops=math.inf, top_nodes=192))
"""Tried in turn. Below about 50 top-level nodes, the safe share is too small to leave an edge."""


class Shortcut:
    def __init__(self, outline: Outline, skeletons: Skeletons, patch: Patch) -> None:
        self.outline, self.patch = outline, patch
        top_nodes = skeletons.levels[skeletons.top].count.double()
        squared_radius = patch.top_nodes * skeletons.area / (math.pi * top_nodes)
        reached = top_nodes * (math.pi * min(outline.crop.radius, 1e18) ** 2 / skeletons.area).clamp(max=1)
        crops = min(patch.crops, outline.crop.draw.k)
        # These only choose where the attempt is worth making. No verdict depends on them.
        self.squared_radius = squared_radius.float()
        self.promising = (reached * crops >= patch.top_nodes) & (top_nodes >= 2 * patch.top_nodes)

    def proves(self, batches: Batches) -> Tensor:
        """A mask of batches that are certain to be ok."""
        crop = self.outline.crop
        for step, action in self.outline.before:
            batches = action(replace(batches, step=step))
        batches, centres = crop.draw(replace(batches, step=self.outline.crop_step))
        proved = batches.errors.kind < 0
        most = self._most_nodes(batches, centres)
        skips = batches.setting.rules.skips_unchanged_levels
        if skips:
            proved &= _restores_links(crop, batches, centres)
        patch = self._patch(batches, centres)
        with_children = torch.full_like(most, batches.setting.top)  # the levels that surely still have theirs
        for step, thinning in self.outline.thinnings:
            level, patch = thinning.level, replace(patch, step=step)
            if isinstance(thinning, DropNodes):
                least = patch.counts(level)
                safe = draws.safe_below_ratio(least, thinning.ratio)
                linked = (thinning.dropped(least) > 0) & (with_children >= level)
                with_children = torch.full_like(most, level + 1)
                most = most - thinning.dropped(most) if level == 1 else most
            elif (over := most > thinning.cap).any():
                safe = draws.safe_below_cap(most, thinning.cap)
                linked = ~over | (with_children >= level)
                with_children = torch.where(over, with_children.clamp(max=level + 1), with_children)
                most = most.clamp(max=thinning.cap) if level == 1 else most
            else:
                continue
            proved &= linked | (not skips)
            patch = patch.narrowed(level, patch.keys(level, NODES) < pick(safe, patch.batch_of(level)))
        for level in patch.levels:
            proved &= has_edges(patch, level)
        return proved

    def _patch(self, batches: Batches, centres: Centres) -> Batches:
        crop = self.outline.crop
        centres = centres.take(where((centres.turn < self.patch.crops) & pick(self.promising, centres.cloud)))
        searches = Searches.own(centres)
        ball = crop.ball(batches, centres, searches)
        ball = replace(ball, squared_radius=ball.squared_radius.minimum(pick(self.squared_radius, centres.cloud)))
        return crop.regrown(batches, centres, crop.find(batches, centres, searches, ball))

    def _most_nodes(self, batches: Batches, centres: Centres) -> Tensor:
        """An upper bound on each batch's nodes after the crop, at any level."""
        crop, level = self.outline.crop, batches.skeletons.levels[1]
        searches = crop.searches(batches, centres)
        cloud = pick(batches.parts.cloud, searches.part)
        starts = bounds(pick(centres.batch, searches.centre), len(batches))
        each = pick(level.count, cloud).clamp(max=crop.nearest or draws.KEYS)
        caps = [thinning.cap for _, thinning in self.outline.thinnings if isinstance(thinning, CapNodes)]
        if caps and (run_sums(each, starts) > min(caps)).any():
            search, _ = level.blocks_near(crop.ball(batches, centres, searches), cloud, batches.workspace)
            each = each.minimum(bounds(search, len(cloud)).diff() * BLOCK)
        return run_sums(each, starts)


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
