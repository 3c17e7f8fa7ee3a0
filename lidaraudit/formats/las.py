"""Read LAS and LAZ files in chunks, after making sure that the header claims no more than the file holds."""

import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import lazrs
import numpy as np
from laspy import LazBackend

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.tiles import (
    CHUNK_POINTS,
    MAX_COORDINATE,
    Crs,
    TileChunk,
    TileReader,
    Unit,
    count_codes,
    decoding,
    open_regular,
    require_countable,
)

MAX_RECORDS = 100_000  # VLRs, or EVLRs; real files have up to a few hundred
MAX_METADATA_BYTES = 256 << 20

_LAZ_CHUNK = 200_000  # four of LAZ's usual chunks, which decode side by side
_CHUNK_BYTES = 64 << 20
_POINTWISE, _LAYERED = 1, 3  # LASzip's compressors
_VLR_BYTES, _EVLR_BYTES = 54, 60
_CHANNELS = ("red", "green", "blue")

# GeoTIFF keys
_MODEL, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_GEOGRAPHIC_MODEL = 2
_EPSG_CODES = range(1024, 32767)


@contextmanager
def open_las(path: Path) -> Iterator["LasReader"]:
    """Open a LAS or LAZ file. Opening and reading raise `UnreadableError`."""
    with open_regular(path) as file:
        with decoding():
            tile = LasReader(file)
        yield tile


