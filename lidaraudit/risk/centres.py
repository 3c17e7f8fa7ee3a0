"""Maps a cloud's dangerous centres, whose crop fails when it is alone in a batch, by trying each centre."""

import numpy as np
import torch

from lidaraudit.formats.cloud import ranges
from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.results.risk import DangerousCentre
from lidaraudit.risk.cells import CentreCells
from lidaraudit.risk.trials import FixedCentres, TrialCosts, run_batches
from lidaraudit.skeleton.crops import Crop

_SCREENING, _MEASURING = 8, 48  # trials per centre
_HARMLESS = 0.01  # a cell with a lower crop bound is not tried
_OUTLINE_POINTS = 1500


def centre_level(prepared: PreparedSplit) -> int | None:
    """The level of the first crop's centres. None when the chain has no crop, or drops nodes before it."""
    for _, action in prepared.engine.chain.actions():
        if isinstance(action, Crop):
            return action.draw.level
        if not (action.only_edges or action.keeps_superpoints):
            break
    return None


def dangerous_centres(
    prepared: PreparedSplit, cloud: int, cells: CentreCells | None, work: float, copies: int = 1
) -> tuple[DangerousCentre, ...]:
    """A few trials screen each centre, and more then measure those that failed. The most dangerous come first.

    When `work` does not reach to every centre, those with the highest crop bounds are tried. Each batch holds `copies`
    of the cloud, and has one crop.
    """
    level, skeletons = centre_level(prepared), prepared.engine.skeletons
    if level is None:
        return ()
    random = np.random.default_rng((prepared.schedule.seed, cloud))
    trials = int(work / TrialCosts(prepared).of_one_crop(cloud) / 2)
    nodes = random.permutation(skeletons.summaries[cloud].nodes[level]) if cells is None else _suspects(cells, cloud)
    nodes = nodes[: trials // _SCREENING]
    nodes = nodes[_count_failures(prepared, random, [cloud] * copies, nodes, _SCREENING) > 0]
    repeats = int(np.clip(trials // max(len(nodes), 1), _SCREENING, _MEASURING))
    chances = _count_failures(prepared, random, [cloud] * copies, nodes, repeats) / repeats
    node = skeletons.nodes_of(level, cloud)[torch.tensor(nodes, device=skeletons.device)]
    world = skeletons.world(level, torch.full_like(node, cloud), node)
    found = zip(skeletons.levels[level]["stored"][node].tolist(), world.tolist(), chances.tolist(), strict=True)
    centres = (DangerousCentre(level, stored, (x, y, z), chance) for stored, (x, y, z), chance in found if chance)
    return tuple(sorted(centres, key=lambda centre: (-centre.chance, centre.node)))


def _suspects(cells: CentreCells, cloud: int) -> np.ndarray:
    """The cloud's centres that are worth trying, the highest crop bound first."""
    bounds = np.maximum(cells["crop_bound"], cells["covers"])
    mine = np.flatnonzero((cells["cloud"] == cloud) & (bounds >= _HARMLESS))
    mine = mine[np.lexsort((cells["count"][mine], -bounds[mine]))]
    return ranges(cells["first"][mine], cells["count"][mine])


def _count_failures(
    prepared: PreparedSplit, random: np.random.Generator, batch: list[int], nodes: np.ndarray, repeats: int
) -> np.ndarray:
    """For each node, how many of `repeats` trials fail with a crop on it."""
    centres = FixedCentres(np.zeros(1, np.int64), np.repeat(nodes, repeats)[:, None])
    failures = run_batches(prepared.engine, random, np.tile(batch, (len(centres.nodes), 1)), centres)
    return np.bincount(np.array([each.spec // repeats for each in failures], np.int64), minlength=len(nodes))


def cloud_outline(prepared: PreparedSplit, cloud: int) -> tuple[tuple[float, float], ...]:
    """The world XY of some of its superpoints, to draw the centres against."""
    skeletons = prepared.engine.skeletons
    xy = skeletons.positions_of(1, cloud)[:, :2] + np.array(skeletons.summaries[cloud].offset[:2])
    return tuple((x, y) for x, y in xy[:: -(-len(xy) // _OUTLINE_POINTS)].tolist())
