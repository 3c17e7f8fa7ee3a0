"""Run a chain to its end, and say how each batch that fails does so."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from lidaraudit.chain.batches import Batches
from lidaraudit.chain.edges import has_edges
from lidaraudit.chain.links import lowest
from lidaraudit.chain.plan import Chain
from lidaraudit.chain.ragged import where
from lidaraudit.chain.transforms import EDGE_FEATURES
from lidaraudit.results.replay import Failure

NO_EDGE_LIST = "TypeError: 'NoneType' object is not subscriptable"
_NO_SUPER_INDEX = "an error for the missing super_index"


@dataclass(frozen=True)
class Verdicts:
    """A batch is ok unless it is in one of the two."""

    end: Batches
    broken: dict[int, Failure]
    edgeless: Tensor
    """Batch numbers. `explain_edgeless` tells the crashes from the silent ones."""


def judge(chain: Chain, batches: Batches) -> Verdicts:
    connected = torch.ones_like(batches.streams, dtype=torch.bool)
    for done, state in enumerate(chain.states(batches)):
        if done == chain.judged_at:
            for level in state.levels:
                connected &= has_edges(state, level)
    orphaned = ~state.links.parent
    end = state.raising(orphaned.any(1), _NO_SUPER_INDEX, lowest(orphaned), unlinked=True)
    errors, broken = end.errors, where(end.errors.kind >= 0)
    failures = {}
    for batch, kind, level, cause in torch.stack([broken, *(c[broken] for c in errors.columns)], 1).tolist():
        step, exception = errors.kinds[kind]
        raised_in = "the model" if exception is _NO_SUPER_INDEX else chain.name_of(step)
        failures[batch] = Failure("broken", level if level >= 0 else None, chain.name_of(cause), exception, raised_in)
    return Verdicts(end, failures, where(~connected & (errors.kind < 0)))


def explain_edgeless(chain: Chain, traced: Batches) -> list[Failure]:
    """For batches that `judge` found edgeless, started again with a trace."""
    last, emptied_at = None, torch.full_like(traced.links.parent, -1, dtype=torch.int64)
    connected = torch.ones_like(traced.links.parent)
    for state in islice(chain.states(traced), chain.judged_at + 1):
        if state is not last:
            for level in state.levels:
                connected[:, level] = has_edges(state, level)
            emptied_at = torch.where(connected, -1, torch.where(emptied_at < 0, state.step + 1, emptied_at))
        last = state
    assert state.listed is not None
    raises = ~connected & ~state.listed & (chain.judged_at < len(chain.steps))
    crashes = raises.any(1)
    levels = lowest(torch.where(crashes[:, None], raises, ~connected))
    cause = emptied_at.gather(1, levels[:, None]).view(-1) - 1
    return [
        Failure("edgeless", at, chain.name_of(step), *((NO_EDGE_LIST, EDGE_FEATURES) if crash else ("", "")))
        for at, step, crash in torch.stack([levels, cause, crashes], 1).tolist()
    ]
