"""The likelihood ratio of centres that SPT draws by weight, against the same centres drawn evenly."""

import numpy as np
import torch
from torch import Tensor

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.ragged import Workspace, arange, bounds, pick, run_sums
from lidaraudit.chain.shortcut import Outline
from lidaraudit.chain.weights import Weights
from lidaraudit.replay.engine import Engine
from lidaraudit.risk.given import Chosen, places

WEIGHT_UNIT = 1 << 30


def extra_units(weight: Tensor) -> Tensor:
    """What each weight has above 1, in units of `1 / WEIGHT_UNIT`. Integers, so that no order of addition shows."""
    return ((weight - 1) * WEIGHT_UNIT).long()


def weighted_ratios(engine: Engine, outline: Outline, clouds: np.ndarray, chosen: Chosen) -> tuple[np.ndarray, int]:
    """The ratio for each batch, and the nodes that had to be weighed."""
    assert outline.crop is not None
    draw = outline.crop.draw
    tables = _weigh(engine, outline, draw.weights, draw.level, clouds, chosen)
    centre_extra, cloud_extra, cloud_size = (np.concatenate(each) for each in zip(*tables, strict=True))
    slots, weight = chosen.slots_by_batch, 1 + centre_extra / WEIGHT_UNIT
    # By batch and pool: the nodes that are still to be drawn from, and their weight.
    nodes, total = cloud_size.copy(), cloud_size + cloud_extra / WEIGHT_UNIT
    if not draw.per_cloud:
        slots, nodes, total = 0 * slots, nodes.sum(1, keepdims=True), total.sum(1, keepdims=True)
    ratios = np.ones(len(clouds))
    for turn in range(slots.shape[1]):
        pool = np.arange(len(clouds)), slots[:, turn]
        ratios *= weight[:, turn] / total[pool] * nodes[pool]
        nodes[pool] -= 1
        total[pool] -= weight[:, turn]
    return ratios, int(cloud_size.sum())


def _weigh(
    engine: Engine, outline: Outline, weights: Weights, level: int, clouds: np.ndarray, chosen: Chosen
) -> list[list[np.ndarray]]:
    """For each piece of the batches: the extra weight of each centre and of each cloud, and each cloud's nodes."""
    slots, nodes = chosen.tensors(engine.skeletons.device)

    def weighed(piece: Trials, workspace: Workspace) -> list[np.ndarray]:
        batches = outline.up_to_crop(engine.start(piece, workspace)).with_rows()
        extra, starts = extra_units(weights.of(batches, level)), bounds(batches.rows[level].part, piece.clouds.numel())
        centres = places(batches, level, pick(slots, piece.streams), pick(nodes, piece.streams))
        columns = pick(extra, centres), run_sums(extra, starts), starts.diff()
        return [each.view(len(piece), -1).cpu().numpy() for each in columns]

    numbered = Trials(torch.tensor(clouds).to(slots.device), arange(len(clouds), slots))
    return [tables for _, tables in engine.pacer().map(weighed, numbered)]
