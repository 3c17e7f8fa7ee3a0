"""The transforms that make the targets of panoptic training."""

from __future__ import annotations

from typing import Any

from lidaraudit.errors import StepError
from lidaraudit.spt.transforms.base import Transform, takes
from lidaraudit.spt.transforms.lazy import neighbours, ragged, tensors, torch

_MOST_NEIGHBOURS = 10_000  # stock configs have 20 or 30

_MOST_POINTS = 2**31 - 1

_GRAPH = takes(level=1, num_classes=None, adjacency_mode="radius", k_max=30, radius=1, use_batch=True)
_GRAPH |= takes(centroid_mode="iou", centroid_level=1, smooth_affinity=True)


class NAGPropagatePointInstances(Transform):
    """Gives every level the instances of its voxels."""

    spt2 = spt3 = takes(strict=False)
    not_printed = ("strict",)

    def apply(self, batch: tensors.TensorBatch) -> None:
        if not isinstance(batch.get(0, "obj"), tensors.Overlaps) and self.flag("strict"):
            raise StepError("ValueError: level 0 has no instances", 0, "obj", missing=True)
        batch.merge_instances()


class OnTheFlyInstanceGraph(Transform):
    """Joins superpoints that are near each other, and says how likely each pair is to be one object."""

    spt2 = _GRAPH
    spt3 = _GRAPH | takes(adjacency_mode="radius-atomic")

    def apply(self, batch: tensors.TensorBatch) -> None:
        by_voxels = "radius-atomic" if self.generation == 3 else "radius"
        mode = self._choice("adjacency_mode", ("available", by_voxels, "radius-centroid"))
        weighing = self._choice("centroid_mode", ("iou", "ratio-product"))
        if self["level"] is None or (level := self.integer("level")) < 0:
            return
        data = batch.level(level)
        data["obj_edge_index"] = edges = neighbours.trimmed(self._adjacency(batch, level, mode))
        if (overlaps := batch.get(level, "obj")) is None:
            return
        if not overlaps.sizes.all():
            raise StepError("IndexError: a node overlaps no instance", level, "obj")
        major = _major(overlaps, self.integer("num_classes") if self["num_classes"] else None)
        data["obj_edge_affinity"] = _affinity(overlaps, major, edges, smooth=self.flag("smooth_affinity"))
        below = min(self.integer("centroid_level", 0), batch.traits.top)
        weighed = batch.need(below, "obj", "TypeError")
        if weighing != "iou":
            raise StepError(f"NotImplementedError: centroid_mode={weighing} is accepted, but was never written")
        objects, centroids = _centroids(weighed, batch.need(below, "pos", "TypeError"))
        known, place = ragged.find(objects, major)
        if not known.all():
            raise StepError(f"IndexError: level {level} has instances that level {below} lacks", level, "obj")
        data["obj_pos"] = ragged.pick(centroids, place)

    def attributes(self, release: str) -> dict[str, Any]:
        return {name: str.lower(self[name]) for name in ("adjacency_mode", "centroid_mode")}

    def _choice(self, name: str, choices: tuple[str, ...]) -> str:
        if (chosen := str(self[name]).lower()) not in choices:
            raise self.wrong(name, f"one of {', '.join(choices)}")
        return chosen

    def _adjacency(self, batch: tensors.TensorBatch, level: int, mode: str) -> torch.Tensor:
        if mode == "available":
            edges = batch.get(level, "edge_index")
            return batch.slots[level].new_zeros(2, 0) if edges is None else edges
        count, radius = self.integer("k_max", most=_MOST_NEIGHBOURS), self.number("radius")
        if count < 1:
            raise StepError("AssertionError: k_max is below 1")
        groups = batch.get(level, "batch") if self.flag("use_batch") else None
        if mode == "radius-centroid":
            return neighbours.nearest(batch.need(level, "pos", "AssertionError"), groups, count, radius)
        if level == 0:
            raise StepError("AssertionError: level 0 has no voxels below it")
        parent = batch.need(0, "super_index", "TypeError")
        for between in range(1, level):
            parent = ragged.pick(batch.need(between, "super_index", "TypeError"), parent)
        return neighbours.touching(batch.need(0, "pos", "TypeError"), parent, batch.nodes(level), groups, count, radius)


def _major(overlaps: tensors.Lists, classes: int | None) -> torch.Tensor:
    """The object that each node overlaps most. Void gives way in all nodes once it is short of a majority in one."""
    (objects, counts, labels), nodes = overlaps.columns, len(overlaps.sizes)
    void = (labels < 0) | (labels >= classes if classes else False)

    def largest(shared: torch.Tensor) -> torch.Tensor:
        return tensors.first_smallest(_MOST_POINTS - shared.clamp(0, _MOST_POINTS), overlaps.owners, nodes)

    best = largest(counts)
    unlabelled = ragged.pick(void, best)
    if (unlabelled & (2 * ragged.pick(counts, best) <= tensors.sums(counts, overlaps.owners, nodes))).any():
        best = torch.where(unlabelled, largest(counts * ~void), best)
    return ragged.pick(objects, best)


def _affinity(overlaps: tensors.Lists, major: torch.Tensor, edges: torch.Tensor, *, smooth: bool) -> torch.Tensor:
    """The mean share that each end of an edge has in the other's object."""
    if not smooth:
        return (ragged.pick(major, edges[0]) == ragged.pick(major, edges[1])).float()
    objects, counts, _ = overlaps.columns
    codes, order = ragged.paired(overlaps.owners, objects).sort()
    totals = tensors.sums(counts, overlaps.owners, len(major))

    def share(node: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        found, place = ragged.find(codes, ragged.paired(node, ragged.pick(major, other)))
        return ragged.pick(counts, ragged.pick(order, place)) * found / ragged.pick(totals, node)

    return (share(edges[0], edges[1]) + share(edges[1], edges[0])) / 2


def _centroids(overlaps: tensors.Lists, pos: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The objects in order, and the mean of each one's nodes, weighted by intersection over union."""
    (objects, counts, _), node = overlaps.columns, overlaps.owners
    known, number = torch.unique(objects, return_inverse=True)
    union = (
        ragged.pick(tensors.sums(counts, node, len(pos)), node)
        + ragged.pick(tensors.sums(counts, number, len(known)), number)
        - counts
    )
    weight = (counts / union)[:, None]
    return known, tensors.sums(ragged.pick(pos, node) * weight, number, len(known)) / tensors.sums(
        weight, number, len(known)
    )
