"""Read a raw tile once, through any `TileReader`, and measure all that the checks ask about it."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from lidaraudit.checks.context import MeasureSettings
from lidaraudit.checks.facts import COVER, FEWEST_POINTS, Cover, SubTile, TileFacts
from lidaraudit.checks.measure.islands import find_islands
from lidaraudit.checks.measure.points import MAX_CELLS, Cells, Points, PointStore, TooScatteredError
from lidaraudit.checks.measure.preprocessing import count_duplicates, cut_subtiles, failed_ground_fit, relief
from lidaraudit.checks.measure.rounding import coarsest_rounding
from lidaraudit.checks.measure.structure import measure_structure
from lidaraudit.formats.tiles import Crs, RescaledError, TileChunk, TileReader, count_codes
from lidaraudit.spt.dataset.files import subtile_ids

# Metres. The first is wide enough to hold several points of a sparse tile; the others are for tiles of many kilometres.
_CELL_SIZES = ((10.0, 10.0, 0.5), (30.0, 30.0, 1.0), (200.0, 200.0, 2.0))
_DENSITY_OF_DEGREES = 1e6  # a point to each square millimetre, if they were metres
_SAMPLED_FROM_BLOCK = 100  # points, to look for rounding


class _FieldTotals:
    """Running totals of what one pass over the chunks can measure."""

    def __init__(self, settings: MeasureSettings) -> None:
        self.settings = settings
        self.position_sums = np.zeros(3, np.int64)
        self.classes: Counter[int] = Counter()
        self.extremes: dict[str, list[list[tuple[float, float]]]] = defaultdict(list)
        """For each dimension, the least and greatest value by chunk and then by channel."""
        self.saturated = 0
        self.non_finite: Counter[str] = Counter()

    def add(self, chunk: TileChunk) -> None:
        self.position_sums += chunk.xyz.sum(axis=1, dtype=np.int64)
        if chunk.classes is not None:
            count_codes(self._finite("labels", chunk.classes)[0], self.classes)
        if self.settings.colour and len(chunk.rgb):
            self._add_extremes("rgb", self._finite("rgb", *chunk.rgb))
        if self.settings.intensity and chunk.intensity is not None:
            (values,), limit = self._finite("intensity", chunk.intensity), self.settings.intensity_limit
            if self._add_extremes("intensity", [values]) > limit:
                self.saturated += int(np.count_nonzero(values > values.dtype.type(limit)))

    def _finite(self, dimension: str, *channels: np.ndarray) -> list[np.ndarray]:
        """The channels without the points that have NaN or infinity, which are counted."""
        arrays = [np.ascontiguousarray(each) for each in channels]  # numpy is slow on strided data
        masks = [np.isfinite(each) for each in arrays if each.dtype.kind == "f"]
        if all(mask.all() for mask in masks):
            return arrays
        finite = np.all(masks, axis=0)
        self.non_finite[dimension] += int(np.count_nonzero(~finite))
        return [each[finite] for each in arrays]

    def _add_extremes(self, dimension: str, channels: list[np.ndarray]) -> float:
        """Gives the greatest value."""
        if not len(channels[0]):
            return -np.inf
        self.extremes[dimension].append([(each.min().item(), each.max().item()) for each in channels])
        return max(high for _, high in self.extremes[dimension][-1])


def measure_tile(tile: TileReader, settings: MeasureSettings) -> TileFacts:
    with suppress(RescaledError):
        return _measure(tile, settings)
    return _measure(tile, settings)


def _measure(tile: TileReader, settings: MeasureSettings) -> TileFacts:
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
        low, high = points.bounds
        facts = replace(
            facts,
            classes=dict(sorted((+totals.classes).items())),
            greatest={name: round(np.max(values).item(), 3) for name, values in totals.extremes.items()},
            constant=frozenset(name for name, values in totals.extremes.items() if not np.ptp(values, (0, 2)).any()),
            saturated=totals.saturated,
            non_finite=dict(totals.non_finite),
            decoder_fault=tile.decoder_fault,
            duplicates=count_duplicates(points, settings.duplicate_share),
            cover=Cover((*low[:2], *high[:2])),
            fingerprint=_fingerprint(points, totals.position_sums),
            looks_like_degrees=tile.crs.horizontal is None and _looks_like_degrees(points),
        )
        if in_degrees(tile.crs, points):
            return replace(facts, unmeasured="the coordinates are in degrees")
        if tile.float_type:
            facts = replace(facts, rounding=_rounding(points, tile.float_type, settings.voxel))
        return _with_parts(facts, points, settings) if tile.count >= FEWEST_POINTS else facts


def points_of(tile: TileReader, store: PointStore) -> Points:
    """The stored positions of a tile. Heights are in the horizontal unit unless the CRS says otherwise."""
    across = (tile.crs.horizontal and tile.crs.horizontal.metres) or 1.0
    up = (tile.crs.vertical and tile.crs.vertical.metres) or across
    return Points(store.blocks, tile.scale, tile.offset, tile.scale * np.array([across, across, up]))


def in_degrees(crs: Crs, points: Points) -> bool:
    return crs.horizontal.metres is None if crs.horizontal else _looks_like_degrees(points)


def _fingerprint(points: Points, sums: np.ndarray) -> tuple[float, ...]:
    """The count, the bounds and the centre. Exact fractions round alike whatever the scale and the offset."""
    places = (points.low.tolist(), points.high.tolist(), [Fraction(each, points.count) for each in sums.tolist()])
    axes = [(Fraction(str(scale)), Fraction(str(at))) for scale, at in zip(points.scale, points.offset, strict=True)]
    world = (value * scale + at for place in places for value, (scale, at) in zip(place, axes, strict=True))
    return points.count, *(float(round(value, 6)) for value in world)


def _rounding(points: Points, float_type: str, voxel: float) -> tuple[str, float] | None:
    """It goes by a sample of the points, as the file keeps them."""
    sample = np.hstack([xyz[:, :: xyz.shape[1] // _SAMPLED_FROM_BLOCK + 1].copy() for xyz in points])
    world = (sample.T * points.scale + points.offset).astype(float_type)
    return coarsest_rounding(world, np.abs(world).max(axis=0), np.zeros(3), voxel)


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
                if settings.structure:
                    measured = replace(measured, structure=measure_structure(cells, settings.voxel))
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
