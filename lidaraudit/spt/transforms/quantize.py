"""EZ-SP's grid. It is the one selection that depends on values, so the skeleton cannot make it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lidaraudit.spt.transforms.base import Transform, takes
from lidaraudit.spt.transforms.lazy import pyg, ragged, tensors, torch


class QuantizePointCoordinates(Transform):
    """Keeps one voxel in each cell of a grid, and gives it integer coordinates."""

    spt3 = takes("size", allow_negative_coords=False)
    not_printed = ("size",)
    printed_first = ("grid_size",)

    def changes(self) -> Iterable[str]:
        return ["sub"] if self.number("size") > 0 else []

    def apply(self, batch: tensors.TensorBatch) -> None:
        if (size := self.number("size")) <= 0:
            return
        coords = (batch.need(0, "pos", "TypeError") / size).round_()
        groups = batch.get(0, "batch")
        cell = torch.zeros_like(batch.slots[0]) if groups is None else groups.long()
        for axis in coords.nan_to_num(0, 0, 0).long().unbind(1)[::-1]:
            low, high = axis.aminmax()
            cell = cell * (high - low + 1) + (axis - low)
        kept = pyg.nn.pool.consecutive.consecutive_cluster(cell)[1]
        _select_voxels(batch, kept)
        coords = ragged.pick(coords, kept)
        batch.levels[0]["coords"] = coords if self.flag("allow_negative_coords") else coords - coords.amin(0)

    def attributes(self, release: str) -> dict[str, Any]:
        return {"grid_size": self["size"]}


def _select_voxels(batch: tensors.TensorBatch, kept: torch.Tensor) -> None:
    for level in batch.levels:
        _keep(batch, level, kept)
        if level == batch.traits.top:
            break
        parent = batch.need(level, "super_index", "AttributeError")
        alive = torch.bincount(parent, minlength=batch.nodes(level + 1)) > 0
        batch.levels[level]["super_index"], kept = ragged.pick(alive.cumsum(0) - 1, parent), ragged.where(alive)
    for level in range(1, batch.traits.top + 1):
        batch.levels[level]["sub"] = tensors.Lists.of_children(
            batch.levels[level - 1]["super_index"], batch.nodes(level)
        )
    batch.merge_instances()


def _keep(batch: tensors.TensorBatch, level: int, kept: torch.Tensor) -> None:
    data, nodes = batch.levels[level], batch.nodes(level)
    if level and len(kept) == nodes:
        return
    for key, value in data.to_dict().items():
        if isinstance(value, tensors.Lists):
            data[key] = value.take(kept)
        elif len(value) == nodes and key != "pos_offset" and not key.startswith(("edge_", "obj_edge_")):
            data[key] = ragged.pick(value, kept)
    if "edge_index" in data:
        ends = torch.full_like(batch.slots[level], -1).index_copy_(0, kept, ragged.arange(len(kept), kept))[
            data["edge_index"]
        ]
        data["edge_index"] = ends
        batch.keep_edges(level, (ends >= 0).all(0))
    batch.slots[level] = ragged.pick(batch.slots[level], kept)
    if level:
        batch.rows[level] = ragged.pick(batch.rows[level], kept)
