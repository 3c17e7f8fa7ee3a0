"""Works out the name of SPT's hash folder from a config, and chooses among the folders on disk.

The name is the MD5 of the `pre_transform` as Python prints it. A transform prints its attributes in the order that
its constructor sets them. Mostly these are its parameters, and each transform's class holds its own exceptions.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Unknown
from lidaraudit.spt.config.training import Step, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile
from lidaraudit.spt.transforms import base
from lidaraudit.spt.transforms.base import REQUIRED, TRANSFORMS, RefusedError, Transform, require

Folders = Mapping[str, Sequence[DataFile]]
"""The clouds of each hash."""

_SPT_LOGS_IT = "SPT logs its own as `Dataset hash` when it starts"


@dataclass(frozen=True)
class HashChoice:
    """The hash folder to read, with any doubt about it or note for the report."""

    name: str | None = None
    """None when no folder may be used."""
    unknown: Unknown | None = None
    note: str = ""
    is_new: bool = False
    """SPT would make a new folder, so any folder that is read has other settings."""


def choose_hash(folders: Folders, config: TrainingConfig | None, wanted: str | None, *, in_path: bool) -> HashChoice:
    """The folder that SPT would train on. `wanted`, from `--hash`, wins. `in_path`: the user's paths name these."""
    if not folders:
        return HashChoice()
    if wanted or not config:
        return HashChoice(_folder_named(folders, wanted))
    expected = _expected_names(config)
    candidates = [name for name in expected if name in folders] if expected else list(folders)
    if not candidates and (equivalent := [name for name in _names_on_any_device(config) if name in folders]):
        note = "The clouds were made with these settings on another device. SPT will make equivalent ones again."
        return HashChoice(equivalent[0], note=note)
    if not candidates:
        only = next(iter(folders)) if in_path and len(folders) == 1 else None
        return HashChoice(only, _not_preprocessed(expected, folders), is_new=True)
    if len(candidates) > 1:
        reason = f"The config does not tell which hash folder SPT uses. Newest first: {_listing(folders, candidates)}."
        return HashChoice(None, Unknown(reason, f"{_SPT_LOGS_IT}. Give that in place of NAME", ("--hash", "NAME")))
    (name,) = candidates
    if expected or in_path:
        return HashChoice(name)
    reason = (
        f"The clouds in the hash folder {name} may not be those that SPT makes with this config. Its hash can be "
        "computed only for a pre_transform of stock steps and parameters."
    )
    return HashChoice(name, Unknown(reason, f"{_SPT_LOGS_IT}. If it is this one, confirm it", ("--hash", name)))


def spt_hashes(steps: Sequence[Step]) -> tuple[str, ...]:
    """The names that SPT would give the hash folder: one for each release that can build the steps, newest first.

    Empty when they cannot be known, as with a user's own transform or parameter, or an unset value.
    """
    hashes = []
    try:
        stock = all(TRANSFORMS.get(step.name, Transform).hash_is_known for step in steps)
        if not steps or not stock or not all(_is_plain([*step.lparams, *step.params.values()]) for step in steps):
            return ()
        for release in (base.SPT_3, base.SPT_2_1, base.SPT_2_0):
            with suppress(RefusedError):
                lines = ",\n".join(f"  {_printed(step, release)}" for step in steps)
                hashes.append(hashlib.md5(f"Compose([\n{lines}\n])".encode(), usedforsecurity=False).hexdigest())
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        # The other releases' names alone would suggest that this release's folder is stale.
        return ()
    return tuple(dict.fromkeys(hashes))


def _expected_names(config: TrainingConfig) -> tuple[str, ...]:
    """The names that SPT's releases would give the folder. Empty when they cannot be known."""
    if "datamodule.custom_hash" in config.unresolved:
        return ()
    return spt_hashes(config.pre_transform) if config.custom_hash is None else (config.custom_hash,)


def _names_on_any_device(config: TrainingConfig) -> Iterator[str]:
    """SPT hashes the device that preprocessing runs on, although it makes equivalent clouds on each."""
    steps = config.pre_transform
    if config.custom_hash is None and steps and steps[0].name == "DataTo":
        for device in ("cpu", "cuda"):
            yield from spt_hashes((Step("DataTo", {"device": device}), *steps[1:]))


def _not_preprocessed(expected: Sequence[str], folders: Folders) -> Unknown:
    reason = (
        "No cloud was made with this config, so SPT would preprocess again. It would use the hash folder "
        f"{' or '.join(expected)}, and there is only {_listing(folders, folders)}."
    )
    remedy = (
        f"If you changed SPT's transforms, name the folder with --hash; {_SPT_LOGS_IT}. Otherwise, let SPT "
        "preprocess with this config, then run this again"
    )
    return Unknown(reason, remedy)


def _folder_named(folders: Folders, wanted: str | None) -> str:
    matches = [wanted] if wanted in folders else [name for name in folders if name.startswith(wanted or "")]
    if len(matches) == 1:
        return str(matches[0])
    problem = f"--hash {wanted} does not name one hash folder" if wanted else "There are several hash folders"
    raise AuditError(f"{problem}. Choose one with --hash, newest first: {_listing(folders, folders)}.")


def _listing(folders: Folders, names: Iterable[str]) -> str:
    """The named folders, newest first, each with its date and its number of clouds in each split."""
    described = []
    for name in names:
        newest = 0.0
        for file in folders[name]:
            with suppress(OSError):
                newest = max(newest, file.path.lstat().st_mtime)
        splits = Counter(file.split for file in folders[name])
        counts = ", ".join(f"{count:,} {split}" for split, count in splits.items())
        described.append((f"{datetime.fromtimestamp(newest):%Y-%m-%d %H:%M}", name, counts))
    return "; ".join(f"{name} ({date}, {counts})" for date, name, counts in sorted(described, reverse=True))


def _is_plain(value: Any) -> bool:
    """Whether SPT prints the value as we do. Hydra may build an object from a mapping, and a set has no fixed order."""
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is str:
        return value != "???" and "<" not in value  # torch_geometric cuts text between angle brackets.
    return value is None or type(value) in (bool, int, float)


def _printed(step: Step, release: str) -> str:
    """The `repr` of the transform that this release of SPT builds from the step."""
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
