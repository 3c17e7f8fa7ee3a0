"""Raw tiles made to order, and what is in them."""

from pathlib import Path

import laspy
import numpy as np


def write_tile(path, xyz, *, point_format=6, version=None, extra=False, vlrs=(), evlrs=(), seed=0):
    """`xyz` are the file's integers, in centimetres. Every other byte of a record is random."""
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = np.full(3, 0.01), np.array([500_000.0, 4_000_000.0, -12.0])
    if extra:
        header.add_extra_dims([laspy.ExtraBytesParams("height", "f4"), laspy.ExtraBytesParams("tag", "3u1")])
    header.vlrs.extend(vlrs)
    dtype = header.point_format.dtype()
    records = np.random.default_rng(seed).integers(0, 256, len(xyz) * dtype.itemsize, np.uint8).view(dtype)
    records["X"], records["Y"], records["Z"] = np.asarray(xyz).reshape(-1, 3).T
    tile = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
    if evlrs:
        tile.evlrs = laspy.vlrs.vlrlist.VLRList(evlrs)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tile.write(path, laz_backend=laspy.LazBackend.Laszip if point_format in (4, 5, 9, 10) else None)
    return Path(path)


def square(count, side=20_000, seed=0):
    return np.random.default_rng(seed).integers(0, [side, side, 500], (count, 3))


def tiles_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".las", ".laz"))


def records_of(paths):
    """Every point's bytes, sorted. LASzip decodes them, since it is what other programs use."""
    arrays = [laspy.read(path, laz_backend=laspy.LazBackend.Laszip).points.array for path in paths]
    return np.sort(np.concatenate([array.view(f"V{array.itemsize}") for array in arrays])).tobytes()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def names_in(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())
