"""Cut a tile as SPT's `xy_tiling` and `pc_tiling` do."""

import numpy as np

from lidaraudit.checks.geometry.cells import Cells
from lidaraudit.checks.geometry.points import Points
from lidaraudit.spt.config.training import Tiling


def cut(points: Points, tiling: Tiling) -> list[Points]:
    """The sub-tiles in SPT's order, empty ones included."""
    if tiling.xy:
        return _grid(points, *tiling.xy)
    parts = [points]
    for _ in range(tiling.pc or 0):
        parts = [half for part in parts for half in _halves(part)]
    return parts


def _grid(points: Points, nx: int, ny: int) -> list[Points]:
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


def _halves(points: Points) -> list[Points]:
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
