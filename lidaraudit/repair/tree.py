"""Plans what goes where in the repaired copy, so that SPT finds all that it had and preprocesses nothing again.

Everything in the input is either planned or reported, since the user may delete the original.
"""

import itertools
import os
import stat
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.repair.output import common_folder
from lidaraudit.results.findings import Finding
from lidaraudit.settings.values import Severity
from lidaraudit.spt.config.training import SPLITS
from lidaraudit.spt.dataset.files import Dataset
from lidaraudit.spt.dataset.layout import (
    CASE_FILE,
    CLOUD_SUFFIXES,
    TILE_SUFFIXES,
    UNPRUNED,
    absolute,
    cloud_place,
    is_case,
)
from lidaraudit.wording import joined

RECORD = "fix.json"
_REWRITTEN_BY_SPT = ("pre_transform.pt", "pre_filter.pt")
_SPLIT_ORDER = (UNPRUNED, *SPLITS)  # of the splits that share a folder, the first gets the files


@dataclass(frozen=True)
class FileCopy:
    """One file of the copy."""

    source: Path
    target: Path
    size: int
    is_cloud: bool
    """Whether it is a cloud of the chosen hash, which `--drop-level` changes."""
    removed: tuple[int, ...]
    """The level-1 nodes to prune."""
    may_hard_link: bool


