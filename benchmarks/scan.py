"""`scan` against `lasinfo -cd` and h5py, PLY against LAS, and what running the partition adds."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import laspy
import numpy as np
import pyproj
from plyfile import PlyElement

from benchmarks.common import LIDARAUDIT, SYNTHETIC, Figure, best_of, measure
from benchmarks.partition import dales_config
from lidaraudit.formats.cloud import Cloud, Ragged, pointers_for
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.wording import counted

CONFIG = """
num_classes: 7
xy_tiling: 2
max_intensity: 5000
point_hf: [intensity, elevation]
ID2TRAINID: [7, 0, 1, 1, 1, 0, 0, 6, 2, 7, 1, 7, 7, 7, 7]
dataloader: {batch_size: 4}
pre_transform:
  - {transform: GridSampling3D, params: {size: 0.1}}
  - {transform: KNN, params: {k: 25, r_max: 10}}
  - {transform: GroundElevation, params: {z_threshold: 5, xy_grid: 5, scale: 20}}
  - {transform: RadiusHorizontalGraph, params: {gap: [5, 30, 30]}}
on_device_train_transform:
  - {transform: SampleRadiusSubgraphs, params: {r: 50, k: 4}}
  - {transform: OnTheFlyHorizontalEdgeFeatures}
"""
SIDE = 110.0  # metres across a synthetic town


def run(folder: Path) -> Iterator[Figure]:
    (folder / "config.yaml").write_text(CONFIG)
    for suffix, point_format, tiles in (("las", 6, 24), ("las", 6, 2), ("laz", 6, 12), ("laz", 6, 1), ("laz", 3, 12)):
        yield _against_lasinfo(folder, suffix, point_format, tiles)
    yield from _ply_against_las(folder)
    yield _against_h5py(folder)
    yield _second_scan(folder)
    yield _bad_among_healthy(folder)
    yield Figure("--help", f"{best_of(5, lambda: measure([*LIDARAUDIT, '--help'], folder)):.2f} s", "under 0.3 s")
    yield from _largest_tile(folder)


def _scan(folder: Path, data: str, *options: str) -> list[str]:
    """With every check but those that run the partition, unless `options` name another config."""
    config = ("--config", str(folder / "config.yaml"), "--ignore", "sparse-tile,partition-crash")
    return [*LIDARAUDIT, "scan", data, "--workers", "2", *(() if "--config" in options else config), *options]


def _seconds(folder: Path, data: str, *options: str) -> float:
    """Not by `measure`, whose watch on memory would take from the two cores that the scan fills."""
    environment = {**os.environ, "LIDARAUDIT_CACHE_DIR": str(folder / "cache")}

    def scan() -> None:
        done = subprocess.run(_scan(folder, data, *options), cwd=folder, env=environment, capture_output=True)
        if done.returncode != 1:  # which only means findings
            done.check_returncode()

    return best_of(1, scan)


def _against_lasinfo(folder: Path, suffix: str, point_format: int, count: int) -> Figure:
    what = f"scan of {counted(count, 'tile')} of 4 million points, {suffix.upper()} format {point_format}"
    tiles = _linked(folder / "tiles", f".{suffix}", count)
    _write_tile(tiles[0], 200, point_format)
    _link(tiles)
    ours = min(_seconds(folder, "tiles", "--no-cache") for _ in range(2))
    value = f"{ours:.2f} s; lasinfo is not on PATH, so there is no ratio"
    if lasinfo := shutil.which("lasinfo"):
        theirs = best_of(1, lambda: subprocess.run([lasinfo, "-cd", "-i", *tiles], capture_output=True, check=True))
        value = f"{theirs / ours:.1f} times as fast as lasinfo -cd ({ours:.2f} s against {theirs:.2f} s)"
    shutil.rmtree(folder / "tiles")
    return Figure(what, value, "at least 3 times")


def _ply_against_las(folder: Path) -> Iterator[Figure]:
    """The same points in each format. The runs take turns, so that other load on the machine falls on all alike."""
    _write_tile(folder / "same.las", 200, 6)
    for encoding, count in (
        ("binary_little_endian", 1),
        ("binary_little_endian", 12),
        ("binary_big_endian", 12),
        ("ascii", 1),
    ):
        las, ply = (_linked(folder / suffix, f".{suffix}", count) for suffix in ("las", "ply"))
        os.link(folder / "same.las", las[0])
        _write_ply(ply[0], las[0], encoding)
        _link(las)
        _link(ply)
        turns = [[_seconds(folder, data, "--no-cache") for data in ("ply", "las")] for _ in range(5)]
        ours, theirs = np.min(turns, axis=0)
        shutil.rmtree(folder / "las")
        shutil.rmtree(folder / "ply")
        value = f"{ours / theirs:.2f} times the time of LAS ({ours:.2f} s against {theirs:.2f} s)"
        yield Figure(
            f"scan of {counted(count, 'tile')} of 4 million points, {encoding} PLY", value, "at most 1.5 times"
        )
    (folder / "same.las").unlink()


def _against_h5py(folder: Path) -> Figure:
    clouds = _linked(folder / "clouds", ".h5", 200)
    write_cloud(_repeated(read_cloud(SYNTHETIC / "spt3" / "town_a.h5"), 8), clouds[0])
    _link(clouds)

    def read_all() -> None:
        for path in clouds:
            with h5py.File(path) as file:
                arrays: list[np.ndarray] = []
                file.visititems(lambda _, item, to=arrays: to.append(item[()]) if hasattr(item, "shape") else None)

    ours, theirs = min(_seconds(folder, "clouds", "--no-cache") for _ in range(2)), best_of(2, read_all)
    shutil.rmtree(folder / "clouds")
    value = f"{ours / theirs:.1f} times the time of reading them with h5py ({ours:.2f} s against {theirs:.2f} s)"
    return Figure(f"scan of {len(clouds)} clouds of 1.3 million voxels", value, "at most 2 times")


def _second_scan(folder: Path) -> Figure:
    tiles = _linked(folder / "many", ".laz", 1400)
    shutil.copyfile(SYNTHETIC / "raw" / "town_a.laz", tiles[0])
    _link(tiles)
    first, second = (_seconds(folder, "many", "--config", str(dales_config(folder))) for _ in range(2))
    return Figure("second scan of 1,400 unchanged tiles", f"{second:.2f} s, after {first:.2f} s", "under 2 s")


def _bad_among_healthy(folder: Path, healthy: int = 200) -> Figure:
    tiles = _linked(folder / "survey", ".laz", healthy)
    _write_tile(tiles[0], 52, 6)
    _link(tiles)
    bad = _write_bad_tiles(tiles[0])

    def scan(*options: str) -> tuple[float, set[str]]:
        command = [*LIDARAUDIT, "scan", "survey", "--workers", "2", "--no-cache", "--format", "json", *options]
        start, done = time.perf_counter(), subprocess.run(command, cwd=folder, capture_output=True)
        errors = (each for each in json.loads(done.stdout)["findings"] if each["severity"] == "error")
        return time.perf_counter() - start, {Path(each["path"]).stem for each in errors}

    (plain, _), (seconds, found) = scan(), scan("--config", str(dales_config(folder)))
    shutil.rmtree(folder / "survey")
    value = (
        f"{len(found & bad)} found and {counted(len(found - bad), 'false error')}, in {seconds:.1f} s; "
        f"a scan with no config takes {plain:.1f} s"
    )
    what = f"scan of {len(bad)} tiles that SPT cannot preprocess, among {healthy} of a million points"
    return Figure(what, value, f"all, within {3 * plain + 20:.0f} s: three times that, plus 20 s")


def _write_bad_tiles(source: Path) -> set[str]:
    """Five cuts of a healthy tile that fail with the DALES settings, beside it. Gives their names."""
    tile = laspy.read(source)
    x, y, _ = (tile.xyz - tile.header.mins).T
    chance = np.random.default_rng(0).random(len(x))
    corner = (x < 40) & (y < 40)
    cuts = {
        "sparse": chance < 0.01,
        "thin_corner": (x < 60) & (y < 60) & (chance < 0.05),
        "crumb": (x < 8) & (y < 8),
        "sliver": (y < 3) & (chance < 0.3),
        "two_banks": corner | ((x > 290) & (x < 330) & (y > 290) & (y < 330)),
    }
    for name, kept in cuts.items():
        tile[kept].write(source.with_stem(name))
    return set(cuts)


def _largest_tile(folder: Path) -> Iterator[Figure]:
    _write_tile(folder / "large.las", 3500, 0)
    _write_ply(folder / "large.ply", folder / "large.las", "binary_little_endian")
    for name, kind in (("large.las", "tile"), ("large.ply", "PLY tile")):
        usage = measure(_scan(folder, name, "--no-cache"), folder)
        (folder / name).unlink()
        value = f"{usage.peak_bytes / 1e6:.0f} MB, in {usage.seconds:.1f} s"
        yield Figure(f"memory to scan a {kind} of 70 million points", value, "under 1 GB")


def _linked(folder: Path, suffix: str, count: int) -> list[Path]:
    folder.mkdir()
    return [folder / f"{number}{suffix}" for number in range(count)]


def _link(paths: list[Path]) -> None:
    """Links spare the disk. Each is still read and checked on its own."""
    for path in paths[1:]:
        os.link(paths[0], path)


def _write_tile(path: Path, towns: int, point_format: int) -> None:
    """Synthetic towns, four deep for 6 points per square metre, in scan lines as a sensor records them."""
    rng, town = np.random.default_rng(0), laspy.read(SYNTHETIC / "raw" / "town_a.laz")
    header = laspy.LasHeader(version="1.4" if point_format >= 6 else "1.2", point_format=point_format)
    header.scales, header.offsets = town.header.scales, town.header.offsets
    header.add_crs(pyproj.CRS(32631))
    across, source = int(np.ceil(np.sqrt(towns / 4))), np.tile(np.arange(len(town)), 4)
    with laspy.open(path, "w", header=header) as writer:
        for number in range(towns // 4):
            xyz = town.xyz[source] + rng.normal(0, (0.3, 0.3, 0.02), (len(source), 3))
            order = np.lexsort((xyz[:, 0], xyz[:, 1] // 0.4))
            points = laspy.ScaleAwarePointRecord.zeros(len(source), header=header)
            points.x, points.y, points.z = (xyz[order] + SIDE * np.array([*divmod(number, across), 0])).T
            for name in ("intensity", "classification", "return_number", "number_of_returns"):
                points[name] = np.asarray(town[name])[source[order]]
            if point_format:
                points.gps_time = number + np.arange(len(source)) * 1e-5
            if "red" in header.point_format.dimension_names:
                noise = rng.integers(0, 8, (3, len(source)))
                points.red, points.green, points.blue = (points.intensity // 16 + noise) << 8
            writer.write_points(points)


def _write_ply(path: Path, source: Path, encoding: str) -> None:
    """The points of a LAS file, with doubles for coordinates, as PDAL and CloudCompare export them."""
    fields = {"x": "f8", "y": "f8", "z": "f8", "intensity": "u2", "classification": "u1"}
    dtype = np.dtype(list(fields.items())).newbyteorder(">" if "big" in encoding else "<")
    with laspy.open(source) as las, path.open("wb") as file:
        element = PlyElement(
            "vertex", PlyElement.describe(np.empty(0, dtype), "vertex").properties, las.header.point_count
        )
        file.write(f"ply\nformat {encoding} 1.0\n{element.header}\nend_header\n".encode())
        for points in las.chunk_iterator(1_000_000):
            rows = np.rec.fromarrays([np.asarray(points[name]) for name in fields], dtype)
            if encoding == "ascii":
                np.savetxt(file, rows, "%.3f %.3f %.3f %d %d")
            else:
                file.write(rows.tobytes())


def _repeated(cloud: Cloud, across: int) -> Cloud:
    """Copies of a cloud, side by side."""
    copies = range(across * across)
    shifts = [np.float32(SIDE) * np.array([*divmod(copy, across), 0], np.float32) for copy in copies]

    def repeated(number: int, key: str, value: np.ndarray | Ragged) -> np.ndarray | Ragged:
        if isinstance(value, Ragged):
            step = len(value.values[0]) if key == "sub" else 0
            values = tuple(np.concatenate([v.astype(np.int64) + c * step for c in copies]) for v in value.values)
            return replace(value, pointers=pointers_for(np.tile(value.sizes, len(copies))), values=values)
        if key in ("edge_index", "super_index"):
            step = cloud.counts[number + (key == "super_index")]
            return np.concatenate([value.astype(np.int64) + copy * step for copy in copies], axis=-1)
        if key == "pos":
            return np.concatenate([value + shift for shift in shifts])
        return value if key == "pos_offset" else np.concatenate([value] * len(copies))

    levels = {n: {key: repeated(n, key, value) for key, value in level.items()} for n, level in cloud.levels.items()}
    return replace(cloud, levels=levels, counts={n: count * len(copies) for n, count in cloud.counts.items()})
