"""Measures what decides whether a sub-tile is worth partitioning: its voxels, its structure and its empty bands."""

import math

import numpy as np

from lidaraudit.checks.facts import WINDOW_VOXELS, Structure
from lidaraudit.checks.measure.points import Cells, run_starts
from lidaraudit.results.scan import Footprint

_SURFACES = 1.5  # layers of voxels over each place, where the points are dense enough to fill them
_TALL = 2.0  # metres within one column: more than a gentle slope, and less than a wall or a tree
_DIRECTIONS = 12  # in which an empty band is sought
_VERTICAL_BAND = 10.0  # metres


def measure_structure(cells: Cells, voxel: float) -> Structure:
    columns, (width, depth, height) = cells.columns(), cells.grid.metres
    voxels = columns.counts.astype(np.float64)
    if voxel:
        voxels = np.minimum(voxels, max(_SURFACES * width * depth / voxel / voxel, 1))
    starts = run_starts(cells.keys // cells.grid.shape[2])
    layers = cells.index[2]
    tall = (np.maximum.reduceat(layers, starts) - layers[starts]) * height > _TALL
    return Structure(
        voxels=round(voxels.sum()),
        tall_share=float(voxels[tall].sum() / voxels.sum()),
        detached=_detached(cells, columns),
        window=_window(columns, voxels, tall if tall.any() else ~tall),
    )


def _detached(cells: Cells, columns: Cells) -> float:
    """Cut-pursuit first splits the points by 2-means, and stops if that cuts no edge. It takes an empty band."""
    metres = cells.grid.metres
    xy, heights = columns.index[:2] * metres[:2, None], cells.index[2] * metres[2]
    spread = sum(_variance(axis, columns.counts) for axis in xy) + _variance(heights, cells.counts)
    touching = 1.01 * math.hypot(*metres[:2])  # the centres of two columns that touch are no farther apart
    across = [_variance_across_band(heights, cells.counts, _VERTICAL_BAND)]
    if len(columns.keys) < math.prod(columns.grid.shape):
        for angle in np.arange(_DIRECTIONS) * math.pi / _DIRECTIONS:
            along = xy[0] * math.cos(angle) + xy[1] * math.sin(angle)
            across.append(_variance_across_band(along, columns.counts, touching))
    return float(max(across) / spread) if spread else 0.0


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(np.square(values - np.average(values, weights=weights)), weights=weights))


def _variance_across_band(values: np.ndarray, weights: np.ndarray, least: float) -> float:
    """The greatest variance between the two sides of a gap in the values that is wider than `least`."""
    order = np.argsort(values)
    values, shares = values[order], weights[order] / weights.sum()
    gaps = np.flatnonzero(np.diff(values) > least)
    below, moment = np.cumsum(shares)[gaps], np.cumsum(shares * (values - values @ shares))[gaps]
    return float(np.max(moment * moment / (below * (1 - below)), initial=0))


def _window(columns: Cells, voxels: np.ndarray, wanted: np.ndarray) -> Footprint:
    """A square of about `WINDOW_VOXELS` round the most central of the wanted columns, cut off at the bounding box."""
    grid, points = columns.grid, columns.grid.points
    index = columns.index[:2].T
    candidates = index[wanted]
    centre = candidates[np.abs(candidates - np.median(candidates, axis=0)).sum(axis=1).argmin()]
    rings, ring = np.unique(np.abs(index - centre).max(axis=1), return_inverse=True)
    inside = np.cumsum(np.bincount(ring, voxels))
    last = min(int(np.searchsorted(inside, WINDOW_VOXELS)), len(rings) - 1)
    reach = (rings[last] + 0.5) * math.sqrt(WINDOW_VOXELS / inside[last])
    corners = (centre + 0.5 + np.array([[-reach], [reach]])) * grid.size[:2] + points.low[:2]
    world = corners.clip(points.low[:2], points.high[:2] + 1) * points.scale[:2] + points.offset[:2]
    x0, y0, x1, y1 = world.ravel().tolist()
    return x0, y0, x1, y1
