"""Stores many skeletons in one folder, with a flat file for each column, so that they can be memory-mapped."""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lidaraudit.errors import AuditError
from lidaraudit.formats.cloud import Layout
from lidaraudit.skeleton.build import Skeleton, SkeletonSummary

_INDEX = "index.json"

# Columns that hold row numbers, with the level (relative to their own) and the column that they point into.
_POINTS_INTO = {
    "parent": (1, "stored"),
    "child_start": (-1, "stored"),
    "edge_start": (0, "edge_target"),
    "edge_target": (0, "stored"),
    "neighbour_start": (0, "neighbour_target"),
    "neighbour_target": (0, "stored"),
    "group_start": (0, "block_box"),
}


@dataclass(frozen=True)
class ArchiveEntry:
    """Where one cloud's skeleton lies in an archive."""

    summary: SkeletonSummary
    starts: dict[str, int]
    """Its first row in each column, by `column_name`."""


@dataclass(frozen=True)
class SkeletonArchive:
    """The skeletons of many clouds, mapped from disk."""

    entries: dict[str, ArchiveEntry]
    columns: dict[str, np.ndarray]
    folder: Path
    loaded: dict[tuple[str, str], Any] = field(default_factory=dict, compare=False, repr=False)
    """Columns as tensors, by device and name, so that the splits share one copy on a GPU."""


def column_name(level: int, name: str) -> str:
    return f"{level}.{name}"


def side_key(key: str, side: bool) -> str:
    """The name of one side of a cloud. No path can have it."""
    return f"{key}\0{side:d}"


class ArchiveWriter:
    """Writes an archive. It takes skeletons in any order, and holds none of them in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, ArchiveEntry] = {}
        self._rows: Counter[str] = Counter()
        self._types: dict[str, tuple[str, tuple[int, ...]]] = {}

    def start_from(self, archive: SkeletonArchive) -> None:
        """Copy in all of another archive. A skeleton that is added later replaces the one with its key."""
        self.entries = dict(archive.entries)
        for column, rows in archive.columns.items():
            self._append(column, rows)

    def add(self, key: str, skeleton: Skeleton) -> None:
        named = [(level, name) for level, columns in skeleton.levels.items() for name in columns]
        starts = {column_name(*each): self._rows[column_name(*each)] for each in named}
        for level, name in named:
            rows, column = skeleton.levels[level][name], column_name(level, name)
            if name in _POINTS_INTO and level + _POINTS_INTO[name][0] in skeleton.levels:
                step, target = _POINTS_INTO[name]
                shift = starts[column_name(level + step, target)]
                if shift + len(skeleton.levels[level + step][target]) > np.iinfo(rows.dtype).max:
                    raise AuditError(
                        f"The clouds have over {np.iinfo(rows.dtype).max:,} nodes at one level, the limit."
                    )
                rows = rows + rows.dtype.type(shift)
            self._append(column, rows)
        self.entries[key] = ArchiveEntry(skeleton.summary, starts)
        for side, part in skeleton.sides.items():
            self.add(side_key(key, side), part)

    def _append(self, column: str, rows: np.ndarray) -> None:
        with (self.folder / column).open("ab") as file:
            file.write(np.ascontiguousarray(rows).data)
        self._rows[column] += len(rows)
        self._types[column] = rows.dtype.str, rows.shape[1:]

    def finish(self) -> None:
        for name in self._types:  # so that a power cut cannot leave an index over unwritten columns
            with (self.folder / name).open("ab") as file:
                os.fsync(file.fileno())
        columns = {
            name: (dtype, (self._rows[name], *shape), _stamp(self.folder / name))
            for name, (dtype, shape) in self._types.items()
        }
        entries = {key: asdict(entry) for key, entry in self.entries.items()}
        (self.folder / _INDEX).write_text(json.dumps({"columns": columns, "entries": entries}))


def _stamp(column: Path) -> list[int]:
    """Changes with any write, which a checksum could tell only by reading every column."""
    status = column.stat()
    return [status.st_size, status.st_mtime_ns]


def open_archive(folder: Path) -> SkeletonArchive | None:
    """None when there is no whole archive there."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if any(_stamp(folder / name) != stamp for name, (_, _, stamp) in index["columns"].items()):
            return None
        columns = {
            name: np.memmap(folder / name, dtype, "r", shape=tuple(shape)) if shape[0] else np.zeros(shape, dtype)
            for name, (dtype, shape, _) in index["columns"].items()
        }
        return SkeletonArchive({key: _entry(**entry) for key, entry in index["entries"].items()}, columns, folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _entry(summary: dict[str, Any], starts: dict[str, int]) -> ArchiveEntry:
    fields: dict[str, Any] = {key: tuple(each) if isinstance(each, list) else each for key, each in summary.items()}
    fields["layout"] = Layout(fields["layout"])
    return ArchiveEntry(SkeletonSummary(**fields), starts)
