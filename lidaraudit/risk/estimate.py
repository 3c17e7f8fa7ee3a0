"""The chance that one epoch of one split crashes, and where to spend trials on it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import betaincinv

from lidaraudit.errors import AuditError
from lidaraudit.progress import Progress
from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.results.replay import Failure
from lidaraudit.results.risk import Chance, RiskVerdict
from lidaraudit.risk.bound import CalculatedBound, calculate_bound
from lidaraudit.risk.costs import Costs
from lidaraudit.risk.fixed_centres import run_batches
from lidaraudit.risk.samples import UNSEEN, StratumSample, interval
from lidaraudit.risk.strata import Stratum, WeightedFailure
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.training import STAGES

# The most work, in nodes cropped: on looking for a first crash, on measuring one, and on deciding against the limit.
_LOOKING, _MEASURING, _DECIDING = 10_000_000, 100_000_000, 400_000_000
_BOUNDING = 100_000_000  # the part of the last that may go into lowering the bound, in place of tries
_LEAST_ROUND = 100_000  # less work than this would cost as much
_FIRST_TRIES = 16
_FEWEST_EPOCHS = 64
_RAREST = 1e-8  # crashes per epoch that are still looked for
_PILOT_ERROR = 0.25
_ACCEPTABLE_ERROR = 0.1  # enough for a risk that is below the limit either way
_BOUND_ROOM = 10  # the bound is pushed this far below the limit, to leave room for the other splits
_OFTEN = 0.03  # crashes per epoch at which two in one epoch begin to matter
_PILOT, _AFRESH, _WHOLE_EPOCHS, _OTHER_LAST_BATCH, _CLOSER = range(5)  # what a seed is for


@dataclass
class SplitEstimate:
    """Filled in as the work goes on, so that it is valid whenever Ctrl-C comes."""

    prepared: PreparedSplit
    survey: CalculatedBound | None = None
    samples: list[StratumSample] = field(default_factory=list)
    trials: int = 0
    certain: list[WeightedFailure] | None = None
    """The failures of every epoch, when nothing is left to chance."""
    whole_epochs: tuple[int, int] = (0, 0)
    """Those replayed plainly that crashed, and all of them."""

    def rate(self, *, silent: bool = False) -> Chance:
        """Failed batches per epoch."""
        if self.certain is not None:
            return Chance(*[float(sum(hit.failure.silent == silent for hit in self.certain))] * 3)
        if not self.samples:
            return Chance(high=self.prepared.schedule.per_epoch)
        return interval([sample.moments(silent=silent) for sample in self.samples])

    def per_epoch(self) -> Chance:
        """Of at least one crash."""
        rate, batches = self.rate(), self.prepared.schedule.per_epoch
        if self.certain is not None:
            return Chance(*[min(rate.estimate, 1.0)] * 3)
        # The rate itself is the upper limit: it would be reached if no two crashes shared an epoch.
        spread = Chance(rate.estimate / batches, rate.low / batches).repeated(batches)
        chance = replace(spread, high=min(rate.high, 1.0))
        crashed, epochs = self.whole_epochs
        if not crashed:
            return chance
        high = float(betaincinv(crashed + 1, epochs - crashed, 0.975)) if crashed < epochs else 1.0
        counted = Chance(crashed / epochs, float(betaincinv(crashed, epochs - crashed + 1, 0.025)), high)
        return min(chance, counted, key=lambda each: each.high - each.low)

    def crashes(self) -> Iterator[tuple[WeightedFailure, float]]:
        """Each with the crashes per epoch that it stands for."""
        weighted = [(hit, hit.weight / sample.tries) for sample in self.samples for hit in sample.hits]
        return (pair for pair in [*weighted, *((hit, 1.0) for hit in self.certain or ())] if not pair[0].failure.silent)

    def blame(self) -> tuple[dict[int, float], dict[Failure, float]]:
        """Crashes per epoch, by cloud and by cause."""
        clouds: dict[int, float] = defaultdict(float)
        causes: dict[Failure, float] = defaultdict(float)
        for hit, weight in self.crashes():
            causes[hit.failure] += weight
            for cloud in hit.clouds:
                clouds[cloud] += weight / len(hit.clouds)
        return clouds, causes


class Estimator:
    def __init__(self, estimate: SplitEstimate, limit: float, settings: Settings, progress: Progress) -> None:
        """`limit` is the chance per epoch to decide against."""
        self.estimate, self.limit, self.settings, self.progress = estimate, limit, settings, progress
        self.prepared, self.work = estimate.prepared, 0
        schedule = self.prepared.schedule
        self._seed: tuple[int, ...] = schedule.seed, STAGES.index(self.prepared.split)
        if schedule.only_last:  # so that these tries share no numbers with those of the run as counted
            self._seed += _OTHER_LAST_BATCH, schedule.batch_size
        self._costs = Costs(self.prepared)

    def run(self) -> None:
        estimate = self.estimate
        if self._settled_without_chance():
            return
        estimate.survey = calculate_bound(self.prepared, self.limit / _BOUND_ROOM, self.settings.effort, self.progress)
        try:
            self._pilot(estimate.survey, [], self._pilot_budget)
        except AuditError:  # A whole batch does not fit the memory, which calculation may have made needless.
            if self._verdict() != "below":
                raise
            return
        self._measure_afresh()
        if estimate.rate().estimate > _OFTEN and self.prepared.schedule.per_epoch > 1:
            self._replay_whole_epochs()
        self._grow(lambda: _DECIDING if self._verdict() == "undecided" and not estimate.whole_epochs[1] else 0)

    def decide(self, beside: list[StratumSample], earlier: CalculatedBound | None) -> None:
        """As `run`, but it stops once the risk is below the limit.

        `beside` are samples of the epoch's other batches. They count too, and may get more tries.
        """
        estimate = self.estimate
        if self._settled_without_chance():
            return
        room = self.limit - (interval([sample.moments() for sample in beside]).high if beside else 0)
        needed = max(room / 2, self.limit / _BOUND_ROOM)
        estimate.survey = calculate_bound(self.prepared, needed, self.settings.effort, self.progress, earlier)
        self._pilot(estimate.survey, beside, lambda: 0 if self._verdict() == "below" else self._pilot_budget())
        if self._verdict() != "below":
            self._measure_afresh()
            self._grow(lambda: _DECIDING if self._verdict() == "undecided" else 0)

    def _pilot(self, found: CalculatedBound, beside: list[StratumSample], budget: Callable[[], int]) -> None:
        """Try the strata. When a first look finds no crash and decides nothing, lower their bound and start again."""
        estimate = self.estimate
        estimate.samples = [*beside, *self._new_samples(found.strata, _PILOT)]
        if found.cut_short:
            self._grow(lambda: min(budget(), _LOOKING))
            if self._verdict() == "undecided" and not estimate.rate().seen and (closer := self._closer(found)):
                estimate.survey, estimate.samples = closer, [*beside, *self._new_samples(closer.strata, _CLOSER)]
        self._grow(budget)

    def _closer(self, found: CalculatedBound) -> CalculatedBound | None:
        """Go on with a survey for as long as it has had less work than the tries would then need to decide."""
        closer, spent, effort = found, found.work, self.settings.effort
        most, each = int(_BOUNDING * effort), UNSEEN * self._costs.typical_steered()
        while closer.cut_short and spent < most and spent * self.limit < closer.bound * each:
            work = min(spent // 2 + 1, most - spent)
            closer = calculate_bound(self.prepared, self.limit / _BOUND_ROOM, effort, self.progress, closer, work)
            spent += closer.work
        self.work += spent - found.work
        return None if closer is found else closer

    def _new_samples(self, strata: Iterable[Stratum], purpose: int) -> list[StratumSample]:
        return [StratumSample(stratum, (*self._seed, purpose, number)) for number, stratum in enumerate(strata)]

    def _settled_without_chance(self) -> bool:
        """Whether the chain draws nothing, and the order of the clouds does not matter either."""
        engine, schedule = self.prepared.engine, self.prepared.schedule
        if any(action.is_random for _, action in engine.chain.without_late_edge_work().actions()):
            return False
        in_order = schedule.batching == "sequential"
        clouds = schedule.specs(0, 1).clouds.numpy() if in_order else np.arange(len(schedule.sizes))[:, None]
        failures = run_batches(engine, np.random.default_rng(self._seed), clouds, None)
        if failures and not in_order:  # clouds that each pass alone pass together, but others may save one that fails
            return False
        self.estimate.certain = [WeightedFailure.of(each, 1, clouds) for each in failures]
        return True

    def _verdict(self) -> RiskVerdict:
        return self.estimate.per_epoch().against(self.limit)

    def _growth_for(self, error: float) -> float:
        """By how much to multiply the tries. Noise falls with their root, and the room for unseen crashes faster."""
        rate = self.estimate.rate()
        if not rate.seen:
            return math.inf
        noise, room = rate.estimate - rate.low, 2 * error * rate.estimate
        return max((noise / room) ** 2, (rate.high - rate.estimate - noise) / room)

    def _pilot_budget(self) -> int:
        rate = self.estimate.rate()
        if self._growth_for(max(_PILOT_ERROR, self.settings.precision)) <= 1 or rate.high <= min(_RAREST, self.limit):
            return 0
        return _DECIDING if self._verdict() == "undecided" else _MEASURING if rate.seen else _LOOKING

    def _grow(self, budget: Callable[[], int]) -> None:
        """Add tries where they remove the most doubt for their cost, until `budget()` is spent."""

        def each(sample: StratumSample) -> float:
            return (
                sample.work / sample.tries if sample.tries else self._costs.typical(sample.stratum.distribution.width)
            )

        def gain(sample: StratumSample) -> float:
            return sample.moments().doubt / (each(sample) * max(sample.tries, _FIRST_TRIES))

        while (left := (most := int(budget() * self.settings.effort)) - self.work) > 0:
            sample = max(self.estimate.samples, key=gain)
            work = min(max(sample.work, _LEAST_ROUND), left)
            self._extend(sample, max(int(work / each(sample)), _FIRST_TRIES), most)

    def _extend(self, sample: StratumSample, tries: int, most: int) -> None:
        end = sample.tries + tries
        while sample.tries < end:
            spent, batches = sample.work, sample.batches
            sample.extend(self.prepared.engine, self._costs, end - sample.tries)
            self.work += sample.work - spent
            self.estimate.trials += sample.batches - batches
            self.progress("Trying batches", min(self.work, most), most)

    def _measure_afresh(self) -> None:
        """The pilot stopped when it liked what it saw, which biases it. A run whose size is fixed first does not."""
        pilot, most = self.estimate.samples, _MEASURING * self.settings.effort
        if not self.estimate.rate().seen or (affordable := most / (work := sum(each.work for each in pilot))) < 1:
            return
        error = max(self.settings.precision, _ACCEPTABLE_ERROR if self._verdict() == "below" else 0)
        scale = min(max(self._growth_for(error), 1), affordable)
        fresh = self._new_samples((old.stratum for old in pilot), _AFRESH)
        end = int(self.work + work * scale)
        for old, new in zip(pilot, fresh, strict=True):
            self._extend(new, math.ceil(old.tries * scale), end)
        self.estimate.samples = fresh

    def _replay_whole_epochs(self) -> None:
        """Crashes are common, so count the epochs that have one."""
        schedule = replace(
            self.prepared.schedule, seed=int(np.random.default_rng((*self._seed, _WHOLE_EPOCHS)).integers(2**62))
        )
        chance = min(self.estimate.per_epoch().estimate, 0.9)
        wanted = max((1 - chance) / (chance * self.settings.precision**2), _FEWEST_EPOCHS)
        cost = schedule.per_epoch * self._costs.typical(min(schedule.batch_size, schedule.dealt))
        rate = self.estimate.rate()
        epochs, crashed = int(min(wanted, _MEASURING * self.settings.effort / cost)), 0
        if epochs * self.estimate.per_epoch().high * min(rate.estimate, 1) ** 2 < 1:  # too few to improve on the rate
            return
        for first, trials in schedule.blocks(epochs):
            failures = self.prepared.engine.failures(trials)
            crashed += len({each.spec // schedule.per_epoch for each in failures if not each.failure.silent})
            self.estimate.trials += len(trials)
            self.estimate.whole_epochs = crashed, (first + len(trials)) // schedule.per_epoch
            self.progress("Replaying whole epochs", self.estimate.whole_epochs[1], epochs)
