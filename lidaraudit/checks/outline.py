"""Why clouds cannot be batched together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lidaraudit.checks.facts import Outline
from lidaraudit.checks.survey import commonest
from lidaraudit.spelling import counted

_ABSENT = "absent"
_EDGE_KEYS = ("edge_index", "edge_attr")  # SPT fills these in for a cloud that has no edges


@dataclass(frozen=True)
class Difference:
    cloud: int
    """Its place among those that were compared."""
    level: int | None
    """None when the layout or the levels themselves differ."""
    key: str
    message: str


def differences(
    outlines: Sequence[Outline], loaded: Callable[[int, str], bool] = lambda level, key: True
) -> Iterator[Difference]:
    """Each way in which a cloud differs from most of the others. `loaded` says which keys SPT reads."""

    def minority(values: dict[int, str], subject: str) -> Iterator[tuple[int, str]]:
        usual, count = commonest(values.values()) if values else ("", 0)
        for cloud, value in values.items():
            if value != usual:
                yield cloud, f"{subject} {value} here, but {usual} in {counted(count, 'other cloud')}"

    alike = {n: {level: keys for level, keys in o.keys.items() if loaded(level, "pos")} for n, o in enumerate(outlines)}
    # The layouts of one generation differ only in how they store instances.
    instances = any("obj" in keys and loaded(level, "obj") for o in outlines for level, keys in o.keys.items())
    mixed = instances or len({outline.layout[:1] for outline in outlines}) > 1
    layouts = {cloud: f"SPT {outline.layout}'s" if mixed else "" for cloud, outline in enumerate(outlines)}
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
            if level in levels and (key not in _EDGE_KEYS or "edge_index" in levels[level])
        }
        for cloud, message in minority(values, f"level {level}/{key} is"):
            yield Difference(cloud, level, key, message)
