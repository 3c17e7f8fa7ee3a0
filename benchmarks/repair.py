"""`fix` on the reported dataset, and `retile` on one very large tile."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

from benchmarks.common import LIDARAUDIT, ROOT, SYNTHETIC, Figure, best_of, measure

CONFIG = ROOT / "sample_data" / "config.yaml"
REPORTED = ("town_a", "town_b", "birds", "sliver", "lake")
EPOCHS = 100_000
POINTS, STRIP = 70_000_000, 1_000_000


def run(folder: Path) -> Iterator[Figure]:
    for layout in ("spt2.0", "spt3"):
        yield _fix(folder, layout)
    yield _retile(folder)


def _fix(folder: Path, layout: str) -> Figure:
    clouds = [SYNTHETIC / layout / f"{name}.h5" for name in REPORTED]
    usage = measure([*LIDARAUDIT, "fix", *clouds, "--config", CONFIG, "--out", layout, "--format", "json"], folder)
    report = json.loads(usage.output)
    kept, risk = report["fix"]["kept_share"], report["risk"]
    crashes, silent = risk["per_epoch"], risk["silent_per_epoch"]
    value = (
        f"{usage.seconds:.0f} s; keeps {kept:.1%}; leaves {crashes:.1g} crashes and {silent:.1g} silent batches an "
        f"epoch, so {math.exp(-(crashes + silent) * EPOCHS):.0%} of replays pass {EPOCHS:,} epochs"
    )
    return Figure(f"fix of the reported dataset, {layout}", value, "keeps at least 98%")


def _retile(folder: Path) -> Figure:
    tile = folder / "large.las"
    _write_tile(tile)
    copying = best_of(1, lambda: _copy_with_laspy(tile, folder / "copy.las"))
    (folder / "copy.las").unlink()
    usage = measure([*LIDARAUDIT, "retile", tile, "--out", "tiles", "--drop-islands", "--format", "json"], folder)
    pieces = json.loads(usage.output)["retile"]["pieces"]
    shutil.rmtree(folder / "tiles")
    tile.unlink()
    value = (
        f"{usage.peak_bytes / 1e6:.0f} MB; {len(pieces)} files in {usage.seconds:.0f} s, "
        f"{usage.seconds / copying:.1f} times as long as laspy takes to copy it"
    )
    return Figure(f"retile --drop-islands of {POINTS:,} points, LAS", value, "under 1 GB")


def _write_tile(path: Path) -> None:
    """Flight strips over 2 km by 2 km, each in no order, with a flock of birds."""
    header, random = laspy.LasHeader(point_format=6), np.random.default_rng(0)
    width = 200_000 // (POINTS // STRIP)
    with laspy.open(path, "w", header=header) as writer:
        for strip in range(POINTS // STRIP):
            points = laspy.ScaleAwarePointRecord.zeros(STRIP, header=header)
            points.X = random.integers(width * strip, width * (strip + 1), STRIP)
            points.Y, points.Z = random.integers(0, 200_000, STRIP), random.integers(0, 2000, STRIP)
            if not strip:
                points.Z[:50] += 30_000
            writer.write_points(points)


def _copy_with_laspy(source: Path, target: Path) -> None:
    with laspy.open(source) as reader, laspy.open(target, "w", header=reader.header) as writer:
        for points in reader.chunk_iterator(STRIP):
            writer.write_points(points)
