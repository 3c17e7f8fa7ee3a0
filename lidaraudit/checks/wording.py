"""Phrases that several checks share."""

from collections.abc import Iterable

from lidaraudit.checks.facts import Islands, Part
from lidaraudit.checks.registry import Problem
from lidaraudit.checks.settings import Crop
from lidaraudit.results.replay import Point
from lidaraudit.spelling import counted


def at(point: Point) -> str:
    return "at {:.2f}, {:.2f}, {:.2f}".format(*point)


def within(part: Part, point: Point | None = None) -> str:
    """A place in a tile: the sub-tile, where there is one, and the coordinates."""
    return " ".join(filter(None, (part.name, point and at(point))))


def levels_named(levels: Iterable[int]) -> str:
    names = [str(level) for level in levels]
    return f"level{'s' * (len(names) > 1)} {'/'.join(names)}"


def place_of(levels: Iterable[int], keys: Iterable[str]) -> str:
    """A place in a cloud."""
    return ", ".join((levels_named(levels), *keys))


def keys_in(place: str) -> list[str]:
    """The keys that `place_of` was given."""
    return place.split(", ")[1:]


def others(count: int) -> str:
    """A sentence about the other sub-tiles that have the same fault."""
    return f" The same holds for {counted(count, 'more sub-tile')}." if count else ""


def island_problem(found: list[Islands], crop: Crop, noun: str) -> Problem:
    groups, size = sum(islands.groups for islands in found), sum(islands.size for islands in found)
    largest = sorted((island for islands in found for island in islands.largest), key=lambda island: -island.size)
    places = "; ".join(f"{island.size:,} {at(island.place)}" for island in largest[:3])
    return Problem(
        f"{counted(size, noun)} in {counted(groups, 'group')} {'lies' if size == 1 else 'lie'} farther from the rest "
        f"than the crop radius of {crop.radius:g} m: {places}{'; ...' if groups > 3 else '.'}",
        at(largest[0].place) if largest else "",
    )
