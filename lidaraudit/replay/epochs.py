"""Deals a split's clouds into epochs and batches, and cuts those into chunks of work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource
from lidaraudit.settings.options import Batching, Settings
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.skeleton.ragged import arange
from lidaraudit.spt.config.training import SPLITS, TrainingConfig

_CLOUD_ORDER, _BATCH_ORDER = -2, -3  # beside the batches, which branch from their epoch as 0, 1, 2...
_MOST_PLACES = 1 << 18  # clouds in the batches of one block, whose planning is outside the workspace

FIRST_CHUNK = 64
"""The spot check chooses among these batches, so this must not depend on the machine's speed."""
_PLANNED_AT_ONCE = 1 << 16
_FIXED_COSTS_PER_CHUNK = 3  # a chunk may take this many times its fixed cost, so that most of its time is work
_DISTINCT = 1.5  # sizes or times that differ by less than this factor tell nothing but noise
_TOO_SLOW_TO_DOUBLE = 8  # times the wanted seconds


def epoch_streams(seed: int, split: str, epochs: Tensor) -> Tensor:
    return draws.branch(draws.branch(draws.root(seed), SPLITS.index(split)), epochs)


def batch_stream(seed: int, split: str, epoch: int, batch: int) -> Tensor:
    return draws.branch(epoch_streams(seed, split, torch.tensor([epoch], device="cpu")), batch)


