"""Phrases that several checks share."""

from lidaraudit.checks.context import CropShape
from lidaraudit.checks.facts import Islands, SubTile
from lidaraudit.checks.registry import Problem
from lidaraudit.results.replay import Point
from lidaraudit.wording import counted


def at(point: Point) -> str:
    return "at {:.2f}, {:.2f}, {:.2f}".format(*point)


def within(part: SubTile, point: Point | None = None) -> str:
    """A place in a tile: the sub-tile, where there is one, and the coordinates."""
    return " ".join(filter(None, (part.name, point and at(point))))


def others(count: int) -> str:
    """A sentence about the other sub-tiles that have the same fault."""
    return f" The same holds for {counted(count, 'more sub-tile')}." if count else ""


def island_problem(found: list[Islands], crop: CropShape, noun: str) -> Problem:
    groups, size = sum(islands.groups for islands in found), sum(islands.size for islands in found)
    largest = sorted((island for islands in found for island in islands.largest), key=lambda island: -island.size)
    places = "; ".join(f"{island.size:,} {at(island.place)}" for island in largest[:3])
    return Problem(
        f"{counted(size, noun)} in {counted(groups, 'group')} {'lies' if size == 1 else 'lie'} farther from the rest "
        f"than the crop radius of {crop.radius:g} m: {places}{'; ...' if groups > 3 else '.'}",
        at(largest[0].place) if largest else "",
    )
