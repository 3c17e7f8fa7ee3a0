"""One batch on real tensors, and what every value step needs of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lidaraudit.chain import draws
from lidaraudit.chain.batches import Setting
from lidaraudit.chain.params import Params
from lidaraudit.chain.values.lists import Lists, Overlaps
from lidaraudit.formats.cloud import Cloud, Histogram, Instances, Ragged

COLOURS = ("rgb", "mean_rgb")
INDICES = ("super_index", "edge_index", "batch")

# What a step's random numbers are for. These lie above the skeleton's own purposes.
_COINS, _NOISE = 0xFFFE, 0xFFFF

Place = tuple[int, str]
"""A level and a key."""


class StepError(Exception):
    """SPT would raise here. The message starts with the type of its exception."""

    def __init__(self, message: str, level: int | None = None, key: str = "", *, missing: bool = False) -> None:
        super().__init__(message)
        self.level, self.key, self.missing = level, key, missing


@dataclass(frozen=True)
class Coin:
    """The toss that decides whether a step acts."""

    step: int
    number: int
    chance: float

    def comes_up(self, streams: Tensor) -> Tensor:
        tossed = draws.branch(streams, self.step << 16 | _COINS)
        return draws.keys(tossed, torch.full_like(tossed, self.number)) < int(min(max(self.chance, 0), 1) * draws.KEYS)


@dataclass
class RealBatch:
    """Steps change it in place."""

    setting: Setting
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
    coins: dict[Coin, bool] = field(default_factory=dict)
    generator: torch.Generator = field(default_factory=torch.Generator)

    @property
    def device(self) -> torch.device:
        return self.slots[self.setting.top].device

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

    def named_levels(self, params: Params) -> list[int]:
        """The loaded levels that a step's `level` names."""
        level, top = params["level"], self.setting.top
        if isinstance(level, int):
            if not -top - 1 <= level <= top:
                raise StepError(f"IndexError: the clouds have no level {level}")
            return [at for at in self.levels if at == level % (top + 1)]
        named = params.levels(self.setting.bottom, top)
        if named.stop > top + 1 and self.setting.rules.counts_level_settings:
            raise StepError(f"AssertionError: {level} names more levels than the clouds have")
        return [at for at in self.levels if at in named]

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device="cpu").to(self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device)

    def toss(self, chance: float) -> bool:
        coin = Coin(self.step, sum(coin.step == self.step for coin in self.coins), chance)
        self.coins[coin] = bool(coin.comes_up(self.stream))
        return self.coins[coin]

    def keep_edges(self, level: int, keep: Tensor) -> None:
        data = self.levels[level]
        data["edge_index"] = data["edge_index"][:, keep]
        if "edge_attr" in data:
            data["edge_attr"] = data["edge_attr"][keep]

    def merge_instances(self) -> None:
        """What SPT does at each selection: every level takes its instances from the one below."""
        if isinstance(overlaps := self.get(self.setting.bottom, "obj"), Overlaps):
            for level in list(self.levels)[1:]:
                overlaps = overlaps.merged(self.need(level - 1, "super_index", "AttributeError"), self.nodes(level))
                self.levels[level]["obj"] = overlaps


ValueStep = Callable[[RealBatch, Params], None]
STEPS: dict[str, ValueStep] = {}


def runs(name: str) -> Callable[[ValueStep], ValueStep]:
    return lambda step: STEPS.setdefault(name, step)


def names(params: Params, name: str) -> list[str]:
    """A parameter that holds one key, several or none."""
    value = params[name]
    keys = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise params.wrong(name, "a key or a list of keys")
    return list(keys)


def byte_colours(colours: Tensor) -> Tensor:
    if colours.is_floating_point() and colours.max() <= 1:
        colours = colours * 255
    return colours.clamp(0, 255).byte()


def load_levels(cloud: Cloud, setting: Setting, device: torch.device) -> dict[int, Data]:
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
        return tensor(value, widen=setting.rules.widens_on_load or key in INDICES)

    return {at: _data({key: loaded(key, value) for key, value in keys.items()}) for at, keys in cloud.levels.items()}


def _data(keys: Mapping[str, Any]) -> Data:
    data = Data()
    for key, value in keys.items():
        data[key] = value
    return data
