"""The run loop: every epoch of training, one pass of validation and test, and then the cases.

A `BatchRunner` runs the batches. `ModelRunner` uses lidaraudit's model of SPT, and `SptRunner` the user's own code.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from lidaraudit.errors import AuditError
from lidaraudit.replay.casefile import CaseContent, CaseFolders
from lidaraudit.replay.epochs import SplitPlan
from lidaraudit.replay.inputs import RunInputs, RunNotes
from lidaraudit.replay.tally import BatchCounter, FailedBatch
from lidaraudit.results.findings import Finding
from lidaraudit.results.replay import Case, Cause, Failure, ReplayResult

Stop = Literal["", "fail-fast", "interrupted"]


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
