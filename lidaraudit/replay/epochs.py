"""Which clouds make up each batch of each epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lidaraudit.chain import draws
from lidaraudit.chain.batches import Trials
from lidaraudit.chain.ragged import arange
from lidaraudit.config.settings import Batching
from lidaraudit.config.training import STAGES, TrainingConfig
from lidaraudit.replay.options import ReplayOptions

_CLOUD_ORDER, _BATCH_ORDER = -2, -3  # beside the batches, which branch from their epoch as 0, 1, 2...
_MOST_PLACES = 1 << 18  # clouds in the batches of one block, whose planning is outside the workspace


def epoch_streams(seed: int, split: str, epochs: Tensor) -> Tensor:
    return draws.branch(draws.branch(draws.root(seed), STAGES.index(split)), epochs)


def batch_stream(seed: int, split: str, epoch: int, batch: int) -> Tensor:
    return draws.branch(epoch_streams(seed, split, torch.tensor([epoch], device="cpu")), batch)


@dataclass(frozen=True)
class Schedule:
    """Epochs and batches count from 0. With several processes, their batches are numbered in turn."""

    split: str
    sizes: tuple[int, ...]
    """Of the clouds, in voxels."""
    batch_size: int
    processes: int = 1
    seed: int = 0
    batching: Batching = "sequential"
    drop_last: bool = False
    bucket_batches: int = 1
    pool_buckets: int = 1
    only_last: bool = False
    """Each process has one batch in an epoch, which stands for its last."""

    @staticmethod
    def of(split: str, sizes: Sequence[int], config: TrainingConfig, options: ReplayOptions) -> "Schedule":
        common = split, tuple(sizes), config.batch_size, config.processes, options.seed
        if split != "train":
            return Schedule(*common)
        return Schedule(*common, options.batching, options.drop_last, options.bucket_batches, options.pool_buckets)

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

    def blocks(self, epochs: int, batches: int) -> Iterator[tuple[int, Trials]]:
        """Whole epochs, up to `batches` at a time, each with the number of its first batch in the run."""
        stride = max(min(batches // self.per_epoch, _MOST_PLACES // (self.dealt * self.processes)), 1)
        for first in range(0, epochs, stride):
            yield first * self.per_epoch, self.trials(first, min(first + stride, epochs))

    def trials(self, first: int, end: int) -> Trials:
        """The batches of epochs `first` to `end - 1`, on the CPU."""
        streams = epoch_streams(self.seed, self.split, torch.arange(first, end, device="cpu"))
        width = min(self.batch_size, self.dealt)
        padded = self._shuffled(streams)[:, arange(self.dealt * self.processes, streams) % len(self.sizes)]
        dealt = padded.view(-1, self.dealt, self.processes).transpose(1, 2)
        if self.batching == "bucket":
            size = torch.tensor(self.sizes, device="cpu")[dealt]
            dealt = dealt.gather(2, _order_within(size, self.bucket_batches * self.batch_size))
        spare = self.steps * width - self.dealt
        batches = torch.nn.functional.pad(dealt, (0, spare), value=-1).reshape(-1, self.processes, self.steps, width)
        if self.batching == "bucket":
            key = draws.keys(draws.branch(streams, _BATCH_ORDER)[:, None], arange(self.per_epoch, streams))
            order = _order_within(key.view(batches.shape[:3]), self.bucket_batches * self.pool_buckets)
            batches = batches.gather(2, order[..., None].expand_as(batches))
        numbers = arange(self.per_epoch, streams)
        return Trials(batches.transpose(1, 2).reshape(-1, width), draws.branch(streams[:, None], numbers).view(-1))

    def _shuffled(self, streams: Tensor) -> Tensor:
        clouds = arange(len(self.sizes), streams)
        if self.batching == "sequential":
            return clouds.expand(len(streams), -1)
        pool = self.pool_buckets * self.bucket_batches * self.batch_size * self.processes
        key = draws.keys(draws.branch(streams, _CLOUD_ORDER)[:, None], clouds)
        return _order_within(key, pool if self.batching == "bucket" else len(clouds))


def _order_within(key: Tensor, span: int) -> Tensor:
    """The order that sorts each run of `span` items along the last axis."""
    run = arange(key.shape[-1], key) // min(span, key.shape[-1])
    return torch.argsort(run << 32 | key, dim=-1, stable=True)
