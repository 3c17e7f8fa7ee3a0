"""Find islands: small groups of points that are farther than a radius from all other points.

This is single-linkage clustering. Touching cells of a grid are joined first, which settles most tiles. Distances
between points are measured only where the cells leave a doubt.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from lidaraudit.checks.facts import Island, Islands
from lidaraudit.checks.measure.points import Cells, Points
from lidaraudit.spt.transforms.sampling import CropShape

MAX_DOUBTFUL_POINTS = 2_000_000  # beyond this they are thinned, which can only report more islands
ISLANDS_KEPT = 5
_PAIRS_AT_ONCE = 1_000_000


def find_islands(points: Points, crop: CropShape, max_share: float, fine: Cells | None = None) -> Islands | None:
    """An island has at most `max_share` of the points. `fine` are their cells, reused if they are small enough."""
    cells, labels, sizes, groups = _grouped(points, crop, max_share, fine)
    if not len(groups):
        return None
    largest = groups[:ISLANDS_KEPT]
    xyz, cell = _points_in(cells, np.isin(labels, largest))
    islands = []
    for group in largest:
        members = xyz[:, labels[cell] == group]
        if members.size:
            central = (((members - members.mean(axis=1)[:, None]) * points.step[:, None]) ** 2).sum(axis=0).argmin()
            islands.append(Island(int(sizes[group]), points.world(members[:, central])))
    return Islands(len(groups), int(sizes[groups].sum()), tuple(islands))


def island_cells(points: Points, crop: CropShape, max_share: float) -> Cells:
    """The cells that hold the islands' points, and no others."""
    cells, labels, _, groups = _grouped(points, crop, max_share, None)
    chosen = np.isin(labels, groups)
    return Cells(cells.grid, cells.keys[chosen], cells.counts[chosen])


def _grouped(
    points: Points, crop: CropShape, max_share: float, fine: Cells | None
) -> tuple[Cells, np.ndarray, np.ndarray, np.ndarray]:
    """The cells, the group of each, the points in each group, and the groups that are islands, largest first."""
    axes = 2 if crop.flat else 3
    side = crop.radius / (2 * math.sqrt(axes))  # any two points of touching cells are then within the radius
    if fine and fine.grid.metres.max() <= side:
        cells = fine.columns() if crop.flat else fine.stacked(int(side / fine.grid.metres[2]))
    else:
        cells = Cells.of(points, (side, side, math.inf if crop.flat else side))
    labels = _join_touching(cells)
    if labels.any():
        labels = _join_within(cells, labels, crop.radius, axes)
    sizes = np.bincount(labels, cells.counts).astype(np.int64)
    groups = np.argsort(-sizes, kind="stable")[1:]
    return cells, labels, sizes, groups[(sizes[groups] > 0) & (sizes[groups] <= max_share * points.count)]


def _join_touching(cells: Cells) -> np.ndarray:
    # One spare cell along each axis keeps a step from wrapping round into the next row.
    _, ny, nz = cells.grid.shape
    strides = np.array([(ny + 1) * (nz + 1), nz + 1, 1])
    keys, labels = strides @ cells.index, np.arange(len(cells.keys))
    steps = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)]) @ strides
    at_once = max(1, _PAIRS_AT_ONCE // len(keys))
    for start in range(0, len(steps), at_once):
        wanted = steps[start : start + at_once, None] + keys
        found = np.searchsorted(keys, wanted)
        touching = keys.take(found, mode="clip") == wanted
        labels = _join(labels, np.nonzero(touching)[1], found[touching])
    return labels


def _join(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Union-find: merge the groups of each pair of cells. A group's label is its lowest cell.

    scipy's `connected_components` does this too, but importing it takes longer than scanning most tiles.
    """
    labels = labels.astype(np.int32)
    while True:
        first, second = labels[first], labels[second]
        apart = first != second
        if not apart.any():
            return labels
        first, second = first[apart], second[apart]
        np.minimum.at(labels, np.maximum(first, second), np.minimum(first, second))
        while ((roots := labels[labels]) != labels).any():
            labels = roots


def _join_within(cells: Cells, labels: np.ndarray, radius: float, axes: int) -> np.ndarray:
    metres, every = cells.grid.metres[:axes], np.arange(len(labels))
    centres, diagonal = cells.index[:axes].T * metres, float(np.linalg.norm(metres))
    labels = _join_near(labels, centres, every, radius - diagonal)
    doubtful = np.zeros(len(labels), bool)
    for near, _ in _pairs_between_groups(centres, labels, radius + diagonal, both_ways=True):
        doubtful[near] = True
    if not doubtful.any():
        return labels
    points = cells.grid.points
    xyz, cell = _points_in(cells, doubtful)
    return _join_near(labels, (xyz[:axes].T - points.low[:axes]) * points.step[:axes], cell, radius)


def _join_near(labels: np.ndarray, places: np.ndarray, cell: np.ndarray, reach: float) -> np.ndarray:
    """Merge groups until no two have places within `reach`. `cell` is the cell of each place."""
    while reach > 0 and (pairs := list(_pairs_between_groups(places, labels[cell], reach))):
        first, second = np.concatenate(pairs, axis=1)
        labels = _join(labels, cell[first], cell[second])
    return labels


def _pairs_between_groups(
    places: np.ndarray, groups: np.ndarray, reach: float, *, both_ways: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of places within `reach` that are in different groups: at least one, if there are any.

    Any two groups differ in some bit of their rank, so one search for each bit covers every pair of groups.
    """
    from scipy.spatial import cKDTree

    sizes = np.bincount(groups)
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))[groups]
    for bit in range(int(ranks.max()).bit_length()):
        marked = (ranks >> bit & 1).astype(bool)
        few, many = sorted((np.flatnonzero(marked), np.flatnonzero(~marked)), key=len)
        for targets, sources in ((few, many), (many, few))[: 1 + both_ways]:
            tree = cKDTree(places[targets], balanced_tree=False)
            distances, nearest = tree.query(places[sources], distance_upper_bound=np.nextafter(reach, math.inf))
            if (found := np.isfinite(distances)).any():
                yield sources[found], targets[nearest[found]]


def _points_in(cells: Cells, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points of the chosen cells, and the cell of each."""
    grid, numbers = cells.grid, np.flatnonzero(chosen)
    keys, corners = cells.keys[numbers], cells.index[:, numbers].T * grid.size + grid.points.low
    low, high = corners.min(axis=0), corners.max(axis=0) + grid.size
    stride = math.ceil(cells.counts[numbers].sum() / MAX_DOUBTFUL_POINTS)
    found, owners = [], []
    for block in grid.points.blocks:
        if (block.high >= low).all() and (block.low <= high).all():
            xyz = block.load()
            theirs = grid.keys(xyz)
            inside = np.flatnonzero(np.isin(theirs, keys.astype(theirs.dtype)))[::stride]
            found.append(xyz[:, inside])
            owners.append(numbers[np.searchsorted(keys, theirs[inside])])
    return np.concatenate(found, axis=1), np.concatenate(owners)
