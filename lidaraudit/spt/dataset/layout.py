"""Lists the files below a folder, and tells where each folder lies in SPT's dataset tree."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Finding
from lidaraudit.settings.values import Severity
from lidaraudit.spt.dataset.files import SPLITS, Split

UNPRUNED = ".unpruned"
"""Below processed/ in a repaired copy: the whole clouds, for the splits that shared the training folder."""
_SPLITS: dict[str, Split] = {split: split for split in SPLITS}
_HASH = re.compile(r"[0-9a-f]{32}")

TILE_SUFFIXES = (".las", ".laz")
CLOUD_SUFFIXES = (".h5", ".hdf5")
# SPT's stock datasets come as PLY. They are counted, so that the report can say that they were not read.
FOREIGN_SUFFIXES = (".ply",)
# Links that fork and join again lead to one folder in exponentially many ways.
MAX_VISITS = 200
_SUFFIXES = TILE_SUFFIXES + CLOUD_SUFFIXES + FOREIGN_SUFFIXES
_CASE_FILE, _CASE_KEYS = "case.json", {"format", "source", "outcome", "clouds"}
_CASE_CONTENT = ("clouds", "batch.h5", "crop.laz")
MAX_CASE_BYTES = 256 << 20  # the nodes kept by a batch of whole tiles take a few MB


@dataclass(frozen=True)
class TreePlace:
    root: Path
    """The folder that holds raw/ and processed/, spelt as the user's path spells it where that reaches it."""
    split: Split
    hash: str | None
    below: tuple[str, ...]
    """The folders between the hash, or raw/<split>, and this one."""
    home: Path
    """The raw/ or processed/ folder itself."""


def tile_place(folder: Path) -> TreePlace | None:
    parts = _parts(folder)
    for index in range(len(parts) - 1, 1, -1):
        if (split := _SPLITS.get(parts[index].lower())) and parts[index - 1].lower() == "raw":
            return TreePlace(
                _ancestor(folder, parts, index - 1), split, None, parts[index + 1 :], _ancestor(folder, parts, index)
            )
    # Some datasets keep the tiles of every split in raw/ itself.
    for index in range(len(parts) - 1, 0, -1):
        if parts[index].lower() == "raw" and os.path.isdir(Path(*parts[:index], "processed")):  # noqa: PTH112
            return TreePlace(
                _ancestor(folder, parts, index), "train", None, parts[index + 1 :], _ancestor(folder, parts, index + 1)
            )
    return None


def cloud_place(folder: Path) -> TreePlace | None:
    """A hash below a split is enough to tell a tree whose processed/ was renamed or is reached through a link."""
    parts = _parts(folder)
    for index in range(len(parts) - 1, 1, -1):
        hash_name = parts[index + 1] if index + 1 < len(parts) else None
        split = _SPLITS.get(parts[index].lower())
        if split and (parts[index - 1].lower() == "processed" or _HASH.fullmatch(hash_name or "")):
            return TreePlace(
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


@dataclass
class FolderListing:
    files: dict[Path, list[str]] = field(default_factory=dict)
    """The names in each folder. Broken links are kept, so that whoever opens them reports them."""
    findings: list[Finding] = field(default_factory=list)

    def report(self, path: Path, severity: Severity, message: str) -> None:
        self.findings.append(Finding("unreadable-file", severity, path, message))


def walk(top: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> FolderListing:
    """Follows links. Skips hidden folders, our cases' files, and the `._*` files that macOS leaves on other disks."""
    listing = FolderListing()
    visits: Counter[Path] = Counter()
    real_top = top.resolve()
    pending = [(top, real_top, frozenset(real_top.parents))]
    while pending:
        folder, real, above = pending.pop()
        if real in above:
            listing.report(folder, "warning", "This link leads back to a folder that holds it, and was not followed.")
            continue
        visits[real] += 1
        if visits[real] > MAX_VISITS:
            raise AuditError(f"Links below {top} lead to {real} in more than {MAX_VISITS} ways.")
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            listing.report(folder, "error", f"The folder cannot be listed: {error.strerror}.")
            continue
        if folder != top and any(entry.name == _CASE_FILE for entry in entries) and is_case(folder / _CASE_FILE):
            entries = [entry for entry in entries if entry.name not in _CASE_CONTENT]
        for entry in _sift(folder, entries, listing, suffixes):
            target = (real / entry.name).resolve() if entry.is_symlink() else real / entry.name
            pending.append((folder / entry.name, target, above | {real}))
    return listing


def is_case(file: Path) -> bool:
    """Other tools write files of that name too."""
    with suppress(OSError, ValueError, RecursionError):
        if file.is_file() and file.stat().st_size <= MAX_CASE_BYTES:
            content = json.loads(file.read_bytes())
            return isinstance(content, dict) and content.keys() >= _CASE_KEYS
    return False


def _sift(
    folder: Path, entries: list[os.DirEntry[str]], listing: FolderListing, suffixes: tuple[str, ...]
) -> list[os.DirEntry[str]]:
    """Add a folder's files to the listing, and return the folders in it."""
    folders = []
    for entry in entries:
        hidden = entry.name.startswith(".")
        wanted = entry.name.lower().endswith(suffixes) and not entry.name.startswith("._")
        try:
            if entry.is_dir():
                if not hidden:
                    folders.append(entry)
                continue
            if not entry.is_file():
                entry.stat()
                if wanted:  # Opening a pipe would wait for ever.
                    listing.report(folder / entry.name, "error", "It is a pipe or a device, not a file.")
                continue
        except OSError as error:
            if not wanted and "." not in entry.name:  # It may well stand for a folder on a disk that is not mounted.
                listing.report(folder / entry.name, "error", f"The link cannot be followed: {error.strerror}.")
        if wanted:
            listing.files.setdefault(folder, []).append(entry.name)
    return folders
