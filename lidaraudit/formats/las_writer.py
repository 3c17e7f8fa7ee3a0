"""Write LAS and LAZ files: the pieces of a tile, and the points of a failed batch.

A piece keeps the tile's header and records byte for byte. laspy would parse each record and write it anew, which loses
whatever it does not understand.
"""

import io
import struct
from collections.abc import Sequence
from pathlib import Path

import laspy
import laszip
import lazrs
import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.las import LasReader

_VLR = struct.Struct("<H16sHH32s")
_LASZIP = b"laszip encoded", 22204
_LAX = b"LAStools", 30
_HEADER_BYTES = 235  # in LAS 1.3, the first to have waveforms
_COPY_BYTES = 32 << 20

_FINEST_SCALE = 0.001
_STEPS = 2e9  # that a LAS coordinate can count


class PieceTemplate:
    """What the pieces of one tile have in common."""

    def __init__(self, source: Path, tile: LasReader) -> None:
        self.source, self.tile, header = source, tile, tile.header
        self.laszip_record = _laszip_record(header.point_format) if header.are_points_compressed else b""
        """Empty for plain LAS."""
        try:
            with source.open("rb") as file:
                self.preamble = _preamble(file.read(header.offset_to_point_data), self.laszip_record)
                """The header and the VLRs."""
                end = file.seek(0, 2)
        except (OSError, struct.error) as error:
            raise UnreadableError(f"its VLRs or EVLRs cannot be read ({error})") from error
        self.evlrs = [(at, length) for owner, number, at, length in tile.evlrs if not _describes_order(owner, number)]
        """The first byte and the length in the source of each EVLR to keep."""
        waves = header.start_of_waveform_data_packet_record
        if not tile.evlrs and header.offset_to_point_data <= waves < end:  # LAS 1.3 does not count this one
            self.evlrs.append((waves, end - waves))


