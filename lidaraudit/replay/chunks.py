"""A split's epochs, cut into runs of batches that each take about the same time. No result depends on the cuts."""

from collections.abc import Iterator
from typing import NamedTuple

from lidaraudit.chain.batches import Trials
from lidaraudit.replay.engine import Failed
from lidaraudit.replay.epochs import Schedule

FIRST_CHUNK = 64
"""The spot check chooses among these batches, so this must not depend on the machine's speed."""

_PLANNED_AT_ONCE = 1 << 16
_FIXED_COSTS_PER_CHUNK = 3  # a chunk may take this many times its fixed cost, so that most of its time is work
_DISTINCT = 1.5  # sizes or times that differ by less than this factor tell nothing but noise
_TOO_SLOW_TO_DOUBLE = 8  # times the wanted seconds


class Chunk(NamedTuple):
    first: int
    """The number of its first batch in the run."""
    trials: Trials
    failures: list[Failed]
    device: str


class Cutter:
    def __init__(self, schedule: Schedule, epochs: int) -> None:
        self._schedule, self._epochs, self._size = schedule, epochs, FIRST_CHUNK
        self._earlier: tuple[int, float] | None = None  # the batches and seconds of a chunk to compare with
        self._fixed_cost: float | None = None

    def __iter__(self) -> Iterator[tuple[int, Trials]]:
        """Runs of batches in order, each with the number of its first batch."""
        for first, block in self._schedule.blocks(self._epochs, _PLANNED_AT_ONCE):
            done = 0
            while done < len(block):
                trials = block[done : done + self._size]
                yield first + done, trials
                done += len(trials)

    def pace(self, batches: int, seconds: float, wanted: float) -> None:
        """Size the next runs to take `wanted` seconds, given that `batches` took `seconds`.

        Part of that time is the same for any size, such as the waits for a busy GPU. Smaller runs would only pay it
        more often, so runs take longer than `wanted` when it is large.
        """
        self._estimate_fixed_cost(batches, seconds)
        if self._fixed_cost is None and seconds > wanted:  # it takes a second size to tell why this one was slow
            self._size = 2 * batches if seconds < _TOO_SLOW_TO_DOUBLE * wanted else max(batches // 2, 1)
            return
        target = max(wanted, _FIXED_COSTS_PER_CHUNK * (self._fixed_cost or 0))
        least = self._size if seconds <= target else self._size // 4
        self._size = max(min(int(batches * target / seconds), 8 * self._size), least, 1)

    def _estimate_fixed_cost(self, batches: int, seconds: float) -> None:
        """The seconds for no batches, on the line through this timing and an earlier one."""
        if self._earlier:
            (few, few_took), (many, many_took) = sorted([self._earlier, (batches, seconds)])
            if many >= _DISTINCT * few:
                per_batch = (many_took - few_took) / (many - few)
                self._fixed_cost = max(min(few_took - few * per_batch, many_took), 0)
            elif max(few_took, many_took) < _DISTINCT * min(few_took, many_took):
                return  # keep the earlier one, so that small changes of size add up
        self._earlier = batches, seconds
