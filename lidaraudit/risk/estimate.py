"""Estimates the chance that one epoch of one split crashes, and decides where to spend the trials."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import betaincinv

from lidaraudit.errors import AuditError
from lidaraudit.progress import Progress
from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.results.replay import Failure
from lidaraudit.results.risk import Chance, RiskVerdict
from lidaraudit.risk.bound import CalculatedBound, calculate_bound
from lidaraudit.risk.strata import TAIL, UNSEEN, Stratum, StratumSample, WeightedFailure, rate_of
from lidaraudit.risk.trials import TrialCosts, run_batches
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.training import SPLITS

# The most work at an effort of 1: on looking for a first crash, on measuring the rate, and on reaching a verdict.
_LOOKING, _MEASURING, _DECIDING = 10_000_000, 100_000_000, 400_000_000
_BOUNDING = 100_000_000  # the part of _DECIDING that may go into tightening the bound, in place of trials
_LEAST_ROUND = 100_000  # less work than this would take as long
_FIRST_TRIALS = 16
_FEWEST_EPOCHS = 64
_RAREST = 1e-8  # the lowest rate that is still looked for
_PILOT_ERROR = 0.25  # relative standard errors, as `Settings.precision` is
_ACCEPTABLE_ERROR = 0.1  # enough for a risk that is below the limit either way
_BOUND_ROOM = 10  # the bound is pushed this far below the limit, to leave room for the other splits
_COMMON = 0.03  # the rate at which two crashes in one epoch begin to matter
_PILOT, _FRESH, _WHOLE_EPOCHS, _OTHER_LAST_BATCH, _SECOND_PILOT = range(5)  # what a seed is for


@dataclass
class SplitEstimate:
    """What is known of one split's crashes. `Estimator` fills it in, so that it is valid whenever Ctrl-C comes."""

    prepared: PreparedSplit
    calculated: CalculatedBound | None = None
    samples: list[StratumSample] = field(default_factory=list)
    batches_run: int = 0
    certain: list[WeightedFailure] | None = None
    """The failures of every epoch, when nothing is left to chance."""
    epochs_replayed: int = 0
    epochs_crashed: int = 0

    def rate(self, *, silent: bool = False) -> Chance:
        """The expected crashes per epoch, or else the expected silent failures."""
        if self.certain is not None:
            count = float(sum(each.failure.silent == silent for each in self.certain))
            return Chance(count, count, count)
        if not self.samples:
            return Chance(high=self.prepared.schedule.per_epoch)
        return rate_of(self.samples, silent=silent)

    def per_epoch(self) -> Chance:
        """The chance of at least one crash in an epoch.

        The estimate and the lower end take the batches as independent. The upper end is that of the rate itself, which
        would be reached if no two crashes ever shared an epoch.
        """
        rate, batches = self.rate(), self.prepared.schedule.per_epoch
        if self.certain is not None:
            return Chance(*[min(rate.estimate, 1.0)] * 3)
        independent = Chance(rate.estimate / batches, rate.low / batches).repeated(batches)
        chance = replace(independent, high=min(rate.high, 1.0))
        if not self.epochs_crashed:
            return chance
        counted = _clopper_pearson(self.epochs_crashed, self.epochs_replayed)
        return min(chance, counted, key=lambda each: each.high - each.low)

    def blame(self) -> tuple[dict[int, float], dict[Failure, float]]:
        """The rate by cloud and by cause. Each crash is shared evenly among its crops."""
        rates = [(each, each.weight / sample.trials) for sample in self.samples for each in sample.failures]
        rates += [(each, 1.0) for each in self.certain or ()]
        clouds: dict[int, float] = defaultdict(float)
        causes: dict[Failure, float] = defaultdict(float)
        for failed, rate in rates:
            if not failed.failure.silent:
                causes[failed.failure] += rate
                for cloud in failed.clouds:
                    clouds[cloud] += rate / len(failed.clouds)
        return clouds, causes


