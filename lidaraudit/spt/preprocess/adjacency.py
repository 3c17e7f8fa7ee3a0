"""The weighted graphs that cut-pursuit works on: `AdjacencyGraph`, `ConnectIsolated`, and SPT's trimming."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.spatial import cKDTree

from lidaraudit.spt.preprocess.features import Neighbourhoods
from lidaraudit.spt.preprocess.recipe import VoxelSettings
from lidaraudit.spt.preprocess.voxels import nearest

_EDGES_AT_ONCE = 1 << 18
_REDUCTIONS: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class WeightedEdges:
    """A graph as a list."""

    ends: np.ndarray
    """(n, 2) `int32`. SPT leaves -1 for a neighbour that it did not find."""
    weights: np.ndarray


def voxel_graph(pos: np.ndarray, near: Neighbourhoods, settings: VoxelSettings) -> WeightedEdges:
    """The voxels' graph once it is trimmed. It overwrites `near.adjacent`, which is the largest array."""
    ends, listed = _distinct_pairs(near.adjacent)
    weights = np.ones(len(ends), np.float32)
    moments = np.zeros((2, 3))
    alone = isolated_nodes(len(pos), ends) if settings.k_isolated else np.zeros(0, np.int32)
    for start in range(0, len(ends), _EDGES_AT_ONCE):
        rows = slice(start, start + _EDGES_AT_ONCE)
        squares = _squared_lengths(pos, ends[rows])
        if settings.w_adjacency > 0:
            weights[rows] = 1 / (np.float32(settings.w_adjacency) + squares / np.float32(near.mean_square))
        if len(alone):
            moments += _moments(squares, weights[rows], listed[rows])
    if settings.edge_reduce == "add":
        weights *= listed
    if not len(alone):
        return WeightedEdges(ends, weights)
    added = trimmed(_edges_for(alone, pos, settings.k_isolated, moments), settings.edge_reduce)
    if not len(ends):  # SPT then has no weights to add up
        return WeightedEdges(added.ends, np.ones_like(added.weights))
    places = np.searchsorted(_keys(ends), _keys(added.ends))
    return WeightedEdges(np.insert(ends, places, added.ends, axis=0), np.insert(weights, places, added.weights))


def connect_isolated(pos: np.ndarray, edges: WeightedEdges, k: int) -> WeightedEdges:
    """Add edges from each node that has none to its `k` nearest."""
    alone = isolated_nodes(len(pos), edges.ends)
    if not len(alone):
        return edges
    added = _edges_for(alone, pos, k, _moments(_squared_lengths(pos, edges.ends), edges.weights, 1))
    return WeightedEdges(np.concatenate([edges.ends, added.ends]), np.concatenate([edges.weights, added.weights]))


def trimmed(edges: WeightedEdges, reduce: str) -> WeightedEdges:
    """Each pair of distinct nodes once, in order, with the lower node first."""
    ends = np.sort(edges.ends, axis=1)
    keys = _keys(ends)
    order = np.argsort(keys, kind="stable")
    order = order[(ends[:, 0] != ends[:, 1])[order]]
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    weights = _REDUCTIONS.get(reduce, np.add).reduceat(edges.weights[order], starts)
    return WeightedEdges(ends[order[starts]], weights / counts.astype(np.float32) if reduce == "mean" else weights)


def isolated_nodes(count: int, ends: np.ndarray) -> np.ndarray:
    alone = np.ones(count, bool)
    for start in range(0, len(ends), _EDGES_AT_ONCE):
        alone[ends[start : start + _EDGES_AT_ONCE]] = False
    return np.flatnonzero(alone).astype(np.int32)


def _distinct_pairs(adjacent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of neighbours once and in order, and whether one or both of them list the other."""
    count = len(adjacent)
    own, present = np.arange(count, dtype=np.int32)[:, None], (adjacent >= 0).view(np.int8)
    lower = np.minimum(adjacent, own).clip(0)
    upper = np.maximum(adjacent, own, out=adjacent)
    pairs = coo_array((present.ravel(), (lower.ravel(), upper.ravel())), shape=(count, count)).tocsr()
    del lower, present
    pairs.eliminate_zeros()
    ends = np.empty((pairs.nnz, 2), np.int32)
    ends[:, 0], ends[:, 1] = np.repeat(own, np.diff(pairs.indptr)), pairs.indices
    return ends, pairs.data


def _edges_for(alone: np.ndarray, pos: np.ndarray, k: int, moments: np.ndarray) -> WeightedEdges:
    """SPT fits a line from length to weight, and then gives it squared lengths. So weights can be negative."""
    diagonal = float(np.linalg.norm(pos.max(axis=0) - pos.min(axis=0)))
    found, squares = (each[:, 1:].ravel() for each in nearest(cKDTree(pos), pos[alone], k + 1, diagonal))
    slope, base = np.linalg.lstsq(moments[:, :2], moments[:, 2], rcond=1e-10)[0] if moments.any() else (0, 1)
    return WeightedEdges(np.stack([np.repeat(alone, k), found], axis=1), squares * np.float32(slope) + np.float32(base))


def _moments(squares: np.ndarray, weights: np.ndarray, repeats: np.ndarray | int) -> np.ndarray:
    """The normal equations of the line from length to weight."""
    terms = np.stack([np.sqrt(squares), np.ones(len(squares)), weights])
    return (terms[:2] * repeats) @ terms.T


def _squared_lengths(pos: np.ndarray, ends: np.ndarray) -> np.ndarray:
    offsets = np.subtract(pos.take(ends[:, 0], axis=0), pos.take(ends[:, 1], axis=0), dtype=np.float64)
    return np.einsum("ij,ij->i", offsets, offsets).astype(np.float32)


def _keys(ends: np.ndarray) -> np.ndarray:
    keys = ends[:, 0].astype(np.int64)
    keys <<= 32
    keys += ends[:, 1]
    return keys