class CopyPlan:
    """The folders, files and links of the copy. Every target is a path below the output folder.

    Real folders are planned first and links last, so that a link can lead to the copy of what it led to. In methods,
    `clouds` says that SPT reads clouds at that path. A link there must not lead to a pruned cloud.
    """

    def __init__(self, dataset: Dataset, paths: Sequence[Path], removed: Mapping[Path, Iterable[int]]) -> None:
        """A dataset tree is copied whole, even when `paths` name only a part of it."""
        self.home = Path()  # the new dataset
        self.folders: dict[Path, Path] = {}  # the real path of each original, by target
        self.files: list[FileCopy] = []
        self.links: dict[Path, Path] = {}  # symbolic links, by target; each is relative and stays inside the copy
        self.findings: list[Finding] = []
        self.not_copied: list[str] = []
        self._pruned = {absolute(path): (path, tuple(map(int, nodes))) for path, nodes in removed.items()}
        self._holds_pruned = {folder for path in self._pruned for folder in (path, *path.parents)}
        self._copies: dict[Path, Path] = {}  # targets, by real path
        self._whole_copies: dict[Path, Path] = {}  # those where SPT reads clouds, with nothing pruned
        self._waiting: deque[tuple[Path, Path, bool]] = deque()  # links that have yet to be planned
        try:
            if dataset.root and is_dataset_tree(dataset):
                self._add_dataset(dataset.root, dataset.clouds[0].path, dataset.hash)
            else:
                self._add_loose(paths)
        except OSError as error:
            raise AuditError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _add_dataset(self, root: Path, cloud: Path, hash_name: str | None) -> None:
        processed = root / absolute(cloud).relative_to(absolute(root)).parts[0]
        home = self.home = Path(absolute(root).name)
        rest = [(each, home / each.name) for each in self._open(root, home) if each != processed]
        new, splits = home / processed.name, []
        for entry in self._open(processed, new):
            if entry.name.lower() in _SPLIT_ORDER and os.path.isdir(entry):  # noqa: PTH112
                splits.append(entry)
            else:
                rest.append((entry, new / entry.name))
        other_hashes = set()
        for split in sorted(splits, key=lambda split: _SPLIT_ORDER.index(split.name.lower())):
            if not hash_name:
                self._add_split(split, new / split.name, new / UNPRUNED)
                continue
            for entry in self._open(split, new / split.name):
                if entry.name == hash_name and os.path.isdir(entry):  # noqa: PTH112
                    self._add_split(entry, new / split.name / hash_name, new / UNPRUNED / hash_name)
                elif entry.name != hash_name and _is_hash_folder(entry):
                    other_hashes.add(entry.name)
                else:
                    rest.append((entry, new / split.name / entry.name))
        for source, target in rest:
            self._add(source, target, clouds=False)
        self._add_links()
        if other_hashes:
            self._note(f"Other hash folders are not in the copy: {', '.join(sorted(other_hashes))}.")
        self._note_rest(absolute(root).parent, [root])

    def _add_loose(self, paths: Sequence[Path]) -> None:
        base, named = common_folder(paths), {absolute(path): path for path in paths}
        for full, path in named.items():
            if not any(folder in named for folder in full.parents):
                self._add(path, full.relative_to(base), clouds=True, follow=path.is_dir())
        self._add_links()
        self._note_rest(base, paths)

    def _add_split(self, folder: Path, target: Path, unpruned: Path) -> None:
        """Keep SPT's links between splits. Validation and test keep every point, so theirs lead to unpruned clouds."""
        real, has_pruned = _real(folder), absolute(folder) in self._holds_pruned
        shared = real in self._copies and not has_pruned
        if shared and real not in self._whole_copies and unpruned not in self.folders:
            self._add_folder(folder, unpruned, clouds=True)
        if not has_pruned and real in self._whole_copies:
            self._link(target, self._whole_copies[real])
        else:
            self._add_folder(folder, target, clouds=True)

    def _add(self, source: Path, target: Path, clouds: bool, *, follow: bool = False) -> None:
        if target == Path(RECORD):  # an earlier run's record is kept, under another name
            names = (Path(f"fix-{number}.json") for number in itertools.count(1))
            target = next(name for name in names if not os.path.lexists(source.parent / name))
        if os.path.islink(source) and not follow:  # noqa: PTH114
            self._waiting.append((source, target, clouds))
            return
        try:
            status = source.stat()
        except OSError as error:
            self._report_unreachable(source, error)
            return
        if stat.S_ISDIR(status.st_mode):
            self._add_folder(source, target, clouds and (follow or not source.name.startswith(".")))
        elif not stat.S_ISREG(status.st_mode):
            self._report(source, "warning", "it is a pipe, a socket or a device")
        elif not os.access(source, os.R_OK):
            self._report(source, "error", "it cannot be read")
        else:
            self._add_file(source, target, clouds, status.st_size)

    def _add_folder(self, source: Path, target: Path, clouds: bool) -> None:
        entries = self._open(source, target, clouds)
        case = target != Path() and is_case(source / CASE_FILE)  # its clouds are a record, and must not change
        for entry in entries:
            self._add(entry, target / entry.name, clouds and not case)

    def _add_file(self, source: Path, target: Path, clouds: bool, size: int) -> None:
        if not source.is_symlink():
            self._remember(source, target, clouds)
        is_cloud = clouds and source.name.lower().endswith(CLOUD_SUFFIXES) and not source.name.startswith("._")
        source, removed = self._pruned.get(absolute(source), (source, ()))  # as the other results spell its path
        self.files.append(FileCopy(source, target, size, is_cloud, removed, source.name not in _REWRITTEN_BY_SPT))

    def _add_links(self) -> None:
        """Keep each link whose destination is in the copy. Replace every other link with what it leads to."""
        while self._waiting:
            source, target, clouds = self._waiting.popleft()
            real = _real(source)
            above = {self.folders[each]: each for each in target.parents if each in self.folders}
            copy = above.get(real) or (self._whole_copies if clouds else self._copies).get(real)
            if copy and absolute(source) not in self._holds_pruned and source.name not in _REWRITTEN_BY_SPT:
                self._link(target, copy)
            elif any(real in folder.parents for folder in above):
                self._report(source, "warning", f"it links to {real}, a folder that holds it")
            else:
                self._add(source, target, clouds, follow=True)

    def _open(self, source: Path, target: Path, clouds: bool = False) -> list[Path]:
        """Plan a folder, and list what it holds."""
        try:
            entries = sorted(source.iterdir())
        except OSError as error:
            self._report(source, "error", f"the folder cannot be listed ({error.strerror})")
            entries = []
        self.folders[target] = _real(source)
        self._remember(source, target, clouds)
        return entries

    def _remember(self, source: Path, target: Path, clouds: bool) -> None:
        real = _real(source)
        self._copies.setdefault(real, target)
        if clouds and absolute(source) not in self._holds_pruned:
            self._whole_copies.setdefault(real, target)

    def _link(self, target: Path, copy: Path) -> None:
        self.links[target] = Path(os.path.relpath(copy, target.parent))

    def _report_unreachable(self, source: Path, error: OSError) -> None:
        if not os.path.islink(source):  # noqa: PTH114
            self._report(source, "error", f"it cannot be read ({error.strerror})")
            return
        # With no suffix, it may stand for a folder on a disk that is not mounted.
        data = source.suffix.lower() in ("", *TILE_SUFFIXES, *CLOUD_SUFFIXES)
        reason = f"its link to {source.readlink()} cannot be followed ({error.strerror})"
        self._report(source, "error" if data else "warning", reason)

    def _report(self, source: Path, severity: Severity, reason: str) -> None:
        message, advice = f"It is not in the copy: {reason}.", "Keep the original if you need it."
        self.findings.append(Finding("unreadable-file", severity, source, message, advice=advice))

    def _note_rest(self, base: Path, copied: Sequence[Path]) -> None:
        """The output replaces `base`, so name what else `base` holds, such as another dataset."""
        named = set(map(absolute, copied))
        partly = {folder for path in named for folder in path.parents if folder.is_relative_to(base)}
        rest: list[Path] = []
        for folder in partly:
            if named.isdisjoint((folder, *folder.parents)):
                with suppress(OSError):
                    rest += [each for each in folder.iterdir() if each not in named and each not in partly]
        if names := sorted(str(each.relative_to(base)) for each in rest):
            self._note(f"The rest of {base} is not in the copy: {joined(names)}.")

    def _note(self, sentence: str) -> None:
        self.not_copied.append(f"{sentence} Move what you need before you delete the original.")


def is_dataset_tree(dataset: Dataset) -> bool:
    """Whether the clouds are in SPT's folder layout, rather than loose."""
    root = dataset.root and absolute(dataset.root)
    inside = {
        bool((place := cloud_place(each.path.parent)) and absolute(place.root) == root) for each in dataset.clouds
    }
    if len(inside) > 1:
        raise AuditError(f"Some clouds are in the dataset {dataset.root} and some are not. Fix them separately.")
    return any(inside)


def _is_hash_folder(entry: Path) -> bool:
    """A broken link counts too: SPT's links between splits are absolute, so those of an old hash may be broken."""
    broken = not entry.suffix and not os.path.exists(entry)  # noqa: PTH110
    return not entry.name.startswith(".") and (broken or os.path.isdir(entry))  # noqa: PTH112


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
