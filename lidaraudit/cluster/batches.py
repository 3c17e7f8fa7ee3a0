"""A split's batches on a cluster. Each worker maps the skeleton pack, and keeps its engine between tasks."""

import ctypes
import platform
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.skeletons import Skeletons
from lidaraudit.cluster.connection import Cluster
from lidaraudit.cluster.remote import Kept
from lidaraudit.errors import AuditError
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
    def of(stage: Stage, options: ReplayOptions) -> "Recipe":
        pack, keys = stage.engine.skeletons.pack, stage.engine.skeletons.keys
        place = {key: at for at, key in enumerate(sorted(pack.entries))}
        clouds = np.array([place[key] for key in keys], np.int32)
        return Recipe(stage.split, stage.engine.chain, pack.folder.absolute(), clouds, options.device, options.memory)

    def engine(self, memory_limit: int | None) -> Engine:
        if not (pack := open_pack(self.folder)):
            raise AuditError(
                f"It cannot read the skeletons in {self.folder}. "
                "Set LIDARAUDIT_CACHE_DIR to a folder that the client and every worker share."
            )
        device, keys = device_for(self.device, pack), sorted(pack.entries)
        skeletons = Skeletons(pack, [keys[at] for at in self.clouds], device)
        return Engine(self.chain, skeletons, self.memory or default_budget(device, memory_limit))


def cluster_chunks(
    cluster: Cluster, stage: Stage, cutter: Cutter, options: ReplayOptions
) -> Generator[Chunk, None, None]:
    """In order, whichever worker ends first. Closing the generator withdraws the tasks in flight."""
    recipe = Recipe.of(stage, options)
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
            failures, device, seconds = answer
            cutter.pace(len(trials), seconds, _SECONDS_PER_TASK)
            yield Chunk(first, trials, failures, device)
    finally:
        for *_, future in running:
            future.cancel()


def _judge(kept: Kept, recipe: Recipe, clouds: np.ndarray, streams: np.ndarray) -> tuple[list[Failed], str, float]:
    """On a worker: the failures, the device, and the seconds that they took."""
    from distributed import get_worker

    worker = get_worker()
    with _TURN:
        threads = torch.get_num_threads()
        torch.set_num_threads(worker.state.nthreads)  # Dask holds libraries to one thread
        try:
            if not (engine := kept.engines.get(recipe.split)):
                _keep_freed_memory()
                kept.engines.clear()  # splits run one after another, and each has its own copy on the device
                engine = kept.engines[recipe.split] = recipe.engine(worker.memory_manager.memory_limit)
            began = time.perf_counter()
            failures = engine.failures(Trials(torch.from_numpy(clouds), torch.from_numpy(streams)))
            return failures, str(engine.skeletons.device), time.perf_counter() - began
        finally:
            torch.set_num_threads(threads)


def _keep_freed_memory() -> None:
    """Dask has glibc hand each freed tensor back to the kernel, and faulting them in again outweighs the replay."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
