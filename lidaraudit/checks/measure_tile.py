"""Decode a tile once and measure all that the checks ask about."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidaraudit.checks.context import MeasureSettings
from lidaraudit.checks.facts import COVER, FEWEST_POINTS, Cover, SubTile, TileFacts
from lidaraudit.checks.geometry.cells import MAX_CELLS, Cells, TooScatteredError
from lidaraudit.checks.geometry.duplicates import count_duplicates
from lidaraudit.checks.geometry.ground import failed_ground_fit, relief
from lidaraudit.checks.geometry.islands import find_islands
from lidaraudit.checks.geometry.points import BLOCK, Points, PointStore
from lidaraudit.checks.geometry.tiling import cut
from lidaraudit.formats.crs import Crs
from lidaraudit.formats.las import LasReader, open_tile
from lidaraudit.spt.dataset.files import subtile_ids

# Metres. The first is wide enough to hold several points of a sparse tile; the others are for tiles of many kilometres.
_SURVEY_CELLS = ((10.0, 10.0, 0.5), (30.0, 30.0, 1.0), (200.0, 200.0, 2.0))
_CHANNELS = {"intensity": ("intensity",), "rgb": ("red", "green", "blue")}
_DENSITY_OF_DEGREES = 1e6  # a point to each square millimetre, if they were metres


def measure_tile(path: Path, probe: MeasureSettings) -> TileFacts:
    with open_tile(path) as tile, PointStore() as store:
        tally = _FieldTotals(tile, probe)
        for chunk in tile.chunks():
            for start in range(0, len(chunk), BLOCK):
                store.add(tally.add(chunk[start : start + BLOCK]))
        header, points = tile.header, points_of(tile, store)
        faults = tuple(_header_faults(tile, points, tally.returns))
        facts = TileFacts(tile.count, tile.crs, header.point_format.id, faults, tally.dimensions)
        if not tile.count:
            return facts
        low, high = points.world(points.low), points.world(points.high)
        facts = replace(
            facts,
            classes=dict(sorted((+tally.classes).items())),
            ranges=tally.ranges(),
            constant=tally.constant(),
            saturated=tally.saturated,
            needs_laszip=tile.needs_laszip,
            duplicates=count_duplicates(points, probe.duplicate_share),
            cover=Cover((*low[:2], *high[:2])),
            content=(tile.count, *np.round([*low, *high, *points.world(tally.sums / tile.count)], 6).tolist()),
            looks_like_degrees=tile.crs.horizontal is None and _looks_like_degrees(points),
        )
        if in_degrees(tile.crs, points):
            return replace(facts, unmeasured="the coordinates are in degrees")
        return _with_parts(facts, points, probe) if tile.count >= FEWEST_POINTS else facts


def points_of(tile: LasReader, store: PointStore) -> Points:
    return Points(store.blocks, tile.header.scales, tile.header.offsets, tile.header.scales * _metres(tile.crs))


def in_degrees(crs: Crs, points: Points) -> bool:
    return crs.horizontal.metres is None if crs.horizontal else _looks_like_degrees(points)


class _FieldTotals:
    """Running totals of the fields that need no second look."""

    def __init__(self, tile: LasReader, probe: MeasureSettings) -> None:
        names = tile.header.point_format.dtype().names
        self.dimensions = frozenset(name for name, channels in _CHANNELS.items() if channels[0] in names)
        wanted = {"intensity": probe.intensity, "rgb": probe.colour}
        self.decoded = {name: _CHANNELS[name] for name in self.dimensions if wanted[name]}
        self.extended = tile.header.point_format.id >= 6
        self.intensity_limit = probe.intensity_limit
        self.classes: Counter[int] = Counter()
        self.returns: Counter[int] = Counter()
        self.extremes: dict[str, tuple[int, int]] = {}
        self.saturated = 0
        self.sums = np.zeros(3)

    def add(self, records: np.ndarray) -> np.ndarray:
        """Count the records in, and give their positions. Fields are copied out: numpy is slow on strided data."""
        xyz = np.stack([records["X"], records["Y"], records["Z"]])
        self.sums += xyz.sum(axis=1, dtype=np.int64)
        classes = records["classification"].copy() if self.extended else records["raw_classification"].copy() & 31
        _count(classes, self.classes)
        _count(records["bit_fields"].copy() & (15 if self.extended else 7), self.returns)
        for channels in self.decoded.values():
            for channel in channels:
                values = records[channel].copy()
                low, high = int(values.min()), int(values.max())
                before = self.extremes.get(channel, (low, high))
                self.extremes[channel] = min(low, before[0]), max(high, before[1])
                if channel == "intensity" and high > self.intensity_limit:
                    self.saturated += int(np.count_nonzero(values > int(self.intensity_limit)))
        return xyz

    def ranges(self) -> dict[str, tuple[int, int]]:
        spans = {name: [v for c in channels for v in self.extremes[c]] for name, channels in self.decoded.items()}
        return {name: (min(values), max(values)) for name, values in spans.items()}

    def constant(self) -> frozenset[str]:
        flat = {channel for channel, (low, high) in self.extremes.items() if low == high}
        return frozenset(name for name, channels in self.decoded.items() if flat.issuperset(channels))


def _count(codes: np.ndarray, totals: Counter[int]) -> None:
    """Comparing with the few codes seen so far is several times faster than `bincount`."""
    counts = {code: int(np.count_nonzero(codes == code)) for code in totals} if len(totals) <= 32 else {}
    if sum(counts.values()) != len(codes):
        counts = {code: count for code, count in enumerate(np.bincount(codes).tolist()) if count}
    totals.update(counts)


def _metres(crs: Crs) -> np.ndarray:
    """Metres per unit along each axis. Heights are in the horizontal unit unless the CRS says otherwise."""
    across = (crs.horizontal and crs.horizontal.metres) or 1.0
    return np.array([across, across, (crs.vertical and crs.vertical.metres) or across])


def _header_faults(tile: LasReader, points: Points, returns: Counter[int]) -> Iterator[str]:
    header = tile.header
    if tile.least_held > tile.count:
        yield f"the header counts {tile.count:,} points, but the file holds at least {tile.least_held:,}"
    elif tile.legacy_count not in (0, tile.count):
        yield f"the header's legacy count is {tile.legacy_count:,}, but there are {tile.count:,} points"
    if not tile.count:
        return
    low, high = points.world(points.low), points.world(points.high)
    for axis, name in enumerate("XYZ"):
        stated = header.mins[axis], header.maxs[axis]
        # Writers often take the bounds before they round the points.
        if not np.allclose(stated, (low[axis], high[axis]), rtol=1e-12, atol=1.001 * header.scales[axis]):
            seen = f"{low[axis]:.12g} to {high[axis]:.12g}"
            yield f"the header has {name} from {stated[0]:.12g} to {stated[1]:.12g}, but the points run from {seen}"
            break
    stated_returns = header.number_of_points_by_return[: 15 if header.version.minor >= 4 else 5].tolist()
    for number, count in enumerate(stated_returns, 1):
        if count != returns[number] and any(stated_returns):
            yield f"the header counts {count:,} points of return {number}, but there are {returns[number]:,}"
            break


def _looks_like_degrees(points: Points) -> bool:
    """On the globe, and far too narrow for its heights or its points."""
    low, high = np.array(points.world(points.low)), np.array(points.world(points.high))
    width, depth, height = high - low
    if np.abs([low[:2], high[:2]]).max() > 360 or not 0 < max(width, depth) < 1:
        return False
    return bool(height > 20 * max(width, depth) or points.count > _DENSITY_OF_DEGREES * max(width, depth) ** 2)


def _with_parts(facts: TileFacts, points: Points, probe: MeasureSettings) -> TileFacts:
    origin = next(iter(points))[:, 0].astype(np.int64)
    parts, covered, unmeasured = [], np.zeros((COVER, COVER), bool), ""
    for name, part in zip(subtile_ids("", probe.tiling), cut(points, probe.tiling), strict=True):
        measured = SubTile(name.lstrip("_"), part.count)
        if part.count >= FEWEST_POINTS:
            if probe.ground:
                # SPT converts no units, and `coordinate-units` only warns, so this crash is sought in the file's own.
                fit = failed_ground_fit(replace(part, step=part.scale), probe.ground, probe.voxel, origin)
                measured = replace(measured, failed_fit=fit)
            try:
                cells = _survey(part)
                measured = _with_shape(measured, cells, probe)
                covered |= _covered(cells, points)
                if crop := probe.crop:
                    islands = find_islands(
                        part, crop.radius, flat=crop.flat, largest_share=probe.island_share, fine=cells
                    )
                    measured = replace(measured, islands=islands)
            except TooScatteredError:
                unmeasured = f"the points are scattered over more than {MAX_CELLS:,} grid cells"
        parts.append(measured)
    facts = replace(facts, parts=tuple(parts), unmeasured=unmeasured)
    return replace(facts, cover=Cover.of(facts.cover.footprint, covered)) if facts.cover and covered.any() else facts


def _survey(points: Points) -> Cells:
    for metres in _SURVEY_CELLS:
        with suppress(TooScatteredError):
            return Cells.of(points, metres)
    raise TooScatteredError


def _with_shape(part: SubTile, cells: Cells, probe: MeasureSettings) -> SubTile:
    counts = np.sort(cells.stacked(cells.grid.shape[2]).counts)
    area = float(cells.grid.metres[:2].prod())
    # A point's neighbours are the others in its column, hence one less.
    median = int(counts[np.searchsorted(np.cumsum(counts), part.points / 2)]) - 1
    part = replace(part, area=area * len(counts), local_density=median / area)
    if not probe.ground:
        return part
    metres, spot = relief(cells)
    return replace(part, relief=metres, relief_place=cells.grid.points.world(spot))


def _covered(cells: Cells, whole: Points) -> np.ndarray:
    """Which cells of the whole tile's cover these cells reach into."""
    grid, columns = cells.grid, cells.stacked(cells.grid.shape[2]).index
    spans = []
    for axis in (0, 1):
        start = columns[axis] * grid.size[axis] + grid.points.low[axis] - whole.low[axis]
        first, last = (
            at * COVER // (whole.high[axis] - whole.low[axis] + 1) for at in (start, start + grid.size[axis] - 1)
        )
        spans.append(((first[:, None] <= np.arange(COVER)) & (np.arange(COVER) <= last[:, None])).astype(np.float32))
    return spans[0].T @ spans[1] > 0
