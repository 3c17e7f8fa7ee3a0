"""Edge features, self-loops and node sizes."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops

from lidaraudit.chain.params import Params
from lidaraudit.chain.ragged import paired, pick, unpaired
from lidaraudit.chain.transforms import EDGE_FEATURES
from lidaraudit.chain.values.batch import RealBatch, StepError, names, runs
from lidaraudit.chain.values.lists import Lists, sums

_SHAPES = ("log_length", "log_surface", "log_volume", "log_size")
_VERTICAL = ("centroid_dir", "centroid_dist", "normal_angle", *_SHAPES)
_FROM_OFFSETS = ("mean_off", "angle_source", "angle_target")
_HORIZONTAL = (*_FROM_OFFSETS, "std_off", "mean_dist", *_VERTICAL)


def ascending(edges: Tensor) -> Tensor:
    """Each edge from its lower node to its higher."""
    return torch.stack([torch.minimum(*edges), torch.maximum(*edges)])


def trimmed(edges: Tensor) -> Tensor:
    """One edge for each pair of different nodes, in order."""
    low, high = ascending(edges).long()
    codes = paired(low, high)[low != high]
    return torch.stack(unpaired(codes if (codes[1:] > codes[:-1]).all() else torch.unique(codes)))


def refuse_edge_keys(batch: RealBatch, level: int) -> None:
    for key in batch.levels[level].to_dict():
        if key.startswith("edge_") and key not in ("edge_index", "edge_attr"):
            raise StepError(f"NotImplementedError: {key} is an edge key other than edge_attr", level, key)


def _wanted(params: Params, every: tuple[str, ...]) -> tuple[set[str], str]:
    """The features, and the key of the normals."""
    features = every if params["keys"] is None else names(params, "keys")
    return set(features), "mean_normal" if params.flag("use_mean_normal") else "normal"


def _direction(offset: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors, with 0 where there is none, and lengths."""
    length = torch.linalg.vector_norm(offset, dim=1, keepdim=True)
    return (offset / length).nan_to_num_(0).clamp_(-1, 1), length


def _alignment(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1).abs_().view(-1, 1)


def _horizontal(batch: RealBatch, level: int, edges: Tensor, params: Params) -> Iterator[tuple[Tensor, int]]:
    """The features in SPT's order, each with its sign on the way back."""
    wanted, normal_key = _wanted(params, _HORIZONTAL)

    def at_ends(key: str) -> tuple[Tensor, Tensor]:
        values = batch.need(level, key, "AssertionError")
        return pick(values, edges[0]), pick(values, edges[1])

    def stored(columns: slice | int) -> Tensor:
        return batch.need(level, "edge_attr", "AssertionError")[:, columns].float()

    if "mean_off" in wanted:
        yield stored(slice(3)), -1
    if "std_off" in wanted:
        yield stored(slice(3, 6)), 1
    if "mean_dist" in wanted:
        yield stored(6).view(-1, 1), 1
    if angles := [end for end, name in enumerate(("angle_source", "angle_target")) if name in wanted]:
        direction, normals = _direction(stored(slice(3)))[0], at_ends(normal_key)
        yield from ((_alignment(direction, normals[end]), 1) for end in angles)
    if "normal_angle" in wanted:
        yield _alignment(*(normals if angles else at_ends(normal_key))), 1
    for key in _SHAPES:
        if key in wanted:
            yield torch.sub(*at_ends(key)).view(-1, 1), -1
    if wanted & {"centroid_dir", "centroid_dist"}:
        source, target = at_ends("pos")
        direction, length = _direction(target - source)
        if "centroid_dir" in wanted:
            yield direction, -1
        if "centroid_dist" in wanted:
            yield length.sqrt_(), 1


@runs(EDGE_FEATURES)
def horizontal_features(batch: RealBatch, params: Params) -> None:
    for level in range(1, batch.setting.top + 1):
        refuse_edge_keys(batch, level)
        edges = ascending(batch.need(level, "edge_index", "TypeError"))
        if trimmed(edges).shape != edges.shape:
            raise StepError("AssertionError: the graph has self-loops or repeated edges", level, "edge_index")
        features = list(_horizontal(batch, level, edges, params))
        data = batch.levels[level]
        data["edge_index"] = torch.cat([edges, edges.flip(0)], 1)
        del data["edge_attr"]
        if features:
            forward = torch.cat([values for values, _ in features], 1)
            signs = forward.new_tensor([sign for values, sign in features for _ in range(values.shape[1])])
            data["edge_attr"] = (forward * torch.stack([signs.abs(), signs])[:, None]).flatten(0, 1)


def _vertical(batch: RealBatch, level: int, wanted: set[str], normal_key: str) -> Iterator[Tensor]:
    parent = batch.need(level, "super_index", "AssertionError")

    def at_ends(key: str) -> tuple[Tensor, Tensor]:
        own = batch.need(level, key, "AssertionError")
        return pick(batch.need(level + 1, key, "AssertionError"), parent), own

    if wanted & {"centroid_dir", "centroid_dist"}:
        direction, length = _direction(torch.sub(*at_ends("pos")))
        if "centroid_dir" in wanted:
            yield direction
        if "centroid_dist" in wanted:
            yield length.sqrt_()
    if "normal_angle" in wanted:
        yield _alignment(*at_ends(normal_key))
    yield from (torch.sub(*at_ends(key)).view(-1, 1) for key in _SHAPES if key in wanted)


@runs("OnTheFlyVerticalEdgeFeatures")
def vertical_features(batch: RealBatch, params: Params) -> None:
    wanted, normal_key = _wanted(params, _VERTICAL)
    for level in range(batch.setting.bottom, batch.setting.top):
        if level == 0 and normal_key == "mean_normal" and batch.get(0, normal_key) is not None:
            raise StepError("RuntimeError: the voxels' mean_normal is taken for true or false", 0, normal_key)
        if wanted:
            features = list(_vertical(batch, level, wanted, normal_key))
            batch.levels[level]["v_edge_attr"] = torch.cat(features, 1) if features else None


@runs("NAGAddSelfLoops")
def self_loops(batch: RealBatch, params: Params) -> None:
    for level in range(1, batch.setting.top + 1):
        if (edges := batch.get(level, "edge_index")) is not None and edges.shape[1]:
            refuse_edge_keys(batch, level)
            data, features = batch.levels[level], batch.get(level, "edge_attr")
            data["edge_index"], data["edge_attr"] = add_self_loops(edges, features, 0.0, batch.nodes(level))


@runs("NodeSize")
def node_size(batch: RealBatch, params: Params) -> None:
    low, keeps = params.integer("low", -1), batch.setting.rules.weighs_by_node_size
    if low >= batch.setting.top:
        return

    def totals(level: int, sizes: Tensor) -> Tensor:
        return sums(sizes, batch.need(level, "super_index", "AttributeError"), batch.nodes(level + 1))

    if keeps and low == 0 and (stored := batch.get(1, "node_size")) is not None:
        sizes = stored
    elif not keeps and low in batch.levels and (below := batch.get(low, "node_size")) is not None:
        sizes = totals(low, below)
    elif not keeps and low in batch.levels and batch.get(low + 1, "sub") is None:
        sizes = totals(low, torch.ones_like(batch.slots[low]))
    else:
        children: Lists = batch.need(low + 1, "sub", "AssertionError")
        sizes = children.sizes.clone()
    batch.levels[low + 1]["node_size"] = sizes
    for level in range(low + 1, batch.setting.top):
        batch.levels[level + 1]["node_size"] = sizes = totals(level, sizes)
