"""The run loop: every epoch of training, one pass of validation and test, and then the cases.

A `BatchRunner` runs the batches. `ModelRunner` uses lidaraudit's model of SPT, and `SptRunner` the user's own code.
The loop counts them, and groups the failed ones by cause. Its memory does not grow with the epochs.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from lidaraudit.errors import AuditError
from lidaraudit.replay.casefile import CaseContent, CaseFolders
from lidaraudit.replay.epochs import SplitPlan
from lidaraudit.replay.inputs import RunInputs, RunNotes
from lidaraudit.results.findings import Finding
from lidaraudit.results.replay import Case, Cause, Centre, CloudTally, Failure, Outcome, ReplayResult, Tally

Stop = Literal["", "fail-fast", "interrupted"]


@dataclass(frozen=True)
class FailedBatch:
    """One batch of a run that failed."""

    split: str
    epoch: int
    batch: int
    clouds: tuple[int, ...]
    failure: Failure
    centres: tuple[Centre, ...] = ()
    culprits: tuple[int, ...] = ()
    """Places in the batch, when the fault is known to lie in those clouds."""
    record: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What its runner needs to save it as a case."""

    @property
    def suspects(self) -> list[int]:
        """Its culprits, or else the clouds that it was cropped in or, with no crop, all of them."""
        slots = self.culprits or [centre.cloud for centre in self.centres]
        return list(dict.fromkeys([self.clouds[slot] for slot in slots] or self.clouds))


class BatchCounter:
    """Counts one split's batches, which must come in order. Clouds are numbered as in `paths`."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        self.paths, self._sizes = paths, sizes
        self.batches = self.crashed_epochs = 0
        self._last_crashed_epoch = -1
        self._seen = np.zeros(len(paths), np.int64)
        self._failures: Counter[Failure] = Counter()
        self._blamed: Counter[tuple[Failure, int]] = Counter()
        self._first: dict[tuple[Failure, int], FailedBatch] = {}

    def add_batches(self, clouds: np.ndarray) -> None:
        """Batches that were run, failed or not: a row of clouds each, which ends in -1 when short."""
        self.batches += len(clouds)
        self._seen += np.bincount(clouds[clouds >= 0], minlength=len(self.paths))

    def add_failure(self, failed: FailedBatch) -> None:
        self._failures[failed.failure] += 1
        for cloud in failed.suspects:
            self._blamed[failed.failure, cloud] += 1
            self._first.setdefault((failed.failure, cloud), failed)
        if not failed.failure.silent and failed.epoch != self._last_crashed_epoch:
            self.crashed_epochs += 1
            self._last_crashed_epoch = failed.epoch

    def tally(self) -> Tally:
        outcomes: dict[Outcome, int] = {"ok": self.batches - self._failures.total(), "edgeless": 0, "broken": 0}
        levels: Counter[int] = Counter()
        for failure, count in self._failures.items():
            outcomes[failure.outcome] += count
            if failure.level is not None:
                levels[failure.level] += count
        silent = sum(count for failure, count in self._failures.items() if failure.silent)
        return Tally(len(self.paths), self.batches, outcomes, silent, dict(sorted(levels.items())))

    def clouds(self) -> list[CloudTally]:
        """Those with failures, worst first. Between equals the smaller cloud is the likelier culprit."""
        failures: Counter[int] = Counter()
        crashes: Counter[int] = Counter()
        for (failure, cloud), count in self._blamed.items():
            failures[cloud] += count
            crashes[cloud] += 0 if failure.silent else count
        worst = sorted(failures, key=lambda cloud: (-crashes[cloud], -failures[cloud], self._sizes[cloud], cloud))
        return [CloudTally(self.paths[at], int(self._seen[at]), failures[at], crashes[at]) for at in worst]

    def causes(self) -> list[tuple[Cause, FailedBatch]]:
        """Each with the first batch that showed it: crashes first, then the commonest."""
        rank = {tally.path: place for place, tally in enumerate(self.clouds())}
        causes = []
        for (failure, cloud), count in self._blamed.items():
            first = self._first[failure, cloud]
            place = next((centre.world for centre in first.centres if first.clouds[centre.cloud] == cloud), None)
            cause = Cause(first.split, failure, self.paths[cloud], count, first.epoch, first.batch, place, None)
            causes.append((cause, first))
        return sorted(causes, key=lambda pair: (pair[0].failure.silent, -pair[0].count, rank[pair[0].cloud]))


@dataclass(frozen=True)
class BatchResults:
    """Some consecutive batches that have run."""

    clouds: np.ndarray
    """A row for each batch, which ends in -1 when it is short."""
    failures: Sequence[FailedBatch] = ()
    too_large: bool = False
    """One of them passed `--max-batch-points`."""
    interrupted: bool = False
    """Ctrl-C came while they ran. They still count."""


class BatchRunner(Protocol):
    """Runs the batches of a replay."""

    notes: RunNotes

    @property
    def splits(self) -> Mapping[str, SplitPlan]:
        """Those that it can run, in order."""

    def run(self, split: str) -> Generator[BatchResults, None, None]:
        """All the split's batches in order. With `--fail-fast`, a result ends at its first failure."""

    def follow_up(self, counters: Mapping[str, BatchCounter], *, stopped: bool) -> None:
        """Do the work that comes after the batches. Ctrl-C skips or ends it."""

    def conclude(self, counters: Mapping[str, BatchCounter]) -> dict[str, Any]:
        """Complete `notes`, and give the fields of `ReplayResult` that depend on the runner."""

    def case_folders(self, out: Path, command: Sequence[str]) -> CaseFolders:
        """Where its cases go, with the config and versions that they record."""

    def explain(self, case: Case, failed: FailedBatch) -> tuple[Case, CaseContent]:
        """The case with its steps filled in, and what else its folder should hold."""


