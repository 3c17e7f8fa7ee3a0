"""`GridSampling3D`, and the neighbour search that the later steps share.

Sums are taken in `float32` and in SPT's order, since cut-pursuit can turn a last digit into another partition.
"""

import math

import numpy as np
from scipy.spatial import cKDTree

from lidaraudit.errors import UnreadableError


def voxel_index(pos: np.ndarray, size: float) -> tuple[np.ndarray, int]:
    """The voxel of each point, and the number of voxels. They are numbered by Z, then Y, then X."""
    keys, spans = np.zeros(len(pos), np.int64), []
    for column in pos.T[::-1]:
        cells = np.rint(column / np.float32(size))
        cells -= cells.min()
        spans.append(float(cells.max()) + 1)
        if not math.prod(spans) < 2**63:
            raise UnreadableError(f"it is too wide to be cut into voxels of {size:g}")
        keys *= int(spans[-1])
        keys += cells.astype(np.int64)
    order = np.argsort(keys)
    keys = keys[order]
    index = np.zeros(len(pos), np.int32)
    index[order[1:]] = np.cumsum(keys[1:] != keys[:-1], dtype=np.int32)
    return index, int(index[order[-1]]) + 1


def means(values: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    """The mean of each group's rows, as (count, columns)."""
    columns = values.reshape(len(values), -1).T
    sums = np.zeros((len(columns), count), np.float32)
    for total, column in zip(sums, columns, strict=True):
        np.add.at(total, index, column)
    sums /= np.bincount(index, minlength=count).astype(np.float32)
    return np.ascontiguousarray(sums.T)


def centroid(pos: np.ndarray) -> np.ndarray:
    """The mean row, rounded as torch rounds it: in four interleaved sums, each taken in blocks of blocks."""
    whole = len(pos) // 4 * 4
    rows = pos[:whole].reshape(-1, 4, 3)
    block = 1 << max(4, (len(rows) - 1).bit_length() // 4)
    sums = np.zeros((4, 3), np.float32)
    for _ in range(3):
        full = len(rows) // block * block
        sums += rows[full:].sum(axis=0)
        rows = rows[:full].reshape(-1, block, 4, 3).sum(axis=1)
    sums += rows.sum(axis=0)
    return np.concatenate([sums[:1], pos[whole:], sums[1:]]).sum(axis=0) / np.float32(len(pos))


def nearest(tree: cKDTree, queries: np.ndarray, k: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """As FRNN: the `k` nearest within `radius` and their *squared* distances, both -1 where there are too few."""
    distances, found = (each.reshape(-1, k) for each in tree.query(queries, k, distance_upper_bound=radius))
    squares, missing = np.square(distances, out=distances).astype(np.float32), found == tree.n
    found = found.astype(np.int32)
    found[missing] = squares[missing] = -1
    return found, squares
