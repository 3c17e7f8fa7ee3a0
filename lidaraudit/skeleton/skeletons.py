"""The skeletons of a dataset, as tensors on one device."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lidaraudit.skeleton.archive import ArchiveEntry, SkeletonArchive, column_name, side_key
from lidaraudit.skeleton.build import BLOCK
from lidaraudit.skeleton.ragged import Workspace, arange, pick, where


@dataclass(frozen=True)
class Ball:
    """The regions that some crops search: spheres, or upright cylinders when `axes` is 2.

    Distances are float32 and element-wise, as in SPT.
    """

    centre: Tensor
    squared_radius: Tensor
    axes: int


class SkeletonLevel:
    """One level of every cloud. A node's number is its row in the archive."""

    def __init__(
        self, archive: SkeletonArchive, entries: Sequence[ArchiveEntry], level: int, device: torch.device
    ) -> None:
        self._archive, self._entries, self._level, self._device = archive, entries, level, device
        self.start = self._starts("stored")
        self.count = torch.tensor([entry.summary.nodes[level] for entry in entries], device=device)
        self.edges = torch.tensor([entry.summary.edges[level] for entry in entries], device=device)
        self._first_group = self._starts("group_box")

    def __getitem__(self, name: str) -> Tensor:
        """A column of `formats.skeleton`. On a CPU it stays mapped from its file."""
        column, loaded = column_name(self._level, name), self._archive.loaded
        if (key := (str(self._device), column)) not in loaded:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                mapped = torch.from_numpy(np.asarray(self._archive.columns[column]))
            loaded[key] = mapped.to(self._device)
        return loaded[key]

    def _starts(self, name: str) -> Tensor:
        column = column_name(self._level, name)
        return torch.tensor([entry.starts[column] for entry in self._entries], device=self._device)

    def positions(self, node: Tensor) -> Tensor:
        return self["pos"][node // BLOCK, :, node % BLOCK]

    def labels(self, cloud: Tensor, node: Tensor) -> Tensor:
        return pick(self[self._labels], node + pick(self._label_shift, cloud))

    @cached_property
    def _labels(self) -> str:
        return f"labels_{self._entries[0].summary.classes}"

    @cached_property
    def _label_shift(self) -> Tensor:
        # Clouds with other labels, or none, have no rows in this column.
        return self._starts(self._labels) - self.start

    def groups_near(self, ball: Ball, cloud: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        """The groups of blocks in each ball's cloud that it may reach into: the ball, and the group."""
        groups = pick(self.count, cloud) // BLOCK**2 + 1
        return _touching(ball, *workspace.expand(pick(self._first_group, cloud), groups), self["group_box"])

    def blocks_near(self, ball: Ball, cloud: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
        """The blocks of each ball's cloud that it may reach into: the ball, and the block."""
        query, group = self.groups_near(ball, cloud, workspace)
        owner, block = workspace.expand(pick(self["group_start"], group), pick(self["group_blocks"], group))
        return _touching(ball, pick(query, owner), block, self["block_box"])

    def within(self, ball: Ball, cloud: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor, Tensor]:
        """The nodes of each ball's cloud that are in it or on it, in order: ball, node and squared distance."""
        query, block = self.blocks_near(ball, cloud, workspace)
        workspace.claim(len(block) * BLOCK // 2)
        offset = pick(self["pos"], block)[:, : ball.axes].sub_(pick(ball.centre, query)[:, : ball.axes, None])
        squared = _squared_length(offset)
        inside = where((squared <= pick(ball.squared_radius, query)[:, None]).view(-1))
        row = inside >> BLOCK.bit_length() - 1
        node = pick((block - arange(len(block), block)) * BLOCK, row).add_(inside)
        return pick(query, row), node, pick(squared.reshape(-1), inside)


def _squared_length(offset: Tensor) -> Tensor:
    squares = offset.mul_(offset).unbind(1)
    total = squares[0] + squares[1]
    return total.add_(squares[2]) if len(squares) == 3 else total


def _touching(ball: Ball, query: Tensor, box: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    # Rounding is monotonic, so a box never seems farther than a node inside it.
    corners, centre = pick(boxes, box), pick(ball.centre, query)
    axes = [
        centre[:, axis].clamp(corners[:, axis], corners[:, 3 + axis]) - centre[:, axis] for axis in range(ball.axes)
    ]
    near = where(_squared_length(torch.stack(axes).T) <= pick(ball.squared_radius, query))
    return pick(query, near), pick(box, near)


class Skeletons:
    """The skeletons of one split, numbered in the order of `keys`. They share a generation and a number of levels."""

    def __init__(
        self, archive: SkeletonArchive, keys: Sequence[str], device: torch.device, side: bool | None = None
    ) -> None:
        """With a `side`, each cloud has only the voxels whose `is_val` has that value. One with no mask stays whole."""
        entries = [archive.entries[key] for key in keys]
        if side is not None:
            entries = [archive.entries.get(side_key(key, side), archive.entries[key]) for key in keys]
        self.archive, self.keys, self.device, self.side = archive, keys, device, side
        self._other_sides: dict[bool | None, Skeletons] = {}
        self.summaries = [entry.summary for entry in entries]
        self.top = len(self.summaries[0].nodes) - 1
        self.levels = {level: SkeletonLevel(archive, entries, level, device) for level in range(1, self.top + 1)}
        self.offset, self.area, self.core = (
            torch.tensor([getattr(summary, name) for summary in self.summaries], dtype=torch.float64, device=device)
            for name in ("offset", "area", "core")
        )

    def on_side(self, side: bool | None) -> "Skeletons":
        """The same clouds, with one side of each or, with None, whole."""
        if side == self.side:
            return self
        if side not in self._other_sides:
            self._other_sides[side] = Skeletons(self.archive, self.keys, self.device, side)
        return self._other_sides[side]

    @property
    def whole(self) -> "Skeletons":
        return self.on_side(None)

    @cached_property
    def voxels(self) -> Tensor:
        return torch.tensor([summary.nodes[0] for summary in self.summaries], device=self.device)

    @cached_property
    def lacks_mask(self) -> Tensor:
        return torch.tensor([side_key(key, True) not in self.archive.entries for key in self.keys], device=self.device)

    @property
    def may_fail_selection(self) -> bool:
        """Some cloud has no voxel on this side, or no mask."""
        return self.side is not None and bool((self.lacks_mask | (self.voxels == 0)).any())

    def world(self, level: int, cloud: Tensor, node: Tensor) -> Tensor:
        return self.levels[level].positions(node) + pick(self.offset, cloud)

    def nodes_of(self, level: int, cloud: int) -> Tensor:
        start = self.levels[level].start
        return arange(self.summaries[cloud].nodes[level], start) + start[cloud]

    def positions_of(self, level: int, cloud: int) -> np.ndarray:
        return self.levels[level].positions(self.nodes_of(level, cloud)).cpu().numpy()
