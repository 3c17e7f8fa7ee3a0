"""Everything that decides a tile's partition, as plain values that pickle and that key the cache."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from lidaraudit.spt.config.training import Tiling

SHAPE_COLUMNS = {
    **{"linearity": (0,), "planarity": (1,), "scattering": (2,), "verticality": (3,), "normal": (4, 5, 6)},
    **{"length": (7,), "surface": (8,), "volume": (9,), "curvature": (10,)},
}
"""Where each feature of a neighbourhood lies in pgeof's table."""
COLOURS = ("rgb", "hsv", "lab")
STOCK_MAX_INTENSITY = 60_000.0  # at which the DALES reader clips


@dataclass(frozen=True)
class ReaderSettings:
    """What the dataset's reader makes of a tile's points."""

    label_ids: tuple[int, ...] | None = None
    """The training id of each class code. None leaves the points unlabelled."""
    num_classes: int = 0
    scale: tuple[float, float, float] = (1.0, 1.0, 1.0)
    dropped_codes: tuple[int, ...] = ()
    max_intensity: float = STOCK_MAX_INTENSITY


@dataclass(frozen=True)
class GroundSettings:
    """`GroundElevation`."""

    model: str
    threshold: float
    grid: float | None
    verticality: float | None
    scale: float
    random_state: int
    residual_threshold: float
    k: int
    r_max: float


@dataclass(frozen=True)
class VoxelSettings:
    """The steps before the partition, which make the voxels, their features and their graph."""

    size: float
    knn: int
    knn_r: float
    features: tuple[str, ...]
    """Those that the partition reads, in order."""
    k_min: int
    k_step: int
    k_min_search: int
    ground: GroundSettings | None
    k_adjacency: int
    w_adjacency: float
    k_isolated: int
    """0 without `ConnectIsolated`."""
    edge_reduce: str


@dataclass(frozen=True)
class CutSettings:
    """`CutPursuitPartition`, for one level."""

    regularization: float
    spatial_weight: float
    cutoff: int
    iterations: int
    k_adjacency: int
    parallel: bool
    threads: int = 1
    """How many of SPT's threads to imitate. Each number gives another partition of the same quality."""


@dataclass(frozen=True)
class GraphSettings:
    """`RadiusHorizontalGraph`, for one level."""

    gap: float
    k_min: int
    k_max: int
    cycles: int


@dataclass(frozen=True)
class Recipe:
    """How a tile becomes clouds. `from_config.recipe_for` makes one."""

    generation: int
    reader: ReaderSettings
    tiling: Tiling
    voxels: VoxelSettings
    cuts: tuple[CutSettings, ...]
    graphs: tuple[GraphSettings, ...]
    """Like `cuts`, one for each level from 1."""
    squared_distances: bool = True
    """False for a checkout whose `cluster_radius_nn_graph` takes the square root of FRNN's distances."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def setting(self, key: str) -> tuple[Any, ...]:
        """The value at each level of a key such as "pcp_cutoff" or "graph_gap". "pcp_threads" is not SPT's."""
        group, name = _PER_LEVEL[key]
        return tuple(getattr(level, name) for level in getattr(self, group))

    def with_settings(self, **settings: Any) -> Recipe:
        """A copy with other values, under the names of SPT's stock datamodule.

        It takes the keys of `setting`, each with one value for each level, and "voxel", "knn_r", "tiling",
        "ground_threshold", "ground_xy_grid" and "squared_distances".
        """
        recipe = self
        for key, value in settings.items():
            if key in _PER_LEVEL:
                group, name = _PER_LEVEL[key]
                pairs = zip(getattr(recipe, group), value, strict=True)
                levels: Any = tuple(replace(old, **{name: type(getattr(old, name))(new)}) for old, new in pairs)
                recipe = replace(recipe, **{group: levels})
            elif key in _GROUND and (ground := recipe.voxels.ground):
                recipe = replace(recipe, voxels=replace(recipe.voxels, ground=replace(ground, **{_GROUND[key]: value})))
            elif key in _VOXELS:
                recipe = replace(recipe, voxels=replace(recipe.voxels, **{_VOXELS[key]: float(value)}))  # type: ignore[arg-type]
            else:
                recipe = replace(recipe, **{key: value})
        return recipe

    def named_settings(self) -> dict[str, Any]:
        """The values of SPT's own keys among those that `with_settings` takes."""
        ground = self.voxels.ground
        return {
            **{key: getattr(self.voxels, name) for key, name in _VOXELS.items()},
            **{key: getattr(ground, name) for key, name in _GROUND.items() if ground},
            **{key: self.setting(key) for key in _PER_LEVEL if key != "pcp_threads"},
        }


_PER_LEVEL = {
    **{f"pcp_{name}": ("cuts", name) for name in ("regularization", "spatial_weight", "cutoff", "threads")},
    **{f"graph_{name}": ("graphs", name) for name in ("gap", "k_min", "k_max")},
}
_GROUND = {"ground_threshold": "threshold", "ground_xy_grid": "grid"}
_VOXELS = {"voxel": "size", "knn_r": "knn_r"}
