"""A case's `map.png`: the cloud from above, with the crop and the nodes to blame."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from lidaraudit.results.replay import Point

_MOST_DRAWN = 40_000  # more points than this only paint the same pixels
_GREY, _BLUE, _RED = "#b4bac2", "#2166ac", "#d1242f"


@dataclass(frozen=True)
class MapData:
    """All in world coordinates."""

    title: str
    cloud: np.ndarray
    kept: np.ndarray
    blamed: np.ndarray
    level: int
    centres: Sequence[Point]
    radius: float | None


def draw_map(data: MapData, path: Path) -> None:
    figure = Figure(figsize=(6.4, 6.4), dpi=110)
    axes = figure.add_axes((0.14, 0.13, 0.82, 0.81), aspect="equal", adjustable="datalim")
    for points, colour, label in ((data.cloud, _GREY, "Cloud"), (data.kept, _BLUE, "Kept in the batch")):
        axes.plot(*_thinned(points), ".", markersize=2, markeredgewidth=0, color=colour)
        axes.plot([], [], "o", color=colour, label=label)
    size = 9 if len(data.blamed) < 200 else 3
    label = f"Level-{data.level} nodes ({len(data.blamed):,})"
    axes.plot(*_thinned(data.blamed), "o", markersize=size, fillstyle="none", color=_RED, label=label)
    if data.centres:
        axes.plot(*np.array(data.centres)[:, :2].T, "+", markersize=12, color="black", label="Crop centre")
    for x, y, _ in data.centres if data.radius else ():
        axes.add_artist(Circle((x, y), data.radius or 0, fill=False, color="black", linestyle="--", linewidth=0.8))
    axes.set_title(data.title, fontsize=10, parse_math=False)
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=8)
    figure.legend(loc="lower center", ncols=4, frameon=False, fontsize=9, columnspacing=1, handletextpad=0.2)
    figure.savefig(path)


def _thinned(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // _MOST_DRAWN + 1, :2].T
