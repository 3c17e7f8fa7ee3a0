"""What SPT's `NAG.select` does to a batch beside removing nodes: lost links, and dropped edge lists."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lidaraudit.chain.batches import Batches
from lidaraudit.chain.edges import has_edges
from lidaraudit.chain.links import Links, lowest
from lidaraudit.chain.ragged import arange, bounds, pick, run_sums

NO_PARENT = "AttributeError: 'NoneType' object has no attribute '{}'"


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


def select(before: Batches, level: int, keep: Tensor, happens: Tensor | bool, disturbs: Tensor | bool) -> Batches:
    """One selection per batch. Level 0 marks the rows of level 1 that still have voxels."""
    return settle_each(before, before.narrowed(max(level, 1), keep), level, happens, disturbs)


def thin(
    before: Batches,
    level: int,
    dropped: Tensor,
    choose: Callable[[Batches], tuple[Tensor, Tensor | bool]],
    happens: Tensor | bool = True,
) -> Batches:
    """Drop so many nodes of each batch. `choose` gives the rows to keep, and whether they change order.

    A batch that is certain to be broken only has its flags followed, which decide the exception. Its rows stay.
    """
    moot = (before.errors.kind >= 0) | before.links.severed | ((dropped > 0) & ~before.links.children[:, level])
    after, disturbs = before, moot
    if not moot.all():
        before = before.with_rows()
        keep, reordered = choose(before)
        after = before.narrowed(level, keep | pick(moot, before.batch_of(level)) if moot.any() else keep)
        disturbs = moot | reordered
    kept = {at: after.counts(at) - moot * dropped for at in after.levels}
    return settle(before, after, Selections(level, arange(len(before), dropped), kept, happens, disturbs))


def settle_each(
    before: Batches, after: Batches, level: int, happens: Tensor | bool, disturbs: Tensor | bool
) -> Batches:
    kept = {at: after.counts(at) for at in after.levels}
    return settle(before, after, Selections(level, arange(len(before), before.streams), kept, happens, disturbs))


def settle(before: Batches, after: Batches, calls: Selections) -> Batches:
    """Bring the flags of `after`, which already has its new rows, up to date."""
    skips = before.setting.rules.skips_unchanged_levels
    if not skips and before.listed is None:
        return after
    lost = {at: kept < pick(before.counts(at), calls.batch) for at, kept in calls.kept.items()}
    real = torch.ones_like(calls.batch, dtype=torch.bool) & calls.happens
    if skips:
        real &= lost[max(calls.level, 1)] | calls.disturbs
        after = _relink(after, calls, real, before.links.take(calls.batch), lost)
    if before.listed is None:
        return after
    listed, starts = before.listed.clone(), bounds(calls.batch, len(before))
    for at in before.levels:
        touched = real & lost[at] if skips and at != calls.level else real
        had = torch.where(touched, pick(has_edges(before, at), calls.batch), pick(before.listed[:, at], calls.batch))
        listed[:, at] = run_sums(had, starts) > 0
    return replace(after, listed=listed)


def _relink(batches: Batches, calls: Selections, real: Tensor, links: Links, lost: Mapping[int, Tensor]) -> Batches:
    links = links.after_selection(calls.level, real, lost, batches.setting.bottom)
    starts = bounds(calls.batch, len(batches))
    if not len(calls.batch):
        return batches

    def in_any_call(flags: Tensor) -> Tensor:
        return run_sums(flags, starts) > 0

    whole = ~in_any_call(~links.whole)
    blamed = torch.where(batches.unlinked_at < 0, batches.step, batches.unlinked_at)
    first = links.take(starts[:-1].clamp(max=len(calls.batch) - 1))
    batches = replace(batches, links=first, unlinked_at=torch.where(whole, -1, blamed))
    if batches.setting.has_instances:  # instances are merged upwards at each selection
        orphaned = in_any_call(real[:, None] & ~links.parent)
        batches = batches.raising(orphaned.any(1), NO_PARENT.format("shape"), lowest(orphaned), unlinked=True)
    for key, mine, theirs in (("sub", first.children, links.children), ("super_index", first.parent, links.parent)):
        missing = mine & in_any_call(~theirs)
        batches = batches.raising(missing.any(1), f"KeyError: '{key}'", lowest(missing))
    return batches


def needing_parents(batches: Batches, low: int, high: int, attribute: str) -> Batches:
    """Raise where a step follows `super_index` from level `low` to `high`, and it is gone."""
    if low >= high or not batches.setting.rules.skips_unchanged_levels:
        return batches
    missing = ~batches.links.parent[:, low:high]
    return batches.raising(missing.any(1), NO_PARENT.format(attribute), lowest(missing) + low, unlinked=True)
