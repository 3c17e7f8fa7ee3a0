"""Writes files and folders atomically, and tells the caches where to live and when a file has changed."""

import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lidaraudit.errors import AuditError

Stamp = tuple[int, ...]


def stamp(path: Path) -> Stamp:
    """Numbers that change when a file does, even if its modification time is put back. Empty when it is gone."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def changed(now: Stamp, before: Stamp) -> bool:
    """Whether a file was written, replaced or removed during a run.

    It leaves out the ctime, which a new hard link changes too. Caches compare whole stamps: a miss only costs time.
    """
    return now[:-1] != before[:-1]


def cache_folder() -> Path:
    """Where caches live: outside the dataset, which may be read-only."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("LIDARAUDIT_CACHE_DIR") or user_cache_path("lidaraudit"))


def source_checksum(*packages: str) -> str:
    """A checksum of these packages' code. Different commits share a version number, but may compute differently."""
    sources = sorted(file for name in packages for file in (Path(__file__).parent / name).rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


@contextmanager
def draft_beside(target: Path, *, inside: bool = False) -> Iterator[Path]:
    """An unused hidden path next to `target`, or inside it. Whatever is still there at the end is removed."""
    draft = (target if inside else target.parent) / f".lidaraudit-{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise AuditError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        try:
            _remove(draft)
        except KeyboardInterrupt:  # a large draft takes long enough to remove for a second Ctrl-C
            _remove(draft)
            raise


def _remove(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


def write_whole(target: Path, content: bytes, *, signature: bytes) -> None:
    """Write a file atomically. One that is already there must be ours: it has `signature` near its start."""
    with draft_beside(target) as draft:
        if target.exists():
            with target.open("rb") as existing:
                if signature not in existing.read(4096):
                    raise AuditError(f"{target} exists and lidaraudit did not write it. Choose another name.")
        draft.write_bytes(content)
        draft.replace(target)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `target` only once the block has ended well."""
    real = Path(os.path.realpath(target))
    # A mounted volume cannot be replaced, nor the working folder without stranding the shell that is in it.
    in_place = os.path.ismount(real) or real == Path.cwd()
    with draft_beside(real, inside=in_place) as draft:
        require_unused(target)
        draft.mkdir()
        yield draft
        if in_place:
            _move_up(draft)
        else:
            draft.rename(real)


def _move_up(draft: Path) -> None:
    """Move every entry of `draft` to its parent, or none."""
    entries = sorted(draft.iterdir(), key=Path.is_file)
    try:
        for entry in entries:
            entry.rename(draft.parent / entry.name)
    except BaseException:
        for entry in entries:
            if not os.path.lexists(entry):
                (draft.parent / entry.name).rename(entry)
        raise


def require_unused(target: Path) -> None:
    try:
        used = target.exists() and (not target.is_dir() or any(not _is_draft(each) for each in target.iterdir()))
    except OSError as error:
        raise AuditError(f"Cannot write {target}: {error.strerror or error}.") from error
    if used:
        raise AuditError(f"{target} exists and is not an empty folder. Choose another name.")


def _is_draft(path: Path) -> bool:
    """Whether it is a draft that a killed run left inside a folder which could not be replaced."""
    return path.match(".lidaraudit-*.partial")


def regular_size(path: Path) -> int:
    """A file's size. Anything else is refused, since reading a pipe or a device might never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise AuditError(f"Cannot read {path}: it is not a regular file.")
    return status.st_size


def read_json(file: Path, kind: str, max_bytes: int, if_broken: str) -> Any:
    """The content of one of our own JSON files, such as a baseline. `if_broken` says how to get a sound one."""
    try:
        if regular_size(file) > max_bytes:
            raise AuditError(f"{file} is not a {kind}: that is a JSON file of at most {max_bytes:,} bytes.")
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise AuditError(f"The {kind} {file} does not exist. {if_broken}") from None
    except OSError as error:
        raise AuditError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise AuditError(f"The {kind} {file} is not valid JSON: {error}. {if_broken}") from None
