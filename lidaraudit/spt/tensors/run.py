"""Runs a whole chain on one batch's real tensors, and checks values and shapes after every step."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lidaraudit.errors import StepError, device_fault, is_out_of_memory
from lidaraudit.results.findings import Place
from lidaraudit.results.replay import Failure
from lidaraudit.spt.tensors.batch import INDICES, TensorBatch

BATCHING = "batching"
_TENSOR_ERRORS = (RuntimeError, IndexError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class TensorFailure:
    """A failure that only the real tensors show."""

    failure: Failure
    culprits: tuple[int, ...] = ()
    """The places in the batch of the clouds to blame, where that can be told."""
    missing_at: int | None = None
    """The step that did not find `failure.key`."""


def run_chain(batch: TensorBatch) -> TensorFailure | None:
    """`batch` has the nodes that the chain ends with, their stored values, and every stored edge between them.

    A value step gives a node the same result before a selection as after it, so all of them run on those nodes.
    """
    tensor_failure = _run_steps(batch)
    if batch.device.type == "cuda":
        torch.cuda.synchronize(batch.device)  # a kernel's fault is raised only when something waits for it
    return tensor_failure


def _run_steps(batch: TensorBatch) -> TensorFailure | None:
    chain, selecting = batch.trace.chain, batch.trace.chain.selecting_steps
    try:
        for level in batch.levels:
            batch.refuse_edge_keys(level)
    except StepError as error:
        return TensorFailure(Failure("broken", error.level, "", str(error), BATCHING, error.key))
    if selecting:
        batch.merge_instances()
    inspector = TensorInspector(batch)
    for at, step in enumerate(chain.steps):
        if step.apply is None:
            continue
        batch.begin(at, early=at < selecting)
        try:
            step.apply(batch)
            _drop_sampled_edges(batch)
        except StepError as error:
            failure = Failure("broken", error.level, step.name, str(error), step.name, error.key)
            return TensorFailure(failure, missing_at=at if error.missing else None)
        except _TENSOR_ERRORS as error:
            if device_fault(error) or is_out_of_memory(error):
                raise
            where, key = batch.read[-1] if batch.read else (None, "")
            return TensorFailure(Failure("broken", where, step.name, worded(error), step.name, key))
        if found := inspector.after_step():
            return replace(found, failure=replace(found.failure, step=step.name))
    return inspector.left_over()


def _drop_sampled_edges(batch: TensorBatch) -> None:
    for level in batch.trace.thinned_levels(batch.step):
        if (edges := batch.get(level, "edge_index")) is not None:
            batch.keep_edges(level, batch.trace.edges_after(batch.step, level, batch.rows[level][edges]))


def worded(error: Exception) -> str:
    """Without node and edge counts, so that batches that fail alike have one cause."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: " + re.sub(r"\b\d{2,}\b", "n", first_line).rstrip(".")


def _bad_tensor(level: int, key: str, exception: str = "", culprits: tuple[int, ...] = ()) -> TensorFailure:
    """With no exception, the tensor holds values that are not finite, on which SPT does not raise."""
    raised_in = "a later step, or the model" if exception else ""
    return TensorFailure(Failure("broken", level, "", exception, raised_in, key), culprits)


class TensorInspector:
    """Checks after each step that the changed tensors are finite and have the right shapes.

    A stored value that is not finite is reported late, so that the step that spreads it can be named.
    """

    def __init__(self, batch: TensorBatch) -> None:
        self._batch = batch
        self._seen: dict[Place, tuple[Tensor, int]] = {}
        loaded = list(self._changed())
        self._not_per_node = {place for place, values in loaded if len(values) != batch.nodes(place[0])}
        self._stored = {place: self._not_finite(place, values) for place, values in loaded if not _finite(values)}

    def after_step(self) -> TensorFailure | None:
        batch = self._batch
        for level in range(batch.traits.bottom, batch.traits.top):
            if "super_index" not in batch.levels[level]:
                return _bad_tensor(level, "super_index", "an error for the missing super_index")
        sources = [self._stored[place] for place in batch.read if place in self._stored]
        for place, values in self._changed():
            if reason := self._misfit(place, values):
                return _bad_tensor(*place, f"an error, since {place[1]} {reason}")
            if _finite(values):
                self._stored.pop(place, None)
            elif place not in self._stored:
                nearest = min(sources, key=lambda source: source.failure.level != place[0], default=None)
                return nearest or self._not_finite(place, values)
        return None

    def left_over(self) -> TensorFailure | None:
        """A stored value that is not finite, and that reaches the model as it is."""
        return next((found for place, found in self._stored.items() if place in self._seen), None)

    def _changed(self) -> Iterator[tuple[Place, Tensor]]:
        before, self._seen = self._seen, {}
        for level, data in self._batch.levels.items():
            for key, values in data.to_dict().items():
                if isinstance(values, Tensor):
                    self._seen[level, key] = values, values._version
        for place, (values, version) in self._seen.items():
            if place not in before or before[place][0] is not values or before[place][1] != version:
                yield place, values

    def _misfit(self, place: Place, values: Tensor) -> str:
        (level, key), data = place, self._batch.levels[place[0]]
        if key in INDICES and values.is_floating_point():
            return "holds floats, not indices"
        if key == "edge_attr" and "edge_index" in data:
            return "has not one row for each edge" if len(values) != data["edge_index"].shape[-1] else ""
        if key.startswith(("edge_", "obj_edge_")) or key == "pos_offset" or place in self._not_per_node:
            return ""
        return "has not one row for each node" if len(values) != self._batch.nodes(level) else ""

    def _not_finite(self, place: Place, values: Tensor) -> TensorFailure:
        (level, key), data = place, self._batch.levels[place[0]]
        slots = self._batch.slots[level]
        if key == "edge_attr" and "edge_index" in data:
            slots = slots[data["edge_index"][0].long()]
        if len(slots) != len(values):
            return _bad_tensor(level, key)
        faulty = ~values.isfinite().reshape(len(values), -1).all(1)
        return _bad_tensor(level, key, culprits=tuple(slots[faulty].unique().tolist()))


def _finite(values: Tensor) -> bool:
    """A sum is many times quicker than a test of each value, and is finite only if they all are."""
    return not values.is_floating_point() or bool(values.sum(dtype=torch.float32).isfinite() or values.isfinite().all())
