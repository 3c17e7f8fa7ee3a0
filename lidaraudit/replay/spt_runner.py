"""Runs a replay's batches through the user's own datamodule and transforms, in their interpreter."""

import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lidaraudit.errors import AuditError
from lidaraudit.parallel.workers import usable_cores
from lidaraudit.replay.casefile import CaseContent, CaseFolders
from lidaraudit.replay.epochs import Schedule, SplitPlan
from lidaraudit.replay.inputs import RunInputs, RunNotes
from lidaraudit.replay.run import BatchCounter, BatchResults, FailedBatch
from lidaraudit.results.findings import LIST_FLAGS, WRITE_LIST, Unknown
from lidaraudit.results.replay import Case, Centre, Failure, StepCounts
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.cache import key_of
from lidaraudit.skeleton.device import free_memory
from lidaraudit.spt.config.compose import compose
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.process import DriverProcess, SptCheckout, launch

Record = Mapping[str, Any]
LIGHTNING_STAGES = {"train": ("train",), "val": ("validate", "sanity_check"), "test": ("test", "predict")}
"""Lightning's stages for each split. A replay uses the first."""
UNINSPECTED = "The {} chain's output is no hierarchy, so it was checked for exceptions alone."

_BATCHES_PER_PROCESS = 100  # fewer do not repay the seconds that importing SPT takes
_BYTES_PER_PROCESS = 4 << 30  # SPT, and a batch of the largest tiles that it trains on


def failure_of(record: Record) -> Failure | None:
    if record["outcome"] == "ok":
        return None
    return Failure(record["outcome"], record["level"], record["step"], record["exception"], record["raised_in"])


def steps_of(record: Record) -> tuple[StepCounts, ...]:
    return tuple(StepCounts(step["step"], tuple(step["nodes"]), tuple(step["edges"])) for step in record["steps"])


class SptRunner:
    """The `BatchRunner` for `--spt`. It has the epochs of the modelled replay. Its processes end with `stack`."""

    def __init__(self, inputs: RunInputs, spt: SptCheckout, stack: ExitStack) -> None:
        if inputs.settings.max_batch_points:
            raise AuditError("--max-batch-points is not checked with --spt. Leave out one of them.")
        self._inputs, self.notes, self._generation = inputs, RunNotes(), 0
        self.splits: dict[str, SplitPlan] = {}
        self._kinds: dict[Failure, Failure] = {}
        archive = inputs.load(self.notes)  # damaged clouds become findings, and stay away from SPT
        for split, files in inputs.clouds.items():
            sources = tuple(inputs.readable(split))
            self.notes.count_usable(split, len(sources), len(files))
            if summaries := [archive.entries[key_of(source.path)].summary for source in sources]:
                self._generation = self._generation or summaries[0].layout.generation
                schedule = Schedule.of(split, [each.nodes[0] for each in summaries], inputs.config, inputs.settings)
                self.splits[split] = SplitPlan(sources, schedule)
        batches = {split: inputs.passes(split) * plan.schedule.per_epoch for split, plan in self.splits.items()}
        self._pool = DriverPool(stack, spt, inputs.config, inputs.settings, batches)

    def run(self, split: str) -> Generator[BatchResults, None, None]:
        for batch, record in self._pool.run(_requests(self.splits[split], self._inputs.passes(split))):
            failures = []
            if failure := failure_of(record):
                # Messages that differ only in sizes and indices are one cause.
                kind = self._kinds.setdefault(
                    replace(failure, exception=re.sub(r"\d+", "", failure.exception)), failure
                )
                centres = tuple(Centre(centre["cloud"], tuple(centre["world"])) for centre in record["centres"])
                where = split, batch.epoch, batch.batch, batch.members
                failures.append(FailedBatch(*where, kind, centres, tuple(record["suspects"]), record))
            elif not record["inspected"] and (note := UNINSPECTED.format(split)) not in self.notes.not_checked:
                self.notes.not_checked.append(note)
            yield BatchResults(np.array([batch.members]), failures)

    def follow_up(self, counters: Mapping[str, BatchCounter], *, stopped: bool) -> None:
        """Compare our clouds with the datamodule's: one more or fewer changes the last batch, and so the verdict."""
        for split, plan in self.splits.items():
            listed = self._pool.about["listed"][split]
            theirs, ours = ({Path(path).resolve().name for path in paths} for paths in (listed, plan.paths))
            if theirs != ours or len(listed) != len(plan.paths):
                reason = (
                    f"The datamodule lists {len(listed):,} {split} clouds, which are not the "
                    f"{len(plan.paths):,} that were replayed."
                )
                self.notes.unknowns.append(
                    Unknown(reason, f"To replay those, {WRITE_LIST}", LIST_FLAGS)
                    if split == "train"
                    else Unknown(reason, "Give the dataset that your datamodule reads, with no other cloud in it")
                )

    def conclude(self, counters: Mapping[str, BatchCounter]) -> dict[str, Any]:
        idle = [split for split, counter in counters.items() if split != "train" and not counter.batches]
        self.notes.not_checked += [f"The {split} chain was not run." for split in idle]
        batches = sum(counter.batches for counter in counters.values())
        return {"device": self._pool.about["device"], "generation": self._generation, "full_batches": batches}

    def case_folders(self, out: Path, command: Sequence[str]) -> CaseFolders:
        return CaseFolders(out, self._pool.about["config"], self._pool.about["versions"], command)

    def explain(self, case: Case, failed: FailedBatch) -> tuple[Case, CaseContent]:
        record = failed.record
        case = replace(case, failure=replace(case.failure, exception=record["exception"]), steps=steps_of(record))
        keys = ("stage", "device", "chain_seed", "load_seeds", "traceback")
        return case, CaseContent("spt", {key: record[key] for key in keys})


