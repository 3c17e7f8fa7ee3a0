"""The base class of SPT's transforms. docs/extending.md shows how to write one."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, ClassVar

from lidaraudit.errors import AuditError, StepError
from lidaraudit.results.findings import Place
from lidaraudit.spt.config.training import Step
from lidaraudit.spt.transforms.lazy import actions, engine, tensors

Signature = dict[str, Any]
"""A constructor's parameters in order, each with its default."""
REQUIRED = object()
SPT_3, SPT_2_1, SPT_2_0 = "3", "2.1", "2.0"
"""The releases whose constructors differ. They changed shortly before 2.1.0 (commit bd4d6fa), and with EZ-SP."""
TRANSFORMS: dict[str, type[Transform]] = {}

_LARGEST = 2**40  # far above any count, and safe in 64-bit arithmetic


class UnmodelledError(Exception):
    """The skeleton cannot tell what this step does. The message says why."""


class RefusedError(Exception):
    """One release of SPT could not build the step. Another one may."""


def takes(*required: str, **defaults: Any) -> Signature:
    return {**dict.fromkeys(required, REQUIRED), **defaults}


def require(condition: object) -> None:
    """An assertion of a constructor."""
    if not condition:
        raise RefusedError


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def positive(value: Any) -> float | None:
    """The value, or the first of a list that has one for each level, when it is a usable number above 0."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return float(value) if isinstance(value, int | float) and 1e-12 < value < 1e12 else None


def as_list(value: Any, single: type = str) -> Any:
    """As SPT's constructors do: a single value goes into a list, and anything else stays as it is."""
    return [value] if isinstance(value, single) else value


def feature_names(value: Any, default: Sequence[str] = ()) -> tuple[str, ...]:
    """As SPT's `sanitize_keys`."""
    names = as_list(value) if isinstance(value, str | list) else default
    require(all(isinstance(name, str) for name in names))
    return tuple(sorted(set(names)))


def printed_indices(values: list[int]) -> str:
    """A few indices as torch prints them, padded to one width. It would break a longer line."""
    if not 0 < len(values) <= 10 or not all(type(value) is int and 0 <= value < 1000 for value in values):
        raise ValueError("not modelled")
    return f"tensor([{', '.join(str(value).rjust(len(str(max(values)))) for value in values)}])"


class Parameters:
    """A step's parameters, with readers that check them as SPT's constructors do."""

    def __init__(self, name: str, params: Mapping[str, Any], generation: int) -> None:
        self.name, self.params, self.generation = name, params, generation

    def __getitem__(self, name: str) -> Any:
        return self.params.get(name)

    def wrong(self, name: str, wanted: str) -> AuditError:
        return AuditError(f"{self.name} has {name}={self[name]!r}; it must be {wanted}.")

    def flag(self, name: str) -> bool:
        if isinstance(self[name], str):  # SPT would take 'false' as true
            raise self.wrong(name, "true or false, without quotes")
        return bool(self[name])

    def integer(self, name: str, least: int = -_LARGEST, most: int = _LARGEST) -> int:
        value = self[name]
        if not isinstance(value, int) or not least <= value <= most:
            limits = f" from {least:,} to {most:,}" if least > -_LARGEST else ""
            raise self.wrong(name, f"a whole number{limits}")
        return int(value)

    def number(self, name: str) -> float:
        value = self[name]
        if not isinstance(value, int | float) or math.isnan(value):
            raise self.wrong(name, "a number")
        return float(value)

    def bounds(self, name: str, most: int = _LARGEST) -> int | list[int]:
        """A whole number, or a list with one for each level."""
        value = self[name]
        if not all(isinstance(each, int) and abs(each) <= most for each in listed(value)):
            raise self.wrong(name, f"a whole number up to {most:,}, or a list of them")
        return value

    def levels(self, bottom: int, top: int) -> range:
        """The levels that `level` names, even those that the clouds lack."""
        level = self["level"]
        if isinstance(level, int) and 0 <= level < 100:
            return range(level, level + 1)
        if level == "all":
            return range(bottom, top + 1)
        if isinstance(level, str) and (match := re.fullmatch(r"(\d\d?)([+-])", level)):
            return range(int(match[1]), top + 1) if match[2] == "+" else range(int(match[1]))
        raise self.wrong("level", "a level from 0 up, 'all', or such as '1+' or '2-'")

    def names(self, name: str) -> list[str]:
        """A parameter that holds one key, several or none."""
        keys = [] if self[name] is None else listed(self[name])
        if not all(isinstance(key, str) for key in keys):
            raise self.wrong(name, "a key or a list of keys")
        return keys

    def written_names(self, name: str) -> list[str]:
        """As `names`, for questions that are asked before the step runs. It never raises."""
        return [str(key) for key in listed(self[name] or [])]

    def places(self, levels: Sequence[int], keys: Iterable[str]) -> list[Place]:
        """The keys at those of `levels` that `level` names. It never raises."""
        with suppress(AuditError):
            return list(product([at for at in levels if at in self.levels(levels[0], levels[-1])], keys))
        return []

    def labels_for_weights(self, levels: Sequence[int]) -> list[Place]:
        """The labels that a draw reads when `by_class` is set."""
        return [(level, "y") for level in levels if level and self["by_class"]]

    def loaded_levels(self, batch: tensors.TensorBatch) -> list[int]:
        """The levels of a batch that `level` names."""
        level, top = self["level"], batch.traits.top
        if isinstance(level, int):
            if not -top - 1 <= level <= top:
                raise StepError(f"IndexError: the clouds have no level {level}")
            return [at for at in batch.levels if at == level % (top + 1)]
        named = self.levels(batch.traits.bottom, top)
        if named.stop > top + 1 and self.generation == 3:
            raise StepError(f"AssertionError: {level} names more levels than the clouds have")
        return [at for at in batch.levels if at in named]


