"""Measure all that the checks ask about a cloud."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from lidaraudit.checks.context import MeasureSettings
from lidaraudit.checks.facts import COVER, CloudFacts, Cover
from lidaraudit.checks.measure.islands import find_islands
from lidaraudit.checks.measure.points import Points, TooScatteredError
from lidaraudit.checks.measure.rounding import coarsest_rounding
from lidaraudit.formats.cloud import Cloud, Histogram
from lidaraudit.formats.faults import (
    edge_faults,
    hierarchy_faults,
    loader_faults,
    non_finite_faults,
    row_faults,
    wide_unsigned_faults,
)
from lidaraudit.results.findings import Fault
from lidaraudit.spt.batching import key_layout

_FARTHEST = 1e12  # metres; no place can be told from positions beyond this
_COVER_POINTS = 20_000


def measure_cloud(cloud: Cloud, settings: MeasureSettings) -> CloudFacts:
    widths = {number: width for number in cloud.levels if (width := _label_width(cloud, number)) is not None}
    lowest, placed, offset = cloud.bottom, cloud.is_placed, cloud.offset
    first = 1 if 1 in cloud.levels else lowest
    facts = CloudFacts(
        key_layout=key_layout(cloud),
        nodes=cloud.counts,
        edges={number: cloud.edge_count(number) for number in cloud.levels if number},
        hierarchy_faults=(*hierarchy_faults(cloud), *row_faults(cloud)),
        edge_faults=tuple(edge_faults(cloud)),
        non_finite=tuple(non_finite_faults(cloud)),
        label_widths=widths,
        classes=_classes(cloud, max(widths)) if widths else {},
        fingerprint=(*cloud.counts.values(), zlib.crc32(cloud.pos(first).tobytes()), *offset.tolist()),
        loader_faults=tuple(loader_faults(cloud)),
        needs_newer_torch=tuple(wide_unsigned_faults(cloud)),
        constant_colours=tuple(_constant_colours(cloud)),
    )
    if not cloud.counts[lowest] or not cloud.counts[first]:
        return facts
    pos = cloud.pos(lowest)
    low, high = _bounds(pos)
    if not np.abs([low, high, *_bounds(cloud.pos(first)), offset]).max() < _FARTHEST:
        return replace(facts, unmeasured="the positions are not finite, or are out of all range")
    cover = _cover(pos, low, high, offset)
    facts = replace(
        facts,
        # Without an offset, positions near zero are local ones.
        cover=cover if placed or np.abs(low[:2]).max() > 10 * (high - low).max() else None,
        density=len(pos) / cover.area if cover.area else None,
        rounding=coarsest_rounding(pos, np.maximum(-low, high), offset if placed else None, settings.voxel),
    )
    if first != 1 or not settings.crop:
        return facts
    try:
        islands = find_islands(Points.from_metres(cloud.pos(1), offset), settings.crop, settings.island_share)
    except TooScatteredError:
        return replace(facts, unmeasured="the superpoints are too widely scattered")
    return replace(facts, islands=islands)


def _label_width(cloud: Cloud, level: int) -> int | None:
    """None where there are no histograms. Level 0 may have one plain label for each point."""
    labels = cloud.levels[level].get("y")
    if isinstance(labels, Histogram):
        return labels.width
    if isinstance(labels, np.ndarray) and (labels.ndim == 2 or level):
        return labels.shape[1] if labels.ndim == 2 else 1
    return None


def _classes(cloud: Cloud, level: int) -> dict[int, int]:
    labels = cloud.array(level, "y")
    totals = labels.sum(axis=0, dtype=np.float64).tolist() if labels is not None and labels.ndim == 2 else []
    return {label: int(count) for label, count in enumerate(totals) if 0 < count < np.inf}


def _constant_colours(cloud: Cloud) -> Iterator[Fault]:
    for level, key in product(cloud.levels, ("rgb", "mean_rgb")):
        colours = cloud.array(level, key)
        if colours is not None and colours.shape[1:] == (3,) and len(colours) and np.equal(*_bounds(colours)).any():
            yield Fault(level, key, f"A channel of {key} has one value throughout; autocontrast needs two.")


def _bounds(pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest of each column. numpy is slow on rows of three, so they are joined into long rows."""
    whole = len(pos) // 512 * 512
    folded = pos[:whole].reshape(-1, 512 * 3)
    few = np.concatenate([pos[whole:], *(f(axis=0).reshape(-1, 3) for f in (folded.min, folded.max) if whole)])
    return few.min(axis=0).astype(np.float64), few.max(axis=0).astype(np.float64)


def _cover(pos: np.ndarray, low: np.ndarray, high: np.ndarray, offset: np.ndarray) -> Cover:
    """It is drawn from a sample of the points, which is enough for so few cells."""
    xy = pos[:: len(pos) // _COVER_POINTS + 1, :2].T.astype(np.float64, order="C")
    cells_per_metre = COVER / np.maximum(high - low, 1e-9)
    x, y = ((xy - low[:2, None]) * cells_per_metre[:2, None]).astype(np.int64).clip(max=COVER - 1)
    table = np.zeros((COVER, COVER), bool)
    table[x, y] = True
    x0, y0, x1, y1 = np.concatenate([(low + offset)[:2], (high + offset)[:2]]).tolist()
    return Cover.of((x0, y0, x1, y1), table.tolist())
