"""The transforms of `pre_transform`. Each class has its parameters and its hash. `spt/preprocess` runs them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lidaraudit.spt.transforms.base import (
    SPT_2_0,
    SPT_3,
    Signature,
    Transform,
    as_list,
    feature_names,
    listed,
    positive,
    printed_indices,
    require,
    takes,
)
from lidaraudit.spt.transforms.graph import EDGE_OFFSETS, LOG_EXTENT

_SHAPE = ("linearity", "planarity", "scattering", "verticality", "curvature", "normal")
_EXTENT = ("length", "surface", "volume")
_POINT_FEATURES = (*_SHAPE, *_EXTENT, "rgb", "hsv", "lab", "intensity", "density", "elevation", "pos_room")

_HISTOGRAMS = takes(mode="mean", hist_key=None, hist_size=None, inplace=False)
_KNN = takes(k=50, r_max=1, oversample=False, self_is_neighbor=False, verbose=False)
_CUT_PURSUIT = takes(regularization=0.05, spatial_weight=1, cutoff=10, parallel=True, iterations=10, k_adjacency=5)
_GRAPH_SEARCH = takes(k_min=1, k_max=100, gap=0, se_ratio=0.2, se_min=20, cycles=3)
_GRAPH_EDGES = takes(margin=0.2, chunk_size=100000, halfspace_filter=True, bbox_filter=True, target_pc_flip=True)
_GRAPH_EDGES |= takes(source_pc_sort=False, keys=None)
_GROUND = takes(z_threshold=1.5, verticality_threshold=None, xy_grid=None, model="ransac")


@dataclass(frozen=True)
class GroundFilter:
    """Which voxels `GroundElevation` fits its plane to."""

    threshold: float
    """Those that are less than this far above the lowest."""
    grid: float | None
    """Only one in each XY cell of this size."""


class SampleXYTiling(Transform):
    """Keeps one cell of an even grid over the tile."""

    spt2 = spt3 = takes(x=0, y=0, tiling=2)
    printed_first = ("tiling",)

    def attributes(self, release: str) -> dict[str, Any]:
        return {"tiling": printed_indices([self["tiling"]] * 2 if isinstance(self["tiling"], int) else self["tiling"])}


class SampleRecursiveMainXYAxisTiling(Transform):
    """Keeps one piece of a tile that is halved along its main axis, `steps` times."""

    spt2 = spt3 = takes(x=0, steps=2)
    printed_first = ("steps",)


class GridSampling3D(Transform):
    """Merges the points of each voxel."""

    spt2 = takes("size", quantize_coords=False, **_HISTOGRAMS, verbose=False)
    spt3 = takes(
        "size", quantize_coords=False, allow_negative_coords=False, **_HISTOGRAMS, chunk_size=10000000, verbose=False
    )
    not_printed = ("size", "hist_key", "hist_size", "inplace", "verbose")
    printed_first = ("grid_size", "quantize_coords", "allow_negative_coords", "mode", "bins")

    def attributes(self, release: str) -> dict[str, Any]:
        keys = [] if self["hist_key"] is None else as_list(self["hist_key"])
        sizes = [] if self["hist_size"] is None else as_list(self["hist_size"], int)
        require(isinstance(keys, list) and isinstance(sizes, list))
        return {"grid_size": self["size"], "bins": dict(zip(keys, sizes, strict=True))}


class KNN(Transform):
    """Finds each voxel's nearest neighbours."""

    spt2 = _KNN
    spt3 = takes(**_KNN, save_as_csr=False)
    not_printed = ("verbose",)


class NAGKNN(Transform):
    """`KNN` for the levels of a hierarchy."""

    spt3 = takes(level="all", **_KNN, save_as_csr=False)


class Inliers(Transform):
    """Keeps the points that have enough neighbours."""

    spt2 = spt3 = takes("k_min", r_max=1, recursive=False, update_sub=False, update_super=False)


class Outliers(Inliers):
    """Keeps the points that have too few neighbours."""


class GroundElevation(Transform):
    """Fits the ground, and gives each voxel its height above it."""

    spt2 = takes(threshold=1.5, scale=3.0, **_GROUND)  # up to 2.0 the first two, and later all but the first
    spt3 = takes(**_GROUND, scale=3.0) | takes(z_threshold=None)
    passed_on = (
        *("random_state", "residual_threshold", "k", "r_max", "layers", "batch_ratio", "lr", "lr_decay"),
        *("weight_decay", "criterion", "steps", "check_every_n_steps", "device", "verbose"),
    )

    @classmethod
    def signature_in(cls, release: str) -> Signature | None:
        if release == SPT_2_0:
            return takes(threshold=1.5, scale=3.0)
        return cls.spt3 if release == SPT_3 else takes(**_GROUND, scale=3.0)

    @classmethod
    def keywords_in(cls, release: str) -> tuple[str, ...]:
        return () if release == SPT_2_0 else (*cls.passed_on, "threshold")  # so a config for 2.0 still builds

    def attributes(self, release: str) -> dict[str, Any]:
        if release != SPT_2_0:  # these assertions tell which releases can take the same `lparams`
            require(self["verticality_threshold"] is None or 0 < self["verticality_threshold"] < 1)
            require(self["xy_grid"] is None or self["xy_grid"] > 0)
            require(self["model"] in ("ransac", "knn", "mlp"))
        return {}

    @property
    def fits(self) -> bool:
        """SPT 3 skips the step unless `scale` is above 0."""
        return self.generation != 3 or positive(self["scale"]) is not None

    def ransac_filter(self, written: Mapping[str, Any]) -> GroundFilter | None:
        """None when it fits no RANSAC plane. `written` are the parameters that the config names."""
        params = {**self.params, **written}
        return self.candidates(written) if params and self.fits and params.get("model", "ransac") == "ransac" else None

    def candidates(self, written: Mapping[str, Any]) -> GroundFilter:
        params = {**self.params, **written}
        old_name = "threshold" in params and "z_threshold" not in written  # as it is called up to 2.0
        threshold = params.get("threshold" if old_name else "z_threshold")
        if not isinstance(threshold, int | float) or math.isnan(threshold):
            threshold = math.inf
        return GroundFilter(max(0.0, threshold), positive(params.get("xy_grid")))


