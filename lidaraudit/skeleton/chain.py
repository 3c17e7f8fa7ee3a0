"""Runs a chain of steps on many batches, says how each one fails, and traces a batch for the real tensors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lidaraudit.results.replay import Failure
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.actions import Action, EdgeDraw
from lidaraudit.skeleton.batches import Batches, CloudTraits
from lidaraudit.skeleton.crops import Crop
from lidaraudit.skeleton.links import lowest
from lidaraudit.skeleton.masks import SelectSide
from lidaraudit.skeleton.ragged import bounds, find, paired, pick, run_sums, where
from lidaraudit.skeleton.selection import edge_counts, edges_of, has_edges, with_all_edges

NO_EDGE_LIST = "TypeError: 'NoneType' object is not subscriptable"
_NO_SUPER_INDEX = "an error for the missing super_index"


@dataclass(frozen=True)
class PlannedStep:
    """One transform of a chain, ready to run."""

    name: str
    actions: tuple[Action, ...] = ()
    apply: Callable[[Any], None] | None = None
    """Runs it on a batch's real tensors. None for a step that the user declared harmless, and that is not run."""
    needs_edges: bool = False
    """SPT raises here when a level has no edge list, so this is where a batch is judged."""


@dataclass(frozen=True)
class Chain:
    """A split's on-device transforms, ready to run on the skeletons of its clouds."""

    traits: CloudTraits
    steps: tuple[PlannedStep, ...]
    taken_on_trust: tuple[str, ...] = ()
    """The transforms and parameters that were declared harmless and that the chain has."""

    @property
    def judged_at(self) -> int:
        """How many steps come before the edge features, where a batch is judged."""
        return next((at for at, step in enumerate(self.steps) if step.needs_edges), len(self.steps))

    def actions(self) -> Iterator[tuple[int, Action]]:
        return ((at, action) for at, step in enumerate(self.steps) for action in step.actions)

    def crops(self) -> list[tuple[int, Crop]]:
        return [(at, action) for at, action in self.actions() if isinstance(action, Crop)]

    @property
    def side(self) -> bool | None:
        """The value of `is_val` that it keeps, or None when it does not select by that."""
        return next((action.side for _, action in self.actions() if isinstance(action, SelectSide)), None)

    @property
    def selecting_steps(self) -> int:
        """How many steps it takes until the nodes are settled."""
        return max((at + 1 for at, action in self.actions() if action.selects_nodes), default=0)

    def name_of(self, step: int) -> str:
        return self.steps[step].name if 0 <= step < len(self.steps) else ""

    def without_late_edge_work(self) -> "Chain":
        """The same verdicts for less: once a batch is judged, only a k-hop crop still looks at its edges."""
        needed = max([self.judged_at, *(at for at, action in self.actions() if action.follows_edges)])
        late = (replace(s, actions=tuple(a for a in s.actions if not a.only_edges)) for s in self.steps[needed:])
        return replace(self, steps=(*self.steps[:needed], *late))

    def states(self, batches: Batches) -> Iterator[Batches]:
        """The batches as they start, and after each step. A step with no action gives the same object again."""
        yield batches
        for at, step in enumerate(self.steps):
            for action in step.actions:
                batches = action(replace(batches, step=at))
                if batches.listed is not None:
                    batches = with_all_edges(batches)
            yield batches


@dataclass(frozen=True)
class ChainResult:
    """The batches that failed in a chain. All others are ok."""

    end: Batches
    broken: dict[int, Failure]
    edgeless: Tensor
    """Batch numbers. `explain_edgeless` tells the crashes from the silent ones."""


def judge(chain: Chain, batches: Batches) -> ChainResult:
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
    return ChainResult(end, failures, where(~connected & (errors.kind < 0)))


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
        Failure(
            "edgeless",
            at,
            chain.name_of(step),
            *((NO_EDGE_LIST, chain.name_of(chain.judged_at)) if crash else ("", "")),
        )
        for at, step, crash in torch.stack([levels, cause, crashes], 1).tolist()
    ]


def edges_kept(state: Batches, level: int, ends: Tensor) -> Tensor:
    """Whether a state has each edge, given as a pair of its rows."""
    return find(paired(*edges_of(state.with_rows(), level)).sort().values, paired(*ends))[0]


@dataclass(frozen=True)
class Trace:
    """Every state of one batch. Its real nodes are gathered once, from `settled`, and go by their rows there."""

    chain: Chain
    states: tuple[Batches, ...]
    """The start, and then after each step, up to the last that selects nodes or edges."""

    @staticmethod
    def of(chain: Chain, states: Iterable[Batches], failure: Failure | None = None) -> "Trace":
        """With the skeleton's `failure`, the chain ends before the step that would raise or lose a link for good."""
        if failure and not failure.silent:
            states, steps = list(states), chain.judged_at
            if failure.outcome == "broken":
                steps = max(at for at, each in enumerate(states) if each.errors.kind < 0 and each.links.parent.all())
            chain = replace(chain, steps=chain.steps[:steps])
        thinning = (at + 1 for at, action in chain.actions() if isinstance(action, EdgeDraw))
        return Trace(chain, tuple(islice(states, max([chain.selecting_steps, *thinning]) + 1)))

    @property
    def settled(self) -> Batches:
        return self.states[self.chain.selecting_steps]

    def thinned_levels(self, step: int) -> list[int]:
        """Where a step may have left out edges between nodes that it kept."""
        levels = [each.level for each in self.chain.steps[step].actions if isinstance(each, EdgeDraw)]
        return [at for at in levels if edge_counts(self.states[step + 1], at) < edge_counts(self.states[step], at)]

    def edges_after(self, step: int, level: int, ends: Tensor) -> Tensor:
        """Whether each edge outlives a step."""
        state = self.states[step + 1].with_rows()
        return edges_kept(state, level, self._rows_after(step, state, level)[ends])

    def sizes_after(self, step: int) -> dict[int, Tensor]:
        """By level, the voxels that a `NodeSize` step counted under each row, some of which were dropped since."""
        state = self.states[step + 1].with_rows()
        sizes, found = state.voxels(state.node_size if state.traits.rules.weighs_by_node_size else None), {}
        for level in state.levels:
            if level > 1:
                sizes = run_sums(sizes, bounds(state.parent_rows(level - 1), len(state.rows[level])))
            found[level] = pick(sizes, self._rows_after(step, state, level))
        return found

    def _rows_after(self, step: int, state: Batches, level: int) -> Tensor:
        """For each settled row, the row of the state after `step` that it is, or is a copy of."""
        rows, parts = self.settled.with_rows().rows[level], self.settled.parts
        part = rows.part
        for earlier in reversed(self.states[step + 1 : self.chain.selecting_steps]):
            if earlier.parts is not parts:  # disjoint crops made new parts, labelled after their sources
                sources = draws.branch(earlier.parts.label[None], parts.group[:, None]) == parts.label[:, None]
                part, parts = pick(sources.to(torch.uint8).argmax(1), part), earlier.parts
        return find(state.rows[level].codes, paired(part, rows.node))[1]
