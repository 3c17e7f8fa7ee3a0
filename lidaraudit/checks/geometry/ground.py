"""What SPT's ground fit would find, and how far the terrain is from one plane."""

import math

import numpy as np

from lidaraudit.checks.context import GroundFilter
from lidaraudit.checks.facts import FEWEST_POINTS, GroundFit
from lidaraudit.checks.geometry.cells import Cells, run_starts
from lidaraudit.checks.geometry.points import Points

MAX_LOW_POINTS = 2_000_000  # the lowest this many decide a close call
_PATCH = 3  # columns a side: wider than most roofs, so that a patch's lowest point is on the ground


def failed_ground_fit(points: Points, ground: GroundFilter, voxel: float, origin: np.ndarray) -> GroundFit | None:
    """None when there are enough candidates. SPT's readers put the tile's first point, `origin`, at zero."""
    if _plainly_enough(points, ground, voxel):
        return None
    xyz = _lowest(points, ground.threshold + 2 * voxel)
    pos = (xyz.T - origin) * points.step
    if voxel > 0:
        member = _groups(np.rint(pos / voxel))
        pos = np.stack([np.bincount(member, axis) for axis in pos.T], axis=1) / np.bincount(member)[:, None]
    pos = pos[pos[:, 2] - pos[:, 2].min() < ground.threshold]
    candidates = int(_groups(np.trunc(pos[:, :2] / ground.grid)).max()) + 1 if ground.grid and len(pos) else len(pos)
    return GroundFit(candidates, points.world(xyz[:, xyz[2].argmin()])) if candidates < FEWEST_POINTS else None


def _groups(rows: np.ndarray) -> np.ndarray:
    """A number from 0 up for each distinct row."""
    order = np.lexsort(rows.T)
    groups = np.zeros(len(rows), np.int64)
    groups[order[1:]] = np.cumsum(np.diff(rows[order], axis=0).any(axis=1))
    return groups


def _below(points: Points, metres: float) -> int:
    """The greatest Z that is less than `metres` above the lowest point."""
    return int(min(points.high[2], points.low[2] + math.ceil(min(metres / points.step[2], 2.0**33)) - 1))


def _plainly_enough(points: Points, ground: GroundFilter, voxel: float) -> bool:
    """Whether three points are so low and so far apart that no grid can merge or drop them."""
    if ground.threshold <= voxel:
        return False
    top = _below(points, ground.threshold - voxel)
    apart = (2 * (ground.grid or 0) + 2 * voxel) / points.step[:2, None]  # the cells round zero are twice as wide
    witnesses: list[np.ndarray] = []
    for block in points.blocks:
        if block.low[2] > top:
            continue
        xyz = block.load()
        low = np.flatnonzero(xyz[2] <= top)
        xy, used = xyz[:2, low[:: len(low) // 256 + 1]].astype(np.int64), 0
        while xy.size:
            if used == len(witnesses):
                witnesses.append(xy[:, [xy[0].argmin()]])
                if len(witnesses) == FEWEST_POINTS:
                    return True
            xy, used = xy[:, (np.abs(xy - witnesses[used]) > apart).any(axis=0)], used + 1
    return False


def _lowest(points: Points, metres: float) -> np.ndarray:
    top, found, count = max(_below(points, metres), int(points.low[2])), [], 0
    for block in points.blocks:
        if block.low[2] <= top:
            xyz = block.load()
            found.append(xyz[:, xyz[2] <= top])
            count += found[-1].shape[1]
        if count > 1.5 * MAX_LOW_POINTS:
            xyz = np.concatenate(found, axis=1)
            found, count = [xyz[:, np.argpartition(xyz[2], MAX_LOW_POINTS)[:MAX_LOW_POINTS]]], MAX_LOW_POINTS
    return np.concatenate(found, axis=1)


def relief(cells: Cells) -> tuple[float, np.ndarray]:
    """Metres between the low and the high ground once the best plane is taken away, and the integers of a far spot."""
    bottoms = cells.keys[run_starts(cells.keys // cells.grid.shape[2])]
    index = _on_the_ground(np.stack(np.unravel_index(bottoms, cells.grid.shape), axis=1), cells.grid.shape)
    if not len(index):
        return 0.0, cells.grid.points.low
    heights = _off_plane(index) * cells.grid.metres[2]
    order = np.argsort(heights)
    # The extremes are left out: they are noise below the ground, or a hall that covers a whole patch.
    low, high = order[len(order) // 20], order[-1 - len(order) // 20]
    spot = index[high if heights[high] >= -heights[low] else low]
    return float(heights[high] - heights[low]), (spot + 0.5) * cells.grid.size + cells.grid.points.low


def _on_the_ground(bottoms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Of the columns' bottom cells, the lowest of each patch. Patches overlap, and have points in every column.

    So a roof at the tile's rim, or a flock beyond it, never has a patch to itself.
    """
    side = _PATCH if max(shape[:2]) > 3 * _PATCH else _PATCH - 1  # a small tile has room for too few wide ones
    row = shape[1] + side  # spare columns keep a patch from wrapping round into the next row
    keys, heights = bottoms[:, 0] * row + bottoms[:, 1], _off_plane(bottoms)
    corners, lowest = keys, np.arange(len(keys))
    for x, y in np.ndindex(min(side, shape[0]), min(side, shape[1])):
        wanted = corners + x * row + y
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        filled = keys[found] == wanted
        corners, lowest = corners[filled], np.where(heights[found] < heights[lowest], found, lowest)[filled]
    return bottoms[np.flatnonzero(np.bincount(lowest))]


def _off_plane(places: np.ndarray) -> np.ndarray:
    """Heights above a plane that is fitted twice, the second time without the tenth that fits worst."""
    design = np.column_stack([places[:, :2] - places[:, :2].mean(axis=0), np.ones(len(places))])
    heights = places[:, 2]
    first = heights - design @ np.linalg.lstsq(design, heights, rcond=None)[0]
    kept = np.argsort(np.abs(first))[: len(first) - len(first) // 10]
    return heights - design @ np.linalg.lstsq(design[kept], heights[kept], rcond=None)[0]
