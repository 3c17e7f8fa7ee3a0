"""Read LAS and LAZ files in chunks, after making sure that the header claims no more than the file holds."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np
from laspy import LazBackend

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.crs import read_crs

MAX_POINTS = 2**31 - 1  # SPT cannot index more
MAX_RECORDS = 100_000  # VLRs, or EVLRs; real files have up to a few hundred
MAX_METADATA_BYTES = 256 << 20
MAX_COORDINATE = 1e15  # beyond this, a scale or an offset is damage

_LAS_CHUNK = 50_000  # stays in the processor's cache
_LAZ_CHUNK = 200_000  # four of LAZ's usual chunks, which decode side by side
_CHUNK_BYTES = 64 << 20
_POINTWISE, _LAYERED = 1, 3  # LASzip's compressors
_VLR_BYTES, _EVLR_BYTES = 54, 60


@contextmanager
def _decoding() -> Iterator[None]:
    """Damage comes out of laspy and its decoders as almost any exception, and a Rust panic is not an `Exception`."""
    try:
        yield
    except (UnreadableError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except FileNotFoundError as error:
        raise UnreadableError("the file is missing, or is a link to nothing") from error
    except PermissionError as error:
        raise UnreadableError("there is no permission to read it") from error
    except OSError as error:
        raise UnreadableError(f"reading it failed: {error.strerror or error}") from error
    except BaseException as error:
        raise UnreadableError(f"it is damaged or cut short ({type(error).__name__}: {error})") from error


@contextmanager
def open_tile(path: Path) -> Iterator["LasReader"]:
    """Open a tile. Opening and reading raise `UnreadableError`."""
    with _decoding():
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableError("it is not a regular file")
        file = path.open("rb")
    with file:
        with _decoding():
            tile = LasReader(file)
        yield tile


class LasReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self.legacy_count = self._check_preamble()
        """The 32-bit point count, which LAS 1.4 may leave at 0."""
        file.seek(0)
        self.header = header = laspy.LasHeader.read_from(file)
        self.count = int(header.point_count)
        reach = np.abs(header.offsets) + header.scales * 2.0**31
        if not (header.scales > 1 / MAX_COORDINATE).all() or not (reach < MAX_COORDINATE).all():
            raise UnreadableError(f"its scales {header.scales} and offsets {header.offsets} give no usable coordinates")
        self.crs = read_crs([*header.vlrs, *self._extended_records()])
        self._backend = LazBackend.Lazrs
        self.least_held = self._check_laz() if header.are_points_compressed else self._check_las()
        """The file holds at least this many points. Readers never see those beyond `count`."""
        if self.count > MAX_POINTS:
            raise UnreadableError(f"its header claims {self.count:,} points, and the limit is {MAX_POINTS:,}")

    @property
    def needs_laszip(self) -> bool:
        return self._backend is LazBackend.Laszip

    def chunks(self) -> Iterator[np.ndarray]:
        """Every point, as raw records in laspy's dtype. The next chunk may overwrite this one."""
        dtype, compressed = self.header.point_format.dtype(), self.header.are_points_compressed
        step = min(_LAZ_CHUNK if compressed else _LAS_CHUNK, _CHUNK_BYTES // dtype.itemsize)
        if not self.count:
            return
        with _decoding():
            self._file.seek(self.header.offset_to_point_data)
            decoder = self._backend.create_reader(self._file, self.header) if compressed else None
        buffer = np.empty(0 if decoder else min(step, self.count) * dtype.itemsize, np.uint8)
        for done in range(0, self.count, step):
            wanted = min(step, self.count - done)
            with _decoding():
                if decoder:
                    data = decoder.read_n_points(wanted)
                else:
                    data = buffer[: self._file.readinto(buffer[: wanted * dtype.itemsize])]  # type: ignore[attr-defined]
            if len(data) != wanted * dtype.itemsize:
                raise self._cut_short(done + len(data) // dtype.itemsize)
            yield np.frombuffer(data, dtype)

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        length = struct.calcsize(layout)
        if not 0 <= offset <= self._size - length:
            raise UnreadableError(f"it is cut short: it needs byte {offset + length:,}, but has {self._size:,}")
        self._file.seek(offset)
        return struct.unpack(layout, self._file.read(length))

    def _cut_short(self, held: int) -> UnreadableError:
        return UnreadableError(f"it is cut short: the header claims {self.count:,} points, but it holds {held:,}")

    def _check_preamble(self) -> int:
        """laspy loops and allocates as these fields say."""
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

    def _extended_records(self) -> Iterator[laspy.VLR]:
        """Walk all EVLRs, but load only the CRS: waveforms can take gigabytes."""
        header, at = self.header, self.header.start_of_first_evlr
        if header.number_of_evlrs > MAX_RECORDS or (header.number_of_evlrs and at < header.offset_to_point_data):
            raise UnreadableError(f"its header claims {header.number_of_evlrs:,} EVLRs at byte {at:,}")
        for _ in range(header.number_of_evlrs):
            (length,) = self._unpack("<Q", at + 20)
            self._unpack("B", at + _EVLR_BYTES + length - 1)
            self._file.seek(at + 2)
            if self._file.read(15) == b"LASF_Projection" and length <= MAX_METADATA_BYTES:
                self._file.seek(at)
                yield from laspy.vlrs.vlrlist.VLRList.read_from(self._file, 1, extended=True)
            at += _EVLR_BYTES + length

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
