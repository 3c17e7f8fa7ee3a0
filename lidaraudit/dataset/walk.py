"""List the point-cloud files below a folder."""

import json
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding, Severity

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


@dataclass
class Listing:
    files: dict[Path, list[str]] = field(default_factory=dict)
    """The names in each folder. Broken links are kept, so that whoever opens them reports them."""
    findings: list[Finding] = field(default_factory=list)

    def report(self, path: Path, severity: Severity, message: str) -> None:
        self.findings.append(Finding("unreadable-file", severity, path, message))


def walk(top: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> Listing:
    """Follows links. Skips hidden folders, our cases' files, and the `._*` files that macOS leaves on other disks."""
    listing = Listing()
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
    folder: Path, entries: list[os.DirEntry[str]], listing: Listing, suffixes: tuple[str, ...]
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
