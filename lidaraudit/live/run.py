"""A whole replay through the user's own datamodule and transforms, with the epochs and result of the modelled one."""

import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from lidaraudit import __version__
from lidaraudit.config.training import TrainingConfig
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding, Unknown
from lidaraudit.live.batches import Planned, Pool, plan
from lidaraudit.live.process import Spt
from lidaraudit.live.records import UNINSPECTED, Record, centres_of, failure_of, steps_of
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.account import crashes_first, flaw_findings, lost_clouds, result_of, schedule_of
from lidaraudit.replay.casefile import CaseFolders
from lidaraudit.replay.cases import varied_first
from lidaraudit.replay.epochs import Schedule
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.run import Stop
from lidaraudit.replay.store import SkeletonStore, key_of
from lidaraudit.replay.tally import FailedBatch, Tallier
from lidaraudit.results.replay import Case, Cause, Failure, ReplayResult
from lidaraudit.results.unknowns import LIST_FLAGS, WRITE_LIST


@dataclass(frozen=True)
class _Failed(FailedBatch):
    record: Record = field(default_factory=dict, compare=False)

    @property
    def suspects(self) -> list[int]:
        return list(dict.fromkeys(self.clouds[slot] for slot in self.record["suspects"]))


def replay_live(
    store: SkeletonStore, config: TrainingConfig, options: ReplayOptions, spt: Spt, progress: Progress = quiet
) -> ReplayResult:
    """Once batches are running, Ctrl-C gives what was found so far."""
    if options.max_batch_points:
        raise AuditError("--max-batch-points is not checked with --spt. Leave out one of them.")
    began, run = time.perf_counter(), _Run(config, options)
    run.read(store, progress)
    with ExitStack() as stack:
        pool = Pool(stack, spt, config, options, run.planned)
        stopped = run.batches(pool, progress)
    run.compare_lists(pool.about["listed"])
    causes, cases = run.cases(pool.about)
    idle = [split for split, tallier in run.talliers.items() if split != "train" and not tallier.batches]
    run.not_checked += [f"The {split} chain was not run." for split in idle]
    return result_of(
        run.talliers,
        run.schedules.get("train"),
        config,
        options,
        device=pool.about["device"],
        generation=run.generation,
        epochs_planned=run.epochs,
        stopped=stopped,
        causes=tuple(causes),
        cases=tuple(cases),
        findings=tuple(run.findings),
        not_checked=tuple(dict.fromkeys(run.not_checked)),
        unknowns=tuple(run.unknowns),
        seconds=time.perf_counter() - began,
        full_batches=sum(tallier.batches for tallier in run.talliers.values()),
    )


class _Run:
    def __init__(self, config: TrainingConfig, options: ReplayOptions) -> None:
        self.config, self.options, self.epochs = config, options, options.epochs_of(config)
        self.generation = 0
        self.schedules: dict[str, Schedule] = {}
        self.talliers: dict[str, Tallier] = {}
        self.findings: list[Finding] = []
        self.not_checked: list[str] = []
        self.unknowns: list[Unknown] = []
        self._kinds: dict[Failure, Failure] = {}

    def read(self, store: SkeletonStore, progress: Progress) -> None:
        """Damaged clouds are findings, and stay away from SPT. The sizes of the others order the buckets."""
        pack = store.load(progress)
        self.findings += flaw_findings(store.flaws, pack)
        for split, files in store.stages.items():
            paths = [file.path for file in files if file.path not in store.flaws]
            self.not_checked += lost_clouds(split, len(paths), len(files))
            if paths:
                summaries = [pack.entries[key_of(path)].summary for path in paths]
                self.generation = self.generation or summaries[0].layout.generation
                schedule = schedule_of(split, [summary.nodes[0] for summary in summaries], self.config, self.options)
                self.schedules[split], self.talliers[split] = schedule, Tallier(paths, schedule.sizes)

    @property
    def planned(self) -> dict[str, int]:
        return {split: self._passes(split) * schedule.per_epoch for split, schedule in self.schedules.items()}

    def _passes(self, split: str) -> int:
        return self.epochs if split == "train" else 1

    def batches(self, pool: Pool, progress: Progress) -> Stop:
        plans = (plan(each, self.talliers[split].paths, self._passes(split)) for split, each in self.schedules.items())
        try:
            for batch, record in pool.run(chain.from_iterable(plans)):
                self._count(batch, record)
                progress(f"Running {batch.split}", self.talliers[batch.split].batches, self.planned[batch.split])
                if self.options.fail_fast and record["outcome"] != "ok":
                    return "fail-fast"
        except KeyboardInterrupt:
            return "interrupted"
        return ""

    def _count(self, batch: Planned, record: Record) -> None:
        tallier = self.talliers[batch.split]
        tallier.add_batches(np.array([batch.members]))
        if failure := failure_of(record):
            # Messages that differ only in sizes and indices are one cause.
            failure = self._kinds.setdefault(replace(failure, exception=re.sub(r"\d+", "", failure.exception)), failure)
            when = batch.split, batch.epoch, batch.batch
            tallier.add_failure(_Failed(*when, batch.members, failure, centres_of(record), record))
        elif not record["inspected"] and (note := UNINSPECTED.format(batch.split)) not in self.not_checked:
            self.not_checked.append(note)

    def compare_lists(self, listed: dict[str, list[str]]) -> None:
        """One cloud more or fewer changes the last batch, and so the verdict."""
        for split, tallier in self.talliers.items():
            theirs, ours = ({Path(path).resolve().name for path in paths} for paths in (listed[split], tallier.paths))
            if theirs != ours or len(listed[split]) != len(tallier.paths):
                reason = (
                    f"The datamodule lists {len(listed[split]):,} {split} clouds, which are not the "
                    f"{len(tallier.paths):,} that were replayed."
                )
                self.unknowns.append(
                    Unknown(reason, f"To replay those, {WRITE_LIST}", LIST_FLAGS)
                    if split == "train"
                    else Unknown(reason, "Give the dataset that your datamodule reads, with no other cloud in it")
                )

    def cases(self, about: Record) -> tuple[list[Cause], list[Case]]:
        found = crashes_first(self.talliers.values())
        context = {"versions": {"lidaraudit": __version__, **about["versions"]}, "command": self.options.command}
        folders = CaseFolders(self.options.out, about["config"], context) if self.options.out else None
        cases: dict[FailedBatch, Case] = {}
        for cause, failed in varied_first(found):
            assert isinstance(failed, _Failed)
            if failed not in cases and len(cases) < self.options.max_cases:
                cases[failed] = self._case(failed, cause.cloud, folders)
        causes = [replace(cause, case=cases[failed].folder) if failed in cases else cause for cause, failed in found]
        return causes, list(cases.values())

    def _case(self, failed: _Failed, blamed: Path, folders: CaseFolders | None) -> Case:
        record, clouds = failed.record, tuple(self.talliers[failed.split].paths[cloud] for cloud in failed.clouds)
        when = failed.split, self.options.seed, failed.epoch, failed.batch
        failure = replace(failed.failure, exception=record["exception"])
        case = Case(None, *when, failure, clouds, blamed, failed.centres, None, steps_of(record))
        extra = {key: record[key] for key in ("stage", "device", "chain_seed", "load_seeds", "traceback")}
        try:
            return folders.save(case, "spt", extra, lambda _: None) if folders else case
        except AuditError as error:
            self.not_checked.append(f"The case of {blamed} was not saved: {error}")
            return case
