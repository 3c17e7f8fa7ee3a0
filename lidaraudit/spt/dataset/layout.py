"""Lists the files below a folder, and tells where each folder lies in SPT's dataset tree.

The tree has tiles in `<root>/raw/<split>/` and clouds in `<root>/processed/<split>/<hash>/`.
"""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.formats.tiles import READERS
from lidaraudit.results.findings import Finding
from lidaraudit.settings.values import Severity
from lidaraudit.spt.config.training import SPLITS

TILE_SUFFIXES = tuple(READERS)
CLOUD_SUFFIXES = (".h5", ".hdf5")
UNPRUNED = ".unpruned"
"""Below processed/ in a repaired copy: the whole clouds, for the splits that shared the training folder."""
MAX_VISITS = 200  # of one folder; links that fork and join again lead to it in exponentially many ways
_HASH = re.compile(r"[0-9a-f]{32}")

CASE_FILE = "case.json"
MAX_CASE_BYTES = 256 << 20  # the nodes kept by a batch of whole tiles take a few MB
_CASE_KEYS = {"format", "source", "outcome", "clouds"}
_CASE_CONTENT = ("clouds", "batch.h5", "crop.laz")


@dataclass(frozen=True)
class TreePlace:
    """Where one folder lies in a dataset tree. Its paths are spelt as the user's path is, where that is possible."""

    root: Path
    """The folder that holds raw/ and processed/."""
    home: Path
    """The raw/ or processed/ folder itself."""
    split: str
    hash: str | None
    below: tuple[str, ...]
    """The folders between the hash, or raw/<split>, and this one."""


@dataclass
class FolderListing:
    """The data files below a folder, and the findings for what could not be listed."""

    files: dict[Path, list[str]] = field(default_factory=dict)
    """The names in each folder. Broken links are kept, so that whoever opens them reports them."""
    findings: list[Finding] = field(default_factory=list)

    def report(self, path: Path, severity: Severity, message: str) -> None:
        self.findings.append(Finding("unreadable-file", severity, path, message))


def tile_place(folder: Path) -> TreePlace | None:
    """The place of a folder of tiles, or None when it is in no tree."""
    parts = absolute(folder).parts
    for at in range(len(parts) - 1, 1, -1):
        if (split := parts[at].lower()) in SPLITS and parts[at - 1].lower() == "raw":
            return _place(folder, len(parts) - at, split, None, parts[at + 1 :])
    # Some datasets keep the tiles of every split in raw/ itself.
    for at in range(len(parts) - 1, 0, -1):
        if parts[at].lower() == "raw" and os.path.isdir(Path(*parts[:at], "processed")):  # noqa: PTH112
            return _place(folder, len(parts) - at - 1, "train", None, parts[at + 1 :])
    return None


def cloud_place(folder: Path) -> TreePlace | None:
    """The same for clouds. A hash below a split is enough, since processed/ may be renamed or reached by a link."""
    parts = absolute(folder).parts
    for at in range(len(parts) - 1, 1, -1):
        split, hash_name = parts[at].lower(), parts[at + 1] if at + 1 < len(parts) else None
        if split in SPLITS and (parts[at - 1].lower() == "processed" or _HASH.fullmatch(hash_name or "")):
            return _place(folder, len(parts) - at, split, hash_name, parts[at + 2 :])
    return None


def absolute(path: Path) -> Path:
    """The absolute path, with links unresolved: val/<hash> is its own place, even when it leads to train/<hash>."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def is_case(file: Path) -> bool:
    """Whether a `CASE_FILE` is that of one of our case folders. Other tools write files of that name too."""
    with suppress(OSError, ValueError, RecursionError):
        if file.is_file() and file.stat().st_size <= MAX_CASE_BYTES:
            content = json.loads(file.read_bytes())
            return isinstance(content, dict) and content.keys() >= _CASE_KEYS
    return False


def walk(top: Path, suffixes: tuple[str, ...] = TILE_SUFFIXES + CLOUD_SUFFIXES) -> FolderListing:
    """List the files below `top`, following links. Hidden folders and the data in our case folders are skipped."""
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
        if folder != top and any(entry.name == CASE_FILE for entry in entries) and is_case(folder / CASE_FILE):
            entries = [entry for entry in entries if entry.name not in _CASE_CONTENT]
        for entry in _list_files(folder, entries, listing, suffixes):
            target = (real / entry.name).resolve() if entry.is_symlink() else real / entry.name
            pending.append((folder / entry.name, target, above | {real}))
    return listing


def _list_files(
    folder: Path, entries: list[os.DirEntry], listing: FolderListing, suffixes: tuple[str, ...]
) -> list[os.DirEntry]:
    """Add a folder's files to the listing, and return the folders in it. macOS leaves `._*` files on other disks."""
    folders = []
    for entry in entries:
        wanted = entry.name.lower().endswith(suffixes) and not entry.name.startswith("._")
        try:
            if entry.is_dir():
                if not entry.name.startswith("."):
                    folders.append(entry)
                continue
            if not entry.is_file():
                entry.stat()  # It raises for a broken link.
                if wanted:  # Opening a pipe would wait for ever.
                    listing.report(folder / entry.name, "error", "It is a pipe or a device, not a file.")
                continue
        except OSError as error:
            if not wanted and "." not in entry.name:  # It may well stand for a folder on a disk that is not mounted.
                listing.report(folder / entry.name, "error", f"The link cannot be followed: {error.strerror}.")
        if wanted:
            listing.files.setdefault(folder, []).append(entry.name)
    return folders


def _place(folder: Path, steps: int, split: str, hash_name: str | None, below: tuple[str, ...]) -> TreePlace:
    """The place of a folder that lies `steps` below raw/ or processed/."""
    return TreePlace(ancestor(folder, steps + 1), ancestor(folder, steps), split, hash_name, below)


def ancestor(folder: Path, steps: int) -> Path:
    """The folder that lies `steps` above, spelt as this one is where that is possible."""
    parts = folder.parts if steps <= len(folder.parts) and ".." not in folder.parts else absolute(folder).parts
    return Path(*parts[: len(parts) - steps])
