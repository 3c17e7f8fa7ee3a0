"""EZ-SP's grid. It is the one selection that depends on values, so the skeleton cannot make it."""

import torch
from torch import Tensor
from torch_geometric.nn.pool.consecutive import consecutive_cluster

from lidaraudit.chain.params import Params
from lidaraudit.chain.ragged import arange, pick, where
from lidaraudit.chain.values.batch import RealBatch, runs
from lidaraudit.chain.values.lists import Lists


@runs("QuantizePointCoordinates")
def quantize(batch: RealBatch, params: Params) -> None:
    if (size := params.number("size")) <= 0:
        return
    coords = (batch.need(0, "pos", "TypeError") / size).round_()
    groups = batch.get(0, "batch")
    cell = torch.zeros_like(batch.slots[0]) if groups is None else groups.long()
    for axis in coords.nan_to_num(0, 0, 0).long().unbind(1)[::-1]:
        low, high = axis.aminmax()
        cell = cell * (high - low + 1) + (axis - low)
    kept = consecutive_cluster(cell)[1]
    _select_voxels(batch, kept)
    coords = pick(coords, kept)
    batch.levels[0]["coords"] = coords if params.flag("allow_negative_coords") else coords - coords.amin(0)


def _select_voxels(batch: RealBatch, kept: Tensor) -> None:
    for level in batch.levels:
        _keep(batch, level, kept)
        if level == batch.setting.top:
            break
        parent = batch.need(level, "super_index", "AttributeError")
        alive = torch.bincount(parent, minlength=batch.nodes(level + 1)) > 0
        batch.levels[level]["super_index"], kept = pick(alive.cumsum(0) - 1, parent), where(alive)
    for level in range(1, batch.setting.top + 1):
        batch.levels[level]["sub"] = Lists.of_children(batch.levels[level - 1]["super_index"], batch.nodes(level))
    batch.merge_instances()


def _keep(batch: RealBatch, level: int, kept: Tensor) -> None:
    data, nodes = batch.levels[level], batch.nodes(level)
    if level and len(kept) == nodes:
        return
    for key, value in data.to_dict().items():
        if isinstance(value, Lists):
            data[key] = value.take(kept)
        elif len(value) == nodes and key != "pos_offset" and not key.startswith(("edge_", "obj_edge_")):
            data[key] = pick(value, kept)
    if "edge_index" in data:
        ends = torch.full_like(batch.slots[level], -1).index_copy_(0, kept, arange(len(kept), kept))[data["edge_index"]]
        data["edge_index"] = ends
        batch.keep_edges(level, (ends >= 0).all(0))
    batch.slots[level] = pick(batch.slots[level], kept)
    if level:
        batch.rows[level] = pick(batch.rows[level], kept)
