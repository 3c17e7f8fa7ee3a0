"""Checks of a raw tile's header, size and units."""

import math
from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext, needs
from lidaraudit.checks.facts import FEWEST_POINTS, TileFacts
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import ScannedDataset, ScannedTile
from lidaraudit.checks.terrain import too_thin
from lidaraudit.wording import counted

_DENSITY_OF_FEET = 0.25  # 2.7 points per square metre if they are feet; few surveys in metres are so thin
_FEWEST_FOR_SPACING = 1000


@check("tile", "warning", advice="Write the header again, for example with `lasinfo -repair`.")
def header_mismatch(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The header's bounds or counts disagree with the points.

    Tools that trust the header cut and index the tile wrongly, and readers never see points beyond its count. Bounds
    may be off by one step of the scale. Counts by return are compared unless they are all zero. The other checks take
    bounds from the points alone.
    """
    if faults := "; ".join(tile.facts.header_faults):
        yield Problem(f"{faults[0].upper()}{faults[1:]}.", "header")


@check("tile", "warning", advice="Compress the tile again with a recent tool.")
def old_compression(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A LAZ tile is compressed point by point, as LASzip did before 2.0.

    laspy's usual decoder, lazrs, raises on it. A reader that asks for the `laszip` backend can read it.
    """
    if tile.facts.needs_laszip:
        yield Problem("The tile has LASzip's pointwise compression; lazrs reads only chunks.", "header")


@check("tile", "error", advice="Take the tile out of the dataset's list, or merge it into a neighbour.")
def empty_tile(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A tile has fewer than 3 points.

    Preprocessing stops with `min_samples may not be larger than number of samples`.
    """
    if tile.facts.points < FEWEST_POINTS:
        yield Problem(f"The tile has {counted(tile.facts.points, 'point')}; SPT needs at least {FEWEST_POINTS}.")


@check(
    "tile",
    "error",
    advice="Remove the far points that stretch the tile, or cut it with `lidaraudit retile` and turn tiling off.",
    skip=needs(lambda context: context.probe.tiling.xy or context.probe.tiling.pc, "the config has no tiling"),
)
def empty_subtile(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A cell of the configured `xy_tiling` or `pc_tiling` has fewer than 3 points.

    Preprocessing stops with `cannot reshape tensor of 0 elements`. `xy_tiling` cuts the bounding box into an even
    grid, so one far point or an L-shaped tile leaves cells empty. As in SPT, a point exactly at the largest X or Y is
    in no cell. A tile may be cut into at most 10,000 pieces.
    """
    parts, tiling = tile.facts.parts, context.probe.tiling
    if empty := [index for index, part in enumerate(parts) if part.points < FEWEST_POINTS]:
        place = parts[empty[0]].name
        if tiling.xy and tile.facts.cover:
            (x0, y0, x1, y1), (nx, ny) = tile.facts.cover.footprint, tiling.xy
            x, y = divmod(empty[0], ny)
            place += f" at {x0 + (x1 - x0) * (x + 0.5) / nx:.2f}, {y0 + (y1 - y0) * (y + 0.5) / ny:.2f}"
        shown = ", ".join(f"{parts[index].name} has {parts[index].points}" for index in empty[:3])
        yield Problem(
            f"{tiling} leaves {len(empty):,} of {len(parts):,} sub-tiles with fewer than the {FEWEST_POINTS} points "
            f"that SPT needs: {shown}{', ...' if len(empty) > 3 else '.'}",
            place,
        )


@check("tile", "warning", together=True, advice="`lidaraudit retile` cuts up large tiles and rejects small ones.")
def tile_size(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """Tiles or sub-tiles have fewer points than `min_points`, or more than `max_points`.

    Small tiles give levels of one node, and large ones run out of GPU memory. The default range got one dataset of
    2.5 billion points through 800 epochs. It is a rule of thumb, so there is one finding for the whole dataset, filed
    under the tile that is farthest out.
    """
    least, most = context.thresholds.min_points, context.thresholds.max_points
    sizes = [(p.points, p.name, tile) for tile in scanned.tiles for p in tile.facts.parts if p.points >= FEWEST_POINTS]
    small, large = [size for size in sizes if size[0] < least], [size for size in sizes if size[0] > most]
    if small or large:
        points, name, tile = max(small + large, key=lambda size: max(least / size[0], size[0] / max(most, 1)))
        yield Problem(
            f"Of {counted(len(sizes), 'sub-tile' if name else 'tile')} in the dataset, {len(small):,} "
            f"{'has' if len(small) == 1 else 'have'} fewer than {least:,} points and {len(large):,} more than "
            f"{most:,}. This one is the farthest out, with {points:,}.",
            name,
            path=tile.path,
        )


@check("tile", "error", advice="Reproject the tile to a CRS in metres, heights included.")
def coordinate_units(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The coordinates are not in metres.

    SPT takes them as they are, so every radius in the config is wrong. A CRS in degrees is an error, and one in feet,
    for positions or for heights, is a warning. So is a tile with no CRS whose spacing suggests either: less than one
    unit across and yet tall or very dense, or with points more than 2 units apart.

    Apart from `ground-fit`, the other checks measure a tile in feet as if it had been converted. They cannot measure
    one in degrees.
    """
    facts, crs = tile.facts, tile.facts.crs
    named = f"The CRS ({crs.name})" if crs.name else "The CRS"
    if crs.horizontal and crs.horizontal.metres is None:
        yield Problem(f"{named} is in degrees; SPT needs metres.", "CRS")
    elif crs.horizontal and crs.horizontal.metres != 1:
        yield Problem(f"{named} has the unit {crs.horizontal.name}; SPT needs metres.", "CRS", severity="warning")
    elif crs.vertical and crs.vertical.metres != 1:
        yield Problem(f"{named} has heights in {crs.vertical.name}; SPT needs metres.", "CRS", severity="warning")
    elif not crs.horizontal and (guess := _guess(facts, context)):
        advice = "Check the units, and reproject the tile or record its CRS."
        yield Problem(f"There is no CRS, and {guess}; SPT needs metres.", advice=advice, severity="warning")


def _guess(facts: TileFacts, context: CheckContext) -> str:
    if facts.looks_like_degrees:
        return "the whole tile is less than one unit across, which suggests degrees"
    densest = max(facts.parts, key=lambda part: part.local_density, default=None)
    # A tile that is too thin gets `sparse-tile`, which has the same evidence and mentions feet itself.
    if not densest or facts.points < _FEWEST_FOR_SPACING or too_thin(densest, context):
        return ""
    if 0 < densest.local_density < _DENSITY_OF_FEET:
        return f"the points are {1 / math.sqrt(densest.local_density):.1f} units apart, which suggests feet"
    return ""
