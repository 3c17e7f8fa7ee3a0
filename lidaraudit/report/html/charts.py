"""Charts of file size, density and classes, split by split."""

import io
import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from lidaraudit.report.parts.dataset import KIND_TITLES
from lidaraudit.results.scan import FileSummary, ScanResult, SplitSummary

CLASSES_SHOWN = 14

# Red and amber are kept for severities.
_COLOURS = {"train": "#3569b0", "val": "#4fb3a5", "test": "#9a7bc8"}
_INK = "#4b5563"


def dataset_charts(scan: ScanResult | None) -> Iterator[tuple[str, bytes]]:
    """Each kind of file's title and SVG."""
    if scan is None:
        return
    for kind, title in KIND_TITLES.items():
        files = [file for file in scan.files if file.kind == kind and file.points]
        if not files:
            continue
        with rc_context({"font.size": 9, "svg.hashsalt": "lidaraudit", "text.usetex": False}):
            figure = Figure(figsize=(11, 2.7))
            figure.subplots_adjust(left=0.05, right=0.995, bottom=0.18, top=0.88, wspace=0.22)
            sizes, densities, classes = figure.subplots(1, 3)
            _histogram(sizes, files, "points", "Points per file")
            _histogram(densities, files, "density", "Points per square metre")
            splits = [split for split in scan.splits if split.kind == kind]
            _class_bars(classes, splits, "LAS class code" if kind == "tile" else "Training class")
            compact = {"borderpad": 0, "handlelength": 0.8, "handletextpad": 0.4, "columnspacing": 0.9}
            figure.legend(*sizes.get_legend_handles_labels(), loc="upper right", ncols=3, frameon=False, **compact)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
        yield title, svg.getvalue()


def _dress(axes: Axes, across: str, up: str) -> None:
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


def _histogram(axes: Axes, files: Sequence[FileSummary], measure: str, title: str) -> None:
    _dress(axes, title, "Files")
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


def _class_bars(axes: Axes, splits: Sequence[SplitSummary], title: str) -> None:
    shares = {split.split: split.class_shares for split in splits if any(split.classes.values())}
    largest: dict[int, float] = {}
    for label, share in (pair for split in shares.values() for pair in split.items()):
        largest[label] = max(share, largest.get(label, 0))
    labels = sorted(sorted(largest, key=largest.__getitem__)[-CLASSES_SHOWN:])
    _dress(axes, title if len(labels) == len(largest) else f"{title} (the commonest)", "Share of points")
    if not labels:
        _leave_empty(axes, "No labels")
        return
    width = 0.8 / len(shares)
    for number, (split, own) in enumerate(shares.items()):
        at = np.arange(len(labels)) - 0.4 + width * (number + 0.5)
        axes.bar(at, [own.get(label, 0) for label in labels], width, color=_COLOURS[split])
    axes.set_xticks(range(len(labels)), [str(label) for label in labels])
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
