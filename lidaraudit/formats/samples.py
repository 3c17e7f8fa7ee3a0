"""Writes small copies of a raw tile with other class codes, to find out what a reader makes of each code."""

from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

from lidaraudit.errors import blaming_the_file
from lidaraudit.formats.las import open_las

SAMPLE_POINTS = 200
USUAL_CODES = 256

_WIDER_FORMAT = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}


class TileSample:
    """The first points of a LAS or LAZ tile."""

    def __init__(self, content: laspy.LasData) -> None:
        self._content = content
        self.classes = np.array(content.classification)
        self.positions = np.array(content.xyz)
        self.codes = USUAL_CODES if content.point_format.id not in _WIDER_FORMAT else 32
        """How many codes its field can hold."""

    def write(self, classes: np.ndarray, target: Path) -> None:
        """Write as many of the points as there are `classes`."""
        copy = laspy.LasData(self._content.header, self._content.points[: len(classes)].copy())
        copy.classification = classes
        copy.write(target, laz_backend=laspy.LazBackend.Lazrs)


def samples_of(path: Path) -> list[TileSample]:
    """Forms of one sample, with the one that holds the most codes first. Raises `UnreadableError`."""
    with blaming_the_file():
        return list(_las_samples(path))


def _las_samples(path: Path) -> Iterator[TileSample]:
    with open_las(path) as tile:
        header, records = tile.header, next(iter(tile.records()))[:SAMPLE_POINTS].copy()
    header.vlrs = [vlr for vlr in header.vlrs if vlr.user_id != "copc"]
    content = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
    if wider := _WIDER_FORMAT.get(header.point_format.id):  # Other tiles of the dataset may have the newer formats.
        yield TileSample(laspy.convert(content, point_format_id=wider, file_version="1.4"))
    yield TileSample(content)
