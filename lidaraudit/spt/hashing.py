"""Works out the name of SPT's hash folder from a config's `pre_transform`.

The name is the MD5 of the built transforms as Python prints them. A transform prints its attributes in the order that
its constructor sets them. Mostly these are its parameters, and each transform's class holds its own exceptions.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lidaraudit.spt.config.training import Step
from lidaraudit.spt.transforms.base import (
    REQUIRED,
    SPT_2_0,
    SPT_2_1,
    SPT_3,
    TRANSFORMS,
    RefusedError,
    Transform,
    require,
)


def spt_hashes(steps: Sequence[Step]) -> tuple[str, ...]:
    """The names that SPT would give the hash folder: one for each release that can build the steps, newest first.

    Empty when they cannot be known, as with a user's own transform or parameter, or an unset value.
    """
    hashes = []
    try:
        if not steps or not all(map(_is_modelled, steps)):
            return ()
        for release in (SPT_3, SPT_2_1, SPT_2_0):
            with suppress(RefusedError):
                lines = ",\n".join(f"  {_printed(step, release)}" for step in steps)
                hashes.append(hashlib.md5(f"Compose([\n{lines}\n])".encode(), usedforsecurity=False).hexdigest())
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        # The other releases' names alone would suggest that this release's folder is stale.
        return ()
    return tuple(dict.fromkeys(hashes))


def _is_modelled(step: Step) -> bool:
    known = TRANSFORMS.get(step.name, Transform).hash_is_known
    return known and _is_plain([*step.lparams, *step.params.values()])


def _is_plain(value: Any) -> bool:
    """Whether SPT prints the value as we do. Hydra may build an object from a mapping, and a set has no fixed order."""
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is str:
        return value != "???" and "<" not in value  # torch_geometric cuts text between angle brackets.
    return value is None or type(value) in (bool, int, float)


def _printed(step: Step, release: str) -> str:
    kind = TRANSFORMS.get(step.name, Transform)
    attributes = _arguments(kind, step, release)
    attributes |= kind(step.name, attributes, int(release[0])).attributes(release)
    order = dict.fromkeys([*kind.printed_first, *attributes])
    shown = [name for name in order if name in attributes and name not in kind.not_printed]
    return f"{step.name}({', '.join(f'{name}={attributes[name]}' for name in shown)})"


def _arguments(kind: type[Transform], step: Step, release: str) -> dict[str, Any]:
    """Every parameter by name. Unlike `bind`, this keeps 1e6 a float, since 1000000 has another hash."""
    if (signature := kind.signature_in(release)) is None:
        raise RefusedError
    placed = dict(zip(signature, step.lparams, strict=False))
    require(len(placed) == len(step.lparams) and placed.keys().isdisjoint(step.params))
    arguments = signature | placed | {name: value for name, value in step.params.items() if name in signature}
    require(all(value is not REQUIRED for value in arguments.values()))
    others = {name: value for name, value in step.params.items() if name not in signature}
    require(all(name in kind.keywords_in(release) for name in others))
    return arguments | {"kwargs": others} if kind.keywords_in(release) else arguments
