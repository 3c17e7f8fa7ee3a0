"""Many batches at one point of the chain, as rows of the skeletons' nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lidaraudit.formats.cloud import Generation
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.ragged import Workspace, arange, bounds, paired, pick, run_sums, where
from lidaraudit.skeleton.skeletons import Skeletons


@dataclass(frozen=True)
class SamplingRules:
    """The ways in which SPT's generations select nodes differently. `spt/chain.py` has the values."""

    generation: Generation
    shuffles_clouds: bool
    """Clouds take their turns at giving centres in random order."""
    crops_across_clouds: bool
    """A radius crop compares stored positions across all the clouds of the batch."""
    includes_radius: bool
    """A node exactly at the radius is inside the crop."""
    loses_links: bool
    """A selection leaves alone a level that loses no node, and the next level along then loses its link."""
    weighs_by_node_size: bool
    """`by_size` reads `node_size` where there is one, whatever was sampled since."""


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
class VoxelCounts:
    """The voxels that each level-1 node has left, worked out only when asked for.

    They are the stored sizes, or `counted` ones with a row for each present node, put through each quota in turn.
    """

    counted: Tensor | None = None
    quotas: tuple[Quota, ...] = ()
    column: str = "size"
    """Of the skeleton, for the stored sizes."""

    def of(self, stored: Tensor, node: Tensor) -> Tensor:
        size = pick(stored, node) if self.counted is None else self.counted
        for quota in self.quotas:
            size = quota.of(size)
        return size.long()

    def take(self, rows: Tensor) -> VoxelCounts:
        return self if self.counted is None else replace(self, counted=pick(self.counted, rows))


@dataclass(frozen=True)
class CloudTraits:
    """What a chain has to know about the clouds, as the config loads them."""

    rules: SamplingRules
    top: int
    bottom: int = 0
    has_labels: bool = False
    has_instances: bool = False
    has_node_size: bool = False
    stores_mask: bool = False
    """Some cloud has `is_val`."""
    loads_mask: bool = False
    casts_mask: bool = False
    """The user's code makes `is_val` boolean once it is loaded, which SPT itself does not."""
    loads_raw_points: bool = False
    """Level 0 is loaded with its `sub`."""


@dataclass(frozen=True)
class BatchSpecs:
    """Says which batches to run: the clouds of each, and the random stream that decides all its draws."""

    clouds: Tensor
    """One row per batch. A short batch ends in -1."""
    streams: Tensor

    def __len__(self) -> int:
        return len(self.streams)

    def __getitem__(self, index: slice | Tensor) -> BatchSpecs:
        return BatchSpecs(self.clouds[index], self.streams[index])

    def to(self, device: torch.device) -> BatchSpecs:
        return BatchSpecs(self.clouds.to(device), self.streams.to(device))

    def members(self, batch: int) -> list[int]:
        """The clouds of one batch."""
        return [cloud for cloud in self.clouds[batch].tolist() if cloud >= 0]

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays, since a slice of a tensor pickles with all of its storage.
        return BatchSpecs.of_arrays, (self.clouds.numpy(), self.streams.numpy())

    @staticmethod
    def of_arrays(clouds: np.ndarray, streams: np.ndarray) -> BatchSpecs:
        return BatchSpecs(torch.from_numpy(clouds), torch.from_numpy(streams))


@dataclass(frozen=True)
class Parts:
    """The separate graphs that make up some batches. No edge joins two parts.

    A part is one cloud of a batch or, after disjoint crops, one crop's share of one cloud.
    """

    batch: Tensor
    cloud: Tensor
    slot: Tensor
    """The cloud's place in its batch."""
    group: Tensor
    """SPT's `batch` attribute: the slot, or the crop once crops are concatenated."""
    label: Tensor
    """Tells the parts of a batch apart in random draws."""


@dataclass(frozen=True)
class Rows:
    """The nodes present at one level, sorted by part and then by node."""

    part: Tensor
    node: Tensor
    parent: Tensor | None
    """A row of the level above."""
    edges: Tensor | None = None
    """Pairs of rows, sorted by source. None stands for every stored edge between present nodes."""

    def __len__(self) -> int:
        return len(self.node)

    @cached_property
    def codes(self) -> Tensor:
        return paired(self.part, self.node)


