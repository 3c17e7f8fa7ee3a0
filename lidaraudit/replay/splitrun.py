"""One split's batches, in order: all of them on the skeleton, and a few or all on the real tensors."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.ragged import Workspace
from lidaraudit.chain.trace import selecting_steps
from lidaraudit.cluster.batches import cluster_chunks
from lidaraudit.findings import Finding
from lidaraudit.progress import Progress
from lidaraudit.replay.budget import PointBudget
from lidaraudit.replay.chunks import Chunk, Cutter
from lidaraudit.replay.engine import Failed, centres_of
from lidaraudit.replay.sizes import state_after
from lidaraudit.replay.stage import Stage, Stages
from lidaraudit.replay.tally import FailedBatch, Tallier
from lidaraudit.results.replay import Centre

if TYPE_CHECKING:
    from lidaraudit.replay.full import FullRun, Ran

_SECONDS_PER_CHUNK = 0.5  # between updates of the progress bar


class SplitRun:
    """What it has counted stays sound when Ctrl-C ends `run`."""

    def __init__(self, stages: Stages, stage: Stage, epochs: int, progress: Progress) -> None:
        self.stage, self.tallier = stage, Tallier(stage.paths, stage.schedule.sizes)
        self.full_batches = 0
        self.devices: set[str] = set()
        self._config, self._options, self._epochs, self._progress = stages.config, stages.options, epochs, progress
        limit = self._options.max_batch_points
        self._budget = PointBudget(stage, limit) if limit else None
        self._failed_in_full = 0
        self._stopped = self._began_full = self._cut_down = False
        self._seen_in_full: set[int] = set()
        self._idle_steps: list[str] = []

    @cached_property
    def _full(self) -> FullRun:
        from lidaraudit.replay.full import FullRun

        self._began_full = True
        return FullRun(self.stage.split, self.stage.paths, self.stage.engine, self._config, self._options.memory)

    def run(self) -> bool:
        """Whether it stopped at a failure, as `fail_fast` asks."""
        with closing(self._chunks()) as chunks:
            for first, trials, failures, device in chunks:
                self.devices.add(device)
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
        if self._began_full:
            self._full.release()
        return self._stopped

    def _chunks(self) -> Generator[Chunk, None, None]:
        cutter, engine = Cutter(self.stage.schedule, self._epochs), self.stage.engine
        if cluster := self._options.cluster:
            yield from cluster_chunks(cluster, self.stage, cutter, self._options)
            return
        for first, trials in cutter:
            began, failures = time.perf_counter(), engine.failures(trials)
            judged = time.perf_counter()
            yield Chunk(first, trials, failures, str(engine.skeletons.device))
            ended = judged if self._options.full or not first else time.perf_counter()
            cutter.pace(len(trials), ended - began, _SECONDS_PER_CHUNK)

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
        stage, piece = self.stage, trials[span.start : span.stop]
        ran = {at: result for at, result in results.items() if at in span}
        found = [self._failed_batch(first, trials, failed[at]) for at in span if at in failed] if failed else []
        broken = [
            self._failed_batch(
                first, trials, Failed(at, each.failure, self._centres(trials[at : at + 1])), each.culprits
            )
            for at, result in ran.items()
            if (each := result.breakage)
        ]
        if self._budget:
            self._budget.check(first + span.start, piece)
        # The slow work is done, so Ctrl-C will not leave a batch counted and its failure not.
        self.tallier.add_batches(piece.clouds.numpy())
        for batch in sorted(found + broken, key=lambda batch: (batch.epoch, batch.batch)):
            self.tallier.add_failure(batch)
            self._stopped = self._options.fail_fast
        self.full_batches += len(ran)
        self._failed_in_full += len(broken)
        for at, result in ran.items():
            self._seen_in_full.update(result.judged(_members(trials, at)))
            self._cut_down |= result.only is not None
        self._progress(f"Replaying {stage.split}", first + span.stop, self._epochs * stage.schedule.per_epoch)

    def _failed_batch(self, first: int, trials: Trials, failed: Failed, culprits: tuple[int, ...] = ()) -> FailedBatch:
        epoch, batch = divmod(first + failed.trial, self.stage.schedule.per_epoch)
        members = _members(trials, failed.trial)
        return FailedBatch(self.stage.split, epoch, batch, members, failed.failure, failed.centres, culprits=culprits)

    def _centres(self, trial: Trials) -> tuple[Centre, ...]:
        engine = self.stage.engine
        return centres_of(state_after(engine, selecting_steps(engine.chain), trial, Workspace()), [0])[0]

    @property
    def undercounts(self) -> bool:
        """Whether values were at fault, though some batches that the skeleton passed were not run in full."""
        passed = self.tallier.tally().outcomes["ok"] + self._failed_in_full
        return self._failed_in_full > 0 and not self._options.full and self.full_batches < passed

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
        if self._cut_down:
            notes.append(f"To keep it quick, a large {split} batch was run in full with its smallest cloud alone.")
        if self._idle_steps:
            notes.append(f"In no {split} batch that was run in full did {' or '.join(self._idle_steps)} happen to act.")
        if self.undercounts:
            notes.append(
                f"{self._failed_in_full:,} of the {self.full_batches:,} {split} batches that were run in full failed "
                "on their values, and others may. --full counts them all."
            )
        if not self._options.full and (unseen := clouds - len(self._seen_in_full)):
            notes.append(
                f"The values of {unseen:,} of {clouds:,} {split} clouds did not go through the chain. Use --full."
            )
        return notes


def _members(trials: Trials, at: int) -> tuple[int, ...]:
    return tuple(cloud for cloud in trials.clouds[at].tolist() if cloud >= 0)
