"""`CutPursuitPartition`: groups the nodes of one level into those of the next.

Cut-pursuit divides a large component among its threads, so its result depends on the machine. Here it always has one
thread, and more are imitated by asking for the same division.
"""

import math
from dataclasses import dataclass

import numpy as np
from grid_graph import edge_list_to_forward_star
from pycut_pursuit.cp_d0_dist import cp_d0_dist

from lidaraudit.results.partition import PreprocessingFailure
from lidaraudit.spt.preprocess.adjacency import WeightedEdges, connect_isolated, trimmed
from lidaraudit.spt.preprocess.failure import SEGMENTATION_FAULT, PreprocessingError
from lidaraudit.spt.preprocess.memory import largest_cut
from lidaraudit.spt.preprocess.recipe import CutSettings
from lidaraudit.spt.preprocess.voxels import centroid

STEP = "CutPursuitPartition"
_NODES_PER_THREAD = 43  # cut-pursuit starts a thread for about this many


@dataclass(frozen=True)
class ForwardStar:
    """A graph as cut-pursuit reads it: node `i` has the edges from `starts[i]` to `starts[i + 1]`."""

    starts: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Nodes:
    """One level of the hierarchy."""

    pos: np.ndarray
    features: np.ndarray
    sizes: np.ndarray
    """The voxels in each node."""
    graph: ForwardStar | PreprocessingFailure
    """A graph that cut-pursuit cannot take is harmless at the top level, so the failure waits here."""
    members: np.ndarray | None = None
    """For each node of the level below, its parent in this one."""


def forward_star(edges: WeightedEdges, count: int, level: int) -> ForwardStar | PreprocessingFailure:
    if not len(edges.ends):
        raises = "AssertionError: Cannot compute partition, no edges in Data"
        return PreprocessingFailure(STEP, raises, "no-adjacency", level, count)
    if edges.ends.min() < 0:  # cut-pursuit would read node 4,294,967,295
        return PreprocessingFailure(STEP, SEGMENTATION_FAULT, "few-neighbours", level, count)
    try:
        starts, targets, places = edge_list_to_forward_star(count, edges.ends)
    except TypeError as error:  # it takes a 2 by 2 array for the transpose of a list of edges
        return PreprocessingFailure(STEP, f"TypeError: {error}", "two-edges", level, count)
    # `places` tells where each edge went, and SPT reads it as where each came from. They agree when edges are sorted.
    return ForwardStar(starts, targets, edges.weights[places])


def next_level(below: Nodes, level: int, cut: CutSettings, edge_reduce: str) -> Nodes:
    """Make level number `level` from the one below it."""
    graph = below.graph
    if isinstance(graph, PreprocessingFailure):
        raise PreprocessingError(**vars(graph))
    centre = centroid(below.pos)
    values = np.concatenate([below.pos - centre, below.features], axis=1)
    importance = np.ones(values.shape[1], np.float32)
    importance[:3] = cut.spatial_weight
    threads = max(min(cut.threads, len(values) // _NODES_PER_THREAD), 1)
    members, means, (starts, targets, weights) = cp_d0_dist(
        len(importance),
        values.T,
        graph.starts,
        graph.targets,
        edge_weights=graph.weights * np.float32(cut.regularization),
        vert_weights=below.sizes,
        coor_weights=importance,
        min_comp_weight=cut.cutoff,
        cp_dif_tol=1e-2,
        cp_it_max=cut.iterations,
        split_damp_ratio=0.7,
        verbose=False,
        max_num_threads=1,
        max_split_size=min(math.ceil(len(values) / threads), largest_cut(len(values))),
        compute_Graph=True,
    )
    pos, count = np.ascontiguousarray(means[:3].T) + centre, means.shape[1]
    ends = np.stack([np.repeat(np.arange(count), np.diff(starts.astype(np.int64))), targets], axis=1).astype(np.int32)
    edges = trimmed(WeightedEdges(ends, weights / np.float32(cut.regularization)), edge_reduce)
    if count > 1:
        edges = connect_isolated(pos, edges, cut.k_adjacency)
    sizes = np.bincount(members, below.sizes, count).astype(np.float32)
    return Nodes(pos, means[3:].T, sizes, forward_star(edges, count, level), members.astype(np.int32))
