"""Joined crops of one cloud. They may overlap, so together they count as the least dangerous of them.

With `S(t)` the share of a cloud's centres whose danger is above `t`, the least of `j` has a mean of at most the
integral of `S(t) ** j`.
"""

import numpy as np

from lidaraudit.risk.cells import CentreCells


class Ranking:
    """Each cloud's cells, the most dangerous first, for `crops` joined crops."""

    def __init__(self, cells: CentreCells, danger: np.ndarray, crops: int) -> None:
        self._cells, self._order = cells, np.lexsort((-danger, cells["cloud"]))
        self._ends = np.cumsum(cells["count"][self._order])
        self._starts = np.cumsum(cells.sizes) - cells.sizes
        self.reach = np.empty_like(self._ends)
        """For each cell, the centres of its cloud that are in it or ranked before it."""
        self.reach[self._order] = self._ends - self._starts[cells["cloud"]]
        share = self.reach / cells.sizes[cells["cloud"]]
        step, self.parts = np.empty_like(danger), np.empty_like(danger)
        """For each cell. Over a cloud's centres, their mean is the integral."""
        # Cloud by cloud, since a running sum over them all would round away the smallest dangers.
        for own in np.split(self._order, np.flatnonzero(np.diff(cells["cloud"])) + 1):
            step[own] = -np.diff(danger[own], append=0)
            self.parts[own[::-1]] = np.cumsum((step[own] * share[own] ** (crops - 1))[::-1])
        self.thresholds = step * share ** (crops - 1) * self.reach / cells["count"]
        """The same mean, divided by the cell down to which `t` reaches."""

    def at(self, cloud: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the node of the centres that have those ranks in their clouds."""
        place = self._starts[cloud] + rank
        ranked = np.searchsorted(self._ends, place, side="right")
        cell = self._order[ranked]
        return cell, self._cells["first"][cell] + self._ends[ranked] - 1 - place
