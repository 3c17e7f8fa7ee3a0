"""Predict what SPT's preprocessing would meet in a tile: its sub-tiles, its ground and its repeated points."""

import math

import numpy as np

from lidaraudit.checks.facts import FEWEST_POINTS, FailedFit
from lidaraudit.checks.measure.points import Cells, Points, run_starts
from lidaraudit.results.replay import Point
from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.transforms.preprocessing import GroundFilter

MAX_LOW_POINTS = 2_000_000  # the lowest this many decide a close call
_PATCH = 3  # columns a side: wider than most roofs, so that a patch's lowest point is on the ground

_SAMPLED = 40_000  # positions in the sample that estimates the duplicates: it is then right to about 0.5%
_MARGIN = 0.05  # an estimated share that is this near the limit is counted exactly
_HASHES_AT_ONCE = 24_000_000
_ODD_32 = np.array([[0x9E3779B1], [0x85EBCA77], [0xC2B2AE3D]], np.uint32)
_ODD_64 = np.uint64(0x9E3779B97F4A7C15)


def cut_subtiles(points: Points, tiling: Tiling) -> list[Points]:
    """The sub-tiles of `xy_tiling` or `pc_tiling` in SPT's order, empty ones included."""
    if tiling.xy:
        return _cut_grid(points, *tiling.xy)
    parts = [points]
    for _ in range(tiling.pc or 0):
        parts = [half for part in parts for half in _cut_halves(part)]
    return parts


def failed_ground_fit(points: Points, ground: GroundFilter, voxel: float, origin: np.ndarray) -> FailedFit | None:
    """The ground fit, if it has too few candidates. SPT's readers put the tile's first point, `origin`, at zero."""
    if _plainly_enough(points, ground, voxel):
        return None
    from lidaraudit.spt.preprocess.ground import low_voxels  # few tiles get this far, and scipy is slow to load
    from lidaraudit.spt.preprocess.voxels import means, voxel_index

    xyz = _lowest_points(points, ground.threshold + 2 * voxel)
    pos = ((xyz.T - origin) * points.step).astype(np.float32)
    if voxel > 0:
        pos = means(pos, *voxel_index(pos, voxel))
    candidates = int(low_voxels(pos, ground.threshold, ground.grid).sum())
    return FailedFit(candidates, points.world(xyz[:, xyz[2].argmin()])) if candidates < FEWEST_POINTS else None


