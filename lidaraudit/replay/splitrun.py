"""One split's batches, in order: all of them on the skeleton, and a few or all on the real tensors."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.ragged import Workspace
from lidaraudit.chain.trace import selecting_steps
from lidaraudit.cluster.batches import cluster_chunks
from lidaraudit.findings import Finding, Unknown
from lidaraudit.progress import Progress
from lidaraudit.replay.budget import PointBudget
from lidaraudit.replay.chunks import Chunk, Cutter
from lidaraudit.replay.engine import Failed, centres_of
from lidaraudit.replay.sizes import state_after
from lidaraudit.replay.stage import Stage, Stages
from lidaraudit.replay.tally import FailedBatch, Tallier
from lidaraudit.results.replay import Centre, Failure

if TYPE_CHECKING:
    from lidaraudit.replay.full import Ran

_SECONDS_PER_CHUNK = 0.5  # between updates of the progress bar


class SplitRun:
    """What it has counted stays sound when Ctrl-C ends `run`."""

    def __init__(self, stages: Stages, stage: Stage, epochs: int, progress: Progress) -> None:
        # Not at the top: these need torch_geometric, which is imported while the clouds are read.
        from lidaraudit.replay.full import FullRun
        from lidaraudit.replay.spotcheck import SpotCheck

        self.stage, self.tallier = stage, Tallier(stage.paths, stage.schedule.sizes)
        self.full_batches = 0
        self.devices: set[str] = set()
        self.unknowns: list[Unknown] = []
        self._options, self._epochs, self._progress = stages.options, epochs, progress
        limit = self._options.max_batch_points
        self._budget = PointBudget(stage, limit) if limit else None
        self._full = FullRun(stage.split, stage.paths, stage.engine, stages.config, self._options.memory)
        self._spot_check = SpotCheck(self._full)
        self._failed_in_full = 0
        self._stopped = self._cut_down = False
        self._seen_in_full: set[int] = set()

    def run(self) -> bool:
        """Whether it stopped at a failure, as `fail_fast` asks."""
        with closing(self._chunks()) as chunks:
            for chunk in chunks:
                self.devices.add(chunk.device)
                self._replay(chunk)
                if self._stopped:
                    break
        if not self._stopped and not self._failed_in_full:
            self.unknowns += [self._idle_step(*each) for each in self._spot_check.try_idle_steps()]
        self._full.release()
        return self._stopped

    def _idle_step(self, name: str, failure: Failure | None) -> Unknown:
        harm = failure and f"it fails when it does: {failure.exception or f'{failure.key} is not finite'}"
        reason = (
            f"{name} acted in no {self.stage.split} batch that was run in full, and {harm or 'may fail when it does'}."
        )
        return Unknown(reason, "Correct or remove that step, then run this again")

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

    def _replay(self, chunk: Chunk) -> None:
        failed = {each.trial: each for each in chunk.failures}
        over = self._budget.over(chunk.trials) if self._budget else {}
        span = self._until_stop(range(len(chunk.trials)), [*failed, *over])
        if self._options.full:
            verdicts = {at: each.failure for at, each in failed.items()}
            with closing(self._full.run_each(chunk.trials[: span.stop], verdicts)) as results:
                for at, ran in enumerate(results):
                    self._record(chunk, range(at, at + 1), failed, over, {at: ran} if ran else {})
                    if self._stopped:
                        break
            return
        checked: dict[int, Ran] = {}
        try:
            if chunk.first == 0 and (passed := [at for at in span if at not in failed]):
                self._progress(f"Running a few {self.stage.split} batches in full", 0, 1)
                checked.update((at, ran) for at, ran in self._spot_check.run(chunk.trials, passed) if ran)
        finally:
            span = self._until_stop(span, [at for at, ran in checked.items() if ran.breakage])
            self._record(chunk, span, failed, over, {at: ran for at, ran in checked.items() if at in span})

    def _until_stop(self, span: range, faulty: list[int]) -> range:
        return range(min(faulty) + 1) if faulty and self._options.fail_fast else span

    def _record(
        self, chunk: Chunk, span: range, failed: Mapping[int, Failed], over: Mapping[int, int], ran: Mapping[int, Ran]
    ) -> None:
        """Count the trials in `span`, each once. A fault on the real tensors takes the place of the skeleton's."""
        found = {at: self._failed_batch(chunk, each) for at, each in failed.items() if at in span}
        broken = {at: result.breakage for at, result in ran.items() if result.breakage}
        for at, breakage in broken.items():
            centres = self._centres(chunk.trials[at : at + 1])
            found[at] = self._failed_batch(chunk, Failed(at, breakage.failure, centres), breakage.culprits)
        over = {at: points for at, points in over.items() if at in span}
        # The slow work is done, so Ctrl-C will not leave a batch counted and its failure not.
        self.tallier.add_batches(chunk.trials.clouds[span.start : span.stop].numpy())
        for at in sorted(found):
            self.tallier.add_failure(found[at])
        if self._budget:
            self._budget.add(chunk.first, chunk.trials, over)
        self._stopped = self._options.fail_fast and bool(found or over)
        self.full_batches += len(ran)
        self._failed_in_full += len(broken)
        for at, result in ran.items():
            self._seen_in_full.update(result.judged(_members(chunk.trials, at)))
            self._cut_down |= result.only is not None
        total = self._epochs * self.stage.schedule.per_epoch
        self._progress(f"Replaying {self.stage.split}", chunk.first + span.stop, total)

    def _failed_batch(self, chunk: Chunk, failed: Failed, culprits: tuple[int, ...] = ()) -> FailedBatch:
        epoch, batch = divmod(chunk.first + failed.trial, self.stage.schedule.per_epoch)
        members = _members(chunk.trials, failed.trial)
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
        return [*self._full.findings.values(), *over]

    def not_checked(self) -> list[str]:
        split, clouds = self.stage.split, len(self.stage.paths)
        notes = self._full.not_checked
        if not self.tallier.batches:
            return [*notes, f"The {split} chain was not run."] if split != "train" else notes
        if not self.full_batches:
            return [*notes, f"No {split} batch was run in full, so the steps that change values were not checked."]
        if self._cut_down:
            notes.append(f"To keep it quick, a large {split} batch was run in full with its smallest cloud alone.")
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
