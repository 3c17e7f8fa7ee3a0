"""The plots of the HTML page: maps that the templates draw as SVG, and charts that matplotlib draws."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lidaraudit.report.parts.scan import KIND_TITLES
from lidaraudit.results.audit import Audit
from lidaraudit.results.risk import CloudRisk, RiskResult
from lidaraudit.results.scan import FileSummary, ScanResult, SplitSummary
from lidaraudit.wording import coordinates, counted, joined, percent

WIDTH, HEIGHT = 1000, 620
SMALLEST_SIDE = 7
"""In drawing units, so that a tiny tile can still be seen and clicked."""
SITE_GAP = 20
"""Files this many typical widths apart are at different sites."""
MAX_SITES = 4
MAX_MAPS = 12
MAX_SPOTS = 1500
"""On each map, the most dangerous first. The GeoJSON has them all."""
_CLASS_TITLE_LENGTH = 18
CLASSES_SHOWN = 14

_DRAWING_ORDER = {"clean": 0, "warning": 1, "error": 2}
# Red and amber are kept for severities.
_COLOURS = {"train": "#3569b0", "val": "#4fb3a5", "test": "#9a7bc8"}
_INK = "#4b5563"

Troubles = dict[Path, list[tuple[str, str]]]
"""The severity and the name of each thing that is wrong with a file."""


@dataclass(frozen=True)
class Box:
    """One file's footprint on a map."""

    x: float
    y: float
    width: float
    height: float
    severity: str
    path: Path
    label: str


@dataclass(frozen=True)
class Spot:
    """One dangerous crop centre on a map."""

    x: float
    y: float
    chance: float
    label: str


@dataclass(frozen=True)
class SvgMap:
    """A view from above, in drawing units with Y pointing down."""

    title: str
    caption: str
    width: float
    height: float
    marks: Sequence[Box] | Sequence[Spot]
    dots: str = ""
    """An SVG path of dots, which is drawn behind the marks."""


def footprint_maps(audit: Audit) -> list[SvgMap]:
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
        _footprint_map(f"{kind}, {crs}" if crs else kind, site, found)
        for (kind, crs), group in groups.items()
        for site in _sites(group)
    ]


def centre_maps(risk: RiskResult) -> list[SvgMap]:
    """One map for each of the riskiest clouds that have dangerous crop centres."""
    mapped = [cloud for cloud in risk.clouds if cloud.centres]
    return [_centre_map(cloud) for cloud in mapped[:MAX_MAPS]]


def dataset_charts(scan: ScanResult) -> Iterator[tuple[str, bytes]]:
    """For each kind of file, a title and an SVG chart of size, density and classes, split by split."""
    for kind, title in KIND_TITLES.items():
        files = [file for file in scan.files if file.kind == kind and file.points]
        if not files:
            continue
        with rc_context({"font.size": 9, "svg.hashsalt": "lidaraudit", "text.usetex": False}):
            named = bool(scan.class_names.get(kind))
            figure = Figure(figsize=(11, 3.3 if named else 2.7))
            figure.subplots_adjust(left=0.05, right=0.995, bottom=0.36 if named else 0.18, top=0.88, wspace=0.22)
            sizes, densities, classes = figure.subplots(1, 3)
            _histogram(sizes, files, "points", "Points per file")
            _histogram(densities, files, "density", "Points per square metre")
            splits = [split for split in scan.splits if split.kind == kind]
            _class_bars(classes, scan, splits, "Class code" if kind == "tile" else "Training class")
            compact = {"borderpad": 0, "handlelength": 0.8, "handletextpad": 0.4, "columnspacing": 0.9}
            figure.legend(*sizes.get_legend_handles_labels(), loc="upper right", ncols=3, frameon=False, **compact)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
        yield title, svg.getvalue()


def _bounds(files: Sequence[FileSummary]) -> np.ndarray:
    """The files' footprints, clipped so that a damaged tile's absurd coordinates cannot overflow."""
    return np.clip(np.array([file.footprint for file in files], dtype=float), -1e12, 1e12)


def _sites(files: Sequence[FileSummary]) -> Iterator[Sequence[FileSummary]]:
    """Group the files by site, largest first: on one map, sites would be dots. Over `MAX_SITES` give one group."""
    bounds = _bounds(files)
    typical = float(np.median((bounds[:, 2:] - bounds[:, :2]).max(axis=1))) or 1.0
    cells, cell_of = np.unique(np.floor(bounds[:, :2] / (SITE_GAP * typical)), axis=0, return_inverse=True)
    tree = KDTree(cells)
    count, site_of = connected_components(tree.sparse_distance_matrix(tree, 1.5), directed=False)
    labels = site_of[cell_of.ravel()] if count <= MAX_SITES else np.zeros(len(files), int)
    for site in np.argsort(-np.bincount(labels), kind="stable"):
        yield [files[index] for index in np.flatnonzero(labels == site).tolist()]