def replay_run(inputs: RunInputs, runner: BatchRunner, command: Sequence[str] = ()) -> ReplayResult:
    """Once batches are running, Ctrl-C gives what was found so far. Each case records `command`."""
    counters = {split: BatchCounter(plan.paths, plan.schedule.sizes) for split, plan in runner.splits.items()}
    stopped: Stop = ""
    try:
        if any(_run_split(inputs, runner, split, counter) for split, counter in counters.items()):
            stopped = "fail-fast"
        runner.follow_up(counters, stopped=bool(stopped))
    except KeyboardInterrupt:
        stopped = "interrupted"
    details, notes = runner.conclude(counters), runner.notes

    found = sorted(
        (pair for each in counters.values() for pair in each.causes()), key=lambda pair: pair[0].failure.silent
    )
    cases: dict[FailedBatch, Case] = {}
    try:
        for failed, case in _cases(inputs, runner, found, command):
            cases[failed] = case
        notes.findings += _changed_clouds(inputs, runner.splits.values())
    except KeyboardInterrupt:
        stopped = "interrupted"

    train = counters.get("train", BatchCounter((), ()))
    schedule = runner.splits["train"].schedule if "train" in counters else None
    return ReplayResult(
        seed=inputs.settings.seed,
        batching=inputs.settings.batching,
        batch_size=inputs.config.batch_size,
        processes=inputs.config.processes,
        last_batch=schedule.last_batch if schedule else 0,
        epochs_planned=inputs.epochs,
        epochs=-(-train.batches // schedule.per_epoch) if schedule else 0,
        stopped=stopped,
        train=train.tally(),
        evaluation={split: counter.tally() for split, counter in counters.items() if split != "train"},
        crashed_epochs=train.crashed_epochs,
        clouds=tuple(train.clouds()),
        causes=tuple(
            replace(cause, case=cases[failed].folder) if failed in cases else cause for cause, failed in found
        ),
        cases=tuple(cases.values()),
        findings=tuple(dict.fromkeys(notes.findings)),
        not_checked=tuple(dict.fromkeys(notes.not_checked)),
        unknowns=tuple(notes.unknowns),
        **details,
    )


def _run_split(inputs: RunInputs, runner: BatchRunner, split: str, counter: BatchCounter) -> bool:
    """Whether it stopped at a failure, as `--fail-fast` asks."""
    total = inputs.passes(split) * runner.splits[split].schedule.per_epoch
    with closing(runner.run(split)) as running:
        for results in running:
            counter.add_batches(results.clouds)
            for failed in results.failures:
                counter.add_failure(failed)
            if results.interrupted:
                raise KeyboardInterrupt
            inputs.progress(f"Replaying {split}", counter.batches, total)
            if inputs.settings.fail_fast and (results.failures or results.too_large):
                return True
    return False


def _cases(
    inputs: RunInputs, runner: BatchRunner, found: Sequence[tuple[Cause, FailedBatch]], command: Sequence[str]
) -> Iterator[tuple[FailedBatch, Case]]:
    """A case for each cause, up to the limit. Causes that share their first batch share its case."""
    settings = inputs.settings
    folders = runner.case_folders(settings.out, command) if settings.out else None
    # One cause of each kind of failure comes before a second of any, so that the limit hides no kind.
    firsts: dict[tuple[str, Failure], tuple[Cause, FailedBatch]] = {}
    for pair in found:
        firsts.setdefault((pair[0].split, pair[0].failure), pair)
    blamed: dict[FailedBatch, Path] = {}
    for cause, failed in (*firsts.values(), *found):
        blamed.setdefault(failed, cause.cloud)
    for failed, cloud in list(blamed.items())[: settings.max_cases]:
        sources = [runner.splits[failed.split].sources[at] for at in failed.clouds]
        when, paths = (failed.split, settings.seed, failed.epoch, failed.batch), tuple(each.path for each in sources)
        case, content = runner.explain(
            Case(None, *when, failed.failure, paths, cloud, failed.centres, None, ()), failed
        )
        try:
            case = folders.save(case, sources, content) if folders else case
        except AuditError as error:
            runner.notes.not_checked.append(f"The case of {cloud} was not saved: {str(error).rstrip('.')}.")
        yield failed, case


def _changed_clouds(inputs: RunInputs, plans: Iterable[SplitPlan]) -> Iterator[Finding]:
    message = "It changed or vanished during the replay, which saw its earlier content."
    for path in dict.fromkeys(path for plan in plans for path in plan.paths):
        if inputs.cache.changed(path):
            yield Finding("unreadable-file", "error", path, message, advice="Run it again.")
