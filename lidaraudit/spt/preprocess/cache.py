"""Keeps each sub-tile's result and cloud on disk, by the content of its tile and the recipe.

Entries are JSON and HDF5, so reading them runs no code. Each is written whole, so runs can share the folder.
"""

import hashlib
import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.formats.tiles import decoding, open_regular
from lidaraudit.results.partition import Oracle, PartitionRemedy, PreprocessingFailure, SubtilePartition
from lidaraudit.results.scan import Footprint
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.storage import Stamp, draft_beside, source_checksum

TilePart = int | Footprint
"""The number of a sub-tile, or a window."""

_KEPT_FOR = 14 * 24 * 3600  # seconds since a tile's entries were last used
_OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?")
_LIBRARIES = ("numpy", "scipy", "pgeof", "pycut-pursuit", "pygrid-graph")


@dataclass(frozen=True)
class PartitionCache:
    """The entries of one recipe. `content` is always a tile's `content_of`."""

    folder: Path
    key: str

    @staticmethod
    def of(recipe: Recipe, folder: Path) -> "PartitionCache":
        code = source_checksum("spt/preprocess", "formats"), *map(version, _LIBRARIES)
        return PartitionCache(folder.absolute(), _digest((recipe.digest, code)))

    def known_content(self, path: Path, now: Stamp) -> str | None:
        """The tile's content as it was last seen, unless the file has changed since. It spares reading the file."""
        with suppress(OSError, ValueError):
            then, content = (note := self._note(path)).read_text().split()
            if then == _digest(now) and _OURS.fullmatch(content):
                _touch(note)
                return content
        return None

    def note_content(self, path: Path, then: Stamp, content: str) -> None:
        _write(self._note(path), f"{_digest(then)} {content}")

    def load(self, content: str, part: TilePart, *, cloud: bool, remedies: bool) -> SubtilePartition | None:
        """None when the entry is absent or damaged, or lacks the cloud or the remedies that are asked for."""
        entry, file = self._entry(content, part), self.cloud_path(content, part)
        with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            checksum, _, text = entry.read_text().partition("\n")
            if checksum != _digest(text):
                return None
            values = json.loads(text)
            found = _result(values["result"], part)
            _touch(entry.parent)
            cloud, remedies = cloud and found.is_complete, remedies and found.failure is not None
            if (cloud and _size(file) != values["bytes"]) or (remedies and found.remedies is None):
                return None
            return replace(found, cloud=file if cloud else None, remedies=found.remedies if remedies else None)
        return None

    def save(self, content: str, result: SubtilePartition) -> None:
        """A cache that cannot be written only makes the next run slower."""
        size = _size(result.cloud) if result.cloud else -1
        text = json.dumps({"result": asdict(replace(result, cloud=None)), "bytes": size})
        _write(self._entry(content, result.part), f"{_digest(text)}\n{text}")

    def cloud_path(self, content: str, part: TilePart) -> Path:
        return self._entry(content, part).with_suffix(".h5")

    def prune(self) -> None:
        """Remove the entries, of any recipe, that have not been used for two weeks."""
        with suppress(OSError):
            for entry in self.folder.iterdir():
                if _OURS.fullmatch(entry.name) and time.time() - entry.lstat().st_mtime > _KEPT_FOR:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _entry(self, content: str, part: TilePart) -> Path:
        return self.folder / f"{self.key}-{content}" / f"{part_name(part)}.json"

    def _note(self, path: Path) -> Path:
        return self.folder / _digest(str(path.absolute()))


def content_of(path: Path) -> str:
    """A checksum of a tile's bytes."""
    checksum = hashlib.sha256()
    with open_regular(path) as file, decoding():
        while block := file.read(1 << 20):
            checksum.update(block)
    return checksum.hexdigest()[:32]


def part_name(part: TilePart) -> str:
    return str(part) if isinstance(part, int) else _digest([float(edge) for edge in part])


def _result(values: dict[str, Any], part: TilePart) -> SubtilePartition:
    failure, remedies = values["failure"], values["remedies"]
    return replace(
        SubtilePartition(**_with_tuples(values)),
        part=part,
        cloud=None,
        failure=failure and PreprocessingFailure(**failure),
        oracle=tuple(Oracle(**_with_tuples(each)) for each in values["oracle"]),
        remedies=None if remedies is None else tuple(PartitionRemedy(**_with_tuples(each)) for each in remedies),
    )


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _write(target: Path, text: str) -> None:
    with suppress(AuditError), draft_beside(target) as draft:
        draft.write_text(text)
        draft.replace(target)


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