def _footprint_map(title: str, files: Sequence[FileSummary], found: Troubles) -> SvgMap:
    bounds = _bounds(files)
    low, high = bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)
    scale = _scale(low, high)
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
    extent = _extent(low, high, decimals=0 if (high - low).max() > 10 else 4)
    width, height = ((high - low) * scale).tolist()
    return SvgMap(title, f"{counted(len(files), 'file')}; {extent}", width, height, boxes)


def _centre_map(cloud: CloudRisk) -> SvgMap:
    centres = cloud.centres[:MAX_SPOTS][::-1]
    xy = np.array([*(centre.world[:2] for centre in centres), *cloud.outline])
    low, high = xy.min(0), xy.max(0)
    scale = _scale(low, high)
    drawn = ((xy - (low[0], high[1])) * (scale, -scale)).round(1).tolist()
    spots = []
    for centre, (x, y) in zip(centres, drawn, strict=False):
        label = f"Level {centre.level} node {centre.node} ({coordinates(centre.world)}): {percent(centre.chance)}"
        spots.append(Spot(x, y, centre.chance, label))
    extent = _extent(low, high)
    caption = f"{percent(cloud.share)} of the risk; {counted(len(cloud.centres), 'dangerous centre')}; {extent}"
    dots = "".join(f"M{x} {y}h0" for x, y in drawn[len(centres) :])
    width, height = ((high - low) * scale).tolist()
    return SvgMap(cloud.path.name, caption, width, height, spots, dots)


def _scale(low: np.ndarray, high: np.ndarray) -> float:
    """The drawing units per world unit with which this extent just fits a map."""
    return 1 / (float(((high - low) / (WIDTH, HEIGHT)).max()) or 1.0)


def _extent(low: np.ndarray, high: np.ndarray, decimals: int = 0) -> str:
    return ", ".join(f"{axis} {a:.{decimals}f} to {b:.{decimals}f}" for axis, a, b in zip("xy", low, high, strict=True))


def _histogram(axes: Axes, files: Sequence[FileSummary], measure: str, title: str) -> None:
    _style_axes(axes, title, "Files")
    values: dict[str, list[float]] = {}
    for file in files:
        if (value := getattr(file, measure)) and math.isfinite(value):
            values.setdefault(file.split, []).append(value)
    if not values:
        _leave_empty(axes, "Not known")
        return
    low, high = min(map(min, values.values())) / 1.5, max(map(max, values.values())) * 1.5
    colours = [_COLOURS[split] for split in values]
    bins = np.geomspace(low, high, 25).tolist()
    axes.hist(list(values.values()), bins, stacked=True, rwidth=0.88, label=list(values), color=colours)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if measure == "points" else "{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _class_bars(axes: Axes, scan: ScanResult, splits: Sequence[SplitSummary], title: str) -> None:
    shares = {split.split: split.class_shares for split in splits if any(split.classes.values())}
    largest: dict[int, float] = {}
    for label, share in (pair for split in shares.values() for pair in split.items()):
        largest[label] = max(share, largest.get(label, 0))
    labels = sorted(sorted(largest, key=largest.__getitem__)[-CLASSES_SHOWN:])
    _style_axes(axes, title if len(labels) == len(largest) else f"{title} (the commonest)", "Share of points")
    if not labels:
        _leave_empty(axes, "No labels")
        return
    width = 0.8 / len(shares)
    for number, (split, own) in enumerate(shares.items()):
        at = np.arange(len(labels)) - 0.4 + width * (number + 0.5)
        axes.bar(at, [own.get(label, 0) for label in labels], width, color=_COLOURS[split])
    titles = [scan.class_title(splits[0].kind, label)[:_CLASS_TITLE_LENGTH] for label in labels]
    slanted: dict[str, Any] = (
        {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if any(" " in each for each in titles) else {}
    )
    axes.set_xticks(range(len(labels)), titles, parse_math=False, **slanted)
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _style_axes(axes: Axes, across: str, up: str) -> None:
    axes.set_xlabel(across, color=_INK)
    axes.set_title(up, loc="left", color=_INK, fontsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#9ca3af")
    axes.tick_params(which="both", colors=_INK, left=False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)


def _leave_empty(axes: Axes, reason: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, reason, ha="center", color=_INK, transform=axes.transAxes)