class RoomPosition(Transform):
    """Gives each voxel its place within the room."""

    spt2 = spt3 = takes(elevation=False)


class PointFeatures(Transform):
    """Computes each voxel's features from its neighbours."""

    spt2 = takes(keys=None, k_min=5, k_step=-1, k_min_search=25, overwrite=True)
    spt3 = takes(
        keys=None, k_min=5, k_step=-1, k_min_search=25, add_self_as_neighbor=True, chunk_size=100000, overwrite=True
    )

    def attributes(self, release: str) -> dict[str, Any]:
        return {"keys": feature_names(self["keys"], _POINT_FEATURES)}


class PretrainedCNN(Transform):
    """Computes EZ-SP's learned features."""

    spt3 = takes("first_stage", "ckpt_path", partition_hf=None, norm_mode="graph", device="cuda", verbose=False)
    hash_is_known = False  # it prints a network, whose text depends on the installed libraries


class AdjacencyGraph(Transform):
    """Joins each voxel to its nearest neighbours."""

    spt2 = spt3 = takes(k=10, w=-1)


class NAGAdjacencyGraph(Transform):
    """`AdjacencyGraph` for one level of a hierarchy."""

    spt3 = takes(k=10, w=-1, level=0)


class ConnectIsolated(Transform):
    """Gives edges to the nodes that have none."""

    spt2 = spt3 = takes(k=1)


class CutPursuitPartition(Transform):
    """Groups the voxels into a hierarchy of superpoints."""

    spt2 = takes(**_CUT_PURSUIT, verbose=False)
    spt3 = takes(**_CUT_PURSUIT, edge_reduce="add", verbose=False)
    not_printed = ("parallel", "verbose")


class GreedyContourPriorPartition(Transform):
    """EZ-SP's partition."""

    spt3 = takes("reg", "min_size", spatial_weight=None, edge_weight_mode="unit", d_0=None, edge_reduce="add")
    spt3 |= takes(k=0, w_adjacency=0, max_iterations=-1, verbose=False, sharding=None)
    not_printed = ("sharding", "verbose")
    printed_first = (
        *("spatial_weight", "edge_weight_mode", "d_0", "edge_reduce"),
        *("k", "w_adjacency", "max_iterations", "feature_fusion"),
    )

    def attributes(self, release: str) -> dict[str, Any]:
        reg, sizes = self["reg"], self["min_size"]
        levels = next((len(value) for value in (sizes, reg) if isinstance(value, list)), 1)
        reg = [reg] * levels if isinstance(reg, int | float) else reg
        sizes = [sizes] * levels if isinstance(sizes, int) else sizes
        require(isinstance(reg, list) and isinstance(sizes, list) and len(reg) == len(sizes))
        return {"feature_fusion": "CatFusion()", "reg": reg, "min_size": sizes}


class GridPartition(Transform):
    """Groups the voxels by a grid."""

    spt2 = takes(size=2)
    spt3 = takes(size=2, dim=2)


class SegmentFeatures(Transform):
    """Computes each superpoint's features from its voxels."""

    spt2 = spt3 = takes(n_max=32, n_min=5, keys=None, mean_keys=None, std_keys=None, strict=True)
    not_printed = ("strict",)

    def attributes(self, release: str) -> dict[str, Any]:
        own = (*_SHAPE, *LOG_EXTENT, *(_EXTENT if release == SPT_3 else ()))
        defaults = {"keys": own, "mean_keys": _POINT_FEATURES, "std_keys": _POINT_FEATURES}
        return {name: feature_names(self[name], default) for name, default in defaults.items()}


class RadiusHorizontalGraph(Transform):
    """Joins the superpoints whose voxels are within `gap` of each other."""

    spt2 = _GRAPH_SEARCH | _GRAPH_EDGES
    spt3 = takes(**_GRAPH_SEARCH, pca_on_cpu=False, **_GRAPH_EDGES, verbose=False)
    not_printed = ("chunk_size",)
    printed_first = ("k_max",)

    def attributes(self, release: str) -> dict[str, Any]:
        require(all(k > 0 for k in listed(self["k_min"])))
        return {"keys": feature_names(self["keys"], EDGE_OFFSETS)}


class DelaunayHorizontalGraph(Transform):
    """Joins the superpoints that a triangulation of their voxels joins."""

    spt2 = spt3 = takes(n_max_edge=64, n_min=5, max_dist=-1, keys=None)

    def attributes(self, release: str) -> dict[str, Any]:
        return {"keys": feature_names(self["keys"], EDGE_OFFSETS)}


class RestrictSize(Transform):
    """`NAGRestrictSize` for a cloud of one level."""

    spt2 = spt3 = takes(num_nodes=0, num_edges=0)


class Shuffle(Transform):
    """Puts the points in random order."""

    spt2 = spt3 = takes()


class DataToNAG(Transform):
    """Makes a hierarchy of one level."""

    spt2 = takes()
    spt3 = takes(i_level=0)


class NAGToData(Transform):
    """Takes the level out of a hierarchy that has only one."""

    spt2 = spt3 = takes()


class HelloWorld(Transform):
    """SPT's example of a transform."""

    spt2 = spt3 = takes()
