"""Measures the batches that reach the model, and holds them to `--max-batch-points`. No cloud is read."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lidaraudit.replay.prepare import PreparedSplit
from lidaraudit.results.findings import Finding
from lidaraudit.results.replay import BatchSizes, Spread
from lidaraudit.skeleton.actions import NodeBounds
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.ragged import Workspace, pick, where
from lidaraudit.skeleton.selection import edge_counts

MOST_BATCHES = 256
ENOUGH_ROWS = 6_000_000
"""Of superpoints and edges in all. With this many the sample ends sooner, which keeps it cheap for large batches."""
_FIRST_ROUND = 16


def _listing_steps(chain: Chain) -> int:
    return max((at + 1 for at, action in chain.actions() if not action.is_countable), default=0)


def _counts(engine: Engine, specs: BatchSpecs, workspace: Workspace) -> np.ndarray:
    """For each batch, its nodes and its edges by level, or -1 where the chain raises."""
    chain, listing = engine.chain, _listing_steps(engine.chain)
    state = engine.state_after(listing, specs, workspace)
    none = torch.zeros_like(state.streams)
    if chain.traits.bottom:
        points = none
    elif listing:
        points = state.counts(0)
    else:
        points = state.total(pick(none.new_tensor([s.nodes[0] for s in engine.skeletons.summaries]), state.parts.cloud))
    nodes = [points, *(state.counts(level) for level in state.levels)]
    edges = [none, *(edge_counts(state, level) for level in state.levels)]
    for at, action in chain.actions():
        if at >= listing:
            action.recount(nodes, edges)
    counts = torch.stack([torch.stack(nodes, 1), torch.stack(edges, 1)], 1)
    return torch.where(((state.errors.kind < 0) & state.links.parent.all(1))[:, None, None], counts, -1).cpu().numpy()


def batch_sizes(prepared: PreparedSplit, replayed: int) -> BatchSizes | None:
    """Over a random sample of the first `replayed` batches or, when the chain keeps whole tiles, a whole epoch."""
    engine, schedule = prepared.engine, prepared.schedule
    specs = schedule.specs(0, -(-min(replayed, MOST_BATCHES) // schedule.per_epoch))[:replayed]
    specs, whole = specs[specs.streams.argsort()], not _listing_steps(engine.chain)
    counts, pacer = np.zeros((0, 2, engine.chain.traits.top + 1), np.int64), engine.pacer()
    most = len(specs) if whole else min(len(specs), MOST_BATCHES)
    while len(counts) < most and counts[:, :, 1:].sum() < ENOUGH_ROWS:
        piece = specs[len(counts) : most if whole else min(max(2 * len(counts), _FIRST_ROUND), most)]
        counts = np.concatenate([counts, *(found for _, found in pacer.map(partial(_counts, engine), piece))])
    sound = np.flatnonzero(counts[:, 0, 0] >= 0)
    if not len(sound):
        return None
    largest = sound[counts[sound, 0, engine.chain.traits.bottom].argmax()]
    nodes, edges = (tuple(_spread(column) for column in counts[sound, kind].T) for kind in range(2))
    clouds = tuple(prepared.paths[cloud] for cloud in specs.members(largest))
    return BatchSizes(len(sound), nodes, edges, clouds)


def _spread(counts: np.ndarray) -> Spread:
    median, p99 = np.percentile(counts, [50, 99]).tolist()
    return Spread(median, p99, int(counts.max()))


class PointBudget:
    """Finds the batches that have more points than `--max-batch-points`.

    Points are the nodes of the lowest level that is loaded. A batch is counted exactly unless a bound clears it.
    """

    def __init__(self, prepared: PreparedSplit, limit: int) -> None:
        self._prepared, self._limit, self._pacer = prepared, limit, prepared.engine.pacer()
        self._bottom = prepared.engine.chain.traits.bottom
        stored = [summary.nodes for summary in prepared.engine.skeletons.summaries]
        stored.append((0,) * len(stored[0]))  # a short batch ends in -1
        self._stored = torch.tensor(stored, dtype=torch.float64, device="cpu")
        self._over = self._largest = 0
        self._worst: tuple[int, list[int]] = 0, []

    def over(self, specs: BatchSpecs) -> dict[int, int]:
        """The points of each batch that passes the limit."""
        doubtful = where(self._bound(specs) > self._limit)
        points = torch.cat([doubtful[:0], *(counts for _, counts in self._pacer.map(self._count, specs[doubtful]))])
        over = points > self._limit
        return dict(zip(doubtful[over].tolist(), points[over].tolist(), strict=True))

    def add(self, first: int, specs: BatchSpecs, over: Mapping[int, int]) -> None:
        """Count some of the batches that are `over`. `first` is the number of the first batch in the run."""
        self._over += len(over)
        if over and over[at := max(over, key=over.__getitem__)] > self._largest:
            self._largest, self._worst = over[at], (first + at, specs.members(at))

    def _count(self, specs: BatchSpecs, workspace: Workspace) -> Tensor:
        state = self._prepared.engine.state_after(self._prepared.engine.chain.selecting_steps, specs, workspace)
        return (state.counts(self._bottom) * (state.errors.kind < 0)).cpu()

    def _bound(self, specs: BatchSpecs) -> Tensor:
        """No batch has more points than this."""
        limits = NodeBounds(dict(enumerate(self._stored[specs.clouds].sum(1).unbind(1))), float(self._stored.max()))
        for _, action in self._prepared.engine.chain.actions():
            limits = action.bounded(limits)
        return limits.most[1] if self._bottom else limits.most[0].minimum(limits.most[1] * limits.voxels_per_node)

    def findings(self) -> list[Finding]:
        if not self._over:
            return []
        prepared, (number, members) = self._prepared, self._worst
        epoch, batch = divmod(number, prepared.schedule.per_epoch)
        clouds = sorted(members, key=lambda cloud: -prepared.schedule.sizes[cloud])
        message = (
            f"The limit of {self._limit:,} points is passed by {self._over:,} of the {prepared.split} batches. The "
            f"largest has {self._largest:,}, from {', '.join(prepared.paths[cloud].name for cloud in clouds)}."
        )
        place = f"{prepared.split} batch {batch:,} of epoch {epoch:,}"
        advice = "Use a smaller batch, smaller crops or smaller tiles."
        return [Finding("batch-too-large", "error", prepared.paths[clouds[0]], message, place, advice)]
