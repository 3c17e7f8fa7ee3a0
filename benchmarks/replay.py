"""Batches a second, against SPT's own loop and on inputs of other shapes."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.clouds import (
    CLOUD_NAME,
    benchmark_config,
    linked,
    spt_seconds,
    standard_cloud,
    standard_clouds,
    tiled,
)
from benchmarks.common import LIDARAUDIT, SYNTHETIC, Figure, measure
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton.engine import Engine
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.dataset.discover import discover

SECONDS = 2  # of work behind each rate
SMALL = [SYNTHETIC / "spt3" / f"{name}.h5" for name in ("town_a", "town_b", "birds", "sliver")]
RECORDED_SMALL_SECONDS = 0.097


def engine_rate(paths: Sequence[Path], config_file: Path, device: str = "cpu", *, shortcuts: bool = True) -> float:
    """Once the skeletons are loaded, over ever more epochs until they take long enough."""
    config, options = load_config(config_file), Settings(device=device, cache=False)
    with open_run(discover(paths, config=config), config, options) as inputs:
        prepared = prepare_run(inputs).by_split["train"]
    engine = Engine(prepared.engine.chain, prepared.engine.skeletons, prepared.engine.budget, shortcuts=shortcuts)
    epochs, seconds = 1, 0.0
    while seconds < SECONDS:
        epochs, start = epochs * 2, time.perf_counter()
        engine.failures(prepared.schedule.specs(0, epochs))
        seconds = time.perf_counter() - start
    return epochs * prepared.schedule.per_epoch / seconds


def against(rate: float, spt: tuple[float, str]) -> str:
    return f"{rate:,.0f} batches/s, {rate * spt[0]:,.0f} times SPT's {spt[0]:.3g} s a batch ({spt[1]})"


def run(folder: Path) -> Iterator[Figure]:
    for generation in (3, 2):
        yield from _benchmark_batch(folder, generation)
    config = benchmark_config(folder)
    spt = spt_seconds(SMALL, config, recorded=RECORDED_SMALL_SECONDS)
    yield Figure("Four small clouds", against(engine_rate(SMALL, config), spt))
    yield from _other_shapes(folder, config)


def _benchmark_batch(folder: Path, generation: int) -> Iterator[Figure]:
    paths, config = standard_clouds(folder, 4, generation), benchmark_config(folder, generation)
    what, spt = f"SPT {generation}, four of the {CLOUD_NAME}", spt_seconds(paths, config, generation)
    yield Figure(what, against(engine_rate(paths, config), spt), "1,500 batches/s")
    yield Figure("  with no shortcut", against(engine_rate(paths, config, shortcuts=False), spt))
    epochs = 100_000
    command = [*LIDARAUDIT, "replay", *paths, "--config", config, f"--epochs={epochs}", "--device=cpu", "--format=json"]
    usage = measure(command, folder)
    assert json.loads(usage.output)["replay"]["outcomes"]["ok"] == epochs
    yield Figure(f"  whole command, {epochs:,} batches", against(epochs / usage.seconds, spt))
    if torch.cuda.is_available():
        rate = against(engine_rate(paths, config, "cuda"), spt)
        yield Figure(f"  on {torch.cuda.get_device_name()}", rate, "20,000 batches/s on an H100")
    else:
        yield Figure("  on a GPU", "not measured: there is no CUDA device")


def _other_shapes(folder: Path, config: Path) -> Iterator[Figure]:
    standard, lake = standard_clouds(folder, 8), SYNTHETIC / "spt3" / "lake.h5"
    cloud = standard_cloud()
    bare = {
        at: {key: keys[key] for key in ("pos", "super_index", "sub", "edge_index") if key in keys}
        for at, keys in cloud.levels.items()
    }
    huge = linked(tiled(replace(cloud, levels=bare), 4), folder / "huge", 2)
    tiny = linked(lake, folder / "tiny", 3000)
    shapes = {
        "3,000 tiny clouds": (tiny, config),
        "2 clouds of 16 times the benchmark's": (huge, config),
        "Tiny, standard and huge clouds mixed": ([*tiny[:30], *standard, *huge], config),
        "k-hop crops of the benchmark cloud": (standard, benchmark_config(folder, 3, "k-hop")),
        "k-hop crops of a small cloud, where most batches fail": (SMALL[:1], benchmark_config(folder, 3, "k-hop", 1)),
        "No crop, SPT 3, where every batch fails": (standard, benchmark_config(folder, 3, "no-crop")),
        "No crop, SPT 2": (standard_clouds(folder, 8, 2), benchmark_config(folder, 2, "no-crop")),
    }
    for what, (paths, file) in shapes.items():
        yield Figure(what, f"{engine_rate(paths, file):,.0f} batches/s")
