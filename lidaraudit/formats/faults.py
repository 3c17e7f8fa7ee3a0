"""Find the ways in which a readable cloud contradicts itself. Only the keys that were loaded are looked at."""

import re
from collections.abc import Iterator

import numpy as np

from lidaraudit.formats.cloud import Cloud, Ragged
from lidaraudit.results.findings import Fault

_PER_NODE = re.compile(
    r"y|obj|node_size|(log_|mean_|std_)?(pos_room|rgb|hsv|lab|density|linearity|planarity|scattering|verticality"
    r"|normal|length|surface|volume|curvature|elevation|size|intensity)"
)


def widens_integers(generation: int) -> bool:
    """Whether SPT turns every integer array into int64 as it loads a cloud."""
    return generation == 2


def loader_faults(cloud: Cloud) -> Iterator[Fault]:
    """What SPT's `NAG.load`, or the batching after it, raises on."""
    yield from cloud.storage_faults
    if not widens_integers(cloud.layout.generation):
        yield from wide_unsigned_faults(cloud)


def wide_unsigned_faults(cloud: Cloud) -> Iterator[Fault]:
    """Unsigned arrays of more than 8 bits. torch has no such types before 2.3, and few operations on them since."""
    for level, keys in cloud.levels.items():
        for key, value in keys.items():
            arrays = (value.pointers, *value.values) if isinstance(value, Ragged) else (value,)
            if wide := next((each.dtype for each in arrays if each.dtype.kind == "u" and each.itemsize > 1), None):
                yield Fault(level, key, f"{key} is {wide}; it must be uint8 or a signed type.")


def hierarchy_faults(cloud: Cloud) -> Iterator[Fault]:
    """At most one fault for each pair of neighbouring levels."""
    for level in list(cloud.levels)[:-1]:
        if fault := _link_fault(cloud, level):
            yield fault


def edge_faults(cloud: Cloud) -> Iterator[Fault]:
    """At most one fault for each level from 1 up."""
    for level in cloud.levels:
        if level > 0 and (fault := _edge_fault(cloud, level)):
            yield fault


def row_faults(cloud: Cloud) -> Iterator[Fault]:
    """Keys that must have one row for each node, and do not."""
    for number, level in cloud.levels.items():
        for key, value in level.items():
            rows = len(value) if isinstance(value, Ragged) or value.ndim else 1
            per_node = _PER_NODE.fullmatch(key) or (key, number) == ("sub", 0)
            if per_node and rows != cloud.counts[number]:
                yield Fault(number, key, f"{key} has {rows:,} rows for {cloud.counts[number]:,} nodes.")


def non_finite_faults(cloud: Cloud) -> Iterator[Fault]:
    for number, level in cloud.levels.items():
        for key, value in level.items():
            for array in value.values if isinstance(value, Ragged) else (value,):
                if array.dtype.kind == "f" and not _all_finite(array):
                    nans, infinities = np.count_nonzero(np.isnan(array)), np.count_nonzero(np.isinf(array))
                    hint = " (float16 overflows above 65,504)" if infinities and array.itemsize == 2 else ""
                    message = f"{key} has {nans:,} NaN and {infinities:,} infinite values{hint}; it may have none."
                    yield Fault(number, key, message)


def _link_fault(cloud: Cloud, level: int) -> Fault | None:
    nodes, parents = cloud.counts[level], cloud.counts[level + 1]
    for at, key in ((level, "super_index"), (level + 1, "sub")):
        if key not in cloud.stored[at]:
            return Fault(at, key, f"Level {at} has no {key}, so levels {level} and {level + 1} are not linked.")
    parent, children = cloud.array(level, "super_index"), cloud.children(level + 1)
    if parent is not None:
        if parent.shape != (nodes,) or parent.dtype.kind not in "iu":
            seen = f"{parent.dtype} of shape {parent.shape}"
            return Fault(level, "super_index", f"super_index is {seen}; it must be {nodes:,} integers, one per node.")
        if stray := _out_of_range(parent, parents):
            return Fault(level, "super_index", f"super_index {stray}.")
    if children is None:
        unusable = "sub" in cloud.levels[level + 1]
        return Fault(level + 1, "sub", "sub is a plain array, not lists of children.") if unusable else None
    child, sizes = children.values[0], children.sizes
    if (len(children), len(child)) != (parents, nodes) or child.dtype.kind not in "iu":
        seen = f"{len(child):,} children of {len(children):,} nodes"
        return Fault(level + 1, "sub", f"sub lists {seen}; the levels have {nodes:,} and {parents:,}.")
    if stray := _out_of_range(child, nodes):
        return Fault(level + 1, "sub", f"sub {stray}.")
    if not sizes.all():
        return Fault(level + 1, "sub", f"{(sizes == 0).sum():,} nodes have no child; each needs one.")
    if parent is not None:
        listed = np.full(nodes, -1, np.int32)
        listed[child] = np.repeat(np.arange(parents, dtype=np.int32), sizes)
        if wrong := np.count_nonzero(listed != parent):
            return Fault(level, "super_index", f"super_index and sub disagree on the parent of {wrong:,} nodes.")
    return None


def _edge_fault(cloud: Cloud, level: int) -> Fault | None:
    edges, nodes = cloud.array(level, "edge_index"), cloud.counts[level]
    if edges is None:
        return None
    if edges.ndim != 2 or len(edges) != 2 or (edges.size and edges.dtype.kind not in "iu"):
        return Fault(level, "edge_index", f"edge_index is {edges.dtype} of shape {edges.shape}, not (2, n) integers.")
    if stray := _out_of_range(edges, nodes):
        return Fault(level, "edge_index", f"edge_index {stray}.")
    if loops := np.count_nonzero(edges[0] == edges[1]):
        return Fault(level, "edge_index", f"{loops:,} edges join a node to itself; none may.")
    pairs = np.minimum(*edges).astype(np.int64) * nodes + np.maximum(*edges).astype(np.int64)
    # SPT writes its edges sorted, which proves them distinct without a sort.
    if (pairs[1:] <= pairs[:-1]).any() and (repeats := np.count_nonzero(np.diff(np.sort(pairs)) == 0)):
        return Fault(level, "edge_index", f"{repeats:,} edges repeat a pair of nodes; each pair must appear once.")
    features = cloud.array(level, "edge_attr")
    if features is not None and features.shape[:1] != (len(pairs),):
        return Fault(level, "edge_attr", f"edge_attr has shape {features.shape}, for {len(pairs):,} edges.")
    return None


def _out_of_range(indices: np.ndarray, count: int) -> str:
    if not indices.size:
        return ""
    low, high = int(indices.min()), int(indices.max())
    return "" if low >= 0 and high < count else f"runs from {low:,} to {high:,}; it must stay within 0 to {count - 1:,}"


def _all_finite(array: np.ndarray) -> bool:
    if array.dtype != np.float16 or not array.size:
        return bool(np.isfinite(array).all())
    # numpy is slow on float16. Its NaNs and infinities are the highest bit patterns of each sign.
    return bool(array.view(np.int16).max() < 0x7C00 and array.view(np.uint16).max() < 0xFC00)
