"""Judges chunks of batches with the skeleton engine, here or on a Dask worker, which builds the same engine."""

import ctypes
import platform
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lidaraudit.errors import AuditError, device_fault, unusable_device
from lidaraudit.parallel.remote import WorkerState
from lidaraudit.replay.epochs import Chunk
from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.skeleton.archive import open_archive
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.device import default_budget, device_for
from lidaraudit.skeleton.engine import Engine, FailedSpec
from lidaraudit.skeleton.skeletons import Skeletons

_TURN = threading.Lock()  # a worker has one device, and its engine has threads of its own
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class EngineRecipe:
    """All that a remote worker needs to build the same engine as the client's."""

    split: str
    chain: Chain
    folder: Path
    clouds: np.ndarray
    """Places among the archive's sorted keys. The keys themselves would make every task large."""
    device: str
    memory: int | None

    @staticmethod
    def of(prepared: PreparedSplit, device: str, memory: int | None) -> "EngineRecipe":
        archive, keys = prepared.engine.skeletons.archive, prepared.engine.skeletons.keys
        place = {key: at for at, key in enumerate(sorted(archive.entries))}
        clouds = np.array([place[key] for key in keys], np.int32)
        return EngineRecipe(prepared.split, prepared.engine.chain, archive.folder.absolute(), clouds, device, memory)

    def engine(self, memory_limit: int | None) -> Engine:
        if not (archive := open_archive(self.folder)):
            raise AuditError(
                f"It cannot read the skeletons in {self.folder}. "
                "Set LIDARAUDIT_CACHE_DIR to a folder that the client and every worker share."
            )
        device, keys = device_for(self.device, archive), sorted(archive.entries)
        skeletons = Skeletons(archive, [keys[at] for at in self.clouds], device)
        return Engine(self.chain, skeletons, self.memory or default_budget(device, memory_limit))


class JudgedChunk(NamedTuple):
    """The batches of a chunk that fail on the skeleton."""

    failures: list[FailedSpec]
    device: str
    seconds: float
    note: str = ""
    """For the report, when the worker's CPU took over from its GPU."""


def judge_chunk(engine: Engine, specs: BatchSpecs) -> JudgedChunk:
    began, failures = time.perf_counter(), engine.failures(specs)
    return JudgedChunk(failures, str(engine.skeletons.device), time.perf_counter() - began)


def judge_on_worker(state: WorkerState, chunk: Chunk, recipe: EngineRecipe) -> JudgedChunk:
    """The task that a worker runs."""
    from distributed import get_worker

    worker, specs = get_worker(), chunk.specs
    limit = worker.memory_manager.memory_limit
    with _TURN:
        threads = torch.get_num_threads()
        torch.set_num_threads(worker.state.nthreads)  # Dask holds libraries to one thread
        try:
            if not state.gpu_fault and (answer := _answer_unless_gpu_fails(state, recipe, specs, limit)):
                return answer
            note = f"The Dask worker {worker.address} could not use its GPU, so it used its CPU: {state.gpu_fault}."
            return _answer(state, replace(recipe, device="cpu"), specs, limit)._replace(note=note)
        finally:
            torch.set_num_threads(threads)


def _answer_unless_gpu_fails(
    state: WorkerState, recipe: EngineRecipe, specs: BatchSpecs, memory_limit: int | None
) -> JudgedChunk | None:
    try:
        return _answer(state, recipe, specs, memory_limit)
    except Exception as error:
        if not (cause := device_fault(error)):
            raise
        if recipe.device != "auto":
            raise unusable_device(recipe.device, cause) from error
    state.gpu_fault = cause
    state.engines.clear()
    return None


def _answer(state: WorkerState, recipe: EngineRecipe, specs: BatchSpecs, memory_limit: int | None) -> JudgedChunk:
    if not (engine := state.engines.get(key := (recipe.folder, recipe.split))):
        _keep_freed_memory()
        state.engines.clear()  # splits run one after another, and each has its own copy on the device
        engine = state.engines[key] = recipe.engine(memory_limit)
    return judge_chunk(engine, specs)


def _keep_freed_memory() -> None:
    """Dask has glibc hand each freed tensor back to the kernel, and faulting them in again outweighs the replay."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
