"""Passes a raw tile through the user's own reader, and measures the points that SPT would get."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidaraudit.checks.context import MeasureSettings
from lidaraudit.checks.facts import ArrayFacts, Facts, ReaderError, TileFacts
from lidaraudit.checks.measure.rounding import coarsest_rounding
from lidaraudit.checks.measure.tile import measure_tile
from lidaraudit.errors import UnreadableError, UserCodeError, blaming_the_file
from lidaraudit.formats.tiles import CHUNK_POINTS, Crs, TileChunk, TileReader
from lidaraudit.spt.dataset.files import DataFile
from lidaraudit.spt.process import READ_SECONDS, LiveDataset

SLOWEST_READER = 1e5  # bytes a second: a reader may parse text in Python
_SAME_SIZE = 1.5  # the ratio of two widths that a filter can explain, where feet to metres is 3.3


class ReadTile(TileReader):
    """The arrays that the user's reader gave. Its classes are training ids."""

    format_name = "What your reader gives"

    def __init__(self, arrays: dict[str, np.ndarray], offset: np.ndarray) -> None:
        pos = arrays["pos"]
        self._arrays = {key: values for key, values in arrays.items() if len(values) == len(pos)}
        if not (finite := np.isfinite(pos).all(axis=1)).all():
            self._arrays = {key: values[finite] for key, values in self._arrays.items()}
        self.pos = self._arrays["pos"]
        self.count = len(self.pos)
        self._low, high = np.array([self.pos.min(0), self.pos.max(0)] if self.count else np.zeros((2, 3)), np.float64)
        self.scale, self.offset = np.maximum((high - self._low) / 2**30, 1e-9), offset + self._low
        self.dimensions = frozenset("labels" if key == "y" else key for key in self._arrays)

    def chunks(self) -> Iterator[TileChunk]:
        for start in range(0, self.count, CHUNK_POINTS):
            own = {key: np.nan_to_num(values[start : start + CHUNK_POINTS]) for key, values in self._arrays.items()}
            xyz = np.rint((own["pos"] - self._low) / self.scale).T.astype(np.int32, order="C")
            labels = own.get("y")
            if labels is not None:  # SPT also takes a histogram for each point.
                labels = labels.astype(np.int64) if labels.ndim == 1 else labels.argmax(axis=1)
            yield TileChunk(xyz, labels, own.get("intensity"), list(own["rgb"].T) if "rgb" in own else ())


def measure_through_reader(live: LiveDataset, tile: DataFile, stored: Facts | None, settings: MeasureSettings) -> Facts:
    """`stored` is what was measured in the file itself, which alone has the header."""
    with tempfile.TemporaryDirectory(prefix="lidaraudit-") as folder:
        process, seconds = live.process, READ_SECONDS + _size(tile.path) / SLOWEST_READER
        try:
            request = {"path": tile.path.absolute(), "split": tile.split, "folder": folder}
            reply = process.ask(f"reading {tile.path}", "dataset.read", seconds=seconds, **request)
        except UserCodeError as error:
            trace = f". Its traceback, most recent call last: {'; '.join(error.trace)}" if error.trace else ""
            return ReaderError(f"{error.cause}{trace}")
        offset = np.array(reply["offset"]) if len(reply["offset"] or ()) == 3 else None
        try:
            with blaming_the_file():
                arrays = {file.stem: np.load(file, mmap_mode="r") for file in Path(folder).iterdir()}
                read = ReadTile(arrays, np.zeros(3) if offset is None else offset)
                facts = measure_tile(read, settings)
        except UnreadableError as error:
            return ReaderError(str(error))
        if read.count and not facts.looks_like_degrees:
            facts = replace(
                facts, rounding=coarsest_rounding(read.pos, np.abs(read.pos).max(0), offset, settings.voxel)
            )
    facts = replace(facts, reader={key: ArrayFacts(**each) for key, each in reply["arrays"].items()})
    return _with_header(facts, stored) if isinstance(stored, TileFacts) else facts


def _with_header(facts: TileFacts, stored: TileFacts) -> TileFacts:
    """The file's units no longer hold when the reader has converted them."""
    widths = [each.cover.footprint[2] - each.cover.footprint[0] if each.cover else 0 for each in (facts, stored)]
    converted = max(widths) > _SAME_SIZE * min(widths)
    return replace(facts, crs=Crs() if converted else stored.crs, header_faults=stored.header_faults)


def _size(path: Path) -> int:
    """A raw tile may be a folder of files, as in S3DIS."""
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]
    return sum(file.stat().st_size for file in files if file.is_file())
