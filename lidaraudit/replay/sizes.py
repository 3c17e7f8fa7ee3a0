"""How large the batches are that reach the model. The skeleton knows, so no cloud is read."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lidaraudit.chain.actions import Action, AddLoops, CapEdges, MirrorEdges, RecordSizes
from lidaraudit.chain.batches import Batches, Trials
from lidaraudit.chain.edges import edge_counts
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.ragged import Workspace, pick
from lidaraudit.replay.engine import Engine
from lidaraudit.replay.stage import Stage
from lidaraudit.results.replay import BatchSizes, Spread

MOST_BATCHES = 256
ENOUGH_ROWS = 6_000_000
"""Of superpoints and edges in all. With this many the sample ends sooner, which keeps it cheap for large batches."""

_FIRST_ROUND = 16
_COUNTABLE = (MirrorEdges, AddLoops, CapEdges, RecordSizes)  # their effect on counts follows from the counts


def _listing_steps(chain: Chain) -> int:
    return max((at + 1 for at, action in chain.actions() if not isinstance(action, _COUNTABLE)), default=0)


def state_after(engine: Engine, steps: int, trials: Trials, workspace: Workspace) -> Batches:
    chain = replace(engine.chain, steps=engine.chain.steps[:steps])
    *_, state = chain.states(engine.start(trials.to(engine.skeletons.device), workspace))
    return state


def _recounted(edges: Tensor, nodes: Tensor, action: Action) -> Tensor:
    if isinstance(action, MirrorEdges):
        return 2 * edges
    return edges.clamp(max=action.cap) if isinstance(action, CapEdges) else edges + nodes * (edges > 0)


def _counts(engine: Engine, trials: Trials, workspace: Workspace) -> np.ndarray:
    """For each batch, its nodes and its edges by level, or -1 where the chain raises."""
    chain, listing = engine.chain, _listing_steps(engine.chain)
    state = state_after(engine, listing, trials, workspace)
    none = torch.zeros_like(state.streams)
    if chain.setting.bottom:
        points = none
    elif listing:
        points = state.counts(0)
    else:
        points = state.total(pick(none.new_tensor([s.nodes[0] for s in engine.skeletons.summaries]), state.parts.cloud))
    nodes = [points, *(state.counts(level) for level in state.levels)]
    edges = [none, *(edge_counts(state, level) for level in state.levels)]
    for at, action in chain.actions():
        if at >= listing and isinstance(action, MirrorEdges | AddLoops | CapEdges):
            edges[action.level] = _recounted(edges[action.level], nodes[action.level], action)
    counts = torch.stack([torch.stack(nodes, 1), torch.stack(edges, 1)], 1)
    return torch.where(((state.errors.kind < 0) & state.links.parent.all(1))[:, None, None], counts, -1).cpu().numpy()


def batch_sizes(stage: Stage, replayed: int) -> BatchSizes | None:
    """Over a random sample of the first `replayed` batches or, when the chain keeps whole tiles, a whole epoch."""
    engine, schedule = stage.engine, stage.schedule
    trials = schedule.trials(0, -(-min(replayed, MOST_BATCHES) // schedule.per_epoch))[:replayed]
    trials, whole = trials[trials.streams.argsort()], not _listing_steps(engine.chain)
    counts, pacer = np.zeros((0, 2, engine.chain.setting.top + 1), np.int64), engine.pacer()
    most = len(trials) if whole else min(len(trials), MOST_BATCHES)
    while len(counts) < most and counts[:, :, 1:].sum() < ENOUGH_ROWS:
        piece = trials[len(counts) : most if whole else min(max(2 * len(counts), _FIRST_ROUND), most)]
        counts = np.concatenate([counts, *(found for _, found in pacer.map(partial(_counts, engine), piece))])
    sound = np.flatnonzero(counts[:, 0, 0] >= 0)
    if not len(sound):
        return None
    largest = sound[counts[sound, 0, engine.chain.setting.bottom].argmax()]
    nodes, edges = (tuple(_spread(column) for column in counts[sound, kind].T) for kind in range(2))
    clouds = tuple(stage.paths[cloud] for cloud in trials.clouds[largest].tolist() if cloud >= 0)
    return BatchSizes(len(sound), nodes, edges, clouds)


def _spread(counts: np.ndarray) -> Spread:
    median, p99 = np.percentile(counts, [50, 99]).tolist()
    return Spread(median, p99, int(counts.max()))
