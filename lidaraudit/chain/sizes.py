"""How many voxels each level-1 node has left, worked out only for the nodes that a crop reaches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from lidaraudit.chain.ragged import pick

MAX_BOUND = 1_000_000
"""The largest `n_max`. Stock configs use 128."""


@dataclass(frozen=True)
class Quota:
    """How many of a group's members `SampleSubNodes` and `SampleEdges` keep. `0 <= n_min <= n_max`."""

    n_min: int
    n_max: int

    def of(self, size: Tensor) -> Tensor:
        if not self.n_max:
            return size.double().sqrt_().round_().long()
        table = _tanh_table(self, size.device)
        return pick(table, size.clamp(max=len(table) - 1))


@cache
def _tanh_table(quota: Quota, device: torch.device) -> Tensor:
    # In float32, as SPT has it, tanh is exactly 1 from about 9 up.
    size = torch.arange(10 * quota.n_max + 1, device="cpu")
    wanted = (quota.n_max * torch.tanh(size / quota.n_max)).floor().long()
    return wanted.clamp(min=quota.n_min).minimum(size).to(device)


@dataclass(frozen=True)
class Sizes:
    """The stored sizes, or `counted` ones with a row per present node, put through each quota in turn."""

    counted: Tensor | None = None
    quotas: tuple[Quota, ...] = ()

    def of(self, stored: Tensor, node: Tensor) -> Tensor:
        size = pick(stored, node) if self.counted is None else self.counted
        for quota in self.quotas:
            size = quota.of(size)
        return size.long()

    def take(self, rows: Tensor) -> Sizes:
        return self if self.counted is None else replace(self, counted=pick(self.counted, rows))
