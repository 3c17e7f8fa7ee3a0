"""The forecast beside a long plain replay."""

from collections.abc import Iterator
from pathlib import Path

from scipy.stats import poisson

from benchmarks.common import Figure
from benchmarks.risk import REPORTED, stages_for
from lidaraudit.report.parts.risk import with_interval
from lidaraudit.risk.forecast import forecast
from lidaraudit.settings.options import Settings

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
            stages = stages_for(folder, generation, names, batch_size, **crop)
            chance = forecast(stages, 800, Settings(max_risk="100%", precision=0.05), mapped=False).per_epoch
            prepared, epochs = stages.by_split["train"], min(int(CRASHES / chance.value), MOST_EPOCHS)
            crashed = {
                (first + each.spec) // prepared.schedule.per_epoch
                for first, trials in prepared.schedule.blocks(epochs, 1 << 14)
                for each in prepared.engine.failures(trials)
                if not each.failure.silent
            }
            low, high = poisson.ppf(0.005, chance.low * epochs), poisson.ppf(0.995, chance.high * epochs)
            what = f"SPT {generation}, {' '.join(names)} {crop or ''}: forecast {with_interval(chance)} an epoch"
            yield Figure(what, f"{len(crashed)} of {epochs:,} epochs crashed", f"{low:.0f} to {high:.0f}")
