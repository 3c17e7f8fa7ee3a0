"""The facts of files that were measured before. One entry for each file, so that runs can share the cache."""

import hashlib
import io
import os
import pickle
import zlib
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from lidaraudit import __version__
from lidaraudit.checks import facts
from lidaraudit.checks.context import MeasureSettings
from lidaraudit.checks.facts import CloudFacts, TileFacts
from lidaraudit.errors import AuditError
from lidaraudit.formats.crs import Crs, Unit
from lidaraudit.storage import Stamp, cache_folder, draft_beside, source_checksum

_ALLOWED = {
    (kind.__module__, kind.__name__): kind
    for kind in (*vars(facts).values(), Crs, Unit)
    if isinstance(kind, type) and is_dataclass(kind)
}


class _FactsOnly(pickle.Unpickler):
    """CI restores caches from other branches, so an entry must not be able to run code."""

    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED[module, name]


class FactsCache:
    def __init__(self, probe: MeasureSettings) -> None:
        source = source_checksum("checks", "formats", "spt")
        self._folder = cache_folder() / "scan" / _digest(f"{__version__} {source} {probe}".encode())

    def load(self, path: Path, now: Stamp) -> TileFacts | CloudFacts | None:
        """None when the entry is absent, out of date or damaged."""
        with suppress(Exception):
            then, found = _FactsOnly(io.BytesIO(zlib.decompress(self._entry(path).read_bytes()))).load()
            if then == now and isinstance(found, TileFacts | CloudFacts):
                return found
        return None

    def save(self, path: Path, then: Stamp, found: TileFacts | CloudFacts) -> None:
        """A cache that cannot be written only makes the next scan slower."""
        entry = self._entry(path)
        with suppress(AuditError, OSError), draft_beside(entry) as draft:
            draft.write_bytes(zlib.compress(pickle.dumps((then, found), protocol=5)))  # zlib adds a checksum
            draft.replace(entry)

    def _entry(self, path: Path) -> Path:
        return self._folder / _digest(os.fsencode(path.absolute()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
