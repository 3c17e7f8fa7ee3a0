"""Run batches through the replay's own engine, with crop centres that were chosen for them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lidaraudit.chain.batches import Batches, Centres, Trials
from lidaraudit.chain.centres import CentreDraw
from lidaraudit.chain.crops import Crop
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.ragged import find, pick
from lidaraudit.chain.weights import Weights
from lidaraudit.replay.engine import Engine, Failed


@dataclass(frozen=True)
class Chosen:
    """The centres of some batches, for their chain's first crop. No earlier step may drop a node."""

    slots: np.ndarray
    """For each turn, the cloud of the batch that gives it. One row serves all the batches, or each has its own."""
    nodes: np.ndarray
    """By batch and turn, counted within the cloud."""

    @property
    def slots_by_batch(self) -> np.ndarray:
        return np.broadcast_to(self.slots, self.nodes.shape)

    def __getitem__(self, batches: np.ndarray) -> "Chosen":
        return Chosen(self.slots_by_batch[batches], self.nodes[batches])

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


def new_trials(random: np.random.Generator, clouds: np.ndarray) -> Trials:
    return Trials(torch.tensor(clouds), torch.from_numpy(np.sort(random.integers(2**63, size=len(clouds)))))


def centred(engine: Engine, trials: Trials, chosen: Chosen) -> Chain:
    """The engine's chain, for those trials alone."""
    chain, device = engine.chain, engine.skeletons.device
    at, crop = next((at, action) for at, action in chain.actions() if isinstance(action, Crop))
    tables = trials.streams.to(device), *chosen.tensors(device)
    draw = _GivenDraw(crop.draw.level, chosen.nodes.shape[1], Weights(), crop.draw.per_cloud, *tables)
    step = replace(chain.steps[at], actions=(replace(crop, draw=draw),))
    return replace(chain, steps=(*chain.steps[:at], step, *chain.steps[at + 1 :]))


def run_batches(engine: Engine, random: np.random.Generator, clouds: np.ndarray, chosen: Chosen | None) -> list[Failed]:
    trials = new_trials(random, clouds)
    return failures_of(centred(engine, trials, chosen), engine, trials) if chosen else engine.failures(trials)


def failures_of(chain: Chain, engine: Engine, trials: Trials) -> list[Failed]:
    """With `chain` in place of the engine's own."""
    return Engine(chain, engine.skeletons, engine.budget).failures(trials)
