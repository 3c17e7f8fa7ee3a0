"""Run a replay's batches in as many of the user's interpreters as pay off, and hand them back in order."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lidaraudit.chain import draws
from lidaraudit.config.compose import compose
from lidaraudit.config.training import TrainingConfig
from lidaraudit.live.process import Process, Spt, launch
from lidaraudit.live.records import STAGES, Record
from lidaraudit.replay.epochs import Schedule
from lidaraudit.replay.machine import free_memory
from lidaraudit.replay.options import ReplayOptions

_PLANNED_AT_ONCE = 1024
_BATCHES_PER_PROCESS = 100  # fewer do not repay the seconds that importing SPT takes
_BYTES_PER_PROCESS = 4 << 30  # SPT, and a batch of the largest tiles that it trains on


@dataclass(frozen=True)
class Planned:
    split: str
    epoch: int
    batch: int
    members: tuple[int, ...]
    request: dict[str, Any]


def plan(schedule: Schedule, paths: Sequence[Path], epochs: int) -> Iterator[Planned]:
    """The batches of the modelled replay. Each one's seeds come from its stream."""
    for first, trials in schedule.blocks(epochs, _PLANNED_AT_ONCE):
        seeds = draws.keys(trials.streams[:, None], torch.arange(trials.clouds.shape[1] + 1)).tolist()
        for number, (row, (seed, *load_seeds)) in enumerate(zip(trials.clouds.tolist(), seeds, strict=True), first):
            epoch, batch = divmod(number, schedule.per_epoch)
            members = tuple(cloud for cloud in row if cloud >= 0)
            clouds = [{"path": str(paths[at].absolute()), "load_seed": load_seeds[i]} for i, at in enumerate(members)]
            request = {"stage": STAGES[schedule.split][0], "epoch": epoch, "clouds": clouds, "seed": seed}
            yield Planned(schedule.split, epoch, batch, members, request)


class Pool:
    """The processes end with `stack`."""

    def __init__(
        self, stack: ExitStack, spt: Spt, config: TrainingConfig, options: ReplayOptions, batches: dict[str, int]
    ) -> None:
        """`batches` counts each split's."""
        tree = compose(config.source, config.overrides)
        doing, start = "building the datamodule", {"config": tree, "trusted": True, "splits": list(batches)}
        count = options.workers or _worthwhile(sum(batches.values()), options.memory)
        threads = 1 if count > 1 else None
        self._processes = [stack.enter_context(launch(spt, threads))]
        self.about = self._processes[0].ask(doing, "start", device=options.device, **start)
        if self.about["device"] == "cpu":  # a GPU is kept busy by one
            others = [stack.enter_context(launch(spt, threads)) for _ in range(count - 1)]
            for process in others:
                process.send(doing, "start", device="cpu", **start)
            for process in others:
                process.receive()
            self._processes += others

    def run(self, planned: Iterable[Planned]) -> Iterator[tuple[Planned, Record]]:
        idle, busy = list(self._processes), deque[tuple[Process, Planned]]()
        for batch in planned:
            if not idle:
                process, done = busy.popleft()
                yield done, process.receive()
                idle.append(process)
            process, names = idle.pop(), ", ".join(cloud["path"] for cloud in batch.request["clouds"])
            doing = f"running {batch.split} batch {batch.batch} of epoch {batch.epoch} ({names})"
            process.send(doing, "batch", **batch.request)
            busy.append((process, batch))
        for process, done in busy:
            yield done, process.receive()


def _worthwhile(batches: int, memory: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = (memory or free_memory(torch.device("cpu"))) // _BYTES_PER_PROCESS
    return max(min(cores, fitting, batches // _BATCHES_PER_PROCESS), 1)
