"""All that is known about the links that SPT 3 loses between levels.

`NAG.select` skips a level that loses no node, and the next level along then gets `None` for its `sub` or its
`super_index`. A later selection that changes every level gives the links back. The first half of this module follows
the links exactly. The second half proves, without running a batch, that they survive.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from lidaraudit.skeleton.batches import Batches, Centres, Links
from lidaraudit.skeleton.ragged import bounds, pick, run_sums

_NO_PARENT = "AttributeError: 'NoneType' object has no attribute '{}'"
MARGIN = 1e-3
"""The share of a radius that a proof leaves for rounding in float32."""


@dataclass(frozen=True)
class Selections:
    """Calls of `NAG.select` at one level, sorted by batch. A batch's results are concatenated."""

    level: int
    batch: Tensor
    kept: Mapping[int, Tensor]
    """The nodes that each call keeps, by level."""
    happens: Tensor | bool = True
    """Whether the call is made at all."""
    disturbs: Tensor | bool = False
    """Whether it changes its own level even when it keeps every node."""


def lowest(flags: Tensor) -> Tensor:
    """The first level whose flag is set, for each batch."""
    return (flags.cumsum(1) == 0).sum(1)


def relink(batches: Batches, calls: Selections, real: Tensor, lost: Mapping[int, Tensor]) -> Batches:
    """Bring the links up to date after some selections, and raise where SPT cannot join their results.

    `real` marks the calls that did not select all nodes in order. `lost` marks, by level, those that lost a node.
    """
    links = _after_selection(batches.links.take(calls.batch), calls.level, real, lost, batches.traits.bottom)
    starts = bounds(calls.batch, len(batches))
    if not len(calls.batch):
        return batches

    def in_any_call(flags: Tensor) -> Tensor:
        return run_sums(flags, starts) > 0

    whole = ~in_any_call(~links.whole)
    blamed = torch.where(batches.unlinked_at < 0, batches.step, batches.unlinked_at)
    first = links.take(starts[:-1].clamp(max=len(calls.batch) - 1))
    batches = replace(batches, links=first, unlinked_at=torch.where(whole, -1, blamed))
    if batches.traits.has_instances:  # instances are merged upwards at each selection
        orphaned = in_any_call(real[:, None] & ~links.parent)
        batches = batches.raising(orphaned.any(1), _NO_PARENT.format("shape"), lowest(orphaned), unlinked=True)
    for key, mine, theirs in (("sub", first.children, links.children), ("super_index", first.parent, links.parent)):
        missing = mine & in_any_call(~theirs)
        batches = batches.raising(missing.any(1), f"KeyError: '{key}'", lowest(missing))
    return batches


def _after_selection(links: Links, level: int, real: Tensor, lost: Mapping[int, Tensor], bottom: int) -> Links:
    children, parent = links.children.clone(), links.parent.clone()
    reached = real
    for below in range(level - 1, bottom - 1, -1):
        linked = reached & links.children[:, below + 1]
        parent[:, below] = torch.where(real, linked, parent[:, below])
        reached = linked & lost[max(below, 1)]
    reached = real
    for above in range(level + 1, children.shape[1]):
        linked = reached & links.parent[:, above - 1]
        children[:, above] = torch.where(real, linked, children[:, above])
        reached = linked & lost[above]
    return Links(children, parent)


def needing_parents(batches: Batches, low: int, high: int, attribute: str) -> Batches:
    """Raise where a step follows `super_index` from level `low` to `high`, and it is gone."""
    if low >= high or not batches.traits.rules.loses_links:
        return batches
    missing = ~batches.links.parent[:, low:high]
    return batches.raising(missing.any(1), _NO_PARENT.format(attribute), lowest(missing) + low, unlinked=True)


def link_level(level: int, top: int) -> int:
    """A crop at `level` restores every link when it leaves out a node of this level. Otherwise it covers its cloud."""
    return max(top - 1, level)


def may_cover(core: Tensor, xy: Tensor, radius: Tensor | float) -> Tensor:
    """Whether a level-1 crop round each `xy` may cover its cloud, whose `SkeletonSummary.core` is given."""
    reach = radius * (1 + MARGIN)
    return ((xy - core[:, :2] <= reach) & (core[:, 2:] - xy <= reach)).all(1)


def can_restore_earlier_losses(level: int, *, is_local: bool) -> bool:
    """Whether a crop can give back the links that a selection before it lost."""
    return is_local and level == 1


def leaves_out_a_cloud(crops: Tensor | int, clouds: Tensor | int, *, disjoint: bool) -> Tensor | bool:
    """Whether every selection of a batch's crops misses a whole cloud. Each disjoint crop is a selection of its own."""
    return clouds > 1 if disjoint else crops < clouds


def crops_restore_links(
    batches: Batches, centres: Centres, radius: float, *, disjoint: bool, per_cloud: bool
) -> Tensor:
    """Whether each of a batch's selections surely leaves out a top-level node."""
    xy = batches.skeletons.levels[1].positions(centres.node)[:, :2].double()
    starts = bounds(centres.batch, len(batches))
    clouds = batches.total(batches.part_counts(1) > 0)  # a selection by is_val may have left nothing of one
    covering = run_sums(may_cover(pick(batches.skeletons.core, centres.cloud), xy, radius), starts)
    crops = starts.diff()
    leaves_out_a_node = covering == 0 if disjoint else (crops == clouds) & (covering < crops) & per_cloud
    return leaves_out_a_node | leaves_out_a_cloud(crops, clouds, disjoint=disjoint)


class LevelDraw(Protocol):
    """What the proofs need to know about a draw of nodes."""

    always_selects: ClassVar[bool]

    @property
    def level(self) -> int: ...

    def dropped(self, nodes: Tensor) -> Tensor: ...

    def nodes_needed(self, left: int) -> int | None: ...


def links_survive(node_draws: Sequence[tuple[LevelDraw, Tensor, Tensor]], top: int) -> Tensor | bool:
    """Whether each batch that starts with all its links surely keeps them.

    Each draw comes with the least and the most nodes that it may find at its level.
    """
    if not node_draws:
        return True
    with_children = torch.full_like(node_draws[0][1], top)  # the highest level that surely still has its `sub`
    survive = with_children > 0
    for draw, least, most in node_draws:
        if draw.always_selects:
            survive &= (draw.dropped(least) > 0) & (with_children >= draw.level)
            with_children = torch.full_like(most, draw.level + 1)
        else:
            selects = draw.dropped(most) > 0
            survive &= ~selects | (with_children >= draw.level)
            with_children = torch.where(selects, with_children.clamp(max=draw.level + 1), with_children)
    return survive


def top_nodes_needed(node_draws: Sequence[LevelDraw], top: int) -> int | None:
    """The top-level nodes with which any batch keeps its links through these draws. None when no count is enough."""
    lowest_drawn = top
    for draw in node_draws:
        if draw.level > lowest_drawn + (not draw.always_selects):
            return None
        lowest_drawn = min(lowest_drawn, draw.level)
    needed: int | None = 1
    for draw in reversed(node_draws):
        needed = needed and draw.nodes_needed(needed)
    return needed
