"""Run batches through the replay's own engine, with crop centres that were chosen for them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lidaraudit.skeleton.batches import Batches, BatchSpecs, Centres
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.engine import Engine, FailedSpec
from lidaraudit.skeleton.ragged import Workspace, arange, bounds, find, pick, run_sums
from lidaraudit.skeleton.sampling import CentreDraw, Weights
from lidaraudit.skeleton.shortcut import ChainShape

WEIGHT_UNIT = 1 << 30


@dataclass(frozen=True)
class FixedCentres:
    """The centres of some batches, for their chain's first crop. No earlier step may drop a node."""

    slots: np.ndarray
    """For each turn, the cloud of the batch that gives it. One row serves all the batches, or each has its own."""
    nodes: np.ndarray
    """By batch and turn, counted within the cloud."""

    @property
    def slots_by_batch(self) -> np.ndarray:
        return np.broadcast_to(self.slots, self.nodes.shape)

    def __getitem__(self, batches: np.ndarray) -> "FixedCentres":
        return FixedCentres(self.slots_by_batch[batches], self.nodes[batches])

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The slots and the nodes, by batch and turn."""
        return torch.tensor(self.slots_by_batch).to(device), torch.tensor(self.nodes).to(device)


@dataclass(frozen=True)
class _GivenDraw(CentreDraw):
    streams: Tensor
    """Sorted. The engine runs batches in any grouping, and each one's stream says which it is."""
    slots: Tensor
    nodes: Tensor

    def __call__(self, batches: Batches) -> tuple[Batches, Centres]:
        rows = find(self.streams, batches.streams)[1]
        return batches, self.at(batches, places(batches, self.level, pick(self.slots, rows), pick(self.nodes, rows)))


def places(batches: Batches, level: int, slots: Tensor, nodes: Tensor) -> Tensor:
    """Each chosen centre's place among the nodes of all the batches, whose clouds are still whole."""
    counts = batches.part_counts(level)
    return ((counts.cumsum(0) - counts)[batches.part_bounds[:-1, None] + slots] + nodes).view(-1)


def new_trials(random: np.random.Generator, clouds: np.ndarray) -> BatchSpecs:
    return BatchSpecs(torch.tensor(clouds), torch.from_numpy(np.sort(random.integers(2**63, size=len(clouds)))))


def centred(engine: Engine, trials: BatchSpecs, chosen: FixedCentres) -> Chain:
    """The engine's chain, for those trials alone."""
    chain, device = engine.chain, engine.skeletons.device
    at, crop = chain.crops()[0]
    tables = trials.streams.to(device), *chosen.tensors(device)
    draw = _GivenDraw(crop.draw.level, chosen.nodes.shape[1], Weights(), crop.draw.per_cloud, *tables)
    step = replace(chain.steps[at], actions=(replace(crop, draw=draw),))
    return replace(chain, steps=(*chain.steps[:at], step, *chain.steps[at + 1 :]))


def run_batches(
    engine: Engine, random: np.random.Generator, clouds: np.ndarray, chosen: FixedCentres | None
) -> list[FailedSpec]:
    trials = new_trials(random, clouds)
    return failures_of(centred(engine, trials, chosen), engine, trials) if chosen else engine.failures(trials)


def failures_of(chain: Chain, engine: Engine, trials: BatchSpecs) -> list[FailedSpec]:
    """With `chain` in place of the engine's own."""
    return Engine(chain, engine.skeletons, engine.budget).failures(trials)


def extra_units(weight: Tensor) -> Tensor:
    """What each weight has above 1, in units of `1 / WEIGHT_UNIT`. Integers, so that no order of addition shows."""
    return ((weight - 1) * WEIGHT_UNIT).long()


def weighted_ratios(
    engine: Engine, shape: ChainShape, clouds: np.ndarray, chosen: FixedCentres
) -> tuple[np.ndarray, int]:
    """The ratio for each batch, and the nodes that had to be weighed."""
    assert shape.crop is not None
    draw = shape.crop.draw
    tables = _weigh(engine, shape, draw.weights, draw.level, clouds, chosen)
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
    engine: Engine, shape: ChainShape, weights: Weights, level: int, clouds: np.ndarray, chosen: FixedCentres
) -> list[list[np.ndarray]]:
    """For each piece of the batches: the extra weight of each centre and of each cloud, and each cloud's nodes."""
    slots, nodes = chosen.tensors(engine.skeletons.device)

    def weighed(piece: BatchSpecs, workspace: Workspace) -> list[np.ndarray]:
        batches = shape.up_to_crop(engine.start(piece, workspace)).with_rows()
        extra, starts = extra_units(weights.of(batches, level)), bounds(batches.rows[level].part, piece.clouds.numel())
        centres = places(batches, level, pick(slots, piece.streams), pick(nodes, piece.streams))
        columns = pick(extra, centres), run_sums(extra, starts), starts.diff()
        return [each.view(len(piece), -1).cpu().numpy() for each in columns]

    numbered = BatchSpecs(torch.tensor(clouds).to(slots.device), arange(len(clouds), slots))
    return [tables for _, tables in engine.pacer().map(weighed, numbered)]