@dataclass(frozen=True)
class Links:
    """Which links between levels each batch still has. `links.py` says how they are lost.

    The flags have the shape (batches, levels), from level 0. A link that a level does not need counts as present.
    """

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


@dataclass(frozen=True)
class Centres:
    """The centres of the last crop, sorted by batch and then in drawn order."""

    level: int
    batch: Tensor
    turn: Tensor
    part: Tensor
    """Among the parts before the crop."""
    slot: Tensor
    cloud: Tensor
    node: Tensor

    def take(self, index: Tensor) -> Centres:
        columns = (self.batch, self.turn, self.part, self.slot, self.cloud, self.node)
        return Centres(self.level, *(pick(column, index) for column in columns))


@dataclass(frozen=True)
class BatchErrors:
    """The first exception of each batch."""

    kinds: tuple[tuple[int, str], ...]
    """The step that raises, and the exception."""
    kind: Tensor
    """An index into `kinds`, or -1."""
    level: Tensor
    cause: Tensor
    """The step that did the damage."""

    @property
    def columns(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.kind, self.level, self.cause


@dataclass(frozen=True)
class Batches:
    """The state of many batches at one point of the chain.

    It is immutable, so each action returns a new one. A batch that has raised stays in it, and its rows mean nothing.
    """

    traits: CloudTraits
    skeletons: Skeletons
    workspace: Workspace
    streams: Tensor
    parts: Parts
    links: Links
    unlinked_at: Tensor
    """The step to blame for a missing link, or -1."""
    errors: BatchErrors
    listed: Tensor | None
    """Per batch and level, whether SPT has an edge list, even an empty one. Only a traced run follows this."""
    rows: Mapping[int, Rows] = field(default_factory=dict)
    """Empty while every cloud is whole, so that a crop never pays for the rest of its cloud."""
    sizes: VoxelCounts = field(default_factory=VoxelCounts)
    node_size: VoxelCounts | None = None
    centres: Centres | None = None
    step: int = -1

    @staticmethod
    def start(
        traits: CloudTraits, skeletons: Skeletons, specs: BatchSpecs, workspace: Workspace, *, trace: bool
    ) -> Batches:
        batch, slot = (specs.clouds >= 0).nonzero().T.contiguous()
        none = torch.full_like(specs.streams, -1)
        batches = Batches(
            traits,
            skeletons,
            workspace,
            specs.streams,
            Parts(batch, specs.clouds[batch, slot], slot, slot, slot),
            Links.intact(len(specs), traits.top, skeletons.device),
            unlinked_at=none,
            errors=BatchErrors((), none, none, none),
            listed=None,
            node_size=VoxelCounts() if traits.has_node_size else None,
        )
        if not trace:
            return batches
        stored = [batches.total(pick(level.edges, batches.parts.cloud) >= 0) for level in skeletons.levels.values()]
        return replace(batches, listed=torch.stack([torch.zeros_like(none), *stored], 1) > 0)

    def __len__(self) -> int:
        return len(self.streams)

    @property
    def levels(self) -> range:
        return range(1, self.traits.top + 1)

    @cached_property
    def part_bounds(self) -> Tensor:
        return bounds(self.parts.batch, len(self))

    def total(self, per_part: Tensor) -> Tensor:
        return run_sums(per_part, self.part_bounds)

    def row_bounds(self, level: int) -> Tensor:
        """Where each batch's rows start, and where the last one's end."""
        return torch.searchsorted(self.rows[level].part, self.part_bounds)

    def part_counts(self, level: int) -> Tensor:
        if not self.rows:
            return pick(self.skeletons.levels[level].count, self.parts.cloud)
        return bounds(self.rows[level].part, len(self.parts.batch)).diff()

    def counts(self, level: int) -> Tensor:
        """Nodes per batch. Level 0 counts voxels."""
        if level:
            return self.row_bounds(level).diff() if self.rows else self.total(self.part_counts(level))
        whole = self.with_rows()
        return run_sums(whole.voxels(), whole.row_bounds(1))

    def voxels(self, sizes: VoxelCounts | None = None) -> Tensor:
        """For each row of level 1."""
        sizes = sizes or self.sizes
        return sizes.of(self.skeletons.levels[1][sizes.column], self.rows[1].node)

    def batch_of(self, level: int) -> Tensor:
        return pick(self.parts.batch, self.rows[level].part)

    def stream(self, purpose: int) -> Tensor:
        """Each batch's stream for one use within the present step."""
        return draws.branch(self.streams, self.step << 16 | purpose)

    def keys(self, level: int, purpose: int) -> Tensor:
        """A key for each row. It depends on the node's number within its cloud, and on no other row."""
        stream = draws.branch(pick(self.stream(purpose << 8 | level), self.parts.batch), self.parts.label)
        stream -= pick(self.skeletons.levels[level].start, self.parts.cloud) * draws.STRIDE
        return draws.keys(pick(stream, self.rows[level].part), self.rows[level].node)

    def with_rows(self) -> Batches:
        if self.rows:
            return self
        level = self.skeletons.levels[1]
        part, node = self.workspace.expand(pick(level.start, self.parts.cloud), self.part_counts(1))
        return replace(self, rows=self.family(1, part, node))

    def family(self, level: int, part: Tensor, node: Tensor) -> dict[int, Rows]:
        """The given nodes, with all their stored descendants and ancestors."""
        rows, first = {}, (part, node)
        for below in range(level - 1, 0, -1):
            owner, node = self.workspace.follow(self.skeletons.levels[below + 1]["child_start"], node)
            part = pick(part, owner)
            rows[below] = Rows(part, node, owner)
        part, node = first
        for here in range(level, self.traits.top):
            above = pick(self.skeletons.levels[here]["parent"], node)
            new = torch.ones_like(node, dtype=torch.bool)
            torch.logical_or(above[1:] != above[:-1], part[1:] != part[:-1], out=new[1:])
            rows[here] = Rows(part, node, new.cumsum(0).sub_(1))
            eldest = where(new)
            part, node = pick(part, eldest), pick(above, eldest).long()
        return rows | {self.traits.top: Rows(part, node, None)}

    def narrowed(self, level: int, keep: Tensor) -> Batches:
        """Keep the marked rows of one level, with their descendants and ancestors. Flags are the caller's job."""
        masks, kept = {level: keep}, {level: where(keep)}
        for below in range(level - 1, 0, -1):
            masks[below] = pick(masks[below + 1], self.parent_rows(below))
            kept[below] = where(masks[below])
        for above in range(level + 1, self.traits.top + 1):
            masks[above] = keep.new_zeros(len(self.rows[above]))
            masks[above].index_fill_(0, pick(self.parent_rows(above - 1), kept[above - 1]), True)
            kept[above] = where(masks[above])
        renumbered = {at: masks[at].cumsum(0).sub_(1) for at in masks if at > 1 or self.rows[at].edges is not None}
        rows = {}
        for at, old in self.rows.items():
            parent = None if old.parent is None else pick(renumbered[at + 1], pick(old.parent, kept[at]))
            edges = None
            if old.edges is not None:
                alive = where(pick(masks[at], old.edges[0]) & pick(masks[at], old.edges[1]))
                edges = torch.stack([pick(renumbered[at], pick(end, alive)) for end in old.edges])
            rows[at] = Rows(pick(old.part, kept[at]), pick(old.node, kept[at]), parent, edges)
        return self.with_level_1_from(kept[1], rows)

    def with_level_1_from(self, source: Tensor, rows: Mapping[int, Rows]) -> Batches:
        """New rows, where `source` gives the old row behind each one of level 1."""
        node_size = self.node_size and self.node_size.take(source)
        return replace(self, rows=rows, sizes=self.sizes.take(source), node_size=node_size)

    def parent_rows(self, level: int) -> Tensor:
        parent = self.rows[level].parent
        assert parent is not None
        return parent

    def ancestors(self, level: int, above: int) -> Tensor:
        """For each row of `level`, its row at `above`."""
        rows = arange(len(self.rows[level]), self.streams)
        for at in range(level, above):
            rows = pick(self.parent_rows(at), rows)
        return rows

    def raising(self, mask: Tensor, exception: str, level: Tensor | int = -1, *, unlinked: bool = False) -> Batches:
        """Record an exception for the marked batches. `unlinked` blames the step that lost the link instead."""
        old = self.errors
        first = mask & (old.kind < 0)
        errors = BatchErrors(
            (*old.kinds, (self.step, exception)),
            torch.where(first, len(old.kinds), old.kind),
            torch.where(first, level, old.level),
            torch.where(first, self.unlinked_at if unlinked else self.step, old.cause),
        )
        return replace(self, errors=errors)
