"""Reads and writes `lidaraudit.lock`."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.results.lock import Lock
from lidaraudit.storage import read_json, write_whole

LOCK_FILE = "lidaraudit.lock"
VERSION = 1
MAX_FILE_BYTES = 256_000_000
MAX_STEPS_UP = 2  # a folder that is farther away does not move with the project

_MARK = "lidaraudit_lock"
_WRITE_AGAIN = "Write it again with `lidaraudit init`."


def read_lock(file: Path) -> Lock:
    import msgspec

    document = read_json(file, "lock", MAX_FILE_BYTES, _WRITE_AGAIN)
    if not isinstance(document, dict) or _MARK not in document:
        raise AuditError(f"{file} is not a lidaraudit lock.")
    if document[_MARK] != VERSION:
        raise AuditError(f"The lock {file} has format {document[_MARK]!r}; this lidaraudit reads format {VERSION}.")
    try:
        lock = msgspec.convert(document, Lock)
        lock.labels()
    except (msgspec.ValidationError, ValueError) as error:
        raise AuditError(f"The lock {file} is damaged: {error}. {_WRITE_AGAIN}") from None
    return lock


def write_lock(lock: Lock, file: Path) -> None:
    """Each cloud takes one line, so that a diff shows which were added or removed."""
    head = json.dumps({_MARK: VERSION, **asdict(replace(lock, splits={}))}, indent=2, ensure_ascii=False)
    splits = []
    for split, clouds in lock.splits.items():
        lines = ",".join(f"\n      {json.dumps(vars(cloud), ensure_ascii=False)}" for cloud in clouds)
        splits.append(f'    "{split}": [{lines}\n    ]')
    text = head.removesuffix("{}\n}") + "{\n" + ",\n".join(splits) + "\n  }\n}\n"
    write_whole(file, text.encode(errors="backslashreplace"), signature=_MARK.encode())


def portable(path: Path, home: Path) -> str:
    """How a file in `home` names a path, so that it is still right for a colleague or in CI."""
    relative = Path(os.path.relpath(path, home))
    shares_a_folder = len(Path(os.path.commonpath([path.absolute(), home.absolute()])).parts) > 1
    # ".." would lead elsewhere if `home` is reached through a link.
    if shares_a_folder and relative.parts.count("..") <= MAX_STEPS_UP and (home / relative).resolve() == path.resolve():
        return relative.as_posix()
    return from_home(path)


def from_home(path: Path) -> str:
    """An absolute path, without the user's name where it lies in their home folder."""
    inside = path.is_relative_to(Path.home()) and Path.home() != Path(path.anchor)
    return f"~/{path.relative_to(Path.home()).as_posix()}" if inside else str(path)


def located(stored: str, home: Path) -> Path:
    """The path that `portable` wrote."""
    return home / os.path.expanduser(stored)  # noqa: PTH111 (Path.expanduser raises on a folder named "~old")
