"""A split's batches on a cluster. Each worker maps the skeleton pack, and keeps its engine between tasks."""

import ctypes
import platform
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.skeletons import Skeletons
from lidaraudit.cluster.connection import Cluster
from lidaraudit.cluster.remote import Kept
from lidaraudit.errors import AuditError, device_fault, unusable_device
from lidaraudit.formats.pack import open_pack
from lidaraudit.replay.chunks import Chunk, Cutter
from lidaraudit.replay.engine import Engine, Failed
from lidaraudit.replay.machine import default_budget, device_for
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.stage import Stage

_PER_WORKER = 4  # tasks in flight, so that the others go on while the oldest is waited for
_SECONDS_PER_TASK = 1.0  # against the few milliseconds that Dask spends on one
_TURN = threading.Lock()  # a worker has one device, and its engine has threads of its own
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Recipe:
    """How a worker makes the client's engine."""

    split: str
    chain: Chain
    folder: Path
    clouds: np.ndarray
    """Places among the pack's sorted keys. The keys themselves would make every task large."""
    device: str
    memory: int | None

    @staticmethod
    def of(stage: Stage, device: str, memory: int | None) -> "Recipe":
        pack, keys = stage.engine.skeletons.pack, stage.engine.skeletons.keys
        place = {key: at for at, key in enumerate(sorted(pack.entries))}
        clouds = np.array([place[key] for key in keys], np.int32)
        return Recipe(stage.split, stage.engine.chain, pack.folder.absolute(), clouds, device, memory)

    def engine(self, memory_limit: int | None) -> Engine:
        if not (pack := open_pack(self.folder)):
            raise AuditError(
                f"It cannot read the skeletons in {self.folder}. "
                "Set LIDARAUDIT_CACHE_DIR to a folder that the client and every worker share."
            )
        device, keys = device_for(self.device, pack), sorted(pack.entries)
        skeletons = Skeletons(pack, [keys[at] for at in self.clouds], device)
        return Engine(self.chain, skeletons, self.memory or default_budget(device, memory_limit))


class Answer(NamedTuple):
    failures: list[Failed]
    device: str
    seconds: float
    note: str = ""
    """For the report, when the worker's CPU took over from its GPU."""


def cluster_chunks(
    cluster: Cluster, stage: Stage, cutter: Cutter, options: ReplayOptions
) -> Generator[Chunk, None, None]:
    """In order, whichever worker ends first. Closing the generator withdraws the tasks in flight."""
    recipe = Recipe.of(stage, cluster.device, options.memory)
    pieces: Iterator[tuple[int, Trials]] = iter(cutter)
    running: deque[tuple[int, Trials, Future[bytes]]] = deque()
    try:
        while True:
            for first, trials in islice(pieces, max(_PER_WORKER * cluster.workers - len(running), 0)):
                # As arrays, since a slice of a tensor pickles with all of its storage.
                future = cluster.submit(_judge, recipe, trials.clouds.numpy(), trials.streams.numpy())
                running.append((first, trials, future))
            if not running:
                return
            first, trials, future = running[0]
            answer = cluster.result(future)
            running.popleft()
            if answer is None:
                yield Chunk(first, trials, stage.engine.failures(trials), str(stage.engine.skeletons.device))
                continue
            if answer.note:
                cluster.device_notes.add(answer.note)
            cutter.pace(len(trials), answer.seconds, _SECONDS_PER_TASK)
            yield Chunk(first, trials, answer.failures, answer.device)
    finally:
        for *_, future in running:
            future.cancel()


def _judge(kept: Kept, recipe: Recipe, clouds: np.ndarray, streams: np.ndarray) -> Answer:
    """The task that a worker runs."""
    from distributed import get_worker

    worker, trials = get_worker(), Trials(torch.from_numpy(clouds), torch.from_numpy(streams))
    limit = worker.memory_manager.memory_limit
    with _TURN:
        threads = torch.get_num_threads()
        torch.set_num_threads(worker.state.nthreads)  # Dask holds libraries to one thread
        try:
            if not kept.gpu_fault and (answer := _answer_unless_gpu_fails(kept, recipe, trials, limit)):
                return answer
            note = f"The Dask worker {worker.address} could not use its GPU, so it used its CPU: {kept.gpu_fault}."
            return _answer(kept, replace(recipe, device="cpu"), trials, limit)._replace(note=note)
        finally:
            torch.set_num_threads(threads)


def _answer_unless_gpu_fails(kept: Kept, recipe: Recipe, trials: Trials, memory_limit: int | None) -> Answer | None:
    try:
        return _answer(kept, recipe, trials, memory_limit)
    except Exception as error:
        if not (cause := device_fault(error)):
            raise
        if recipe.device != "auto":
            raise unusable_device(recipe.device, cause) from error
    kept.gpu_fault = cause
    kept.engines.clear()
    return None


def _answer(kept: Kept, recipe: Recipe, trials: Trials, memory_limit: int | None) -> Answer:
    if not (engine := kept.engines.get(key := (recipe.folder, recipe.split))):
        _keep_freed_memory()
        kept.engines.clear()  # splits run one after another, and each has its own copy on the device
        engine = kept.engines[key] = recipe.engine(memory_limit)
    began, failures = time.perf_counter(), engine.failures(trials)
    return Answer(failures, str(engine.skeletons.device), time.perf_counter() - began)


def _keep_freed_memory() -> None:
    """Dask has glibc hand each freed tensor back to the kernel, and faulting them in again outweighs the replay."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
