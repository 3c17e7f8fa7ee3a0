"""Take superpoints, or whole top levels, out of a cloud's hierarchy."""

from dataclasses import replace

import numpy as np

from lidaraudit.formats.cloud import Cloud, Histogram, Instances, Ragged, pointers_for, subset

_TOTALS = {"y", "obj", "node_size"}  # the keys that add up a node's children


def prune(cloud: Cloud, removed: np.ndarray) -> Cloud:
    """The cloud without the given level-1 nodes, their voxels, and the ancestors that they leave childless.

    The other nodes keep their order and their features. It works on whichever keys were loaded.
    """
    cloud = _with_voxel_parents(cloud)
    kept = np.ones(cloud.counts[1], bool)
    kept[removed] = False
    nodes = {1: np.flatnonzero(kept)}
    if (parent := cloud.indices(0, "super_index")) is not None:
        nodes[0] = np.flatnonzero(kept[parent])
    for level in range(1, cloud.top):
        nodes[level + 1] = np.unique(_parents(cloud, level)[nodes[level]])
    pruned = replace(subset(cloud, nodes), stored=cloud.stored)
    for level in range(1, cloud.top):
        below, above = pruned.levels[level], pruned.levels[level + 1]
        for key in below.keys() & above.keys() & _TOTALS:
            above[key] = _totals(below[key], above[key], _parents(pruned, level))
    if (neighbours := pruned.indices(0, "neighbor_index")) is not None:
        numbers = np.full(cloud.counts[0] + 1, -1)  # SPT marks a missing neighbour with -1
        numbers[nodes[0]] = np.arange(len(nodes[0]))
        pruned.levels[0]["neighbor_index"] = numbers[neighbours]
    return pruned


def drop_levels(cloud: Cloud, top: int) -> Cloud:
    """The cloud without its levels above `top`."""
    if cloud.top <= top:
        return cloud
    levels = {level: keys for level, keys in cloud.levels.items() if level < top}
    levels[top] = {key: value for key, value in cloud.levels[top].items() if key != "super_index"}
    stored = {level: cloud.stored[level] - ({"super_index"} if level == top else set()) for level in levels}
    return Cloud(cloud.layout, levels, {level: cloud.counts[level] for level in levels}, stored)


def ancestors(cloud: Cloud, level: int) -> np.ndarray:
    """For each level-1 node, the node of that level which holds it."""
    nodes = np.arange(cloud.counts[1])
    for below in range(1, level):
        nodes = _parents(cloud, below)[nodes]
    return nodes


def _parents(cloud: Cloud, level: int) -> np.ndarray:
    return np.asarray(cloud.indices(level, "super_index"))


def _with_voxel_parents(cloud: Cloud) -> Cloud:
    """Add level 0's `super_index` where it is absent. A cloud that was read for its skeleton has only `sub`."""
    voxels = cloud.children(1)
    if 0 not in cloud.levels or "super_index" in cloud.levels[0] or voxels is None:
        return cloud
    parent = np.empty(cloud.counts[0], np.int64)
    parent[voxels.values[0]] = voxels.owners
    return replace(cloud, levels=cloud.levels | {0: cloud.levels[0] | {"super_index": parent}})


def _totals(below: np.ndarray | Ragged, old: np.ndarray | Ragged, parent: np.ndarray) -> np.ndarray | Ragged:
    """The sum of each node's children, in the form that `old` has."""
    if isinstance(below, Instances):
        return _merged_instances(below, parent, len(old))
    rows = below.dense() if isinstance(below, Histogram) else np.asarray(below)
    sums = np.zeros((len(old), *rows.shape[1:]), np.float64 if rows.dtype.kind == "f" else np.int64)
    np.add.at(sums, parent, rows.astype(sums.dtype))
    if isinstance(old, Ragged):
        node, column = np.nonzero(sums)
        pointers = pointers_for(np.bincount(node, minlength=len(old)))
        return Histogram(pointers, (column, sums[node, column]), sums.shape[1])
    return sums.astype(old.dtype)


def _merged_instances(below: Instances, parent: np.ndarray, nodes: int) -> Instances:
    """Add up the children's overlaps with each object, for each parent."""
    objects, counts, classes = below.values
    pairs = np.stack([parent[below.owners], objects.astype(np.int64)], axis=1)
    distinct, first, entry = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    shared = np.bincount(entry.ravel(), counts, len(distinct)).astype(np.int64)
    pointers = pointers_for(np.bincount(distinct[:, 0], minlength=nodes))
    return Instances(pointers, (objects[first], shared, classes[first]))
