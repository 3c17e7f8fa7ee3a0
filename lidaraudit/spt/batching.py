"""Finds the keys that SPT cannot join when it batches some clouds, and prepares the clouds for joining."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lidaraudit.formats.cloud import Children, Cloud, Histogram, Ragged
from lidaraudit.spt.collate import EDGE_KEYS, Difference, KeyLayout, differences

_KINDS = {"b": "booleans", "i": "integers", "u": "integers", "f": "floats"}
_STORED_EDGES = "floats of shape (n, 7)"


@dataclass(frozen=True)
class Mismatch:
    """A key that differs between the clouds of a batch, so that SPT cannot join it."""

    level: int
    key: str
    differences: tuple[Difference, ...]
    """One for each cloud in the minority, which is numbered by its place in the batch."""
    raises: bool
    """Whether SPT raises. If not, the first cloud lacks the key, and SPT silently leaves it out of the batch."""


def key_layout(cloud: Cloud) -> KeyLayout:
    """Describe a cloud for `collate.differences`."""
    keys = {
        number: {key: _describe(key, value) for key, value in level.items()} for number, level in cloud.levels.items()
    }
    for number, level in keys.items():
        if not cloud.edge_count(number):  # an empty array's type says nothing
            level.pop("edge_index", None)
    return KeyLayout(cloud.layout.value, keys)


def mismatches(clouds: Sequence[Cloud]) -> list[Mismatch]:
    """The keys that cannot be joined. Integers and floats can, and so can the layouts of one generation."""
    key_layouts = [replace(key_layout(cloud), layout="") for cloud in clouds]
    order = sorted(range(len(clouds)), key=lambda slot: _typicality(key_layouts[slot]), reverse=True)
    by_place: dict[tuple[int, str], list[Difference]] = {}
    for each in differences([key_layouts[slot] for slot in order]):
        assert each.level is not None  # the replay leaves out clouds of another depth
        by_place.setdefault((each.level, each.key), []).append(replace(each, cloud=order[each.cloud]))
    found = []
    for (level, key), own in by_place.items():
        levels = [each.keys[level] for each in key_layouts if key not in EDGE_KEYS or "edge_index" in each.keys[level]]
        if len({keys.get(key, "").rpartition(" of ")[2] for keys in levels}) > 1:
            found.append(Mismatch(level, key, tuple(own), raises=key in levels[0]))
    return found


def joinable(clouds: Sequence[Cloud], unlike: Sequence[Mismatch]) -> list[Cloud]:
    """The clouds without the keys that differ. As in SPT, one that has no edges gets empty lists like the others'."""
    alike = [replace(cloud, levels={at: dict(keys) for at, keys in cloud.levels.items()}) for cloud in clouds]
    for level in clouds[0].levels:
        counts = [-1 if (edges := cloud.array(level, "edge_index")) is None else edges.size for cloud in clouds]
        template = clouds[counts.index(max(counts))]
        for cloud, count in zip(alike, counts, strict=True):
            keys = cloud.levels[level]
            if count <= 0 <= max(counts):
                keys["edge_index"] = np.zeros((2, 0), np.int64)
                keys.pop("edge_attr", None)
                if (features := template.array(level, "edge_attr")) is not None:
                    keys["edge_attr"] = np.atleast_1d(features)[:0]
            for key in (each.key for each in unlike if each.level == level):
                keys.pop(key, None)
    return alike


def _describe(key: str, value: np.ndarray | Ragged) -> str:
    if isinstance(value, Histogram):
        return f"{_KINDS[value.values[1].dtype.kind]} of shape (n, {value.width})"
    if isinstance(value, Ragged):
        return "lists of children" if isinstance(value, Children) else "lists of instances"
    sides = [str(length) for length in value.shape]
    if sides and key != "pos_offset":
        sides[-1 if "index" in key else 0] = "n"
    return f"{_KINDS[value.dtype.kind]} of shape ({', '.join(sides)})"


def _typicality(cloud: KeyLayout) -> int:
    """Breaks a tie: with no majority, the odd cloud is the one with fewer keys, or edge features unlike SPT's."""
    return sum(len(keys) + (keys.get("edge_attr") == _STORED_EDGES) for keys in cloud.keys.values())
