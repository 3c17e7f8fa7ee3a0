"""Groups every possible crop centre into cells of neighbours, so that one crop bound serves a whole cell.

A dataset has too many centres to bound one by one. Cells start large, with the bound of 1 that always holds. To
*refine* a cell is to split it, or to widen its patch (see `patches`), and then to calculate its crop bound again.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from lidaraudit.formats.cloud import ranges
from lidaraudit.risk.patches import patcher_for
from lidaraudit.risk.thinning import Thinning
from lidaraudit.skeleton.batches import BatchSpecs, Centres
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.ragged import Workspace, arange, pick

_FIRST_SIZE = 4096  # centres in a cell before any is split
_PIECES = 4
_GROWTH = 1.6  # of a patch that is widened
_CELL_WORK = 20

_CELL = np.dtype(
    [
        ("cloud", np.int64),
        ("first", np.int64),  # its centres are consecutive nodes, counted within the cloud
        ("count", np.int64),
        ("patch_size", np.float64),  # for a radius crop, the largest radius of the patch
        ("crop_bound", np.float64),
        ("covers", np.bool_),  # a crop here may take in so much of its cloud that SPT 3 does not restore its links
        ("can_widen", np.bool_),  # a wider patch might lower the crop bound
        ("work", np.int64),  # that its last refinement took
    ]
)


@dataclass(frozen=True)
class CentreCells:
    """A table of cells, sorted by cloud and then by node. Every node of the crop's level is in exactly one.

    With no local crop, each cloud has one cell of one node, whose patch stands for the whole cloud.
    """

    table: np.ndarray
    tracks_cover: bool = False
    """Without it, the column `covers` means nothing."""

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column]

    @property
    def sizes(self) -> np.ndarray:
        """The number of centres in each cloud."""
        return np.bincount(self["cloud"], self["count"]).astype(np.int64)

    @property
    def refinable(self) -> np.ndarray:
        return (self["count"] > 1) | self["can_widen"]

    @property
    def cover_scores(self) -> np.ndarray:
        """1 for the cells that may cover their cloud. The others get nearly 0, so that logarithms stay finite."""
        return np.maximum(self["covers"], 1e-30)

    def means(self, values: np.ndarray) -> np.ndarray:
        """From a value for each cell, each cloud's mean over its centres."""
        return np.bincount(self["cloud"], values * self["count"]) / self.sizes

    def tracking_cover(self, doubtful: np.ndarray) -> CentreCells:
        """With every crop of the `doubtful` clouds taken to cover its cloud, until its cell is refined."""
        table = self.table.copy()
        table["covers"] = doubtful[self["cloud"]]
        table["can_widen"] |= table["covers"] & (table["count"] == 1)
        return CentreCells(table, tracks_cover=True)


