"""Runs trials through the replay's own engine, with crop centres chosen in advance if wanted, and counts their work."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.skeleton.batches import Batches, BatchSpecs, Centres
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.engine import Engine, FailedSpec
from lidaraudit.skeleton.ragged import find, pick
from lidaraudit.skeleton.sampling import CentreDraw, Weights

_BATCH_WORK = 100
_FREE_EDGES = 4  # per node, before they take more work than the nodes do
_CONDITIONING = 5  # times the work of a plain trial


@dataclass(frozen=True)
class FixedCentres:
    """Centres that replace the random ones of a chain's first crop. No earlier step may drop a node."""

    slots: np.ndarray
    """For each crop, its cloud's place in the batch. One row serves all the batches, or each has its own."""
    nodes: np.ndarray
    """By batch and crop, counted within the cloud."""

    @property
    def slots_by_batch(self) -> np.ndarray:
        return np.broadcast_to(self.slots, self.nodes.shape)

    def __getitem__(self, batches: np.ndarray) -> "FixedCentres":
        return FixedCentres(self.slots_by_batch[batches], self.nodes[batches])

    def all_differ(self) -> np.ndarray:
        """For each batch, whether no centre is repeated. SPT never repeats one."""
        return (np.diff(np.sort(self.slots << 32 | self.nodes)) != 0).all(1)

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The slots and the nodes, by batch and crop."""
        return torch.tensor(self.slots_by_batch).to(device), torch.tensor(self.nodes).to(device)


def run_batches(
    engine: Engine, random: np.random.Generator, clouds: np.ndarray, centres: FixedCentres | None = None
) -> list[FailedSpec]:
    """Run one batch for each row of `clouds`, and return those that fail."""
    specs = new_specs(random, clouds)
    return run_chain(with_centres(engine, specs, centres), engine, specs) if centres else engine.failures(specs)


def new_specs(random: np.random.Generator, clouds: np.ndarray) -> BatchSpecs:
    """A batch for each row of `clouds`. The random streams are sorted, so that `find` can tell which batch has one."""
    return BatchSpecs(torch.tensor(clouds), torch.from_numpy(np.sort(random.integers(2**63, size=len(clouds)))))


def run_chain(chain: Chain, engine: Engine, specs: BatchSpecs) -> list[FailedSpec]:
    """The batches that fail with `chain` in place of the engine's own."""
    return Engine(chain, engine.skeletons, engine.budget).failures(specs)


def with_centres(engine: Engine, specs: BatchSpecs, centres: FixedCentres) -> Chain:
    """The engine's chain with those centres. It can run only those batches."""
    chain, device = engine.chain, engine.skeletons.device
    at, crop = chain.crops()[0]
    tables = specs.streams.to(device), *centres.tensors(device)
    draw = _FixedDraw(crop.draw.level, centres.nodes.shape[1], Weights(), crop.draw.per_cloud, *tables)
    step = replace(chain.steps[at], actions=(replace(crop, draw=draw),))
    return replace(chain, steps=(*chain.steps[:at], step, *chain.steps[at + 1 :]))


@dataclass(frozen=True)
class _FixedDraw(CentreDraw):
    """Looks the centres up, where the engine would draw them."""

    streams: Tensor
    """The engine runs batches in any grouping, and each one's stream says which it is."""
    slots: Tensor
    nodes: Tensor

    def __call__(self, batches: Batches) -> tuple[Batches, Centres]:
        rows = find(self.streams, batches.streams)[1]
        return batches, self.at(batches, places(batches, self.level, pick(self.slots, rows), pick(self.nodes, rows)))


def places(batches: Batches, level: int, slots: Tensor, nodes: Tensor) -> Tensor:
    """Each fixed centre's place among the nodes of all the batches, whose clouds are still whole."""
    counts = batches.part_counts(level)
    return ((counts.cumsum(0) - counts)[batches.part_bounds[:-1, None] + slots] + nodes).view(-1)


class TrialCosts:
    """Roughly how many nodes a trial handles. This only shares out the work: no estimate's mean depends on it."""

    def __init__(self, prepared: PreparedSplit) -> None:
        chain, summaries = prepared.engine.chain, prepared.engine.skeletons.summaries
        crop = next((crop for _, crop in chain.crops()), None)
        nodes = np.array([summary.nodes[1] for summary in summaries], np.float64)
        # For each cloud, the work on the whole of it and on one crop of it.
        self._whole, self._cropped, self._crops, self._spans_clouds = nodes, 0 * nodes, 0, False
        if crop and crop.is_local:
            self._whole, self._crops = nodes * bool(crop.draw.weights.kinds), crop.draw.k
            self._cropped = crop.typical_nodes(nodes, np.array([summary.area for summary in summaries]))
            self._spans_clouds = crop.spans_clouds(chain.traits.rules)
        edges = np.array([sum(summary.edges[1:]) for summary in summaries])
        self._edge_work = np.maximum(edges / (_FREE_EDGES * nodes.clip(1)), 1)

    def of_plain(self, clouds: np.ndarray) -> int:
        """Of plain trials. `clouds` has a row for each."""
        crops = self._crops / (1 if self._spans_clouds else clouds.shape[1])
        return int(_BATCH_WORK * len(clouds) + self._whole[clouds].sum() + crops * self._cropped[clouds].sum())

    def of_conditioned(self, clouds: np.ndarray, nodes: np.ndarray) -> int:
        """Of trials with conditional dropout, which lists every edge. `nodes` is what each batch's crops held."""
        return int(_CONDITIONING * (_BATCH_WORK + nodes * self._edge_work[clouds].mean(1)).sum())

    def of_one_crop(self, cloud: int) -> float:
        return _BATCH_WORK + (self._cropped[cloud] or self._whole[cloud])

    def typical_plain(self, width: int) -> float:
        return self.of_plain(np.repeat(np.arange(len(self._whole))[:, None], width, 1)) / len(self._whole)

    def typical_conditioned(self) -> float:
        nodes = self._crops * self._cropped if self._crops else self._whole
        return self.of_conditioned(np.arange(len(nodes))[:, None], nodes) / len(nodes)
