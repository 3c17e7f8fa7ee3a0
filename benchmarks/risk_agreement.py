"""The forecast beside a long plain replay."""

from collections.abc import Iterator
from pathlib import Path

from scipy.stats import poisson

from benchmarks.common import Figure
from benchmarks.risk import REPORTED, synthetic_run
from lidaraudit.report.parts.risk import with_interval
from lidaraudit.risk.forecast import forecast

CRASHES, MOST_EPOCHS = 25, 250_000
DATASETS: tuple[tuple[tuple[str, ...], int, dict[str, int]], ...] = (
    (REPORTED, 4, {}),
    (("lake",), 1, {"k": 4}),
    (("sliver",), 1, {"k": 3, "r": 22}),
    (("birds",), 1, {"k": 2, "r": 22}),
    (("lake", "sliver"), 2, {"k": 4, "r": 18}),
    (("town_a", "islet", "sliver"), 2, {"k": 3, "r": 18}),
)


def run(folder: Path) -> Iterator[Figure]:
    for generation in (2, 3):
        for names, batch_size, crop in DATASETS:
            prepared = synthetic_run(folder, generation, names, batch_size, 0.05, **crop)
            chance = forecast(prepared, map_centres=False).per_epoch
            train, epochs = prepared.by_split["train"], min(int(CRASHES / chance.value), MOST_EPOCHS)
            crashed = {
                (first + each.spec) // train.schedule.per_epoch
                for first, specs in train.schedule.blocks(epochs, 1 << 14)
                for each in train.engine.failures(specs)
                if not each.failure.silent
            }
            low, high = poisson.ppf(0.005, chance.low * epochs), poisson.ppf(0.995, chance.high * epochs)
            what = f"SPT {generation}, {' '.join(names)} {crop or ''}: forecast {with_interval(chance)} an epoch"
            yield Figure(what, f"{len(crashed)} of {epochs:,} epochs crashed", f"{low:.0f} to {high:.0f}")
