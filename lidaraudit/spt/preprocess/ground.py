"""`GroundElevation`: each voxel's height above a ground that is fitted to the lowest ones."""

import math

import numpy as np
from scipy.linalg import lstsq
from scipy.spatial import cKDTree

from lidaraudit.spt.preprocess.failure import PreprocessingError
from lidaraudit.spt.preprocess.recipe import GroundSettings
from lidaraudit.spt.preprocess.voxels import nearest

_STEP = "GroundElevation"
_NO_SAMPLE = "Found array with 0 sample(s) (shape=(0, 2)) while a minimum of 1 is required by RANSACRegressor."
# SPT leaves these at the defaults of scikit-learn's RANSACRegressor.
_SAMPLE, _TRIALS, _CONFIDENCE = 3, 100, 0.99
_PERMUTE_BELOW = 300  # candidates, under which it draws a sample by shuffling them all

Plane = tuple[np.ndarray, np.floating]
"""The slopes along X and Y, and the height at the origin."""


def elevation(pos: np.ndarray, verticality: np.ndarray | None, ground: GroundSettings) -> np.ndarray:
    kept = low_voxels(pos, ground.threshold, ground.grid)
    if ground.verticality and verticality is not None:
        kept &= verticality[:, 0] < np.float32(ground.verticality)
    low = pos[kept]
    if ground.model == "knn":
        heights = pos[:, 2] - _interpolated(low, pos[:, :2], ground)
    else:
        slopes, height = _ransac(np.ascontiguousarray(low[:, :2]), low[:, 2].copy(), ground)
        heights = pos[:, 2] - (pos[:, :2] @ slopes + height)
    return heights[:, None] / np.float32(ground.scale)


def low_voxels(pos: np.ndarray, threshold: float, grid: float | None) -> np.ndarray:
    """Which voxels are candidates for the ground by their height."""
    z = pos[:, 2]
    kept = z - z.min() < np.float32(threshold)
    if grid:
        low = np.flatnonzero(kept)  # a cell's lowest voxel is among these, or the cell has no candidate
        x, y = np.trunc(pos[low, :2] / np.float32(grid)).astype(np.int64).T
        cells, cell = np.unique((x << 32) + y, return_inverse=True)
        bottom = np.full(len(cells), np.inf, np.float32)
        np.minimum.at(bottom, cell, z[low])
        lowest = z[low] == bottom[cell]
        kept = np.zeros(len(z), bool)
        kept[low[lowest][np.unique(cell[lowest], return_index=True)[1]]] = True
    return kept


def _ransac(xy: np.ndarray, z: np.ndarray, ground: GroundSettings) -> Plane:
    """The plane that scikit-learn finds. Its threshold of a millimetre makes the choice depend on the exact draws."""
    count = len(z)
    if count < _SAMPLE:
        raises = f"`min_samples` may not be larger than number of samples: n_samples = {count}."
        raise PreprocessingError(_STEP, f"ValueError: {raises if count else _NO_SAMPLE}", "few-ground-points", 0, count)
    random = np.random.RandomState(ground.random_state)
    best, most, best_score = None, 1, -math.inf
    trial, trials = 0, float(_TRIALS)
    while trial < trials:
        trial += 1
        sample = _draw(random, count)
        slopes, height = _fit(xy[sample], z[sample])
        errors = np.abs(z - (xy @ slopes + height))
        inliers = np.flatnonzero(errors <= np.float32(ground.residual_threshold))
        if len(inliers) < most:
            continue
        score = _r_squared(z[inliers], errors[inliers])
        if len(inliers) == most and score < best_score:
            continue
        best, most, best_score = inliers, len(inliers), score
        miss = max(1 - (most / count) ** _SAMPLE, math.ulp(1.0))
        if miss < 1:
            trials = min(trials, math.ceil(math.log(1 - _CONFIDENCE) / math.log(miss)))
    if best is None:
        raises = "ValueError: RANSAC could not find a valid consensus set."
        raise PreprocessingError(_STEP, raises, "no-ground-plane", 0, count)
    return _fit(xy[best], z[best])


def _draw(random: np.random.RandomState, count: int) -> np.ndarray:
    if count < _PERMUTE_BELOW:
        return random.permutation(count)[:_SAMPLE] if count > _SAMPLE else np.arange(count)
    drawn: dict[int, None] = {}
    while len(drawn) < _SAMPLE:
        drawn[random.randint(count)] = None
    return np.array(list(drawn))


def _fit(xy: np.ndarray, z: np.ndarray) -> Plane:
    centre, level = xy.mean(axis=0), z.mean()
    cutoff = max(xy.shape) * np.finfo(np.float32).eps
    slopes = lstsq(xy - centre, z - level, cond=cutoff, check_finite=False)[0]
    return slopes, level - centre @ slopes


def _r_squared(z: np.ndarray, errors: np.ndarray) -> float:
    if len(z) < 2:
        return math.nan
    residual, spread = np.square(errors).sum(), np.square(z - z.mean()).sum()
    return float(np.float32(1) - residual / spread) if spread else float(not residual)


def _interpolated(low: np.ndarray, xy: np.ndarray, ground: GroundSettings) -> np.ndarray:
    """The ground's height as the weighted mean of the nearest candidates."""
    if not len(low):
        raises = "IndexError: max(): Expected reduction dim 0 to have non-zero size."
        raise PreprocessingError(_STEP, raises, "few-ground-points", 0, 0)
    tree = cKDTree(low[:, :2])
    found, squares = nearest(tree, xy, ground.k, ground.r_max)
    far = found[:, 0] < 0
    found[far], squares[far] = nearest(tree, xy[far], ground.k, math.inf)
    weights = np.where(found < 0, np.float32(0), 1 / (squares + np.float32(1e-3)))
    return (low[found, 2] * (weights / weights.sum(axis=1, keepdims=True))).sum(axis=1)