class Transform(Parameters):
    """All that is known about one of SPT's transforms. A subclass has SPT's own name, which registers it.

    Every method has a default that does nothing. A transform with neither `plan` nor `apply` is known by its
    parameters alone, and a replay refuses it in an on-device chain.
    """

    spt2: ClassVar[Signature | None] = None
    """Its parameters in SPT 2, or None if that generation lacks it."""
    spt3: ClassVar[Signature | None] = None
    passed_on: ClassVar[tuple[str, ...]] = ()
    """Parameters that it hands on to a function of its own, whose defaults lie there."""
    needs_edges: ClassVar[bool] = False
    """It raises when a level has no edge list, and reads only what preprocessing stored."""
    keeps_removed_values: ClassVar[bool] = False
    """The keys that it removes still reach the model, inside another key."""
    hash_is_known: ClassVar[bool] = True
    not_printed: ClassVar[tuple[str, ...]] = ()
    """The parameters that its `repr` leaves out. The hash folder is named after that text."""
    printed_first: ClassVar[tuple[str, ...]] = ()
    """The attributes that its constructor sets out of the order of its parameters."""

    def __init_subclass__(cls) -> None:
        if (cls.spt2, cls.spt3) != (None, None) and not cls.__name__.startswith("_"):
            TRANSFORMS[cls.__name__] = cls

    @classmethod
    def signature(cls, generation: int) -> Signature | None:
        return cls.spt3 if generation == 3 else cls.spt2

    @classmethod
    def signature_in(cls, release: str) -> Signature | None:
        return cls.signature(3 if release == SPT_3 else 2)

    @classmethod
    def keywords_in(cls, release: str) -> tuple[str, ...]:
        """The names that it gathers, and prints, as `kwargs`."""
        return ()

    @classmethod
    def skeleton_columns(cls, step: Step) -> set[str]:
        """The fields of `OptionalColumns` that the step may need. It is asked before the generation is known."""
        return set()

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        """The keys without which it raises, given the levels that are loaded."""
        return ()

    def adds(self) -> Iterable[str]:
        """The keys that it makes."""
        return ()

    def removes(self, levels: Sequence[int]) -> Iterable[Place]:
        return ()

    def changes(self) -> Iterable[str]:
        """The keys whose stored values it changes or removes. No later crop or draw may depend on them."""
        return ()

    def plan(self, traits: engine.CloudTraits) -> Iterable[actions.Action]:
        """What it does to the nodes and edges. Raises `UnmodelledError` when a skeleton cannot follow that."""
        if type(self).apply is Transform.apply:
            raise UnmodelledError("lidaraudit has no model of it in an on-device chain")
        return ()

    def apply(self, batch: tensors.TensorBatch) -> None:
        """What it does to the values of a batch, in place. Raises `StepError` where SPT would raise."""

    def attributes(self, release: str) -> dict[str, Any]:
        """The attributes that its constructor sets to something other than the argument of the same name."""
        return {}


class ForeignTransform(Transform):
    """A step that is the user's own or torch_geometric's. Its parameters are taken to mean what SPT's do."""

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.labels_for_weights(levels)

    def adds(self) -> Iterable[str]:
        return self.written_names("to")
