"""Every possible crop centre, in runs of neighbours that share one bound on their danger."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from lidaraudit.formats.cloud import ranges
from lidaraudit.risk.edge_survival import LEAST, edge_survival
from lidaraudit.risk.patches import patcher_for
from lidaraudit.risk.thinning import Thinning
from lidaraudit.skeleton.batches import BatchSpecs, Centres
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.ragged import Workspace, arange, pick

_FIRST_SIZE = 1024  # centres in a cell before any is split
_PIECES = 4
_GROWTH = 1.6
_CELL_WORK = 20

_CELL = np.dtype(
    [
        ("cloud", np.int64),
        ("first", np.int64),  # counted within the cloud
        ("count", np.int64),
        ("patch", np.float64),  # how widely to look: for a radius crop, the most radius
        ("danger", np.float64),
        ("covers", np.bool_),  # a crop here may take in so much of its cloud that SPT 3 does not restore its links
        ("cramped", np.bool_),  # a wider patch might lower the danger
        ("work", np.int64),
    ]
)


@dataclass(frozen=True)
class CentreCells:
    """Sorted by cloud and then by node. Where there is a crop, every node of its level is in exactly one."""

    table: np.ndarray
    minds_cover: bool = False
    """Without it, the column `covers` means nothing."""

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column]

    def means(self, values: np.ndarray) -> np.ndarray:
        """For each cloud, over its centres."""
        return np.bincount(self["cloud"], values * self["count"]) / self.sizes

    @property
    def sizes(self) -> np.ndarray:
        """Each cloud's centres."""
        return np.bincount(self["cloud"], self["count"]).astype(np.int64)

    def minding_cover(self, doubtful: np.ndarray) -> CentreCells:
        """With every crop of the `doubtful` clouds taken to cover its cloud, until it is looked at again."""
        table = self.table.copy()
        table["covers"] = doubtful[self["cloud"]]
        table["cramped"] |= table["covers"] & (table["count"] == 1)
        return CentreCells(table, minds_cover=True)

    @property
    def open(self) -> np.ndarray:
        return (self["count"] > 1) | self["cramped"]


class CellRefiner:
    def __init__(self, engine: Engine, thinning: Thinning) -> None:
        self._engine, self._thinning = engine, thinning
        self._patcher = patcher_for(thinning.shape.crop)
        self._level = self._patcher.crop.draw.level
        self._pacer = engine.pacer()
        self.work = 0

    def first_cells(self) -> CentreCells:
        """Not looked at yet: each has the bound that always holds."""
        summaries = self._engine.skeletons.summaries
        whole = np.zeros(len(summaries), _CELL)
        whole["cloud"], whole["count"] = np.arange(len(whole)), [summary.nodes[self._level] for summary in summaries]
        whole["patch"], whole["danger"] = self._patcher.first_widths(self._engine.skeletons), 1
        if not self._thinning.shape.has_local_crop:  # one cell stands for the cloud
            whole["first"], whole["count"] = whole["count"] // 2, 1
        cells = _split(whole, np.full(len(whole), _FIRST_SIZE * _PIECES))
        cells["cramped"] = cells["count"] == 1
        return CentreCells(cells)

    def refined(self, cells: CentreCells, chosen: np.ndarray) -> CentreCells:
        """With the marked cells split, or looked at more widely."""
        old = cells.table[chosen]
        wider = old["cramped"] & ~(old["covers"] & (old["count"] > 1))
        old["patch"] *= np.where(wider, _GROWTH, 1)
        new = _split(old, np.where(wider, old["count"], -(-old["count"] // _PIECES)))
        clouds = torch.from_numpy(new["cloud"].copy())
        numbered = BatchSpecs(clouds[:, None], arange(len(new), clouds)).to(self._engine.skeletons.device)
        pieces = self._pacer.map(lambda piece, room: self._looked_at(new[piece.streams.cpu().numpy()], room), numbered)
        new = np.concatenate([piece for _, piece in pieces])
        self.work += int(new["work"].sum())
        table = np.concatenate([cells.table[~chosen], new])
        return replace(cells, table=table[np.lexsort((table["first"], table["cloud"]))])

    def _looked_at(self, cells: np.ndarray, workspace: Workspace) -> np.ndarray:
        device = self._engine.skeletons.device
        cloud, first, count, patch, covers = (
            torch.from_numpy(cells[name].copy()).to(device) for name in ("cloud", "first", "count", "patch", "covers")
        )
        batches = self._engine.start(BatchSpecs(cloud[:, None], torch.zeros_like(cloud)), workspace)
        number, zero = arange(len(cloud), cloud), torch.zeros_like(cloud)
        node = pick(batches.skeletons.levels[self._level].start, cloud) + first
        centres = Centres(self._level, number, zero, number, zero, cloud, node)
        patches = self._patcher.patches(batches, centres, count, patch, covers)
        inside = patches.inside
        found = edge_survival(inside, self._thinning.keeps)
        danger = torch.stack([found.best(level)[0] for level in inside.levels]).amax(0).clamp(min=LEAST)
        top_nodes = inside.counts(batches.traits.top).double()
        danger = danger.maximum(self._thinning.per_top_node**top_nodes * (top_nodes < self._thinning.top_nodes))
        cells["danger"] = np.minimum(cells["danger"], danger.cpu().numpy())
        cells["covers"], cells["cramped"] = patches.covers.cpu().numpy(), patches.cramped.cpu().numpy()
        cells["work"] = (_CELL_WORK + patches.work + inside.counts(1)).cpu().numpy()
        return cells


def _split(cells: np.ndarray, size: np.ndarray) -> np.ndarray:
    pieces = -(-cells["count"] // size)
    new, size = np.repeat(cells, pieces), np.repeat(size, pieces)
    skipped = ranges(np.zeros_like(pieces), pieces) * size
    new["first"] += skipped
    new["count"] = np.minimum(new["count"] - skipped, size)
    return new
