"""The edges that batches have left. They are listed only when something needs them one by one."""

from dataclasses import replace

import torch
from torch import Tensor

from lidaraudit.chain.batches import Batches
from lidaraudit.chain.ragged import arange, find, paired, pick, where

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
