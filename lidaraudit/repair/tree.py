"""What goes where in the repaired copy, so that SPT finds all that it had and preprocesses nothing again."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lidaraudit.dataset.files import SPLITS, Dataset
from lidaraudit.dataset.layout import UNPRUNED, absolute, cloud_place
from lidaraudit.dataset.walk import CLOUD_SUFFIXES, walk
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding
from lidaraudit.repair.output import common_folder


@dataclass(frozen=True)
class CloudCopy:
    source: Path
    pruned: bool


@dataclass
class Tree:
    """The keys are paths below the output folder."""

    home: Path = Path()
    """The new dataset."""
    folders: list[Path] = field(default_factory=list)
    clouds: dict[Path, CloudCopy] = field(default_factory=dict)
    links: dict[Path, Path] = field(default_factory=dict)
    copies: dict[Path, Path] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    not_copied: list[str] = field(default_factory=list)


def is_dataset_tree(dataset: Dataset) -> bool:
    """Rather than loose clouds."""
    root = dataset.root and absolute(dataset.root)
    inside = {
        bool((place := cloud_place(each.path.parent)) and absolute(place.root) == root) for each in dataset.clouds
    }
    if len(inside) > 1:
        raise AuditError(f"Some clouds are in the dataset {dataset.root} and some are not. Fix them separately.")
    return any(inside)


def plan_tree(dataset: Dataset, paths: Sequence[Path], pruned: Collection[Path]) -> Tree:
    """A dataset tree is copied whole, however little of it `paths` name."""
    planner = _Planner({absolute(path): path for path in pruned})
    try:
        if dataset.root and is_dataset_tree(dataset):
            planner.add_dataset(dataset.root, dataset.clouds[0].path, dataset.hash)
        else:
            base = common_folder(paths)
            for path in paths:
                add = planner.add_folder if path.is_dir() else planner.add_file
                add(path, absolute(path).relative_to(base))
    except OSError as error:
        raise AuditError(f"Cannot list {error.filename}: {error.strerror}.") from error
    return planner.tree


class _Planner:
    def __init__(self, pruned: dict[Path, Path]) -> None:
        self.tree, self._pruned = Tree(), pruned

    def add_dataset(self, root: Path, cloud: Path, hash_name: str | None) -> None:
        tree, processed = self.tree, root / absolute(cloud).relative_to(absolute(root)).parts[0]
        tree.home = Path(absolute(root).name)
        new = tree.home / processed.name
        tree.links |= {tree.home / each.name: _real(each) for each in _visible(root) if each != processed}
        splits = []
        for entry in _visible(processed):
            if entry.name.lower() in SPLITS and entry.is_dir():
                splits.append(entry)
            elif entry.is_file():  # SPT writes pre_filter.pt again in place, which must not reach the input
                tree.copies[new / entry.name] = entry
            else:
                tree.links[new / entry.name] = _real(entry)
        self._add_splits(sorted(splits, key=lambda split: SPLITS.index(split.name.lower())), new, hash_name or "")
        others = {each.name for split in splits for each in _visible(split) if each.is_dir()} - {hash_name}
        if hash_name and others:
            tree.not_copied.append(f"Other hash folders are not in the copy: {', '.join(sorted(others))}.")

    def _add_splits(self, splits: Sequence[Path], new: Path, hash_name: str) -> None:
        shared: dict[Path, Path] = {}  # a real folder, and its copy for the splits that link to it
        for split in splits:
            folder, target = split / hash_name, new / split.name / hash_name
            if not os.path.lexists(folder):
                continue
            if (copy := shared.get(_real(folder))) is None:
                self.add_folder(folder, shared.setdefault(_real(folder), target))
                continue
            if any(cloud.pruned and path.is_relative_to(copy) for path, cloud in self.tree.clouds.items()):
                copy = shared[_real(folder)] = new / UNPRUNED / hash_name
                self.add_folder(folder, copy)
            self.tree.links[target] = Path(os.path.relpath(copy, target.parent))

    def add_folder(self, top: Path, target: Path) -> None:
        """File by file, so that a cloud which SPT makes later does not land in the input."""
        listing = walk(top)
        self.tree.findings += listing.findings
        self.tree.folders.append(target)
        for folder in dict.fromkeys([top, *listing.files] if os.access(top, os.R_OK) else []):
            for path in {*(folder / name for name in listing.files.get(folder, ())), *_visible(folder)}:
                if not path.is_dir():
                    self.add_file(path, target / path.relative_to(top))

    def add_file(self, path: Path, target: Path) -> None:
        if path.name.lower().endswith(CLOUD_SUFFIXES):
            self.tree.clouds[target] = CloudCopy(self._pruned.get(absolute(path), path), absolute(path) in self._pruned)
        else:
            self.tree.links[target] = _real(path)


def _visible(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
