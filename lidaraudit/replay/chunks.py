"""A split's epochs, cut into runs of batches that each take about the same time. No result depends on the cuts."""

from collections.abc import Iterator
from typing import NamedTuple

from lidaraudit.chain.batches import Trials
from lidaraudit.replay.engine import Failed
from lidaraudit.replay.epochs import Schedule

FIRST_CHUNK = 64
"""The spot check chooses among these batches, so this must not depend on the machine's speed."""

_PLANNED_AT_ONCE = 1 << 16


class Chunk(NamedTuple):
    first: int
    """The number of its first batch in the run."""
    trials: Trials
    failures: list[Failed]
    device: str


class Cutter:
    def __init__(self, schedule: Schedule, epochs: int) -> None:
        self._schedule, self._epochs, self._size = schedule, epochs, FIRST_CHUNK

    def __iter__(self) -> Iterator[tuple[int, Trials]]:
        """Runs of batches in order, each with the number of its first batch."""
        for first, block in self._schedule.blocks(self._epochs, _PLANNED_AT_ONCE):
            done = 0
            while done < len(block):
                trials = block[done : done + self._size]
                yield first + done, trials
                done += len(trials)

    def pace(self, batches: int, seconds: float, wanted: float) -> None:
        """Size the next runs to take `wanted` seconds, given that `batches` took `seconds`."""
        self._size = max(min(int(batches * wanted / seconds), 8 * self._size), self._size // 2, 1)
