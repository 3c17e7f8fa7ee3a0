"""Prove that some number of crops cannot cover a cloud, wherever their centres are.

An anchor is a node of the `link_level`, which a covering crop must keep. When no crop can reach two of some anchors,
it takes a crop for each to cover the cloud.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from lidaraudit.chain.batches import Batches, Rows, Trials
from lidaraudit.chain.crops import RadiusCrop, ShapedCrop, Walk
from lidaraudit.chain.ragged import Workspace, arange, bounds, pick
from lidaraudit.replay.engine import Engine
from lidaraudit.risk.nodes import positions_of
from lidaraudit.risk.patches import MARGIN, enclosing, link_level

_SPARE_ANCHORS = 4  # some turn out to be too large or too near another
_MOST_ANCHORS = 64


def coverable(engine: Engine, crop: ShapedCrop, crops: int) -> np.ndarray:
    """For each cloud, False when that many crops surely leave out one of its anchors."""
    skeletons = engine.skeletons
    doubtful = np.ones(len(skeletons.summaries), bool)
    if crops == 1 and isinstance(crop, RadiusCrop) and crop.draw.level == 1:  # the summaries often tell
        core = np.array([summary.core for summary in skeletons.summaries])
        doubtful = (core[:, 2:] - core[:, :2] <= 2 * crop.radius * (1 + MARGIN)).all(1)
    for cloud in np.flatnonzero(doubtful).tolist() if crops < _MOST_ANCHORS else ():
        doubtful[cloud] = _anchors_apart(engine, crop, cloud, crops + 1 + _SPARE_ANCHORS) <= crops
    return doubtful


def _anchors_apart(engine: Engine, crop: ShapedCrop, cloud: int, tried: int) -> int:
    """How many anchors were found of which no crop reaches two."""
    skeletons, level = engine.skeletons, link_level(crop.draw.level, engine.skeletons.top)
    spread = torch.tensor(_farthest_points(positions_of(skeletons, level, cloud)[:, :2], tried)).to(skeletons.device)
    batches = engine.start(Trials(spread.new_full((1, 1), cloud), spread.new_zeros(1)), Workspace())
    anchors = spread + skeletons.levels[level].start[cloud]
    near = _near(crop, batches, batches.family(level, arange(tried, anchors), anchors)[crop.draw.level], tried)
    apart: list[int] = []
    for anchor in range(tried):
        if not near[anchor, apart].any():
            apart.append(anchor)
    return len(apart)


def _farthest_points(xy: np.ndarray, count: int) -> list[int]:
    """Each as far as can be from those before it. They repeat when there are too few."""
    x, y = np.ascontiguousarray(xy.T, np.float64)
    chosen, squared = [int(((x - x.mean()) ** 2 + (y - y.mean()) ** 2).argmax())], np.full(len(x), np.inf)
    while len(chosen) < count:
        squared = np.minimum(squared, (x - x[chosen[-1]]) ** 2 + (y - y[chosen[-1]]) ** 2)
        chosen.append(int(squared.argmax()))
    return chosen


def _near(crop: ShapedCrop, batches: Batches, rows: Rows, anchors: int) -> np.ndarray:
    """For each pair of anchors, whether one crop may reach both. `rows` are their descendants at the crop's level."""
    if isinstance(crop, RadiusCrop):
        starts = bounds(rows.part, anchors)
        ball = enclosing(batches, crop.draw.level, pick(rows.node, starts[:-1]).long(), starts.diff(), 2)
        middle, spread = (_array(each.double()) for each in ball)
        distance = np.linalg.norm(middle[:, None, :2] - middle[:, :2], axis=2)
        return distance <= (2 * crop.radius + spread[:, None] + spread) * (1 + MARGIN)
    anchor, centre = map(
        _array, Walk.over_whole_clouds(batches, crop.draw.level, rows.part, rows.node).after(crop.hops)
    )
    reaching = csr_array((np.ones(len(anchor)), (anchor, centre - centre.min())))
    return (reaching @ reaching.T).toarray() > 0


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
