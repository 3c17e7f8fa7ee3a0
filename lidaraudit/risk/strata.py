"""The ways in which an epoch's batches are tried. Together the strata hold each possible batch exactly once."""

import math
from dataclasses import dataclass

import numpy as np

from lidaraudit.replay.engine import Engine, Failed
from lidaraudit.results.replay import Failure
from lidaraudit.risk.cells import Cells
from lidaraudit.risk.costs import Costs
from lidaraudit.risk.deals import Deal
from lidaraudit.risk.given import Chosen, centred, failures_of, new_trials, run_batches
from lidaraudit.risk.steering import Ledger, steered
from lidaraudit.risk.thinning import Thinning


@dataclass(frozen=True)
class Hit:
    failure: Failure
    weight: float
    """What it adds to the failures per epoch, before dividing by the tries."""
    clouds: tuple[int, ...]
    """The cloud of each crop or, with no crop, of each slot."""

    @staticmethod
    def of(failed: Failed, weight: float, clouds: np.ndarray) -> "Hit":
        batch = clouds[failed.trial]
        blamed = batch[[centre.cloud for centre in failed.centres]] if failed.centres else batch[batch >= 0]
        return Hit(failed.failure, float(weight), tuple(blamed.tolist()))


@dataclass(frozen=True)
class Outcome:
    """Of some tries. Those that gave no batch count as not failing."""

    batches: int
    work: int
    hits: list[Hit]
    heaviest: float
    """The most that a failure could have weighed."""


@dataclass(frozen=True)
class Stratum:
    """Batches drawn as in training."""

    deal: Deal
    bound: float
    """On its failures per epoch, by calculation."""

    def attempt(self, engine: Engine, costs: Costs, random: np.random.Generator, count: int) -> Outcome:
        clouds = self.deal.draw(random, count, np.zeros(len(self.deal.schedule.sizes)), 0)
        hits = [Hit.of(each, self.deal.per_epoch, clouds) for each in run_batches(engine, random, clouds, None)]
        return Outcome(len(clouds), costs.of(clouds), hits, self.deal.per_epoch)


class _Centres:
    """Draws centres in proportion to their cell's score."""

    def __init__(self, cells: Cells, score: np.ndarray) -> None:
        self.cells, self.means = cells, cells.means(score)
        self.sizes = np.bincount(cells["cloud"], cells["count"]).astype(np.int64)
        self._ends = np.cumsum(score * cells["count"] / (self.means * self.sizes)[cells["cloud"]])
        self._first = np.searchsorted(cells["cloud"], np.arange(len(self.sizes) + 1))

    def draw(self, random: np.random.Generator, cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the node."""
        cell = np.searchsorted(self._ends, cloud + random.random(cloud.shape))
        cell = cell.clip(self._first[cloud], self._first[cloud + 1] - 1)
        return cell, self.cells["first"][cell] + random.integers(self.cells["count"][cell])


def redraw_factor(sizes: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """How much likelier some different centres are in SPT's draw than in one that may repeat a centre."""
    earlier = np.arange(len(slots)) - np.searchsorted(slots, slots)
    return (sizes / (sizes - earlier)).prod(-1)


def _all_differ(slots: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return np.count_nonzero(np.diff(np.sort(slots << 32 | nodes)), axis=1) == len(slots) - 1


@dataclass(frozen=True)
class Sparse(Stratum):
    """Clouds and centres drawn in proportion to their danger, and then draws that are bent towards failure."""

    cells: Cells
    danger: np.ndarray
    elsewhere: np.ndarray
    """The cells whose batches belong to `Covering`."""
    slots: np.ndarray
    thinning: Thinning

    def attempt(self, engine: Engine, costs: Costs, random: np.random.Generator, count: int) -> Outcome:
        centres, owed = _Centres(self.cells, self.danger), np.bincount(self.slots)
        score = np.log(centres.means) * owed[0]
        clouds = self.deal.draw(random, count, score, len(owed))
        cell, nodes = centres.draw(random, clouds[:, self.slots])
        kept = _all_differ(self.slots, nodes) & ~self.elsewhere[cell].any(1)
        clouds, cell, cloud = clouds[kept], cell[kept], clouds[kept][:, self.slots]
        ratio = np.log(centres.means[cloud] / self.danger[cell]).sum(1) - score[clouds[:, : len(owed)]].sum(1)
        ratio += math.log(self.deal.per_epoch) + self.deal.log_mean(score, len(owed))
        weight = np.exp(ratio) * redraw_factor(centres.sizes[cloud], self.slots)
        trials = new_trials(random, clouds)
        ledger = Ledger(trials.streams.to(engine.skeletons.device), self.thinning)
        chain = steered(centred(engine, trials, Chosen(self.slots, nodes[kept])), self.thinning, ledger)
        hits = [
            Hit.of(each, weight[each.trial] * bend, clouds)
            for each in failures_of(chain, engine, trials)
            if (bend := ledger.weigh(each.trial, each.failure))
        ]
        # Whatever crops no try has met, their tries would weigh no more than the bound on average.
        unmet = self.bound * redraw_factor(centres.sizes.min(), self.slots)
        work = costs.of_steered(clouds, ledger.nodes.cpu().numpy())
        return Outcome(len(clouds), work, hits, float((weight * ledger.most()).max(initial=unmet)))


@dataclass(frozen=True)
class Covering(Stratum):
    """Batches of one cloud, with at least one crop that may cover it."""

    cells: Cells
    slots: np.ndarray

    def attempt(self, engine: Engine, costs: Costs, random: np.random.Generator, count: int) -> Outcome:
        covers, crops = self.cells["covers"], len(self.slots)
        among, anywhere = _Centres(self.cells, cover_scores(self.cells)), _Centres(self.cells, np.ones(len(covers)))
        clouds = self.deal.draw(random, count, np.log(among.means), 1)
        cell, nodes = anywhere.draw(random, clouds[:, self.slots])
        forced = np.arange(len(clouds)), random.integers(crops, size=len(clouds))
        cell[forced], nodes[forced] = among.draw(random, clouds[:, 0])
        kept = _all_differ(self.slots, nodes) & covers[cell].any(1)
        clouds = clouds[kept]
        weight = self.bound * redraw_factor(among.sizes[clouds], self.slots) / covers[cell[kept]].sum(1)
        failures = run_batches(engine, random, clouds, Chosen(self.slots, nodes[kept]))
        hits = [Hit.of(each, weight[each.trial], clouds) for each in failures]
        return Outcome(
            len(clouds), costs.of(clouds), hits, self.bound * redraw_factor(among.sizes.min(), self.slots).item()
        )


def cover_scores(cells: Cells) -> np.ndarray:
    return np.maximum(cells["covers"], 1e-30)
