"""Runs a replay's batches on lidaraudit's model of SPT: all on the skeleton, and a few or all on the real tensors."""

import platform
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lidaraudit.replay.casefile import CaseContent, CaseFolders, partition_keys
from lidaraudit.replay.cases import MapDrawer, spec_of, states_to_failure, step_counts, write_sample
from lidaraudit.replay.epochs import Chunk, Chunker
from lidaraudit.replay.full import FullRun, FullRunResult
from lidaraudit.replay.gather import selections_of
from lidaraudit.replay.judging import EngineRecipe, judge_chunk, judge_on_worker
from lidaraudit.replay.prepare import PreparedRun, PreparedSplit
from lidaraudit.replay.run import BatchCounter, BatchResults, FailedBatch
from lidaraudit.replay.sizes import PointBudget, batch_sizes
from lidaraudit.replay.spotcheck import SpotCheck
from lidaraudit.results.findings import Finding, Unknown, unconfirmed_list
from lidaraudit.results.replay import BatchSizes, Case, Failure
from lidaraudit.skeleton.crops import RadiusCrop
from lidaraudit.skeleton.engine import FailedSpec, centres_of
from lidaraudit.skeleton.ragged import Workspace

_SECONDS_PER_CHUNK = 0.5  # between updates of the progress bar
_SECONDS_PER_REMOTE_CHUNK = 1.0  # against the few milliseconds that Dask spends on a task