class Estimator:
    """Spends work on one split, until its rate is known well enough to compare with `limit`, a chance per epoch."""

    def __init__(self, estimate: SplitEstimate, limit: float, settings: Settings, progress: Progress) -> None:
        self._estimate, self._prepared, self._limit, self._progress = estimate, estimate.prepared, limit, progress
        self._effort, self._precision = settings.effort, settings.precision
        self._costs, self._work = TrialCosts(self._prepared), 0
        schedule = self._prepared.schedule
        self._seed: tuple[int, ...] = schedule.seed, SPLITS.index(self._prepared.split)
        if schedule.only_last:  # so that these trials share no random numbers with those of the run as counted
            self._seed += _OTHER_LAST_BATCH, schedule.batch_size

    def run(self) -> None:
        """The calculated bound, the pilot, the fresh sample, and then more trials while the verdict is undecided."""
        estimate = self._estimate
        if self._settle_without_chance():
            return
        calculated = calculate_bound(self._prepared, self._limit / _BOUND_ROOM, self._effort, self._progress)
        try:
            self._run_pilot(calculated, [], self._pilot_budget)
        except AuditError:  # A whole batch does not fit the memory, but the bound may have made trials needless.
            if self._verdict() != "below":
                raise
            return
        self._run_fresh_sample()
        if estimate.rate().estimate > _COMMON and self._prepared.schedule.per_epoch > 1:
            self._replay_whole_epochs()
        if not estimate.epochs_replayed:
            self._add_trials(self._deciding_budget)

    def run_until_below(self, others: list[StratumSample], earlier: CalculatedBound | None) -> None:
        """As `run`, but it stops once the risk is below the limit, and its bound goes on from an `earlier` one.

        `others` are samples of the epoch's other batches. They count too, and may get more trials.
        """
        if self._settle_without_chance():
            return
        room = self._limit - (rate_of(others).high if others else 0)
        needed = max(room / 2, self._limit / _BOUND_ROOM)
        calculated = calculate_bound(self._prepared, needed, self._effort, self._progress, earlier)
        self._run_pilot(calculated, others, lambda: 0 if self._verdict() == "below" else self._pilot_budget())
        if self._verdict() != "below":
            self._run_fresh_sample()
            self._add_trials(self._deciding_budget)

    def _settle_without_chance(self) -> bool:
        """When the chain draws nothing and the order of the clouds does not matter, one pass gives the exact answer."""
        engine, schedule = self._prepared.engine, self._prepared.schedule
        if any(action.is_random for _, action in engine.chain.without_late_edge_work().actions()):
            return False
        in_order = schedule.batching == "sequential"
        clouds = schedule.specs(0, 1).clouds.numpy() if in_order else np.arange(len(schedule.sizes))[:, None]
        failures = run_batches(engine, np.random.default_rng(self._seed), clouds)
        if failures and not in_order:  # clouds that each pass alone pass together, but others may save one that fails
            return False
        self._estimate.certain = [WeightedFailure.of(each, 1, clouds) for each in failures]
        return True

    def _run_pilot(self, calculated: CalculatedBound, others: list[StratumSample], budget: Callable[[], int]) -> None:
        """Sample the bound's strata. If the first trials find no crash and decide nothing, tighten it and restart."""
        estimate = self._estimate
        estimate.calculated, estimate.samples = calculated, [*others, *self._new_samples(calculated.strata, _PILOT)]
        if calculated.cut_short:
            self._add_trials(lambda: min(budget(), _LOOKING))
            if self._verdict() == "undecided" and not estimate.rate().seen and (tighter := self._tighten(calculated)):
                estimate.calculated = tighter
                estimate.samples = [*others, *self._new_samples(tighter.strata, _SECOND_PILOT)]
        self._add_trials(budget)

    def _tighten(self, first: CalculatedBound) -> CalculatedBound | None:
        """Go on with a bound while it has had less work than trials would then need to decide. None if it had more."""
        tighter, spent, most = first, first.work, int(_BOUNDING * self._effort)
        needed = self._limit / _BOUND_ROOM
        # It takes `UNSEEN * bound / limit` trials without a crash to bring the interval's upper end down to the limit.
        trial_work = UNSEEN * self._costs.typical_conditioned()
        while tighter.cut_short and spent < most and spent * self._limit < tighter.bound * trial_work:
            work = min(spent // 2 + 1, most - spent)
            tighter = calculate_bound(self._prepared, needed, self._effort, self._progress, tighter, work)
            spent += tighter.work
        self._work += spent - first.work
        return None if tighter is first else tighter

    def _run_fresh_sample(self) -> None:
        """Replace the pilot, which is biased since its results decided when it stopped, with a sample of fixed size.

        The strata keep the shares of the trials that the pilot gave them.
        """
        pilot = self._estimate.samples
        work, most = sum(each.work for each in pilot), _MEASURING * self._effort
        if not self._estimate.rate().seen or work > most:
            return
        error = max(self._precision, _ACCEPTABLE_ERROR if self._verdict() == "below" else 0)
        scale = min(max(self._growth_for(error), 1), most / work)
        fresh = self._new_samples((old.stratum for old in pilot), _FRESH)
        end = int(self._work + work * scale)
        for old, new in zip(pilot, fresh, strict=True):
            self._extend(new, math.ceil(old.trials * scale), end)
        self._estimate.samples = fresh

    def _replay_whole_epochs(self) -> None:
        """Count the epochs that crash. When crashes are common, their rate says too little about that share."""
        estimate, seed = self._estimate, int(np.random.default_rng((*self._seed, _WHOLE_EPOCHS)).integers(2**62))
        schedule = replace(self._prepared.schedule, seed=seed)
        chance = min(estimate.per_epoch().estimate, 0.9)
        wanted = max((1 - chance) / (chance * self._precision**2), _FEWEST_EPOCHS)
        cost = schedule.per_epoch * self._costs.typical_plain(min(schedule.batch_size, schedule.dealt))
        epochs, crashed = int(min(wanted, _MEASURING * self._effort / cost)), 0
        if epochs * estimate.per_epoch().high * min(estimate.rate().estimate, 1) ** 2 < 1:
            return  # the count's relative error would be above the rate, which is about the error that it removes
        for first, specs in schedule.blocks(epochs):
            failures = self._prepared.engine.failures(specs)
            crashed += len({each.spec // schedule.per_epoch for each in failures if not each.failure.silent})
            done = (first + len(specs)) // schedule.per_epoch
            estimate.batches_run += len(specs)
            estimate.epochs_crashed, estimate.epochs_replayed = crashed, done
            self._progress("Replaying whole epochs", done, epochs)

    def _verdict(self) -> RiskVerdict:
        return self._estimate.per_epoch().against(self._limit)

    def _pilot_budget(self) -> int:
        """0 once the rate is roughly known, or is known to be negligible."""
        rate = self._estimate.rate()
        if self._growth_for(max(_PILOT_ERROR, self._precision)) <= 1 or rate.high <= min(_RAREST, self._limit):
            return 0
        return self._deciding_budget() or (_MEASURING if rate.seen else _LOOKING)

    def _deciding_budget(self) -> int:
        return _DECIDING if self._verdict() == "undecided" else 0

    def _growth_for(self, error: float) -> float:
        """By how much to multiply the trials, to reach that relative standard error.

        Noise falls with the root of their number. The interval's allowance for unseen crashes falls in proportion.
        """
        rate = self._estimate.rate()
        if not rate.seen:
            return math.inf
        noise, allowed = rate.estimate - rate.low, 2 * error * rate.estimate
        return max((noise / allowed) ** 2, (rate.high - rate.estimate - noise) / allowed)

    def _new_samples(self, strata: Iterable[Stratum], purpose: int) -> list[StratumSample]:
        return [StratumSample(stratum, (*self._seed, purpose, number)) for number, stratum in enumerate(strata)]

    def _add_trials(self, budget: Callable[[], int]) -> None:
        """In rounds, double the sample that narrows the interval most for its cost, until `budget()` is spent."""

        def cost(sample: StratumSample) -> float:
            if sample.trials:
                return sample.work / sample.trials
            return self._costs.typical_plain(sample.stratum.distribution.width)

        def gain(sample: StratumSample) -> float:
            return sample.moments().uncertainty / (cost(sample) * max(sample.trials, _FIRST_TRIALS))

        while (most := int(budget() * self._effort)) > self._work:
            sample = max(self._estimate.samples, key=gain)
            work = min(max(sample.work, _LEAST_ROUND), most - self._work)
            self._extend(sample, max(int(work / cost(sample)), _FIRST_TRIALS), most)

    def _extend(self, sample: StratumSample, trials: int, most_work: int) -> None:
        end = sample.trials + trials
        while sample.trials < end:
            result = sample.extend(self._prepared.engine, self._costs, end - sample.trials)
            self._work += result.work
            self._estimate.batches_run += result.batches
            self._progress("Trying batches", min(self._work, most_work), most_work)


def _clopper_pearson(count: int, total: int) -> Chance:
    """The exact 95% interval for a binomial share, when `count` is at least 1."""
    high = float(betaincinv(count + 1, total - count, 1 - TAIL)) if count < total else 1.0
    return Chance(count / total, float(betaincinv(count, total - count + 1, TAIL)), high)
