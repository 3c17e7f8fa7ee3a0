"""A preprocessed cloud in memory, whichever SPT version wrote it, and how to take parts of clouds and join them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, TypeVar

import numpy as np

from lidaraudit.results.findings import Fault

Generation = Literal[2, 3]
KeyFilter = Callable[[int, str], bool]
"""Whether to load a key, given its level and name."""
RaggedT = TypeVar("RaggedT", bound="Ragged")


class Layout(str, Enum):
    """The HDF5 layouts, named for the first SPT release that wrote each."""

    SPT_2_0 = "2.0"
    SPT_2_1 = "2.1"
    SPT_3 = "3"

    @property
    def generation(self) -> Generation:
        return 3 if self is Layout.SPT_3 else 2


@dataclass(frozen=True)
class Ragged:
    """A list per node: node `i` owns entries `pointers[i]` to `pointers[i + 1]` of each array in `values`."""

    pointers: np.ndarray
    values: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return len(self.pointers) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.pointers.astype(np.int64))

    @property
    def owners(self) -> np.ndarray:
        """The node that each entry belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self: RaggedT, nodes: np.ndarray) -> RaggedT:
        starts = self.pointers[nodes].astype(np.int64)
        sizes = self.pointers[nodes + 1].astype(np.int64) - starts
        entries = ranges(starts, sizes)
        return replace(self, pointers=pointers_for(sizes), values=tuple(value[entries] for value in self.values))


@dataclass(frozen=True)
class Children(Ragged):
    """SPT's `sub`. One array: nodes of the level below or, at level 0, points of the raw tile."""


@dataclass(frozen=True)
class Instances(Ragged):
    """SPT's `obj`. Three arrays: the object, the points shared with it, and its class."""


@dataclass(frozen=True)
class Histogram(Ragged):
    """A sparse `y`. Two arrays: the class and its count."""

    width: int

    def dense(self) -> np.ndarray:
        table = np.zeros((len(self), self.width), self.values[1].dtype)
        table[self.owners, self.values[0]] = self.values[1]
        return table


Level = dict[str, np.ndarray | Ragged]
"""A level's keys, in their stored types. Integers may be as narrow as `uint8`: widen them before any arithmetic."""


@dataclass(frozen=True)
class Cloud:
    """A hierarchy of levels, each with its keys. SPT calls it a `NAG`."""

    layout: Layout
    levels: dict[int, Level]
    """By level number, in order. SPT 3 may start above 0, and EZ-SP's partition stage has level 0 alone."""
    counts: dict[int, int]
    """Nodes per level, known even where `pos` was not loaded."""
    stored: dict[int, frozenset[str]]
    """The keys that the file has at each level, loaded or not."""
    storage_faults: tuple[Fault, ...] = ()
    """Faults that SPT's loader raises on, although this package could read the file."""

    @property
    def bottom(self) -> int:
        return min(self.levels)

    @property
    def top(self) -> int:
        return max(self.levels)

    @property
    def is_placed(self) -> bool:
        """Whether it has a usable `pos_offset`, which gives its world coordinates."""
        offset = self.array(0, "pos_offset")
        return offset is not None and offset.size >= 3 and bool(np.isfinite(offset).all())

    @property
    def offset(self) -> np.ndarray:
        """What to add to positions to get world coordinates. A batch stores one for each cloud: this is the first."""
        return np.array(self.array(0, "pos_offset"), np.float64).ravel()[:3] if self.is_placed else np.zeros(3)

    def array(self, level: int, key: str) -> np.ndarray | None:
        """A key as a plain array, with histograms made dense. None when it is absent."""
        value = self.levels.get(level, {}).get(key)
        if isinstance(value, Histogram):
            return value.dense()
        return value if isinstance(value, np.ndarray) else None

    def indices(self, level: int, key: str) -> np.ndarray | None:
        """An integer key, widened."""
        value = self.array(level, key)
        return None if value is None else value.astype(np.int64, copy=False)

    def pos(self, level: int) -> np.ndarray:
        return np.asarray(self.levels[level]["pos"])

    def edge_count(self, level: int) -> int | None:
        """None when the level has no edge list at all."""
        edges = self.array(level, "edge_index")
        return None if edges is None else edges.size // 2

    def children(self, level: int) -> Children | None:
        value = self.levels[level].get("sub")
        return value if isinstance(value, Children) else None


def every_key(level: int, key: str) -> bool:
    return True


def is_per_node(key: str, value: np.ndarray | Ragged, nodes: int) -> bool:
    """Whether a key has one row for each node, unlike edges and `pos_offset`."""
    if key == "pos_offset" or key.startswith("edge_"):
        return False
    return isinstance(value, Ragged) or value.shape[:1] == (nodes,)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + count)` for each pair."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def pointers_for(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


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
