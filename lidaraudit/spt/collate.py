"""Says how a cloud differs from those that it must be batched with. It needs no array, so a scan can use its cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lidaraudit.wording import commonest, counted

_ABSENT = "absent"
EDGE_KEYS = ("edge_index", "edge_attr")  # SPT fills these in for a cloud that has no edges


@dataclass(frozen=True)
class KeyLayout:
    """What decides whether a cloud can be batched with others."""

    layout: str
    keys: dict[int, dict[str, str]]
    """By level and key, the kind of value and the shape of one row, in words."""


@dataclass(frozen=True)
class Difference:
    cloud: int
    """Its place among those that were compared."""
    level: int | None
    """None when the layout or the levels themselves differ."""
    key: str
    message: str


def differences(
    key_layouts: Sequence[KeyLayout], loaded: Callable[[int, str], bool] = lambda level, key: True
) -> Iterator[Difference]:
    """Each way in which a cloud differs from most of the others. `loaded` says which keys SPT reads."""

    def minority(values: dict[int, str], subject: str) -> Iterator[tuple[int, str]]:
        usual, count = commonest(values.values()) if values else ("", 0)
        for cloud, value in values.items():
            if value != usual:
                yield cloud, f"{subject} {value} here, but {usual} in {counted(count, 'other cloud')}"

    alike = {
        n: {level: keys for level, keys in o.keys.items() if loaded(level, "pos")} for n, o in enumerate(key_layouts)
    }
    # The layouts of one generation differ only in how they store instances.
    instances = any("obj" in keys and loaded(level, "obj") for o in key_layouts for level, keys in o.keys.items())
    mixed = instances or len({key_layout.layout[:1] for key_layout in key_layouts}) > 1
    layouts = {cloud: f"SPT {key_layout.layout}'s" if mixed else "" for cloud, key_layout in enumerate(key_layouts)}
    spans = {cloud: f"{min(levels, default=0)} to {max(levels, default=0)}" for cloud, levels in alike.items()}
    # A cloud of another layout or depth differs in many keys too, all for that one reason.
    for values, key, subject in ((layouts, "layout", "the layout is"), (spans, "levels", "the levels are")):
        for cloud, message in list(minority({cloud: values[cloud] for cloud in alike}, subject)):
            del alike[cloud]
            yield Difference(cloud, None, key, message)

    paths = {(level, key) for levels in alike.values() for level, keys in levels.items() for key in keys}
    for level, key in sorted(path for path in paths if loaded(*path)):
        values = {
            cloud: levels[level].get(key, _ABSENT)
            for cloud, levels in alike.items()
            if level in levels and (key not in EDGE_KEYS or "edge_index" in levels[level])
        }
        for cloud, message in minority(values, f"level {level}/{key} is"):
            yield Difference(cloud, level, key, message)
