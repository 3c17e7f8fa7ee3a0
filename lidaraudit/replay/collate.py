"""What SPT's batching makes of clouds whose keys differ. The words are those of the scan's `collate-mismatch`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lidaraudit.checks.facts import Outline
from lidaraudit.checks.measure_cloud import outline
from lidaraudit.checks.outline import Difference, differences
from lidaraudit.formats.cloud import Cloud

_EDGE_KEYS = ("edge_index", "edge_attr")
_STORED_EDGES = "floats of shape (n, 7)"


@dataclass(frozen=True)
class Mismatch:
    level: int
    key: str
    differences: tuple[Difference, ...]
    """One for each cloud in the minority, which is numbered by its place in the batch."""
    raises: bool
    """Otherwise the first cloud lacks the key, and SPT silently leaves it out of the batch."""


def mismatches(clouds: Sequence[Cloud]) -> list[Mismatch]:
    """The keys that cannot be joined. Integers and floats can, and so can the layouts of one generation."""
    outlines = [replace(outline(cloud), layout="") for cloud in clouds]
    order = sorted(range(len(clouds)), key=lambda slot: _soundness(outlines[slot]), reverse=True)
    by_place: dict[tuple[int, str], list[Difference]] = {}
    for each in differences([outlines[slot] for slot in order]):
        assert each.level is not None  # the replay leaves out clouds of another depth
        by_place.setdefault((each.level, each.key), []).append(replace(each, cloud=order[each.cloud]))
    found = []
    for (level, key), own in by_place.items():
        levels = [each.keys[level] for each in outlines if key not in _EDGE_KEYS or "edge_index" in each.keys[level]]
        if len({keys.get(key, "").rpartition(" of ")[2] for keys in levels}) > 1:
            found.append(Mismatch(level, key, tuple(own), raises=key in levels[0]))
    return found


def _soundness(cloud: Outline) -> int:
    """With no majority, the odd cloud is the one that has fewer keys, or edge features unlike SPT's."""
    return sum(len(keys) + (keys.get("edge_attr") == _STORED_EDGES) for keys in cloud.keys.values())


def joinable(clouds: Sequence[Cloud], unlike: Sequence[Mismatch]) -> list[Cloud]:
    """The clouds without the keys that differ, and without empty edge lists at levels where others have edges."""
    trimmed = [replace(cloud, levels={at: dict(keys) for at, keys in cloud.levels.items()}) for cloud in clouds]
    for level in clouds[0].levels:
        connected = [(edges := cloud.array(level, "edge_index")) is not None and edges.size > 0 for cloud in clouds]
        kept = connected if any(connected) else [slot == 0 for slot in range(len(clouds))]
        for cloud, keeps_edges in zip(trimmed, kept, strict=True):
            for key in (*(each.key for each in unlike if each.level == level), *(() if keeps_edges else _EDGE_KEYS)):
                cloud.levels[level].pop(key, None)
    return trimmed
