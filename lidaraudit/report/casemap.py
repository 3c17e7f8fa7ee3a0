"""Draws a case's `map.png`: the cloud from above, with the crop and the nodes to blame."""

from pathlib import Path

import numpy as np

from lidaraudit.report.parts.replay import failure_phrase
from lidaraudit.results.replay import Case

_MOST_DRAWN = 40_000  # more points than this only paint the same pixels
_GREY, _BLUE, _RED = "#b4bac2", "#2166ac", "#d1242f"


def draw_map(case: Case, cloud: np.ndarray, kept: np.ndarray, blamed: np.ndarray, path: Path) -> None:
    """The arrays are the world positions of the blamed cloud, of its part in the batch, and of the nodes at fault."""
    from matplotlib.figure import Figure  # it takes a second to import, and most runs draw no map
    from matplotlib.patches import Circle

    centres = [centre.world for centre in case.centres if centre.cloud == case.clouds.index(case.blamed)]
    figure = Figure(figsize=(6.4, 6.4), dpi=110)
    axes = figure.add_axes((0.14, 0.13, 0.82, 0.81), aspect="equal", adjustable="datalim")
    for points, colour, label in ((cloud, _GREY, "Cloud"), (kept, _BLUE, "Kept in the batch")):
        axes.plot(*_thinned(points), ".", markersize=2, markeredgewidth=0, color=colour)
        axes.plot([], [], "o", color=colour, label=label)
    size = 9 if len(blamed) < 200 else 3
    label = f"Level-{max(case.failure.level or 1, 1)} nodes ({len(blamed):,})"
    axes.plot(*_thinned(blamed), "o", markersize=size, fillstyle="none", color=_RED, label=label)
    if centres:
        axes.plot(*np.array(centres)[:, :2].T, "+", markersize=12, color="black", label="Crop centre")
    for x, y, _ in centres if case.radius else ():
        axes.add_artist(Circle((x, y), case.radius or 0, fill=False, color="black", linestyle="--", linewidth=0.8))
    axes.set_title(failure_phrase(case.failure), fontsize=10, parse_math=False)
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=8)
    figure.legend(loc="lower center", ncols=4, frameon=False, fontsize=9, columnspacing=1, handletextpad=0.2)
    figure.savefig(path)


def _thinned(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // _MOST_DRAWN + 1, :2].T