class CellRefiner:
    """Makes and refines the cells of one split, and counts the work."""

    def __init__(self, engine: Engine, thinning: Thinning) -> None:
        self._engine, self._thinning = engine, thinning
        self._patcher = patcher_for(thinning.shape.crop)
        self._level = self._patcher.crop.draw.level
        self._pacer = engine.pacer()
        self.work = 0

    def first_cells(self) -> CentreCells:
        summaries = self._engine.skeletons.summaries
        whole = np.zeros(len(summaries), _CELL)
        whole["cloud"], whole["count"] = np.arange(len(whole)), [summary.nodes[self._level] for summary in summaries]
        whole["patch_size"], whole["crop_bound"] = self._patcher.first_sizes(self._engine.skeletons), 1
        if not self._thinning.shape.has_local_crop:
            whole["first"], whole["count"] = np.floor_divide(whole["count"], 2), 1
        cells = _split(whole, np.full(len(whole), _FIRST_SIZE))
        cells["can_widen"] = cells["count"] == 1
        return CentreCells(cells)

    def refined(self, cells: CentreCells, mask: np.ndarray) -> CentreCells:
        """With each cell in the mask widened where that may help, and otherwise split."""
        old = cells.table[mask]
        widen = old["can_widen"] & ~(old["covers"] & (old["count"] > 1))
        old["patch_size"] *= np.where(widen, _GROWTH, 1)
        new = _split(old, np.where(widen, old["count"], -(-old["count"] // _PIECES)))
        clouds = torch.from_numpy(new["cloud"].copy())
        numbered = BatchSpecs(clouds[:, None], arange(len(new), clouds)).to(self._engine.skeletons.device)
        pieces = self._pacer.map(lambda piece, room: self._bounded(new[piece.streams.cpu().numpy()], room), numbered)
        new = np.concatenate([piece for _, piece in pieces])
        self.work += int(new["work"].sum())
        table = np.concatenate([cells.table[~mask], new])
        return replace(cells, table=table[np.lexsort((table["first"], table["cloud"]))])

    def _bounded(self, cells: np.ndarray, workspace: Workspace) -> np.ndarray:
        """The cells with the crop bounds of their patches, where those are lower. Each cell is a batch of its own."""
        device, columns = self._engine.skeletons.device, ("cloud", "first", "count", "patch_size", "covers")
        cloud, first, count, size, covers = (torch.from_numpy(cells[name].copy()).to(device) for name in columns)
        number, zero = arange(len(cloud), cloud), torch.zeros_like(cloud)
        batches = self._engine.start(BatchSpecs(cloud[:, None], zero), workspace)
        node = pick(batches.skeletons.levels[self._level].start, cloud) + first
        centres = Centres(self._level, number, zero, number, zero, cloud, node)
        patches = self._patcher.patches(batches, centres, count, size, covers)
        cells["crop_bound"] = np.minimum(cells["crop_bound"], self._thinning.crop_bounds(patches.inside).cpu().numpy())
        cells["covers"], cells["can_widen"] = patches.covers.cpu().numpy(), patches.can_widen.cpu().numpy()
        cells["work"] = (_CELL_WORK + patches.work + patches.inside.counts(1)).cpu().numpy()
        return cells


def _split(cells: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Cut each cell into pieces of at most its `size`, which inherit its other columns."""
    pieces = -(-cells["count"] // size)
    new, size = np.repeat(cells, pieces), np.repeat(size, pieces)
    skipped = ranges(np.zeros_like(pieces), pieces) * size
    new["first"] += skipped
    new["count"] = np.minimum(new["count"] - skipped, size)
    return new


class CellRanking:
    """Each cloud's cells, the highest crop bound first, for averaging over several joined crops of one cloud.

    Joined crops may overlap, so their bounds cannot be multiplied, and together they count as the least of them. With
    `S(t)` the share of a cloud's centres whose bound is above the threshold `t`, the least of `j` bounds has a mean of
    at most the integral of `S(t) ** j`.
    """

    def __init__(self, cells: CentreCells, crop_bounds: np.ndarray, crops: int) -> None:
        self._cells, self._order = cells, np.lexsort((-crop_bounds, cells["cloud"]))
        self._ends = np.cumsum(cells["count"][self._order])
        self._starts = np.cumsum(cells.sizes) - cells.sizes
        self.centres_down_to = np.empty_like(self._ends)
        """For each cell, the centres of its cloud that are in it or ranked before it."""
        self.centres_down_to[self._order] = self._ends - self._starts[cells["cloud"]]
        share = self.centres_down_to / cells.sizes[cells["cloud"]]
        step = np.empty_like(crop_bounds)
        self.integral = np.empty_like(crop_bounds)
        """A value for each cell, whose mean over a cloud's centres is the integral."""
        # Cloud by cloud, since a running sum over them all would round away the smallest bounds.
        for own in np.split(self._order, np.flatnonzero(np.diff(cells["cloud"])) + 1):
            step[own] = -np.diff(crop_bounds[own], append=0)
            self.integral[own[::-1]] = np.cumsum((step[own] * share[own] ** (crops - 1))[::-1])
        self.threshold_weights = step * share ** (crops - 1) * self.centres_down_to / cells["count"]
        """Values with the same mean. Each cell has the part of the integral in which it is the last one above `t`."""

    def at(self, cloud: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the node of the centres that have those ranks in their clouds."""
        place = self._starts[cloud] + rank
        ranked = np.searchsorted(self._ends, place, side="right")
        cell = self._order[ranked]
        return cell, self._cells["first"][cell] + self._ends[ranked] - 1 - place
