"""Selects nodes as SPT's `NAG.select` does, and follows the edges and links that this leaves."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.links import Selections, relink
from lidaraudit.skeleton.ragged import arange, bounds, find, paired, pick, run_sums, where

_PROBED_ROWS = 8  # a healthy batch nearly always has an edge among this many nodes


def _stored_edges(batches: Batches, level: int, sources: Tensor) -> Tensor:
    """The stored edges from the given rows to any present row."""
    rows, skeleton = batches.rows[level], batches.skeletons.levels[level]
    owner, entry = batches.workspace.follow(skeleton["edge_start"], pick(rows.node, sources))
    source = pick(sources, owner)
    found, target = find(rows.codes, paired(pick(rows.part, source), pick(skeleton["edge_target"], entry).long()))
    alive = where(found)
    return torch.stack([pick(source, alive), pick(target, alive)])


def edges_of(batches: Batches, level: int) -> Tensor:
    rows = batches.rows[level]
    return _stored_edges(batches, level, arange(len(rows), rows.node)) if rows.edges is None else rows.edges


def with_edges(batches: Batches, level: int, edges: Tensor) -> Batches:
    return replace(batches, rows={**batches.rows, level: replace(batches.rows[level], edges=edges)})


def with_all_edges(batches: Batches) -> Batches:
    """List the edges once, for steps that would each look them up. Whole clouds know their counts already."""
    for level in batches.rows:
        batches = with_edges(batches, level, edges_of(batches, level))
    return batches


def by_source(edges: Tensor) -> Tensor:
    return edges[:, torch.argsort(edges[0], stable=True)]


def edge_counts(batches: Batches, level: int) -> Tensor:
    if not batches.rows:
        return batches.total(pick(batches.skeletons.levels[level].edges, batches.parts.cloud).clamp(min=0))
    return torch.searchsorted(edges_of(batches, level)[0], batches.row_bounds(level)).diff()


def has_edges(batches: Batches, level: int) -> Tensor:
    """`edge_counts > 0`, which stops looking at a batch once it has found one."""
    if not batches.rows or batches.rows[level].edges is not None:
        return edge_counts(batches, level) > 0
    starts = batches.row_bounds(level)
    found = torch.zeros_like(batches.streams, dtype=torch.bool)
    for counts in (starts.diff().clamp(max=_PROBED_ROWS), starts.diff()):
        _, sources = batches.workspace.expand(starts[:-1], counts * ~found)
        found |= torch.searchsorted(_stored_edges(batches, level, sources)[0], starts).diff() > 0
    return found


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
    skips = before.traits.rules.loses_links
    if not skips and before.listed is None:
        return after
    lost = {at: kept < pick(before.counts(at), calls.batch) for at, kept in calls.kept.items()}
    real = torch.ones_like(calls.batch, dtype=torch.bool) & calls.happens
    if skips:
        real &= lost[max(calls.level, 1)] | calls.disturbs
        after = relink(after, calls, real, lost)
    if before.listed is None:
        return after
    listed, starts = before.listed.clone(), bounds(calls.batch, len(before))
    for at in before.levels:
        touched = real & lost[at] if skips and at != calls.level else real
        had = torch.where(touched, pick(has_edges(before, at), calls.batch), pick(before.listed[:, at], calls.batch))
        listed[:, at] = run_sums(had, starts) > 0
    return replace(after, listed=listed)
