"""One batch on real tensors, with what every transform needs of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lidaraudit.errors import StepError
from lidaraudit.formats.cloud import Cloud, Histogram, Instances, Ragged
from lidaraudit.formats.faults import widens_integers
from lidaraudit.results.findings import Place
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.batches import CloudTraits
from lidaraudit.skeleton.chain import Trace
from lidaraudit.skeleton.ragged import Workspace, pick

ListsT = TypeVar("ListsT", bound="Lists")

COLOURS = ("rgb", "mean_rgb")
INDICES = ("super_index", "edge_index", "batch")
# What a step's random numbers are for. These lie above the skeleton's own purposes.
_COINS, _NOISE = 0xFFFE, 0xFFFF


def sums(values: Tensor, group: Tensor, groups: int) -> Tensor:
    return values.new_zeros((groups, *values.shape[1:])).index_add_(0, group, values)


def first_smallest(key: Tensor, group: Tensor, groups: int) -> Tensor:
    """Each group's first row with the smallest 31-bit key. Every group must have a row."""
    packed = torch.arange(len(key), device=key.device).add_(key.long() << 32)
    least = packed.new_zeros(groups).scatter_reduce_(0, group, packed, "amin", include_self=False)
    return least.bitwise_and_(0xFFFFFFFF)


@dataclass(frozen=True)
class Lists:
    """A list for each node, as in SPT's `sub`. Node after node, each owns `sizes` entries of every column."""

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
    """The instances that each node overlaps, as in SPT's `obj`. The columns are object, shared points and class."""

    def merged(self, parent: Tensor, parents: int) -> Overlaps:
        """The overlaps of the level above."""
        objects, counts, classes = self.columns
        names, numbers = torch.unique(objects, return_inverse=True)
        base = max(len(names), 1)
        pairs, pair = torch.unique(pick(parent, self.owners) * base + numbers, return_inverse=True)
        labels = torch.empty_like(pairs).scatter_(0, pair, classes)
        columns = pick(names, pairs % base), sums(counts, pair, len(pairs)), labels
        return Overlaps(torch.bincount(pairs // base, minlength=parents), columns)


@dataclass(frozen=True)
class CoinToss:
    """The random choice that decides whether a step acts on a batch."""

    step: int
    number: int
    chance: float

    def comes_up(self, streams: Tensor) -> Tensor:
        tossed = draws.branch(streams, self.step << 16 | _COINS)
        return draws.keys(tossed, torch.full_like(tossed, self.number)) < int(min(max(self.chance, 0), 1) * draws.KEYS)


@dataclass
class TensorBatch:
    """One batch on its real tensors. Transforms change it in place."""

    trace: Trace
    """What the skeleton engine did with this batch."""
    levels: dict[int, Data]
    slots: dict[int, Tensor]
    """For each node, its cloud's place in the batch."""
    rows: dict[int, Tensor]
    """For each node from level 1 up, its row in the skeleton."""
    stream: Tensor
    """On the CPU, where every draw is made, so that all devices draw alike."""
    step: int = -1
    early: bool = False
    """SPT runs the present step before it has finished selecting nodes."""
    read: list[Place] = field(default_factory=list)
    """What the present step has looked at, in order."""
    coins: dict[CoinToss, bool] = field(default_factory=dict)
    generator: torch.Generator = field(default_factory=torch.Generator)

    @property
    def traits(self) -> CloudTraits:
        return self.trace.chain.traits

    @property
    def device(self) -> torch.device:
        return self.slots[self.traits.top].device

    def begin(self, step: int, *, early: bool) -> None:
        self.step, self.early, self.read = step, early, []
        self.generator.manual_seed(int(draws.branch(self.stream, step << 16 | _NOISE)))

    def nodes(self, level: int) -> int:
        return len(self.slots[level])

    def level(self, level: int) -> Data:
        if level not in self.levels:
            raise StepError(f"AssertionError: the clouds, as loaded, have no level {level}")
        return self.levels[level]

    def get(self, level: int, key: str) -> Any:
        """None when it is absent."""
        if key not in self.level(level):
            return None
        self.read.append((level, key))
        return self.levels[level][key]

    def need(self, level: int, key: str, exception: str) -> Any:
        if (value := self.get(level, key)) is None:
            raise StepError(f"{exception}: level {level} has no {key}", level, key, missing=True)
        return value

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device="cpu").to(self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device)

    def toss(self, chance: float) -> bool:
        coin = CoinToss(self.step, sum(coin.step == self.step for coin in self.coins), chance)
        self.coins[coin] = bool(coin.comes_up(self.stream))
        return self.coins[coin]

    def keep_edges(self, level: int, keep: Tensor) -> None:
        data = self.levels[level]
        data["edge_index"] = data["edge_index"][:, keep]
        if "edge_attr" in data:
            data["edge_attr"] = data["edge_attr"][keep]

    def refuse_edge_keys(self, level: int) -> None:
        for key in self.levels[level].to_dict():
            if key.startswith("edge_") and key not in ("edge_index", "edge_attr"):
                raise StepError(f"NotImplementedError: {key} is an edge key other than edge_attr", level, key)

    def merge_instances(self) -> None:
        """What SPT does at each selection: every level takes its instances from the one below."""
        if isinstance(overlaps := self.get(self.traits.bottom, "obj"), Overlaps):
            for level in list(self.levels)[1:]:
                overlaps = overlaps.merged(self.need(level - 1, "super_index", "AttributeError"), self.nodes(level))
                self.levels[level]["obj"] = overlaps


def byte_colours(colours: Tensor) -> Tensor:
    if colours.is_floating_point() and colours.max() <= 1:
        colours = colours * 255
    return colours.clamp(0, 255).byte()


def load_levels(cloud: Cloud, traits: CloudTraits, device: torch.device) -> dict[int, Data]:
    """In the types that SPT hands to its chain. On a CPU the tensors share the cloud's memory."""

    def tensor(array: np.ndarray, *, widen: bool) -> Tensor:
        if array.dtype.kind == "u" and array.itemsize > 1:  # torch can do little with these
            array = array.astype(np.int64)
        moved = torch.from_numpy(array).to(device)
        return moved.long() if widen and not moved.is_floating_point() else moved

    def loaded(key: str, value: np.ndarray | Ragged) -> Tensor | Lists:
        value = value.dense() if isinstance(value, Histogram) else value
        if isinstance(value, Ragged):
            columns = tuple(tensor(column, widen=False).long() for column in value.values)
            return (Overlaps if isinstance(value, Instances) else Lists)(tensor(value.sizes, widen=True), columns)
        if key in COLOURS:
            return byte_colours(tensor(value, widen=False))
        return tensor(value, widen=widens_integers(traits.rules.generation) or key in INDICES)

    return {at: _data({key: loaded(key, value) for key, value in keys.items()}) for at, keys in cloud.levels.items()}


def _data(keys: Mapping[str, Any]) -> Data:
    data = Data()
    for key, value in keys.items():
        data[key] = value
    return data
