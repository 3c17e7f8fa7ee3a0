"""Every possible crop centre, in runs of neighbours that share one bound on their danger."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lidaraudit.chain.batches import Batches, Centres, Trials
from lidaraudit.chain.centres import CentreDraw
from lidaraudit.chain.crops import MAX_RADIUS, RadiusCrop, Searches
from lidaraudit.chain.ragged import Workspace, arange, bounds, pick
from lidaraudit.chain.skeletons import Ball
from lidaraudit.chain.weights import Weights
from lidaraudit.formats.cloud import ranges
from lidaraudit.formats.skeleton import BLOCK
from lidaraudit.replay.engine import Engine
from lidaraudit.risk.thinning import Thinning
from lidaraudit.risk.witnesses import LEAST, testimony

_FIRST_SIZE = 1024  # centres in a cell before any is split
_PIECES = 4
_FIRST_TOP_NODES = 16  # aimed at in a cell's first patch
_LEAST_PATCH = 0.1
_GROWTH = 1.6
_MARGIN = 1e-3  # of the radius, against rounding in float32
_CELL_WORK = 20
_WHOLE_CLOUD = RadiusCrop(CentreDraw(1, 1, Weights(), per_cloud=True), True, MAX_RADIUS, nearest=None, cylindrical=True)

_CELL = np.dtype(
    [
        ("cloud", np.int64),
        ("first", np.int64),  # counted within the cloud
        ("count", np.int64),
        ("patch", np.float64),  # the most radius to look at
        ("danger", np.float64),
        ("covers", np.bool_),  # a crop here may take in so much of its cloud that SPT 3 does not restore its links
        ("cramped", np.bool_),  # a wider patch might lower the danger
        ("work", np.int64),
    ]
)


@dataclass(frozen=True)
class Cells:
    """Sorted by cloud and then by node. Where there is a crop, every level-1 node is in exactly one."""

    table: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column]

    def means(self, values: np.ndarray) -> np.ndarray:
        """For each cloud, over its centres."""
        return np.bincount(self["cloud"], values * self["count"]) / np.bincount(self["cloud"], self["count"])

    @property
    def open(self) -> np.ndarray:
        return (self["count"] > 1) | self["cramped"]


class Surveyor:
    def __init__(self, engine: Engine, thinning: Thinning, *, minds_cover: bool) -> None:
        self._engine, self._thinning, self._minds_cover = engine, thinning, minds_cover
        self._cropped = isinstance(thinning.crop, RadiusCrop)
        self._crop = replace(thinning.crop, disjoint=True) if isinstance(thinning.crop, RadiusCrop) else _WHOLE_CLOUD
        self._radius = self._crop.radius
        self._pacer = engine.pacer()
        self.work = 0

    def first_cells(self) -> Cells:
        """Not looked at yet: each has the bound that always holds."""
        summaries = self._engine.skeletons.summaries
        whole = np.zeros(len(summaries), _CELL)
        whole["cloud"], whole["count"] = np.arange(len(whole)), [summary.nodes[1] for summary in summaries]
        patch = np.sqrt([_FIRST_TOP_NODES * summary.area / (np.pi * summary.nodes[-1]) for summary in summaries])
        whole["patch"], whole["danger"], whole["covers"] = patch.clip(_LEAST_PATCH), 1, self._minds_cover
        if not self._cropped:  # one cell stands for the cloud
            whole["first"], whole["count"] = whole["count"] // 2, 1
        cells = _split(whole, np.full(len(whole), _FIRST_SIZE * _PIECES))
        cells["cramped"] = cells["count"] == 1
        return Cells(cells)

    def refined(self, cells: Cells, chosen: np.ndarray) -> Cells:
        """With the marked cells split, or looked at more widely."""
        old = cells.table[chosen]
        wider = old["cramped"] & ~(old["covers"] & (old["count"] > 1))
        old["patch"] *= np.where(wider, _GROWTH, 1)
        new = _split(old, np.where(wider, old["count"], -(-old["count"] // _PIECES)))
        clouds = torch.from_numpy(new["cloud"].copy())
        numbered = Trials(clouds[:, None], arange(len(new), clouds)).to(self._engine.skeletons.device)
        pieces = self._pacer.map(lambda piece, room: self._looked_at(new[piece.streams.cpu().numpy()], room), numbered)
        new = np.concatenate([piece for _, piece in pieces])
        self.work += int(new["work"].sum())
        table = np.concatenate([cells.table[~chosen], new])
        return Cells(table[np.lexsort((table["first"], table["cloud"]))])

    def _looked_at(self, cells: np.ndarray, workspace: Workspace) -> np.ndarray:
        device = self._engine.skeletons.device
        cloud, first, count, patch, covers = (
            torch.from_numpy(cells[name].copy()).to(device) for name in ("cloud", "first", "count", "patch", "covers")
        )
        batches = self._engine.start(Trials(cloud[:, None], torch.zeros_like(cloud)), workspace)
        number, zero = arange(len(cloud), cloud), torch.zeros_like(cloud)
        node = pick(batches.skeletons.levels[1].start, cloud) + first
        centres = Centres(1, number, zero, number, zero, cloud, node)
        exact = self._crop.ball(batches, centres, Searches.own(centres))
        middle, spread = _enclosing(batches, node, count, exact.axes)
        spread = torch.where(count > 1, spread + self._radius * _MARGIN, 0)
        shared = self._radius - spread  # what lies this near the middle is in every crop of the cell
        inner = self._within_nearest(batches, replace(exact, centre=middle), patch.minimum(shared), spread)
        inside = self._rows(batches, centres, Ball(middle, _squared(inner).minimum(exact.squared_radius), exact.axes))
        found = testimony(inside, self._thinning.keeps)
        danger = torch.stack([found.best(level)[0] for level in inside.levels]).amax(0).clamp(min=LEAST)
        top_nodes = inside.counts(batches.setting.top).double()
        danger = danger.maximum(self._thinning.per_top_node**top_nodes * (top_nodes < self._thinning.top_nodes))
        work = _CELL_WORK + count // 8 + inside.counts(1)
        if covers.any():
            outer = torch.where(count > 1, _squared(self._radius + spread), exact.squared_radius)
            covers, cost = self._may_cover(batches, centres, Ball(middle, outer, exact.axes), covers, count > 1)
            work += cost
        cells["danger"] = np.minimum(cells["danger"], danger.cpu().numpy())
        cells["covers"], cells["work"] = covers.cpu().numpy(), work.cpu().numpy()
        cells["cramped"] = ((patch < shared) & (inner > 0) & (inside.counts(1) < batches.counts(1))).cpu().numpy()
        return cells

    def _within_nearest(self, batches: Batches, ball: Ball, radius: Tensor, spread: Tensor) -> Tensor:
        """`radius`, or -1 where some centre of the cell may have more than `k_max` nodes that are nearer."""
        level, nearest = batches.skeletons.levels[1], self._crop.nearest
        if nearest is None:
            return radius
        doubtful = (pick(level.count, batches.parts.cloud) > nearest) & (spread > 0) & (radius > 0)
        reach = replace(ball, squared_radius=_squared(torch.where(doubtful, radius + 2 * spread, -1)))
        cell, _ = level.blocks_near(reach, batches.parts.cloud, batches.workspace)
        return torch.where(bounds(cell, len(radius)).diff() * BLOCK > nearest, -1, radius)

    def _rows(self, batches: Batches, centres: Centres, ball: Ball, *, nearest: bool = True) -> Batches:
        crop = self._crop if nearest else replace(self._crop, nearest=None)
        return crop.regrown(batches, centres, crop.find(batches, centres, Searches.own(centres), ball))

    def _may_cover(
        self, batches: Batches, centres: Centres, outer: Ball, doubtful: Tensor, several: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Whether a crop may keep every node of the level below the top, and the work that it took to tell."""
        level = max(batches.setting.top - 1, 1)
        xy, core = outer.centre[:, :2].double(), pick(batches.skeletons.core, centres.cloud)
        reach = outer.squared_radius.double().sqrt()[:, None] * (1 + _MARGIN)
        doubtful = doubtful & ((xy - core[:, :2] <= reach) & (core[:, 2:] - xy <= reach)).all(1)
        covers, work = torch.zeros_like(doubtful), torch.zeros_like(centres.node)
        for asked, nearest in ((doubtful & several, False), (doubtful & ~several, True)):
            ball = replace(outer, squared_radius=torch.where(asked, outer.squared_radius, -1))
            crops = self._rows(batches, centres, ball, nearest=nearest)
            covers |= crops.counts(level) == batches.counts(level)
            work += crops.counts(1) // 4
        return covers, work


def _squared(radius: Tensor) -> Tensor:
    """Negative for a negative radius, so that its ball is empty."""
    return (radius * radius.abs()).float()


def _enclosing(batches: Batches, first: Tensor, count: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """The middle of each run of level-1 nodes, and how far from it they lie at most."""
    cell, node = batches.workspace.expand(first, count)
    position = batches.skeletons.levels[1].positions(node)
    low, high = (torch.segment_reduce(position, end, lengths=count) for end in ("min", "max"))
    middle = torch.where(low == high, low, (low + high) / 2)
    distance = (position - pick(middle, cell))[:, :axes].double().square_().sum(1)
    return middle, torch.segment_reduce(distance, "max", lengths=count).sqrt_()


def _split(cells: np.ndarray, size: np.ndarray) -> np.ndarray:
    pieces = -(-cells["count"] // size)
    new, size = np.repeat(cells, pieces), np.repeat(size, pieces)
    skipped = ranges(np.zeros_like(pieces), pieces) * size
    new["first"] += skipped
    new["count"] = np.minimum(new["count"] - skipped, size)
    return new
