"""Take some of a cloud's nodes, and join clouds into one, as SPT's `select` and `from_nag_list` do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lidaraudit.formats.cloud import Children, Cloud, Histogram, Level, Ragged, is_per_node, pointers_for


def subset(cloud: Cloud, nodes: Mapping[int, np.ndarray]) -> Cloud:
    """The given nodes of each level, in that order, with the edges between them.

    Each node's parent must be among them. The lowest level's `sub` still points at what lies below the cloud.
    """
    numbers = {}
    for level, kept in nodes.items():
        numbers[level] = np.full(cloud.counts[level], -1, np.int64)
        numbers[level][kept] = np.arange(len(kept))
    levels: dict[int, Level] = {}
    for level, kept in sorted(nodes.items()):
        keys = {key: value for key, value in cloud.levels[level].items() if key != "sub" or level - 1 not in nodes}
        levels[level] = new = {
            key: _take(value, kept) if is_per_node(key, value, cloud.counts[level]) else value
            for key, value in keys.items()
        }
        if (edges := cloud.array(level, "edge_index")) is not None:
            ends = numbers[level][edges]
            new |= keeping_edges({**new, "edge_index": ends}, (ends >= 0).all(0))
        if isinstance(parent := new.get("super_index"), np.ndarray) and level + 1 in nodes:
            new["super_index"] = numbers[level + 1][parent]
        if isinstance(below := levels.get(level - 1, {}).get("super_index"), np.ndarray):
            sizes = np.bincount(below, minlength=len(kept))
            new["sub"] = Children(pointers_for(sizes), (np.argsort(below, kind="stable"),))
    counts = {level: len(nodes[level]) for level in levels}
    return Cloud(cloud.layout, levels, counts, {level: frozenset(keys) for level, keys in levels.items()})


def keeping_edges(level: Level, keep: np.ndarray) -> Level:
    """The level's edge keys, for the marked edges alone."""
    kept = np.flatnonzero(keep)
    return {
        key: value.take(kept, axis=1 if key == "edge_index" else 0)
        for key, value in level.items()
        if key.startswith("edge_") and isinstance(value, np.ndarray) and len(keep) in value.shape
    }


def _take(value: np.ndarray | Ragged, nodes: np.ndarray) -> np.ndarray | Ragged:
    return value.take(nodes) if isinstance(value, Ragged) else value.take(nodes, axis=0)


def concatenate(clouds: Sequence[Cloud]) -> Cloud:
    """One cloud from several that have the same levels and keys. A cloud may lack a level's edges."""
    first = clouds[0]
    levels: dict[int, Level] = {level: {} for level in first.levels}
    for level, joined in levels.items():
        for key in dict.fromkeys(key for cloud in clouds for key in cloud.levels[level]):
            having = [at for at, cloud in enumerate(clouds) if key in cloud.levels[level]]
            values = [clouds[at].levels[level][key] for at in having]
            if key in ("edge_index", "super_index"):
                counted = level + 1 if key == "super_index" and level + 1 in levels else level
                starts = pointers_for(np.array([cloud.counts[counted] for cloud in clouds]))[having]
                shifted = [np.asarray(value, np.int64) + start for value, start in zip(values, starts, strict=True)]
                joined[key] = np.concatenate(shifted, axis=-1)
            elif all(isinstance(value, Ragged) for value in values):
                joined[key] = _join_lists([value for value in values if isinstance(value, Ragged)])
            else:
                dense = [value.dense() if isinstance(value, Histogram) else value for value in values]
                joined[key] = np.concatenate([np.atleast_1d(np.asarray(value)) for value in dense])
    counts = {level: sum(cloud.counts[level] for cloud in clouds) for level in levels}
    return Cloud(first.layout, levels, counts, {level: frozenset(keys) for level, keys in levels.items()})


def _join_lists(lists: Sequence[Ragged]) -> Ragged:
    columns = [list(column) for column in zip(*(each.values for each in lists), strict=True)]
    if not isinstance(lists[0], Histogram):  # children and objects are numbered within their own cloud
        starts = pointers_for(np.array([int(numbers.max(initial=0)) + (len(numbers) > 0) for numbers in columns[0]]))
        columns[0] = [numbers.astype(np.int64) + start for numbers, start in zip(columns[0], starts, strict=False)]
    pointers = pointers_for(np.concatenate([each.sizes for each in lists]))
    return replace(lists[0], pointers=pointers, values=tuple(np.concatenate(column) for column in columns))
