"""The weights by which SPT draws crop centres and the segments to keep."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lidaraudit.chain import draws
from lidaraudit.chain.batches import Batches
from lidaraudit.chain.ragged import pick, run_sums
from lidaraudit.chain.selection import needing_parents


@dataclass(frozen=True)
class Weights:
    """Each node weighs 1, and each kind of weight that is on shares out 1 more among a batch's nodes."""

    by_size: bool = False
    by_class: bool = False

    @property
    def kinds(self) -> int:
        return self.by_size + self.by_class

    def checked(self, batches: Batches, level: int) -> Batches:
        return needing_parents(batches, 1, level, "dim") if self.by_size else batches

    def order(self, batches: Batches, level: int, key: Tensor) -> Tensor:
        """From each row's uniform key, one that sorts the rows as SPT would draw them."""
        return draws.race(key, self.of(batches, level)) if self.kinds else key

    def of(self, batches: Batches, level: int) -> Tensor:
        starts, batch = batches.row_bounds(level), batches.batch_of(level)
        weight = torch.ones_like(batch, dtype=torch.float64)
        for wanted, scores in ((self.by_size, _size_scores), (self.by_class, _class_scores)):
            if wanted:
                score = scores(batches, level)
                weight += score.double().div_(pick(run_sums(score, starts).clamp_(min=1).double(), batch))
        return weight


def size_score(size: Tensor) -> Tensor:
    # Rounding to an integer absorbs the last bits of pow, in which devices differ.
    return size.double().pow_(0.333).mul_(256).round_().long()


def _size_scores(batches: Batches, level: int) -> Tensor:
    size = batches.voxels(batches.node_size if batches.setting.rules.weighs_by_node_size else None)
    for below in range(1, level):
        size = size.new_zeros(len(batches.rows[below + 1])).index_add_(0, batches.parent_rows(below), size)
    return size_score(size)


def _class_scores(batches: Batches, level: int) -> Tensor:
    rows = batches.rows[level]
    batches.workspace.claim(len(rows) * batches.skeletons.summaries[0].classes // 4)
    labels = batches.skeletons.levels[level].labels(pick(batches.parts.cloud, rows.part), rows.node)
    rarity = run_sums(labels, batches.row_bounds(level)).double().sqrt_().add_(1).reciprocal_().mul_(1 << 32).long()
    return (pick(rarity, batches.batch_of(level)) * (labels > 0)).amax(1)
