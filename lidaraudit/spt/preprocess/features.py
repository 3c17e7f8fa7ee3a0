"""`KNN` and `PointFeatures`: the voxels' neighbours, and those of their features that the partition reads."""

from dataclasses import dataclass

import numpy as np
import pgeof
from scipy.spatial import cKDTree

from lidaraudit.spt.preprocess.recipe import SHAPE_COLUMNS, VoxelSettings
from lidaraudit.spt.preprocess.voxels import nearest

_NEIGHBOURS_AT_ONCE = 1 << 20  # the whole table of 10 million voxels would take 4 GB
_SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_WHITE = np.array([0.95047, 1.0, 1.08883])  # D65


@dataclass(frozen=True)
class Neighbourhoods:
    """What is kept of the neighbour search."""

    adjacent: np.ndarray
    """Each voxel's `k_adjacency` nearest, or -1."""
    mean_square: float
    """The mean squared distance to those."""
    features: dict[str, np.ndarray]


def search_neighbours(pos: np.ndarray, settings: VoxelSettings) -> Neighbourhoods:
    wanted = {*settings.features, *(["verticality"] if settings.ground and settings.ground.verticality else [])}
    widths = {key: len(columns) for key, columns in {**SHAPE_COLUMNS, "density": (0,)}.items() if key in wanted}
    features = {key: np.empty((len(pos), width), np.float32) for key, width in widths.items()}
    k, adjacency = settings.knn if features else settings.k_adjacency, settings.k_adjacency
    tree, adjacent = cKDTree(pos), np.empty((len(pos), adjacency), np.int32)
    total, step = 0.0, _NEIGHBOURS_AT_ONCE // k
    for start in range(0, len(pos), step):
        rows = tree.indices[start : start + step]  # voxels that are close in space search the same branches
        found, squares = nearest(tree, pos[rows], k + 1, settings.knn_r)
        adjacent[rows] = found[:, 1 : adjacency + 1]
        total += squares[:, 1 : adjacency + 1].clip(0).sum(dtype=np.float64)
        if features.keys() & SHAPE_COLUMNS:
            table = _shapes(pos, found, settings)
            for key in features.keys() & SHAPE_COLUMNS:
                features[key][rows] = table[:, SHAPE_COLUMNS[key]]
        if "density" in features:
            features["density"][rows, 0] = (found[:, 1:] >= 0).sum(axis=1) / squares[:, 1:].max(axis=1) ** 2
    return Neighbourhoods(adjacent, total / max(np.count_nonzero(adjacent >= 0), 1), features)


def colour_feature(key: str, rgb: np.ndarray) -> np.ndarray:
    """One of `COLOURS`, on the scale that SPT gives it."""
    return _hsv(rgb) if key == "hsv" else _lab(rgb) if key == "lab" else rgb


def room_position(pos: np.ndarray) -> np.ndarray:
    shifted = pos - np.append(pos[:, :2].min(axis=0), np.float32(0))
    with np.errstate(all="ignore"):
        return shifted / shifted.max(axis=0)


def _shapes(pos: np.ndarray, found: np.ndarray, settings: VoxelSettings) -> np.ndarray:
    present = found >= 0
    starts = np.append(0, np.cumsum(present.sum(axis=1))).astype(np.uint32)
    lists = (pos, found[present].view(np.uint32), starts, settings.k_min)
    if settings.k_step < 0:
        table = pgeof.compute_features(*lists)
    else:
        table = pgeof.compute_features_optimal(*lists, settings.k_step, settings.k_min_search)
    table[:, SHAPE_COLUMNS["verticality"]] *= 2
    return table


def _hsv(rgb: np.ndarray) -> np.ndarray:
    tiny, rows, weakest = np.float32(1e-10), np.arange(len(rgb)), rgb.argmin(axis=1)
    value = rgb.max(axis=1)
    chroma = value - rgb[rows, weakest] + tiny
    opposite = np.array([180, 300, 60], np.float32)[weakest]  # the hue that has none of the weakest channel
    hue = 60 * (rgb[rows, (weakest + 2) % 3] - rgb[rows, (weakest + 1) % 3]) / chroma + opposite
    return np.stack([hue / 360, chroma / (value + tiny), value], axis=1)


def _lab(rgb: np.ndarray) -> np.ndarray:
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = linear @ _SRGB_TO_XYZ.T / _WHITE
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return (np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=1) / 100).astype(np.float32)