def relief(cells: Cells) -> tuple[float, Point]:
    """How many metres the terrain rises and falls about its best plane, and a place that is far from that plane."""
    points = cells.grid.points
    bottoms = cells.keys[run_starts(cells.keys // cells.grid.shape[2])]
    index = _patch_minima(np.stack(np.unravel_index(bottoms, cells.grid.shape), axis=1), cells.grid.shape)
    if not len(index):
        return 0.0, points.world(points.low)
    heights = _above_plane(index) * cells.grid.metres[2]
    order = np.argsort(heights)
    # The extremes are left out: they are noise below the ground, or a hall that covers a whole patch.
    low, high = order[len(order) // 20], order[-1 - len(order) // 20]
    spot = index[high if heights[high] >= -heights[low] else low]
    return float(heights[high] - heights[low]), points.world((spot + 0.5) * cells.grid.size + points.low)


def count_duplicates(points: Points, share: float) -> int | None:
    """How many points repeat another's position. None when a sample shows that it is well under `share` of them."""
    fraction = _SAMPLED / points.count
    if fraction < 0.5 and _distinct_below(points, fraction) / fraction > (1 - share + _MARGIN) * points.count:
        return None
    rounds = math.ceil(points.count / _HASHES_AT_ONCE)
    return points.count - sum(_distinct_in_round(points, turn, rounds) for turn in range(rounds))


def _cut_grid(points: Points, nx: int, ny: int) -> list[Points]:
    width, depth, _ = (points.high - points.low).tolist()
    kind = np.uint32 if max(width * nx, depth * ny) < 2**32 else np.uint64

    def label(xyz: np.ndarray) -> np.ndarray:
        x, y = points.relative(xyz[:2]).astype(kind, copy=False)
        # SPT gives a point at the largest X or Y a cell beyond the last.
        outside = (x == width) | (y == depth)
        for row, parts, span in ((x, nx, width), (y, ny, depth)):
            row *= kind(parts)
            row //= kind(max(span, 1))
        x *= kind(ny)
        x += y
        x[outside] = nx * ny
        return x

    return points.split(label, nx * ny)


def _cut_halves(points: Points) -> list[Points]:
    if not points.count:
        return [points, points]
    along_x, along_y = (_main_direction(points) * points.step[:2]).astype(np.float32)

    def projection(xyz: np.ndarray) -> np.ndarray:
        x, y = points.relative(xyz[:2]).astype(np.float32)
        return x * along_x + y * along_y

    values, filled = np.empty(points.count, np.float32), 0
    for xyz in points:
        values[filled : filled + xyz.shape[1]] = projection(xyz)
        filled += xyz.shape[1]
    middle = (points.count - 1) // 2  # torch takes the lower of two middle values
    values.partition(middle)
    median = values[middle]
    return points.split(lambda xyz: projection(xyz) >= median, 2)


def _main_direction(points: Points) -> np.ndarray:
    """The main axis of the occupied cells of a grid 100 wide, so that dense spots do not pull it."""
    side = ((points.high - points.low) * points.step)[:2].max() / 100
    cells = Cells.of(points, (side, side, np.inf))
    centres = cells.index[:2] * cells.grid.metres[:2, None]
    centres -= centres.mean(axis=1, keepdims=True)
    direction = np.linalg.eigh(centres @ centres.T)[1][:, -1]
    return -direction if direction[0] < 0 else direction


def _top_of_layer(points: Points, metres: float) -> int:
    """The greatest Z that is less than `metres` above the lowest point."""
    return int(min(points.high[2], points.low[2] + math.ceil(min(metres / points.step[2], 2.0**33)) - 1))


def _plainly_enough(points: Points, ground: GroundFilter, voxel: float) -> bool:
    """Whether three points are so low and so far apart that no grid can merge or drop them."""
    if ground.threshold <= voxel:
        return False
    top = _top_of_layer(points, ground.threshold - voxel)
    apart = (2 * (ground.grid or 0) + 2 * voxel) / points.step[:2, None]  # the cells round zero are twice as wide
    examples: list[np.ndarray] = []
    for block in points.blocks:
        if block.low[2] > top:
            continue
        xyz = block.load()
        low = np.flatnonzero(xyz[2] <= top)
        xy, used = xyz[:2, low[:: len(low) // 256 + 1]].astype(np.int64), 0
        while xy.size:
            if used == len(examples):
                examples.append(xy[:, [xy[0].argmin()]])
                if len(examples) == FEWEST_POINTS:
                    return True
            xy, used = xy[:, (np.abs(xy - examples[used]) > apart).any(axis=0)], used + 1
    return False


def _lowest_points(points: Points, metres: float) -> np.ndarray:
    top, found, count = max(_top_of_layer(points, metres), int(points.low[2])), [], 0
    for block in points.blocks:
        if block.low[2] <= top:
            xyz = block.load()
            found.append(xyz[:, xyz[2] <= top])
            count += found[-1].shape[1]
        if count > 1.5 * MAX_LOW_POINTS:
            xyz = np.concatenate(found, axis=1)
            found, count = [xyz[:, np.argpartition(xyz[2], MAX_LOW_POINTS)[:MAX_LOW_POINTS]]], MAX_LOW_POINTS
    return np.concatenate(found, axis=1)


def _patch_minima(bottoms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Of the columns' bottom cells, the lowest of each patch. Patches overlap, and have points in every column.

    So a roof at the tile's rim, or a flock beyond it, never has a patch to itself.
    """
    side = _PATCH if max(shape[:2]) > 3 * _PATCH else _PATCH - 1  # a small tile has room for too few wide ones
    row = shape[1] + side  # spare columns keep a patch from wrapping round into the next row
    keys, heights = bottoms[:, 0] * row + bottoms[:, 1], _above_plane(bottoms)
    corners, lowest = keys, np.arange(len(keys))
    for x, y in np.ndindex(min(side, shape[0]), min(side, shape[1])):
        wanted = corners + x * row + y
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        filled = keys[found] == wanted
        corners, lowest = corners[filled], np.where(heights[found] < heights[lowest], found, lowest)[filled]
    return bottoms[np.flatnonzero(np.bincount(lowest))]


def _above_plane(places: np.ndarray) -> np.ndarray:
    """Heights above a plane that is fitted twice, the second time without the tenth that fits worst."""
    design = np.column_stack([places[:, :2] - places[:, :2].mean(axis=0), np.ones(len(places))])
    heights = places[:, 2]
    first = heights - design @ np.linalg.lstsq(design, heights, rcond=None)[0]
    kept = np.argsort(np.abs(first))[: len(first) - len(first) // 10]
    return heights - design @ np.linalg.lstsq(design[kept], heights[kept], rcond=None)[0]


def _distinct_below(points: Points, fraction: float) -> int:
    """The distinct positions whose hash is in the lowest `fraction`. Copies share a hash, so none is missed."""
    limit, kept = np.uint32(fraction * 2**32), []
    for xyz in points:
        hashes, y, z = xyz.view(np.uint32) * _ODD_32
        hashes += y
        hashes += z
        kept.append(hashes[hashes < limit])
    return _distinct(np.concatenate(kept))


def _distinct_in_round(points: Points, turn: int, rounds: int) -> int:
    # Only the pages that get filled take memory.
    kept, filled = np.empty(points.count, np.uint64), 0
    for xyz in points:
        x, y, z = xyz.view(np.uint32).astype(np.uint64)
        hashes = (x << np.uint64(32) | y) * _ODD_64
        hashes = ((hashes ^ hashes >> np.uint64(32)) + z) * _ODD_64
        if rounds > 1:
            hashes = np.sort(hashes[(hashes >> np.uint64(40)) % np.uint64(rounds) == turn])
            hashes = np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])
        kept[filled : filled + len(hashes)] = hashes
        filled += len(hashes)
    return _distinct(kept[:filled])


def _distinct(values: np.ndarray) -> int:
    values.sort()
    return int(np.count_nonzero(values[1:] != values[:-1])) + bool(len(values))
