"""The keys that hold a list for each node, as tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from lidaraudit.chain.ragged import Workspace, pick

ListsT = TypeVar("ListsT", bound="Lists")


def sums(values: Tensor, group: Tensor, groups: int) -> Tensor:
    return values.new_zeros((groups, *values.shape[1:])).index_add_(0, group, values)


def first_smallest(key: Tensor, group: Tensor, groups: int) -> Tensor:
    """Each group's first row with the smallest 31-bit key. Every group must have a row."""
    packed = torch.arange(len(key), device=key.device).add_(key.long() << 32)
    least = packed.new_zeros(groups).scatter_reduce_(0, group, packed, "amin", include_self=False)
    return least.bitwise_and_(0xFFFFFFFF)


@dataclass(frozen=True)
class Lists:
    """SPT's `sub`. Node after node, each owns `sizes` entries of every column."""

    sizes: Tensor
    columns: tuple[Tensor, ...]

    @staticmethod
    def of_children(parent: Tensor, parents: int) -> Lists:
        return Lists(torch.bincount(parent, minlength=parents), (torch.argsort(parent, stable=True),))

    @cached_property
    def owners(self) -> Tensor:
        return torch.repeat_interleave(self.sizes)

    def take(self: ListsT, nodes: Tensor) -> ListsT:
        sizes = pick(self.sizes, nodes)
        _, entries = Workspace().expand(pick(self.sizes.cumsum(0), nodes) - sizes, sizes)
        return replace(self, sizes=sizes, columns=tuple(pick(column, entries) for column in self.columns))


@dataclass(frozen=True)
class Overlaps(Lists):
    """SPT's `obj`. The columns are the object, the points shared with it, and its class."""

    def merged(self, parent: Tensor, parents: int) -> Overlaps:
        """The overlaps of the level above."""
        objects, counts, classes = self.columns
        names, numbers = torch.unique(objects, return_inverse=True)
        base = max(len(names), 1)
        pairs, pair = torch.unique(pick(parent, self.owners) * base + numbers, return_inverse=True)
        labels = torch.empty_like(pairs).scatter_(0, pair, classes)
        columns = pick(names, pairs % base), sums(counts, pair, len(pairs)), labels
        return Overlaps(torch.bincount(pairs // base, minlength=parents), columns)
