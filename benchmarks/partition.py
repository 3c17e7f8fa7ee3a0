"""Partitioning raw tiles: speed against SPT's preprocessing, the share of cut-pursuit, and memory."""

import cProfile
import json
import os
import pstats
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import laspy
import numpy as np

from benchmarks.common import REFERENCE, ROOT, SYNTHETIC, Figure, measure
from lidaraudit.parallel.executor import Executor
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.preprocess.from_config import recipe_for
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.runner import PartitionRunner
from lidaraudit.spt.preprocess.task import TileTask

_REAL = [REFERENCE / "real" / "raw" / f"ign_{name}.laz" for name in ("decimated", "block_a", "reunion", "strip")]
_VILLAGE = REFERENCE / "real" / "raw" / "ign_village.laz"
_STAND_INS = [SYNTHETIC / "raw" / f"{name}.laz" for name in ("town_a", "town_b")]
_COPIES = 2  # of each tile, so that both cores have work to the end
_LARGE = 10_000_000


def dales_config(folder: Path) -> Path:
    """SPT 3's `semantic/dales`, on the CPU and without tiling."""
    steps = json.loads((ROOT / "tests" / "data" / "spt_hashes.json").read_text())["steps"][1:13]
    datamodule = {
        "dataloader": {"batch_size": 4},
        "num_classes": 8,
        "ID2TRAINID": [min(code, 8) for code in range(256)],
        "on_device_train_transform": [{"transform": "NAGCast"}],
        "pre_transform": [{"transform": name, "params": params} for name, params in steps],
    }
    path = folder / "dales.yaml"
    path.write_text(json.dumps({"datamodule": datamodule}))
    return path


def _recipe(config: Path) -> Recipe:
    recipe = recipe_for(load_config(config), 3)
    assert isinstance(recipe, Recipe), recipe
    return recipe


def _distinct_copies(sources: Sequence[Path], folder: Path) -> list[Path]:
    """Each has its own header, or the cache would answer for it."""
    paths = []
    for source in sources:
        tile = laspy.read(source)
        for number in range(_COPIES):
            tile.header.file_source_id = number
            paths.append(folder / f"{source.stem}_{number}.laz")
            tile.write(paths[-1])
    return paths


def _large_tile(source: Path, path: Path) -> None:
    """Copies of a tile, five in a row."""
    tile = laspy.read(source)
    x, y = tile.X.copy(), tile.Y.copy()
    with laspy.open(path, "w", header=tile.header) as output:
        for number, start in enumerate(range(0, _LARGE, len(x))):
            tile.X, tile.Y = x + number % 5 * np.ptp(x), y + number // 5 * np.ptp(y)
            output.write_points(tile.points[: _LARGE - start])


def _partition(config: Path, paths: Sequence[Path]) -> tuple[float, float]:
    """The seconds on the clock and on the processors, with the clouds written."""
    runner = PartitionRunner(_recipe(config), Executor(), clouds=True, folder=config.with_name("partitions"))
    start, before = time.perf_counter(), sum(os.times()[:4])
    for tile in runner.run(map(TileTask, paths)):
        assert not tile.unchecked and not tile.subtiles[0].failure, tile
    return time.perf_counter() - start, sum(os.times()[:4]) - before


def _share_of_cut_pursuit(config: Path, paths: Sequence[Path]) -> float:
    from lidaraudit.spt.preprocess.preprocessor import Preprocessor
    from lidaraudit.spt.preprocess.work import read_parts

    recipe = _recipe(config)
    with cProfile.Profile(time.process_time) as profile:
        for path in paths:
            Preprocessor(next(read_parts(path, recipe, [0]))).run(recipe).cloud()
    times = pstats.Stats(profile).get_stats_profile()
    return times.func_profiles["cp_d0_dist"].cumtime / times.total_tt


def speed(folder: Path) -> Iterator[Figure]:
    real, config = _VILLAGE.exists(), dales_config(folder)
    sources = [_VILLAGE, *_REAL] if real else _STAND_INS
    paths = _distinct_copies(sources, folder)
    ours, our_cpu = _partition(config, paths)
    yield Figure(f"{len(paths)} {'real' if real else 'synthetic'} tiles", f"{ours:.1f} s, {our_cpu:.1f} s of CPU")
    checkout, python = os.environ.get("LIDARAUDIT_SPT3"), os.environ.get("LIDARAUDIT_SPT_PYTHON")
    if checkout and python:
        command = [python, Path(__file__).with_name("_spt_preprocess.py"), checkout, config, *paths]
        spt, spt_cpu = map(float, subprocess.run(command, check=True, capture_output=True).stdout.split()[-2:])
        yield Figure("SPT 3 on the same tiles", f"{spt:.1f} s, {spt_cpu:.1f} s of CPU")
        yield Figure("SPT's time over ours", f"{spt / ours:.1f}, and {spt_cpu / our_cpu:.1f} in CPU", "at least 2")
    yield Figure("Cut-pursuit's share of our CPU time", f"{_share_of_cut_pursuit(config, sources):.0%}", "over 60%")


def memory(folder: Path) -> Iterator[Figure]:
    _large_tile(_VILLAGE if _VILLAGE.exists() else _STAND_INS[0], tile := folder / "large.laz")
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from benchmarks.partition import Path, _partition"
    code = f"{start}; _partition(Path(sys.argv[1]), [Path(sys.argv[2])]); print('done')"
    usage = measure([sys.executable, "-c", code, dales_config(folder), tile], folder)
    assert usage.output.strip() == "done"
    yield Figure(f"{_LARGE:,} points, untiled", f"{usage.peak_bytes / 1e9:.2f} GB, {usage.seconds:.0f} s", "under 4 GB")


def run(folder: Path) -> Iterator[Figure]:
    yield from speed(folder)
    yield from memory(folder)
