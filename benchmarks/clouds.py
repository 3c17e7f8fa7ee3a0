"""The benchmark clouds, their chain, and how long SPT itself takes over them."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import REFERENCE, SYNTHETIC
from lidaraudit.formats.cloud import Cloud, Layout, concatenate
from lidaraudit.formats.hdf5 import read_cloud, write_cloud

REAL_TILE = REFERENCE / "real" / "spt3" / "ign_block_a.h5"
CLOUD_NAME = "standard benchmark cloud" if REAL_TILE.exists() else "synthetic stand-in for the benchmark cloud"
RECORDED_SECONDS = 3.3


def tiled(cloud: Cloud, side: int, shrink: float = 1.0) -> Cloud:
    """`side` by `side` copies of a cloud, next to each other."""
    step = np.ptp(cloud.pos(0), axis=0)

    def copy(x: int, y: int) -> Cloud:
        shift = step * np.float32([x, y, 0])
        moved = {at: keys | {"pos": (cloud.pos(at) + shift) * np.float32(shrink)} for at, keys in cloud.levels.items()}
        return replace(cloud, levels=moved)

    whole = concatenate([copy(x, y) for y in range(side) for x in range(side)])
    whole.levels[0]["pos_offset"] = cloud.offset
    return whole


def standard_cloud() -> Cloud:
    """200 m across, with 43,000 level-1 superpoints: close to one DALES sub-tile."""
    if REAL_TILE.exists():
        return tiled(read_cloud(REAL_TILE), 4)
    return tiled(read_cloud(SYNTHETIC / "spt3" / "town_a.h5"), 6, shrink=0.3)


def linked(cloud: Cloud | Path, folder: Path, count: int) -> list[Path]:
    """`count` names for one file. lidaraudit reads and keeps each as a cloud of its own."""
    folder.mkdir(parents=True)
    source = cloud if isinstance(cloud, Path) else folder.with_suffix(".cloud")
    if isinstance(cloud, Cloud):
        write_cloud(cloud, source)
    paths = [folder / f"tile_{number:05}.h5" for number in range(count)]
    for path in paths:
        path.symlink_to(source.absolute())
    return paths


def standard_clouds(folder: Path, count: int, generation: int = 3) -> list[Path]:
    """They are alone in a new folder below `folder`."""
    source = folder / f"standard-spt{generation}.cloud"
    if not source.exists():
        write_cloud(replace(standard_cloud(), layout=Layout.SPT_3 if generation == 3 else Layout.SPT_2_1), source)
    return linked(source, folder / f"spt{generation}-{count}", count)


def recorded_chain(case: str) -> list[dict[str, Any]]:
    cases = json.loads((SYNTHETIC / "outcomes.json").read_text())["cases"]
    return next(each["chain"] for each in cases if each["name"] == case)


def benchmark_config(folder: Path, generation: int = 3, case: str = "healthy-batch", batch_size: int = 4) -> Path:
    """By default SPT's DALES chain: four crops of 50 m from a batch of four clouds."""
    chain = recorded_chain(f"spt{generation}-{case}")
    datamodule = {"dataloader": {"batch_size": batch_size}, "num_classes": 7, "on_device_train_transform": chain}
    path = folder / f"spt{generation}-{case}-{batch_size}.yaml"
    path.write_text(json.dumps({"trainer": {"max_epochs": 800}, "datamodule": datamodule}))
    return path


def spt_seconds(
    paths: Sequence[Path], config: Path, generation: int = 3, recorded: float = RECORDED_SECONDS
) -> tuple[float, str]:
    """SPT's time to load one batch and run its chain, and where that figure comes from."""
    checkout, python = os.environ.get(f"LIDARAUDIT_SPT{generation}"), os.environ.get("LIDARAUDIT_SPT_PYTHON")
    if not (checkout and python):
        return recorded, "recorded for SPT 3 on other cores"
    command = [python, Path(__file__).with_name("_spt_loop.py"), checkout, config, *paths]
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1]), "measured in this run"
