"""Checks of a raw tile's file, header, size, units and shape.

The checks of its shape look at every sub-tile on its own, as SPT does.
"""

import math
from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext, Scanned, ScannedDataset, ScannedTile
from lidaraudit.checks.facts import FEWEST_POINTS, Facts, Islands, ReaderError, SubTile, TileFacts
from lidaraudit.checks.registry import Check, Problem, unless
from lidaraudit.errors import UnreadableError
from lidaraudit.formats.tiles import is_ply
from lidaraudit.results.replay import Point
from lidaraudit.spt.transforms.sampling import CropShape
from lidaraudit.wording import counted, place_of

_DENSITY_OF_FEET = 0.25  # 2.7 points per square metre if they are feet; few tiles in metres are so thin
_FEWEST_FOR_SPACING = 1000

UNLESS_CROP = unless(lambda context: context.measuring.crop, "the training chain has no radius crop")
_UNLESS_PLANE = unless(lambda context: context.measuring.ground, "the config fits no RANSAC ground plane")


@Check(
    "file",
    "error",
    essential=True,
    advice="Unless memory or permission is the cause, copy or export the tile again, or delete the cloud for SPT to "
    "remake.",
)
def unreadable_file(file: Scanned[Facts], context: CheckContext) -> Iterator[Problem]:
    """A file cannot be read to its end.

    A tile is not LAS, LAZ or PLY, holds fewer points than its header claims, fails to decode, or has NaN or infinite
    coordinates. A cloud is not HDF5, is cut short or half written, or is in no known layout. So is a file that hangs or
    kills its reader, or that changes while it is read. SPT would crash hours into preprocessing, or go on without the
    missing points.

    Every field of every point is decoded, as laspy and plyfile do in SPT's readers.

    Sizes that a file claims are compared with the bytes that it has before anything is allocated. A tile may have up to
    2,147,483,647 points, 100,000 VLRs and 256 MiB of them. A cloud may have up to 16 levels, and any file up to 4,096
    classes. A reader is stopped after 60 s, and one more second for each megabyte of the file.
    """
    if isinstance(file.facts, UnreadableError) and not isinstance(file.facts, ReaderError):
        yield Problem(f"The file cannot be read: {file.facts}.")


@Check(
    "file",
    "warning",
    advice="In the dataset's reader, subtract pos_offset in float64 before casting, and preprocess again.",
    skip=unless(lambda context: context.measuring.voxel, "the config has no voxel size"),
)
def coarse_positions(file: Scanned[Facts], context: CheckContext) -> Iterator[Problem]:
    """Positions were rounded to `float32` more coarsely than the voxel size.

    At a northing of 5,000,000, `float32` has steps of half a metre, so points collapse into rows. In clouds, in PLY
    tiles and, with `--spt`, in what your reader gives, the check finds positions that are stored so large, and those
    that were rounded before the offset was taken away or the type was widened. Without a config, the voxel size is
    0.1 m.
    """
    if isinstance(facts := file.facts, UnreadableError) or not facts.rounding:
        return
    axis, step = facts.rounding
    message = f"Positions along {axis} come in steps of {step:g} m; voxels are {context.measuring.voxel:g} m."
    if isinstance(facts, TileFacts) and facts.reader:
        yield Problem(
            f"{message} That is how your reader gives them, as a cast to float32 before the offset does.", "pos"
        )
    elif isinstance(facts, TileFacts):
        yield Problem(message, advice="Export the tile again from its source, as doubles or less an offset.")
    else:
        yield Problem(message, place_of([min(facts.nodes)], ["pos"]))


