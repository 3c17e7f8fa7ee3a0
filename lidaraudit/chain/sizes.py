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
    """How many of a group's members `SampleSubNodes` and `SampleEdges` keep."""

    n_min: int
    n_max: int

    def of(self, size: Tensor) -> Tensor:
        if self.n_max:
            table = _tanh_table(self.n_max, size.device)
            wanted = pick(table, size.clamp(max=len(table) - 1))
        else:
            wanted = size.double().sqrt().round().long()
        return torch.minimum(wanted.clamp_(min=self.n_min), size)


@cache
def _tanh_table(n_max: int, device: torch.device) -> Tensor:
    # In float32, as SPT has it, tanh is exactly 1 from about 9 up.
    size = torch.arange(10 * n_max + 1, device="cpu")
    return (n_max * torch.tanh(size / n_max)).floor().long().to(device)


@dataclass(frozen=True)
class Sizes:
    """The stored sizes, or `counted` ones with a row per present node, put through each quota in turn."""

    counted: Tensor | None = None
    quotas: tuple[Quota, ...] = ()

    def of(self, stored: Tensor, node: Tensor) -> Tensor:
        size = pick(stored, node).long() if self.counted is None else self.counted
        for quota in self.quotas:
            size = quota.of(size)
        return size

    def take(self, rows: Tensor) -> Sizes:
        return self if self.counted is None else replace(self, counted=pick(self.counted, rows))
