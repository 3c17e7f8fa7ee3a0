"""Where a folder lies in SPT's dataset tree, told from its path alone."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from lidaraudit.dataset.files import SPLITS, Split

UNPRUNED = ".unpruned"
"""Below processed/ in a repaired copy: the whole clouds, for the splits that shared the training folder."""

_SPLITS: dict[str, Split] = {split: split for split in SPLITS}
_HASH = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Place:
    root: Path
    """The folder that holds raw/ and processed/, spelt as the user's path spells it where that reaches it."""
    split: Split
    hash: str | None
    below: tuple[str, ...]
    """The folders between the hash, or raw/<split>, and this one."""
    home: Path
    """The raw/ or processed/ folder itself."""


def tile_place(folder: Path) -> Place | None:
    parts = _parts(folder)
    for index in range(len(parts) - 1, 1, -1):
        if (split := _SPLITS.get(parts[index].lower())) and parts[index - 1].lower() == "raw":
            return Place(
                _ancestor(folder, parts, index - 1), split, None, parts[index + 1 :], _ancestor(folder, parts, index)
            )
    # Some datasets keep the tiles of every split in raw/ itself.
    for index in range(len(parts) - 1, 0, -1):
        if parts[index].lower() == "raw" and os.path.isdir(Path(*parts[:index], "processed")):  # noqa: PTH112
            return Place(
                _ancestor(folder, parts, index), "train", None, parts[index + 1 :], _ancestor(folder, parts, index + 1)
            )
    return None


def cloud_place(folder: Path) -> Place | None:
    """A hash below a split is enough to tell a tree whose processed/ was renamed or is reached through a link."""
    parts = _parts(folder)
    for index in range(len(parts) - 1, 1, -1):
        hash_name = parts[index + 1] if index + 1 < len(parts) else None
        split = _SPLITS.get(parts[index].lower())
        if split and (parts[index - 1].lower() == "processed" or _HASH.fullmatch(hash_name or "")):
            return Place(
                _ancestor(folder, parts, index - 1),
                split,
                hash_name,
                parts[index + 2 :],
                _ancestor(folder, parts, index),
            )
    return None


def absolute(path: Path) -> Path:
    """Links are not resolved: val/<hash> is a place of its own, even when it leads to train/<hash>."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _parts(folder: Path) -> tuple[str, ...]:
    return absolute(folder).parts


def _ancestor(folder: Path, parts: tuple[str, ...], length: int) -> Path:
    steps = len(parts) - length
    if steps <= len(folder.parts) and ".." not in folder.parts:
        return Path(*folder.parts[: len(folder.parts) - steps])
    return Path(*parts[:length])