class LasReader(TileReader):
    """An open LAS or LAZ file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._legacy_count = self._check_preamble()
        file.seek(0)
        self.header = header = laspy.LasHeader.read_from(file)
        self.count, self.scale, self.offset = int(header.point_count), header.scales, header.offsets
        reach = np.abs(header.offsets) + header.scales * 2.0**31
        if not (header.scales > 1 / MAX_COORDINATE).all() or not (reach < MAX_COORDINATE).all():
            raise UnreadableError(f"its scales {header.scales} and offsets {header.offsets} give no usable coordinates")
        self.evlrs = list(self._list_evlrs())
        """The owner, number, first byte and length in bytes of each EVLR."""
        self.crs = _read_crs([*header.vlrs, *self._crs_evlrs()])
        self.format_name = f"Point format {header.point_format.id}"
        has_colour = set(_CHANNELS) <= set(header.point_format.dtype().names)
        self.dimensions = frozenset({"labels", "intensity", "rgb"} if has_colour else {"labels", "intensity"})
        self._extended = header.point_format.id >= 6  # these formats have more bits for the class and the return
        self._returns: Counter[int] = Counter()
        self._backend = LazBackend.Lazrs
        self.least_held = self._check_laz() if header.are_points_compressed else self._check_las()
        """The file holds at least this many points. Readers never see those beyond `count`."""
        require_countable(self.count)

    def chunks(self) -> Iterator[TileChunk]:
        self._returns.clear()
        for decoded in self.records():
            for start in range(0, len(decoded), CHUNK_POINTS):
                records = decoded[start : start + CHUNK_POINTS]
                count_codes(self.return_numbers(records), self._returns)
                classes = records["classification"] if self._extended else records["raw_classification"].copy() & 31
                rgb = [records[name] for name in _CHANNELS] if "rgb" in self.dimensions else []
                yield TileChunk(positions(records), classes, records["intensity"], rgb)

    def header_faults(self, bounds: Sequence[Sequence[float]]) -> Iterator[str]:
        header = self.header
        if self.least_held > self.count:
            yield f"the header counts {self.count:,} points, but the file holds at least {self.least_held:,}"
        elif self._legacy_count not in (0, self.count):
            yield f"the header's legacy count is {self._legacy_count:,}, but there are {self.count:,} points"
        if not self.count:
            return
        for axis, (low, high) in enumerate(zip(*bounds, strict=True)):
            stated = header.mins[axis], header.maxs[axis]
            # Writers often take the bounds before they round the points.
            if not np.allclose(stated, (low, high), rtol=1e-12, atol=1.001 * self.scale[axis]):
                claim = f"{'XYZ'[axis]} from {stated[0]:.12g} to {stated[1]:.12g}"
                yield f"the header has {claim}, but the points run from {low:.12g} to {high:.12g}"
                break
        stated_returns = header.number_of_points_by_return[: 15 if header.version.minor >= 4 else 5].tolist()
        for number, count in enumerate(stated_returns, 1):
            if count != self._returns[number] and any(stated_returns):
                yield f"the header counts {count:,} points of return {number}, but there are {self._returns[number]:,}"
                break

    def return_numbers(self, records: np.ndarray) -> np.ndarray:
        return records["bit_fields"].copy() & (15 if self._extended else 7)  # numpy is slow on strided data

    def records(self) -> Iterator[np.ndarray]:
        """Every point, as raw records in laspy's dtype. The next array may overwrite this one."""
        dtype, compressed = self.header.point_format.dtype(), self.header.are_points_compressed
        step = min(_LAZ_CHUNK if compressed else CHUNK_POINTS, _CHUNK_BYTES // dtype.itemsize)
        if not self.count:
            return
        with decoding():
            self._file.seek(self.header.offset_to_point_data)
            decoder = self._backend.create_reader(self._file, self.header) if compressed else None
        buffer = np.empty(0 if decoder else min(step, self.count) * dtype.itemsize, np.uint8)
        for done in range(0, self.count, step):
            wanted = min(step, self.count - done)
            with decoding():
                if decoder:
                    data = decoder.read_n_points(wanted)
                else:
                    data = buffer[: self._file.readinto(buffer[: wanted * dtype.itemsize])]  # type: ignore[attr-defined]
            if len(data) != wanted * dtype.itemsize:
                raise self._cut_short(done + len(data) // dtype.itemsize)
            yield np.frombuffer(data, dtype)

    def _unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        length = struct.calcsize(layout)
        if not 0 <= offset <= self._size - length:
            raise UnreadableError(f"it is cut short: it needs byte {offset + length:,}, but has {self._size:,}")
        self._file.seek(offset)
        return struct.unpack(layout, self._file.read(length))

    def _cut_short(self, held: int) -> UnreadableError:
        return UnreadableError(f"it is cut short: the header claims {self.count:,} points, but it holds {held:,}")

    def _check_preamble(self) -> int:
        """Check the fields that laspy loops and allocates by. Gives the 32-bit count, which LAS 1.4 may leave at 0."""
        if self._file.read(4) != b"LASF":
            raise UnreadableError("it is not a LAS or LAZ file" if self._size else "the file is empty")
        start, records, _, _, legacy_count = self._unpack("<IIBHI", 96)
        if not 227 <= start <= min(self._size, MAX_METADATA_BYTES):
            raise UnreadableError(
                f"its header puts the points at byte {start:,}, but the file has {self._size:,} bytes"
            )
        if records > min(MAX_RECORDS, start // _VLR_BYTES):
            raise UnreadableError(f"its header claims {records:,} VLRs in {start:,} bytes")
        return legacy_count

    def _list_evlrs(self) -> Iterator[tuple[bytes, int, int, int]]:
        header, at = self.header, self.header.start_of_first_evlr
        if header.number_of_evlrs > MAX_RECORDS or (header.number_of_evlrs and at < header.offset_to_point_data):
            raise UnreadableError(f"its header claims {header.number_of_evlrs:,} EVLRs at byte {at:,}")
        for _ in range(header.number_of_evlrs):
            owner, number, length = self._unpack("<2x16sHQ", at)
            self._unpack("B", at + _EVLR_BYTES + length - 1)
            yield owner, number, at, _EVLR_BYTES + length
            at += _EVLR_BYTES + length

    def _crs_evlrs(self) -> Iterator[laspy.VLR]:
        """No other EVLR is loaded: waveforms can take gigabytes."""
        for owner, _, start, length in self.evlrs:
            if owner.startswith(b"LASF_Projection") and length <= _EVLR_BYTES + MAX_METADATA_BYTES:
                self._file.seek(start)
                yield from laspy.vlrs.vlrlist.VLRList.read_from(self._file, 1, extended=True)

    def _check_las(self) -> int:
        header, start = self.header, self.header.offset_to_point_data
        ends = (header.start_of_first_evlr * bool(header.number_of_evlrs), header.start_of_waveform_data_packet_record)
        end = min([self._size, *(end for end in ends if end >= start)])
        held = (end - start) // header.point_format.size
        if held < self.count:
            raise self._cut_short(held)
        return held

    def _check_laz(self) -> int:
        """Check the chunk table, which the decoder trusts, and choose the decoder."""
        header, records = self.header, self.header.vlrs.get("LasZipVlr")
        if not records:
            raise UnreadableError("it is marked as compressed, but has no LASzip record")
        settings = lazrs.LazVlr(records[0].record_data)
        if settings.item_size() != header.point_format.size:
            sizes = f"{header.point_format.size} bytes, but the compressed ones have {settings.item_size()}"
            raise UnreadableError(f"its header says that points have {sizes}")
        compressor = int.from_bytes(records[0].record_data[:2], "little")
        if compressor == _POINTWISE:
            self._backend = LazBackend.Laszip  # lazrs panics on these
            self.decoder_fault = "The tile has LASzip's pointwise compression; lazrs reads only chunks."
            return self.count
        table = self._chunk_table(settings)
        counts = [count for count, _ in table]
        least = most = sum(counts)
        if table and not settings.uses_variable_size_chunks():
            least -= counts[-1] - (self.count > 0 or table[-1][1] > settings.item_size())
            if compressor == _LAYERED and table[-1][1] > settings.item_size():
                last = header.offset_to_point_data + 8 + sum(size for _, size in table[:-1])
                least = most = most - counts[-1] + self._unpack("<I", last + settings.item_size())[0]
        if most < self.count:
            raise self._cut_short(most)
        # The parallel decoder holds whole chunks in memory.
        if max(counts, default=0) * settings.item_size() <= _CHUNK_BYTES:
            self._backend = LazBackend.LazrsParallel
        return least

    def _chunk_table(self, settings: lazrs.LazVlr) -> list[tuple[int, int]]:
        """The points and bytes of each chunk. With chunks of a fixed size, the last may have fewer points."""
        start = self.header.offset_to_point_data
        if not self.count and self._size <= start + 8:
            return []
        (at,) = self._unpack("<q", start)
        if at == -1:  # a writer that could not seek puts the position at the end
            (at,) = self._unpack("<q", self._size - 8)
        _, chunks = self._unpack("<II", at)
        if at < start + 8 or chunks > (at - start) // settings.item_size() + 1:
            raise UnreadableError("its chunk table is damaged or was never written")
        self._file.seek(start)
        table: list[tuple[int, int]] = lazrs.read_chunk_table(self._file, settings)
        if sum(size for _, size in table) > at - start:
            raise UnreadableError("its chunk table lists more bytes than the file holds")
        return table


def positions(records: np.ndarray) -> np.ndarray:
    """The integer positions of some records, as a (3, n) array."""
    return np.stack([records["X"], records["Y"], records["Z"]])


def _read_crs(records: Iterable[Any]) -> Crs:
    """The CRS in the WKT or the GeoTIFF keys of laspy's VLRs and EVLRs. What cannot be parsed is left None."""
    from_wkt = from_keys = Crs()
    for record in records:
        if record.user_id != "LASF_Projection":
            continue
        if text := getattr(record, "string", ""):
            from_wkt = _parse_crs(text)
        elif keys := getattr(record, "geo_keys", ()):
            from_keys = _crs_from_keys({key.id: key.value_offset for key in keys if key.tiff_tag_location == 0})
    return replace(from_wkt, vertical=from_wkt.vertical or from_keys.vertical) if from_wkt.horizontal else from_keys


def _crs_from_keys(keys: dict[int, int]) -> Crs:
    def system(key: int) -> Crs:
        return _parse_crs(f"EPSG:{keys[key]}") if keys.get(key, 0) in _EPSG_CODES else Crs()

    vertical = _linear_units().get(keys.get(_VERTICAL_UNIT, 0)) or system(_VERTICAL).vertical
    # A projected file names its geographic base too, so that key alone does not mean degrees.
    if _PROJECTED not in keys and keys.get(_MODEL, _GEOGRAPHIC_MODEL * (_GEOGRAPHIC in keys)) == _GEOGRAPHIC_MODEL:
        return Crs(system(_GEOGRAPHIC).name, Unit("degree", None), vertical)
    # The unit key wins: files in feet often give the code of the metric system beside it.
    projected = system(_PROJECTED)
    return Crs(projected.name, _linear_units().get(keys.get(_LINEAR_UNIT, 0)) or projected.horizontal, vertical)


@lru_cache(maxsize=256)
def _parse_crs(definition: str) -> Crs:
    import pyproj

    try:
        whole = pyproj.CRS.from_user_input(definition)
    except pyproj.exceptions.CRSError:
        return Crs()
    flat = whole.sub_crs_list[0] if whole.is_compound else whole
    flat = flat.source_crs if flat.is_bound and flat.source_crs else flat
    horizontal = vertical = None
    for axis in whole.axis_info:
        if axis.direction in ("up", "down"):
            vertical = _length_unit(axis.unit_name, axis.unit_conversion_factor)
        elif flat.is_geographic:
            horizontal = Unit("degree", None)
        else:
            horizontal = _length_unit(axis.unit_name, axis.unit_conversion_factor)
    code = flat.to_epsg()
    return Crs(f"EPSG:{code}" if code else flat.name, horizontal, vertical)


def _length_unit(name: str, metres: float) -> Unit | None:
    """The unit under its EPSG name, as WKT may spell it in any way."""
    known = (unit for unit in _linear_units().values() if abs((unit.metres or 0) - metres) < 1e-9)
    return next(known, Unit(name, metres) if 1e-6 < metres < 1e6 else None)


@lru_cache(maxsize=1)
def _linear_units() -> dict[int, Unit]:
    from pyproj.database import get_units_map

    units = get_units_map(auth_name="EPSG", category="linear").values()
    return {int(unit.code): Unit(unit.name, unit.conv_factor) for unit in units}
