"""Follows one batch's skeleton from step to step, so that the real tensors can make the same choices."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from lidaraudit.results.replay import Failure
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.actions import EdgeDraw
from lidaraudit.skeleton.batches import Batches
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.ragged import bounds, find, paired, pick, run_sums
from lidaraudit.skeleton.selection import edge_counts, edges_of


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
