"""The run on real tensors, against SPT loading the same clouds and running the same chain."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.clouds import CLOUD_NAME, benchmark_config, spt_seconds, standard_clouds
from benchmarks.common import Figure
from lidaraudit import api

_CLOUDS, _BATCH_SIZE = 48, 4  # more clouds than the default budget keeps, so every batch reads its own


def _seconds_per_batch(paths: list[Path], config: Path, epochs: int) -> float:
    """Once the run is under way, as SPT's figure is: the first epoch, which also checks each cloud, is left out."""
    times: dict[int, float] = {}

    def progress(stage: str, done: int, total: int) -> None:
        if stage == "Replaying train":
            times.setdefault(done, time.perf_counter())

    result = api.replay(
        paths, config=config, epochs=epochs, full=True, device="cpu", cache=False, progress=progress
    ).replay
    assert result is not None
    assert result.full_batches == result.train.batches
    first, last = len(paths) // _BATCH_SIZE, result.full_batches
    return (times[last] - times[first]) / (last - first)


def run(folder: Path) -> Iterator[Figure]:
    paths, config = standard_clouds(folder, _CLOUDS), benchmark_config(folder, batch_size=_BATCH_SIZE)
    spt, source = spt_seconds(paths[:_BATCH_SIZE], config)
    yield Figure(f"SPT on a batch of four, each a {CLOUD_NAME}", f"{spt:.2f} s ({source})")
    for what, clouds, epochs in (("read for each batch", paths, 3), ("kept in memory", paths[:_BATCH_SIZE], 25)):
        seconds = _seconds_per_batch(clouds, config, epochs)
        yield Figure(f"--full, clouds {what}", f"{seconds:.3f} s, {seconds / spt:.3f} of SPT's", "at most 0.1")
