"""The transforms that add noise to a key, or drop parts of it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

from lidaraudit.errors import StepError
from lidaraudit.spt.transforms.base import SPT_3, Transform, as_list, listed, takes
from lidaraudit.spt.transforms.lazy import tensors, torch

_DROPOUT = takes(p=0.5, key=None, inplace=False, to_mean=False)


class _OnKeys(Transform):
    """A transform of the key in `key`. SPT 3 also takes a list of keys."""

    strength: ClassVar[str] = "p"
    """The parameter that switches it off at 0."""

    def changes(self) -> Iterable[str]:
        idle = all(isinstance(each, int | float) and each <= 0 for each in listed(self[self.strength]))
        return [] if idle else self.written_names("key")

    def attributes(self, release: str) -> dict[str, Any]:
        return {"key": as_list(self["key"])} if release == SPT_3 else {}

    def keys(self) -> list[str]:
        if self.generation == 2 and not isinstance(self["key"], str):
            raise StepError("TypeError: the key must be a single name")
        return self.names("key")


class NAGJitterKey(_OnKeys):
    """Adds normal noise, which may be truncated."""

    spt2 = spt3 = takes(key=None, sigma=0.01, trunc=0.05, strict=False)
    strength = "sigma"

    def apply(self, batch: tensors.TensorBatch) -> None:
        if self["key"] is None:
            raise self.wrong("key", "given")
        for level in batch.levels:
            sigma = self._at_level("sigma", level)
            for key in self.keys() if sigma > 0 else ():
                values = batch.need(level, key, "ValueError") if self.flag("strict") else batch.get(level, key)
                if values is None:
                    continue
                if not values.is_floating_point():
                    raise StepError(f"RuntimeError: {key} holds integers, which cannot be jittered", level, key)
                values += _noise(batch, values.shape, sigma, self._at_level("trunc", level))

    def _at_level(self, name: str, level: int) -> float:
        values = listed(self[name])
        if not all(isinstance(value, int | float) for value in values):
            raise self.wrong(name, "a number, or a list with one for each level")
        if isinstance(self[name], list) and level >= len(values):
            raise StepError(f"IndexError: {name} has no entry for level {level}", level)
        return values[level if isinstance(self[name], list) else 0]


class _Dropout(_OnKeys):
    """Sets random rows or columns to zero, or to their mean."""

    def dropout_levels(self, batch: tensors.TensorBatch) -> list[int]:
        if self.generation == 3 or isinstance(self["level"], int):
            return self.loaded_levels(batch)
        named = self.levels(batch.traits.bottom, batch.traits.top)
        levels = range(named.start, named.stop + self["level"].endswith("-"))  # here SPT 2's 'i-' includes i
        if max(levels, default=0) > batch.traits.top:
            raise StepError(f"IndexError: the clouds have no level {levels[-1]}")
        return list(levels)

    def drop(self, batch: tensors.TensorBatch, level: int, key: str, axis: int) -> None:
        values: torch.Tensor = batch.levels[level][key]
        if values.dim() <= axis:
            raise StepError(f"IndexError: {key} has no columns to drop", level, key)
        dropped = (batch.uniform(values.shape[axis]) < self.number("p")).nonzero().view(-1)
        if not self.flag("to_mean"):
            values.index_fill_(axis, dropped, 0)
        elif axis:
            values[:, dropped] = values.mean(0)[dropped]
        else:
            values[dropped] = values.mean(0)


class DropoutColumns(_Dropout):
    """`NAGDropoutColumns` for a cloud of one level."""

    spt2 = spt3 = _DROPOUT


class NAGDropoutColumns(_Dropout):
    """Drops whole features."""

    spt2 = spt3 = takes(level="all", **_DROPOUT)

    def apply(self, batch: tensors.TensorBatch) -> None:
        for level in self.dropout_levels(batch) if self.number("p") > 0 else ():
            if self["key"] is None and self.generation == 3:
                raise StepError("AssertionError: no key is given")
            for key in self.keys():
                if batch.get(level, key) is None:
                    break  # SPT leaves the later keys alone too
                self.drop(batch, level, key, 1)


class DropoutRows(Transform):
    """`NAGDropoutRows` for a cloud of one level."""

    spt2 = spt3 = _DROPOUT


class NAGDropoutRows(_Dropout):
    """Drops all the features of some nodes."""

    spt2 = spt3 = takes(level="all", **_DROPOUT)

    def apply(self, batch: tensors.TensorBatch) -> None:
        if self.number("p") <= 0:
            return
        levels, traits = self.dropout_levels(batch), batch.traits
        if self.generation == 3:
            if self["key"] is None:
                raise StepError("TypeError: no key is given")
            if self["level"] == 0 or str(self["level"]).endswith(("+", "-")):
                for level in self.levels(traits.bottom, traits.top):
                    batch.level(level)  # SPT looks even at a level that was not loaded
            if len(self.names("key")) != 1:
                raise StepError("AssertionError: rows can be dropped from one key, not from a list of them")
        for level in levels:
            for key in self.keys():
                if batch.get(level, key) is not None:
                    self.drop(batch, level, key, 0)


def _noise(batch: tensors.TensorBatch, shape: torch.Size, sigma: float, bound: float) -> torch.Tensor:
    if bound <= 0:
        return batch.normal(*shape).mul_(sigma)
    inside = math.erf(bound / (sigma * math.sqrt(2)))
    return (
        batch.uniform(*shape).mul_(2 * inside).sub_(inside).erfinv_().mul_(sigma * math.sqrt(2)).clamp_(-bound, bound)
    )
