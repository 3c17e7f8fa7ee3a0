"""What is checked after every step: finite values, and shapes that agree."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lidaraudit.chain.values.batch import INDICES, Place, RealBatch


@dataclass(frozen=True)
class Damage:
    level: int | None
    key: str
    exception: str = ""
    """Empty for values that are not finite, on which SPT does not raise."""
    culprits: tuple[int, ...] = ()
    """The places in the batch of the clouds that it lies in, where that can be told."""


class Inspector:
    """Looks only at the tensors that have changed.

    A stored value that is not finite is held back, so that the step that spreads it can be named.
    """

    def __init__(self, batch: RealBatch) -> None:
        self._batch = batch
        self._seen: dict[Place, tuple[Tensor, int]] = {}
        loaded = list(self._changed())
        self._not_per_node = {place for place, values in loaded if len(values) != batch.nodes(place[0])}
        self._stored = {place: self._not_finite(place, values) for place, values in loaded if not _finite(values)}

    def after_step(self) -> Damage | None:
        batch = self._batch
        for level in range(batch.setting.bottom, batch.setting.top):
            if "super_index" not in batch.levels[level]:
                return Damage(level, "super_index", "an error for the missing super_index")
        sources = [self._stored[place] for place in batch.read if place in self._stored]
        for place, values in self._changed():
            if reason := self._misfit(place, values):
                return Damage(*place, f"an error, since {place[1]} {reason}")
            if _finite(values):
                self._stored.pop(place, None)
            elif place not in self._stored:
                nearest = min(sources, key=lambda source: source.level != place[0], default=None)
                return nearest or self._not_finite(place, values)
        return None

    def left_over(self) -> Damage | None:
        """A stored value that is not finite, and that reaches the model as it is."""
        return next((damage for place, damage in self._stored.items() if place in self._seen), None)

    def _changed(self) -> Iterator[tuple[Place, Tensor]]:
        before, self._seen = self._seen, {}
        for level, data in self._batch.levels.items():
            for key, values in data.to_dict().items():
                if isinstance(values, Tensor):
                    self._seen[level, key] = values, values._version
        for place, (values, version) in self._seen.items():
            if place not in before or before[place][0] is not values or before[place][1] != version:
                yield place, values

    def _misfit(self, place: Place, values: Tensor) -> str:
        (level, key), data = place, self._batch.levels[place[0]]
        if key in INDICES and values.is_floating_point():
            return "holds floats, not indices"
        if key == "edge_attr" and "edge_index" in data:
            return "has not one row for each edge" if len(values) != data["edge_index"].shape[-1] else ""
        if key.startswith(("edge_", "obj_edge_")) or key == "pos_offset" or place in self._not_per_node:
            return ""
        return "has not one row for each node" if len(values) != self._batch.nodes(level) else ""

    def _not_finite(self, place: Place, values: Tensor) -> Damage:
        (level, key), data = place, self._batch.levels[place[0]]
        slots = self._batch.slots[level]
        if key == "edge_attr" and "edge_index" in data:
            slots = slots[data["edge_index"][0].long()]
        if len(slots) != len(values):
            return Damage(level, key)
        faulty = ~values.isfinite().reshape(len(values), -1).all(1)
        return Damage(level, key, culprits=tuple(slots[faulty].unique().tolist()))


def _finite(values: Tensor) -> bool:
    """A sum is many times quicker than a test of each value, and is finite only if they all are."""
    return not values.is_floating_point() or bool(values.sum(dtype=torch.float32).isfinite() or values.isfinite().all())
