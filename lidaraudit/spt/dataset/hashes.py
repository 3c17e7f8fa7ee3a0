"""Choose the hash folder that SPT would train on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Unknown
from lidaraudit.spt.config.training import Step, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile
from lidaraudit.spt.hashing import spt_hashes

Folders = Mapping[str, Sequence[DataFile]]
"""The clouds of each hash."""

_LOGGED = "SPT logs its own as `Dataset hash` when it starts"


@dataclass(frozen=True)
class HashChoice:
    name: str | None = None
    """None when no folder may be used."""
    unknown: Unknown | None = None
    note: str = ""


def choose_hash(folders: Folders, config: TrainingConfig | None, wanted: str | None, *, in_path: bool) -> HashChoice:
    """`wanted` is the user's `--hash`, which wins. With `in_path`, the user asked for the folders themselves."""
    if not folders:
        return HashChoice()
    if wanted or not config:
        return HashChoice(_named(folders, wanted))
    expected = _expected(config)
    candidates = [name for name in expected if name in folders] if expected else list(folders)
    if not candidates and (twins := [name for name in _on_another_device(config) if name in folders]):
        note = "The clouds were made with these settings on another device. SPT will make equivalent ones again."
        return HashChoice(twins[0], note=note)
    if not candidates:
        return HashChoice(next(iter(folders)) if in_path and len(folders) == 1 else None, _unmade(expected, folders))
    if len(candidates) > 1:
        reason = f"The config does not tell which hash folder SPT uses. Newest first: {_listing(folders, candidates)}."
        return HashChoice(None, Unknown(reason, f"{_LOGGED}. Give that in place of NAME", ("--hash", "NAME")))
    (name,) = candidates
    if expected or in_path:
        return HashChoice(name)
    reason = (
        f"The clouds in the hash folder {name} may not be those that SPT makes with this config. Its hash can be "
        "computed only for a pre_transform of stock steps and parameters."
    )
    return HashChoice(name, Unknown(reason, f"{_LOGGED}. If it is this one, confirm it", ("--hash", name)))


def _expected(config: TrainingConfig) -> tuple[str, ...]:
    """The names that SPT's releases would give the folder. Empty when they cannot be known."""
    if "datamodule.custom_hash" in config.unresolved:
        return ()
    return spt_hashes(config.pre_transform) if config.custom_hash is None else (config.custom_hash,)


def _on_another_device(config: TrainingConfig) -> Iterator[str]:
    """SPT hashes the device that preprocessing runs on, which changes no setting of the partition."""
    steps = config.pre_transform
    if config.custom_hash is None and steps and steps[0].name == "DataTo":
        for device in ("cpu", "cuda"):
            yield from spt_hashes((Step("DataTo", {"device": device}), *steps[1:]))


def _unmade(expected: Sequence[str], folders: Folders) -> Unknown:
    reason = (
        "No cloud was made with this config, so SPT would preprocess again. It would use the hash folder "
        f"{' or '.join(expected)}, and there is only {_listing(folders, list(folders))}."
    )
    remedy = (
        f"If you changed SPT's transforms, name the folder with --hash; {_LOGGED}. Otherwise, let SPT preprocess with "
        "this config, then run this again"
    )
    return Unknown(reason, remedy)


def _named(folders: Folders, wanted: str | None) -> str:
    matches = [wanted] if wanted in folders else [name for name in folders if name.startswith(wanted or "")]
    if len(matches) == 1:
        return str(matches[0])
    problem = f"--hash {wanted} does not name one hash folder" if wanted else "There are several hash folders"
    raise AuditError(f"{problem}. Choose one with --hash, newest first: {_listing(folders, list(folders))}.")


def _listing(folders: Folders, names: Sequence[str]) -> str:
    dated = sorted(((_newest(folders[name]), name) for name in names), reverse=True)
    return "; ".join(f"{name} ({date}, {_counts(folders[name])})" for date, name in dated)


def _newest(files: Sequence[DataFile]) -> str:
    newest = 0.0
    for file in files:
        with suppress(OSError):
            newest = max(newest, file.path.lstat().st_mtime)
    return f"{datetime.fromtimestamp(newest):%Y-%m-%d %H:%M}"


def _counts(files: Sequence[DataFile]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in Counter(file.split for file in files).items())
