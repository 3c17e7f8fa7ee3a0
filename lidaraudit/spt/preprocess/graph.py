"""`RadiusHorizontalGraph`: which pairs of a level's superpoints are edges."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from lidaraudit.spt.preprocess.adjacency import WeightedEdges, connect_isolated, trimmed
from lidaraudit.spt.preprocess.failure import PreprocessingError
from lidaraudit.spt.preprocess.recipe import GraphSettings
from lidaraudit.spt.preprocess.voxels import means, nearest

STEP = "RadiusHorizontalGraph"
_ROOT_3 = 1.732  # as SPT writes it


@dataclass(frozen=True)
class Boxes:
    """The bounding box of each superpoint's voxels."""

    low: np.ndarray
    high: np.ndarray

    @property
    def centres(self) -> np.ndarray:
        return (self.high + self.low) / 2

    @property
    def diameters(self) -> np.ndarray:
        return (self.high - self.low).max(axis=1)

    def merged(self, members: np.ndarray, count: int) -> "Boxes":
        """The boxes of the level above."""
        low, high = np.full((3, count), np.inf, np.float32), np.full((3, count), -np.inf, np.float32)
        for axis in range(3):
            np.minimum.at(low[axis], members, self.low[:, axis])
            np.maximum.at(high[axis], members, self.high[:, axis])
        return Boxes(low.T.copy(), high.T.copy())


def horizontal_edges(
    voxels: np.ndarray,
    owner: np.ndarray,
    pos: np.ndarray,
    boxes: Boxes,
    level: int,
    graph: GraphSettings,
    squared: bool,
) -> tuple[np.ndarray, int]:
    """A level's edges, as (n, 2), and how many pairs were candidates for one.

    `owner` has the superpoint of each of `voxels`, and `pos` the superpoints' centroids.
    """
    if len(pos) < 2:
        raises = f"Input NAG only has 1 node at level={level}. Cannot compute radius-based horizontal graph."
        raise PreprocessingError(STEP, f"ValueError: {raises}", "one-node", level, len(pos))
    pairs, distances, radii = _near_pairs(boxes, graph.k_max, graph.gap, squared)
    pairs = _each_once(pairs[distances <= radii + np.float32(_ROOT_3 * graph.gap)])
    if not len(pairs):
        raises = "RuntimeError: torch.cat(): expected a non-empty list of Tensors"
        raise PreprocessingError(STEP, raises, "no-candidates", level, len(pos))
    kept = pairs[_within_gap(voxels, owner, boxes, pairs, graph)]
    return _each_once(connect_isolated(pos, _unweighted(kept), graph.k_min).ends), len(pairs)


def least_gap(boxes: Boxes, k_max: int, squared: bool, candidates: int) -> float:
    """The gap above which a level of two or more superpoints has that many candidates for an edge, or all it can."""
    pairs, distances, radii = _near_pairs(boxes, k_max, np.inf, squared)
    to_find = (np.sqrt(distances) if squared else distances) - boxes.diameters.max()
    gaps = np.maximum(to_find, (distances - radii) / _ROOT_3)
    return float(np.sort(trimmed(WeightedEdges(pairs, gaps), "min").weights)[:candidates].max())


def _near_pairs(boxes: Boxes, k_max: int, gap: float, squared: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs that SPT's search finds, what it takes for their distances, and the sums of their radii."""
    centres, diameters = boxes.centres, boxes.diameters
    found, squares = nearest(cKDTree(centres), centres, k_max + 1, float(diameters.max() + np.float32(gap)))
    source, column = np.nonzero(found[:, 1:] >= 0)
    target, squares = found[source, column + 1], squares[source, column + 1]
    pairs = np.stack([source.astype(np.int32), target], axis=1)
    return pairs, squares if squared else np.sqrt(squares), diameters[source] / 2 + diameters[target] / 2


def _within_gap(
    voxels: np.ndarray, owner: np.ndarray, boxes: Boxes, pairs: np.ndarray, graph: GraphSettings
) -> np.ndarray:
    """Whether SPT finds two voxels of each pair within the gap. The boxes settle most pairs.

    It goes from the first superpoint's centroid to the nearest voxel of the second and back, `cycles` times.
    """
    source, target = pairs.T
    ahead, behind = boxes.low[target] - boxes.high[source], boxes.low[source] - boxes.high[target]
    kept = np.linalg.norm(np.minimum(ahead, behind), axis=1) <= graph.gap
    apart = np.linalg.norm(np.maximum(ahead, behind).clip(0), axis=1) > graph.gap
    unsettled = np.flatnonzero(~kept & ~apart)
    if not len(unsettled):
        return kept
    needed = np.zeros(len(boxes.low), bool)
    needed[pairs[unsettled]] = True
    inside = needed[owner]
    start = means(voxels, owner, len(needed))[source[unsettled]]
    # A fourth coordinate sets the superpoints so far apart that one tree can search each of them alone.
    spacing, voxels = 2.0 * float(np.linalg.norm(boxes.high.max(axis=0) - boxes.low.min(axis=0))) + 1, voxels[inside]
    tree = cKDTree(np.column_stack([voxels, owner[inside] * spacing]), 64, compact_nodes=False, balanced_tree=False)
    for _ in range(graph.cycles):
        there = voxels[tree.query(np.column_stack([start, target[unsettled] * spacing]))[1]]
        start = voxels[tree.query(np.column_stack([there, source[unsettled] * spacing]))[1]]
        close = np.linalg.norm(there - start, axis=1) <= np.float32(graph.gap)  # later cycles only come closer
        kept[unsettled[close]] = True
        unsettled, start = unsettled[~close], start[~close]
    return kept


def _unweighted(pairs: np.ndarray) -> WeightedEdges:
    return WeightedEdges(pairs, np.ones(len(pairs), np.float32))


def _each_once(pairs: np.ndarray) -> np.ndarray:
    return trimmed(_unweighted(pairs), "min").ends
