"""Writes small copies of a raw tile with other class codes, to find out what a reader makes of each code."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import laspy
import numpy as np
from plyfile import PlyData, PlyElement

from lidaraudit.errors import blaming_the_file
from lidaraudit.formats.las import open_las
from lidaraudit.formats.ply_fields import label_field, position_fields
from lidaraudit.formats.ply_rows import PlyRows
from lidaraudit.formats.tiles import is_ply, open_regular

SAMPLE_POINTS = 200
USUAL_CODES = 256

_UNDESCRIBED = "ExtraBytes"
_WIDER_FORMAT = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}  # the older formats have five bits for the class


class TileSample(Protocol):
    """The first points of a tile, with all their fields."""

    positions: np.ndarray
    classes: np.ndarray
    codes: range
    """The codes to try, of those that its field can hold."""

    def write(self, classes: np.ndarray, target: Path) -> None:
        """Write as many of the points as there are `classes`."""


class LasSample:
    """The `TileSample` of a LAS or LAZ tile."""

    def __init__(self, file: Path) -> None:
        self._content = content = laspy.read(file)
        self.positions, self.classes = np.array(content.xyz), np.array(content.classification)
        self.codes = range(32 if content.point_format.id in _WIDER_FORMAT else USUAL_CODES)

    def write(self, classes: np.ndarray, target: Path) -> None:
        copy = laspy.LasData(self._content.header, self._content.points[: len(classes)].copy())
        copy.classification = classes
        copy.write(target, laz_backend=laspy.LazBackend.Lazrs)


class PlySample:
    """The `TileSample` of a PLY tile."""

    def __init__(self, file: Path) -> None:
        (self._element,) = PlyData.read(str(file), mmap=False).elements
        rows = self._element.data
        self._field = label_field(rows.dtype.names)
        self.positions = np.stack([rows[axis] for axis in position_fields(rows.dtype.names)], axis=1).astype(float)
        self.classes = np.nan_to_num(rows[self._field]).astype(np.int64) if self._field else np.zeros(len(rows), int)
        kind = rows.dtype[self._field] if self._field else np.dtype(np.uint8)
        self.codes = range(0 if kind.kind == "u" else -1, USUAL_CODES // 2 if kind.char == "b" else USUAL_CODES)

    def write(self, classes: np.ndarray, target: Path) -> None:
        rows = self._element.data[: len(classes)].copy()
        if self._field:
            rows[self._field] = classes
        _write_ply(rows, self._element.name, target)


def cut_samples(folder: Path, tile: Path) -> list[Path]:
    """Write the first points of a tile into `folder`, with the form that holds the most codes first.

    It runs in a worker, since a damaged tile can hang or kill its decoder. Raises `UnreadableError`, also when a sample
    cannot be read and copied in its turn.
    """
    with blaming_the_file():
        files = list(_cut_ply(folder, tile) if is_ply(tile) else _cut_las(folder, tile))
        for sample in map(open_sample, files):
            sample.write(sample.classes, folder / f"copy{tile.suffix}")
        return files


def open_sample(file: Path) -> TileSample:
    return PlySample(file) if is_ply(file) else LasSample(file)


def _cut_las(folder: Path, path: Path) -> Iterator[Path]:
    with open_las(path) as tile:
        header, records = tile.header, next(iter(tile.records()))[:SAMPLE_POINTS].copy()
    header.vlrs = [vlr for vlr in header.vlrs if vlr.user_id != "copc"]
    header.version = max(header.version, laspy.header.Version(1, 1))  # laspy cannot write LAS 1.0
    forms = [laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))]
    # laspy makes this field for bytes that no record describes, and cannot read a file in which it has described them.
    if _UNDESCRIBED in header.point_format.extra_dimension_names:
        forms[0].remove_extra_dim(_UNDESCRIBED)
    if wider := _WIDER_FORMAT.get(header.point_format.id):  # Other tiles of the dataset may have the newer formats.
        forms.insert(0, laspy.convert(forms[0], point_format_id=wider, file_version="1.4"))
    for number, content in enumerate(forms):
        content.write(file := folder / f"sample-{number}.las")
        yield file


def _cut_ply(folder: Path, path: Path) -> Iterator[Path]:
    with open_regular(path) as file:
        rows = PlyRows(file)
        _write_ply(next(iter(rows))[:SAMPLE_POINTS], rows.points.name, sample := folder / "sample.ply")
    yield sample


def _write_ply(rows: np.ndarray, element: str, target: Path) -> None:
    PlyData([PlyElement.describe(rows.astype(rows.dtype.newbyteorder("=")), element)]).write(str(target))
