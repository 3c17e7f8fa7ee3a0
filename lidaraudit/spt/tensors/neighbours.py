"""Builds graphs between superpoints on real tensors. The search for neighbours is exact, where SPT's uses a grid."""

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor
from torch_geometric.utils import scatter

from lidaraudit.errors import StepError
from lidaraudit.skeleton.ragged import Workspace, paired, pick, unpaired, where
from lidaraudit.spt.tensors.batch import Lists, first_smallest

_ROUNDS = 3  # in which SPT looks for the two closest voxels of a pair
_VOXELS_AT_ONCE = 1 << 19


def nearest(pos: Tensor, groups: Tensor | None, count: int, radius: float) -> Tensor:
    """Edges from each point to its nearest others of the same group, within the radius."""
    points = pos.double().cpu().numpy()
    placed = np.isfinite(points).all(1)
    labels = np.zeros(len(points), np.int64) if groups is None else groups.cpu().numpy()
    found = [np.zeros((2, 0), np.int64)]
    for label in np.unique(labels[placed]):
        own = np.flatnonzero(placed & (labels == label))
        if len(own) > 1 and radius > 0:
            ranks = range(2, min(count + 1, len(own)) + 1)
            others = cKDTree(points[own]).query(points[own], list(ranks), distance_upper_bound=radius)[1]
            source, rank = np.nonzero(others < len(own))
            found.append(own[np.stack([source, others[source, rank]])])
    return torch.from_numpy(np.concatenate(found, 1)).to(pos.device)


def touching(pos: Tensor, parent: Tensor, nodes: int, groups: Tensor | None, count: int, gap: float) -> Tensor:
    """Pairs of nodes that have voxels within `gap` of each other, among those whose boxes are near."""
    low, high = (scatter(pos, parent, 0, nodes, reduce) for reduce in ("min", "max"))
    centre, width = (low + high) / 2, (high - low).amax(1)
    source, target = pairs = nearest(centre, groups, count, float(width.nan_to_num(0, 0).max()) + gap)
    # SPT's search gives squared distances, which it compares with lengths.
    squared = (pick(centre, source) - pick(centre, target)).square_().sum(1)
    source, target = pairs = trimmed(pairs[:, squared <= (pick(width, source) + pick(width, target)) / 2 + 1.732 * gap])
    if not len(source):
        raise StepError("RuntimeError: no two nodes are near enough for an instance graph")
    sides = torch.stack([pick(low, source) - pick(high, target), pick(low, target) - pick(high, source)])
    close = sides.amin(0).norm(dim=1) <= gap  # even the boxes' far corners
    doubtful = where(~close & (sides.amax(0).clamp_(min=0).norm(dim=1) <= gap))
    members, centroid = Lists.of_children(parent, nodes), scatter(pos, parent, 0, nodes, "mean")
    voxels = pick(members.sizes, pairs[:, doubtful].flatten()).view(2, -1).sum(0)
    pieces = torch.unique_consecutive(voxels.cumsum(0) // _VOXELS_AT_ONCE, return_counts=True)[1]
    grouped = pick(pos, members.columns[0])
    for piece in doubtful.split(pieces.tolist()) if len(doubtful) else ():
        close[piece] = _within(grouped, members.sizes, pairs[:, piece], pick(centroid, source[piece]), gap)
    return pairs[:, close]


def _within(grouped: Tensor, sizes: Tensor, pairs: Tensor, anchor: Tensor, gap: float) -> Tensor:
    """Each side in turn moves to its voxel nearest the other's. That never widens the gap, so a close pair is done."""
    starts, close = sizes.cumsum(0) - sizes, torch.zeros_like(pairs[0], dtype=torch.bool)
    left = where(~close)
    for turn in range(2 * _ROUNDS):
        node = pick(pairs[1 - turn % 2], left)
        pair, voxel = Workspace().expand(pick(starts, node), pick(sizes, node))
        distance = (pick(grouped, voxel) - pick(anchor, pair)).float().norm(dim=1).nan_to_num_(torch.inf)
        best = first_smallest(distance.view(torch.int32), pair, len(left))  # positive floats sort as their bits do
        settled = (pick(distance, best) <= gap) & (turn > 0)
        close[left[settled]] = True
        left, anchor = left[~settled], pick(grouped, pick(voxel, best[~settled]))
    return close


def ascending(edges: Tensor) -> Tensor:
    """Each edge from its lower node to its higher."""
    return torch.stack([torch.minimum(*edges), torch.maximum(*edges)])


def trimmed(edges: Tensor) -> Tensor:
    """One edge for each pair of different nodes, in order."""
    low, high = ascending(edges).long()
    codes = paired(low, high)[low != high]
    return torch.stack(unpaired(codes if (codes[1:] > codes[:-1]).all() else torch.unique(codes)))
