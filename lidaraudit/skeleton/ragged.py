"""Tensor helpers for many lists laid end to end."""

from dataclasses import dataclass

import torch
from torch import Tensor


class OverBudgetError(Exception):
    """These batches need more rows than the workspace allows. Fewer at a time will do."""


@dataclass
class Workspace:
    """Limits the memory of one piece of work. Each large tensor is claimed here before it is made."""

    limit: float = float("inf")
    peak: int = 0

    def claim(self, rows: int) -> None:
        self.peak = max(self.peak, rows)
        if rows > self.limit:
            raise OverBudgetError

    def expand(self, starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """`range(start, start + count)` for each pair, end to end: which pair each item came from, and the items."""
        counts = counts.long()
        total = int(counts.sum())
        self.claim(total)
        owner = torch.repeat_interleave(counts, output_size=total)
        return owner, pick(starts - counts.cumsum(0) + counts, owner).add_(arange(total, counts))

    def follow(self, starts: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
        """`expand` over the given lists, where list `i` runs from `starts[i]` to `starts[i + 1]`."""
        first = pick(starts, lists)
        return self.expand(first, pick(starts[1:], lists) - first)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, several times faster on a CPU."""
    return values.index_select(0, index)


def where(mask: Tensor) -> Tensor:
    return mask.nonzero().view(-1)


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def bounds(owner: Tensor, owners: int) -> Tensor:
    """Where each owner's run starts in a sorted tensor, and where the last one ends."""
    return torch.searchsorted(owner, arange(owners + 1, owner))


def run_sums(values: Tensor, starts: Tensor) -> Tensor:
    """The sum of each run. Integers only, so that no device's order of addition shows."""
    # Columns are laid end to end, since CUDA would sum each one down its rows with a single thread.
    running = values.new_zeros(values.numel() + 1, dtype=torch.int64)
    torch.cumsum(values.t().reshape(-1), 0, dtype=torch.int64, out=running[1:])
    if values.dim() == 1:
        return pick(running, starts).diff()
    return running[starts[:, None] + arange(values.shape[1], starts) * len(values)].diff(dim=0)


def find(ordered: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each wanted value is in a sorted tensor, and if so where."""
    if not len(ordered):
        return torch.zeros_like(wanted, dtype=torch.bool), torch.zeros_like(wanted)
    place = torch.searchsorted(ordered, wanted).clamp_(max=len(ordered) - 1)
    return pick(ordered, place) == wanted, place


def paired(high: Tensor, low: Tensor) -> Tensor:
    """One sortable integer for two, where `low` fits 32 bits."""
    return torch.add(low, high, alpha=1 << 32)


def unpaired(pairs: Tensor) -> tuple[Tensor, Tensor]:
    return pairs >> 32, pairs & 0xFFFFFFFF


def smallest(key: Tensor, group: Tensor, quota: Tensor) -> Tensor:
    """A mask of each group's `quota` smallest 32-bit keys. Ties go to the earlier row.

    A histogram finds the bucket in which each quota runs out, so only that bucket is sorted.
    """
    groups = len(quota)
    bits = min(max((len(key) // max(groups, 1)).bit_length() - 3, 0), 12)
    bucket = torch.add(key >> (32 - bits), group, alpha=1 << bits)
    filled = torch.bincount(bucket, minlength=groups << bits).view(groups, 1 << bits)
    whole = filled.cumsum(1) <= quota[:, None]
    owed = quota - (filled * whole).sum(1)
    last = pick((arange(groups, key) << bits) + whole.sum(1), group)
    keep, tied = bucket < last, where(bucket == last)
    tied_group = pick(group, tied)
    order = torch.argsort(paired(tied_group, pick(key, tied)), stable=True)
    tied_group = pick(tied_group, order)
    keep[pick(tied, order)] = arange(len(tied), key) < pick(bounds(tied_group, groups)[:-1] + owed, tied_group)
    return keep
