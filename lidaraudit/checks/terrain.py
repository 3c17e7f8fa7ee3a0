"""Checks of how a raw tile's points lie. Each looks at every sub-tile on its own, as SPT does."""

import math
from collections.abc import Iterator

from lidaraudit.checks.facts import FEWEST_POINTS, Part, TileFacts
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.settings import Settings, needs, positive
from lidaraudit.checks.survey import Tile
from lidaraudit.checks.wording import counted, island_problem, others, within

NEEDS_CROP = needs(lambda settings: settings.probe.crop, "the training chain has no radius crop")
_NEEDS_PLANE = needs(lambda settings: settings.probe.ground, "the config fits no RANSAC ground plane")


@check(
    "tile",
    "warning",
    advice="Delete these points if they are noise. `lidaraudit risk` gives the chance of a crash after preprocessing.",
    skip=NEEDS_CROP,
)
def isolated_island(tile: Tile, settings: Settings) -> Iterator[Problem]:
    """A small group of points lies farther than the crop radius from the rest.

    These are birds, returns from a lake, or far strays. A crop that is centred on one holds a node or two and no edge,
    which is the crash that comes after a hundred epochs. A group is small when it has at most `island_share` of the
    points. Distances are in 3D, or in XY for SPT 3's `cylindrical` crops, which take in the ground below a bird.
    Without a config, the radius is 50 m.
    """
    found = [part.islands for part in tile.facts.parts if part.islands]
    if found and settings.probe.crop:
        yield island_problem(found, settings.probe.crop, "point")


@check(
    "tile",
    "error",
    advice="Delete the noise below the ground, or merge a tile that is too small into a neighbour.",
    skip=_NEEDS_PLANE,
)
def ground_fit(tile: Tile, settings: Settings) -> Iterator[Problem]:
    """The RANSAC `GroundElevation` would have fewer than 3 ground candidates.

    It raises `ValueError` on CPU and fits a wrong plane without a word on CUDA. One deep noise point is enough.
    Candidates are the voxels within `threshold` (up to SPT 2.0) or `z_threshold` of the lowest, and only one for each
    cell of `xy_grid` where that is set. Grids start at the tile's first point, as with SPT's own readers.
    """
    failed, ground = [(p, p.failed_fit) for p in tile.facts.parts if p.failed_fit], settings.probe.ground
    if failed and ground:
        part, fit = failed[0]
        low = f" within {ground.threshold:g} m of the lowest point" if math.isfinite(ground.threshold) else ""
        grid = f", at one for each {ground.grid:g} m cell" if ground.grid else ""
        yield Problem(
            f"The ground fit has {counted(fit.candidates, 'candidate')}{low}{grid}; it needs {FEWEST_POINTS}."
            f"{others(len(failed) - 1)}",
            within(part, fit.lowest),
        )


@check(
    "tile",
    "warning",
    advice="Use smaller tiles, or GroundElevation's `knn` or `mlp` model (SPT 2.2 and later).",
    skip=_NEEDS_PLANE,
)
def uneven_ground(tile: Tile, settings: Settings) -> Iterator[Problem]:
    """The terrain is far from the single plane that the config assumes.

    Elevation is measured from that plane, so hills are predicted as buildings. The terrain is taken as the lowest
    point of each patch of up to 30 m. The check fires when its heights above the best plane, less the highest and the
    lowest twentieth, span more than `ground_deviation` metres. An even slope is a plane.
    """
    most = settings.thresholds.ground_deviation
    if uneven := [part for part in tile.facts.parts if part.relief > most and not part.failed_fit]:
        part = max(uneven, key=lambda part: part.relief)
        yield Problem(
            f"The terrain rises and falls by {part.relief:.1f} m about its best plane; the limit is {most:g} m."
            f"{others(len(uneven) - 1)}",
            within(part, part.relief_place),
        )


@check(
    "tile",
    "warning",
    advice="Raise knn_r and graph_gap, or leave the tile out. If it has no CRS, check that it is not in feet.",
    skip=needs(lambda settings: any(_reaches(settings)), "pre_transform has no neighbour search"),
)
def sparse_tile(tile: Tile, settings: Settings) -> Iterator[Problem]:
    """The points are too far apart for `knn_r` and `graph_gap`.

    Preprocessing can stop with `torch.cat(): expected a non-empty list of Tensors`. The check takes the density round
    the median point. It fires when that puts fewer than `knn` points (times `neighbour_share`) within `knn_r`, or
    makes the spacing wider than the first `graph_gap`. With SPT's DALES settings that is below 0.08 points per square
    metre.
    """
    if sparse := sparse_parts(tile.facts, settings):
        part, message = min(sparse, key=lambda entry: entry[0].local_density)
        yield Problem(f"{message}{others(len(sparse) - 1)}", within(part))


def sparse_parts(facts: TileFacts, settings: Settings) -> list[tuple[Part, str]]:
    """The sub-tiles that are too sparse, each with a sentence that says so."""
    k, radius, gap = _reaches(settings)
    floors = [(0.0, "")]
    if k and radius:
        wanted = k * settings.thresholds.neighbour_share
        floors.append((wanted / (math.pi * radius * radius), f"{wanted:g} neighbours within knn_r={radius:g}"))
    if gap:
        floors.append((1 / gap / gap, f"a spacing within graph_gap={gap:g}"))
    floor, reason = max(floors)
    return [
        (part, f"There are {part.local_density:.2g} points per square metre; it takes {floor:.2g} to have {reason}.")
        for part in facts.parts
        if part.area and part.local_density < floor
    ]


def _reaches(settings: Settings) -> tuple[float | None, ...]:
    knn, graph = settings.step("KNN"), settings.step("RadiusHorizontalGraph")
    return positive(knn.get("k")), positive(knn.get("r_max")), positive(graph.get("gap"))
