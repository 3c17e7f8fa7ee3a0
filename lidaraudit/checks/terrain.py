"""Checks of how a raw tile's points lie. Each looks at every sub-tile on its own, as SPT does."""

import math
from collections.abc import Iterator
from typing import Any

from lidaraudit.checks.context import CheckContext, needs, positive
from lidaraudit.checks.facts import FEWEST_POINTS, SubTile
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import ScannedTile
from lidaraudit.checks.wording import island_problem, others, within
from lidaraudit.wording import counted

_POINTS_PER_PAIR, _CUTOFFS_PER_TILE = 3.3, 10  # both fitted to runs of SPT

NEEDS_CROP = needs(lambda context: context.probe.crop, "the training chain has no radius crop")
_NEEDS_PLANE = needs(lambda context: context.probe.ground, "the config fits no RANSAC ground plane")


@check(
    "tile",
    "warning",
    advice="Delete these points if they are noise. `lidaraudit risk` gives the chance of a crash after preprocessing.",
    skip=NEEDS_CROP,
)
def isolated_island(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A small group of points lies farther than the crop radius from the rest.

    These are birds, returns from a lake, or far strays. A crop that is centred on one holds a node or two and no edge,
    which is the crash that comes after a hundred epochs. A group is small when it has at most `island_share` of the
    points. Distances are in 3D, or in XY for SPT 3's `cylindrical` crops, which take in the ground below a bird.
    Without a config, the radius is 50 m.
    """
    found = [part.islands for part in tile.facts.parts if part.islands]
    if found and context.probe.crop:
        yield island_problem(found, context.probe.crop, "point")


@check(
    "tile",
    "error",
    advice="Delete the noise below the ground, or merge a tile that is too small into a neighbour.",
    skip=_NEEDS_PLANE,
)
def ground_fit(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The RANSAC `GroundElevation` would have fewer than 3 ground candidates.

    It raises `ValueError` on CPU and fits a wrong plane without a word on CUDA. One deep noise point is enough.
    Candidates are the voxels within `threshold` (up to SPT 2.0) or `z_threshold` of the lowest, and only one for each
    cell of `xy_grid` where that is set. Grids start at the tile's first point, as with SPT's own readers. Coordinates
    in feet are taken as they are, as SPT takes them. In SPT 3, `scale <= 0` skips the fit; SPT 2 makes it anyway. A
    config that fits both generations is taken as SPT 3's.
    """
    failed, ground = [(p, p.failed_fit) for p in tile.facts.parts if p.failed_fit], context.probe.ground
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
def uneven_ground(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The terrain is far from the single plane that the config assumes.

    Elevation is measured from that plane, so hills are predicted as buildings. The terrain is taken as the lowest
    point of each patch of 20 to 30 m, which is wider than most roofs. The check fires when its heights above the best
    plane, less the highest and the lowest twentieth, span more than `ground_deviation` metres. An even slope is a
    plane.
    """
    most = context.thresholds.ground_deviation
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
    advice="Merge it into a neighbour, or raise knn_r and graph_gap. If it has no CRS, check that it is not in feet.",
    skip=needs(
        lambda context: context.step("KNN") or context.step("RadiusHorizontalGraph"),
        "pre_transform has no neighbour search",
    ),
)
def sparse_tile(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The points are too far apart for `knn_r` and `graph_gap`, or too few at that spacing.

    Preprocessing stops with `torch.cat(): expected a non-empty list of Tensors` when no two superpoints of a level
    are close enough for an edge. The check takes the density round the median point, and fires when:

    - fewer than `knn` points lie within `knn_r`, or the spacing is wider than the first `graph_gap`;
    - there are fewer than ten times `pcp_cutoff` points, so that a level has one node or very few;
    - more than `sparse_share` of tiles of that size and density fail. With SPT's DALES settings, half fail at 2,600
      points and 1 point per square metre, or 28,000 points and 0.3. This is an estimate, fitted to runs of SPT on
      cuts of two aerial tiles with those settings.
    """
    found = [(p, why) for p in tile.facts.parts if p.area and (why := too_thin(p, context) or _too_few(p, context))]
    if found:
        part, message = min(found, key=lambda entry: entry[0].local_density)
        yield Problem(f"{message}{others(len(found) - 1)}", within(part))


def too_thin(part: SubTile, context: CheckContext) -> str:
    """A sentence, when the spacing is too wide whatever the size of the tile."""
    knn, floors = context.step("KNN"), [(0.0, "")]
    if (k := positive(knn.get("k"))) and (radius := positive(knn.get("r_max"))):
        floors.append((k / math.pi / radius / radius, f"{k:g} neighbours within knn_r={radius:g}"))
    if gap := positive(context.step("RadiusHorizontalGraph").get("gap")):
        floors.append((1 / gap / gap, f"a spacing within graph_gap={gap:g}"))
    floor, reason = max(floors)
    if part.local_density >= floor:
        return ""
    return f"There are {part.local_density:.2g} points per square metre; it takes {floor:.2g} to have {reason}."


def _too_few(part: SubTile, context: CheckContext) -> str:
    cutoffs = _per_level(context.step("CutPursuitPartition").get("cutoff"))
    gaps, share = _per_level(context.step("RadiusHorizontalGraph").get("gap")), context.thresholds.sparse_share
    if not cutoffs or not gaps or not part.local_density or part.failed_fit:
        return ""
    # SPT compares the squared distance between two superpoints with a plain one, so only a few close pairs qualify.
    # Their number is about Poisson, with a mean of 1 at this many points.
    cutoff, reach = cutoffs[-1], gaps[-1] * part.local_density
    one_pair = _POINTS_PER_PAIR * cutoff * (cutoff / reach) * (cutoff / reach)
    needed = max(_CUTOFFS_PER_TILE * cutoff, -math.log(max(share, 1e-9)) * one_pair)
    if part.points >= needed:
        return ""
    return (
        f"There are {part.points:,} points at {part.local_density:.2g} per square metre; it takes about {needed:,.0f} "
        f"for the top level to have an edge with pcp_cutoff={cutoff:g} and graph_gap={gaps[-1]:g}."
    )


def _per_level(value: Any) -> list[float]:
    return [number for each in (value if isinstance(value, list | tuple) else [value]) if (number := positive(each))]
