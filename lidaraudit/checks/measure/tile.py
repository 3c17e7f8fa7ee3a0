"""Read a raw tile once, through any `TileReader`, and measure all that the checks ask about it."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lidaraudit.checks.context import MeasureSettings
from lidaraudit.checks.facts import COVER, FEWEST_POINTS, Cover, SubTile, TileFacts
from lidaraudit.checks.measure.islands import find_islands
from lidaraudit.checks.measure.points import MAX_CELLS, Cells, Points, PointStore, TooScatteredError
from lidaraudit.checks.measure.preprocessing import count_duplicates, cut_subtiles, failed_ground_fit, relief
from lidaraudit.formats.tiles import Crs, TileChunk, TileReader, count_codes
from lidaraudit.spt.dataset.files import subtile_ids

# Metres. The first is wide enough to hold several points of a sparse tile; the others are for tiles of many kilometres.
_CELL_SIZES = ((10.0, 10.0, 0.5), (30.0, 30.0, 1.0), (200.0, 200.0, 2.0))
_DENSITY_OF_DEGREES = 1e6  # a point to each square millimetre, if they were metres


class _FieldTotals:
    """Running totals of what one pass over the chunks can measure."""

    def __init__(self, settings: MeasureSettings) -> None:
        self.settings = settings
        self.position_sums = np.zeros(3)
        self.classes: Counter[int] = Counter()
        self.extremes: dict[str, list[list[tuple[int, int]]]] = defaultdict(list)
        """For each dimension, the least and greatest value by chunk and then by channel."""
        self.saturated = 0

    def add(self, chunk: TileChunk) -> None:
        self.position_sums += chunk.xyz.sum(axis=1, dtype=np.int64)
        count_codes(chunk.classes, self.classes)
        # Values are made contiguous, since numpy is slow on strided data.
        if self.settings.colour and len(chunk.rgb):
            self.extremes["rgb"].append([(each.min(), each.max()) for each in map(np.ascontiguousarray, chunk.rgb)])
        if self.settings.intensity and chunk.intensity is not None:
            values = np.ascontiguousarray(chunk.intensity)
            low, high = values.min(), values.max()
            self.extremes["intensity"].append([(low, high)])
            if float(high) > self.settings.intensity_limit:
                self.saturated += int(np.count_nonzero(values > int(self.settings.intensity_limit)))


def measure_tile(tile: TileReader, settings: MeasureSettings) -> TileFacts:
    with PointStore() as store:
        totals = _FieldTotals(settings)
        for chunk in tile.chunks():
            totals.add(chunk)
            store.add(chunk.xyz)
        points = points_of(tile, store)
        faults = tuple(tile.header_faults(points.bounds if tile.count else ()))
        facts = TileFacts(tile.count, tile.crs, tile.format_name, faults, tile.dimensions)
        if not tile.count:
            return facts
        (low, high), centre = points.bounds, points.world(totals.position_sums / tile.count)
        facts = replace(
            facts,
            classes=dict(sorted((+totals.classes).items())),
            greatest={name: np.max(values).item() for name, values in totals.extremes.items()},
            constant=frozenset(name for name, values in totals.extremes.items() if not np.ptp(values, (0, 2)).any()),
            saturated=totals.saturated,
            decoder_fault=tile.decoder_fault,
            duplicates=count_duplicates(points, settings.duplicate_share),
            cover=Cover((*low[:2], *high[:2])),
            fingerprint=(tile.count, *np.round([*low, *high, *centre], 6).tolist()),
            looks_like_degrees=tile.crs.horizontal is None and _looks_like_degrees(points),
        )
        if in_degrees(tile.crs, points):
            return replace(facts, unmeasured="the coordinates are in degrees")
        return _with_parts(facts, points, settings) if tile.count >= FEWEST_POINTS else facts


def points_of(tile: TileReader, store: PointStore) -> Points:
    """The stored positions of a tile. Heights are in the horizontal unit unless the CRS says otherwise."""
    across = (tile.crs.horizontal and tile.crs.horizontal.metres) or 1.0
    up = (tile.crs.vertical and tile.crs.vertical.metres) or across
    return Points(store.blocks, tile.scale, tile.offset, tile.scale * np.array([across, across, up]))


def in_degrees(crs: Crs, points: Points) -> bool:
    return crs.horizontal.metres is None if crs.horizontal else _looks_like_degrees(points)


def _looks_like_degrees(points: Points) -> bool:
    """Whether X and Y could be longitude and latitude, and the tile is far too narrow for its heights or its count."""
    low, high = np.array(points.bounds)
    width, depth, height = high - low
    if np.abs([low[:2], high[:2]]).max() > 360 or not 0 < max(width, depth) < 1:
        return False
    return bool(height > 20 * max(width, depth) or points.count > _DENSITY_OF_DEGREES * max(width, depth) ** 2)


def _with_parts(facts: TileFacts, points: Points, settings: MeasureSettings) -> TileFacts:
    """Add the facts of each sub-tile, and the ground that they cover."""
    origin = next(iter(points))[:, 0].astype(np.int64)
    parts, covered, unmeasured = [], np.zeros((COVER, COVER), bool), ""
    for name, part in zip(subtile_ids("", settings.tiling), cut_subtiles(points, settings.tiling), strict=True):
        measured = SubTile(name.lstrip("_"), part.count)
        if part.count >= FEWEST_POINTS:
            if settings.ground:
                # SPT converts no units, and `coordinate-units` only warns, so this is measured in the file's own units.
                fit = failed_ground_fit(replace(part, step=part.scale), settings.ground, settings.voxel, origin)
                measured = replace(measured, failed_fit=fit)
            try:
                cells = _finest_cells(part)
                measured = _with_density(measured, cells)
                if settings.ground:
                    measured = replace(measured, relief=relief(cells))
                covered |= _covered(cells, points)
                if crop := settings.crop:
                    measured = replace(measured, islands=find_islands(part, crop, settings.island_share, cells))
            except TooScatteredError:
                unmeasured = f"the points are scattered over more than {MAX_CELLS:,} grid cells"
        parts.append(measured)
    facts = replace(facts, parts=tuple(parts), unmeasured=unmeasured)
    return replace(facts, cover=Cover.of(facts.cover.footprint, covered)) if facts.cover and covered.any() else facts


def _finest_cells(points: Points) -> Cells:
    """The cells of the finest grid that stays within `MAX_CELLS`."""
    for metres in _CELL_SIZES:
        with suppress(TooScatteredError):
            return Cells.of(points, metres)
    raise TooScatteredError


def _with_density(part: SubTile, cells: Cells) -> SubTile:
    counts, area = np.sort(cells.columns().counts), float(cells.grid.metres[:2].prod())
    # A point's neighbours are the others in its column, hence one less.
    median = int(counts[np.searchsorted(np.cumsum(counts), part.points / 2)]) - 1
    return replace(part, area=area * len(counts), local_density=median / area)


def _covered(cells: Cells, whole: Points) -> np.ndarray:
    """Which cells of the whole tile's cover these cells reach into."""
    grid, columns = cells.grid, cells.columns().index
    spans = []
    for axis in (0, 1):
        start = columns[axis] * grid.size[axis] + grid.points.low[axis] - whole.low[axis]
        first, last = (
            at * COVER // (whole.high[axis] - whole.low[axis] + 1) for at in (start, start + grid.size[axis] - 1)
        )
        spans.append(((first[:, None] <= np.arange(COVER)) & (np.arange(COVER) <= last[:, None])).astype(np.float32))
    return spans[0].T @ spans[1] > 0
