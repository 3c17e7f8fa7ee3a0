"""Draws a cloud from above for the HTML page, with one colour for each superpoint."""

import io
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from lidaraudit.results.partition import SuperpointView

_INCHES, _DOTS_PER_INCH, _POINTS_PER_INCH = 6, 100, 72
_MOST_LEVELS = 4


def superpoint_pictures(view: SuperpointView) -> Iterator[tuple[int, bytes]]:
    """Each level, with its PNG."""
    extent = np.ptp(view.xy.astype(float), axis=0)
    shape = np.clip(extent / (extent.max() or 1), 0.1, 1)
    area = min(2.5 * (_INCHES * _POINTS_PER_INCH) ** 2 * shape.prod() / len(view.xy), 60)  # dots overlap a little
    for level, superpoints in list(view.superpoints.items())[:_MOST_LEVELS]:
        ids, owners = np.unique(superpoints, return_inverse=True)
        palette = hsv_to_rgb(np.random.default_rng(level).uniform((0, 0.35, 0.55), (1, 0.9, 1), (len(ids), 3)))
        figure = Figure(figsize=tuple(_INCHES * shape), dpi=_DOTS_PER_INCH)
        axes = figure.add_axes((0, 0, 1, 1), aspect="equal", xmargin=0.01, ymargin=0.01)
        axes.scatter(view.xy[:, 0], view.xy[:, 1], s=area, c=palette[owners], linewidths=0, antialiased=False)
        axes.set_axis_off()
        picture = io.BytesIO()
        figure.savefig(picture, format="png", transparent=True, metadata={"Software": None})
        yield level, picture.getvalue()
