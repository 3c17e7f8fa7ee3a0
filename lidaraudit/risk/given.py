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
    """For each turn, the cloud of the batch that gives it."""
    nodes: np.ndarray
    """By batch and turn, counted within the cloud."""


@dataclass(frozen=True)
class _GivenDraw(CentreDraw):
    streams: Tensor
    """Sorted. The engine runs batches in any grouping, and each one's stream says which it is."""
    slots: Tensor
    nodes: Tensor

    def __call__(self, batches: Batches) -> tuple[Batches, Centres]:
        counts, part = batches.part_counts(self.level), batches.part_bounds[:-1, None] + self.slots
        place = (counts.cumsum(0) - counts)[part] + pick(self.nodes, find(self.streams, batches.streams)[1])
        return batches, self.at(batches, place.view(-1))


def new_trials(random: np.random.Generator, clouds: np.ndarray) -> Trials:
    return Trials(torch.tensor(clouds), torch.from_numpy(np.sort(random.integers(2**63, size=len(clouds)))))


def centred(engine: Engine, trials: Trials, chosen: Chosen) -> Chain:
    """The engine's chain, for those trials alone."""
    chain, device = engine.chain, engine.skeletons.device
    at, crop = next((at, action) for at, action in chain.actions() if isinstance(action, Crop))
    tables = (each.to(device) for each in (trials.streams, torch.tensor(chosen.slots), torch.tensor(chosen.nodes)))
    draw = _GivenDraw(crop.draw.level, len(chosen.slots), Weights(), crop.draw.per_cloud, *tables)
    step = replace(chain.steps[at], actions=(replace(crop, draw=draw),))
    return replace(chain, steps=(*chain.steps[:at], step, *chain.steps[at + 1 :]))


def run_batches(engine: Engine, random: np.random.Generator, clouds: np.ndarray, chosen: Chosen | None) -> list[Failed]:
    trials = new_trials(random, clouds)
    return failures_of(centred(engine, trials, chosen), engine, trials) if chosen else engine.failures(trials)


def failures_of(chain: Chain, engine: Engine, trials: Trials) -> list[Failed]:
    """With `chain` in place of the engine's own."""
    return Engine(chain, engine.skeletons, engine.budget).failures(trials)
