"""Ranks sub-tiles by how likely SPT's preprocessing is to fail on them. It only chooses: the partition decides."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lidaraudit.checks.context import ScannedTile
from lidaraudit.checks.facts import FEWEST_POINTS, SubTile, TileFacts
from lidaraudit.spt.preprocess.recipe import Recipe

# A sub-tile is ordinary when it reaches all of these. Each is several times what a failure takes, since the
# estimates below are good only to a factor of about five.
_VOXELS = 40_000
_NODES = 40  # at each level
_CANDIDATES = 30  # for an edge, at each level
_MOST_DETACHED = 0.01  # of the variance of the positions

_VOXELS_PER_CUTOFF = 3  # in a superpoint: cut-pursuit merges those below the cutoff into their neighbours
_FIRST_SHRINK, _SHRINK = 30, 3  # the least ratios between levels that SPT's author aims at
_WHEN_FLAT = 0.2  # the share of the usual superpoints that bare ground is counted on to make
_ROOT_3 = 1.732


@dataclass(frozen=True)
class RankedSubtile:
    """A sub-tile that SPT has yet to preprocess."""

    tile: ScannedTile
    number: int
    facts: SubTile
    margin: float
    """Below 1 it is small, sparse or odd. The lower, the likelier it is to fail."""


def rank_subtiles(tile: ScannedTile, recipe: Recipe, count: int, kept: int) -> Iterator[RankedSubtile]:
    """Each of the tile's `count` sub-tiles, but for those in which other checks have found too few points.

    `kept` is how many of the tile's points the user's reader keeps.
    """
    facts = tile.facts
    if kept < FEWEST_POINTS or (facts.crs.horizontal and facts.crs.horizontal.metres is None):
        return
    for number, part in enumerate(facts.parts or [SubTile("", max(facts.points // count, FEWEST_POINTS))] * count):
        if part.points >= FEWEST_POINTS:
            # The points that the reader leaves out, such as water, may all lie in this sub-tile.
            share = max(1 - (facts.points - kept) / part.points, 0)
            yield RankedSubtile(tile, number, part, _margin(part, facts, recipe, share))


def _margin(part: SubTile, tile: TileFacts, recipe: Recipe, kept_share: float) -> float:
    if not (structure := part.structure):
        return 0.0
    voxels = kept_share * min(structure.voxels, part.points * (1 - (tile.duplicates or 0) / tile.points))
    density = part.local_density * voxels / part.points * _square_metres_per_unit(tile, recipe)
    if not density:
        return 0.0
    margins = [voxels / _VOXELS, _MOST_DETACHED / structure.detached if structure.detached else math.inf]
    for level, (cut, graph) in enumerate(zip(recipe.cuts, recipe.graphs, strict=True)):
        size = max(_VOXELS_PER_CUTOFF * cut.cutoff, _FIRST_SHRINK * _SHRINK**level)
        nodes = voxels * max(structure.tall_share, _WHEN_FLAT) / size
        candidates = nodes * _linked_share(size / density, graph.gap, recipe.squared_distances)
        margins += [nodes / _NODES, candidates / _CANDIDATES]
    return min(margins)


def _linked_share(area: float, gap: float, squared: bool) -> float:
    """About how many candidates for an edge there are for each superpoint, when each covers this area.

    A candidate is a pair whose centres are within reach. Superpoints do not overlap, so centres that are much closer
    than their width are rare: their number falls with the square of the area within reach.
    """
    reach = max(math.sqrt(area) + _ROOT_3 * gap, 0)
    return min((reach if squared else reach * reach) / area, 1.0) ** 2


def _square_metres_per_unit(tile: TileFacts, recipe: Recipe) -> float:
    """The scan measures in metres, and SPT in whatever its reader gives."""
    if tile.reader:
        return 1.0
    metres, (x, y, _) = (tile.crs.horizontal and tile.crs.horizontal.metres) or 1.0, recipe.reader.scale
    return metres * metres / abs(x * y)
