"""One split's batches, in order: all of them on the skeleton, and a few or all on the real tensors."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.ragged import Workspace
from lidaraudit.chain.trace import selecting_steps
from lidaraudit.findings import Finding
from lidaraudit.progress import Progress
from lidaraudit.replay.budget import PointBudget
from lidaraudit.replay.engine import Engine, Failed, centres_of
from lidaraudit.replay.sizes import state_after
from lidaraudit.replay.stage import Stage, Stages
from lidaraudit.replay.tally import FailedBatch, Tallier
from lidaraudit.results.replay import Centre

if TYPE_CHECKING:
    from lidaraudit.replay.full import FullRun, Ran

FIRST_CHUNK = 64
"""The spot check chooses among these batches, so this must not depend on the machine's speed."""

_PLANNED_AT_ONCE = 1 << 16
_SECONDS_PER_CHUNK = 0.5  # between updates of the progress bar


class SplitRun:
    """What it has counted stays sound when Ctrl-C ends `run`."""

    def __init__(self, stages: Stages, stage: Stage, epochs: int, progress: Progress) -> None:
        self.stage, self.tallier = stage, Tallier(stage.paths, stage.schedule.sizes)
        self.full_batches = 0
        self._config, self._options, self._epochs, self._progress = stages.config, stages.options, epochs, progress
        limit = self._options.max_batch_points
        self._budget = PointBudget(stage, limit) if limit else None
        self._failed_in_full, self._stopped, self._began_full = 0, False, False
        self._seen_in_full: set[int] = set()
        self._idle_steps: list[str] = []

    @cached_property
    def _full(self) -> FullRun:
        from lidaraudit.replay.full import FullRun

        self._began_full = True
        return FullRun(self.stage.split, self.stage.paths, self.stage.engine, self._config, self._options.memory)

    def run(self) -> bool:
        """Whether it stopped at a failure, as `fail_fast` asks."""
        for first, trials, failures in self._chunks():
            if self._options.fail_fast and failures:
                trials, failures = trials[: failures[0].trial + 1], failures[:1]
            failed = {each.trial: each for each in failures}
            if self._options.full:
                self._run_all(first, trials, failed)
            elif first == 0:
                self._spot_check(trials, failed)
            else:
                self._record(first, trials, range(len(trials)), failed, {})
            if self._stopped:
                break
        return self._stopped

    def _chunks(self) -> Iterator[tuple[int, Trials, list[Failed]]]:
        """Runs of batches in order, each with the number of its first batch and its failures."""
        size = FIRST_CHUNK
        for first, block in self.stage.schedule.blocks(self._epochs, _PLANNED_AT_ONCE):
            done = 0
            while done < len(block):
                began, trials = time.perf_counter(), block[done : done + size]
                failures = self.stage.engine.failures(trials)
                seconds = time.perf_counter() - began
                began = time.perf_counter()
                yield first + done, trials, failures
                seconds += 0 if self._options.full or not first + done else time.perf_counter() - began
                size = max(min(int(len(trials) * _SECONDS_PER_CHUNK / seconds), 8 * size), size // 2, 1)
                done += len(trials)

    def _run_all(self, first: int, trials: Trials, failed: dict[int, Failed]) -> None:
        passed, done = [at for at in range(len(trials)) if at not in failed], 0
        if passed:
            with closing(self._full.run_each(trials[torch.tensor(passed, device="cpu")])) as results:
                for at, ran in zip(passed, results, strict=True):
                    self._record(first, trials, range(done, at + 1), failed, {at: ran} if ran else {})
                    done = at + 1
                    if self._stopped:
                        return
        self._record(first, trials, range(done, len(trials)), failed, {})

    def _spot_check(self, trials: Trials, failed: dict[int, Failed]) -> None:
        results: dict[int, Ran] = {}
        try:
            if passed := [at for at in range(len(trials)) if at not in failed]:
                self._progress(f"Running a few {self.stage.split} batches in full", 0, 1)
                from lidaraudit.replay.spotcheck import SpotCheck

                check = SpotCheck(self._full)
                results.update((at, ran) for at, ran in check.run(trials, passed) if ran)
                self._idle_steps = check.idle_steps
        finally:
            broken = [at for at, ran in results.items() if ran.breakage and self._options.fail_fast]
            self._record(0, trials, range(min(broken, default=len(trials) - 1) + 1), failed, results)

    def _record(
        self, first: int, trials: Trials, span: range, failed: dict[int, Failed], results: dict[int, Ran]
    ) -> None:
        """Count the trials in `span`, each once: only those that the skeleton passed have a result."""
        stage, clouds = self.stage, trials.clouds.numpy()
        if self._budget:
            self._budget.check(first + span.start, trials[span.start : span.stop])
        self.tallier.add_batches(clouds[span.start : span.stop])
        for at in (at for at in (span if len(span) < len(failed) else sorted({*failed, *results})) if at in span):
            members = tuple(cloud for cloud in clouds[at].tolist() if cloud >= 0)
            when = stage.split, *divmod(first + at, stage.schedule.per_epoch), members
            if at in failed:
                self._fail(FailedBatch(*when, failed[at].failure, failed[at].centres))
            elif at in results:
                self.full_batches += 1
                self._seen_in_full.update(members)
                if breakage := results[at].breakage:
                    self._failed_in_full += 1
                    centres = _crop_centres(stage.engine, trials[at : at + 1])
                    self._fail(FailedBatch(*when, breakage.failure, centres, culprits=breakage.culprits))
        self._progress(f"Replaying {stage.split}", first + span.stop, self._epochs * stage.schedule.per_epoch)

    def _fail(self, failed: FailedBatch) -> None:
        self.tallier.add_failure(failed)
        self._stopped = self._options.fail_fast

    def findings(self) -> list[Finding]:
        over = self._budget.findings() if self._budget else []
        return [*(self._full.findings.values() if self._began_full else ()), *over]

    def not_checked(self) -> list[str]:
        split, clouds = self.stage.split, len(self.stage.paths)
        notes = self._full.not_checked if self._began_full else []
        if not self.tallier.batches:
            return [*notes, f"The {split} chain was not run."] if split != "train" else notes
        if not self.full_batches:
            return [*notes, f"No {split} batch was run in full, so the steps that change values were not checked."]
        if self._idle_steps:
            notes.append(f"In no {split} batch that was run in full did {' or '.join(self._idle_steps)} happen to act.")
        if not self._options.full and self._failed_in_full and self.full_batches < self.tallier.batches:
            notes.append(
                f"{self._failed_in_full:,} of the {self.full_batches:,} {split} batches that were run in full failed "
                "on their values, and others may. --full counts them all."
            )
        if not self._options.full and (unseen := clouds - len(self._seen_in_full)):
            notes.append(
                f"{unseen:,} of {clouds:,} {split} clouds were in no batch that was run in full. --full runs them all."
            )
        return notes


def _crop_centres(engine: Engine, trial: Trials) -> tuple[Centre, ...]:
    return centres_of(state_after(engine, selecting_steps(engine.chain), trial, Workspace()), [0])[0]
