"""Read the rows of a PLY file's points in bounded memory, and make sure that its other elements are whole.

plyfile parses the header and gives each element's dtype. It would load text and lists whole, and one value at a time,
so numpy reads the rows.
"""

import codecs
import io
import os
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import BinaryIO

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.ply_fields import point_element
from lidaraudit.formats.tiles import CHUNK_POINTS
from lidaraudit.wording import counted

MAX_HEADER_BYTES = 256 << 10
MAX_LINE = 10_000  # characters in a row of text

_CHUNK_BYTES = 4 << 20
_CHUNK_LINES = 20_000
_AS_ASCII = bytes(range(128)) + b"?" * 128


class PlyRows:
    """The header of an open PLY file, and the rows of its points."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._ply, self.header = _read_header(file)
        try:
            self.points = point_element(self._ply)
        except ValueError as error:
            raise UnreadableError(str(error)) from error
        if lists := _lists(self.points):
            raise UnreadableError(f"its points have the list {lists[0]}, and lidaraudit reads only single values")
        self.dtype = self.points.dtype(self._ply.byte_order)
        self.surplus = ""
        """What follows the last element, such as "3 lines". It is known after the last row."""

    def __iter__(self) -> Iterator[np.ndarray]:
        """Structured arrays. The next one may overwrite this one."""
        self._file.seek(len(self.header))
        return self._from_text() if self._ply.text else self._from_binary()

    def _from_binary(self) -> Iterator[np.ndarray]:
        for element in self._ply:
            if _lists(element):
                self._skip_lists(element)
                continue
            size, left = element.dtype().itemsize, self._size - self._file.tell()
            if element.count * size > left:
                raise self._cut_short(element, left // size)
            if element is not self.points:
                self._file.seek(element.count * size, os.SEEK_CUR)
                continue
            step = min(CHUNK_POINTS, _CHUNK_BYTES // size)
            buffer = np.empty(min(step, element.count) * size, np.uint8)
            for done in range(0, element.count, step):
                data = buffer[: (element.count - done) * size]
                if self._file.readinto(data) != len(data):  # type: ignore[attr-defined]
                    raise self._cut_short(element, done)
                yield data.view(self.dtype)
        if (left := self._size - self._file.tell()) >= self.dtype.itemsize:
            self.surplus = counted(left, "byte")

    def _skip_lists(self, element: PlyElement) -> None:
        """Pass over faces. Rows are as long as their lists, so each run of rows like the first is passed at once."""
        done, guess = 0, 1
        while done < element.count:
            start, size = self._file.tell(), 0
            lengths: list[int] = []  # which bytes of the row are the lengths of its lists
            for field in element.properties:
                if not isinstance(field, PlyListProperty):
                    size += np.dtype(field.dtype()).itemsize
                    continue
                length, value = map(np.dtype, field.list_dtype(self._ply.byte_order))
                self._file.seek(start + size)
                stated = self._file.read(length.itemsize)
                if len(stated) < length.itemsize or (values := int(np.frombuffer(stated, length)[0])) < 0:
                    raise self._cut_short(element, done)
                lengths += range(size, size + length.itemsize)
                size += length.itemsize + values * value.itemsize
            run = min(guess, element.count - done, (self._size - start) // size, _CHUNK_BYTES // size or 1)
            if not run:
                raise self._cut_short(element, done)
            if run > 1:
                self._file.seek(start)
                rows = np.frombuffer(self._file.read(run * size), np.uint8).reshape(run, size)[:, lengths]
                run = int((rows != rows[0]).any(axis=1).argmax()) or run
            self._file.seek(start + run * size)
            done, guess = done + run, 4 * run

    def _from_text(self) -> Iterator[np.ndarray]:
        lines, number = chain.from_iterable(self._blocks_of_lines()), len(self.header.splitlines()) + 1
        for element in self._ply:
            for done in range(0, element.count, _CHUNK_LINES):
                wanted = min(_CHUNK_LINES, element.count - done)
                if len(batch := list(islice(lines, wanted))) < wanted:
                    raise self._cut_short(element, done + len(batch))
                if element is self.points:
                    yield self._parse(batch, number + done)
            number += element.count
        if left := sum(map(bool, map(str.strip, lines))):
            self.surplus = counted(left, "line")

    def _blocks_of_lines(self) -> Iterator[list[str]]:
        decoder, rest = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("ascii")("replace"), True), ""
        while block := self._file.read(_CHUNK_BYTES):
            lines = (rest + decoder.decode(block)).split("\n")
            if max(map(len, lines)) > MAX_LINE:
                raise UnreadableError(f"it has a line of more than {MAX_LINE:,} characters")
            rest = lines.pop()
            yield lines
        if rest:
            yield [rest]

    def _parse(self, lines: list[str], first: int) -> np.ndarray:
        """`first` is the number of the first line in the file."""
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # older numpy only warns of 2.5 or 300 in a uchar
            try:
                rows = np.loadtxt(lines, self.dtype, comments=None, ndmin=1)
            except (ValueError, Warning):
                rows = np.empty(0)
        if len(rows) == len(lines):  # numpy passes over empty lines, but plyfile raises
            return rows
        if half := len(lines) // 2:
            return np.concatenate([self._parse(lines[:half], first), self._parse(lines[half:], first + half)])
        fields = ", ".join(str(field).removeprefix("property ") for field in self.points.properties)
        raise UnreadableError(f"line {first:,} is {lines[0][:100]!a}, but the header asks for {fields}")

    def _cut_short(self, element: PlyElement, held: int) -> UnreadableError:
        claimed = f"{element.count:,} {'points' if element is self.points else f'rows of {element.name}'}"
        return UnreadableError(f"it is cut short: the header claims {claimed}, but it holds {held:,}")


def _read_header(file: BinaryIO) -> tuple[PlyData, bytes]:
    """The elements without their rows, and the header's own bytes."""
    start = file.read(MAX_HEADER_BYTES)
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnreadableError("it starts with a byte order mark, which PLY does not allow; save it as plain ASCII")
    if not start.startswith(b"ply"):
        raise UnreadableError("it is not a PLY file" if start else "the file is empty")
    if b"end_header" not in start:
        raise UnreadableError(f"its header has no end_header in the first {len(start):,} bytes")
    stream = io.BytesIO(start.translate(_AS_ASCII))
    try:
        ply = PlyData._parse_header(stream)  # plyfile has no public way to read the header alone
    except (PlyParseError, ValueError) as error:
        raise UnreadableError(f"its header is not valid ({error})") from error
    for element in ply:
        if element.count < 0:
            raise UnreadableError(f"its header claims {element.count:,} rows of {element.name}")
    return ply, start[: stream.tell()]


def _lists(element: PlyElement) -> list[str]:
    return [field.name for field in element.properties if isinstance(field, PlyListProperty)]
