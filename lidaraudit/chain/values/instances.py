"""The targets of panoptic training."""

import torch
from torch import Tensor

from lidaraudit.chain.params import Params
from lidaraudit.chain.ragged import find, paired, pick
from lidaraudit.chain.values.batch import RealBatch, StepError, runs
from lidaraudit.chain.values.graph import trimmed
from lidaraudit.chain.values.lists import Lists, Overlaps, first_smallest, sums
from lidaraudit.chain.values.neighbours import nearest, touching

_MOST_NEIGHBOURS = 10_000  # stock configs have 20 or 30
_MOST_POINTS = 2**31 - 1


@runs("NAGPropagatePointInstances")
def propagate(batch: RealBatch, params: Params) -> None:
    if not isinstance(batch.get(0, "obj"), Overlaps) and params.flag("strict"):
        raise StepError("ValueError: level 0 has no instances", 0, "obj", missing=True)
    batch.merge_instances()


def _choice(params: Params, name: str, choices: tuple[str, ...]) -> str:
    if (chosen := str(params[name]).lower()) not in choices:
        raise params.wrong(name, f"one of {', '.join(choices)}")
    return chosen


@runs("OnTheFlyInstanceGraph")
def instance_graph(batch: RealBatch, params: Params) -> None:
    mode = _choice(params, "adjacency_mode", ("available", batch.setting.rules.atomic_adjacency, "radius-centroid"))
    weighing = _choice(params, "centroid_mode", ("iou", "ratio-product"))
    if params["level"] is None or (level := params.integer("level")) < 0:
        return
    data = batch.level(level)
    data["obj_edge_index"] = edges = trimmed(_adjacency(batch, params, level, mode))
    if (overlaps := batch.get(level, "obj")) is None:
        return
    if not overlaps.sizes.all():
        raise StepError("IndexError: a node overlaps no instance", level, "obj")
    major = _major(overlaps, params.integer("num_classes") if params["num_classes"] else None)
    data["obj_edge_affinity"] = _affinity(overlaps, major, edges, smooth=params.flag("smooth_affinity"))
    below = min(params.integer("centroid_level", 0), batch.setting.top)
    weighed = batch.need(below, "obj", "TypeError")
    if weighing != "iou":
        raise StepError(f"NotImplementedError: centroid_mode={weighing} is accepted, but was never written")
    objects, centroids = _centroids(weighed, batch.need(below, "pos", "TypeError"))
    known, place = find(objects, major)
    if not known.all():
        raise StepError(f"IndexError: level {level} has instances that level {below} lacks", level, "obj")
    data["obj_pos"] = pick(centroids, place)


def _adjacency(batch: RealBatch, params: Params, level: int, mode: str) -> Tensor:
    if mode == "available":
        edges = batch.get(level, "edge_index")
        return batch.slots[level].new_zeros(2, 0) if edges is None else edges
    count, radius = params.integer("k_max", most=_MOST_NEIGHBOURS), params.number("radius")
    if count < 1:
        raise StepError("AssertionError: k_max is below 1")
    groups = batch.get(level, "batch") if params.flag("use_batch") else None
    if mode == "radius-centroid":
        return nearest(batch.need(level, "pos", "AssertionError"), groups, count, radius)
    if level == 0:
        raise StepError("AssertionError: level 0 has no voxels below it")
    parent = batch.need(0, "super_index", "TypeError")
    for between in range(1, level):
        parent = pick(batch.need(between, "super_index", "TypeError"), parent)
    return touching(batch.need(0, "pos", "TypeError"), parent, batch.nodes(level), groups, count, radius)


def _major(overlaps: Lists, classes: int | None) -> Tensor:
    """The object that each node overlaps most. Void gives way in all nodes once it is short of a majority in one."""
    (objects, counts, labels), nodes = overlaps.columns, len(overlaps.sizes)
    void = (labels < 0) | (labels >= classes if classes else False)

    def largest(shared: Tensor) -> Tensor:
        return first_smallest(_MOST_POINTS - shared.clamp(0, _MOST_POINTS), overlaps.owners, nodes)

    best = largest(counts)
    unlabelled = pick(void, best)
    if (unlabelled & (2 * pick(counts, best) <= sums(counts, overlaps.owners, nodes))).any():
        best = torch.where(unlabelled, largest(counts * ~void), best)
    return pick(objects, best)


def _affinity(overlaps: Lists, major: Tensor, edges: Tensor, *, smooth: bool) -> Tensor:
    """The mean share that each end of an edge has in the other's object."""
    if not smooth:
        return (pick(major, edges[0]) == pick(major, edges[1])).float()
    objects, counts, _ = overlaps.columns
    codes, order = paired(overlaps.owners, objects).sort()
    totals = sums(counts, overlaps.owners, len(major))

    def share(node: Tensor, other: Tensor) -> Tensor:
        found, place = find(codes, paired(node, pick(major, other)))
        return pick(counts, pick(order, place)) * found / pick(totals, node)

    return (share(edges[0], edges[1]) + share(edges[1], edges[0])) / 2


def _centroids(overlaps: Lists, pos: Tensor) -> tuple[Tensor, Tensor]:
    """The objects in order, and the mean of each one's nodes, weighted by intersection over union."""
    (objects, counts, _), node = overlaps.columns, overlaps.owners
    known, number = torch.unique(objects, return_inverse=True)
    union = pick(sums(counts, node, len(pos)), node) + pick(sums(counts, number, len(known)), number) - counts
    weight = (counts / union)[:, None]
    return known, sums(pick(pos, node) * weight, number, len(known)) / sums(weight, number, len(known))