class PieceWriter:
    """Writes one piece of a tile. It holds no file open between calls, so there can be any number at once."""

    def __init__(self, template: PieceTemplate, path: Path) -> None:
        self.template, self.path = template, path
        self.count = 0
        self._spool = path.with_name(f"{path.name}.spool") if template.laszip_record else path
        self._returns = np.zeros(16, np.int64)
        self._low, self._high = np.full(3, 2**31), np.full(3, -(2**31))

    def append(self, records: np.ndarray, xyz: np.ndarray) -> None:
        """`xyz` is the (3, n) positions of the records."""
        with self._spool.open("ab") as file:
            if not self.count and not self.template.laszip_record:
                file.write(self.template.preamble)
            file.write(records.view(np.uint8).data)
        self.count += len(records)
        self._low, self._high = np.minimum(self._low, xyz.min(axis=1)), np.maximum(self._high, xyz.max(axis=1))
        self._returns += np.bincount(self.template.tile.return_numbers(records), minlength=16)

    def finish(self) -> None:
        if self.template.laszip_record:
            self._compress_spool()
        with self.path.open("r+b") as file, self.template.source.open("rb") as source:
            moved = {}
            for start, length in self.template.evlrs:
                moved[start] = file.seek(0, 2)
                source.seek(start)
                for done in range(0, length, _COPY_BYTES):
                    file.write(source.read(min(_COPY_BYTES, length - done)))
            file.seek(0)
            file.write(self._final_preamble(moved))

    def _compress_spool(self) -> None:
        """Leave room for the preamble, and then write the points."""
        form, record = self.template.tile.header.point_format, self.template.laszip_record
        start = len(self.template.preamble)
        with self._spool.open("rb") as spool, self.path.open("xb") as file:
            try:
                # lazrs is faster, but it garbles the waveforms of several channels, and LASzip refuses those of
                # formats 4 and 5.
                if form.has_waveform_packet:
                    compressor = laszip.LasZipper(file, _bare_header(form, start - _VLR.size - len(record)))
                    add = compressor.compress
                else:
                    file.write(bytes(start))
                    compressor = lazrs.ParLasZipCompressor(file, lazrs.LazVlr(record))
                    add = compressor.compress_many
                while block := spool.read(_COPY_BYTES // form.size * form.size):
                    add(block)
                compressor.done()
            except (lazrs.LazrsError, laszip.LaszipError) as error:  # they hide the cause of a failed write
                raise OSError(f"compressing failed, as it does when the disk is full ({error})") from error
        self._spool.unlink()

    def _final_preamble(self, moved: dict[int, int]) -> bytearray:
        """With this piece's counts and bounds. `moved` maps each EVLR's place in the source to its place here."""
        header, new = self.template.tile.header, bytearray(self.template.preamble)
        minor, returns = header.version.minor, self._returns[1:].tolist()
        has_legacy_counts = minor < 4 or header.point_format.id < 6
        struct.pack_into("<6I", new, 107, *([self.count, *returns[:5]] if has_legacy_counts else [0] * 6))
        bounds = np.stack([self._high, self._low]) * header.scales + header.offsets
        struct.pack_into("<6d", new, 179, *bounds.T.ravel())
        if minor >= 3:
            struct.pack_into("<Q", new, 227, moved.get(header.start_of_waveform_data_packet_record, 0))
        if minor >= 4:
            starts = list(moved.values()) if header.number_of_evlrs else []
            struct.pack_into("<QI16Q", new, 235, min(starts, default=0), len(starts), self.count, *returns)
        return new


def write_crop(parts: Sequence[Cloud], offsets: Sequence[np.ndarray], sources: Sequence[int], path: Path) -> None:
    """Write each part's lowest level in world coordinates. A point has its training class, and its cloud as source."""
    world = np.concatenate([part.pos(part.bottom) + offset for part, offset in zip(parts, offsets, strict=True)])
    classes = [_classes(part, part.bottom) for part in parts]
    placed = np.isfinite(world).all(1)
    header = laspy.LasHeader(version="1.4", point_format=6)
    if placed.any():
        header.offsets = np.floor(world[placed].min(0))
        header.scales = np.maximum((world[placed].max(0) - header.offsets) / _STEPS, _FINEST_SCALE)
    points = laspy.LasData(header)
    points.xyz = world[placed]
    points.point_source_id = np.repeat(sources, [len(each) for each in classes])[placed]
    points.classification = np.concatenate(classes)[placed]
    image = io.BytesIO()  # the compressor hides why a write failed
    points.write(image, do_compress=True)
    path.write_bytes(image.getbuffer())


def _classes(cloud: Cloud, level: int) -> np.ndarray:
    labels = cloud.array(level, "y")
    if labels is None or labels.ndim != 2 or len(labels) != cloud.counts[level]:
        return np.zeros(cloud.counts[level], np.uint8)
    return labels.argmax(1).clip(max=255).astype(np.uint8)


def _describes_order(owner: bytes, number: int) -> bool:
    """Whether a record says how the points are compressed or where each lies. It would be wrong in a piece."""
    owner = owner.partition(b"\0")[0]
    return owner == b"copc" or (owner, number) in (_LASZIP, _LAX)


def _laszip_record(form: laspy.PointFormat) -> bytes:
    if not form.has_waveform_packet:
        return bytes(lazrs.LazVlr.new_for_compression(form.id, form.num_extra_bytes).record_data())
    empty = io.BytesIO()
    laszip.LasZipper(empty, _bare_header(form, _HEADER_BYTES)).done()
    length = _VLR.unpack_from(empty.getvalue(), _HEADER_BYTES)[3]
    return empty.getvalue()[_HEADER_BYTES + _VLR.size :][:length]


def _bare_header(form: laspy.PointFormat, length: int) -> bytes:
    """Enough for LASzip to know the points' format, padded to `length`."""
    bare = bytearray(length)
    struct.pack_into("<4s20xBB68xHIIBH", bare, 0, b"LASF", 1, 3, _HEADER_BYTES, length, 0, form.id, form.size)
    return bytes(bare)


def _preamble(old: bytes, laszip_record: bytes) -> bytes:
    size, _, count = struct.unpack_from("<HII", old, 94)
    kept, at = [], size
    for _ in range(count):
        if at + _VLR.size > len(old):  # some writers count more than they write
            break
        _, owner, number, length, _ = _VLR.unpack_from(old, at)
        if at + _VLR.size + length > len(old):
            break
        if not _describes_order(owner, number):
            kept.append(old[at : at + _VLR.size + length])
        at += _VLR.size + length
    if laszip_record:
        kept.append(_VLR.pack(0, *_LASZIP, len(laszip_record), b"") + laszip_record)
    new = bytearray(b"".join([old[:size], *kept, old[at:]]))
    struct.pack_into("<II", new, 96, len(new), len(kept))
    return bytes(new)
