"""The transforms that make edge features, self-loops and node sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

from lidaraudit.errors import StepError
from lidaraudit.results.findings import Place
from lidaraudit.spt.transforms.base import Transform, feature_names, takes
from lidaraudit.spt.transforms.lazy import actions, engine, neighbours, pyg, ragged, tensors, torch

LOG_EXTENT = ("log_length", "log_surface", "log_volume", "log_size")
EDGE_OFFSETS = ("mean_off", "std_off", "mean_dist")
_ANGLES = ("angle_source", "angle_target")
_VERTICAL = ("centroid_dir", "centroid_dist", "normal_angle", *LOG_EXTENT)


class _EdgeFeatures(Transform):
    """Computes features of the edges from the keys of their two nodes."""

    spt2 = spt3 = takes(keys=None, use_mean_normal=False)
    every_feature: ClassVar[tuple[str, ...]]

    def attributes(self, release: str) -> dict[str, Any]:
        return {"keys": feature_names(self["keys"], self.every_feature)}

    def wanted(self) -> tuple[set[str], str]:
        """The features, and the key of the normals."""
        features = self.every_feature if self["keys"] is None else self.names("keys")
        return set(features), "mean_normal" if self.flag("use_mean_normal") else "normal"

    def sources(self) -> list[str]:
        """The stored keys that the features are made from."""
        features = set(self.every_feature).intersection(
            self.every_feature if self["keys"] is None else self.written_names("keys")
        )
        keys = [key for key in LOG_EXTENT if key in features]
        if features & {"normal_angle", *_ANGLES}:
            keys.append("mean_normal" if self["use_mean_normal"] else "normal")
        return [*keys, "edge_attr"] if features & {*EDGE_OFFSETS, *_ANGLES} else keys


class OnTheFlyHorizontalEdgeFeatures(_EdgeFeatures):
    """Makes each edge go both ways, and gives it features. This is where a level with no edges stops training."""

    every_feature = (*EDGE_OFFSETS, *_ANGLES, *_VERTICAL)
    needs_edges = True

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return product([level for level in levels if level], self.sources())

    def adds(self) -> Iterable[str]:
        return ["edge_attr"]

    def plan(self, traits: engine.CloudTraits) -> Iterable[actions.Action]:
        return map(actions.MirrorEdges, range(1, traits.top + 1))

    def apply(self, batch: tensors.TensorBatch) -> None:
        for level in range(1, batch.traits.top + 1):
            batch.refuse_edge_keys(level)
            edges = neighbours.ascending(batch.need(level, "edge_index", "TypeError"))
            if neighbours.trimmed(edges).shape != edges.shape:
                raise StepError("AssertionError: the graph has self-loops or repeated edges", level, "edge_index")
            features = list(self._features(batch, level, edges))
            data = batch.levels[level]
            data["edge_index"] = torch.cat([edges, edges.flip(0)], 1)
            del data["edge_attr"]
            if features:
                forward = torch.cat([values for values, _ in features], 1)
                signs = forward.new_tensor([sign for values, sign in features for _ in range(values.shape[1])])
                data["edge_attr"] = (forward * torch.stack([signs.abs(), signs])[:, None]).flatten(0, 1)

    def _features(
        self, batch: tensors.TensorBatch, level: int, edges: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, int]]:
        """The features in SPT's order, each with its sign on the way back."""
        wanted, normal_key = self.wanted()

        def at_ends(key: str) -> tuple[torch.Tensor, torch.Tensor]:
            values = batch.need(level, key, "AssertionError")
            return ragged.pick(values, edges[0]), ragged.pick(values, edges[1])

        def stored(columns: slice | int) -> torch.Tensor:
            return batch.need(level, "edge_attr", "AssertionError")[:, columns].float()

        if "mean_off" in wanted:
            yield stored(slice(3)), -1
        if "std_off" in wanted:
            yield stored(slice(3, 6)), 1
        if "mean_dist" in wanted:
            yield stored(6).view(-1, 1), 1
        if angles := [end for end, name in enumerate(_ANGLES) if name in wanted]:
            direction, normals = _direction(stored(slice(3)))[0], at_ends(normal_key)
            yield from ((_alignment(direction, normals[end]), 1) for end in angles)
        if "normal_angle" in wanted:
            yield _alignment(*(normals if angles else at_ends(normal_key))), 1
        for key in LOG_EXTENT:
            if key in wanted:
                yield torch.sub(*at_ends(key)).view(-1, 1), -1
        if wanted & {"centroid_dir", "centroid_dist"}:
            source, target = at_ends("pos")
            direction, length = _direction(target - source)
            if "centroid_dir" in wanted:
                yield direction, -1
            if "centroid_dist" in wanted:
                yield length.sqrt_(), 1


