"""Output that appears whole or not at all, and the folder for caches."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lidaraudit.errors import AuditError


def cache_folder() -> Path:
    """Where caches live: outside the dataset, which may be read-only."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("LIDARAUDIT_CACHE_DIR") or user_cache_path("lidaraudit"))


@contextmanager
def draft_beside(target: Path) -> Iterator[Path]:
    """An unused hidden path next to `target`. Whatever is still there at the end is removed."""
    draft = target.with_name(f".lidaraudit-{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise AuditError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.exists():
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
    with draft_beside(target.absolute()) as draft:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise AuditError(f"{target} exists and is not an empty folder. Choose another name.")
        draft.mkdir()
        yield draft
        draft.rename(target.resolve())
