"""Tells how a cloud differs from those that it is batched with. It needs no numpy, so a cached scan can use it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lidaraudit.wording import commonest, counted

EDGE_KEYS = ("edge_index", "edge_attr")  # SPT fills these in for a cloud that has no edges


@dataclass(frozen=True)
class KeyLayout:
    """A cloud's format and the shapes of its keys, which decide whether it can be batched with others."""

    layout: str
    keys: dict[int, dict[str, str]]
    """By level and key, the kind of value and the shape of one row, in words."""


@dataclass(frozen=True)
class Difference:
    """One way in which a cloud differs from most of the others."""

    cloud: int
    """Its place among those that were compared."""
    level: int | None
    """None when the layout or the levels themselves differ."""
    key: str
    message: str


def differences(
    clouds: Sequence[KeyLayout], loaded: Callable[[int, str], bool] = lambda level, key: True
) -> Iterator[Difference]:
    """Each way in which a cloud differs from most of the others. `loaded` says which keys SPT reads."""
    alike = {
        cloud: {level: keys for level, keys in each.keys.items() if loaded(level, "pos")}
        for cloud, each in enumerate(clouds)
    }
    # The layouts of one generation differ only in how they store instances.
    instances = any("obj" in keys and loaded(level, "obj") for each in clouds for level, keys in each.keys.items())
    mixed = instances or len({each.layout[:1] for each in clouds}) > 1
    layouts = {cloud: f"SPT {each.layout}'s" if mixed else "" for cloud, each in enumerate(clouds)}
    spans = {cloud: f"{min(levels, default=0)} to {max(levels, default=0)}" for cloud, levels in alike.items()}
    # A cloud of another layout or depth differs in many keys too, all for that one reason.
    for values, key, subject in ((layouts, "layout", "the layout is"), (spans, "levels", "the levels are")):
        for cloud, message in _minority({cloud: values[cloud] for cloud in alike}, subject):
            del alike[cloud]
            yield Difference(cloud, None, key, message)

    places = {(level, key) for levels in alike.values() for level, keys in levels.items() for key in keys}
    for level, key in sorted(place for place in places if loaded(*place)):
        values = {
            cloud: levels[level].get(key, "absent")
            for cloud, levels in alike.items()
            if level in levels and (key not in EDGE_KEYS or "edge_index" in levels[level])
        }
        for cloud, message in _minority(values, f"level {level}/{key} is"):
            yield Difference(cloud, level, key, message)


def _minority(values: dict[int, str], subject: str) -> Iterator[tuple[int, str]]:
    """Each cloud whose value is not the commonest, with a sentence that says so."""
    usual, count = commonest(values.values()) if values else ("", 0)
    for cloud, value in values.items():
        if value != usual:
            yield cloud, f"{subject} {value} here, but {usual} in {counted(count, 'other cloud')}"
