"""A whole replay: the training epochs, one pass of validation and test, and the cases."""

import time
from typing import Literal

import torch

from lidaraudit.config.training import TrainingConfig
from lidaraudit.findings import Finding, Unknown
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.account import crashes_first, result_of
from lidaraudit.replay.cases import CaseMaker
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.sizes import batch_sizes
from lidaraudit.replay.splitrun import SplitRun
from lidaraudit.replay.stage import Stages, prepare_stages
from lidaraudit.replay.store import SkeletonStore
from lidaraudit.results.replay import BatchSizes, ReplayResult
from lidaraudit.results.unknowns import unconfirmed_list

Stop = Literal["", "fail-fast", "interrupted"]

_BATCHES_AT_ONCE = 1 << 12


def replay_dataset(
    store: SkeletonStore,
    config: TrainingConfig,
    options: ReplayOptions,
    progress: Progress = quiet,
) -> ReplayResult:
    """Once batches are running, Ctrl-C gives what was found so far."""
    began, epochs = time.perf_counter(), options.epochs_of(config)
    stages = prepare_stages(store, config, options, progress)
    if stages.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(stages.device)
    runs = {
        split: SplitRun(stages, stage, epochs if split == "train" else 1, progress)
        for split, stage in stages.by_split.items()
    }
    stopped, sizes = _run_splits(runs)
    for run in runs.values():
        stages.findings += run.findings()
        stages.not_checked += run.not_checked()
        stages.unknowns += run.unknowns
    talliers = {split: run.tallier for split, run in runs.items()}
    maker = CaseMaker(stages, crashes_first(talliers.values()))
    try:
        maker.make()
        if not stopped and not maker.causes:
            stages.unknowns += _other_last_batches(stages, epochs, progress)
        _note_changes(stages, store)
    except KeyboardInterrupt:
        stopped = "interrupted"
    return result_of(
        talliers,
        runs["train"].stage.schedule if "train" in runs else None,
        config,
        options,
        device=" and ".join(sorted({name for run in runs.values() for name in run.devices})) or str(stages.device),
        generation=next((each.engine.chain.setting.rules.generation for each in stages.by_split.values()), 0),
        epochs_planned=epochs,
        stopped=stopped,
        causes=maker.causes,
        cases=maker.cases,
        findings=tuple(dict.fromkeys(stages.findings)),
        not_checked=tuple(stages.not_checked),
        unknowns=tuple(stages.unknowns),
        seconds=time.perf_counter() - began,
        full_batches=sum(run.full_batches for run in runs.values()),
        undercounted=tuple(split for split, run in runs.items() if run.undercounts),
        sizes=sizes,
        peak_device_bytes=torch.cuda.max_memory_allocated(stages.device) if stages.device.type == "cuda" else None,
    )


def _run_splits(runs: dict[str, SplitRun]) -> tuple[Stop, dict[str, BatchSizes]]:
    sizes: dict[str, BatchSizes] = {}
    try:
        stopped = any(run.run() for run in runs.values())
        for split, run in runs.items():
            if run.tallier.batches and (found := batch_sizes(run.stage, run.tallier.batches)):
                sizes[split] = found
    except KeyboardInterrupt:
        return "interrupted", sizes
    return "fail-fast" if stopped else "", sizes


def _other_last_batches(stages: Stages, epochs: int, progress: Progress) -> list[Unknown]:
    """Replay each epoch's last batch at the other sizes that it could have, up to the first failure."""
    for size in stages.other_last_batches:
        stage = stages.by_split["train"]
        schedule = stage.schedule.last_batches_of(size)
        for first, trials in schedule.blocks(epochs, _BATCHES_AT_ONCE):
            progress(f"Replaying last batches of {size}", first, epochs * schedule.per_epoch)
            for failed in stage.engine.failures(trials):
                blamed = int(trials.clouds[failed.trial, failed.centres[0].cloud if failed.centres else 0])
                return [unconfirmed_list(len(stage.paths), size, "a batch would fail", stage.paths[blamed])]
    return []


def _note_changes(stages: Stages, store: SkeletonStore) -> None:
    for path in dict.fromkeys(path for stage in stages.by_split.values() for path in stage.paths):
        if store.changed(path):
            message = "It changed or vanished during the replay, which saw its earlier content."
            stages.findings.append(Finding("unreadable-file", "error", path, message, advice="Run it again."))