class ModelRunner:
    """The `BatchRunner` that needs no SPT."""

    def __init__(self, run: PreparedRun, draw_map: MapDrawer) -> None:
        self.splits, self.notes, self._run, self._draw_map = run.by_split, run.notes, run, draw_map
        self._runners = {split: _SplitRunner(run, prepared) for split, prepared in run.by_split.items()}
        self._sizes: dict[str, BatchSizes] = {}
        if run.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(run.device)

    def run(self, split: str) -> Generator[BatchResults, None, None]:
        return self._runners[split].run()

    def follow_up(self, counters: Mapping[str, BatchCounter], *, stopped: bool) -> None:
        for split, counter in counters.items():
            if counter.batches and (sizes := batch_sizes(self.splits[split], counter.batches)):
                self._sizes[split] = sizes
        if not stopped and not any(counter.tally().failures for counter in counters.values()):
            self.notes.unknowns += self._other_last_batches()

    def _other_last_batches(self) -> list[Unknown]:
        """Replay each epoch's last batch at the other sizes that it could have, up to the first failure."""
        inputs = self._run.inputs
        for size in self._run.other_last_batches:
            train = self.splits["train"]
            schedule = train.schedule.last_batches_of(size)
            for first, specs in schedule.blocks(inputs.epochs):
                inputs.progress(f"Replaying last batches of {size}", first, inputs.epochs * schedule.per_epoch)
                for failed in train.engine.failures(specs):
                    blamed = specs.members(failed.spec)[failed.centres[0].cloud if failed.centres else 0]
                    return [unconfirmed_list(len(train.paths), size, "a batch would fail", train.paths[blamed])]
        return []

    def conclude(self, counters: Mapping[str, BatchCounter]) -> dict[str, Any]:
        runners, device = self._runners.values(), self._run.device
        for split, runner in self._runners.items():
            self.notes.findings += runner.findings()
            self.notes.not_checked += runner.not_checked(counters[split])
        return {
            "device": " and ".join(sorted({name for runner in runners for name in runner.devices})) or str(device),
            "generation": next((each.engine.chain.traits.rules.generation for each in self.splits.values()), 0),
            "full_batches": sum(runner.full_batches for runner in runners),
            "undercounted": tuple(split for split, each in self._runners.items() if each.undercounts(counters[split])),
            "sizes": self._sizes,
            "peak_device_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        }

    def case_folders(self, out: Path, command: Sequence[str]) -> CaseFolders:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        return CaseFolders(out, self._run.inputs.config.to_yaml(), versions, command)

    def explain(self, case: Case, failed: FailedBatch) -> tuple[Case, CaseContent]:
        prepared, inputs = self.splits[case.split], self._run.inputs
        chain = prepared.engine.chain
        states = states_to_failure(chain, list(prepared.engine.states(spec_of(case, failed.clouds))), case.failure)
        radii = [crop.radius for _, crop in chain.crops() if isinstance(crop, RadiusCrop)]
        case = replace(case, radius=radii[-1] if radii else None, steps=step_counts(chain, states))
        kept = [
            {"cloud": each.slot, "crop": each.group, "nodes": {str(at): n.tolist() for at, n in each.nodes.items()}}
            for each in selections_of(states[-1])
        ]

        sources = [prepared.sources[cloud] for cloud in failed.clouds]

        def write_files(folder: Path) -> None:
            if left_out := write_sample(case, sources, inputs.config, states[-1], self._draw_map, folder):
                self.notes.not_checked.append(f"The case of {case.blamed} was saved without {'; or '.join(left_out)}.")

        keys = {"harmless": inputs.settings.harmless, "kept": kept, **partition_keys(sources)}
        return case, CaseContent("replay", keys, write_files)


class _SplitRunner:
    """Runs one split's batches, and remembers how many of them ran on the real tensors."""

    def __init__(self, run: PreparedRun, prepared: PreparedSplit) -> None:
        self.prepared, self._inputs, self._notes, self._settings = prepared, run.inputs, run.notes, run.inputs.settings
        self.full_batches = self._failed_in_full = 0
        self.devices: set[str] = set()
        limit = self._settings.max_batch_points
        self._budget = PointBudget(prepared, limit) if limit else None
        self._full = FullRun(
            prepared.split, prepared.sources, prepared.engine, run.inputs.config, self._settings.memory
        )
        self._spot_check = SpotCheck(self._full)
        self._cut_down = False
        self._seen_in_full: set[int] = set()

    def run(self) -> Generator[BatchResults, None, None]:
        if self._settings.full and self._full.partitioned:
            reason = "--full needs SPT's own clouds, so it left out the batches that hold a partitioned raw tile."
            self._notes.unknowns.append(Unknown(reason, "Let SPT preprocess the tiles, then run this again"))
        try:
            yield from self._run_chunks()
            if not self._failed_in_full:
                self._notes.unknowns += [self._idle_step(*each) for each in self._spot_check.try_idle_steps()]
        finally:
            self._full.release()

    def _run_chunks(self) -> Generator[BatchResults, None, None]:
        prepared, executor = self.prepared, self._inputs.executor
        chunker = Chunker(prepared.schedule, self._inputs.passes(prepared.split))
        remotely = partial(judge_on_worker, recipe=EngineRecipe.of(prepared, executor.device, self._settings.memory))
        chunks = executor.map_in_order(lambda chunk: judge_chunk(prepared.engine, chunk.specs), remotely, iter(chunker))
        with closing(chunks):
            for chunk, judged in chunks:
                self.devices.add(judged.device)
                executor.notes.update(filter(None, [judged.note]))
                began = time.perf_counter()
                yield from self._replay(chunk, {each.spec: each for each in judged.failures})
                if executor.is_remote:
                    chunker.pace(len(chunk.specs), judged.seconds, _SECONDS_PER_REMOTE_CHUNK)
                else:  # counting takes time too, but runs on real tensors say nothing about the next chunk
                    counting = 0 if self._settings.full or not chunk.first else time.perf_counter() - began
                    chunker.pace(len(chunk.specs), judged.seconds + counting, _SECONDS_PER_CHUNK)

    def _idle_step(self, name: str, failure: Failure | None) -> Unknown:
        harm = failure and f"it fails when it does: {failure.exception or f'{failure.key} is not finite'}"
        reason = (
            f"{name} acted in no {self.prepared.split} batch that was run in full, "
            f"and {harm or 'may fail when it does'}."
        )
        return Unknown(reason, "Correct or remove that step, then run this again")

    def _replay(self, chunk: Chunk, failed: Mapping[int, FailedSpec]) -> Iterator[BatchResults]:
        over = self._budget.over(chunk.specs) if self._budget else {}
        span = self._until_stop(range(len(chunk.specs)), [*failed, *over])
        if self._settings.full:
            verdicts = {at: each.failure for at, each in failed.items()}
            with closing(self._full.run_each(chunk.specs[: span.stop], verdicts)) as running:
                for at, ran in enumerate(running):
                    yield self._results(chunk, range(at, at + 1), failed, over, {at: ran} if ran else {})
            return
        checked: dict[int, FullRunResult] = {}
        interrupted = False
        try:
            has_stored = len(self._full.partitioned) < len(self.prepared.paths)
            if chunk.first == 0 and has_stored and (passed := [at for at in span if at not in failed]):
                self._inputs.progress(f"Running a few {self.prepared.split} batches in full", 0, 1)
                checked.update((at, ran) for at, ran in self._spot_check.run(chunk.specs, passed) if ran)
        except KeyboardInterrupt:
            interrupted = True
        span = self._until_stop(span, [at for at, ran in checked.items() if ran.tensor_failure])
        results = self._results(chunk, span, failed, over, {at: ran for at, ran in checked.items() if at in span})
        yield replace(results, interrupted=interrupted)

    def _until_stop(self, span: range, faulty: list[int]) -> range:
        return range(min(faulty) + 1) if faulty and self._settings.fail_fast else span

    def _results(
        self,
        chunk: Chunk,
        span: range,
        failed: Mapping[int, FailedSpec],
        over: Mapping[int, int],
        ran: Mapping[int, FullRunResult],
    ) -> BatchResults:
        """Of the batches in `span`. A failure on the real tensors takes the place of the skeleton's."""
        found = {at: self._failed_batch(chunk, each) for at, each in failed.items() if at in span}
        for at, result in ran.items():
            if broken := result.tensor_failure:
                engine = self.prepared.engine
                state = engine.state_after(engine.chain.selecting_steps, chunk.specs[at : at + 1], Workspace())
                found[at] = self._failed_batch(
                    chunk, FailedSpec(at, broken.failure, centres_of(state, [0])[0]), broken.culprits
                )
                self._failed_in_full += 1
            self._seen_in_full.update(result.judged(chunk.specs.members(at)))
            self._cut_down |= result.only is not None
        self.full_batches += len(ran)
        over = {at: points for at, points in over.items() if at in span}
        if self._budget:
            self._budget.add(chunk.first, chunk.specs, over)
        clouds = chunk.specs.clouds[span.start : span.stop].numpy()
        return BatchResults(clouds, [found[at] for at in sorted(found)], too_large=bool(over))

    def _failed_batch(self, chunk: Chunk, failed: FailedSpec, culprits: tuple[int, ...] = ()) -> FailedBatch:
        epoch, batch = divmod(chunk.first + failed.spec, self.prepared.schedule.per_epoch)
        members = tuple(chunk.specs.members(failed.spec))
        return FailedBatch(self.prepared.split, epoch, batch, members, failed.failure, failed.centres, culprits)

    def undercounts(self, counter: BatchCounter) -> bool:
        """Whether values were at fault, though some batches that the skeleton passed were not run in full."""
        passed = counter.tally().outcomes["ok"] + self._failed_in_full
        return self._failed_in_full > 0 and not self._settings.full and self.full_batches < passed

    def findings(self) -> list[Finding]:
        over = self._budget.findings() if self._budget else []
        return [*self._full.findings.values(), *over]

    def not_checked(self, counter: BatchCounter) -> list[str]:
        split, clouds = self.prepared.split, len(self.prepared.paths)
        notes = self._full.not_checked
        if not counter.batches:
            return [*notes, f"The {split} chain was not run."] if split != "train" else notes
        if not self.full_batches:
            return [*notes, f"No {split} batch was run in full, so the steps that change values were not checked."]
        if self._cut_down:
            notes.append(f"To keep it quick, a large {split} batch was run in full with its smallest cloud alone.")
        if self.undercounts(counter):
            notes.append(
                f"{self._failed_in_full:,} of the {self.full_batches:,} {split} batches that were run in full failed "
                "on their values, and others may. --full counts them all."
            )
        if not self._settings.full and (unseen := clouds - len(self._seen_in_full)):
            remedy = "" if self._full.partitioned else " Use --full."
            notes.append(f"The values of {unseen:,} of {clouds:,} {split} clouds did not go through the chain.{remedy}")
        return notes
