"""The files that make up a dataset."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lidaraudit.findings import Finding, Unknown

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class DataFile:
    path: Path
    split: Split
    id: str
    """The path below the hash folder, or below raw/<split>, with forward slashes and no suffix."""


@dataclass(frozen=True)
class Dataset:
    tiles: tuple[DataFile, ...] = ()
    clouds: tuple[DataFile, ...] = ()
    """A cloud that two splits share through a linked folder is here once for each, with the same id."""
    root: Path | None = None
    """The folder that holds raw/ and processed/."""
    hash: str | None = None
    findings: tuple[Finding, ...] = ()
    """Folders that could not be listed, and listed clouds that have no file."""
    not_checked: tuple[str, ...] = ()
    """One sentence for each thing that was found and left out."""
    listed: bool = False
    """The training clouds are those of the user's own list."""
    unused: frozenset[str] = frozenset()
    """The ids of the tiles that, by that list, no split uses."""
    named: frozenset[Path] = frozenset()
    """The files that the user named one by one."""
    unknowns: tuple[Unknown, ...] = ()
    """What the run may read that is not here."""

    def noting(self, sentence: str) -> "Dataset":
        return replace(self, not_checked=(*self.not_checked, sentence))
