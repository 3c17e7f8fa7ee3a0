"""Which links between levels each batch still has. SPT 3 loses some whenever a selection skips a level."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lidaraudit.chain.ragged import pick


@dataclass(frozen=True)
class Links:
    """Flags of shape (batches, levels), from level 0. A link that a level does not need counts as present."""

    children: Tensor
    parent: Tensor

    @staticmethod
    def intact(batches: int, top: int, device: torch.device) -> Links:
        flags = torch.ones(batches, top + 1, dtype=torch.bool, device=device)
        return Links(flags, flags)

    @property
    def whole(self) -> Tensor:
        return (self.children & self.parent).all(1)

    @property
    def severed(self) -> Tensor:
        """Two levels have both lost the link between them, and only either's could restore the other's."""
        return (~self.parent[:, :-1] & ~self.children[:, 1:]).any(1)

    def take(self, index: Tensor) -> Links:
        return Links(pick(self.children, index), pick(self.parent, index))

    def after_selection(self, level: int, real: Tensor, lost: Mapping[int, Tensor], bottom: int) -> Links:
        """`real` marks the batches whose selection was not all nodes in order; `lost`, where a level lost a node."""
        children, parent = self.children.clone(), self.parent.clone()
        reached = real
        for below in range(level - 1, bottom - 1, -1):
            linked = reached & self.children[:, below + 1]
            parent[:, below] = torch.where(real, linked, parent[:, below])
            reached = linked & lost[max(below, 1)]
        reached = real
        for above in range(level + 1, children.shape[1]):
            linked = reached & self.parent[:, above - 1]
            children[:, above] = torch.where(real, linked, children[:, above])
            reached = linked & lost[above]
        return Links(children, parent)


def lowest(flags: Tensor) -> Tensor:
    """The first level whose flag is set, for each batch."""
    return (flags.cumsum(1) == 0).sum(1)
