"""Whole clouds for the full run: read as the config loads them, checked once, and kept while there is room."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from lidaraudit.chain.batches import Setting
from lidaraudit.checks.measure_cloud import non_finite_faults, row_faults
from lidaraudit.checks.wording import place_of
from lidaraudit.config.training import TrainingConfig
from lidaraudit.errors import UnreadableError
from lidaraudit.findings import Finding
from lidaraudit.formats.cloud import Cloud, Fault, Ragged
from lidaraudit.formats.faults import edge_faults, hierarchy_faults
from lidaraudit.formats.skeleton import Summary
from lidaraudit.replay.account import REMAKE
from lidaraudit.replay.gather import load_cloud


@dataclass(frozen=True)
class Loaded:
    cloud: Cloud
    misshapen: Fault | None
    """A key that has not one row for each node or edge."""
    non_finite: Finding | None
    """A batch holds only some of the cloud's nodes, so it can miss a value that a later one will meet."""

    @property
    def bytes(self) -> int:
        values = [value for keys in self.cloud.levels.values() for value in keys.values()]
        arrays = [(value.pointers, *value.values) if isinstance(value, Ragged) else (value,) for value in values]
        return sum(array.nbytes for each in arrays for array in each)


class Shelf:
    """For one thread at a time."""

    def __init__(self, config: TrainingConfig, setting: Setting) -> None:
        self.room = 0
        """Bytes."""
        self._config, self._setting = config, setting
        self._kept: OrderedDict[Path, Loaded] = OrderedDict()
        self._used = 0
        self._checked: dict[Path, tuple[int, Fault | None, Finding | None]] = {}
        self._unusable: dict[Path, Finding] = {}

    def get(self, path: Path, summary: Summary) -> Loaded | Finding:
        """`summary` is of the skeleton that chose the nodes. The cloud must not be changed."""
        if path in self._unusable:
            return self._unusable[path]
        if path not in self._kept:
            if isinstance(loaded := self._read(path, summary), Finding):
                return self._unusable.setdefault(path, loaded)
            self._kept[path] = loaded
            self._used += loaded.bytes
        self._kept.move_to_end(path)
        return self._kept[path]

    def refuses(self, path: Path) -> bool:
        return path in self._unusable

    def tidy(self) -> None:
        """Drop the clouds that were used longest ago, until the rest fit."""
        while self._used > self.room:
            self._used -= self._kept.popitem(last=False)[1].bytes

    def _read(self, path: Path, summary: Summary) -> Loaded | Finding:
        try:
            cloud, stamp = load_cloud(path, self._config, self._setting), path.stat().st_mtime_ns
        except (UnreadableError, OSError) as error:
            return Finding("unreadable-file", "error", path, f"It cannot be read in full: {error}.", advice=REMAKE)
        if (checked := self._checked.get(path)) and checked[0] == stamp:
            return Loaded(cloud, *checked[1:])
        faults = [*hierarchy_faults(cloud), *edge_faults(cloud)]
        for fault in (each for each in faults if each.key != "edge_attr"):
            check = "bad-edges" if fault.key == "edge_index" else "broken-hierarchy"
            return Finding(check, "error", path, f"At level {fault.level}: {fault.message}", advice=REMAKE)
        if [cloud.counts[level] for level in cloud.levels] != list(summary.nodes[self._setting.bottom :]):
            return Finding("unreadable-file", "error", path, "It changed during the replay.", advice="Run it again.")
        faults += [Fault(each.level, each.key, each.message) for each in row_faults(cloud)]
        self._checked[path] = stamp, next(iter(faults), None), _non_finite(path, cloud)
        return Loaded(cloud, *self._checked[path][1:])


def _non_finite(path: Path, cloud: Cloud) -> Finding | None:
    for fault in non_finite_faults(cloud):
        return Finding("non-finite", "error", path, fault.message, place_of([fault.level], [fault.key]))
    return None