@Check("tile", "warning", advice="Write the header again, for example with `lasinfo -repair`.")
def header_mismatch(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The header's bounds or counts disagree with the points.

    Tools that trust the header cut and index the tile wrongly, and readers never see points beyond its count. Bounds
    may be off by one step of the scale. Counts by return are compared unless they are all zero. The other checks take
    bounds from the points alone.
    """
    if faults := "; ".join(tile.facts.header_faults):
        advice = "Correct the count in the header, or export the tile again." if is_ply(tile.path) else ""
        yield Problem(f"{faults[0].upper()}{faults[1:]}.", "header", advice)


@Check("tile", "warning", advice="Compress the tile again with a recent tool.")
def old_compression(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A LAZ tile is compressed point by point, as LASzip did before 2.0.

    laspy's usual decoder, lazrs, raises on it. A reader that asks for the `laszip` backend can read it.
    """
    if tile.facts.decoder_fault and not is_ply(tile.path):
        yield Problem(tile.facts.decoder_fault, "header")


@Check("tile", "error", advice="Take the tile out of the dataset's list, or merge it into a neighbour.")
def empty_tile(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A tile has fewer than 3 points.

    Preprocessing stops with `min_samples may not be larger than number of samples`.
    """
    if (kept := context.kept_points(tile.facts)) < FEWEST_POINTS:
        which = " that your reader keeps" if kept < tile.facts.points else ""
        yield Problem(f"The tile has {counted(kept, 'point')}{which}; SPT needs at least {FEWEST_POINTS}.")


@Check(
    "tile",
    "error",
    advice="Remove the far points that stretch the tile, or cut it with `lidaraudit retile` and turn tiling off.",
    skip=unless(lambda context: context.measuring.tiling.xy or context.measuring.tiling.pc, "the config has no tiling"),
)
def empty_subtile(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A cell of the configured `xy_tiling` or `pc_tiling` has fewer than 3 points.

    Preprocessing stops with `cannot reshape tensor of 0 elements`. `xy_tiling` cuts the bounding box into an even
    grid, so one far point or an L-shaped tile leaves cells empty. As in SPT, a point exactly at the largest X or Y is
    in no cell. A tile may be cut into at most 10,000 pieces.
    """
    parts, tiling = tile.facts.parts, context.measuring.tiling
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


@Check("tile", "warning", together=True, advice="`lidaraudit retile` cuts up large tiles and rejects small ones.")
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


@Check("tile", "error", advice="Reproject the tile to a CRS in metres, heights included.")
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
    elif not crs.horizontal and (guess := _guess_units(facts)):
        advice = "Check the units, and reproject the tile or record its CRS."
        yield Problem(f"There is no CRS, and {guess}; SPT needs metres.", advice=advice, severity="warning")


@Check(
    "tile",
    "warning",
    advice="Delete these points if they are noise. `lidaraudit risk` gives the chance of a crash after preprocessing.",
    skip=UNLESS_CROP,
)
def isolated_island(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A small group of points lies farther than the crop radius from the rest.

    These are birds, returns from a lake, or far strays. A crop that is centred on one holds a node or two and no edge,
    which is the crash that comes after a hundred epochs. A group is small when it has at most `island_share` of the
    points. Distances are in 3D, or in XY for SPT 3's `cylindrical` crops, which take in the ground below a bird.
    Without a config, the radius is 50 m.
    """
    found = [part.islands for part in tile.facts.parts if part.islands]
    if found and context.measuring.crop:
        yield island_problem(found, context.measuring.crop, "point")


@Check(
    "tile",
    "error",
    advice="Delete the noise below the ground, or merge a tile that is too small into a neighbour.",
    skip=_UNLESS_PLANE,
)
def ground_fit(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The RANSAC `GroundElevation` would have fewer than 3 ground candidates.

    It raises `ValueError` on CPU and fits a wrong plane without a word on CUDA. One deep noise point is enough.
    Candidates are the voxels within `threshold` (up to SPT 2.0) or `z_threshold` of the lowest, and only one for each
    cell of `xy_grid` where that is set. Grids start at the tile's first point, as with SPT's own readers. Coordinates
    in feet are taken as they are, as SPT takes them. In SPT 3, `scale <= 0` skips the fit; SPT 2 makes it anyway. A
    config that fits both generations is taken as SPT 3's.
    """
    failed, ground = [(p, p.failed_fit) for p in tile.facts.parts if p.failed_fit], context.measuring.ground
    if failed and ground:
        part, fit = failed[0]
        low = f" within {ground.threshold:g} m of the lowest point" if math.isfinite(ground.threshold) else ""
        grid = f", at one for each {ground.grid:g} m cell" if ground.grid else ""
        yield Problem(
            f"The ground fit has {counted(fit.candidates, 'candidate')}{low}{grid}; it needs {FEWEST_POINTS}."
            f" SPT stops with ValueError: `min_samples` may not be larger than number of samples."
            f"{_others(len(failed) - 1)}",
            _place_in(part, fit.lowest),
        )


@Check(
    "tile",
    "warning",
    advice="Use smaller tiles, or GroundElevation's `knn` or `mlp` model (SPT 2.2 and later).",
    skip=_UNLESS_PLANE,
)
def uneven_ground(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The terrain is far from the single plane that the config assumes.

    Elevation is measured from that plane, so hills are predicted as buildings. The terrain is taken as the lowest
    point of each patch of 20 to 30 m, which is wider than most roofs. The check fires when its heights above the best
    plane, less the highest and the lowest twentieth, span more than `ground_deviation` metres. An even slope is a
    plane.
    """
    most = context.thresholds.ground_deviation
    if uneven := [(p, *p.relief) for p in tile.facts.parts if p.relief and p.relief[0] > most and not p.failed_fit]:
        part, metres, point = max(uneven, key=lambda entry: entry[1])
        yield Problem(
            f"The terrain rises and falls by {metres:.1f} m about its best plane; the limit is {most:g} m."
            f"{_others(len(uneven) - 1)}",
            _place_in(part, point),
        )


def island_problem(found: list[Islands], crop: CropShape, noun: str) -> Problem:
    groups, size = sum(islands.groups for islands in found), sum(islands.size for islands in found)
    largest = sorted((island for islands in found for island in islands.largest), key=lambda island: -island.size)
    places = "; ".join(f"{island.size:,} {_at(island.place)}" for island in largest[:3])
    return Problem(
        f"{counted(size, noun)} in {counted(groups, 'group')} {'lies' if size == 1 else 'lie'} farther from the rest "
        f"than the crop radius of {crop.radius:g} m: {places}{'; ...' if groups > 3 else '.'}",
        _at(largest[0].place) if largest else "",
    )


def _guess_units(facts: TileFacts) -> str:
    if facts.looks_like_degrees:
        return "the whole tile is less than one unit across, which suggests degrees"
    densest = max(facts.parts, key=lambda part: part.local_density, default=None)
    if not densest or facts.points < _FEWEST_FOR_SPACING:
        return ""
    if 0 < densest.local_density < _DENSITY_OF_FEET:
        return f"the points are {1 / math.sqrt(densest.local_density):.1f} units apart, which suggests feet"
    return ""


def _at(point: Point) -> str:
    return "at {:.2f}, {:.2f}, {:.2f}".format(*point)


def _place_in(part: SubTile, point: Point | None = None) -> str:
    """A place in a tile: the sub-tile, where there is one, and the coordinates."""
    return " ".join(filter(None, (part.name, point and _at(point))))


def _others(count: int) -> str:
    """A sentence about the other sub-tiles that have the same fault."""
    return f" The same holds for {counted(count, 'more sub-tile')}." if count else ""
