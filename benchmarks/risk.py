"""The forecast against plain replay: how much sooner it knows a rare rate, and how soon it clears healthy clouds."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.clouds import CLOUD_NAME, benchmark_config, recorded_chain, standard_clouds
from benchmarks.common import LIDARAUDIT, SYNTHETIC, Figure, measure
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.prepare import PreparedRun, prepare_run
from lidaraudit.risk.forecast import forecast
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.dataset.discover import discover

REPORTED = ("town_a", "town_b", "birds", "sliver", "lake")
ERROR = 0.2
RARE_CROPS = 5  # which bring the reported dataset's rate to about 1e-5 an epoch


def synthetic_run(
    folder: Path, generation: int, names: Sequence[str], batch_size: int, precision: float, **crop: float
) -> PreparedRun:
    """Synthetic clouds, with the reported chain. The risk has no limit, so only `precision` sets the work."""
    chain = recorded_chain(f"spt{generation}-lake")
    next(step for step in chain if step["transform"] == "SampleRadiusSubgraphs")["params"].update(crop)
    file = folder / "forecast.yaml"
    file.write_text(json.dumps({"dataloader": {"batch_size": batch_size}, "on_device_train_transform": chain}))
    config, settings = load_config(file), Settings(cache=False, epochs=800, max_risk="100%", precision=precision)
    paths = [SYNTHETIC / ("spt3" if generation == 3 else "spt2.0") / f"{name}.h5" for name in names]
    with open_run(discover(paths, config=config), config, settings) as inputs:
        return prepare_run(inputs)


def rare_rate(folder: Path, generation: int) -> Iterator[Figure]:
    prepared = synthetic_run(folder, generation, REPORTED, 4, ERROR, k=RARE_CROPS)
    train, epochs = prepared.by_split["train"], 2000
    train.engine.failures(train.schedule.specs(0, 200))
    start = time.perf_counter()
    train.engine.failures(train.schedule.specs(0, epochs))
    per_epoch, start = (time.perf_counter() - start) / epochs, time.perf_counter()
    chance = forecast(prepared, map_centres=False).per_epoch
    seconds = time.perf_counter() - start
    plain = per_epoch / (chance.estimate * ERROR**2)
    figure = f"{chance.estimate:.2g} ({chance.low:.2g} to {chance.high:.2g}) an epoch in {seconds:.1f} s"
    yield Figure(f"SPT {generation}, the reported clouds with {RARE_CROPS} crops: rate to {ERROR:.0%}", figure)
    yield Figure(f"  sooner than plain replay's {plain:,.0f} s", f"{plain / seconds:,.0f}x", "100x")


def healthy(folder: Path, generation: int, count: int) -> Figure:
    clouds = standard_clouds(folder, count, generation)[0].parent
    arguments = "risk", clouds, "--config", benchmark_config(folder, generation), "--no-cache", "--format", "json"
    usage = measure([*LIDARAUDIT, *arguments], folder)
    bound = json.loads(usage.output)["risk"]["per_run_interval"][1]
    figure = f"at most {100 * bound:.2g}% in {usage.seconds:.0f} s, {usage.peak_bytes >> 20:,} MiB"
    return Figure(f"SPT {generation}, 800 epochs of {count:,} x {CLOUD_NAME}", figure, "1% in 120 s")


def run(folder: Path) -> Iterator[Figure]:
    for generation in (2, 3):
        yield from rare_rate(folder, generation)
    for generation in (2, 3):
        yield healthy(folder, generation, 140)