@dataclass(frozen=True)
class BatchRequest:
    """One batch, with the message that asks the driver to run it."""

    split: str
    epoch: int
    batch: int
    members: tuple[int, ...]
    request: dict[str, Any]


def _requests(plan: SplitPlan, epochs: int) -> Iterator[BatchRequest]:
    """Each batch's seeds come from its stream."""
    for first, specs in plan.schedule.blocks(epochs):
        seeds = draws.keys(specs.streams[:, None], torch.arange(specs.clouds.shape[1] + 1)).tolist()
        for at, (seed, *load_seeds) in enumerate(seeds):
            (epoch, batch), members = divmod(first + at, plan.schedule.per_epoch), tuple(specs.members(at))
            paths = (str(plan.paths[cloud].absolute()) for cloud in members)
            clouds = [{"path": path, "load_seed": own} for path, own in zip(paths, load_seeds, strict=False)]
            request = {"stage": LIGHTNING_STAGES[plan.split][0], "epoch": epoch, "clouds": clouds, "seed": seed}
            yield BatchRequest(plan.split, epoch, batch, members, request)


class DriverPool:
    """Runs batches in as many of the user's interpreters as pay off, and hands them back in order."""

    def __init__(
        self,
        stack: ExitStack,
        spt: SptCheckout,
        config: TrainingConfig,
        settings: Settings,
        batches: dict[str, int],
    ) -> None:
        """`batches` counts each split's."""
        tree = compose(config.source, config.overrides)
        doing = "building the datamodule"
        start: dict[str, Any] = {"config": tree, "trusted": True, "splits": list(batches)}
        count = settings.workers or _worthwhile(sum(batches.values()), settings.memory)
        threads = 1 if count > 1 else None
        self._processes = [stack.enter_context(launch(spt, threads))]
        self.about = self._processes[0].ask(doing, "batches.start", device=settings.device, **start)
        if self.about["device"] == "cpu":  # a GPU is kept busy by one
            others = [stack.enter_context(launch(spt, threads)) for _ in range(count - 1)]
            for process in others:
                process.send(doing, "batches.start", device="cpu", **start)
            for process in others:
                process.receive()
            self._processes += others

    def run(self, planned: Iterable[BatchRequest]) -> Iterator[tuple[BatchRequest, Record]]:
        idle, busy = list(self._processes), deque[tuple[DriverProcess, BatchRequest]]()
        for batch in planned:
            if not idle:
                process, done = busy.popleft()
                yield done, process.receive()
                idle.append(process)
            process, names = idle.pop(), ", ".join(cloud["path"] for cloud in batch.request["clouds"])
            doing = f"running {batch.split} batch {batch.batch} of epoch {batch.epoch} ({names})"
            process.send(doing, "batches.batch", **batch.request)
            busy.append((process, batch))
        for process, done in busy:
            yield done, process.receive()


def _worthwhile(batches: int, memory: int | None) -> int:
    fitting = (memory or free_memory(torch.device("cpu"))) // _BYTES_PER_PROCESS
    return max(min(usable_cores(), fitting, batches // _BATCHES_PER_PROCESS), 1)