@dataclass(frozen=True)
class Schedule:
    """Says which clouds make up each batch of one split.

    Epochs and batches count from 0. With several processes, their batches are numbered in turn.
    """

    split: str
    sizes: tuple[int, ...]
    """Of the clouds, in voxels."""
    batch_size: int
    processes: int = 1
    seed: int = 0
    batching: Batching = "sequential"
    drop_last: bool = False
    bucket: int = 1
    """Batches whose clouds are sorted by size together."""
    pool: int = 1
    """Batches that are shuffled together."""
    only_last: bool = False
    """Each process has one batch in an epoch, which stands for its last."""

    @staticmethod
    def of(split: str, sizes: Sequence[int], config: TrainingConfig, settings: Settings) -> "Schedule":
        schedule = Schedule(split, tuple(sizes), config.batch_size, config.processes, settings.seed)
        if split == "train":
            bucket, pool = settings.bucket_batches, settings.bucket_batches * settings.pool_buckets
            schedule = replace(
                schedule, batching=settings.batching, drop_last=settings.drop_last, bucket=bucket, pool=pool
            )
        if not schedule.steps:
            raise AuditError(
                f"--drop-last leaves no batch: {schedule.dealt} clouds do not fill one of {config.batch_size}."
            )
        return schedule

    def last_batches_of(self, size: int) -> "Schedule":
        """The last batches alone, as they would be if another count of clouds left `size` of them over."""
        return replace(self, batch_size=size, batching="shuffle", only_last=True)

    @property
    def dealt(self) -> int:
        """Clouds per process. Torch's `DistributedSampler` repeats the first few to make them equal."""
        return -(-len(self.sizes) // self.processes)

    @property
    def steps(self) -> int:
        if self.only_last:
            return 1
        return self.dealt // self.batch_size if self.drop_last else -(-self.dealt // self.batch_size)

    @property
    def per_epoch(self) -> int:
        return self.steps * self.processes

    @property
    def last_batch(self) -> int:
        return min(self.dealt - (self.steps - 1) * self.batch_size, self.batch_size)

    def blocks(self, epochs: int, batches: int = 1 << 12) -> Iterator[tuple[int, BatchSpecs]]:
        """Whole epochs, up to `batches` at a time, each with the number of its first batch in the run."""
        stride = max(min(batches // self.per_epoch, _MOST_PLACES // (self.dealt * self.processes)), 1)
        for first in range(0, epochs, stride):
            yield first * self.per_epoch, self.specs(first, min(first + stride, epochs))

    def specs(self, first: int, end: int) -> BatchSpecs:
        """The batches of epochs `first` to `end - 1`, on the CPU."""
        streams = epoch_streams(self.seed, self.split, torch.arange(first, end, device="cpu"))
        width = min(self.batch_size, self.dealt)
        padded = self._shuffled(streams)[:, arange(self.dealt * self.processes, streams) % len(self.sizes)]
        dealt = padded.view(-1, self.dealt, self.processes).transpose(1, 2)
        if self.batching == "bucket":
            size = torch.tensor(self.sizes, device="cpu")[dealt]
            dealt = dealt.gather(2, _order_within(size, self.bucket * self.batch_size))
        spare = self.steps * width - self.dealt
        batches = torch.nn.functional.pad(dealt, (0, spare), value=-1).reshape(-1, self.processes, self.steps, width)
        if self.batching == "bucket":
            key = draws.keys(draws.branch(streams, _BATCH_ORDER)[:, None], arange(self.per_epoch, streams))
            order = _order_within(key.view(batches.shape[:3]), self.pool)
            batches = batches.gather(2, order[..., None].expand_as(batches))
        numbers = arange(self.per_epoch, streams)
        return BatchSpecs(batches.transpose(1, 2).reshape(-1, width), draws.branch(streams[:, None], numbers).view(-1))

    def _shuffled(self, streams: Tensor) -> Tensor:
        clouds = arange(len(self.sizes), streams)
        if self.batching == "sequential":
            return clouds.expand(len(streams), -1)
        pool = self.pool * self.batch_size * self.processes
        key = draws.keys(draws.branch(streams, _CLOUD_ORDER)[:, None], clouds)
        return _order_within(key, pool if self.batching == "bucket" else len(clouds))


def _order_within(key: Tensor, span: int) -> Tensor:
    """The order that sorts each run of `span` items along the last axis."""
    run = arange(key.shape[-1], key) // min(span, key.shape[-1])
    return torch.argsort(run << 32 | key, dim=-1, stable=True)


class Chunk(NamedTuple):
    """Some consecutive batches of a run."""

    first: int
    """The number of its first batch in the run."""
    specs: BatchSpecs


@dataclass(frozen=True)
class SplitPlan:
    """One split's usable clouds and their epochs. Clouds are numbered as in `sources`."""

    sources: tuple[CloudSource, ...]
    schedule: Schedule

    @property
    def split(self) -> str:
        return self.schedule.split

    @cached_property
    def paths(self) -> tuple[Path, ...]:
        return tuple(source.path for source in self.sources)


class Chunker:
    """Cuts a split's epochs into chunks that each take about the same time. No result depends on the cuts."""

    def __init__(self, schedule: Schedule, epochs: int) -> None:
        self._schedule, self._epochs, self._size = schedule, epochs, FIRST_CHUNK
        self._earlier: tuple[int, float] | None = None  # the batches and seconds of a chunk to compare with
        self._fixed_cost: float | None = None

    def __iter__(self) -> Iterator[Chunk]:
        for first, block in self._schedule.blocks(self._epochs, _PLANNED_AT_ONCE):
            done = 0
            while done < len(block):
                specs = block[done : done + self._size]
                yield Chunk(first + done, specs)
                done += len(specs)

    def pace(self, batches: int, seconds: float, wanted: float) -> None:
        """Size the next runs to take `wanted` seconds, given that `batches` took `seconds`.

        Part of that time is the same for any size, such as the waits for a busy GPU. Smaller runs would only pay it
        more often, so runs take longer than `wanted` when it is large.
        """
        self._estimate_fixed_cost(batches, seconds)
        if self._fixed_cost is None and seconds > wanted:  # it takes a second size to tell why this one was slow
            self._size = 2 * batches if seconds < _TOO_SLOW_TO_DOUBLE * wanted else max(batches // 2, 1)
            return
        target = max(wanted, _FIXED_COSTS_PER_CHUNK * (self._fixed_cost or 0))
        least = self._size if seconds <= target else self._size // 4
        self._size = max(min(int(batches * target / seconds), 8 * self._size), least, 1)

    def _estimate_fixed_cost(self, batches: int, seconds: float) -> None:
        """The seconds for no batches, on the line through this timing and an earlier one."""
        if self._earlier:
            (few, few_took), (many, many_took) = sorted([self._earlier, (batches, seconds)])
            if many >= _DISTINCT * few:
                per_batch = (many_took - few_took) / (many - few)
                self._fixed_cost = max(min(few_took - few * per_batch, many_took), 0)
            elif max(few_took, many_took) < _DISTINCT * min(few_took, many_took):
                return  # keep the earlier one, so that small changes of size add up
        self._earlier = batches, seconds