class OnTheFlyVerticalEdgeFeatures(_EdgeFeatures):
    """Gives features to the link from each node to its parent."""

    every_feature = _VERTICAL

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return product(levels, self.sources())

    def adds(self) -> Iterable[str]:
        return ["v_edge_attr"]

    def apply(self, batch: tensors.TensorBatch) -> None:
        wanted, normal_key = self.wanted()
        for level in range(batch.traits.bottom, batch.traits.top):
            if level == 0 and normal_key == "mean_normal" and batch.get(0, normal_key) is not None:
                raise StepError("RuntimeError: the voxels' mean_normal is taken for true or false", 0, normal_key)
            if wanted:
                features = list(_vertical(batch, level, wanted, normal_key))
                batch.levels[level]["v_edge_attr"] = torch.cat(features, 1) if features else None


class NAGAddSelfLoops(Transform):
    """Gives each node an edge to itself."""

    spt2 = spt3 = takes()

    def plan(self, traits: engine.CloudTraits) -> Iterable[actions.Action]:
        return map(actions.AddLoops, range(1, traits.top + 1))

    def apply(self, batch: tensors.TensorBatch) -> None:
        for level in range(1, batch.traits.top + 1):
            if (edges := batch.get(level, "edge_index")) is not None and edges.shape[1]:
                batch.refuse_edge_keys(level)
                data, features = batch.levels[level], batch.get(level, "edge_attr")
                data["edge_index"], data["edge_attr"] = pyg.utils.add_self_loops(
                    edges, features, 0.0, batch.nodes(level)
                )


class NodeSize(Transform):
    """Counts the nodes of level `low` under each node above it."""

    spt2 = spt3 = takes(low=0)

    def adds(self) -> Iterable[str]:
        return ["node_size"]

    def changes(self) -> Iterable[str]:
        return ["size"] if self["low"] == -1 else []  # sizes then count raw points

    def plan(self, traits: engine.CloudTraits) -> Iterable[actions.Action]:
        return [actions.RecordSizes(max(self.integer("low", -1), 0))]

    def apply(self, batch: tensors.TensorBatch) -> None:
        low, keeps = self.integer("low", -1), batch.traits.rules.weighs_by_node_size
        if low >= batch.traits.top:
            return

        def totals(level: int, sizes: torch.Tensor) -> torch.Tensor:
            return tensors.sums(sizes, batch.need(level, "super_index", "AttributeError"), batch.nodes(level + 1))

        if keeps and low == 0 and (stored := batch.get(1, "node_size")) is not None:
            sizes = stored
        elif not keeps and low in batch.levels and (below := batch.get(low, "node_size")) is not None:
            sizes = totals(low, below)
        elif not keeps and low in batch.levels and batch.get(low + 1, "sub") is None:
            sizes = totals(low, torch.ones_like(batch.slots[low]))
        else:
            children: tensors.Lists = batch.need(low + 1, "sub", "AssertionError")
            sizes = children.sizes.clone()
        batch.levels[low + 1]["node_size"] = sizes
        for level in range(low + 1, batch.traits.top):
            batch.levels[level + 1]["node_size"] = sizes = totals(level, sizes)
        if batch.early and low == 0:  # SPT counted voxels that later steps drop, and that this batch never had
            for level, sizes in batch.trace.sizes_after(batch.step).items():
                batch.levels[level]["node_size"] = sizes[batch.rows[level]]


def _vertical(batch: tensors.TensorBatch, level: int, wanted: set[str], normal_key: str) -> Iterator[torch.Tensor]:
    parent = batch.need(level, "super_index", "AssertionError")

    def at_ends(key: str) -> tuple[torch.Tensor, torch.Tensor]:
        own = batch.need(level, key, "AssertionError")
        return ragged.pick(batch.need(level + 1, key, "AssertionError"), parent), own

    if wanted & {"centroid_dir", "centroid_dist"}:
        direction, length = _direction(torch.sub(*at_ends("pos")))
        if "centroid_dir" in wanted:
            yield direction
        if "centroid_dist" in wanted:
            yield length.sqrt_()
    if "normal_angle" in wanted:
        yield _alignment(*at_ends(normal_key))
    yield from (torch.sub(*at_ends(key)).view(-1, 1) for key in LOG_EXTENT if key in wanted)


def _direction(offset: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Unit vectors, with 0 where there is none, and lengths."""
    length = torch.linalg.vector_norm(offset, dim=1, keepdim=True)
    return (offset / length).nan_to_num_(0).clamp_(-1, 1), length


def _alignment(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first * second).sum(1).abs_().view(-1, 1)
