"""Lays out the files' footprints as rectangles, for the page to draw as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lidaraudit.report.parts.dataset import KIND_TITLES
from lidaraudit.results.audit import Audit
from lidaraudit.results.scan import FileSummary
from lidaraudit.wording import counted, joined

WIDTH, HEIGHT = 1000, 620
SMALLEST_SIDE = 7
"""In drawing units, so that a speck of a tile can still be seen and clicked."""
SITE_GAP = 20
"""Files this many typical widths apart are at different sites."""
MAX_SITES = 4

_DRAWING_ORDER = {"clean": 0, "warning": 1, "error": 2}

Troubles = dict[Path, list[tuple[str, str]]]
"""The severity and the name of each thing that is wrong with a file."""


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float
    height: float
    severity: str
    path: Path
    label: str


@dataclass(frozen=True)
class FootprintMap:
    title: str
    extent: str
    width: float
    height: float
    boxes: Sequence[Box]


def footprint_maps(audit: Audit) -> list[FootprintMap]:
    """One map for each kind of file, coordinate system and site."""
    found: Troubles = {}
    for cause in audit.replay.causes if audit.replay else ():
        found.setdefault(cause.cloud, []).append(("error", "failed batches"))
    for finding in audit.findings:
        found.setdefault(finding.path, []).append((finding.severity, finding.check))
    groups: dict[tuple[str, str], list[FileSummary]] = {}
    for file in audit.scan.files if audit.scan else ():
        if file.footprint and all(map(math.isfinite, file.footprint)):
            groups.setdefault((KIND_TITLES[file.kind], file.crs or ""), []).append(file)
    return [
        _map(f"{kind}, {crs}" if crs else kind, site, found)
        for (kind, crs), group in groups.items()
        for site in _sites(group)
    ]


def _bounds(files: Sequence[FileSummary]) -> np.ndarray:
    """Clipped, so that a damaged tile's absurd coordinates cannot overflow."""
    return np.clip(np.array([file.footprint for file in files], dtype=float), -1e12, 1e12)


def _sites(files: Sequence[FileSummary]) -> Iterator[Sequence[FileSummary]]:
    """A few far-apart sites get a map each, largest first: on one map they would be dots. Many share one."""
    bounds = _bounds(files)
    typical = float(np.median((bounds[:, 2:] - bounds[:, :2]).max(axis=1))) or 1.0
    cells, cell_of = np.unique(np.floor(bounds[:, :2] / (SITE_GAP * typical)), axis=0, return_inverse=True)
    tree = KDTree(cells)
    count, site_of = connected_components(tree.sparse_distance_matrix(tree, 1.5), directed=False)
    labels = site_of[cell_of.ravel()] if count <= MAX_SITES else np.zeros(len(files), int)
    for site in np.argsort(-np.bincount(labels), kind="stable"):
        yield [files[index] for index in np.flatnonzero(labels == site).tolist()]


def _map(title: str, files: Sequence[FileSummary], found: Troubles) -> FootprintMap:
    bounds = _bounds(files)
    low, high = bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)
    scale = 1 / (float(((high - low) / (WIDTH, HEIGHT)).max()) or 1.0)
    boxes = []
    for file, (west, south, east, north) in zip(files, bounds.tolist(), strict=True):
        own = found.get(file.path, [])
        severity = max((severity for severity, _ in own), key=_DRAWING_ORDER.__getitem__, default="clean")
        width, height = (max(side * scale, SMALLEST_SIDE) for side in (east - west, north - south))
        x, y = ((west + east) / 2 - low[0]) * scale - width / 2, (high[1] - (south + north) / 2) * scale - height / 2
        checks = joined(dict.fromkeys(name for _, name in own)) or "no findings"
        label = f"{file.path} ({file.split}, {counted(file.points or 0, 'point')}): {checks}"
        boxes.append(Box(x, y, width, height, severity, file.path, label))
    boxes.sort(key=lambda box: (_DRAWING_ORDER[box.severity], -box.width * box.height))
    decimals = 0 if (high - low).max() > 10 else 4
    spans = (f"{axis} {a:.{decimals}f} to {b:.{decimals}f}" for axis, a, b in zip("xy", low, high, strict=True))
    width, height = ((high - low) * scale).tolist()
    return FootprintMap(title, f"{counted(len(files), 'file')}; {', '.join(spans)}", width, height, boxes)
