"""Runs any number of batches through one chain, in pieces that fit the memory budget."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from lidaraudit.errors import AuditError, DeviceError
from lidaraudit.results.replay import Centre, Failure
from lidaraudit.skeleton.batches import Batches, BatchSpecs
from lidaraudit.skeleton.chain import Chain, explain_edgeless, judge
from lidaraudit.skeleton.ragged import OverBudgetError, Workspace, arange, where
from lidaraudit.skeleton.shortcut import PATCHES, Shortcut, shortcut_shape
from lidaraudit.skeleton.skeletons import Skeletons

Result = TypeVar("Result")

BYTES_PER_ROW = 256  # the most that one claimed row costs, with its temporaries and the levels above
_CPU_ROWS = 1 << 18  # larger pieces fall out of the processor's cache
_MOST_BATCHES = 1 << 16
_MOST_THREADS = 8  # more would queue for the interpreter's lock
_LEAST_PER_THREAD = 512 << 20  # bytes of the budget, so that a batch of whole tiles still fits
_FEWEST_PER_THREAD = 32


@dataclass(frozen=True)
class FailedSpec:
    """A batch that failed, by its place among those that the engine was given."""

    spec: int
    failure: Failure
    centres: tuple[Centre, ...]


class BatchTooLargeError(AuditError):
    """A single batch does not fit the memory budget."""


class Pacer:
    """Learns how many batches one kind of work should take at a time. No result depends on it."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.limit = budget // BYTES_PER_ROW
        self.target = min(self.limit // 2, _CPU_ROWS) if device.type == "cpu" else self.limit // 2
        self.size = 16
        self._on_gpu = device.type == "cuda"

    def map(self, work: Callable[[BatchSpecs, Workspace], Result], specs: BatchSpecs) -> Iterator[tuple[int, Result]]:
        """Each piece's result, with the number of its first batch."""
        first = 0
        while first < len(specs):
            piece, workspace = specs[first : first + self.size], Workspace(self.limit)
            try:
                result = work(piece, workspace)
            except OverBudgetError:
                if len(piece) == 1:
                    needed = workspace.peak * BYTES_PER_ROW >> 20
                    if self._on_gpu:  # the CPU's budget may be larger
                        raise DeviceError(f"a single batch needs over {needed:,} MiB, more than --memory") from None
                    message = f"A single batch needs over {needed:,} MiB of memory. Raise --memory."
                    raise BatchTooLargeError(message) from None
                self.size = len(piece) // 2
                continue
            except torch.cuda.OutOfMemoryError:  # another program took what was free
                if len(piece) == 1:
                    raise DeviceError("it has no room for a single batch") from None
                self.target = max(min(self.target, workspace.peak) // 2, 1)
                self.size = len(piece) // 2
                continue
            fitting = len(piece) * self.target // max(workspace.peak, piece.clouds.numel())
            self.size = max(1, min(fitting, 8 * self.size, _MOST_BATCHES))
            yield first, result
            first += len(piece)


class Engine:
    """Finds the batches that fail in one chain on one set of skeletons.

    It first tries each shortcut, and then runs the batches that are still in doubt step by step.
    """

    def __init__(self, chain: Chain, skeletons: Skeletons, budget: int, *, shortcuts: bool = True) -> None:
        skeletons = skeletons.on_side(chain.side)
        self.chain, self.skeletons, self.budget = chain, skeletons, budget
        affordable = min(_MOST_THREADS, budget // _LEAST_PER_THREAD) if skeletons.device.type == "cpu" else 1
        self._lean = chain.without_late_edge_work()
        shape = shortcut_shape(chain) if shortcuts else None
        attempts = [Shortcut(shape, skeletons, patch) for patch in PATCHES] if shape else []
        self.shortcuts = [attempt for attempt in attempts if attempt.promising.any()]
        self._share_budget(max(min(torch.get_num_threads(), affordable), 1))

    def _share_budget(self, threads: int) -> None:
        self._threads = threads
        self._judging, self._explaining, *self._proving = (
            Pacer(self.budget // threads, self.skeletons.device) for _ in range(2 + len(self.shortcuts))
        )

    def pacer(self) -> Pacer:
        """For work that has the whole budget to itself."""
        return Pacer(self.budget, self.skeletons.device)

    def start(self, specs: BatchSpecs, workspace: Workspace, *, trace: bool = False) -> Batches:
        """A trace starts from the clouds as they are loaded. Other batches start from the side that they keep."""
        skeletons = self.skeletons.whole if trace else self.skeletons
        return Batches.start(self.chain.traits, skeletons, specs, workspace, trace=trace)

    def states(self, specs: BatchSpecs, workspace: Workspace | None = None) -> Iterator[Batches]:
        """The batches before the first step and after each, with every edge and flag followed."""
        return self.chain.states(self.start(specs.to(self.skeletons.device), workspace or Workspace(), trace=True))

    def state_after(self, steps: int, specs: BatchSpecs, workspace: Workspace) -> Batches:
        """The batches after the chain's first `steps` steps."""
        chain = replace(self.chain, steps=self.chain.steps[:steps])
        *_, state = chain.states(self.start(specs.to(self.skeletons.device), workspace))
        return state

    def failures(self, specs: BatchSpecs) -> list[FailedSpec]:
        """The batches that are not ok, in order."""
        try:
            shares = self._side_by_side(self._failures, specs.to(self.skeletons.device))
        except BatchTooLargeError:
            if self._threads == 1:
                raise
            self._share_budget(1)
            return self.failures(specs)
        return [FailedSpec(first + spec, *rest) for first, failed in shares for spec, rest in failed]

    def _side_by_side(self, work: Callable[[BatchSpecs], Result], specs: BatchSpecs) -> list[tuple[int, Result]]:
        """A share of the batches for each thread. Torch's own threads would meet after every small operation."""
        threads = torch.get_num_threads()
        share = max(-(-len(specs) // min(threads, self._threads)), _FEWEST_PER_THREAD)
        torch.set_num_threads(1)
        try:
            if len(specs) <= share:
                return [(0, work(specs))]
            with ThreadPoolExecutor(self._threads - 1) as pool:
                others = {at: pool.submit(work, specs[at : at + share]) for at in range(share, len(specs), share)}
                return [(0, work(specs[:share])), *((at, other.result()) for at, other in others.items())]
        finally:
            torch.set_num_threads(threads)

    def _failures(self, specs: BatchSpecs) -> list[tuple[int, tuple[Failure, tuple[Centre, ...]]]]:
        doubtful = arange(len(specs), specs.streams)
        for shortcut, pacer in zip(self.shortcuts, self._proving, strict=True):
            doubtful = doubtful[self._unproved(shortcut, pacer, specs[doubtful])]
        numbers = doubtful.tolist()
        return [
            (numbers[first + batch], (failure, centres))
            for first, failed in self._judging.map(self._judge, specs[doubtful])
            for batch, failure, centres in failed
        ]

    def _unproved(self, shortcut: Shortcut, pacer: Pacer, specs: BatchSpecs) -> Tensor:
        pieces = pacer.map(lambda piece, workspace: shortcut.unproved(self.start(piece, workspace)), specs)
        return torch.cat([specs.streams[:0], *(first + unproved for first, unproved in pieces)])

    def _judge(self, specs: BatchSpecs, workspace: Workspace) -> list[tuple[int, Failure, tuple[Centre, ...]]]:
        result = judge(self._lean, self.start(specs, workspace))
        broken, edgeless = result.broken, result.edgeless
        centres = centres_of(result.end, [*broken, *edgeless.tolist()])
        del result  # explaining has a workspace of its own, and may need all of the budget
        pieces = self._explaining.map(self._explain, specs[edgeless])
        explained = (failure for _, failures in pieces for failure in failures)
        failures = broken | dict(zip(edgeless.tolist(), explained, strict=True))
        return [(batch, failures[batch], centres[batch]) for batch in sorted(failures)]

    def _explain(self, specs: BatchSpecs, workspace: Workspace) -> list[Failure]:
        return explain_edgeless(self._lean, self.start(specs, workspace, trace=True))


def centres_of(batches: Batches, wanted: list[int]) -> dict[int, tuple[Centre, ...]]:
    """The last crop's centres, in world coordinates."""
    found: dict[int, list[Centre]] = {batch: [] for batch in wanted}
    if wanted and (centres := batches.centres):
        centres = centres.take(where(torch.isin(centres.batch, centres.batch.new_tensor(wanted))))
        world = batches.skeletons.world(centres.level, centres.cloud, centres.node)
        for batch, slot, (x, y, z) in zip(centres.batch.tolist(), centres.slot.tolist(), world.tolist(), strict=True):
            found[batch].append(Centre(slot, (x, y, z)))
    return {batch: tuple(each) for batch, each in found.items()}
